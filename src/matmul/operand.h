/* A packed matrix as the matmul kernels read it: in place wherever they can. */
#ifndef RDL_MATMUL_OPERAND_H
#define RDL_MATMUL_OPERAND_H

#include "kernels/matmul/matmul.h"
#include "quantize/decoder.h"
#include "tensor/arena.h"

/* What follows from the scheme and the shape. */
typedef struct rdl_operand_form {
    rdl_row_format format;
    int64_t rows, depth;
    /* Unless the form is FLOATS, `sharing_rows` rows share `per_row` scales, one for each
     * `length` values.
     */
    int64_t sharing_rows, per_row, length;
    int shift;
    int64_t repeat; /* Entries of rdl_rows for each scale. */
    float unit;     /* The step between two integer codes, which goes into the scales. */
    /* The largest magnitude of a code less its zero point; 0 if the codes are not integers. */
    int reach;
    bool zero_points;
} rdl_operand_form;

/* The rows are along the last axis, and the matrix is not empty. */
void rdl_operand_describe(const rdl_team *team, const rdl_scheme *scheme, rdl_shape shape,
                          int64_t count, rdl_operand_form *form);

/* The type as which the kernel `widen` reads scales of this format, or -1. */
int rdl_widened_type(const rdl_scheme *format);

/* Whether each row begins with the high nibble of a byte. */
bool rdl_operand_is_high_first(const rdl_storage *storage);

typedef struct rdl_operand {
    const rdl_operand_form *form;
    const rdl_matmul_kernels *kernels;
    rdl_decoder decoder;
    int64_t row_size;      /* Bytes of a row as the kernels read it. */
    int64_t rows_in_place; /* The later ones are copied, as kernels read past the end of a row. */
    int scale_type;        /* For widen(), or -1. */
} rdl_operand;

/* As rdl_decoder_open(), with `form`, `kernels` and `decoder.storage` set. */
rdl_status rdl_operand_open(const rdl_team *team, rdl_operand *operand);

typedef struct rdl_operand_workspace {
    uint8_t *codes;
    float *scales, *zeros;
} rdl_operand_workspace;

rdl_operand_workspace rdl_operand_workspace_take(rdl_arena *arena, const rdl_operand_form *form,
                                                 int64_t rows);

/* At most `most` rows from `first`. If fewer, their number is a multiple of RDL_TILE_ROWS. */
rdl_rows rdl_operand_rows(const rdl_operand *operand, int64_t first, int64_t most,
                          const rdl_operand_workspace *workspace);

/* `count` rows from `first`. Any past the end of the matrix are zeros, and are not counted. */
rdl_rows rdl_operand_strip(const rdl_operand *operand, int64_t first, int64_t count,
                           const rdl_operand_workspace *workspace);

#endif

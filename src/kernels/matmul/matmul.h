/* The matmul kernels, with the conventions of kernels/kernels.h.
 *
 * An integer code is read as an *unsigned code* from 0 to 255, which stands for
 * (unsigned code - origin - zero point) * scale. The kernels multiply a weight's unsigned code,
 * less their `bias`, by an activation as a signed byte.
 *
 * GEMV reads the weights as they are stored. GEMM takes both operands packed, as in BLIS:
 * - A *block* holds some rows, each in order, and the kernel broadcasts one word of a row at a
 * time.
 * - A *panel* holds `lanes` rows, transposed, so that a vector has the same word of each row.
 * rdl_matmul() packs weights as blocks and activations as panels.
 */
#ifndef RDL_KERNELS_MATMUL_MATMUL_H
#define RDL_KERNELS_MATMUL_MATMUL_H

#include <roundel/matmul.h>

#include "kernels/layers/layers.h"
#include "kernels/matmul/blocks.h"
#include "kernels/matmul/prepared.h"
#include "kernels/matmul/split.h"

enum {
    RDL_MAX_LANES = 16,
    /* Up to a multiple of this many values, weight rows can be read and activations are zeros. */
    RDL_ROW_GRAIN = RDL_MAX_LANES * RDL_SEGMENT,
};

typedef enum rdl_row_form {
    RDL_FORM_NIBBLES,  /* Any 4-bit element with finite values. */
    RDL_FORM_BYTES,    /* An integer in each byte. */
    RDL_FORM_FLOAT8,   /* With subnormals, two zeros, and finite codes that fit float16's fields. */
    RDL_FORM_FLOATS,   /* Decoded and scaled already. */
    RDL_FORM_EXPANDED, /* Only in strips: an rdl_expanded_panel, whose addends are their `zeros`. */
} rdl_row_form;

typedef struct rdl_row_format {
    rdl_row_form form;
    const rdl_element *element;
    int origin;
    uint8_t flip;               /* The exclusive or that makes an integer's code unsigned. */
    bool high_first;            /* NIBBLES, like the next two. */
    float values[16];           /* Before the zero point and the scale. */
    uint8_t unsigned_codes[16]; /* If the values are whole. They are below 64. */
} rdl_row_format;

/* Consecutive rows of a quantized matrix. */
typedef struct rdl_rows {
    const rdl_row_format *format;
    const uint8_t *codes;
    int64_t stride, count, depth; /* Bytes, rows, and values in each. */
    /* Padded, with one entry for each 2^shift values of a row, which is 16 or more. */
    const float *scales, *zeros; /* `zeros` is NULL if every zero point is 0. */
    int64_t scale_stride;
    int shift;
    const char *next_scales; /* To prefetch, at this many bytes a row. */
    int64_t next_scale_size;
} rdl_rows;

enum {
    RDL_TILE_ROWS = 12,    /* GEMM rounds a block's rows up to a multiple of this. */
    RDL_GEMM_BYTES = 2048, /* Of a row, in one call of GEMM. */
    RDL_GEMM_SEGMENTS = RDL_GEMM_BYTES / RDL_SEGMENT,
};

/* A row of a block. */
typedef struct rdl_gemm_row {
    _Alignas(64) uint8_t bytes[RDL_GEMM_BYTES];
    /* Of each segment. `zeros` has the unsigned code that stands for 0, less the bias. */
    float scales[RDL_GEMM_SEGMENTS], zeros[RDL_GEMM_SEGMENTS];
    char stagger[64]; /* Spreads the rows over the sets of the cache. */
} rdl_gemm_row;

typedef enum rdl_matmul_kind {
    RDL_MATMUL_FLOATS,
    RDL_MATMUL_INTEGERS, /* Modulo 2^32, with no zero points or scales. */
    RDL_MATMUL_SEGMENTS, /* Each segment's integer sum is scaled, and those are added as floats. */
} rdl_matmul_kind;

/* One call of GEMM: every row of a block by every row of some panels. */
typedef struct rdl_gemm {
    rdl_matmul_kind kind; /* Not FLOATS, for which see strips.h. */
    const rdl_gemm_row *block;
    int64_t rows, steps; /* A step is one word. SEGMENTS takes whole segments. */
    const char *panels;
    int64_t panel_count, panel_stride;
    /* SEGMENTS: for each segment a vector of sums, and one of scales, `panel_stride` apart too. */
    const char *segment_sums, *segment_scales;
    uint32_t *sums; /* For each row of the block, a vector for each panel: int32 or float32. */
    int64_t sum_stride;
    bool first;        /* The sums start from zero. */
    const char *ahead; /* Bytes to prefetch, which may lie outside any buffer. */
    int64_t ahead_start, ahead_size;
} rdl_gemm;

/* The row of activations of a GEMV. All arrays are padded. */
typedef struct rdl_gemv_input {
    const void *values;                         /* After arrange(), if the weights are NIBBLES. */
    const float *segment_sums, *segment_scales; /* SEGMENTS */
    float *terms; /* SEGMENTS: workspace for RDL_MAX_LANES rows of a float for each segment. */
} rdl_gemv_input;

/* Of a row of activations, for INTEGERS. */
typedef struct rdl_row_terms {
    int64_t sum, zero;
    float scale;
    rdl_split split; /* How it is packed for prepared weights. */
} rdl_row_terms;

/* Turns rows of sums, one for each row of activations, into results in place. */
typedef struct rdl_epilogue {
    uint32_t *sums; /* Each row is padded. */
    int64_t stride, rows, columns;
    /* Unless `row_terms` is NULL, the sums are integers that still include the zero points. */
    const rdl_row_terms *row_terms;
    const uint32_t *zeros;         /* Padded, like the next three. */
    const uint32_t *centered_sums; /* Of each weight row less its zero point; NULL if not needed. */
    const float *scales;           /* NULL to stop at the exact integers. */
    const float *bias;             /* May be NULL. */
    rdl_activation_function function;
} rdl_epilogue;

/* widen() takes a dtype, or this for the bytes of e8m0. */
enum { RDL_EXPONENT_BYTES = RDL_BFLOAT16 + 1 };

typedef struct rdl_matmul_kernels {
    int lanes, bias;
    int integer_size; /* The bytes of an integer in blocks and panels. */

    /* `count` values of any type but float64, times `factor`, into a padded array. */
    void (*widen)(const void *values, int type, int64_t count, float factor, float *out);
    /* The reverse for 16 bits, from a padded array into another. */
    void (*narrow)(const float *values, int64_t count, rdl_dtype dtype, void *out);
    /* Words, in whole squares of `lanes` by `lanes`. Strides are in bytes. */
    void (*transpose)(const void *source, int64_t source_stride, int64_t rows, int64_t columns,
                      void *target, int64_t target_stride);

    /* Each writes `count` values of each row from `column`, both multiples of 64, with rows
     * `stride` bytes apart: as float32, or as unsigned codes less `offset` in 1 or `integer_size`
     * bytes. */
    void (*pack_floats)(const rdl_rows *rows, int64_t column, int64_t count, void *out,
                        int64_t stride);
    void (*pack_integers)(const rdl_rows *rows, int64_t column, int64_t count, int offset, int size,
                          void *out, int64_t stride);
    /* The scales and zeros of their segments. Here `column` is a multiple of RDL_ROW_GRAIN. */
    void (*pack_scales)(const rdl_rows *rows, int64_t column, int64_t count, rdl_gemm_row *block);
    /* The sum of each segment of `count` signed bytes, which is a multiple of RDL_ROW_GRAIN. */
    void (*sum_segments)(const void *values, int64_t count, float *out);

    void (*gemm)(const rdl_gemm *gemm);

    /* Puts `count` float32 values or bytes, which are padded to RDL_ROW_GRAIN, into the order in
     * which GEMV unpacks nibbles. */
    void (*arrange)(void *values, int64_t count, int size, bool high_first);
    /* One sum for each of the rows, into a padded array. */
    void (*gemv)(rdl_matmul_kind kind, const rdl_rows *rows, const rdl_gemv_input *x,
                 uint32_t *sums);

    void (*prepared)(const rdl_prepared_tile *tile);
    rdl_token_layout (*token_layout)(rdl_prepared_form form, bool scaled);
    /* Both are NULL if bytes need no widening. The first takes a multiple of RDL_SEGMENT values,
     * padded to 64, and returns false if the token has too many strays. The second takes a tile of
     * BYTES that is not `scaled`, with up to RDL_SMALL_TILE such tokens `stride` bytes apart. */
    bool (*split)(const char *values, int64_t depth, rdl_split split, rdl_split_token *token);
    void (*prepared_split)(const rdl_prepared_tile *tile, rdl_split split, int64_t stride);

    void (*blocks)(const rdl_block_panels *panels, const rdl_block_tile *tile);
    void (*expand_blocks)(const rdl_block_panels *panel, const rdl_expanded_panel *out);

    void (*finish)(const rdl_epilogue *epilogue);

    rdl_layer_kernels layers;
} rdl_matmul_kernels;

typedef struct rdl_strip_kernels rdl_strip_kernels; /* In strips.h. */

/* The matmul kernels as compiled for a backend and some of its features. */
typedef struct rdl_kernel_set {
    const char *name; /* Such as "avx2+dot". */
    rdl_backend backend;
    rdl_features needs;
    const rdl_matmul_kernels *matmul;
    const rdl_strip_kernels *floats, *bfloat16; /* The second may be NULL. */
} rdl_kernel_set;

/* Those that this machine can run, from the scalar one to the best; NULL past the end. */
const rdl_kernel_set *rdl_kernel_set_at(size_t index);

/* The best of the backend's that need no more than `features`. */
const rdl_kernel_set *rdl_kernel_set_for(rdl_backend backend, rdl_features features);

static inline const rdl_matmul_kernels *rdl_matmul_kernels_for(rdl_backend backend,
                                                               rdl_features features) {
    return rdl_kernel_set_for(backend, features)->matmul;
}

#endif

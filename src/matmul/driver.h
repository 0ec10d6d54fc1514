/* A matmul whose arguments have been checked. It has three parts: packing the activations
 * (activations.c), multiplying (driver.c, floats.c for floats, or prepared.c and blocks.c for
 * integers on prepared weights) and writing the results (output.c). run.c takes one or more matmuls
 * through them. */
#ifndef RDL_MATMUL_DRIVER_H
#define RDL_MATMUL_DRIVER_H

#include "matmul/operand.h"

enum { RDL_BLOCK_ROWS = 96 }; /* The most rows of weights that are multiplied at once. */

typedef struct rdl_matmul_output {
    rdl_view view;       /* For `out`. */
    rdl_decoder encoder; /* For `quantized_out`, whose codes wait in `codes` until none is NaN. */
    uint8_t *codes;
    _Atomic bool unstorable;
} rdl_matmul_output;

/* A worker's memory. */
typedef struct rdl_matmul_workspace {
    rdl_operand_workspace weights, x;
    char *staging;           /* For strided activations. */
    rdl_quantized quantized; /* Of the activations of one panel. */
    char *records;           /* A panel's rows, before they are transposed. */
    rdl_gemm_row *block;
    uint32_t *sums, *results;
    float *terms;
    struct {
        uint8_t *cells;
        float *scales, *zeros;
        char *decoded;
    } strip;
    uint8_t *panels; /* Blocks that were not prepared. */
    char *ones;      /* A record to sum the weights with, if `x` has a zero point. */
    uint32_t zeros[RDL_BLOCK_ROWS + RDL_PADDING], centered_sums[RDL_BLOCK_ROWS + RDL_PADDING];
    float scales[RDL_BLOCK_ROWS + RDL_PADDING];
} rdl_matmul_workspace;

typedef struct rdl_matmul_job rdl_matmul_job;

/* The stages of one way to multiply. The last two work on rows [first, first + count) of `x`. */
typedef struct rdl_matmul_driver {
    void (*take_workspace)(const rdl_matmul_job *job, rdl_arena *arena,
                           rdl_matmul_workspace *workspace);
    void (*pack)(const rdl_matmul_job *job, int worker, int64_t first, int64_t last);
    void (*multiply)(rdl_matmul_job *job, int worker);
} rdl_matmul_driver;

/* How a driver packs activations. Matmuls that agree on all this, and on `x`, pack it once. */
typedef struct rdl_packing {
    int64_t variant; /* Whatever else the driver's arrangement depends on. */
    int64_t most;    /* Rows that are packed at once. */
    int64_t tile;    /* Rows that one worker packs together. */
    int64_t grain;   /* The memory has room for a multiple of this many rows. */
    int64_t row_size;
} rdl_packing;

typedef struct rdl_prepared_plan {
    rdl_prepared_tile first; /* With the first panel, and no tokens. */
    rdl_token_layout layout;
    bool splits; /* Tiles whose tokens allow it are split. */
    uint8_t table[16];
} rdl_prepared_plan;

typedef struct rdl_float_plan {
    const rdl_strip_kernels *kernels;
    bool prepared, expands, fused; /* Prepared weights are strips, or blocks that expand to them. */
    rdl_row_format format;         /* Of prepared codes. */
    int64_t depth;                 /* The columns that a kernel takes at once. */
    int64_t token_stride;
    uintptr_t scale_step; /* Bytes of a strip's stored scales for each word of a row. */
} rdl_float_plan;

struct rdl_matmul_job {
    rdl_product given; /* `activations` is left set only if they are quantized panel by panel. */
    rdl_team team;
    const rdl_matmul_kernels *kernels;
    int64_t m, n, k;
    rdl_view x;
    rdl_operand_form weight_form, x_form;
    rdl_operand weights, quantized_x;
    float *bias;
    rdl_matmul_output output;

    bool has_blocks; /* The weights' prepared form is panels of `blocks`. */
    rdl_block_format blocks;
    rdl_matmul_kind kind;
    bool wide;      /* An integer sum could pass int32. */
    bool uses_gemv; /* Each row of activations is multiplied alone. Otherwise they form panels. */
    /* A packed row of activations is a *record*: its values, padded with zeros to `padded_k`,
     * then each segment's sum, then each segment's scale. */
    int64_t padded_k, value_size, record_size;
    rdl_prepared_plan prepared;
    rdl_float_plan floats;

    const rdl_matmul_driver *driver;
    rdl_packing packing;
    bool shares_packed;   /* With the matmul before it. */
    int64_t first, count; /* The rows of activations that `packed` holds. */
    char *packed;
    rdl_row_terms *row_terms;
    rdl_matmul_workspace *workspaces;
    rdl_progress *progress;
};

static inline bool rdl_weights_are_panels(const rdl_matmul_job *job) {
    return job->weights.decoder.setup.codes->kind == RDL_PLANE_PANELS;
}

static inline int64_t rdl_block_panel_size(const rdl_matmul_job *job) {
    return rdl_block_bytes(job->blocks.shape, job->k);
}

static inline int64_t rdl_record_sums(const rdl_matmul_job *job) {
    return job->padded_k * job->value_size;
}

static inline int64_t rdl_record_scales(const rdl_matmul_job *job) {
    return rdl_record_sums(job) + job->padded_k / RDL_SEGMENT * 4;
}

/* What is subtracted from an activation's unsigned code to make it a signed byte. */
static inline int rdl_activation_offset(const rdl_operand_form *form) {
    return form->format.origin == 0 && form->reach > INT8_MAX ? 128 : form->format.origin;
}

/* Whether such a signed byte of 0 may stand for another value. */
static inline bool rdl_has_signed_zero(const rdl_operand_form *form) {
    return form->zero_points || rdl_activation_offset(form) != form->format.origin;
}

/* Sets `has_blocks`, `blocks`, `kind` and `wide` from the weights' scheme and the forms. */
void rdl_matmul_classify(rdl_matmul_job *job, const rdl_scheme *weights);

/* Whether the kernel for prepared weights computes this kind of matmul. */
bool rdl_prepared_kernel_takes(const rdl_matmul_job *job);

/* Each sets `driver` and `packing`. The first chooses, and may call another. */
void rdl_matmul_plan(rdl_matmul_job *job);
void rdl_matmul_plan_prepared(rdl_matmul_job *job);
void rdl_matmul_plan_floats(rdl_matmul_job *job);
void rdl_matmul_plan_blocks(rdl_matmul_job *job);

/* Runs matmuls that have one team. Their operands are open, no output is empty, and the
 * floating-point environment is the default one. */
rdl_status rdl_matmul_run(rdl_matmul_job **jobs, int count);

/* rdl_take_items() for the job's `total` units of weights, or 0 once the call is interrupted. */
int64_t rdl_matmul_claim(const rdl_matmul_job *job, int worker, int64_t total, int64_t step,
                         int *turn, int64_t *first);

/* What reading `rows` of activations at once takes. */
void rdl_activation_workspace_take(const rdl_matmul_job *job, rdl_arena *arena, int64_t rows,
                                   rdl_matmul_workspace *workspace);

/* Some rows of quantized activations. It points into itself. */
typedef struct rdl_activation_rows {
    const rdl_operand *operand; /* NULL if the activations are floats. */
    int64_t first;              /* The place of the rows in it. */
    rdl_operand fresh;
    rdl_team alone;
    int64_t shape[2];
} rdl_activation_rows;

/* Quantizes them into the workspace, unless they came quantized. */
void rdl_activation_rows_open(const rdl_matmul_job *job, rdl_matmul_workspace *workspace,
                              int64_t first, int64_t count, rdl_activation_rows *rows);

/* A row of integer activations as signed bytes: in place, or in `bytes`, which is padded to 64. */
const char *rdl_signed_bytes(const rdl_matmul_job *job, const rdl_rows *row, char *bytes);

/* The `pack` of driver.c. */
void rdl_pack_activations(const rdl_matmul_job *job, int worker, int64_t first, int64_t last);

/* Fetches the memory that `count` results of a row will go to. */
void rdl_matmul_expect(const rdl_matmul_job *job, int64_t row, int64_t column, int64_t count);

/* Writes `count` results of a row from a padded array: floats, or int32 sums. */
void rdl_matmul_write(rdl_matmul_job *job, int64_t row, int64_t column, int64_t count,
                      const uint32_t *results);

/* Values [begin, begin + count) as float32, into a padded array. `staging` can hold them. */
void rdl_read_floats(const rdl_matmul_kernels *kernels, const rdl_view *view, int64_t begin,
                     int64_t count, char *staging, float *out);

#endif

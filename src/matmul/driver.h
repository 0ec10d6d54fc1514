/* A checked matrix product, shared by its three stages: preparing the activations, multiplying,
 * and writing the results. */
#ifndef RDL_MATMUL_DRIVER_H
#define RDL_MATMUL_DRIVER_H

#include "matmul/operand.h"

enum { RDL_BLOCK_ROWS = 96 }; /* The most rows of weights that are multiplied at once. */

typedef struct rdl_product_output {
    rdl_view view;       /* For `out`. */
    rdl_decoder encoder; /* For `quantized_out`, whose codes wait in `codes` until none is NaN. */
    uint8_t *codes;
    _Atomic bool unstorable;
} rdl_product_output;

/* A worker's memory. */
typedef struct rdl_product_room {
    rdl_operand_room weights, x;
    char *panel;             /* Strided activations. */
    rdl_quantized quantized; /* Of a strip's activations. */
    char *records;           /* A strip, before it is transposed. */
    rdl_tile_row *tile;
    uint32_t *sums, *results;
    float *terms;
    uint32_t zeros[RDL_BLOCK_ROWS + RDL_PADDING], centered_sums[RDL_BLOCK_ROWS + RDL_PADDING];
    float scales[RDL_BLOCK_ROWS + RDL_PADDING];
} rdl_product_room;

typedef struct rdl_product_job {
    rdl_product given; /* `activations` is left set only if they are quantized strip by strip. */
    rdl_team team;
    const rdl_product_kernels *kernels;
    int64_t m, n, k;
    rdl_view x;
    rdl_operand_form weight_form, x_form;
    rdl_operand weights, quantized_x;
    float *bias;
    rdl_product_output output;

    rdl_product_kind kind;
    bool wide;    /* An integer sum could pass int32. */
    bool by_rows; /* Each row of activations is multiplied alone; otherwise they form strips. */
    /* A prepared row of activations is a *record*: its values, padded with zeros to `padded_k`,
     * then for each segment a sum, and then a scale. */
    int64_t padded_k, value_size, record_size;
    int64_t first, count; /* The rows of activations in hand. */
    char *prepared;
    rdl_row_terms *row_terms;
    const void *ones; /* A record of them, if the activations have a zero to take out. */
    rdl_product_room *rooms;
} rdl_product_job;

static inline int64_t rdl_record_sums(const rdl_product_job *job) {
    return job->padded_k * job->value_size;
}

static inline int64_t rdl_record_scales(const rdl_product_job *job) {
    return rdl_record_sums(job) + job->padded_k / RDL_SEGMENT * 4;
}

/* What a level of the activations loses to become a signed byte. */
static inline int rdl_activation_offset(const rdl_operand_form *form) {
    return form->format.origin == 0 && form->reach > INT8_MAX ? 128 : form->format.origin;
}

/* Sets `kind` and `wide` from the forms. */
void rdl_product_classify(rdl_product_job *job);

/* The operands are open, the output is not empty, and the environment is the default one. */
rdl_status rdl_product_run(rdl_product_job *job);

/* A task that prepares the rows in hand. */
void rdl_product_prepare(void *argument, int worker);

/* Writes `count` results of a row from a padded array: floats, or int32 sums. */
void rdl_product_write(rdl_product_job *job, int64_t row, int64_t column, int64_t count,
                       const uint32_t *results);

/* Values [begin, begin + count) as float32, into a padded array. `panel` has room for them. */
void rdl_read_floats(const rdl_product_kernels *kernels, const rdl_view *view, int64_t begin,
                     int64_t count, char *panel, float *out);

#endif

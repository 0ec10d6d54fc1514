/* The kernel that rounds some columns of weights under trial scales, with the conventions of
 * kernels/kernels.h. Each lane is a row of weights, so every backend gives the same bits. */
#ifndef RDL_KERNELS_FIT_FIT_H
#define RDL_KERNELS_FIT_FIT_H

#include "kernels/kernels.h"

enum { RDL_FIT_ROWS = 64 };

/* One column of a panel of rows. */
typedef float rdl_fit_column[RDL_FIT_ROWS];

/* A value is scale * (level - zero_point) - offset. */
typedef struct rdl_fit_scales {
    _Alignas(64) rdl_fit_column scale;
    rdl_fit_column zero_point, offset;
} rdl_fit_scales;

/* Weighted sums over the columns. r is what rounding took from a target, and q is the level less
 * the zero point. */
typedef struct rdl_fit_sums {
    _Alignas(64) rdl_fit_column rr;
    rdl_fit_column rq, qq, r, q;
} rdl_fit_sums;

/* Columns are rounded from the last to the first. What is rounded is a column's target plus the
 * sum, from the last column on, of feedback[column][later] * errors[later]. */
typedef struct rdl_fit_span {
    const rdl_cast *cast; /* Its element fits 32-bit lanes. */
    int64_t count;
    const rdl_fit_column *values, *targets;
    const float *weights;
    const float *feedback;  /* [count][count], or NULL. */
    rdl_fit_column *errors; /* Gets each value less its result. */
} rdl_fit_span;

typedef struct rdl_fit_kernels {
    /* All columns have the same scales. */
    void (*attempt)(const rdl_fit_span *span, const rdl_fit_scales *scales, rdl_fit_sums *sums);
    /* Column j has scales[j * step]. */
    void (*encode)(const rdl_fit_span *span, const rdl_fit_scales *scales, int64_t step,
                   uint32_t (*codes)[RDL_FIT_ROWS]);
} rdl_fit_kernels;

const rdl_fit_kernels *rdl_fit_kernels_for(rdl_backend backend);

#endif

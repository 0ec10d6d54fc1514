/* A view of floating-point values in the caller's memory. */
#ifndef ROUNDEL_TENSOR_H
#define ROUNDEL_TENSOR_H

#include <roundel/context.h>
#include <stdint.h>

#define RDL_MAX_RANK 64

typedef enum rdl_dtype {
    RDL_FLOAT32 = 0,
    RDL_FLOAT64 = 1,
    RDL_FLOAT16 = 2,
    RDL_BFLOAT16 = 3
} rdl_dtype;

/* Values are in the machine's byte order and need no alignment. A tensor holds fewer than 2^56 of
 * them. An output must not overlap itself, nor any input unless the function allows it. Two
 * tensors overlap if the ranges from their lowest to their highest addresses do. */
typedef struct rdl_tensor {
    void *data; /* The first value. May be NULL if there are none. */
    rdl_dtype dtype;
    int rank;               /* 0..RDL_MAX_RANK */
    const int64_t *shape;   /* `rank` sizes */
    const int64_t *strides; /* `rank` steps in bytes, of any sign; NULL for dense row-major */
} rdl_tensor;

/* How far one tensor is from another. SQNR in decibels is 10 log10(signal / noise). */
typedef struct rdl_difference {
    size_t struct_size;
    double signal;      /* Sum of the squares of the reference. */
    double noise;       /* Sum of the squares of the differences. */
    double max_error;   /* Largest magnitude of a difference. */
    int64_t not_finite; /* Pairs left out of the above for holding a NaN or an infinity. */
    int64_t flushed;    /* Finite references other than zero whose partner is zero. */
} rdl_difference;

/* Compares two tensors of one shape and any dtypes. The sums are float64 and have one fixed order,
 * whatever the backend, thread count and strides. */
RDL_API rdl_status rdl_compare(rdl_context *context, const rdl_tensor *reference,
                               const rdl_tensor *other, rdl_difference *difference);

/* The mean of all values, from a float64 sum in the same fixed order. NaN if there are none. */
RDL_API rdl_status rdl_mean(rdl_context *context, const rdl_tensor *x, double *mean);

#endif

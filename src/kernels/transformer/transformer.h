/* The float32 kernels between a transformer's matmuls, with the conventions of kernels/kernels.h.
 * A sum along a row has RDL_SUM_LANES partial sums, each of every RDL_SUM_LANES-th value in order,
 * which are then added by halves. So every backend gives the same bits. */
#ifndef RDL_KERNELS_TRANSFORMER_TRANSFORMER_H
#define RDL_KERNELS_TRANSFORMER_TRANSFORMER_H

#include "kernels/kernels.h"

/* Every `count` and `columns` below is a multiple of this. */
enum { RDL_SUM_LANES = 16 };

/* c[rows][columns] += a[rows][depth] b[depth][columns], by fused multiply-adds in order. */
typedef struct rdl_small_gemm {
    const float *a;
    const char *b;
    float *c;
    int64_t a_stride, c_stride; /* In values. */
    int64_t b_stride;           /* In bytes. */
    int64_t rows, depth, columns;
    bool first; /* `c` starts from zero. */
} rdl_small_gemm;

enum { RDL_CODE_GRAIN = 32 };

/* Makes `b` rows of two's complement codes, low nibble first, which stand for fl(code * scale). */
typedef struct rdl_scaled_codes {
    int bits;            /* 4 or 8. */
    const float *scales; /* [depth][columns / group] */
    int64_t group;       /* A multiple of RDL_CODE_GRAIN that divides the columns. */
    int64_t lookahead;   /* Bytes from each code to prefetch. */
} rdl_scaled_codes;

typedef struct rdl_transformer_kernels {
    /* weight * (x * (1 / sqrt(sum(x^2) / count + epsilon))). `out` may be `x`. */
    void (*normalize)(const float *x, const float *weight, int64_t count, float epsilon,
                      float *out);
    /* One head, in place. */
    void (*rotate)(float *x, const float *cos, const float *sin, int64_t count);
    /* Multiplies each value by 1 / sqrt(order). Then for h = 1, 2, 4 and so on below `order`, each
     * a and b that are h * stride apart, in runs of twice that, become a + b and a - b. Both are
     * powers of two, whose product is at least RDL_SUM_LANES and divides `count`. */
    void (*hadamard)(float *x, int64_t count, int64_t order, int64_t stride);
    /* Each score becomes exp(scale * score - the largest such), or 0 from index `length` on and
     * where `mask`, unless it is NULL, is 0. Returns their sum. */
    float (*exponentiate)(float *scores, int64_t count, int64_t length, const uint8_t *mask,
                          float scale);
    void (*gemm)(const rdl_small_gemm *gemm);
    void (*gemm_codes)(const rdl_small_gemm *gemm, const rdl_scaled_codes *codes);
    /* gates = gates / (1 + exp(-gates)) * x */
    void (*gate)(float *gates, const float *x, int64_t count);
    void (*add)(float *sums, const float *x, int64_t count);
} rdl_transformer_kernels;

const rdl_transformer_kernels *rdl_transformer_kernels_for(rdl_backend backend);

#endif

/* Sums of values or of squares, in an order that no lane count changes. Needs 64-bit lanes. */
#ifndef RDL_KERNELS_REDUCE_SQUARES_H
#define RDL_KERNELS_REDUCE_SQUARES_H

#include "kernels/kernels.h"
#include "math/dtype.h"
#include "math/square.h"

enum { SQUARE_VECTORS = SQUARE_SUMS / LANES };

LANE_INLINE void add_terms(vreal sums[SQUARE_VECTORS], const char *values, rdl_dtype dtype,
                           int64_t count, bool squared) {
    for (int64_t index = 0; index < count; index += SQUARE_SUMS) {
        UNROLLED for (int64_t k = 0; k < SQUARE_VECTORS; k++) {
            const vreal x = load_values(values, index + k * LANES, dtype);
            sums[k] += squared ? finite_square(x) : x;
        }
    }
}

LANE_INLINE double sum_terms(const void *values, rdl_dtype dtype, int64_t count, bool squared) {
    vreal sums[SQUARE_VECTORS] = {0};
    const int64_t rest = count % SQUARE_SUMS, size = rdl_dtype_size(dtype);
    if (dtype == RDL_FLOAT32) {
        add_terms(sums, values, RDL_FLOAT32, count - rest, squared);
    } else {
        add_terms(sums, values, dtype, count - rest, squared);
    }
    char last[SQUARE_SUMS * 8] = {0};
    memcpy(last, (const char *)values + (count - rest) * size, (size_t)(rest * size));
    add_terms(sums, last, dtype, rest, squared);

    double partial[SQUARE_SUMS], total = 0;
    memcpy(partial, sums, sizeof partial);
    for (int i = 0; i < SQUARE_SUMS; i++)
        total += partial[i];
    return total;
}

static double kernel_squares(const void *values, rdl_dtype dtype, int64_t count) {
    return sum_terms(values, dtype, count, true);
}

static double kernel_sum(const void *values, rdl_dtype dtype, int64_t count) {
    return sum_terms(values, dtype, count, false);
}

#endif

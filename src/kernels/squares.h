/* A sum of squares in an order that no lane count changes. Needs 64-bit lanes. */
#ifndef RDL_KERNELS_SQUARES_H
#define RDL_KERNELS_SQUARES_H

#include "kernels/kernels.h"
#include "math/dtype.h"

enum { SQUARE_SUMS = 16, SQUARE_VECTORS = SQUARE_SUMS / LANES };

LANE_INLINE void add_squares(vreal sums[SQUARE_VECTORS], const char *values, rdl_dtype dtype,
                             int64_t count) {
    for (int64_t index = 0; index < count; index += SQUARE_SUMS) {
        UNROLLED for (int64_t k = 0; k < SQUARE_VECTORS; k++) {
            const vreal x = load_values(values, index + k * LANES, dtype);
            sums[k] += v_keep(V_MASK(x * x <= DBL_MAX), x * x);
        }
    }
}

static double kernel_squares(const void *values, rdl_dtype dtype, int64_t count) {
    vreal sums[SQUARE_VECTORS] = {0};
    const int64_t rest = count % SQUARE_SUMS, size = rdl_dtype_size(dtype);
    if (dtype == RDL_FLOAT32) {
        add_squares(sums, values, RDL_FLOAT32, count - rest);
    } else {
        add_squares(sums, values, dtype, count - rest);
    }
    char last[SQUARE_SUMS * 8] = {0};
    memcpy(last, (const char *)values + (count - rest) * size, (size_t)(rest * size));
    add_squares(sums, last, dtype, rest);

    double partial[SQUARE_SUMS], total = 0;
    memcpy(partial, sums, sizeof partial);
    for (int i = 0; i < SQUARE_SUMS; i++)
        total += partial[i];
    return total;
}

#endif

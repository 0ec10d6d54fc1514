/* The squared error of each run, in an order that no lane count changes. Needs 64-bit lanes. */
#ifndef RDL_KERNELS_REDUCE_ERRORS_H
#define RDL_KERNELS_REDUCE_ERRORS_H

#include "kernels/kernels.h"
#include "math/dtype.h"

enum { ERROR_SUMS = 8, ERROR_VECTORS = ERROR_SUMS / LANES };

LANE_INLINE void add_squared_differences(vreal sums[ERROR_VECTORS], const char *x, const char *y,
                                         rdl_dtype dtype, int64_t count) {
    for (int64_t index = 0; index < count; index += ERROR_SUMS) {
        UNROLLED for (int64_t k = 0; k < ERROR_VECTORS; k++) {
            const int64_t at = index + k * LANES;
            const vreal difference = load_values(x, at, dtype) - load_values(y, at, dtype);
            sums[k] += difference * difference;
        }
    }
}

LANE_INLINE double run_error(const char *x, const char *y, rdl_dtype dtype, int64_t count) {
    vreal sums[ERROR_VECTORS] = {0};
    const int64_t rest = count % ERROR_SUMS, whole = count - rest, size = rdl_dtype_size(dtype);
    add_squared_differences(sums, x, y, dtype, whole);
    if (rest > 0) {
        char last[2][ERROR_SUMS * 8] = {0};
        memcpy(last[0], x + whole * size, (size_t)(rest * size));
        memcpy(last[1], y + whole * size, (size_t)(rest * size));
        add_squared_differences(sums, last[0], last[1], dtype, rest);
    }
    double partial[ERROR_SUMS], total = 0;
    memcpy(partial, sums, sizeof partial);
    UNROLLED for (int i = 0; i < ERROR_SUMS; i++) total += partial[i];
    return total;
}

LANE_INLINE void run_errors_of(const char *x, const char *y, rdl_dtype dtype, rdl_runs runs,
                               double *errors) {
    const int64_t size = rdl_dtype_size(dtype);
    int64_t index = 0;
    /* Runs of one value, as in a group for each column, take a lane each. */
    for (; runs.length == 1 && runs.count >= LANES; runs.count -= LANES, index += LANES) {
        const vreal difference = load_values(x, index, dtype) - load_values(y, index, dtype);
        v_store(errors, v_load(errors) + difference * difference);
        errors += LANES;
    }
    while (runs.count > 0) {
        const int64_t count = rdl_runs_next(&runs);
        *errors++ += run_error(x + index * size, y + index * size, dtype, count);
        index += count;
    }
}

static void kernel_run_errors(const void *x, const void *y, rdl_dtype dtype, rdl_runs runs,
                              double *errors) {
    if (dtype == RDL_FLOAT32) {
        run_errors_of(x, y, RDL_FLOAT32, runs, errors);
    } else if (dtype == RDL_BFLOAT16) {
        run_errors_of(x, y, RDL_BFLOAT16, runs, errors);
    } else {
        run_errors_of(x, y, dtype, runs, errors);
    }
}

#endif

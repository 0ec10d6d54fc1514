/* The highest and the lowest value of each group, for the rules that have offsets. */
#ifndef RDL_KERNELS_REDUCE_RANGE_H
#define RDL_KERNELS_REDUCE_RANGE_H

#include "kernels/kernels.h"
#include "math/dtype.h"

/* Between the bits of reals and signed integers in the same order, with -0 below +0 and a NaN
 * beyond the infinity of its sign. It is its own inverse, and a complement negates the real. */
LANE_INLINE vbits range_key(vbits bits) {
    return bits ^ (v_less_bits(bits, v_splat_bits(0)) & ~SIGN_BIT);
}

/* A run shorter than a vector, with its last value repeated. */
LANE_INLINE vreal range_load_short(const char *values, int64_t length, rdl_dtype dtype) {
    const int64_t size = rdl_dtype_size(dtype);
    char padded[LANES * sizeof(double)];
    for (int64_t i = 0; i < LANES; i++)
        memcpy(padded + i * size, values + rdl_min(i, length - 1) * size, (size_t)size);
    return load_values(padded, 0, dtype);
}

LANE_INLINE void range_runs(const char *values, rdl_dtype dtype, rdl_runs runs, rdl_extremes out) {
    for (int64_t first = 0; runs.count > 0; first += LANES) {
        vbits highest[LANES], lowest[LANES];
        for (int run = 0; run < LANES; run++) {
            const int64_t length = rdl_runs_next(&runs);
            vreal x = v_splat(0);
            if (length >= LANES) {
                x = load_values(values, length - LANES, dtype);
            } else if (length > 0) {
                x = range_load_short(values, length, dtype);
            }
            vbits high = range_key(v_bits(x)), low = ~high;
            for (int64_t i = 0; i + LANES < length; i += LANES) {
                const vbits key = range_key(v_bits(load_values(values, i, dtype)));
                high = v_max_bits(high, key);
                low = v_max_bits(low, ~key);
            }
            highest[run] = high;
            lowest[run] = low;
            values += length * rdl_dtype_size(dtype);
        }
        v_store_bits((real *)out.above + first, range_key(v_max_across(highest)));
        v_store_bits((real *)out.below + first, range_key(v_max_across(lowest)));
    }
}

static void measure_range(const char *values, rdl_dtype dtype, rdl_runs runs, rdl_extremes out) {
    if (dtype == RDL_FLOAT32) {
        range_runs(values, RDL_FLOAT32, runs, out);
    } else {
        range_runs(values, dtype, runs, out);
    }
}

static void merge_range_side(real *into, const real *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vbits a = v_splat_bits(0), b = a;
        if (i + LANES <= count) {
            a = range_key(v_load_bits(into + i));
            v_store_bits(into + i, range_key(v_max_bits(a, range_key(v_load_bits(from + i)))));
            continue;
        }
        const size_t size = (size_t)(count - i) * sizeof(real);
        memcpy(&a, into + i, size);
        memcpy(&b, from + i, size);
        a = range_key(v_max_bits(range_key(a), range_key(b)));
        memcpy(into + i, &a, size);
    }
}

#endif

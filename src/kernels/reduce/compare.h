/* The error between two runs of values, summed in an order that no lane count changes. */
#ifndef RDL_KERNELS_REDUCE_COMPARE_H
#define RDL_KERNELS_REDUCE_COMPARE_H

#include "kernels/kernels.h"
#include "math/dtype.h"

enum { COMPARE_SUMS = 16, COMPARE_VECTORS = COMPARE_SUMS / LANES };

typedef struct compare_state {
    vreal signal[COMPARE_VECTORS], noise[COMPARE_VECTORS];
    vreal max_error;
    vbits not_finite, flushed;
} compare_state;

LANE_INLINE void compare_block(compare_state *restrict state, const char *reference,
                               rdl_dtype reference_dtype, const char *other, rdl_dtype other_dtype,
                               int64_t index) {
    UNROLLED for (int64_t first = 0; first < COMPARE_VECTORS; first += UNROLL) {
        vreal a[UNROLL], b[UNROLL];
        load_chunk(a, reference, index + first * LANES, reference_dtype);
        load_chunk(b, other, index + first * LANES, other_dtype);
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            const vbits finite = V_MASK(v_abs(a[k]) <= DBL_MAX) & V_MASK(v_abs(b[k]) <= DBL_MAX);
            const vreal error = v_keep(finite, v_abs(a[k] - b[k]));
            state->signal[first + k] += v_keep(finite, a[k] * a[k]);
            state->noise[first + k] += error * error;
            state->max_error = v_max(state->max_error, error);
            state->not_finite -= ~finite;
            state->flushed -= finite & V_MASK(a[k] != 0) & V_MASK(b[k] == 0);
        }
    }
}

static rdl_sums kernel_compare(const void *reference, rdl_dtype reference_dtype, const void *other,
                               rdl_dtype other_dtype, int64_t count) {
    compare_state state = {0};
    const int64_t rest = count % COMPARE_SUMS;
    const int64_t whole = count - rest;
    for (int64_t i = 0; i < whole; i += COMPARE_SUMS) {
        compare_block(&state, reference, reference_dtype, other, other_dtype, i);
    }
    if (rest > 0) {
        char a[COMPARE_SUMS * 8] = {0}, b[COMPARE_SUMS * 8] = {0};
        const int64_t a_size = rdl_dtype_size(reference_dtype),
                      b_size = rdl_dtype_size(other_dtype);
        memcpy(a, (const char *)reference + whole * a_size, (size_t)(rest * a_size));
        memcpy(b, (const char *)other + whole * b_size, (size_t)(rest * b_size));
        compare_block(&state, a, reference_dtype, b, other_dtype, 0);
    }

    double signal[COMPARE_SUMS], noise[COMPARE_SUMS], max_error[LANES];
    int64_t not_finite[LANES], flushed[LANES];
    memcpy(signal, state.signal, sizeof signal);
    memcpy(noise, state.noise, sizeof noise);
    v_store(max_error, state.max_error);
    v_store_bits(not_finite, state.not_finite);
    v_store_bits(flushed, state.flushed);
    rdl_sums sums = {0};
    for (int i = 0; i < COMPARE_SUMS; i++) {
        sums.signal += signal[i];
        sums.noise += noise[i];
    }
    for (int lane = 0; lane < LANES; lane++) {
        if (max_error[lane] > sums.max_error) sums.max_error = max_error[lane];
        sums.not_finite += not_finite[lane];
        sums.flushed += flushed[lane];
    }
    return sums;
}

#endif

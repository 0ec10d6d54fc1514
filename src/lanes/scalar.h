/* One lane of plain C. */
#ifndef RDL_LANES_SCALAR_H
#define RDL_LANES_SCALAR_H

#include "lanes/lanes.h"
#include "lanes/lookup.h"

LANE_INLINE vreal v_select(vbits mask, vreal a, vreal b) {
    return v_real((mask & v_bits(a)) | (~mask & v_bits(b)));
}

LANE_INLINE bool v_any(vbits mask) { return mask != 0; }
LANE_INLINE vreal v_min(vreal limit, vreal x) { return limit < x ? limit : x; }
LANE_INLINE vreal v_max(vreal limit, vreal x) { return limit > x ? limit : x; }
LANE_INLINE vbits v_min_bits(vbits a, vbits b) { return (vsigned)a < (vsigned)b ? a : b; }
LANE_INLINE vbits v_max_bits(vbits a, vbits b) { return (vsigned)a > (vsigned)b ? a : b; }
LANE_INLINE vbits v_max_across(const vbits v[LANES]) { return v[0]; }

#ifdef __CUDACC__

LANE_INLINE vreal v_rint(vreal x) { return rint(x); }
LANE_INLINE vreal v_floor(vreal x) { return floor(x); }
LANE_INLINE vreal v_ceil(vreal x) { return ceil(x); }
LANE_INLINE vreal v_trunc(vreal x) { return trunc(x); }

#else

/* Without SSE4.1, libm's rounding functions are calls. */
LANE_INLINE vreal v_rint(vreal x) {
    const real whole = (real)EXPONENT_ONE;
    return v_abs(x) < whole ? v_with_sign((v_abs(x) + whole) - whole, x) : x;
}

LANE_INLINE vreal v_floor(vreal x) {
    const vreal nearest = v_rint(x);
    return nearest - v_keep(V_MASK(nearest > x), 1);
}

LANE_INLINE vreal v_ceil(vreal x) { return -v_floor(-x); }
LANE_INLINE vreal v_trunc(vreal x) { return v_with_sign(v_floor(v_abs(x)), x); }

#endif

LANE_INLINE vbits v_to_int(vreal x) {
    return v_abs(x) < (real)SIGN_BIT ? (vbits)(vsigned)v_rint(x)
                                     : 0; /* The cast needs a number in range. */
}

LANE_INLINE vreal v_exact_mul_add(vreal a, vreal b, vreal c) { return a * b + c; }
LANE_INLINE vreal v_from_int(vbits x) { return (real)(vsigned)x; }

LANE_INLINE vbits v_load_narrow(const void *source, int size) {
    uint16_t two;
    uint32_t four;
    if (size == 1) return *(const uint8_t *)source;
    if (size == 2) {
        memcpy(&two, source, 2);
        return two;
    }
    memcpy(&four, source, 4);
    return four;
}

LANE_INLINE void v_store_narrow(char *target, const vbits v[UNROLL], int size, bool stream) {
    (void)stream;
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        if (size == 1) memcpy(target + k, &v[k], 1);
        if (size == 2) memcpy(target + 2 * k, &v[k], 2);
        if (size == 4) memcpy(target + 4 * k, &v[k], 4);
    }
}

LANE_INLINE void v_put(void *target, vbits x, bool stream) {
    (void)stream;
    v_store_bits(target, x);
}

LANE_INLINE void v_fence(void) {}

#if LANE_BITS == 32

LANE_INLINE vbits v_mul_high(vbits a, vbits b) { return (vbits)(((uint64_t)a * b) >> 32); }
LANE_INLINE vreal v_sqrt(vreal x) { return sqrtf(x); }

#else

LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) { return fma(a, b, c); }

/* Volatile, because gcc 12's vectoriser cancels the two conversions against each other. */
LANE_INLINE vreal v_round_single(vreal x) {
#ifdef __CUDACC__
    return (float)x;
#else
    const volatile float single = (float)x;
    return single;
#endif
}

LANE_INLINE vreal v_load_single(const void *source) {
    float x;
    memcpy(&x, source, sizeof x);
    return x;
}

LANE_INLINE void v_store_single(void *target, vreal x) {
    const float single = (float)x;
    memcpy(target, &single, sizeof single);
}

#endif
#endif

/* Small operations that the rest of src/math shares. Like all of it, this is included after an ISA
 * header from src/lanes. */
#ifndef RDL_MATH_COMMON_H
#define RDL_MATH_COMMON_H

#include "lanes/lanes.h"

LANE_INLINE vreal v_constant(double x) { return v_splat((real)x); }

LANE_INLINE double power_of_two(int exponent) {
    const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* floor(log2 x) for a positive normal number. */
LANE_INLINE int exponent_of(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (int)(bits >> 52) - 1023;
}

LANE_INLINE vbits v_select_bits(vbits mask, vbits a, vbits b) {
    return v_bits(v_select(mask, v_real(a), v_real(b)));
}

/* 2 / x for a normal power of two, which unlike 1 / x is always normal too. */
LANE_INLINE vreal v_twice_inverse(vreal x) { return v_real(EXPONENT_BITS - v_bits(x)); }

/* NaN or infinite. */
LANE_INLINE vbits v_is_special(vreal x) {
    return V_MASK((v_bits(x) & EXPONENT_BITS) == EXPONENT_BITS);
}

/* NaN passes. */
LANE_INLINE vreal v_clamp(vreal x, vreal low, vreal high) { return v_min(high, v_max(low, x)); }

/* Raises a smaller magnitude to `least`. Zeros and NaN pass. */
LANE_INLINE vreal v_at_least(vreal x, vreal least) {
    return v_with_sign(v_max(v_keep(V_MASK(x != 0), least), v_abs(x)), x);
}

/* Processors disagree on which NaN an operation returns. */
LANE_INLINE vreal v_canonical(vreal x) { return v_select(v_is_nan(x), v_nan(), x); }

/* The exact sum `nearest` + `error` rounded to odd, which a later, coarser rounding cannot tell
 * from the exact sum. A NaN error counts as none. */
LANE_INLINE vreal v_to_odd(vreal nearest, vreal error) {
    const vbits inexact = V_MASK(v_abs(error) > 0) & 1;
    const vbits too_large = (v_bits(error) ^ v_bits(nearest)) >> (LANE_BITS - 1);
    return v_real((v_bits(nearest) - (inexact & too_large)) | inexact);
}

/* With Knuth's two-sum for the error. */
LANE_INLINE vreal v_add_to_odd(vreal a, vreal b) {
    const vreal sum = a + b;
    const vreal from_b = sum - a;
    return v_to_odd(sum, (a - (sum - from_b)) + (b - from_b));
}

/* Rounds the result of one operation on float32 numbers to float32, if `single`. A double has more
 * than twice the digits, so for + - * / this equals the float32 operation. */
LANE_INLINE vreal v_working(vreal x, bool single) {
#if LANE_BITS == 64
    if (single) return v_round_single(x);
#endif
    (void)single;
    return x;
}

#endif

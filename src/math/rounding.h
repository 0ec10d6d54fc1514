/* The rounding modes. Every element measures a value in steps of its grid and rounds that to a
 * whole number here. */
#ifndef RDL_MATH_ROUNDING_H
#define RDL_MATH_ROUNDING_H

#include "format/element.h"
#include "math/common.h"

typedef struct rounding_constants {
    vreal random_range; /* 2^random_bits */
    vbits random_max;
    vreal half_range; /* For offset_half_up: 2^(bits - 1), or 0 without a sign. */
    bool single;
} rounding_constants;

LANE_INLINE rounding_constants rounding_prepare(const rdl_cast *cast, bool single) {
    return (rounding_constants){
        .random_range = v_constant(power_of_two(cast->random_bits)),
        .random_max = v_splat_bits((word)((UINT64_C(1) << cast->random_bits) - 1)),
        .half_range =
            v_constant(cast->element.is_signed ? power_of_two(cast->element.bits - 1) : 0),
        .single = single};
}

/* Whether a value far below one step can round to something other than zero. */
LANE_INLINE bool rounding_sees_tiny(rdl_rounding mode) {
    return mode == RDL_ROUND_UP || mode == RDL_ROUND_DOWN || mode == RDL_ROUND_ODD;
}

/* Whether the mode keeps a finite value of this sign from overflowing. */
LANE_INLINE bool rounding_stays_finite(rdl_rounding mode, bool negative) {
    return mode == RDL_ROUND_TOWARD_ZERO || mode == RDL_ROUND_ODD ||
           mode == (negative ? RDL_ROUND_UP : RDL_ROUND_DOWN);
}

/* Where the product overflows, the magnitude is too large for one more step to change it. */
LANE_INLINE vreal round_stochastic(const rounding_constants *c, vreal steps, vbits random) {
    const vreal magnitude = v_abs(steps);
    const vreal below = v_floor(magnitude);
    const vreal dropped = v_exact_mul_add(-below, c->random_range, magnitude * c->random_range);
    const vbits up = v_less_bits(c->random_max - random, v_to_int(dropped));
    return v_with_sign(below + v_keep(up, v_splat(1)), steps);
}

/* Infinities and NaN pass, and the result has the sign of `steps` (offset_half_up aside). */
LANE_INLINE vreal round_steps(const rounding_constants *c, rdl_rounding mode, vreal steps,
                              vbits random) {
    switch (mode) {
    case RDL_ROUND_NEAREST: break;
    case RDL_ROUND_NEAREST_AWAY: {
        /* Adding a whole half would carry the number just below a half up to one. */
        const vreal almost_half = v_real(v_bits(v_splat((real)0.5)) - 1);
        return v_trunc(steps + v_with_sign(almost_half, steps));
    }
    case RDL_ROUND_TOWARD_ZERO: return v_trunc(steps);
    case RDL_ROUND_UP: return v_ceil(steps);
    case RDL_ROUND_DOWN: return v_floor(steps);
    case RDL_ROUND_ODD:
        return v_select(V_MASK(v_trunc(steps) == steps), steps, v_floor(steps * (real)0.5) * 2 + 1);
    case RDL_ROUND_STOCHASTIC: return round_stochastic(c, steps, random);
    case RDL_ROUND_OFFSET_HALF_UP:
        return v_floor(v_working(steps + (c->half_range + (real)0.5), c->single)) - c->half_range;
    }
    return v_rint(steps);
}

#endif

/* From a group's extremes to its stored scale, divisor, zero point and offset. Needs 64-bit lanes.
 */
#ifndef RDL_MATH_SCALE_H
#define RDL_MATH_SCALE_H

#include "format/scheme.h"
#include "math/cast.h"

/* The largest magnitudes among a group's positive and negative values; see rdl_extremes. */
typedef struct group_extremes {
    vreal above, below;
    vreal magnitude; /* The larger, or NaN. */
} group_extremes;

typedef struct scale_constants {
    vreal span;        /* What the rule divides by, or for a pow2 rule multiplies by. */
    vbits half_step;   /* Of the element's top binade, as bits of a significand. */
    vreal least, most; /* The magnitudes that the scale's format can store... */
    vreal of_zeros;    /* ...and the scale of a group of zeros. */
} scale_constants;

LANE_INLINE double scale_span(rdl_scale_rule rule, const rdl_element *element) {
    switch (rule) {
    case RDL_SCALE_NONE:
    case RDL_SCALE_FIXED:
    case RDL_SCALE_ABSMAX:
    case RDL_SCALE_MSE:
    case RDL_SCALE_RANGE: break;
    case RDL_SCALE_MINMAX: return element->max - element->min;
    case RDL_SCALE_SIGNED_MAX: return element->min;
    case RDL_SCALE_POW2:
    case RDL_SCALE_POW2_CEIL:
    case RDL_SCALE_POW2_EVEN: return power_of_two(-exponent_of(element->reach));
    case RDL_SCALE_POW2_RCEIL: return (float)(1 / element->reach);
    }
    return element->reach;
}

LANE_INLINE scale_constants scale_prepare(const rdl_scheme *scheme) {
    const rdl_element *element = &scheme->cast.element;
    const rdl_element *format = &scheme->scale_format->cast.element;
    const bool pow2 = rdl_rule_has(scheme->scale, RDL_RULE_POWER_OF_TWO);
    scale_constants c = {.span = v_splat(scale_span(scheme->scale, element)),
                         .half_step = v_splat_bits(EXPONENT_ONE >> element->precision)};
    c.most = v_splat(pow2 && !rdl_scale_is_nested(scheme) ? format->top_binade : format->max);
    /* The largest scale has the most negative code. Rounding saturates those of the other sign. */
    if (rdl_outer_scale_is_signed(scheme)) c.most = v_max(c.most, v_splat(-format->min));
    c.least = v_min(c.most, v_max(v_splat(format->min_positive), v_splat(scheme->scale_min)));
    const bool never_zero = scheme->scale_min > 0 || format->specials == RDL_SPECIALS_FNU;
    c.of_zeros = never_zero ? c.least : v_splat(0);
    if (format->entries && !format->has_zero && !never_zero) {
        c.of_zeros = v_splat(format->entries->values[0]);
    }
    return c;
}

/* The power of two below `x`, after `nudge` is added to its significand. */
LANE_INLINE vreal binade_of(vreal x, vbits nudge) {
    return v_real((v_bits(x) + nudge) & EXPONENT_BITS);
}

/* For groups of finite values. */
LANE_INLINE vreal scale_raw(const scale_constants *c, rdl_scale_rule rule, group_extremes group) {
    const vbits almost_one = v_splat_bits(EXPONENT_ONE - 1);
    switch (rule) {
    case RDL_SCALE_NONE:
    case RDL_SCALE_FIXED:
    case RDL_SCALE_ABSMAX:
    case RDL_SCALE_MSE: /* The search, or the offset, has replaced the magnitude. */
    case RDL_SCALE_RANGE: break;
    case RDL_SCALE_MINMAX: return (group.above + group.below) / c->span;
    case RDL_SCALE_SIGNED_MAX:
        return v_select(V_MASK(group.below > group.above), -group.below, group.above) / c->span;
    case RDL_SCALE_POW2: return binade_of(group.magnitude, v_splat_bits(0)) * c->span;
    case RDL_SCALE_POW2_CEIL: return binade_of(group.magnitude, almost_one) * c->span;
    case RDL_SCALE_POW2_EVEN: return binade_of(group.magnitude, c->half_step) * c->span;
    case RDL_SCALE_POW2_RCEIL:
        return binade_of(v_round_single(group.magnitude * c->span), almost_one);
    }
    return group.magnitude / c->span;
}

/* A group under a rule with offsets. `below` is its lowest value negated. */
typedef struct group_range {
    vreal above, below;
} group_range;

LANE_INLINE vbits range_is_finite(group_range group) {
    return V_MASK(v_abs(group.above) <= DBL_MAX) & V_MASK(v_abs(group.below) <= DBL_MAX);
}

/* The offset before it is rounded to its format; 0 in a group that is not finite. */
LANE_INLINE vreal range_offset(group_range group, vreal least, vreal most) {
    const vreal held = v_with_sign(v_abs(v_clamp(group.below, least, most)), group.below);
    return v_keep(range_is_finite(group), v_round_single(held));
}

/* The highest value with the offset added; NaN in a group that is not finite. */
LANE_INLINE vreal range_highest(group_range group, vreal offset, bool single) {
    const vreal sum =
        v_min(v_splat(single ? FLT_MAX : DBL_MAX), v_working(group.above + offset, single));
    return v_select(range_is_finite(group), v_keep(V_MASK(sum > 0), sum), v_nan());
}

/* What an outer level measures. The floor keeps its scale from vanishing under a group that is not
 * all zeros. */
LANE_INLINE vreal scale_for_outer(vreal raw, vreal magnitude, bool with_sign) {
    const vreal held = v_clamp(v_abs(raw), v_splat(0x1p-500), v_splat(FLT_MAX));
    return v_keep(V_MASK(magnitude <= DBL_MAX) & V_MASK(magnitude != 0),
                  with_sign ? v_with_sign(held, raw) : held);
}

/* Keeps a scale within what its format can store. */
LANE_INLINE vreal scale_hold(const scale_constants *c, vreal scale, vreal magnitude) {
    const vreal held = v_with_sign(v_clamp(v_abs(scale), c->least, c->most), scale);
    return v_select(V_MASK(magnitude == 0), c->of_zeros, held);
}

LANE_INLINE vreal scale_times_outer(vreal inner, vreal outer) {
    const vreal product = inner * outer;
    const vreal least = v_keep(V_MASK(product != 0), v_splat(FLT_TRUE_MIN));
    return v_round_single(v_with_sign(v_clamp(v_abs(product), least, v_splat(FLT_MAX)), product));
}

/* The inverse of that. Under an outer scale of zero any code would do, and this gives `of_zeros`.
 */
LANE_INLINE vreal scale_over_outer(vreal scale, vreal outer, vreal of_zeros) {
    /* The largest float32 may be a product that was held there. */
    const vreal inner = v_select(V_MASK(v_abs(scale) == FLT_MAX),
                                 v_with_sign(v_splat(INFINITY), scale * outer), scale / outer);
    return v_select(V_MASK(outer == 0) & ~v_is_nan(scale), of_zeros, inner);
}

/* `numerator` is 1, or the reciprocal of the outer scale. */
LANE_INLINE vreal scale_reciprocal(vreal numerator, vreal scale, bool single) {
    const vreal limit = v_splat(single ? FLT_MAX : DBL_MAX);
    return v_clamp(v_working(numerator / scale, single), -limit, limit);
}

LANE_INLINE vreal scale_zero_point(const integer_constants *levels, vreal below, vreal scale,
                                   bool single) {
    return v_min(levels->highest, levels->lowest + v_rint(v_working(below / scale, single)));
}

#endif

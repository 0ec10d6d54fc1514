/* From a group's extremes to its stored scale, divisor and zero point. Needs 64-bit lanes. */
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
    vbits nudge;       /* Added to a significand before it is dropped. */
    vreal least, most; /* The magnitudes that the scale's format can store... */
    vreal of_zeros;    /* ...and the scale of a group of zeros. */
} scale_constants;

LANE_INLINE scale_constants scale_prepare(const rdl_scheme *scheme) {
    const rdl_element *element = &scheme->cast.element;
    const rdl_element *format = &scheme->scale_format->cast.element;
    const bool pow2 = scheme->scale >= RDL_SCALE_POW2;
    double span = element->reach;
    word nudge = 0;
    if (pow2) span = power_of_two(-exponent_of(element->reach));
    if (scheme->scale == RDL_SCALE_MINMAX) span = element->max - element->min;
    if (scheme->scale == RDL_SCALE_SIGNED_MAX) span = element->min;
    if (scheme->scale == RDL_SCALE_POW2_RCEIL) span = (float)(1 / element->reach);
    if (scheme->scale == RDL_SCALE_POW2_CEIL) nudge = EXPONENT_ONE - 1;
    if (scheme->scale == RDL_SCALE_POW2_EVEN) nudge = EXPONENT_ONE >> element->precision;

    scale_constants c = {.span = v_splat(span), .nudge = v_splat_bits(nudge)};
    c.most = v_splat(pow2 && !rdl_scale_is_nested(scheme) ? format->top_binade : format->max);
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

/* For groups of finite values. pow2 serves for its ceil and even forms too. */
LANE_INLINE vreal scale_raw(const scale_constants *c, rdl_scale_rule rule, group_extremes group) {
    switch (rule) {
    case RDL_SCALE_MSE: /* The search has replaced the magnitude. */
    case RDL_SCALE_ABSMAX: return group.magnitude / c->span;
    case RDL_SCALE_MINMAX: return (group.above + group.below) / c->span;
    case RDL_SCALE_SIGNED_MAX:
        return v_select(V_MASK(group.below > group.above), -group.below, group.above) / c->span;
    case RDL_SCALE_POW2_RCEIL:
        return binade_of(v_round_single(group.magnitude * c->span), v_splat_bits(EXPONENT_ONE - 1));
    default: return binade_of(group.magnitude, c->nudge) * c->span;
    }
}

/* What an outer level measures. The floor keeps its scale from vanishing under a group that is not
 * all zeros. */
LANE_INLINE vreal scale_for_outer(vreal raw, vreal magnitude) {
    const vreal held = v_clamp(v_abs(raw), v_splat(0x1p-500), v_splat(FLT_MAX));
    return v_keep(V_MASK(magnitude <= DBL_MAX) & V_MASK(magnitude != 0), held);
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

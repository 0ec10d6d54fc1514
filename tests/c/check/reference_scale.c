#include <math.h>

#include "reference.h"

static double fl32(double value) { return reference_fl(RDL_FLOAT32, value); }

static double hold(double value, double least, double most) {
    return copysign(fmin(fmax(fabs(value), least), most), value);
}

static double hold_finite(rdl_dtype dtype, double value) {
    return hold(value, 0, dtype == RDL_FLOAT64 ? DBL_MAX : FLT_MAX);
}

static double divisor_of(const rdl_scheme *scheme, rdl_dtype dtype, double scale) {
    return scheme->reciprocal ? hold_finite(dtype, reference_fl(dtype, 1 / scale)) : scale;
}

reference_scaling reference_fixed_scaling(const rdl_scheme *scheme, rdl_dtype dtype) {
    if (scheme->scale == RDL_SCALE_NONE) return (reference_scaling){.divisor = 1, .scale = 1};
    return (reference_scaling){.divisor = divisor_of(scheme, dtype, scheme->fixed_scale),
                               .scale = scheme->fixed_scale,
                               .zero_point = (double)scheme->fixed_zero_point};
}

static int ceil_log2(double value) { return ilogb(value) + (ldexp(1, ilogb(value)) != value); }

/* Of a group that is finite and not all zeros. */
static double raw_scale(const rdl_scheme *scheme, reference_extremes extremes) {
    const rdl_element *element = &scheme->cast.element;
    const double a = reference_largest(extremes);
    const double max = element->entries ? fmax(element->max, -element->min) : element->max;
    const int emax = ilogb(max);
    switch (scheme->scale) {
    case RDL_SCALE_NONE:
    case RDL_SCALE_FIXED:
    case RDL_SCALE_MSE:
    case RDL_SCALE_RANGE:
    case RDL_SCALE_ABSMAX: break;
    case RDL_SCALE_MINMAX: return (extremes.above + extremes.below) / (element->max - element->min);
    case RDL_SCALE_SIGNED_MAX: return (extremes.above > 0 ? a : -a) / element->min;
    case RDL_SCALE_POW2: return ldexp(1, ilogb(a) - emax);
    case RDL_SCALE_POW2_CEIL: return ldexp(1, ceil_log2(a) - emax);
    case RDL_SCALE_POW2_EVEN: {
        const bool carries = ldexp(a, -ilogb(a)) >= 2 - ldexp(1, -element->precision);
        return ldexp(1, ilogb(a) + carries - emax);
    }
    case RDL_SCALE_POW2_RCEIL: {
        const double ratio = reference_product(RDL_FLOAT32, a, fl32(1 / max));
        return ratio == 0 || isinf(ratio) ? ratio : ldexp(1, ceil_log2(ratio));
    }
    }
    return a / max;
}

double reference_wanted_offset(const rdl_scheme *scheme, reference_extremes extremes) {
    if (!isfinite(extremes.above) || !isfinite(extremes.below)) return 0;
    const rdl_element *format = &scheme->offset_format->cast.element;
    const bool scaled = scheme->offset_format->scale != RDL_SCALE_NONE;
    const double least = !scaled ? format->min : format->is_signed ? -FLT_MAX : 0;
    const double held = fmin(fmax(extremes.below, least), scaled ? FLT_MAX : format->max);
    return fl32(copysign(held, extremes.below));
}

static double round_within(const rdl_cast *format, double value) {
    const double held = fmin(fmax(value, format->element.min), format->element.max);
    return reference_round(format, held == 0 ? copysign(0, value) : held, 0);
}

static double times_outer(double element, double outer) {
    const double product = fl32(element * outer);
    if (isnan(product) || element == 0 || outer == 0) return product;
    return hold(product, FLT_TRUE_MIN, FLT_MAX);
}

double reference_stored_offset(const rdl_scheme *scheme, double element, double outer) {
    return scheme->offset_format->scale == RDL_SCALE_NONE ? element : times_outer(element, outer);
}

reference_moved reference_move_under(const rdl_scheme *scheme, rdl_dtype dtype,
                                     reference_extremes extremes, double outer) {
    const rdl_cast *format = &scheme->offset_format->cast;
    const bool scaled = scheme->offset_format->scale != RDL_SCALE_NONE;
    const double exact = reference_wanted_offset(scheme, extremes);
    double element = round_within(format, outer == 0 ? 0 : fl32(exact / outer));
    if (element == 0 && !format->element.has_negative_zero) element = 0;
    const double stored = reference_stored_offset(scheme, element, outer);
    double highest =
        hold_finite(dtype, reference_fl(dtype, extremes.above + (scaled ? stored : exact)));
    if (!(highest > 0)) highest = 0;
    if (!isfinite(extremes.above) || !isfinite(extremes.below)) highest = NAN;
    return (reference_moved){{highest, 0}, scheme->exact_scale ? exact : stored, stored, element};
}

double reference_held_raw(const rdl_scheme *scheme, reference_extremes extremes) {
    const double a = reference_largest(extremes);
    if (a == 0 || !isfinite(a)) return 0;
    const double held = hold(raw_scale(scheme, extremes), 0x1p-500, FLT_MAX);
    return scheme->scale_format->scale == RDL_SCALE_SIGNED_MAX ? held : fabs(held);
}

/* The scale that `format` gives to what `of` makes of each group. */
static double outer_of(const rdl_scheme *scheme, const rdl_scheme *format,
                       double (*of)(const rdl_scheme *, reference_extremes),
                       const reference_extremes *extremes, int64_t count) {
    if (!rdl_scale_is_computed(format)) return reference_fixed_scaling(format, RDL_FLOAT64).scale;
    double first = 0;
    for (int64_t i = 0; i < count; i++) {
        if (fabs(of(scheme, extremes[i])) > fabs(first)) first = of(scheme, extremes[i]);
    }
    const bool below = first < 0 && format->scale == RDL_SCALE_SIGNED_MAX;
    const reference_extremes all = {below ? 0 : fabs(first), below ? -first : 0};
    return reference_scale(format, RDL_FLOAT64, all, 1).scaling.scale;
}

double reference_outer(const rdl_scheme *scheme, const reference_extremes *extremes,
                       int64_t count) {
    return outer_of(scheme, scheme->scale_format, reference_held_raw, extremes, count);
}

double reference_outer_offset(const rdl_scheme *scheme, const reference_extremes *extremes,
                              int64_t count) {
    return outer_of(scheme, scheme->offset_format, reference_wanted_offset, extremes, count);
}

reference_moved reference_move(const rdl_scheme *scheme, rdl_dtype dtype,
                               reference_extremes extremes) {
    if (scheme->scale != RDL_SCALE_RANGE) return (reference_moved){.extremes = extremes};
    return reference_move_under(scheme, dtype, extremes,
                                reference_outer_offset(scheme, &extremes, 1));
}

double reference_stored_scale(const rdl_scheme *scheme, double element, double outer) {
    return rdl_scale_is_nested(scheme) ? times_outer(element, outer) : element;
}

static double hold_scale(const rdl_scheme *scheme, double u) {
    const rdl_element *format = &scheme->scale_format->cast.element;
    const bool power_of_two =
        !rdl_scale_is_nested(scheme) &&
        (scheme->scale == RDL_SCALE_POW2 || scheme->scale == RDL_SCALE_POW2_CEIL ||
         scheme->scale == RDL_SCALE_POW2_EVEN || scheme->scale == RDL_SCALE_POW2_RCEIL);
    const bool is_signed = scheme->scale_format->scale == RDL_SCALE_SIGNED_MAX;
    const double most = power_of_two ? format->top_binade : format->max;
    return hold(u, fmax(scheme->scale_min, format->min_positive),
                is_signed ? fmax(most, -format->min) : most);
}

static bool lacks_zero(const rdl_element *element) {
    return element->entries && reference_codebook_near_zero(element) != 0;
}

/* A group of zeros, or one that is not finite. */
static reference_group special_group(const rdl_scheme *scheme, double a, double outer) {
    const double zero_point = scheme->scale == RDL_SCALE_MINMAX ? scheme->cast.element.min : 0;
    if (a != 0)
        return (reference_group){
            {.divisor = NAN, .scale = NAN, .zero_point = zero_point}, NAN, NAN};
    const rdl_element *format = &scheme->scale_format->cast.element;
    const double zero = lacks_zero(format) ? format->entries->values[0] : 0;
    const double u = scheme->scale_min > 0 ? hold_scale(scheme, 0) : zero;
    const double divisor = lacks_zero(&scheme->cast.element) ? NAN : 1;
    const double element = reference_round(&scheme->scale_format->cast, u, 0);
    return (reference_group){{.divisor = divisor,
                              .scale = reference_stored_scale(scheme, element, outer),
                              .zero_point = zero_point},
                             element,
                             u};
}

reference_group reference_scale(const rdl_scheme *scheme, rdl_dtype dtype,
                                reference_extremes extremes, double outer) {
    const double a = reference_largest(extremes);
    if (a == 0 || !isfinite(a)) return special_group(scheme, a, outer);

    const bool nested = rdl_scale_is_nested(scheme);
    const double raw = fl32(raw_scale(scheme, extremes));
    const double u = nested ? fl32(raw / outer) : raw;
    const double held = hold_scale(scheme, u);
    const double element = round_within(&scheme->scale_format->cast, held);
    const double stored = reference_stored_scale(scheme, element, outer);

    const bool exact = scheme->exact_scale && held == u;
    const double used = exact ? raw : stored;
    reference_group group = {
        {.divisor = divisor_of(scheme, dtype, used), .scale = stored}, element, held};
    if (nested && scheme->reciprocal && !exact) {
        const double reciprocal = reference_fl(dtype, reference_fl(dtype, 1 / outer) / element);
        group.scaling.divisor = hold_finite(dtype, reciprocal);
    }
    if (scheme->scale == RDL_SCALE_MINMAX) {
        const rdl_element *range = &scheme->cast.element;
        const double zero_point = range->min - rint(reference_fl(dtype, -extremes.below / used));
        group.scaling.zero_point = fmin(fmax(zero_point, range->min), range->max);
    }
    return group;
}

double reference_given_divisor(const rdl_scheme *scheme, rdl_dtype dtype, double element,
                               double outer) {
    const double scale = reference_stored_scale(scheme, element, outer);
    if (!isfinite(scale)) return NAN;
    if (scale == 0) return lacks_zero(&scheme->cast.element) ? NAN : 1;
    if (!rdl_scale_is_nested(scheme) || !scheme->reciprocal)
        return divisor_of(scheme, dtype, scale);
    return hold_finite(dtype, reference_fl(dtype, reference_fl(dtype, 1 / outer) / element));
}

bool reference_is_ordinary(const rdl_scheme *scheme, rdl_dtype dtype, reference_extremes extremes,
                           reference_scaling scaling) {
    const rdl_element *element = &scheme->cast.element;
    const double scale = fabs(scaling.scale);
    const double reach = fmax(element->max - scaling.zero_point, scaling.zero_point - element->min);
    return (reference_largest(extremes) == 0 ? !lacks_zero(element) : scale >= FLT_MIN) &&
           reference_product(dtype, reach, scale) + fabs(scaling.offset) <= rdl_dtype_max(dtype);
}

#include <math.h>

#include "reference.h"

static bool is_float(const rdl_element *element) { return element->kind == RDL_ELEMENT_FLOAT; }

static bool is_fnu(const rdl_element *element) {
    return is_float(element) && element->specials == RDL_SPECIALS_FNU;
}

double reference_step(const rdl_element *element, double magnitude) {
    if (!is_float(element)) return ldexp(1, -element->fraction_bits);
    if (magnitude >= element->min_normal) return ldexp(1, ilogb(magnitude) - element->man);
    return element->subnormals ? ldexp(element->min_normal, -element->man) : element->min_normal;
}

/* The code of a magnitude on the grid, which goes on past the largest value. */
static int64_t grid_code(const rdl_element *element, double magnitude) {
    const int64_t steps = (int64_t)(magnitude / reference_step(element, magnitude));
    if (!is_float(element) || magnitude < element->min_normal) return steps;
    const int64_t hidden = INT64_C(1) << element->man;
    return (ilogb(magnitude) + element->bias) * hidden + (steps - hidden);
}

typedef struct neighbours {
    double lo, hi;
    double fraction; /* d */
} neighbours;

static neighbours neighbours_of(const rdl_element *element, double magnitude) {
    const neighbours on_grid = {magnitude, magnitude, 0};
    if (isinf(magnitude)) return on_grid;
    const double step = reference_step(element, magnitude);
    const double steps = magnitude / step;
    if (steps >= 0x1p53) return on_grid;
    const double lo = floor(steps) * step;
    if (lo == magnitude) return on_grid;
    /* Far below a huge step the fraction underflows, yet is not zero. */
    return (neighbours){lo, lo + step, fmax(steps - floor(steps), DBL_TRUE_MIN)};
}

double reference_threshold(const rdl_cast *cast, double t) {
    const double fraction = isnan(t) ? 0 : neighbours_of(&cast->element, fabs(t)).fraction;
    return ldexp(1, cast->random_bits) - rint(ldexp(fraction, cast->random_bits));
}

static bool takes_hi(const rdl_cast *cast, double t, neighbours near, uint32_t random) {
    const bool odd = grid_code(&cast->element, near.lo) % 2 != 0;
    switch (cast->rounding) {
    case RDL_ROUND_NEAREST: return near.fraction > 0.5 || (near.fraction == 0.5 && odd);
    case RDL_ROUND_NEAREST_AWAY: return near.fraction >= 0.5;
    case RDL_ROUND_UP: return t > 0;
    case RDL_ROUND_DOWN: return t < 0;
    case RDL_ROUND_ODD: return !odd;
    case RDL_ROUND_STOCHASTIC: return random >= reference_threshold(cast, t);
    default: return false;
    }
}

double reference_round(const rdl_cast *cast, double t, uint32_t random) {
    const rdl_element *element = &cast->element;
    if (element->entries) return reference_codebook_round(cast, RDL_FLOAT32, t, random);
    if (isnan(t) || (is_fnu(element) && t < 0)) return NAN;
    if (is_fnu(element) && t < element->min_normal) return element->min_normal;

    const neighbours near = neighbours_of(element, fabs(t));
    const bool hi = near.fraction != 0 && takes_hi(cast, t, near, random);
    const double magnitude = hi ? near.hi : near.lo;
    return magnitude == 0 && !element->has_negative_zero ? 0 : copysign(magnitude, t);
}

static double offset_half_up(const rdl_element *element, rdl_dtype dtype, double t) {
    const double half_range = element->is_signed ? ldexp(1, element->bits - 1) : 0;
    return floor(reference_fl(dtype, t + (half_range + 0.5))) - half_range;
}

static double wrap(const rdl_element *element, double rounded, double zero_point) {
    const double period = ldexp(1, element->bits - element->fraction_bits);
    const double q = (isinf(rounded) ? 0 : fmod(rounded, period)) + zero_point;
    return q - period * floor((q - element->min) / period);
}

static bool rounds_inward(rdl_rounding rounding, double q) {
    return rounding == RDL_ROUND_TOWARD_ZERO || rounding == RDL_ROUND_ODD ||
           (rounding == RDL_ROUND_UP && q < 0) || (rounding == RDL_ROUND_DOWN && q > 0);
}

static double limit(const rdl_cast *cast, double rounded, double zero_point, bool finite_input) {
    const rdl_element *element = &cast->element;
    const double q = zero_point == 0 ? rounded : rounded + zero_point;
    if (isnan(q) || (q >= element->min && q <= element->max)) return q;

    const double end = q > element->max ? element->max : element->min;
    const bool stops = finite_input && rounds_inward(cast->rounding, q);
    switch (cast->overflow) {
    case RDL_OVERFLOW_SATURATE: return end;
    case RDL_OVERFLOW_SATURATE_FINITE: return finite_input ? end : q;
    case RDL_OVERFLOW_INF: return stops ? end : copysign(INFINITY, q);
    case RDL_OVERFLOW_NAN: return stops ? end : NAN;
    case RDL_OVERFLOW_WRAP: return finite_input ? wrap(element, rounded, zero_point) : end;
    default: return q;
    }
}

double reference_quotient(const rdl_scheme *scheme, rdl_dtype dtype, double x,
                          reference_scaling scaling) {
    /* A float32 quotient survives a first rounding to float64, which has over twice the bits. */
    const double moved = scheme->offset_format ? reference_fl(dtype, x + scaling.addend) : x;
    const double quotient = scheme->reciprocal ? moved * scaling.divisor : moved / scaling.divisor;
    const double t = scheme->scale == RDL_SCALE_NONE ? x : reference_fl(dtype, quotient);
    const double least = scheme->cast.element.min_positive;
    return scaling.keep_positive && x > 0 && t < least ? least : t;
}

static double rounded_quotient(const rdl_scheme *scheme, rdl_dtype dtype, double x,
                               reference_scaling scaling, uint32_t random) {
    const rdl_cast *cast = &scheme->cast;
    const double t = reference_quotient(scheme, dtype, x, scaling);
    if (cast->element.entries) return reference_codebook_round(cast, dtype, t, random);
    return cast->rounding == RDL_ROUND_OFFSET_HALF_UP ? offset_half_up(&cast->element, dtype, t)
                                                      : reference_round(cast, t, random);
}

bool reference_clips(const rdl_scheme *scheme, rdl_dtype dtype, double x, reference_scaling scaling,
                     uint32_t random) {
    const rdl_cast *cast = &scheme->cast;
    if (isnan(scaling.scale) || cast->overflow == RDL_OVERFLOW_UNBOUNDED) return false;
    if (cast->element.entries) {
        const double t = reference_quotient(scheme, dtype, x, scaling);
        return t < cast->element.min || t > cast->element.max;
    }
    if (isinf(x)) return isfinite(reference_element(scheme, dtype, x, scaling, random));
    const double q = rounded_quotient(scheme, dtype, x, scaling, random) + scaling.zero_point;
    return q < cast->element.min || q > cast->element.max;
}

double reference_element(const rdl_scheme *scheme, rdl_dtype dtype, double x,
                         reference_scaling scaling, uint32_t random) {
    const rdl_cast *cast = &scheme->cast;
    if (cast->element.entries && rdl_scale_is_computed(scheme) &&
        isnan(reference_quotient(scheme, dtype, x, scaling))) {
        return reference_codebook_near_zero(&cast->element);
    }
    if (isnan(scaling.scale)) {
        return is_fnu(&cast->element) ? cast->element.min_normal : scaling.zero_point;
    }
    const double rounded = rounded_quotient(scheme, dtype, x, scaling, random);
    return limit(cast, rounded, scaling.zero_point, isfinite(x));
}

double reference_result(const rdl_scheme *scheme, rdl_dtype dtype, double q,
                        reference_scaling scaling) {
    if (scheme->scale == RDL_SCALE_NONE) return q;
    double y = reference_product(dtype, q - scaling.zero_point, scaling.scale);
    if (scheme->offset_format) y = reference_fl(dtype, y - scaling.offset);
    const bool saturates = rdl_scale_is_computed(scheme) && isfinite(q);
    return saturates && fabs(y) > rdl_dtype_max(dtype) ? copysign(rdl_dtype_max(dtype), y) : y;
}

int64_t reference_encode(const rdl_element *element, double q, double t) {
    if (element->entries) return reference_codebook_code(element->entries, q, isnan(t) ? 0 : t);
    const int64_t codes = INT64_C(1) << element->bits;
    if (isnan(q)) return element->nan_code;
    if (isinf(q) && element->inf_code < 0) return -1;
    const int64_t magnitude = isinf(q) ? element->inf_code : grid_code(element, fabs(q));
    if (is_float(element)) return signbit(q) ? codes / 2 + magnitude : magnitude;
    return q < 0 ? codes - magnitude : magnitude;
}

static double decode_magnitude(const rdl_element *element, int64_t code) {
    const int64_t hidden = INT64_C(1) << element->man;
    const int64_t mantissa = code % hidden;
    const int exponent = (int)(code / hidden);
    const bool top = exponent == (1 << element->exp) - 1;
    const bool all_ones = top && mantissa == hidden - 1;

    if (top && element->specials == RDL_SPECIALS_IEEE) return mantissa == 0 ? INFINITY : NAN;
    if (all_ones && element->specials == RDL_SPECIALS_P3109) return INFINITY;
    if (all_ones && (element->specials == RDL_SPECIALS_FN || is_fnu(element))) return NAN;
    if (exponent == 0 && !is_fnu(element)) {
        return element->subnormals ? ldexp((double)mantissa, 1 - element->bias - element->man) : 0;
    }
    return ldexp((double)(hidden + mantissa), exponent - element->bias - element->man);
}

double reference_decode(const rdl_element *element, uint64_t code) {
    const rdl_entries *entries = element->entries;
    if (entries) return code < (uint64_t)entries->count ? entries->values[code] : 0;
    const int64_t sign = INT64_C(1) << (element->bits - 1);
    const int64_t field = (int64_t)code;
    const bool negative = element->is_signed && field >= sign;
    if (!is_float(element)) {
        return ldexp((double)(negative ? field - 2 * sign : field), -element->fraction_bits);
    }
    if (!negative) return decode_magnitude(element, field);
    if (field == sign && !element->has_negative_zero) return NAN;
    const double magnitude = decode_magnitude(element, field - sign);
    return magnitude == 0 && !element->has_negative_zero ? 0 : -magnitude;
}

#include <math.h>

#include "harness.h"

static uint64_t state;

void draw_seed(uint64_t seed) { state = seed; }

/* SplitMix64. */
uint64_t draw_bits(int bits) {
    uint64_t mixed = state += UINT64_C(0x9E3779B97F4A7C15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94D049BB133111EB);
    return (mixed ^ mixed >> 31) >> (64 - bits);
}

int draw_between(int low, int high) {
    return low + (int)(draw_bits(32) * (uint64_t)(high - low + 1) >> 32);
}

bool draw_one_in(int odds) { return draw_between(1, odds) == 1; }

double draw_fraction(void) { return (double)draw_bits(53) * 0x1p-53; }

rdl_dtype draw_dtype(const check_target *target) {
    const rdl_dtype dtypes[] = {RDL_FLOAT16, RDL_BFLOAT16, RDL_FLOAT32, target->real};
    return dtypes[draw_between(0, 3)];
}

int draw_shift(int lanes) {
    if (draw_one_in(4)) return RDL_ONE_SCALE;
    return draw_one_in(4) ? 0 : ilogb(lanes) + draw_between(0, draw_one_in(4) ? 10 : 3);
}

static int width_of(rdl_dtype dtype) { return 8 * (int)rdl_dtype_size(dtype); }

static uint64_t draw_sign(rdl_dtype dtype) { return draw_bits(1) << (width_of(dtype) - 1); }

uint64_t draw_near(rdl_dtype dtype, double value) {
    const int64_t centre = (int64_t)reference_bits(dtype, fabs(value));
    const int64_t moved = centre + (draw_one_in(2) ? 0 : draw_between(-1, 1));
    const int64_t largest = (int64_t)reference_bits(dtype, INFINITY) - 1;
    const uint64_t sign = reference_bits(dtype, copysign(0, value));
    return sign | (uint64_t)rdl_min(rdl_max(moved, 0), largest);
}

uint64_t draw_hostile(rdl_dtype dtype) {
    /* Where the dtypes end, and where conversions to integers and back stop being exact. */
    static const double edges[] = {0,       0,       DBL_MIN, 0x1p-150, 0x1p-149, FLT_MIN, 0x1p-24,
                                   0x1p-14, 0.5,     1,       65504,    65520,    0x1p22,  0x1p23,
                                   0x1p24,  0x1p31,  0x1p32,  0x1p51,   0x1p52,   0x1p53,  0x1p63,
                                   0x1p127, FLT_MAX, 0x1p128, DBL_MAX};
    const uint64_t infinity = reference_bits(dtype, INFINITY);
    const uint64_t sign = draw_sign(dtype);
    const uint64_t few_bits = draw_bits(draw_between(1, width_of(dtype) - 1));
    switch (draw_between(0, 7)) {
    case 0: return sign | infinity;
    case 1: return sign | infinity | few_bits;
    case 2: return sign | (few_bits & ~infinity);
    case 3:
    case 4: return draw_bits(width_of(dtype));
    default:
        return sign | draw_near(dtype, edges[draw_between(1, sizeof edges / sizeof *edges) - 1]);
    }
}

static double draw_grid_magnitude(const rdl_element *element) {
    switch (draw_between(0, 9)) {
    case 0: return 0;
    case 1: return element->max;
    case 2: return fabs(element->min);
    case 3: return element->min_normal - reference_step(element, 0);
    default: {
        const int bits = draw_one_in(3) ? draw_between(1, element->bits) : element->bits;
        const double magnitude = fabs(reference_decode(element, draw_bits(bits)));
        return isfinite(magnitude) ? magnitude : element->max;
    }
    }
}

static double draw_steps(const rdl_cast *cast) {
    switch (draw_between(0, 7)) {
    case 0: return 0;
    case 1: return draw_fraction();
    case 2: return ldexp(1, -draw_between(1, 40));
    case 3: return 0.5 * (double)draw_bits(draw_between(1, 40));
    case 4: {
        /* Stochastic rounding has ties of its own, below its last random bit. */
        const int bits = cast->random_bits + 1;
        return ldexp((double)(draw_bits(draw_between(1, bits)) | 1), -bits);
    }
    default: return 0.5;
    }
}

static double draw_around_entries(const rdl_cast *cast) {
    const rdl_entries *entries = cast->element.entries;
    const double lo = entries->values[draw_between(0, entries->count - 1)];
    if (draw_one_in(16)) return draw_one_in(2) ? 0 : -2 * lo;
    return lo + draw_steps(cast) * (reference_codebook_next(entries, lo) - lo);
}

double draw_around_grid(const rdl_cast *cast) {
    if (cast->element.entries) return draw_around_entries(cast);
    const double lo = draw_grid_magnitude(&cast->element);
    const double magnitude = lo + draw_steps(cast) * reference_step(&cast->element, lo);
    return draw_one_in(2) ? magnitude : -magnitude;
}

static double draw_finite_magnitude(rdl_dtype dtype) {
    if (draw_one_in(8)) return 0;
    if (draw_one_in(2)) {
        /* Few bits make ties among the scales, and ones put pow2_even on its edge. */
        const int bits = draw_between(1, 12);
        const double below_two = draw_one_in(2) ? 1 : (double)draw_bits(bits);
        const int exponent = draw_one_in(2) ? draw_between(-20, 20) : draw_between(-155, 130);
        return ldexp(2 - ldexp(below_two, -bits), exponent);
    }
    return fmin(fabs(reference_value(dtype, draw_hostile(dtype))), rdl_dtype_max(dtype));
}

draw_mood draw_any_mood(void) { return (draw_mood)draw_between(DRAW_TAME, DRAW_WILD); }

void draw_values(draw_mood mood, rdl_dtype dtype, uint64_t *values, int64_t count) {
    const bool tame = mood == DRAW_TAME;
    const double size = tame ? ldexp(1, draw_between(-4, 4)) : draw_finite_magnitude(dtype);
    const bool one_sign = !tame && draw_one_in(4);
    uint64_t sign = draw_sign(dtype);
    for (int64_t i = 0; i < count; i++) {
        const double magnitude = !tame && draw_one_in(4) ? size : size * draw_fraction();
        if (!one_sign) sign = draw_sign(dtype);
        values[i] = sign | (size == 0 ? 0 : draw_near(dtype, magnitude));
    }
    while (mood == DRAW_WILD && count > 0 && draw_one_in(2)) {
        const int index = draw_between(0, (int)count - 1);
        values[index] = draw_hostile(dtype);
    }
}

reference_extremes draw_extremes(draw_mood mood, rdl_scale_rule rule, rdl_dtype dtype) {
    uint64_t values[3];
    draw_values(mood, dtype, values, 3);
    return reference_measure(rule, dtype, values, 3);
}

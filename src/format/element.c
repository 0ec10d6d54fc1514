#include "format/element.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "format/codebook.h"

/* Every value here is a normal float64 number, so the arithmetic is exact. */

static int bit_length(uint32_t value) { return value ? 32 - __builtin_clz(value) : 0; }

static bool is_float32(double value) {
    int exponent;
    const double significand = ldexp(frexp(value, &exponent), FLT_MANT_DIG);
    const double steps = ldexp(value, FLT_MANT_DIG - FLT_MIN_EXP);
    return fabs(value) <= FLT_MAX && significand == floor(significand) && steps == floor(steps);
}

static double float_magnitude(const rdl_element *element, uint32_t code) {
    const uint32_t implicit_bit = UINT32_C(1) << element->man;
    const int field = (int)(code >> element->man);
    const uint32_t mantissa = code & (implicit_bit - 1);
    if (field > 0 || element->specials == RDL_SPECIALS_FNU) {
        return ldexp(implicit_bit + mantissa, field - element->bias - element->man);
    }
    return element->subnormals ? ldexp(mantissa, 1 - element->bias - element->man) : 0;
}

static uint32_t least_positive_code(const rdl_element *element) {
    if (element->specials == RDL_SPECIALS_FNU) return 0;
    return element->subnormals ? 1 : UINT32_C(1) << element->man;
}

static void place_specials(rdl_element *element) {
    const uint32_t sign_bit = UINT32_C(1) << (element->exp + element->man);
    const uint32_t all_ones = sign_bit - 1;
    const uint32_t top_exponent = sign_bit - (UINT32_C(1) << element->man);
    switch (element->specials) {
    case RDL_SPECIALS_IEEE:
        element->max_code = top_exponent - 1;
        element->inf_code = top_exponent;
        if (element->man > 0) element->nan_code = top_exponent | UINT32_C(1) << (element->man - 1);
        break;
    case RDL_SPECIALS_FN:
    case RDL_SPECIALS_FNU:
        element->max_code = all_ones - 1;
        element->nan_code = all_ones;
        break;
    case RDL_SPECIALS_FNUZ:
        element->max_code = all_ones;
        element->nan_code = sign_bit;
        break;
    case RDL_SPECIALS_P3109:
        element->max_code = all_ones - 1;
        element->inf_code = all_ones;
        element->nan_code = sign_bit;
        break;
    case RDL_SPECIALS_NONE: element->max_code = all_ones; break;
    }
    element->has_negative_zero = element->is_signed && element->nan_code != sign_bit;
}

static bool same_float_fields(const rdl_element *a, const rdl_element *b) {
    return a->exp == b->exp && a->man == b->man && a->bias == b->bias &&
           a->subnormals == b->subnormals && a->specials == b->specials;
}

static rdl_standard_type standard_type_of(const rdl_element *element) {
    static const rdl_element types[] = {
        {.type = RDL_TYPE_FLOAT32, .exp = 8, .man = 23, .bias = 127, .subnormals = true},
        {.type = RDL_TYPE_BFLOAT16, .exp = 8, .man = 7, .bias = 127, .subnormals = true},
        {.type = RDL_TYPE_FLOAT16, .exp = 5, .man = 10, .bias = 15, .subnormals = true},
        {.type = RDL_TYPE_E8M0, .exp = 8, .man = 0, .bias = 127, .specials = RDL_SPECIALS_FNU}};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (same_float_fields(element, &types[i])) return types[i].type;
    }
    return RDL_TYPE_OTHER;
}

static void derive_float(rdl_element *element) {
    element->type = standard_type_of(element);
    element->is_signed = element->specials != RDL_SPECIALS_FNU;
    element->bits = element->is_signed + element->exp + element->man;
    element->has_zero = element->is_signed;
    place_specials(element);

    const uint32_t least = least_positive_code(element);
    element->max = float_magnitude(element, element->max_code);
    element->min_positive = float_magnitude(element, least);
    element->min = element->is_signed ? -element->max : element->min_positive;
    element->min_normal = ldexp(1, element->is_signed - element->bias);
    element->precision =
        element->max >= element->min_normal ? element->man + 1 : bit_length(element->max_code);
    /* The finest step is the one after the least value. */
    element->fits_float32 =
        is_float32(element->max) && is_float32(element->min_positive) &&
        (least >= element->max_code || is_float32(float_magnitude(element, least + 1)));
}

static int64_t lowest_integer(const rdl_element *element) {
    return element->is_signed ? -(int64_t)element->max_code - !element->symmetric : 0;
}

static void derive_integer(rdl_element *element) {
    const double step = ldexp(1, -element->fraction_bits);
    element->precision = element->bits - element->is_signed;
    element->max_code = (uint32_t)((UINT64_C(1) << element->precision) - 1);
    element->max = element->max_code * step;
    element->min = (double)lowest_integer(element) * step;
    element->min_positive = step;
    element->min_normal = step;
    element->has_zero = true;
    element->has_negative_zero = false;
    element->fits_float32 = is_float32(element->max) && is_float32(element->min);
}

static void derive_codebook(rdl_element *element) {
    const rdl_entries *entries = element->entries;
    element->bits = entries->count > 1 ? bit_length((uint32_t)entries->count - 1) : 1;
    element->max = element->min = entries->values[0];
    for (int i = 0; i < entries->count; i++) {
        const double value = entries->values[i];
        const bool least = element->min_positive == 0 || value < element->min_positive;
        if (value > element->max) element->max = value;
        if (value < element->min) element->min = value;
        if (value > 0 && least) element->min_positive = value;
        element->has_zero |= value == 0;
    }
    element->is_signed = element->min < 0;
    element->min_normal = element->min_positive;
    element->precision = element->bits;
    element->fits_float32 = true;
}

void rdl_element_derive(rdl_element *element) {
    element->nan_code = -1;
    element->inf_code = -1;
    switch (element->kind) {
    case RDL_ELEMENT_FLOAT: derive_float(element); break;
    case RDL_ELEMENT_INTEGER: derive_integer(element); break;
    case RDL_ELEMENT_CODEBOOK: derive_codebook(element); break;
    }
    element->reach = element->entries ? fmax(element->max, -element->min) : element->max;
    element->top_binade = element->max > 0 ? ldexp(1, ilogb(element->max)) : 0;
}

bool rdl_entries_equal(const rdl_entries *a, const rdl_entries *b) {
    if (!a || !b) return a == b;
    return a->count == b->count &&
           memcmp(a->values, b->values, (size_t)a->count * sizeof(float)) == 0;
}

bool rdl_elements_decode_alike(const rdl_element *a, const rdl_element *b) {
    return a->kind == b->kind && a->bits == b->bits && a->is_signed == b->is_signed &&
           same_float_fields(a, b) && a->fraction_bits == b->fraction_bits &&
           rdl_entries_equal(a->entries, b->entries);
}

static int64_t positive_float_count(const rdl_element *element) {
    return (int64_t)element->max_code - least_positive_code(element) + 1;
}

int64_t rdl_element_value_count(const rdl_element *element) {
    if (element->codebook) return element->codebook->value_count;
    if (element->kind == RDL_ELEMENT_INTEGER) {
        return element->max_code - lowest_integer(element) + 1;
    }
    const int64_t positives = positive_float_count(element);
    return element->is_signed ? 2 * positives + 1 : positives;
}

double rdl_element_value_at(const rdl_element *element, int64_t index) {
    if (element->codebook) return rdl_codebook_value(element->codebook, index);
    if (element->kind == RDL_ELEMENT_INTEGER) {
        return ldexp((double)(lowest_integer(element) + index), -element->fraction_bits);
    }
    const int64_t from_zero =
        element->is_signed ? index - positive_float_count(element) : index + 1;
    if (from_zero == 0) return 0;
    const int64_t rank = from_zero < 0 ? -from_zero : from_zero;
    const double magnitude =
        float_magnitude(element, (uint32_t)(least_positive_code(element) + rank - 1));
    return from_zero < 0 ? -magnitude : magnitude;
}

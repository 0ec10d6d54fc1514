#include "format/resolve.h"

#include <float.h>

#include "format/entries.h"
#include "format/number.h"
#include "format/reader.h"

enum { MAX_BIAS = 512, MAX_FRACTION_BITS = 960, DEFAULT_RANDOM_BITS = 16 };

static rdl_status resolve_level(const rdl_settings *settings, rdl_resolved *resolved, int level);

static bool read_boolean(rdl_reader *reader, rdl_key key, bool fallback) {
    return rdl_read_word(reader, key, rdl_boolean_words, fallback) != 0;
}

static rdl_scale_rule default_scale(const rdl_reader *reader) {
    if (reader->settings->block) return RDL_SCALE_ABSMAX;
    switch (reader->settings->family) {
    case RDL_FAMILY_BFP: return RDL_SCALE_POW2;
    case RDL_FAMILY_INT: return RDL_SCALE_ABSMAX;
    case RDL_FAMILY_UINT: return RDL_SCALE_MINMAX;
    default: return rdl_reader_has(reader, RDL_KEY_GROUP) ? RDL_SCALE_ABSMAX : RDL_SCALE_NONE;
    }
}

static void read_scale_rule(rdl_reader *reader, rdl_scheme *scheme) {
    const rdl_text text = reader->settings->values[RDL_KEY_SCALE];
    if (!text.start || (text.start[0] >= 'a' && text.start[0] <= 'z')) {
        scheme->scale = (rdl_scale_rule)rdl_read_word(reader, RDL_KEY_SCALE, rdl_scale_words,
                                                      (int)default_scale(reader));
        return;
    }
    scheme->scale = RDL_SCALE_FIXED;
    if (!rdl_parse_float(text, &scheme->fixed_scale) || scheme->fixed_scale <= 0 ||
        scheme->fixed_scale > FLT_MAX) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE,
                          "must be a rule, or a number that is positive and finite in float32");
    }
}

static void read_float(rdl_reader *reader, rdl_element *element) {
    element->kind = RDL_ELEMENT_FLOAT;
    element->exp = rdl_read_required(reader, RDL_KEY_EXP, 1, 8);
    element->man = rdl_read_required(reader, RDL_KEY_MAN, 0, 23);
    element->specials = (rdl_specials)rdl_read_word(reader, RDL_KEY_SPECIALS, rdl_specials_words,
                                                    RDL_SPECIALS_IEEE);
    const bool centred =
        element->specials == RDL_SPECIALS_FNUZ || element->specials == RDL_SPECIALS_P3109;
    element->bias = (int)rdl_read_integer(reader, RDL_KEY_BIAS, -MAX_BIAS, MAX_BIAS,
                                          (1 << (element->exp - 1)) - !centred);

    const bool is_fnu = element->specials == RDL_SPECIALS_FNU;
    element->subnormals = read_boolean(reader, RDL_KEY_SUBNORMALS, !is_fnu);
    if (is_fnu && element->subnormals) {
        rdl_reader_refuse(reader, RDL_KEY_SUBNORMALS, "cannot be used with specials=fnu");
    }
    /* With no mantissa there are none to leave out. */
    if (element->man == 0) element->subnormals = !is_fnu;

    rdl_element_derive(element);
    if (element->max == 0) {
        rdl_reader_refuse(reader, RDL_KEY_EXP,
                          "with man=%d, specials=%s and subnormals=%s has no positive finite value",
                          element->man, rdl_specials_words[element->specials],
                          rdl_boolean_words[element->subnormals]);
    }
}

static void read_integer(rdl_reader *reader, rdl_scheme *scheme) {
    const rdl_family family = reader->settings->family;
    rdl_element *element = &scheme->cast.element;
    element->kind = RDL_ELEMENT_INTEGER;
    element->is_signed = family != RDL_FAMILY_UINT;
    element->bits = reader->settings->width;
    if (family == RDL_FAMILY_BFP) element->bits = rdl_read_required(reader, RDL_KEY_WL, 2, 32);
    if (family == RDL_FAMILY_FIXED) {
        element->bits = rdl_read_required(reader, RDL_KEY_WL, 1, 32);
        element->fraction_bits =
            rdl_read_required(reader, RDL_KEY_FL, -MAX_FRACTION_BITS, MAX_FRACTION_BITS);
    }

    const bool uses_min = rdl_rule_has(scheme->scale, RDL_RULE_SIGNS);
    const bool is_int = family == RDL_FAMILY_INT || family == RDL_FAMILY_BFP;
    element->symmetric = read_boolean(reader, RDL_KEY_SYMMETRIC,
                                      is_int && rdl_scale_is_computed(scheme) && !uses_min);
    if (element->symmetric && element->bits < 2) {
        rdl_reader_refuse(reader, RDL_KEY_SYMMETRIC, "needs 2 bits or more");
    }
    if (element->symmetric && uses_min) {
        rdl_reader_refuse(reader, RDL_KEY_SYMMETRIC, "cannot be used with scale=%s",
                          rdl_scale_words[scheme->scale]);
    }
    if (!read_boolean(reader, RDL_KEY_CLAMP, true)) {
        scheme->cast.overflow = RDL_OVERFLOW_UNBOUNDED;
        element->symmetric = false;
    }
    rdl_element_derive(element);
}

static void read_codebook(rdl_reader *reader, rdl_element *element, rdl_entries *entries) {
    element->kind = RDL_ELEMENT_CODEBOOK;
    element->entries = entries;
    rdl_entries_read(reader, entries);
    rdl_element_derive(element);
}

static void read_element(rdl_reader *reader, rdl_scheme *scheme, rdl_entries *entries) {
    const rdl_family family = reader->settings->family;
    if (family != RDL_FAMILY_FLOAT) {
        rdl_reader_forbid(reader, RDL_KEY_EXP, RDL_KEY_SPECIALS, "to a float");
    }
    if (family != RDL_FAMILY_FIXED && family != RDL_FAMILY_BFP) {
        rdl_reader_forbid(reader, RDL_KEY_WL, RDL_KEY_WL, "to fixed and bfp");
    }
    if (family != RDL_FAMILY_FIXED) {
        rdl_reader_forbid(reader, RDL_KEY_FL, RDL_KEY_FL, "to fixed");
        rdl_reader_forbid(reader, RDL_KEY_CLAMP, RDL_KEY_CLAMP, "to fixed");
    }
    if (family != RDL_FAMILY_CODEBOOK) {
        rdl_reader_forbid(reader, RDL_KEY_TABLE, RDL_KEY_TABLE, "to a codebook");
    }
    if (family == RDL_FAMILY_FLOAT || family == RDL_FAMILY_UINT || family == RDL_FAMILY_CODEBOOK) {
        rdl_reader_forbid(reader, RDL_KEY_SYMMETRIC, RDL_KEY_SYMMETRIC, "to intN and fixed");
    }
    if (family == RDL_FAMILY_FLOAT) {
        read_float(reader, &scheme->cast.element);
    } else if (family == RDL_FAMILY_CODEBOOK) {
        read_codebook(reader, &scheme->cast.element, entries);
    } else {
        read_integer(reader, scheme);
    }
}

static rdl_overflow default_overflow(const rdl_scheme *scheme) {
    const bool has_infinity = scheme->cast.element.inf_code >= 0;
    return has_infinity && scheme->scale == RDL_SCALE_NONE ? RDL_OVERFLOW_INF
                                                           : RDL_OVERFLOW_SATURATE;
}

/* Whether storing a scale under `format` never rounds it. */
static bool is_plain_float32(const rdl_scheme *format) {
    return format->scale == RDL_SCALE_NONE && format->cast.element.type == RDL_TYPE_FLOAT32;
}

/* Refuses a `format` that cannot store a group's scale or offset, and drops what would not
 * matter. */
static void check_format(rdl_reader *reader, rdl_key key, rdl_scheme *format) {
    const rdl_element *element = &format->cast.element;
    /* Scales are positive, so an unsigned range starts at zero anyway. */
    if (format->scale == RDL_SCALE_MINMAX && !element->is_signed) format->scale = RDL_SCALE_ABSMAX;
    if (format->cast.overflow == RDL_OVERFLOW_UNBOUNDED) {
        rdl_reader_refuse(reader, key, "cannot have clamp=false");
    }
    if (!element->fits_float32) {
        rdl_reader_refuse(reader, key, "must have only values that are float32 numbers");
    }
    if (element->max <= 0) rdl_reader_refuse(reader, key, "must have a positive value");
    if (format->cast.rounding == RDL_ROUND_STOCHASTIC) {
        rdl_reader_refuse(reader, key, "cannot round stochastically");
    }
    if (rdl_scheme_has_zero_point(format)) {
        rdl_reader_refuse(reader, key, "cannot have a zero point");
    }
    if (rdl_rule_has(format->scale, RDL_RULE_SEARCH | RDL_RULE_OFFSETS)) {
        rdl_reader_refuse(reader, key, "cannot have scale=%s", rdl_scale_words[format->scale]);
    }
    /* Its entries of one sign need not reach as near to zero as those of the other. */
    if (format->scale == RDL_SCALE_SIGNED_MAX && element->kind == RDL_ELEMENT_CODEBOOK) {
        rdl_reader_refuse(reader, key, "cannot be a codebook with scale=signed_max");
    }
    if (format->reciprocal) rdl_reader_refuse(reader, key, "cannot have quotient=reciprocal");
    if (format->exact_scale) rdl_reader_refuse(reader, key, "cannot have scale_use=exact");

    /* A value is held within the range before it is rounded, so it never overflows. */
    format->cast.overflow = default_overflow(format);
    if (is_plain_float32(format)) format->cast.rounding = RDL_ROUND_NEAREST;
}

/* The scheme that `key` names, float32 by default, as `level`. NULL after a failure. */
static rdl_scheme *read_format(rdl_reader *reader, rdl_key key, rdl_resolved *resolved, int level) {
    rdl_text text = reader->settings->values[key];
    if (!text.start) text = rdl_text_of("(fp32)");
    if (!rdl_text_unwrap(&text)) {
        rdl_reader_refuse(reader, key, "must be in parentheses, as in (fp16)");
    }
    if (reader->status != RDL_OK) return NULL;
    rdl_settings settings;
    if (rdl_settings_parse(text, &settings) != RDL_OK ||
        resolve_level(&settings, resolved, level) != RDL_OK) {
        reader->status = RDL_INVALID("in %s: %s", rdl_key_words[key], rdl_last_error());
        return NULL;
    }
    return &resolved->levels[level];
}

static const rdl_scheme *read_offset_format(rdl_reader *reader, rdl_resolved *resolved) {
    rdl_scheme *format = read_format(reader, RDL_KEY_OFFSET_FORMAT, resolved, RDL_OFFSET_LEVEL);
    if (!format) return NULL;
    if (format->cast.element.kind == RDL_ELEMENT_CODEBOOK || !format->cast.element.has_zero) {
        rdl_reader_refuse(reader, RDL_KEY_OFFSET_FORMAT, "must hold zero, and be no codebook");
    }
    if (format->scale_format && format->scale_format->cast.element.kind == RDL_ELEMENT_CODEBOOK) {
        rdl_reader_refuse(reader, RDL_KEY_OFFSET_FORMAT, "cannot have its scales in a codebook");
    }
    check_format(reader, RDL_KEY_OFFSET_FORMAT, format);
    return format;
}

static const rdl_scheme *read_scale_format(rdl_reader *reader, rdl_resolved *resolved, int level) {
    rdl_scheme *format = read_format(reader, RDL_KEY_SCALE_FORMAT, resolved, level);
    if (format) check_format(reader, RDL_KEY_SCALE_FORMAT, format);
    return format;
}

static void read_scale_min(rdl_reader *reader, rdl_scheme *scheme) {
    if (!rdl_reader_has(reader, RDL_KEY_SCALE_MIN)) return;
    float value;
    if (!rdl_parse_float(reader->settings->values[RDL_KEY_SCALE_MIN], &value) || value < 0 ||
        value > FLT_MAX) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE_MIN, "must be a finite float32 number >= 0");
    } else if (value > 0) {
        scheme->scale_min = value;
    }
}

static void read_computed_scale(rdl_reader *reader, rdl_resolved *resolved, int level) {
    rdl_scheme *scheme = &resolved->levels[level];
    const rdl_element *element = &scheme->cast.element;
    if (element->reach < 0x1p-126 || element->reach > 0x1p129) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE,
                          "needs an element whose largest value lies within 2^-126..2^129");
    }
    if (rdl_scheme_stores_zero_points(scheme) && !rdl_element_is_whole(element)) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE, "applies only to intN and uintN");
    }
    if (!rdl_rule_has(scheme->scale, RDL_RULE_OFFSETS)) {
        rdl_reader_forbid(reader, RDL_KEY_OFFSET_FORMAT, RDL_KEY_OFFSET_FORMAT, "with scale=range");
    } else if (!rdl_element_is_whole(element) || element->is_signed) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE, "applies only to uintN");
    } else if (level == 0) { /* check_format() refuses the rule at any other. */
        scheme->offset_format = read_offset_format(reader, resolved);
    }
    if (scheme->scale == RDL_SCALE_POW2_EVEN && element->kind == RDL_ELEMENT_CODEBOOK) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE, "cannot be used with a codebook");
    }
    const rdl_scheme *format = read_scale_format(reader, resolved, level + 1);
    if (reader->status != RDL_OK) return;
    scheme->scale_format = format;
    if (scheme->scale == RDL_SCALE_SIGNED_MAX &&
        !(element->is_signed && format->cast.element.is_signed)) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE, "needs a signed element and scale_format");
    }
    read_scale_min(reader, scheme);
    scheme->exact_scale = rdl_read_word(reader, RDL_KEY_SCALE_USE, rdl_scale_use_words, 0) != 0;
    if (scheme->exact_scale && rdl_offset_is_nested(scheme)) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE_USE, "cannot be used with scaled offsets");
    }
    if (level == 0 && is_plain_float32(format) &&
        (!scheme->offset_format || is_plain_float32(scheme->offset_format))) {
        scheme->exact_scale = false;
    }
}

static void read_scaling(rdl_reader *reader, rdl_resolved *resolved, int level) {
    rdl_scheme *scheme = &resolved->levels[level];
    const rdl_element *element = &scheme->cast.element;
    if (scheme->scale == RDL_SCALE_NONE) {
        rdl_reader_forbid(reader, RDL_KEY_QUOTIENT, RDL_KEY_QUOTIENT, "to a scaled scheme");
    } else if (scheme->cast.overflow == RDL_OVERFLOW_UNBOUNDED) {
        rdl_reader_refuse(reader, RDL_KEY_CLAMP, "cannot be used with a scale");
    } else if (level == RDL_OUTER_LEVEL || level == RDL_OUTER_OFFSET_LEVEL) {
        rdl_reader_refuse(reader, RDL_KEY_SCALE, "would be a third level; scales have at most two");
    }
    scheme->reciprocal = rdl_read_word(reader, RDL_KEY_QUOTIENT, rdl_quotient_words, 0) != 0;
    scheme->group = rdl_read_group(reader, rdl_scale_is_computed(scheme));

    if (scheme->scale != RDL_SCALE_FIXED || !rdl_element_is_whole(element)) {
        rdl_reader_forbid(reader, RDL_KEY_ZERO_POINT, RDL_KEY_ZERO_POINT,
                          "to intN and uintN with scale=NUMBER");
    } else {
        scheme->fixed_zero_point = rdl_read_integer(reader, RDL_KEY_ZERO_POINT,
                                                    (int64_t)element->min, element->max_code, 0);
    }

    if (rdl_scale_is_computed(scheme)) {
        read_computed_scale(reader, resolved, level);
        return;
    }
    if (scheme->scale == RDL_SCALE_NONE || scheme->group.kind != RDL_GROUP_TENSOR) {
        rdl_reader_forbid(reader, RDL_KEY_GROUP, RDL_KEY_GROUP, "to a computed scale");
    }
    rdl_reader_forbid(reader, RDL_KEY_SCALE_FORMAT, RDL_KEY_SCALE_USE, "to a computed scale");
}

static void read_rounding(rdl_reader *reader, rdl_scheme *scheme) {
    rdl_cast *cast = &scheme->cast;
    const rdl_element *element = &cast->element;
    cast->rounding = (rdl_rounding)rdl_read_word(
        reader, RDL_KEY_ROUNDING, rdl_rounding_words,
        element->specials == RDL_SPECIALS_FNU ? RDL_ROUND_NEAREST_AWAY : RDL_ROUND_NEAREST);

    if (cast->rounding == RDL_ROUND_STOCHASTIC) {
        cast->random_bits =
            (int)rdl_read_integer(reader, RDL_KEY_RANDOM_BITS, 1, 32, DEFAULT_RANDOM_BITS);
    } else {
        rdl_reader_forbid(reader, RDL_KEY_RANDOM_BITS, RDL_KEY_RANDOM_BITS,
                          "with rounding=stochastic");
    }
    if (cast->rounding == RDL_ROUND_STOCHASTIC && rdl_rule_has(scheme->scale, RDL_RULE_SEARCH)) {
        rdl_reader_refuse(reader, RDL_KEY_ROUNDING, "cannot be used with scale=%s",
                          rdl_scale_words[scheme->scale]);
    }
    if (cast->rounding == RDL_ROUND_ODD && element->kind == RDL_ELEMENT_CODEBOOK) {
        rdl_reader_refuse(reader, RDL_KEY_ROUNDING, "cannot be used with a codebook");
    }
    const bool is_small_int = rdl_element_is_whole(element) && element->bits <= 16 &&
                              cast->overflow != RDL_OVERFLOW_UNBOUNDED;
    if (cast->rounding == RDL_ROUND_OFFSET_HALF_UP &&
        (!is_small_int || rdl_scheme_has_zero_point(scheme))) {
        rdl_reader_refuse(reader, RDL_KEY_ROUNDING,
                          "needs intN or uintN with N <= 16 and no zero point");
    }
}

static void read_overflow(rdl_reader *reader, rdl_scheme *scheme) {
    rdl_cast *cast = &scheme->cast;
    const rdl_element *element = &cast->element;
    if (cast->overflow == RDL_OVERFLOW_UNBOUNDED) {
        rdl_reader_forbid(reader, RDL_KEY_OVERFLOW, RDL_KEY_OVERFLOW, "with clamp=true");
        return;
    }
    cast->overflow = (rdl_overflow)rdl_read_word(reader, RDL_KEY_OVERFLOW, rdl_overflow_words,
                                                 (int)default_overflow(scheme));
    if (cast->overflow == RDL_OVERFLOW_INF && element->inf_code < 0) {
        rdl_reader_refuse(reader, RDL_KEY_OVERFLOW, "needs a float that has infinity");
    }
    if (cast->overflow == RDL_OVERFLOW_NAN && element->nan_code < 0) {
        rdl_reader_refuse(reader, RDL_KEY_OVERFLOW, "needs a float that has NaN");
    }
    if (cast->overflow == RDL_OVERFLOW_WRAP &&
        (element->kind != RDL_ELEMENT_INTEGER || element->symmetric)) {
        rdl_reader_refuse(reader, RDL_KEY_OVERFLOW,
                          "needs an integer or fixed-point element with symmetric=false");
    }
    if (cast->overflow == RDL_OVERFLOW_WRAP && cast->rounding == RDL_ROUND_OFFSET_HALF_UP) {
        rdl_reader_refuse(reader, RDL_KEY_OVERFLOW, "cannot follow rounding=offset_half_up");
    }
    if (cast->overflow == RDL_OVERFLOW_SATURATE_FINITE && element->kind == RDL_ELEMENT_CODEBOOK) {
        rdl_reader_refuse(reader, RDL_KEY_OVERFLOW, "cannot be used with a codebook");
    }
    /* An infinity makes its whole group NaN, so none is left to let through. */
    if (cast->overflow == RDL_OVERFLOW_SATURATE_FINITE && rdl_scale_is_computed(scheme)) {
        cast->overflow = RDL_OVERFLOW_SATURATE;
    }
}

/* Each default depends only on what is read before it. */
static rdl_status resolve_level(const rdl_settings *settings, rdl_resolved *resolved, int level) {
    rdl_reader reader = {settings, RDL_OK};
    rdl_scheme *scheme = &resolved->levels[level];
    *scheme = (rdl_scheme){0};
    read_scale_rule(&reader, scheme);
    read_element(&reader, scheme, &resolved->entries[level]);
    read_scaling(&reader, resolved, level);
    read_rounding(&reader, scheme);
    read_overflow(&reader, scheme);
    return reader.status;
}

rdl_status rdl_resolve(const rdl_settings *settings, rdl_resolved *resolved) {
    return resolve_level(settings, resolved, 0);
}

#include "format/scheme.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "core/float_env.h"
#include "format/block_layouts.h"
#include "format/codebook.h"
#include "format/print.h"
#include "format/resolve.h"

enum { MAX_LISTED_BITS = 24 };

/* It begins with the scheme that the caller holds. */
typedef struct owned_scheme {
    rdl_resolved resolved;
    rdl_codebook *codebooks[RDL_MAX_SCHEME_LEVELS];
    rdl_scheme_texts texts[RDL_MAX_SCHEME_LEVELS];
} owned_scheme;

/* Innermost first, since each level's text holds the next one's. */
static void finish_level(owned_scheme *owned, ptrdiff_t level) {
    rdl_scheme *scheme = &owned->resolved.levels[level];
    if (scheme->offset_format) finish_level(owned, scheme->offset_format - owned->resolved.levels);
    if (scheme->scale_format) {
        finish_level(owned, scheme->scale_format - owned->resolved.levels);
        scheme->blocks = rdl_block_layout_for(scheme);
    }
    rdl_scheme_print(scheme, &owned->texts[level]);
}

static rdl_status build_codebooks(owned_scheme *owned) {
    for (int level = 0;; level++) {
        rdl_scheme *scheme = &owned->resolved.levels[level];
        if (scheme->cast.element.kind == RDL_ELEMENT_CODEBOOK) {
            rdl_codebook *codebook = owned->codebooks[level] =
                aligned_alloc(_Alignof(rdl_codebook), sizeof *codebook);
            if (!codebook) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a codebook");
            rdl_codebook_build(&scheme->cast, codebook);
            scheme->cast.element.codebook = codebook;
        }
        if (!scheme->scale_format) return RDL_OK;
    }
}

static rdl_status create(const rdl_settings *settings, rdl_scheme **scheme) {
    owned_scheme *owned = malloc(sizeof *owned);
    if (!owned) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a scheme");
    memset((void *)owned->codebooks, 0, sizeof owned->codebooks);

    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_status status = rdl_resolve(settings, &owned->resolved);
    if (status == RDL_OK) status = build_codebooks(owned);
    if (status == RDL_OK) finish_level(owned, 0);
    rdl_float_env_leave(&saved);

    if (status != RDL_OK) {
        rdl_scheme_free(owned->resolved.levels);
        return status;
    }
    *scheme = owned->resolved.levels;
    return RDL_OK;
}

rdl_status rdl_scheme_parse(const char *text, rdl_scheme **scheme) {
    if (!scheme) return RDL_INVALID("scheme must not be NULL");
    char clean[RDL_MAX_SCHEME_TEXT + 1];
    rdl_settings settings;
    rdl_status status = rdl_clean_text("the scheme's text", text, clean);
    if (status == RDL_OK) status = rdl_settings_parse(rdl_text_of(clean), &settings);
    return status == RDL_OK ? create(&settings, scheme) : status;
}

rdl_status rdl_scheme_parse_with(const char *text, const char *changes, rdl_scheme **scheme) {
    if (!scheme) return RDL_INVALID("scheme must not be NULL");
    char clean[RDL_MAX_SCHEME_TEXT + 1];
    char *pairs = malloc(sizeof clean); /* Two would be too much for a small stack. */
    if (!pairs) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a scheme");
    rdl_settings settings;
    rdl_status status = rdl_clean_text("the scheme's text", text, clean);
    if (status == RDL_OK) status = rdl_clean_text("changes", changes, pairs);
    if (status == RDL_OK) status = rdl_settings_parse(rdl_text_of(clean), &settings);
    if (status == RDL_OK) status = rdl_settings_change(rdl_text_of(pairs), &settings);
    if (status == RDL_OK) status = create(&settings, scheme);
    free(pairs);
    return status;
}

rdl_status rdl_scheme_text_sets(const char *text, const char *key, bool *sets) {
    if (!key) return RDL_INVALID("key must not be NULL");
    if (!sets) return RDL_INVALID("sets must not be NULL");
    const int index = rdl_text_find(rdl_text_of(key), rdl_key_words);
    if (index < 0)
        return RDL_INVALID("key %s is not supported", rdl_text_quote(rdl_text_of(key)).text);
    char clean[RDL_MAX_SCHEME_TEXT + 1];
    rdl_settings settings;
    rdl_status status = rdl_clean_text("the scheme's text", text, clean);
    if (status == RDL_OK) status = rdl_settings_parse(rdl_text_of(clean), &settings);
    if (status != RDL_OK) return status;
    *sets = settings.values[index].start || (index == RDL_KEY_GROUP && settings.block);
    return RDL_OK;
}

rdl_status rdl_scheme_with_rounding(const rdl_scheme *scheme, const char *rounding,
                                    rdl_scheme **result) {
    if (!scheme) return RDL_INVALID("scheme must not be NULL");
    if (!result) return RDL_INVALID("result must not be NULL");
    char clean[RDL_MAX_SCHEME_TEXT + 1];
    rdl_settings settings;
    rdl_status status = rdl_clean_text("rounding", rounding, clean);
    if (status == RDL_OK) status = rdl_settings_parse(rdl_text_of(scheme->expansion), &settings);
    if (status != RDL_OK) return status;

    settings.values[RDL_KEY_ROUNDING] = rdl_text_of(clean);
    if (strcmp(clean, rdl_rounding_words[RDL_ROUND_STOCHASTIC]) != 0) {
        settings.values[RDL_KEY_RANDOM_BITS] = (rdl_text){NULL, 0};
    }
    return create(&settings, result);
}

void rdl_scheme_free(rdl_scheme *scheme) {
    owned_scheme *owned = (owned_scheme *)scheme;
    for (int level = 0; owned && level < RDL_MAX_SCHEME_LEVELS; level++)
        free(owned->codebooks[level]);
    free(owned);
}

const char *rdl_scheme_text(const rdl_scheme *scheme) { return scheme ? scheme->text : NULL; }

const char *rdl_scheme_expansion(const rdl_scheme *scheme) {
    return scheme ? scheme->expansion : NULL;
}

const float *rdl_scheme_table(const rdl_scheme *scheme, size_t *count) {
    const rdl_entries *entries = scheme ? scheme->cast.element.entries : NULL;
    if (count) *count = entries ? (size_t)entries->count : 0;
    return entries ? entries->values : NULL;
}

static double bits_per_value(const rdl_scheme *scheme) {
    const int bits = scheme->cast.element.bits;
    const rdl_group *group = &scheme->group;
    if (!rdl_scale_is_computed(scheme) || group->length == 0) return bits;
    const int64_t size =
        group->kind == RDL_GROUP_TILE ? group->rows * group->length : group->length;
    double group_bits = bits_per_value(scheme->scale_format);
    if (rdl_scheme_stores_zero_points(scheme)) group_bits += bits;
    if (scheme->offset_format) group_bits += bits_per_value(scheme->offset_format);
    return bits + group_bits / (double)size;
}

static void describe_scaling(const rdl_scheme *scheme, rdl_scheme_info *info) {
    static const char *const kinds[] = {
        [RDL_GROUP_TENSOR] = "tensor", [RDL_GROUP_ROW] = "row",   [RDL_GROUP_AXIS] = "axis",
        [RDL_GROUP_RUN] = "run",       [RDL_GROUP_FLAT] = "flat", [RDL_GROUP_TILE] = "tile"};
    const rdl_group *group = &scheme->group;
    info->group_kind = kinds[group->kind];
    info->group_axis = group->axis;
    info->group_rows = group->kind == RDL_GROUP_TILE ? group->rows : 0;
    info->group_length = group->length;
    info->scale_rule = scheme->scale == RDL_SCALE_FIXED ? "fixed" : rdl_scale_words[scheme->scale];
    info->fixed_scale = scheme->fixed_scale;
    info->fixed_zero_point = scheme->fixed_zero_point;
    info->scale_min = scheme->scale_min;
    info->reciprocal = scheme->reciprocal;
    info->exact_scale = scheme->exact_scale;
}

static void describe_element_keys(const rdl_element *element, rdl_scheme_info *info) {
    const bool is_float = element->kind == RDL_ELEMENT_FLOAT;
    info->subnormals = element->subnormals;
    info->symmetric = element->symmetric;
    info->exp = element->exp;
    info->man = element->man;
    info->bias = element->bias;
    info->fraction_bits = element->fraction_bits;
    info->specials = is_float ? rdl_specials_words[element->specials] : NULL;
}

static void describe(const rdl_scheme *scheme, rdl_scheme_info *info) {
    const rdl_cast *cast = &scheme->cast;
    const rdl_element *element = &cast->element;
    const bool unbounded = cast->overflow == RDL_OVERFLOW_UNBOUNDED;
    info->kind = rdl_family_words[rdl_scheme_family(scheme)];
    info->rounding = rdl_rounding_words[cast->rounding];
    info->overflow = unbounded ? "none" : rdl_overflow_words[cast->overflow];
    info->group = scheme->group_text;
    info->scale = scheme->scale_text;
    info->scale_format = scheme->scale_format;
    info->offset_format = scheme->offset_format;
    info->gguf_type = scheme->blocks ? scheme->blocks->name : NULL;
    info->bits = element->bits;
    info->precision = element->precision;
    info->random_bits = cast->random_bits;
    info->bits_per_value = bits_per_value(scheme);
    info->max = unbounded ? (double)INFINITY : element->max;
    info->min = unbounded ? -(double)INFINITY : element->min;
    info->min_positive = element->min_positive;
    info->min_normal = element->min_normal;
    info->nan_code = element->nan_code;
    info->inf_code = element->inf_code;
    info->has_negative_zero = element->has_negative_zero;
    info->has_zero_point = rdl_scheme_has_zero_point(scheme);
    info->signed_codes = element->kind == RDL_ELEMENT_INTEGER && element->is_signed;
    describe_scaling(scheme, info);
    describe_element_keys(element, info);
}

rdl_status rdl_scheme_describe(const rdl_scheme *scheme, rdl_scheme_info *info) {
    if (!scheme) return RDL_INVALID("scheme must not be NULL");
    rdl_scheme_info ours;
    /* The padding too: a later version may put a field there. */
    memset(&ours, 0, sizeof ours);
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    describe(scheme, &ours);
    const rdl_status status = rdl_write_struct("rdl_scheme_info", info, &ours, sizeof ours);
    rdl_float_env_leave(&saved);
    return status;
}

rdl_status rdl_scheme_values(const rdl_scheme *scheme, double *values, size_t capacity,
                             size_t *count) {
    if (!scheme) return RDL_INVALID("scheme must not be NULL");
    if (!count) return RDL_INVALID("count must not be NULL");
    const rdl_element *element = &scheme->cast.element;
    if (element->bits > MAX_LISTED_BITS || scheme->cast.overflow == RDL_OVERFLOW_UNBOUNDED) {
        return RDL_INVALID("%s has too many values to list: that takes a bounded range and at most "
                           "%d bits",
                           scheme->text, MAX_LISTED_BITS);
    }
    const int64_t total = rdl_element_value_count(element);
    if (values && capacity < (size_t)total) {
        return RDL_INVALID("capacity is %zu, but %s has %" PRId64 " values", capacity, scheme->text,
                           total);
    }
    *count = (size_t)total;
    for (int64_t i = 0; values && i < total; i++)
        values[i] = rdl_element_value_at(element, i);
    return RDL_OK;
}

/* The canonical text is found by trial: under each name that fits the element, write every key,
 * then drop those that the parser fills in alike. So it knows no default, and parses back. */
#include "format/print.h"

#include <inttypes.h>
#include <stdio.h>

#include "format/block_layouts.h"
#include "format/resolve.h"

/* The value of every key that applies to a scheme, and NULL for the others. */
typedef struct spelling {
    const char *values[RDL_KEY_COUNT];
    char numbers[RDL_KEY_COUNT][RDL_NUMBER_TEXT_SIZE];
    char table[RDL_ENTRIES_TEXT_SIZE];
    char scale_format[RDL_PRINTED_SIZE];
    char offset_format[2 * RDL_PRINTED_LEVEL_SIZE];
} spelling;

rdl_family rdl_scheme_family(const rdl_scheme *scheme) {
    const rdl_element *element = &scheme->cast.element;
    if (element->kind == RDL_ELEMENT_FLOAT) return RDL_FAMILY_FLOAT;
    if (element->kind == RDL_ELEMENT_CODEBOOK) return RDL_FAMILY_CODEBOOK;
    if (!element->is_signed) return RDL_FAMILY_UINT;
    const bool is_int = rdl_element_is_whole(element) && scheme->scale != RDL_SCALE_NONE;
    return is_int ? RDL_FAMILY_INT : RDL_FAMILY_FIXED;
}

static void print_group(const rdl_group *group, char text[RDL_NUMBER_TEXT_SIZE]) {
    const size_t size = RDL_NUMBER_TEXT_SIZE;
    const int length = (int)group->length;
    switch (group->kind) {
    case RDL_GROUP_TENSOR: snprintf(text, size, "tensor"); break;
    case RDL_GROUP_ROW: snprintf(text, size, "row"); break;
    case RDL_GROUP_AXIS: snprintf(text, size, "axis%d", group->axis); break;
    case RDL_GROUP_RUN: snprintf(text, size, "%d", length); break;
    case RDL_GROUP_FLAT: snprintf(text, size, "flat%d", length); break;
    case RDL_GROUP_TILE: snprintf(text, size, "%dx%d", (int)group->rows, length); break;
    }
}

static void spell_integer(spelling *keys, rdl_key key, int64_t value) {
    snprintf(keys->numbers[key], sizeof keys->numbers[key], "%" PRId64, value);
    keys->values[key] = keys->numbers[key];
}

static void spell_element(const rdl_scheme *scheme, spelling *keys) {
    const rdl_element *element = &scheme->cast.element;
    if (element->kind == RDL_ELEMENT_FLOAT) {
        spell_integer(keys, RDL_KEY_EXP, element->exp);
        spell_integer(keys, RDL_KEY_MAN, element->man);
        spell_integer(keys, RDL_KEY_BIAS, element->bias);
        keys->values[RDL_KEY_SUBNORMALS] = rdl_boolean_words[element->subnormals];
        keys->values[RDL_KEY_SPECIALS] = rdl_specials_words[element->specials];
        return;
    }
    if (element->kind == RDL_ELEMENT_CODEBOOK) {
        rdl_entries_print(element->entries, keys->table);
        keys->values[RDL_KEY_TABLE] = keys->table;
        return;
    }
    if (element->is_signed) keys->values[RDL_KEY_SYMMETRIC] = rdl_boolean_words[element->symmetric];
    if (rdl_scheme_family(scheme) == RDL_FAMILY_FIXED) {
        spell_integer(keys, RDL_KEY_WL, element->bits);
        spell_integer(keys, RDL_KEY_FL, element->fraction_bits);
        keys->values[RDL_KEY_CLAMP] =
            rdl_boolean_words[scheme->cast.overflow != RDL_OVERFLOW_UNBOUNDED];
    }
}

static void spell(const rdl_scheme *scheme, spelling *keys) {
    const rdl_cast *cast = &scheme->cast;
    spell_element(scheme, keys);
    keys->values[RDL_KEY_SCALE] = rdl_scale_words[RDL_SCALE_NONE];
    if (scheme->scale != RDL_SCALE_NONE) {
        keys->values[RDL_KEY_SCALE] = scheme->scale_text;
        keys->values[RDL_KEY_QUOTIENT] = rdl_quotient_words[scheme->reciprocal];
    }
    if (scheme->scale == RDL_SCALE_FIXED && rdl_element_is_whole(&cast->element)) {
        spell_integer(keys, RDL_KEY_ZERO_POINT, scheme->fixed_zero_point);
    }
    if (rdl_scale_is_computed(scheme)) {
        rdl_print_float(scheme->scale_min, keys->numbers[RDL_KEY_SCALE_MIN]);
        keys->values[RDL_KEY_GROUP] = scheme->group_text;
        keys->values[RDL_KEY_SCALE_MIN] = keys->numbers[RDL_KEY_SCALE_MIN];
        keys->values[RDL_KEY_SCALE_USE] = rdl_scale_use_words[scheme->exact_scale];
    }
    keys->values[RDL_KEY_ROUNDING] = rdl_rounding_words[cast->rounding];
    if (cast->random_bits) spell_integer(keys, RDL_KEY_RANDOM_BITS, cast->random_bits);
    keys->values[RDL_KEY_OVERFLOW] = rdl_overflow_words[cast->overflow];
}

static void spell_formats(const rdl_scheme *scheme, bool expanded, spelling *keys) {
    const rdl_scheme *scales = scheme->scale_format, *offsets = scheme->offset_format;
    if (scales) {
        snprintf(keys->scale_format, sizeof keys->scale_format, "(%s)",
                 expanded ? scales->expansion : scales->text);
        keys->values[RDL_KEY_SCALE_FORMAT] = keys->scale_format;
    }
    if (offsets) {
        snprintf(keys->offset_format, sizeof keys->offset_format, "(%s)",
                 expanded ? offsets->expansion : offsets->text);
        keys->values[RDL_KEY_OFFSET_FORMAT] = keys->offset_format;
    }
}

static void join(const char *name, const char *const *values, char text[RDL_PRINTED_SIZE]) {
    char separator = ':';
    snprintf(text, RDL_PRINTED_SIZE, "%s", name);
    for (int key = 0; key < RDL_KEY_COUNT; key++) {
        if (!values[key]) continue;
        const size_t used = strlen(text);
        snprintf(text + used, RDL_PRINTED_SIZE - used, "%c%s=%s", separator, rdl_key_words[key],
                 values[key]);
        separator = ',';
    }
}

static bool casts_equal(const rdl_cast *a, const rdl_cast *b) {
    return rdl_elements_decode_alike(&a->element, &b->element) &&
           a->element.symmetric == b->element.symmetric && a->rounding == b->rounding &&
           a->random_bits == b->random_bits && a->overflow == b->overflow;
}

static bool schemes_equal(const rdl_scheme *a, const rdl_scheme *b) {
    if (!a || !b) return a == b;
    return casts_equal(&a->cast, &b->cast) && rdl_groups_equal(a->group, b->group) &&
           a->scale == b->scale && a->fixed_scale == b->fixed_scale &&
           a->fixed_zero_point == b->fixed_zero_point && a->reciprocal == b->reciprocal &&
           a->exact_scale == b->exact_scale && a->scale_min == b->scale_min &&
           schemes_equal(a->scale_format, b->scale_format) &&
           schemes_equal(a->offset_format, b->offset_format);
}

static bool means(const rdl_settings *settings, const rdl_scheme *scheme) {
    rdl_resolved resolved;
    return rdl_resolve(settings, &resolved) == RDL_OK && schemes_equal(resolved.levels, scheme);
}

typedef struct search {
    const rdl_scheme *scheme;
    const char **values;
    char *best_text;
    int best_count;
} search;

/* `e4m3:bias=11` reads well, but `e4m3:exp=5` would mislead. */
static bool name_fits(const search *state, const rdl_settings *named) {
    static const rdl_key defining[] = {RDL_KEY_EXP, RDL_KEY_MAN, RDL_KEY_SPECIALS,
                                       RDL_KEY_WL,  RDL_KEY_FL,  RDL_KEY_TABLE};
    if (named->width && named->width != state->scheme->cast.element.bits) return false;
    for (size_t i = 0; i < sizeof defining / sizeof *defining; i++) {
        const rdl_text own = named->values[defining[i]];
        const char *wanted = state->values[defining[i]];
        if (own.start && !(wanted && rdl_text_is(own, wanted))) return false;
    }
    return true;
}

/* Blocks of several groups are all that a name such as q4_k stands for. */
static bool names_other_blocks(const char *name, const rdl_scheme *scheme) {
    const rdl_block_layout *layout = rdl_block_layouts;
    while (layout->name && strcmp(layout->name, name) != 0)
        layout++;
    return layout->values == RDL_MOST_BLOCK_VALUES && layout != scheme->blocks;
}

static void try_name(search *state, const char *name) {
    rdl_settings named;
    if (state->best_count == 0 || rdl_settings_parse(rdl_text_of(name), &named) != RDL_OK) return;
    if (!name_fits(state, &named)) return;
    rdl_settings trial = named;
    for (int key = 0; key < RDL_KEY_COUNT; key++) {
        if (state->values[key]) trial.values[key] = rdl_text_of(state->values[key]);
    }
    if (!means(&trial, state->scheme)) return;

    /* Backwards, so that of `group=tensor` and `scale=absmax` it is the group that stays. */
    const char *kept[RDL_KEY_COUNT] = {NULL};
    int count = 0;
    for (int key = RDL_KEY_COUNT - 1; key >= 0; key--) {
        if (!state->values[key]) continue;
        trial.values[key] = named.values[key];
        if (means(&trial, state->scheme)) continue;
        kept[key] = state->values[key];
        trial.values[key] = rdl_text_of(kept[key]);
        count++;
    }
    if (count >= state->best_count) return;
    state->best_count = count;
    join(name, kept, state->best_text);
}

static void print_canonical(const rdl_scheme *scheme, const char *family_name, spelling *keys,
                            char text[RDL_PRINTED_SIZE]) {
    /* Trials may fail, but the call does not, so the caller's last message must survive. */
    char message[RDL_MESSAGE_SIZE];
    snprintf(message, sizeof message, "%s", rdl_last_error());

    /* Among texts with equally many keys, the first one tried wins. */
    search state = {scheme, keys->values, text, RDL_KEY_COUNT};
    if (rdl_scheme_family(scheme) == RDL_FAMILY_INT && scheme->scale == RDL_SCALE_POW2) {
        spell_integer(keys, RDL_KEY_WL, scheme->cast.element.bits);
        try_name(&state, rdl_family_words[RDL_FAMILY_BFP]);
        keys->values[RDL_KEY_WL] = NULL;
    }
    if (rdl_text_find(rdl_text_of(keys->table), rdl_table_words) >= 0)
        try_name(&state, keys->table);
    try_name(&state, family_name);
    for (const rdl_name *row = rdl_names; row->name; row++) {
        if (row->definition && !names_other_blocks(row->name, scheme)) try_name(&state, row->name);
    }
    rdl_set_error("%s", message);
}

void rdl_scheme_print(rdl_scheme *scheme, rdl_scheme_texts *texts) {
    if (scheme->scale != RDL_SCALE_NONE) {
        print_group(&scheme->group, texts->group);
        scheme->group_text = texts->group;
        scheme->scale_text = rdl_scale_words[scheme->scale];
    }
    if (scheme->scale == RDL_SCALE_FIXED) {
        rdl_print_float(scheme->fixed_scale, texts->scale);
        scheme->scale_text = texts->scale;
    }

    const rdl_family family = rdl_scheme_family(scheme);
    char name[RDL_NUMBER_TEXT_SIZE];
    if (family == RDL_FAMILY_INT || family == RDL_FAMILY_UINT) {
        snprintf(name, sizeof name, "%s%d", rdl_family_words[family], scheme->cast.element.bits);
    } else {
        snprintf(name, sizeof name, "%s", rdl_family_words[family]);
    }

    spelling keys = {.values = {NULL}};
    spell(scheme, &keys);
    spell_formats(scheme, true, &keys);
    join(name, keys.values, texts->expansion);
    spell_formats(scheme, false, &keys);
    print_canonical(scheme, name, &keys, texts->canonical);
    scheme->expansion = texts->expansion;
    scheme->text = texts->canonical;
}

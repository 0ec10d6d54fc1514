#include "format/reader.h"

#include <inttypes.h>
#include <roundel/tensor.h>
#include <stdarg.h>
#include <stdio.h>

#include "format/number.h"

void rdl_reader_refuse(rdl_reader *reader, rdl_key key, const char *format, ...) {
    if (reader->status != RDL_OK) return;
    char rule[384];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rule, sizeof rule, format, arguments);
    va_end(arguments);

    const rdl_settings *settings = reader->settings;
    const rdl_quoted value = rdl_text_quote(settings->values[key]);
    if (!rdl_reader_has(reader, key)) {
        reader->status = RDL_INVALID("the default %s %s", rdl_key_words[key], rule);
    } else if (settings->inherited[key]) {
        reader->status = RDL_INVALID("%s=%s, which %s sets, %s", rdl_key_words[key], value.text,
                                     rdl_text_quote(settings->name).text, rule);
    } else {
        reader->status = RDL_INVALID("%s=%s %s", rdl_key_words[key], value.text, rule);
    }
}

void rdl_reader_forbid(rdl_reader *reader, rdl_key first, rdl_key last, const char *place) {
    for (rdl_key key = first; key <= last; key++) {
        if (rdl_reader_has(reader, key)) rdl_reader_refuse(reader, key, "applies only %s", place);
    }
}

int rdl_read_required(rdl_reader *reader, rdl_key key, int low, int high) {
    if (!rdl_reader_has(reader, key) && reader->status == RDL_OK) {
        reader->status =
            RDL_INVALID("%s needs the key %s, a whole number in %d..%d",
                        rdl_text_quote(reader->settings->name).text, rdl_key_words[key], low, high);
    }
    return (int)rdl_read_integer(reader, key, low, high, high);
}

static bool parse_within(rdl_text text, int64_t low, int64_t high, int64_t *value) {
    return rdl_parse_integer(text, value) && *value >= low && *value <= high;
}

int64_t rdl_read_integer(rdl_reader *reader, rdl_key key, int64_t low, int64_t high,
                         int64_t fallback) {
    if (!rdl_reader_has(reader, key)) return fallback;
    int64_t value;
    if (parse_within(reader->settings->values[key], low, high, &value)) return value;
    rdl_reader_refuse(reader, key, "must be a whole number in %" PRId64 "..%" PRId64, low, high);
    return fallback;
}

static void refuse_word(rdl_reader *reader, rdl_key key, const char *const *words) {
    char choices[128] = "";
    for (int i = 0; words[i]; i++) {
        const size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%s", i ? ", " : "", words[i]);
    }
    rdl_reader_refuse(reader, key, "is not supported; did you mean '%s'? (The choices: %s)",
                      rdl_nearest_word(reader->settings->values[key], words), choices);
}

int rdl_read_word(rdl_reader *reader, rdl_key key, const char *const *words, int fallback) {
    if (!rdl_reader_has(reader, key)) return fallback;
    const int index = rdl_text_find(reader->settings->values[key], words);
    if (index >= 0) return index;
    refuse_word(reader, key, words);
    return fallback;
}

/* Reads `N`, `flatN` or `RxC`, whatever the sizes. */
static bool parse_sized_group(rdl_text text, rdl_group *group) {
    if (rdl_text_skip(&text, "flat")) {
        group->kind = RDL_GROUP_FLAT;
        return rdl_parse_integer(text, &group->length);
    }
    const rdl_text first = rdl_text_cut(&text, 'x');
    if (!text.start) {
        group->kind = RDL_GROUP_RUN;
        return rdl_parse_integer(first, &group->length);
    }
    group->kind = RDL_GROUP_TILE;
    return rdl_parse_integer(first, &group->rows) && rdl_parse_integer(text, &group->length);
}

static bool is_group_size(int64_t size) { return size >= 1 && size <= INT32_MAX; }

rdl_group rdl_read_group(rdl_reader *reader, bool computed) {
    static const char *const forms[] = {"tensor", "row", "axisK", "N", "flatN", "RxC", NULL};
    rdl_text text = reader->settings->values[RDL_KEY_GROUP];
    rdl_group group = {.kind = RDL_GROUP_TENSOR};
    if (!text.start && computed && reader->settings->block) {
        return (rdl_group){.kind = RDL_GROUP_FLAT, .length = reader->settings->block};
    }
    if (!text.start || rdl_text_is(text, "tensor")) return group;

    if (rdl_text_is(text, "row")) {
        group.kind = RDL_GROUP_ROW;
    } else if (rdl_text_skip(&text, "axis")) {
        int64_t axis;
        if (parse_within(text, -RDL_MAX_RANK, RDL_MAX_RANK - 1, &axis)) {
            return (rdl_group){.kind = RDL_GROUP_AXIS, .axis = (int)axis};
        }
        rdl_reader_refuse(reader, RDL_KEY_GROUP, "must name an axis in %d..%d, as in axis0",
                          -RDL_MAX_RANK, RDL_MAX_RANK - 1);
    } else if (!parse_sized_group(text, &group)) {
        refuse_word(reader, RDL_KEY_GROUP, forms);
    } else if (!is_group_size(group.length) ||
               (group.kind == RDL_GROUP_TILE && !is_group_size(group.rows))) {
        rdl_reader_refuse(reader, RDL_KEY_GROUP, "must have sizes in 1..%d", INT32_MAX);
    }
    return group;
}

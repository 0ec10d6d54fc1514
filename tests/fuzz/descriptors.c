#include "descriptors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "format/names.h"

#define APPEND(text, ...) snprintf((text) + strlen(text), TEXT_SIZE - strlen(text), __VA_ARGS__)

static const char *take_word(const char *const *words) {
    int64_t count = 1;
    while (words[count])
        count++;
    return words[take(0, count - 1)];
}

static void append_integer(char *text, const char *before, int64_t low, int64_t high) {
    APPEND(text, "%s%" PRId64, before, rarely_wild(take(low, high)));
}

static void append_real(char *text) {
    const double value = rarely_wild_float((float)take(1, 200) / 64);
    switch (take(0, 2)) {
    case 0: APPEND(text, "%.9g", value); break;
    case 1: APPEND(text, "%a", value); break;
    default: append_integer(text, "2^", -127, 127);
    }
}

static void append_name(char *text) {
    int64_t names = 1;
    while (rdl_scheme_name((size_t)names))
        names++;
    switch (take(0, 9)) {
    case 5:
        append_integer(text, "float:exp=", 1, 8);
        append_integer(text, ",man=", 0, 23);
        break;
    case 6:
        append_integer(text, "fixed:wl=", 1, 32);
        append_integer(text, ",fl=", one_in(4) ? -960 : -4, one_in(4) ? 960 : 12);
        break;
    case 7: append_integer(text, one_in(2) ? "uint" : "int", 2, 32); break;
    case 8: APPEND(text, "%s", one_in(2) ? "uint8" : "int8"); break;
    case 9:
        APPEND(text, "codebook:table=(1");
        for (int64_t left = take(0, one_in(8) ? 256 : 17); left > 0; left--) {
            APPEND(text, one_in(2) ? ",-" : ",");
            append_real(text);
        }
        APPEND(text, ")");
        break;
    default: APPEND(text, "%s", rdl_scheme_name((size_t)take(0, names - 1)));
    }
}

static void append_group(char *text) {
    switch (take(0, 6)) {
    case 0: APPEND(text, "row"); break;
    case 1: APPEND(text, "tensor"); break;
    case 2: append_integer(text, "axis", -2, 2); break;
    case 3: append_integer(text, "flat", 1, 256); break;
    case 4: APPEND(text, "%d", 8 << take(0, 5)); break;
    case 5: append_integer(text, "", 1, 70); break;
    default: append_integer(text, "", 1, 40), append_integer(text, "x", 1, 40);
    }
}

static void append_scheme(char *text, bool valid, int depth);

static void append_key(char *text, bool valid, int depth) {
    static const char *const common[] = {"group", "scale", "scale_format", NULL};
    static const struct {
        const char *key;
        const char *const *words;
    } worded[] = {{"subnormals", rdl_boolean_words}, {"symmetric", rdl_boolean_words},
                  {"clamp", rdl_boolean_words},      {"specials", rdl_specials_words},
                  {"scale", rdl_scale_words},        {"scale_use", rdl_scale_use_words},
                  {"quotient", rdl_quotient_words},  {"rounding", rdl_rounding_words},
                  {"overflow", rdl_overflow_words}};
    const char *key = take_word(one_in(2) ? rdl_key_words : common), *word = NULL;
    for (size_t i = 0; i < COUNT(worded); i++) {
        if (strcmp(key, worded[i].key) == 0) word = take_word(worded[i].words);
    }
    APPEND(text, "%c%s=", strchr(text, ':') ? ',' : ':', key);
    if (strcmp(key, "group") == 0) {
        append_group(text);
    } else if (strcmp(key, "scale_format") == 0 && depth < 3) {
        char inner[TEXT_SIZE] = "";
        append_scheme(inner, valid, depth + 1);
        APPEND(text, "(%s)", inner);
    } else if (strcmp(key, "scale_min") == 0 || (word && strcmp(word, "NUMBER") == 0)) {
        append_real(text);
    } else if (word) {
        APPEND(text, "%s", word);
    } else {
        append_integer(text, "", one_in(4) ? -512 : 0, one_in(4) ? 512 : 32);
    }
}

static bool parses(const char *text) {
    rdl_scheme *scheme = NULL;
    const bool parsed = ACCEPTED(rdl_scheme_parse(text, &scheme));
    rdl_scheme_free(scheme);
    return parsed;
}

static void append_scheme(char *text, bool valid, int depth) {
    append_name(text);
    if (valid && !parses(text)) snprintf(text, TEXT_SIZE, "int8");
    for (int64_t keys = take(0, depth ? 2 : 4); keys > 0; keys--) {
        const size_t length = strlen(text);
        append_key(text, valid, depth);
        if (valid && !parses(text)) text[length] = '\0';
    }
}

void take_scheme_text(char text[TEXT_SIZE], bool valid) {
    text[0] = '\0';
    append_scheme(text, valid, 0);
}

rdl_scheme *take_scheme(void) {
    char text[TEXT_SIZE];
    take_scheme_text(text, true);
    return parse_scheme(text);
}

int64_t take_size(void) {
    switch (take(0, 7)) {
    case 4:
    case 5: return 32 * take(1, 5);
    case 6: return take(0, 70);
    case 7: return rarely_wild(take(1, one_in(16) ? 40000 : 300));
    default: return take(1, 9);
    }
}

/* Saturates, and counts a size under 1 as 1, since an empty tensor may have many empty groups. */
static int64_t extent_of(int rank, const int64_t *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] > 1 && __builtin_mul_overflow(count, shape[axis], &count)) return INT64_MAX;
    }
    return count;
}

rdl_quantized packed_like(const rdl_quantized *packed) {
    rdl_quantized like = *packed;
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(&like, part)); part++)
        buffer->data = buffer->size ? block(buffer->size) : NULL;
    return like;
}

bool take_packed(const rdl_scheme *scheme, int rank, const int64_t *shape, rdl_quantized *packed) {
    *packed = (rdl_quantized){sizeof *packed, scheme, (rdl_layout)take(0, 3), rank, .shape = shape};
    if (!ACCEPTED(rdl_quantized_sizes(packed))) packed->layout = RDL_LAYOUT_NATIVE;
    const bool valid = ACCEPTED(rdl_quantized_sizes(packed));
    rdl_buffer *buffers[] = {&packed->codes,        &packed->scales,  &packed->zero_points,
                             &packed->outer_scales, &packed->offsets, &packed->outer_offsets};
    if (valid && extent_of(rank, shape) > MOST_VALUES) return false;
    if (one_in(64)) TAKE_FROM(buffers)->size = (size_t)take(0, 300);
    if (one_in(128)) packed->layout = (rdl_layout)take(-1, 4);
    *packed = packed_like(packed);
    for (size_t i = 0; i < COUNT(buffers); i++)
        fill_bytes(buffers[i]->data, buffers[i]->size);
    if (one_in(128)) TAKE_FROM(buffers)->data = NULL;
    return true;
}

view take_view(int rank, const int64_t *shape) {
    int64_t *sizes = block((size_t)rank * sizeof *sizes), *strides = block((size_t)rank * 8);
    memcpy(sizes, shape, (size_t)rank * sizeof *sizes);
    for (int axis = 0; extent_of(rank, sizes) > MOST_VALUES; axis++)
        sizes[axis] = 1;
    const rdl_dtype dtype = (rdl_dtype)take(0, 3);
    const int64_t item = dtype == RDL_FLOAT64 ? 8 : dtype == RDL_FLOAT32 ? 4 : 2;
    const bool strided = one_in(3), transposed = strided && one_in(2);
    int64_t extent = item, first = 0;
    bool has_values = true;
    for (int i = 0; i < rank; i++) {
        const int axis = transposed ? i : rank - 1 - i;
        const int64_t steps = sizes[axis] > 0 ? sizes[axis] - 1 : 0;
        has_values &= sizes[axis] > 0;
        strides[axis] = !strided ? extent : one_in(32) ? take(0, 9) : extent + take(0, 4);
        extent += steps * strides[axis];
        if (strided && one_in(3)) {
            first += steps * strides[axis];
            strides[axis] = -strides[axis];
        }
        if (strided && steps == 0) strides[axis] = rarely_wild(strides[axis]);
    }
    const size_t skew = one_in(4), size = has_values ? (size_t)extent : 0;
    uint8_t *memory = (uint8_t *)block(size + skew) + skew;
    return (view){
        {has_values ? memory + first : NULL, dtype, rank, sizes, strided ? strides : NULL},
        memory,
        size};
}

view view_like(const view *other) {
    view like = *other;
    like.memory = block(like.size);
    if (like.tensor.data)
        like.tensor.data = like.memory + ((uint8_t *)other->tensor.data - other->memory);
    return like;
}

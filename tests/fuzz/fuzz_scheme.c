/* The parser, on any bytes and on texts from the grammar with a few bytes changed. */
#include <stdlib.h>
#include <string.h>

#include "descriptors.h"

static char *take_text(void) {
    char text[TEXT_SIZE] = "";
    const int64_t kind = take(0, 7);
    if (kind < 7) take_scheme_text(text, kind < 5);
    size_t length = strlen(text);
    for (int64_t edits = kind == 4 ? take(1, 3) : 0; edits > 0; edits--)
        text[take(0, (int64_t)length - 1)] = (char)take_bits(1);
    while (kind == 7 && bytes_left() > 0 && length + 1 < TEXT_SIZE)
        text[length++] = (char)take_bits(1);
    return memcpy(block(strlen(text) + 1), text, strlen(text) + 1);
}

static void expect_parses_to(const char *text, const rdl_scheme *wanted) {
    rdl_scheme *again = NULL;
    EXPECT_OK(rdl_scheme_parse(text, &again));
    EXPECT_TEXT(rdl_scheme_text(again), rdl_scheme_text(wanted));
    EXPECT_TEXT(rdl_scheme_expansion(again), rdl_scheme_expansion(wanted));
    rdl_scheme_free(again);
}

static void check_values(const rdl_scheme *scheme, const rdl_scheme_info *info) {
    size_t count = 0;
    if (info->bits > 10 || !ACCEPTED(rdl_scheme_values(scheme, NULL, 0, &count))) return;
    double *values = block(count * sizeof *values);
    EXPECT_OK(rdl_scheme_values(scheme, values, count, &count));
    EXPECT(values[0] == info->min && values[count - 1] == info->max);
    for (size_t i = 1; i < count; i++)
        EXPECT(values[i - 1] < values[i]);
}

static void check(const rdl_scheme *scheme) {
    expect_parses_to(rdl_scheme_text(scheme), scheme);
    expect_parses_to(rdl_scheme_expansion(scheme), scheme);
    rdl_scheme_info info = {.struct_size = sizeof info};
    EXPECT_OK(rdl_scheme_describe(scheme, &info));
    check_values(scheme, &info);
    if (info.scale_format) check(info.scale_format);
}

bool try_input(void) {
    const char *text = take_text();
    set_case(text);
    rdl_scheme *scheme = NULL, *other = NULL;
    if (!ACCEPTED(rdl_scheme_parse(text, &scheme))) {
        EXPECT(!scheme);
        return false;
    }
    check(scheme);
    static const char *const modes[] = {"stochastic", "odd", "up", "offset_half_up", "nearest"};
    if (ACCEPTED(rdl_scheme_with_rounding(scheme, TAKE_FROM(modes), &other)))
        expect_parses_to(rdl_scheme_text(other), other);
    rdl_scheme_free(other);
    rdl_scheme_free(scheme);
    return true;
}

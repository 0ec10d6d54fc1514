/* Schemes are drawn as texts, and the parser turns down the combinations that break a rule. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/names.h"
#include "format/resolve.h"
#include "harness.h"

static rdl_scheme *current;
static char text[RDL_MAX_SCHEME_TEXT];

static PRINTF_LIKE void append(const char *format, ...) {
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, sizeof text - used, format, arguments);
    va_end(arguments);
}

/* Appends one of the words that `choices` separates with spaces. */
static void append_choice(const char *prefix, const char *choices) {
    int count = 1;
    for (const char *at = choices; *at; at++)
        count += *at == ' ';
    for (int skip = draw_between(0, count - 1); skip > 0; skip--) {
        choices += strcspn(choices, " ") + 1;
    }
    append("%s%.*s", prefix, (int)strcspn(choices, " "), choices);
}

static void append_number(const char *key) {
    const int exponent = draw_one_in(4) ? draw_between(-149, 126) : draw_between(-10, 4);
    append(",%s=%a", key, ldexp(draw_one_in(3) ? 1 : 1 + draw_fraction(), exponent));
}

static void append_float(void) {
    append("float:exp=%d", draw_between(1, 8));
    append(",man=%d", draw_between(0, draw_one_in(2) ? 3 : 23));
    append_choice(",specials=", "ieee fn fnuz p3109 none fnu");
    if (draw_one_in(4)) append(",subnormals=false");
    if (draw_one_in(2)) return;
    switch (draw_between(0, 3)) {
    case 0: append(",bias=%d", draw_between(-512, 512)); break;
    case 1: append(",bias=%d", draw_between(100, 155)); break;
    case 2: append(",bias=%d", draw_between(-130, -90)); break;
    default: append(",bias=%d", draw_between(-8, 24));
    }
}

static void append_fixed(void) {
    append("fixed:wl=%d", draw_between(1, 32));
    switch (draw_between(0, 5)) {
    case 0: append(",fl=%d", draw_between(-960, 960)); break;
    case 1: append(",fl=%d", draw_between(100, 155)); break;
    case 2: append(",fl=%d", draw_between(-130, -90)); break;
    default: append(",fl=%d", draw_between(-8, 24));
    }
    if (draw_one_in(4)) append(",symmetric=true");
}

/* Of any size, or with repeats, or adjacent in float32, or evenly spaced, which an index serves. */
static double draw_entry(int kind, int code, int count) {
    switch (kind) {
    case 0: return ldexp(draw_fraction() - 0.5, draw_between(-149, 126));
    case 1: return draw_between(-3, 3) / 4.0;
    case 2: return ldexp(draw_between(-count, count), -149);
    case 3: return 1 + ldexp(draw_between(-count, count), -23);
    case 4: return (code - 3.0) / count;
    case 5: return (count / 2.0 - code) / count;
    default: return 2 * draw_fraction() - 1;
    }
}

static void append_codebook(void) {
    const int count = draw_between(1, draw_one_in(12) ? RDL_MAX_TABLE : 24);
    const int kind = draw_between(0, 7);
    append("codebook:table=");
    for (int code = 0; code < count; code++)
        append("%c%a", code ? ',' : '(', draw_entry(kind, code, count));
    append(")");
}

static void append_outer_level(void) {
    if (draw_one_in(4)) {
        append_number("scale");
        return;
    }
    append_choice(",scale=", "absmax absmax absmax minmax signed_max signed_max pow2 pow2_ceil");
    if (draw_one_in(3)) append_choice(",scale_format=", "(bf16) (fp16) (e8m0)");
}

static void append_scale_format(void) {
    append(",scale_format=(");
    if (draw_one_in(8)) {
        append_choice("codebook:table=", "udynamic8 dynamic8 nf4 bnb_fp4 (3,0.25,-1,0.25,1)");
        append_choice(",rounding=", "nearest nearest nearest_away toward_zero up down");
        if (draw_one_in(2)) append_outer_level();
        append(")");
        return;
    }
    const int kind = draw_between(0, 5);
    if (kind == 0) append_float();
    if (kind == 1) append_fixed();
    if (kind > 1) append_choice("", "fp32: fp16: bf16: e4m3: e5m2: e8m0: e3m2: uint8: int8:");
    append_choice(kind > 1 ? "rounding=" : ",rounding=",
                  "nearest nearest nearest nearest_away toward_zero up down odd");
    if (draw_one_in(3)) append_outer_level();
    append(")");
}

static void append_offset_format(void) {
    append(",offset_format=(");
    const int kind = draw_between(0, 5);
    if (kind == 0) append_float();
    if (kind == 1) append_fixed();
    if (kind > 1) append_choice("", "fp32: fp16: bf16: e4m3: e5m2fnuz: uint6:scale=none,");
    append_choice(kind > 1 ? "rounding=" : ",rounding=",
                  "nearest nearest nearest_away toward_zero up down odd");
    if (draw_one_in(3)) append_outer_level();
    append(")");
}

/* One of the library's rules that store `extra` beside a scale, so that a new one is drawn too.
 * A search is no kernel's work, and absmax has the most specialised paths. */
static void append_rule(unsigned extra) {
    const unsigned kind =
        RDL_RULE_COMPUTED | RDL_RULE_SEARCH | RDL_RULE_ZERO_POINTS | RDL_RULE_OFFSETS;
    const char *words[64] = {"absmax"};
    int count = extra == 0;
    for (rdl_scale_rule rule = 0; rdl_scale_words[rule]; rule++) {
        if ((rdl_rule_traits(rule) & kind) == (RDL_RULE_COMPUTED | extra))
            words[count++] = rdl_scale_words[rule];
    }
    append(",scale=%s", words[draw_between(0, count - 1)]);
}

static void append_scale(bool whole) {
    const int kind = draw_between(0, 5);
    if (kind <= 1) {
        append(",scale=none");
        return;
    }
    if (kind == 2) {
        append_number("scale");
        const long long zero_point = (long long)draw_bits(draw_between(1, 31));
        if (whole && draw_one_in(2))
            append(",zero_point=%lld", draw_one_in(3) ? -zero_point : zero_point);
    } else {
        const bool offsets = strncmp(text, "uint", 4) == 0 && draw_one_in(2);
        append_rule(offsets                   ? RDL_RULE_OFFSETS
                    : whole && draw_one_in(3) ? RDL_RULE_ZERO_POINTS
                                              : 0);
        if (offsets && !draw_one_in(4)) append_offset_format();
        if (!draw_one_in(3)) append_scale_format();
        if (draw_one_in(4)) append_number("scale_min");
        if (draw_one_in(4)) append(",scale_use=exact");
    }
    if (draw_one_in(3)) append(",quotient=reciprocal");
}

static void append_rounding(const char *separator) {
    append("%srounding=", separator);
    if (draw_one_in(4)) {
        append("stochastic,random_bits=%d", draw_one_in(3) ? 16 : draw_between(1, 32));
        return;
    }
    append_choice("", "nearest nearest nearest_away toward_zero up down odd offset_half_up");
}

/* The schemes that people use have the most specialised paths, and so get a large share. */
static void append_common(void) {
    static int names;
    while (rdl_scheme_name((size_t)names))
        names++;
    if (draw_one_in(3)) {
        append_choice("", "int8 int8 int4 uint8 uint4 int16 int32 bfp:wl=8 e4m3:group=row");
    } else {
        append("%s", rdl_scheme_name((size_t)draw_between(0, names - 1)));
    }
    if (draw_one_in(2)) append_rounding(strchr(text, ':') ? "," : ":");
}

static void append_made_up(void) {
    if (draw_one_in(6)) {
        append_codebook();
        append_rounding(",");
        append_scale(false);
        return;
    }
    const int kind = draw_between(0, 4);
    const bool whole = kind >= 3;
    if (kind <= 1) append_float();
    if (kind == 2) append_fixed();
    if (whole) {
        append_choice("", "int int uint");
        append("%d", draw_between(2, draw_one_in(2) ? 8 : 32));
    }
    append_rounding(whole ? ":" : ",");
    if (kind == 2 && draw_one_in(6)) {
        append(",clamp=false");
        return;
    }
    if (whole && draw_one_in(4)) append_choice(",symmetric=", "true false");
    append_choice(",overflow=", kind <= 1 ? "saturate saturate_finite inf inf nan"
                                          : "saturate saturate saturate_finite wrap");
    append_scale(whole);
}

void scheme_release(void) {
    rdl_scheme_free(current);
    current = NULL;
}

const rdl_scheme *scheme_named(const char *name) {
    scheme_release();
    if (rdl_scheme_parse(name, &current) == RDL_OK) return current;
    printf("%s\n", rdl_last_error());
    exit(2);
}

const rdl_scheme *draw_state_scheme(void) {
    text[0] = '\0';
    append_choice("", "bf16:overflow=saturate bf16:scale=none e4m3:group=256 e5m2:group=256 "
                      "e2m1:group=256 float:exp=5,man=3,specials=fnu,group=256 "
                      "float:exp=3,man=1,specials=fnu,group=256,quotient=reciprocal");
    append_choice(",rounding=", "nearest stochastic");
    return scheme_named(text);
}

static void draw_text(rdl_resolved *resolved) {
    const bool common = draw_one_in(3);
    rdl_settings settings;
    do {
        text[0] = '\0';
        if (common) append_common();
        if (!common) append_made_up();
    } while (rdl_settings_parse(rdl_text_of(text), &settings) != RDL_OK ||
             rdl_resolve(&settings, resolved) != RDL_OK);
}

/* Most of the time of parsing goes to the canonical text, so a scheme is judged before it has one.
 */
const rdl_scheme *draw_scheme_that(bool (*fits)(const rdl_scheme *scheme)) {
    rdl_resolved resolved;
    do {
        draw_text(&resolved);
    } while (fits && !fits(resolved.levels));
    return scheme_named(text);
}

const rdl_scheme *draw_scheme(void) { return draw_scheme_that(NULL); }

/* What each name means, against the tables in docs/reference/schemes.md. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "format/scheme.h"
#include "support.h"

static rdl_scheme_info describe(const rdl_scheme *scheme) {
    rdl_scheme_info info = {.struct_size = sizeof info};
    EXPECT_OK(rdl_scheme_describe(scheme, &info));
    return info;
}

/* Only the numbers and flags outlive the scheme. */
static rdl_scheme_info describe_text(const char *text) {
    rdl_scheme *scheme = parse_scheme(text);
    const rdl_scheme_info info = describe(scheme);
    rdl_scheme_free(scheme);
    return info;
}

static void test_floats(void) {
    static const struct {
        const char *text;
        int bits, precision;
        double max, min_normal, min_positive;
        int nan_code, inf_code;
        bool has_negative_zero;
    } rows[] = {
        {"fp32", 32, 24, FLT_MAX, FLT_MIN, FLT_TRUE_MIN, 0x7fc00000, 0x7f800000, true},
        {"tf32", 19, 11, 0x1.ffcp127, 0x1p-126, 0x1p-136, 0x3fe00, 0x3fc00, true},
        {"bf16", 16, 8, 0x1.fep127, 0x1p-126, 0x1p-133, 0x7fc0, 0x7f80, true},
        {"fp16", 16, 11, 65504, 0x1p-14, 0x1p-24, 0x7e00, 0x7c00, true},
        {"e5m2", 8, 3, 57344, 0x1p-14, 0x1p-16, 0x7e, 0x7c, true},
        {"e4m3", 8, 4, 448, 0x1p-6, 0x1p-9, 0x7f, -1, true},
        {"e4m3fnuz", 8, 4, 240, 0x1p-7, 0x1p-10, 0x80, -1, false},
        {"e5m2fnuz", 8, 3, 57344, 0x1p-15, 0x1p-17, 0x80, -1, false},
        {"e3m4", 8, 5, 15.5, 0x1p-2, 0x1p-6, 0x78, 0x70, true},
        {"e3m2", 6, 3, 28, 0x1p-2, 0x1p-4, -1, -1, true},
        {"e2m3", 6, 4, 7.5, 1, 0.125, -1, -1, true},
        {"e2m1", 4, 2, 6, 1, 0.5, -1, -1, true},
        {"e8m0", 8, 1, 0x1p127, 0x1p-127, 0x1p-127, 0xff, -1, false},
        {"binary8p1", 8, 1, 0x1p62, 0x1p-63, 0x1p-63, 0x80, 0x7f, false},
        {"binary8p2", 8, 2, 0x1p31, 0x1p-31, 0x1p-32, 0x80, 0x7f, false},
        {"binary8p3", 8, 3, 49152, 0x1p-15, 0x1p-17, 0x80, 0x7f, false},
        {"binary8p4", 8, 4, 224, 0x1p-7, 0x1p-10, 0x80, 0x7f, false},
        {"binary8p5", 8, 5, 15, 0x1p-3, 0x1p-7, 0x80, 0x7f, false},
        {"binary8p6", 8, 6, 3.875, 0.5, 0x1p-6, 0x80, 0x7f, false},
        {"binary8p7", 8, 7, 1.96875, 1, 0x1p-6, 0x80, 0x7f, false},
        {"float8_e4m3", 8, 4, 240, 0x1p-6, 0x1p-9, 0x7c, 0x78, true},
        {"float8_e4m3b11fnuz", 8, 4, 30, 0x1p-10, 0x1p-13, 0x80, -1, false},
        {"e4m3:specials=none", 8, 4, 480, 0x1p-6, 0x1p-9, -1, -1, true},
        {"fp16:subnormals=false", 16, 11, 65504, 0x1p-14, 0x1p-14, 0x7e00, 0x7c00, true},
        {"float:exp=3,man=0", 4, 1, 8, 0.25, 0.25, -1, 7, true},
        {"float:exp=1,man=3", 5, 3, 1.75, 2, 0.25, 0xc, 0x8, true},
        {"fp32:bias=-512", 32, 24, 0x1.fffffep766, 0x1p513, 0x1p490, 0x7fc00000, 0x7f800000, true},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        const rdl_scheme_info info = describe_text(rows[i].text);
        EXPECT(info.bits == rows[i].bits && info.precision == rows[i].precision);
        EXPECT(info.max == rows[i].max && info.min_normal == rows[i].min_normal);
        EXPECT(info.min_positive == rows[i].min_positive);
        EXPECT(info.nan_code == rows[i].nan_code && info.inf_code == rows[i].inf_code);
        EXPECT(info.has_negative_zero == rows[i].has_negative_zero && !info.signed_codes);
    }
    EXPECT(describe_text("e4m3").min == -448 && describe_text("e8m0").min == 0x1p-127);
}

static void test_integers(void) {
    static const struct {
        const char *text;
        double min, max;
        bool has_zero_point;
    } rows[] = {
        {"int8", -127, 127, false},
        {"int2", -1, 1, false},
        {"int8:symmetric=false", -128, 127, false},
        {"int8:scale=minmax", -128, 127, true},
        {"int8:scale=0.5", -128, 127, false},
        {"int8:scale=0.5,zero_point=-128", -128, 127, true},
        {"int32:scale=none", INT32_MIN, INT32_MAX, false},
        {"uint32", 0, UINT32_MAX, true},
        {"bfp:wl=5", -15, 15, false},
        {"q4_0", -8, 7, false},
        {"mxint8", -127 / 64.0, 127 / 64.0, false},
        {"fixed:wl=1,fl=-3", -8, 0, false},
        {"fixed:wl=8,fl=7,group=row", -1, 127 / 128.0, false},
        {"fixed:wl=32,fl=-960", -0x1p991, 0x1.fffffffcp990, false},
        {"fixed:wl=8,fl=2,clamp=false", -INFINITY, INFINITY, false},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        const rdl_scheme_info info = describe_text(rows[i].text);
        EXPECT(info.min == rows[i].min && info.max == rows[i].max);
        EXPECT(info.has_zero_point == rows[i].has_zero_point);
        EXPECT(info.signed_codes == (rows[i].min < 0));
        EXPECT(info.nan_code == -1 && info.inf_code == -1 && !info.has_negative_zero);
    }
}

static void test_bits_per_value(void) {
    EXPECT(describe_text("int8:group=row").bits_per_value == 8);
    EXPECT(describe_text("mxfp4").bits_per_value == 4.25);
    EXPECT(describe_text("nvfp4").bits_per_value == 4.5);
    EXPECT(describe_text("q8_0").bits_per_value == 8.5);
    EXPECT(describe_text("uint4:group=flat64").bits_per_value == 4 + 36 / 64.0);
    EXPECT(describe_text("e4m3:group=4x8").bits_per_value == 9);
    EXPECT(describe_text("int4:group=16,scale_format=(uint6:group=8)").bits_per_value == 4.625);
}

static void test_words(void) {
    rdl_scheme *scheme = parse_scheme("nvfp4:rounding=stochastic");
    const rdl_scheme_info info = describe(scheme);
    EXPECT_TEXT(info.kind, "float");
    EXPECT_TEXT(info.rounding, "stochastic");
    EXPECT_TEXT(info.overflow, "saturate");
    EXPECT_TEXT(info.group, "16");
    EXPECT_TEXT(info.scale, "absmax");
    EXPECT(info.random_bits == 16);
    EXPECT_TEXT(rdl_scheme_text(info.scale_format), "e4m3:group=tensor");
    const rdl_scheme *outer = describe(info.scale_format).scale_format;
    EXPECT_TEXT(rdl_scheme_text(outer), "fp32");
    EXPECT(!describe(outer).scale_format && !describe(outer).group && !describe(outer).scale);
    rdl_scheme_free(scheme);

    scheme = parse_scheme("uint8:scale=0.1");
    EXPECT_TEXT(describe(scheme).kind, "uint");
    EXPECT_TEXT(describe(scheme).scale, "0.1");
    EXPECT(!describe(scheme).scale_format);
    rdl_scheme_free(scheme);
}

static void expect_values(const char *text, const double *wanted, size_t wanted_count) {
    rdl_scheme *scheme = parse_scheme(text);
    double values[16] = {0};
    size_t count = 0;
    EXPECT_INVALID(rdl_scheme_values(scheme, values, wanted_count - 1, &count), "capacity");
    EXPECT(count == 0 && values[0] == 0);
    EXPECT_OK(rdl_scheme_values(scheme, NULL, 0, &count));
    EXPECT(count == wanted_count);
    EXPECT_OK(rdl_scheme_values(scheme, values, count, &count));
    EXPECT(same_bytes(values, wanted, count * sizeof *values));
    rdl_scheme_free(scheme);
}

static void test_values(void) {
    const double e2m1[] = {-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const double no_subnormals[] = {-3, -2, -1.5, -1, 0, 1, 1.5, 2, 3};
    expect_values("mxfp4", e2m1, COUNT(e2m1));
    expect_values("float:exp=2,man=1,subnormals=false", no_subnormals, COUNT(no_subnormals));
    expect_values("float:exp=1,man=1,specials=fnu", (const double[]){1, 1.5, 2}, 3);
    expect_values("fixed:wl=2,fl=1", (const double[]){-1, -0.5, 0, 0.5}, 4);
    expect_values("int2", (const double[]){-1, 0, 1}, 3);
    expect_values("uint2", (const double[]){0, 1, 2, 3}, 4);

    static const char *const too_many[] = {"int25", "fixed:wl=4,fl=0,clamp=false"};
    for (size_t i = 0; i < COUNT(too_many); i++) {
        rdl_scheme *scheme = parse_scheme(too_many[i]);
        size_t count;
        EXPECT_INVALID(rdl_scheme_values(scheme, NULL, 0, &count), "at most 24 bits");
        rdl_scheme_free(scheme);
    }
}

/* The derived fields that the kernels rely on, against the list of values. */
static void check_derived_fields(const rdl_element *element) {
    const int64_t count = rdl_element_value_count(element);
    bool fits_float32 = true;
    double previous = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        const double value = rdl_element_value_at(element, i);
        EXPECT(value > previous);
        fits_float32 = fits_float32 && fabs(value) <= FLT_MAX && (float)value == value;
        previous = value;
    }
    EXPECT(rdl_element_value_at(element, 0) == element->min && previous == element->max);
    EXPECT(element->fits_float32 == fits_float32);
    EXPECT(element->top_binade <= element->max && element->max < 2 * element->top_binade);
}

static void test_derived_fields(void) {
    for (int shape = 0; shape < 3 * 4 * 6 * 2; shape++) {
        for (int bias = -130; bias <= 152; bias++) {
            rdl_element element = {.exp = 1 + shape % 3,
                                   .man = shape / 3 % 4,
                                   .specials = (rdl_specials)(shape / 12 % 6),
                                   .bias = bias};
            element.subnormals = shape / 72 && element.specials != RDL_SPECIALS_FNU;
            rdl_element_derive(&element);
            if (element.max > 0) check_derived_fields(&element);
        }
    }
    for (int fraction_bits = -130; fraction_bits <= 152; fraction_bits++) {
        rdl_element element = {.kind = RDL_ELEMENT_INTEGER, .bits = 4, .is_signed = true};
        element.fraction_bits = fraction_bits;
        rdl_element_derive(&element);
        check_derived_fields(&element);
    }
}

static void test_struct_growth(void) {
    rdl_scheme *scheme = parse_scheme("e4m3");
    struct {
        rdl_scheme_info info;
        size_t later;
    } newer = {.info.struct_size = sizeof newer, .later = 7};
    EXPECT_OK(rdl_scheme_describe(scheme, &newer.info));
    EXPECT(newer.info.struct_size == sizeof newer && newer.info.max == 448 && newer.later == 0);

    rdl_scheme_info older = {.struct_size = offsetof(rdl_scheme_info, max), .max = -1};
    EXPECT_OK(rdl_scheme_describe(scheme, &older));
    EXPECT(older.bits == 8 && older.max == -1);

    EXPECT_INVALID(rdl_scheme_describe(scheme, &(rdl_scheme_info){0}), "struct_size is 0");
    EXPECT_INVALID(rdl_scheme_describe(scheme, NULL), "NULL");
    EXPECT_INVALID(rdl_scheme_describe(NULL, &older), "NULL");
    rdl_scheme_free(scheme);
}

int main(void) {
    test_floats();
    test_integers();
    test_bits_per_value();
    test_words();
    test_values();
    test_derived_fields();
    test_struct_growth();
    return EXIT_SUCCESS;
}

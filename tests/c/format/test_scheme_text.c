/* Canonical texts, expansions and numbers. */
#include <fenv.h>
#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/scheme.h"
#include "support.h"

static void expect_round_trips(const rdl_scheme *scheme) {
    const char *const spellings[] = {rdl_scheme_text(scheme), rdl_scheme_expansion(scheme)};
    for (size_t i = 0; i < COUNT(spellings); i++) {
        rdl_scheme *again = parse_scheme(spellings[i]);
        EXPECT_TEXT(rdl_scheme_text(again), spellings[0]);
        EXPECT_TEXT(rdl_scheme_expansion(again), spellings[1]);
        rdl_scheme_free(again);
    }
}

static void expect_canonical(const char *text, const char *wanted) {
    rdl_scheme *scheme = parse_scheme(text);
    EXPECT_TEXT(rdl_scheme_text(scheme), wanted);
    expect_round_trips(scheme);
    rdl_scheme_free(scheme);
}

static void test_canonical_texts_stay(void) {
    static const char *const texts[] = {"mxfp4:rounding=stochastic",
                                        "fixed:wl=16,fl=0",
                                        "bfp:wl=4,group=row",
                                        "e4m3:bias=11",
                                        "float:exp=4,man=3",
                                        "int3:group=axis-1",
                                        "e5m2:group=flat256",
                                        "e4m3:group=128x64",
                                        "uint8:scale=100,zero_point=133",
                                        "e8m0:rounding=nearest",
                                        "fp16:overflow=nan",
                                        "fixed:wl=8,fl=-3,clamp=false",
                                        "mxfp8:scale=pow2_rceil",
                                        "int8:group=2147483647"};
    for (size_t i = 0; i < COUNT(texts); i++)
        expect_canonical(texts[i], texts[i]);
    size_t count = 0;
    for (; rdl_scheme_name(count); count++) {
        expect_canonical(rdl_scheme_name(count), rdl_scheme_name(count));
    }
    EXPECT(count > 30 && !rdl_scheme_name(SIZE_MAX));
}

static const char *const other_spellings[][2] = {
    /* Aliases */
    {"float32", "fp32"},
    {"single", "fp32"},
    {"torch.bfloat16", "bf16"},
    {"float16", "fp16"},
    {"half", "fp16"},
    {"float8_e5m2", "e5m2"},
    {"e4m3fn", "e4m3"},
    {"float8_e4m3fn", "e4m3"},
    {"float8_e4m3fnuz", "e4m3fnuz"},
    {"float8_e5m2fnuz", "e5m2fnuz"},
    {"float8_e3m4", "e3m4"},
    {"float6_e3m2fn", "e3m2"},
    {"float6_e2m3fn", "e2m3"},
    {"float4_e2m1fn", "e2m1"},
    {"float4_e2m1fn_x2", "e2m1"},
    {"float8_e8m0fnu", "e8m0"},
    {"float8_e4m3", "float:exp=4,man=3"},
    {"float8_e4m3b11fnuz", "e4m3fnuz:bias=11"},
    {"torch.uint8", "uint8"},
    /* Presets */
    {"int6:scale=pow2", "bfp:wl=6"},
    {"e4m3:group=32,scale=pow2,scale_format=(e8m0)", "mxfp8"},
    {"e5m2:group=32,scale=pow2,scale_format=(e8m0)", "mxfp8_e5m2"},
    {"e3m2:group=32,scale=pow2,scale_format=(e8m0)", "mxfp6"},
    {"e2m3:group=32,scale=pow2,scale_format=(e8m0)", "mxfp6_e2m3"},
    {"e2m1:group=32,scale=pow2,scale_format=(e8m0)", "mxfp4"},
    {"fixed:wl=8,fl=6,symmetric=true,group=32,scale=pow2,scale_format=(e8m0)", "mxint8"},
    {"e2m1:group=16,scale_format=(e4m3:group=tensor),scale_min=2^-6,quotient=reciprocal", "nvfp4"},
    {"int8:group=32,scale_format=(fp16),scale_use=exact,quotient=reciprocal,rounding=nearest_away",
     "q8_0"},
    {"int4:group=32,scale=signed_max,scale_format=(fp16),scale_use=exact,quotient=reciprocal,"
     "rounding=offset_half_up",
     "q4_0"},
    /* Case, spaces, order and overrides */
    {" Int4 : Rounding = UP ,\tGROUP = 3 2\n", "int4:group=32,rounding=up"},
    {"e4m3:exp=5,man=2,specials=ieee", "e5m2"},
    {"q8_0:rounding=nearest_away", "q8_0"},
    /* Defaults */
    {"int8:symmetric=true,group=tensor,scale=absmax,scale_format=(fp32),scale_min=0", "int8"},
    {"uint8:scale=minmax,quotient=divide,rounding=nearest,overflow=saturate", "uint8"},
    {"int8:scale=none", "fixed:wl=8,fl=0"},
    {"fixed:wl=8,fl=0,scale=absmax", "int8:symmetric=false"},
    {"e4m3:scale=absmax", "e4m3:group=tensor"},
    {"fp16:scale=none,bias=15,subnormals=true,overflow=inf", "fp16"},
    {"fp16:scale=2,group=tensor,overflow=saturate", "fp16:scale=2"},
    {"e8m0:rounding=nearest_away,subnormals=false", "e8m0"},
    {"int8:scale=2,zero_point=0", "int8:scale=2"},
    {"e4m3:rounding=stochastic,random_bits=16", "e4m3:rounding=stochastic"},
    /* Keys that change no result */
    {"binary8p1:subnormals=false", "binary8p1"},
    {"fixed:wl=8,fl=2,symmetric=true,clamp=false", "fixed:wl=8,fl=2,clamp=false"},
    {"mxfp8:overflow=saturate_finite", "mxfp8"},
    {"int8:scale_use=exact,scale_min=-0,scale_format=(fp32:rounding=up)", "int8"},
    {"q8_0:scale_format=(fp16:overflow=nan)", "q8_0"},
    {"int4:scale_format=(uint8)", "int4:scale_format=(uint8:scale=absmax)"},
    /* Numbers */
    {"int8:scale=+.50", "int8:scale=0.5"},
    {"int8:scale=0x1.8p1", "int8:scale=3"},
    {"int8:scale=0.125", "int8:scale=2^-3"},
    {"int8:scale=2^3", "int8:scale=8"},
    {"int8:scale=1E3", "int8:scale=1000"},
    {"int8:scale=0.10000000149", "int8:scale=0.1"},
    {"int8:scale=1e-45", "int8:scale=1e-45"},
    {"int8:scale=340282350000000000000000000000000000000", "int8:scale=3.4028235e+38"},
};

static void test_other_spellings(void) {
    for (size_t i = 0; i < COUNT(other_spellings); i++) {
        expect_canonical(other_spellings[i][0], other_spellings[i][1]);
    }
}

/* Files hold these, so they must not drift. */
static void test_expansions(void) {
    static const char *const rows[][2] = {
        {"fixed:wl=8,fl=4", "fixed:wl=8,fl=4,symmetric=false,clamp=true,scale=none,"
                            "rounding=nearest,overflow=saturate"},
        {"uint8:scale=0.5,rounding=stochastic",
         "uint8:scale=0.5,zero_point=0,quotient=divide,rounding=stochastic,random_bits=16,"
         "overflow=saturate"},
        {"q8_0", "int8:symmetric=true,group=32,scale=absmax,scale_format=(float:exp=5,man=10,"
                 "bias=15,subnormals=true,specials=ieee,scale=none,rounding=nearest,overflow=inf),"
                 "scale_min=0,scale_use=exact,quotient=reciprocal,rounding=nearest_away,"
                 "overflow=saturate"},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        rdl_scheme *scheme = parse_scheme(rows[i][0]);
        EXPECT_TEXT(rdl_scheme_expansion(scheme), rows[i][1]);
        rdl_scheme_free(scheme);
    }
}

static void expect_scale(const char *number, float wanted) {
    char text[128];
    snprintf(text, sizeof text, "int8:scale=%s", number);
    rdl_scheme *scheme = parse_scheme(text);
    EXPECT(same_bytes(&scheme->fixed_scale, &wanted, sizeof wanted));
    expect_round_trips(scheme);
    rdl_scheme_free(scheme);
}

static void test_numbers_round_once(void) {
    const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST};
    for (size_t i = 0; i < COUNT(modes); i++) {
        const bool flush = modes[i] != FE_TONEAREST;
        set_float_controls(modes[i], flush);
        expect_scale("0.1", 0.1f);
        expect_scale("0.7", 0.7f);
        expect_scale("2^-149", FLT_TRUE_MIN);
        /* A tie, and numbers closer to a tie than float64 can tell. */
        expect_scale("1.000000059604644775390625", 1);
        expect_scale("1.000000059604644775390625000001", 0x1.000002p0f);
        expect_scale("1.000000178813934326171874999999", 0x1.000002p0f);
        expect_scale("0x1.000001p-150", FLT_TRUE_MIN);
        expect_canonical("e4m3:scale=0.7", "e4m3:scale=0.7");
        EXPECT(has_float_controls(modes[i], flush) && fegetround() == modes[i]);
    }
}

static void test_random_numbers(void) {
    uint64_t state = 1;
    for (int i = 0; i < 200; i++) {
        const uint32_t bits = 1 + next_random(&state) % 0x7f7fffff;
        float value;
        memcpy(&value, &bits, sizeof value);
        char number[32];
        snprintf(number, sizeof number, i % 2 ? "%a" : "%.9g", (double)value);
        expect_scale(number, value);
    }
}

static void append(char *text, size_t size, const char *separator, const char *piece) {
    const size_t used = strlen(text);
    snprintf(text + used, size - used, "%s%s", separator, piece);
}

/* Many of these texts break a rule, and are passed over. */
static void test_random_schemes(void) {
    /* clang-format off */
    static const char *const families[] = {
        "int3", "uint5", "int32", "fixed:wl=8,fl=0", "fixed:wl=1,fl=-2", "float:exp=1,man=23"};
    static const char *const keys[] = {
        "bias=3", "man=0", "exp=8", "subnormals=false", "specials=fnu", "specials=fnuz", "fl=6",
        "symmetric=true", "symmetric=false", "clamp=false", "group=tensor", "group=row", "group=32",
        "group=axis0", "group=flat16", "group=2x32", "scale=none", "scale=0.3", "scale=absmax",
        "scale=minmax", "scale=signed_max", "scale=pow2", "scale=pow2_even", "zero_point=1",
        "scale_format=(fp32)", "scale_format=(e8m0:rounding=up)", "scale_format=(e4m3:scale=3)",
        "scale_format=(uint6:group=8,scale_format=(bf16))", "scale_format=(mxfp8)", "scale_min=0",
        "scale_min=1e-5", "scale_use=exact", "scale_use=stored", "quotient=reciprocal",
        "quotient=divide", "rounding=nearest", "rounding=odd", "rounding=stochastic",
        "rounding=offset_half_up", "random_bits=7", "overflow=saturate", "overflow=saturate_finite",
        "overflow=inf", "overflow=nan", "overflow=wrap"};
    /* clang-format on */
    uint64_t state = 2;
    int valid = 0;
    for (int i = 0; i < 2000; i++) {
        const char *name = rdl_scheme_name(next_random(&state) % 48);
        char text[512] = "";
        append(text, sizeof text, "",
               name ? name : families[next_random(&state) % COUNT(families)]);
        for (uint32_t left = 1 + next_random(&state) % 5; left > 0; left--) {
            append(text, sizeof text, strchr(text, ':') ? "," : ":",
                   keys[next_random(&state) % COUNT(keys)]);
        }
        rdl_scheme *scheme;
        if (rdl_scheme_parse(text, &scheme) != RDL_OK) continue;
        expect_round_trips(scheme);
        rdl_scheme_free(scheme);
        valid++;
    }
    EXPECT(valid > 300);
}

static void test_longest_expansion(void) {
#define WIDE "float:exp=7,man=22,bias=100,subnormals=false,specials=p3109,rounding=nearest_away"
#define KEYS ",group=2147483647x2147483647,scale=pow2_rceil,scale_min=1.17549435e-37"
    rdl_scheme *scheme = parse_scheme(WIDE KEYS ",quotient=reciprocal,scale_format=(" WIDE KEYS
                                                ",scale_format=(" WIDE "))");
    expect_round_trips(scheme);
    EXPECT(
        strstr(rdl_scheme_expansion(scheme), "reciprocal,rounding=nearest_away,overflow=saturate"));
    rdl_scheme_free(scheme);
}

static void test_codebooks(void) {
    expect_canonical("codebook:table=nf4,group=flat64", "nf4");
    expect_canonical("codebook:table=dynamic8", "dynamic8:scale=none");
    expect_canonical("bnb_fp4:scale=2", "bnb_fp4:scale=2");
    expect_canonical("nf4:table=(-0, 0x1p-1, 1e0)", "codebook:table=(0,0.5,1),group=flat64");

    size_t count = 1;
    EXPECT(rdl_scheme_table(NULL, &count) == NULL && count == 0);
    rdl_scheme *scheme = parse_scheme("codebook:table=(2,-3,2)");
    const float *table = rdl_scheme_table(scheme, &count);
    EXPECT(count == 3 && table[0] == 2 && table[1] == -3 && table[2] == 2);
    rdl_scheme_free(scheme);
}

/* Three full tables of the entries that print longest. */
static void test_longest_tables(void) {
    static char table[16 * RDL_MAX_TABLE + 1], text[RDL_MAX_SCHEME_TEXT];
    for (int i = 1; i < RDL_MAX_TABLE; i++)
        append(table, sizeof table, ",", "-1.00000075e-36");
    snprintf(text, sizeof text,
             "codebook:table=(1%s),group=8,scale_format=(codebook:table=(2%s),group=8,"
             "scale_format=(codebook:table=(3%s)))",
             table, table, table);
    expect_canonical(text, text);
}

static void test_with_rounding(void) {
    static const char *const rows[][3] = {
        {"mxfp4", " Stochastic", "mxfp4:rounding=stochastic"},
        {"e4m3:rounding=stochastic,random_bits=3", "nearest", "e4m3"},
        {"e4m3:rounding=stochastic,random_bits=3", "stochastic",
         "e4m3:rounding=stochastic,random_bits=3"},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        rdl_scheme *scheme = parse_scheme(rows[i][0]);
        rdl_scheme *result = NULL;
        EXPECT_INVALID(rdl_scheme_with_rounding(scheme, "", &result), "rounding=''");
        EXPECT_INVALID(rdl_scheme_with_rounding(scheme, "up,overflow=nan", &result), "supported");
        EXPECT_INVALID(rdl_scheme_with_rounding(scheme, "offset_half_up", &result), "needs intN");
        EXPECT_INVALID(rdl_scheme_with_rounding(scheme, NULL, &result), "NULL");
        EXPECT(!result);
        EXPECT_OK(rdl_scheme_with_rounding(scheme, rows[i][1], &result));
        rdl_scheme_free(scheme);
        EXPECT_TEXT(rdl_scheme_text(result), rows[i][2]);
        rdl_scheme_free(result);
    }
}

static void test_parse_with(void) {
    static const char *const rows[][3] = {
        {"int8", "", "int8"},
        {"int4:group=row", " Group = 32 ", "int4:group=32"},
        {"q4_0", "scale_format=(bf16:rounding=up)", "q4_0:scale_format=(bf16:rounding=up)"},
        /* The default of `symmetric` follows the new rule. */
        {"int8:group=row", "scale=minmax", "int8:group=row,scale=minmax"}};
    rdl_scheme *scheme = NULL;
    EXPECT_INVALID(rdl_scheme_parse_with("int8", "group=8,group=8", &scheme), "twice");
    EXPECT_INVALID(rdl_scheme_parse_with("int8", "scale_format=(fp16", &scheme), "parentheses");
    EXPECT_INVALID(rdl_scheme_parse_with("int8", NULL, &scheme), "changes");
    EXPECT(!scheme);
    for (size_t i = 0; i < COUNT(rows); i++) {
        EXPECT_OK(rdl_scheme_parse_with(rows[i][0], rows[i][1], &scheme));
        EXPECT_TEXT(rdl_scheme_text(scheme), rows[i][2]);
        rdl_scheme_free(scheme);
    }
}

static bool sets_group(const char *text) {
    bool sets = false;
    EXPECT_OK(rdl_scheme_text_sets(text, "group", &sets));
    return sets;
}

static void test_text_sets(void) {
    EXPECT(sets_group("q4_0") && sets_group("nf4") && sets_group("int4:group=tensor"));
    EXPECT(!sets_group("int4") && !sets_group("int4:scale_format=(e4m3:group=tensor)"));
    bool sets = false;
    EXPECT_INVALID(rdl_scheme_text_sets("int4", "groups", &sets), "'groups'");
}

int main(void) {
    test_canonical_texts_stay();
    test_other_spellings();
    test_expansions();
    test_numbers_round_once();
    test_random_numbers();
    test_random_schemes();
    test_longest_expansion();
    test_codebooks();
    test_longest_tables();
    test_with_rounding();
    test_parse_with();
    test_text_sets();
    return EXIT_SUCCESS;
}

/* Every rule of the text form, broken. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

static const char *const refusals[][2] = {
    /* Syntax */
    {"", "begins with a name"},
    {":group=32", "begins with a name"},
    {"int8:", "expected key=value"},
    {"int8:group", "expected key=value, but found 'group'"},
    {"int8:group=", "expected key=value"},
    {"int8:=3", "expected key=value"},
    {"int8:group=32,", "expected key=value"},
    {"int8:group=32,group=32", "group is given twice"},
    {"mxfp4:group=16,group=8", "group is given twice"},
    {"int8:scale_format=(fp16", "parentheses"},
    {"int8:scale_format=)fp16(", "parentheses"},
    {"int8:scale_format=(fp16)(fp16)", "parentheses"},
    {"int8:scale_format=fp16", "scale_format='fp16' must be in parentheses"},
    {"int8:scale_format=()", "in scale_format: a scheme begins with a name"},
    {"e4\x1bm3\xff", "'e4\\x1bm3\\xff'"},
    {"%s%n", "'%s%n'"},
    /* Codebooks */
    {"codebook", "needs the key table"},
    {"codebook:table=nf5", "table='nf5' must be a list in parentheses"},
    {"codebook:table=()", "has '' as entry 0"},
    {"codebook:table=(1,nan)", "has 'nan' as entry 1"},
    {"codebook:table=(1e39)", "finite in float32"},
    {"codebook:table=(0,-0)", "needs an entry that is not zero"},
    {"codebook:table=(3e38,-3e38)", "further apart"},
    {"codebook:table=(2^-140),group=8", "largest value lies within"},
    {"int8:table=nf4", "applies only to a codebook"},
    {"nf4:symmetric=true", "applies only to intN and fixed"},
    {"nf4:rounding=odd", "cannot be used with a codebook"},
    {"nf4:scale=pow2_even", "cannot be used with a codebook"},
    {"nf4:overflow=saturate_finite", "cannot be used with a codebook"},
    {"nf4:scale=none,group=flat64", "applies only to a computed scale"},
    {"int8:scale_format=(codebook:table=(-1,0))", "must have a positive value"},
    /* Unknown words */
    {"mxpf4", "format 'mxpf4' is not supported; did you mean 'mxfp4'?"},
    {"bfloat", "use bf16"},
    {"FP8", "format 'fp8' is not supported; use e4m3 or mxfp8"},
    {"fp64", "use a name such as int8"},
    {"float8_e4m3nf", "did you mean 'float8_e4m3fn'?"},
    {"int", "did you mean 'int8'?"},
    {"int8:grop=32", "key 'grop' is not supported; did you mean 'group'?"},
    {"int8:group=rows", "did you mean 'row'?"},
    {"int8:scale=best", "scale='best' is not supported"},
    {"int8:scale=mse,rounding=stochastic", "cannot be used with scale=mse"},
    {"int8:scale_format=(e4m3:scale=mse)", "cannot have scale=mse"},
    {"int8:scale=absmx", "did you mean 'absmax'?"},
    {"int8:rounding=stocastic", "did you mean 'stochastic'?"},
    {"int8:overflow=warp", "did you mean 'wrap'?"},
    {"int8:symmetric=1", "false, true"},
    {"int8:quotient=div", "did you mean 'divide'?"},
    {"int8:scale_use=exakt", "did you mean 'exact'?"},
    {"e4m3:specials=iee", "did you mean 'ieee'?"},
    /* Elements */
    {"int1", "'int1' is not supported; an integer has 2..32 bits"},
    {"uint33", "2..32"},
    {"int99999999999999999999999", "2..32"},
    {"float:man=3", "needs the key exp"},
    {"float:exp=4", "needs the key man"},
    {"float:exp=0,man=3", "exp='0' must be a whole number in 1..8"},
    {"float:exp=9,man=3", "1..8"},
    {"float:exp=4.0,man=3", "whole number"},
    {"float:exp=4,man=24", "0..23"},
    {"float:exp=4,man=-1", "0..23"},
    {"e4m3:bias=513", "-512..512"},
    {"float:exp=1,man=0", "no positive finite value"},
    {"float:exp=1,man=3,subnormals=false", "no positive finite value"},
    {"e8m0:subnormals=true", "specials=fnu"},
    {"fixed:wl=8", "needs the key fl"},
    {"fixed:wl=0,fl=0", "1..32"},
    {"fixed:wl=8,fl=961", "-960..960"},
    {"bfp", "needs the key wl"},
    {"bfp:wl=1", "2..32"},
    {"int8:bias=1", "applies only to a float"},
    {"int8:wl=4", "applies only to fixed and bfp"},
    {"bfp:wl=8,fl=1", "applies only to fixed"},
    {"int8:clamp=false", "applies only to fixed"},
    {"e4m3:symmetric=true", "applies only to intN and fixed"},
    {"uint8:symmetric=true", "applies only to intN and fixed"},
    {"fixed:wl=1,fl=0,symmetric=true", "2 bits or more"},
    {"int8:symmetric=true,scale=minmax", "scale=minmax"},
    {"mxint8:scale=signed_max", "symmetric='true', which 'mxint8' sets,"},
    {"fixed:wl=8,fl=2,clamp=false,group=32", "cannot be used with a scale"},
    {"fixed:wl=8,fl=2,clamp=false,overflow=wrap", "only with clamp=true"},
    /* Rounding and overflow */
    {"e4m3:random_bits=8", "only with rounding=stochastic"},
    {"e4m3:rounding=stochastic,random_bits=0", "1..32"},
    {"e4m3:rounding=stochastic,random_bits=33", "1..32"},
    {"int17:rounding=offset_half_up", "N <= 16"},
    {"uint4:rounding=offset_half_up", "no zero point"},
    {"int4:scale=minmax,rounding=offset_half_up", "no zero point"},
    {"int4:scale=1,zero_point=1,rounding=offset_half_up", "no zero point"},
    {"e4m3:overflow=inf", "has infinity"},
    {"e2m1:overflow=nan", "has NaN"},
    {"float:exp=5,man=0,overflow=nan", "has NaN"},
    {"int8:scale=1,rounding=offset_half_up,overflow=wrap", "cannot follow"},
    {"e4m3:overflow=wrap", "an integer"},
    {"int8:overflow=wrap", "symmetric=false"},
    /* Groups */
    {"int8:group=0", "1..2147483647"},
    {"int8:group=2147483648", "1..2147483647"},
    {"int8:group=flat-1", "1..2147483647"},
    {"int8:group=0x20", "1..2147483647"},
    {"int8:group=2x2x2", "not supported"},
    {"int8:group=axis", "must name an axis"},
    {"int8:group=axis64", "-64..63"},
    {"int8:scale=2,group=32", "only to a computed scale"},
    {"mxfp4:scale=none", "group='32', which 'mxfp4' sets, applies only to a computed scale"},
    /* Scales */
    {"int8:scale=0", "positive"},
    {"int8:scale=-1", "positive"},
    {"int8:scale=2^-150", "positive"},
    {"int8:scale=1e39", "finite"},
    {"int8:scale=2^99999999999999999999", "finite"},
    {"int8:scale=+inf", "finite"},
    {"int8:scale=nan", "not supported"},
    {"int8:scale=1.5x", "a number"},
    {"int8:scale=--1", "a number"},
    {"int8:zero_point=1", "with scale=NUMBER"},
    {"e4m3:scale=1,zero_point=1", "intN and uintN"},
    {"uint8:scale=1,zero_point=256", "0..255"},
    {"int8:scale=1,symmetric=true,zero_point=-128", "-127..127"},
    {"int8:scale=1,scale_min=1", "only to a computed scale"},
    {"e4m3:scale_format=(fp16)", "only to a computed scale"},
    {"e4m3:quotient=reciprocal", "only to a scaled scheme"},
    {"e4m3:scale=minmax", "intN and uintN"},
    {"int4:scale=range", "only to uintN"},
    {"uint4:offset_format=(fp16)", "with scale=range"},
    {"q4_1:offset_format=fp16", "parentheses"},
    {"q4_1:offset_format=(int8)", "scaled offsets"},
    {"q4_k:offset_format=(int8:scale_format=(int8))", "third level"},
    {"q4_k:offset_format=(int8:scale_format=(nf4:scale=none))", "in a codebook"},
    {"q4_k:offset_format=(uint8:scale=range)", "cannot have scale=range"},
    {"q6_k:scale_format=(nf4:scale=signed_max)", "cannot be a codebook"},
    {"Q4_K_M", "mix of several; use q4_k,"},
    {"q4_1:offset_format=(e8m0)", "must hold zero"},
    {"q4_1:offset_format=(nf4:scale=none)", "no codebook"},
    {"q4_1:offset_format=(fp16:rounding=stochastic)", "stochastically"},
    {"int8:scale_format=(uint8:scale=range)", "cannot have scale=range"},
    {"uint8:scale=signed_max", "signed"},
    {"int8:scale=signed_max,scale_format=(e8m0)", "signed"},
    {"fixed:wl=8,fl=200,group=row", "2^-126..2^129"},
    {"bf16:bias=100,scale=pow2", "2^-126..2^129"},
    {"int8:scale_min=-1", ">= 0"},
    {"int8:scale_min=1e39", "finite"},
    /* Formats of scales */
    {"int8:scale_format=(fp61)", "in scale_format: format 'fp61'"},
    {"int8:scale_format=(int26)", "float32 numbers"},
    {"int8:scale_format=(fp32:bias=128)", "float32 numbers"},
    {"int8:scale_format=(fixed:wl=1,fl=0)", "positive value"},
    {"int8:scale_format=(fixed:wl=8,fl=4,clamp=false)", "clamp=false"},
    {"int8:scale_format=(fp16:rounding=stochastic)", "stochastic"},
    {"int8:scale_format=(int8:scale=minmax)", "zero point"},
    {"int8:scale_format=(uint8:scale=1,zero_point=1)", "zero point"},
    {"int8:scale_format=(int8:quotient=reciprocal)", "reciprocal"},
    {"int8:scale_format=(int8:scale_use=exact)", "exact"},
    {"int8:scale_format=(int8:scale_format=(e4m3:scale=2))", "third level"},
};

static void expect_refused(const char *text, const char *part) {
    rdl_scheme *scheme = NULL;
    set_case(text ? text : "NULL");
    EXPECT_INVALID(rdl_scheme_parse(text, &scheme), part);
    EXPECT(!scheme);
}

static void test_length_limit(void) {
    char text[RDL_MAX_SCHEME_TEXT + 2];
    snprintf(text, sizeof text, "int8:scale=%0*d", RDL_MAX_SCHEME_TEXT - 11, 3);
    EXPECT(strlen(text) == RDL_MAX_SCHEME_TEXT);
    rdl_scheme *scheme = parse_scheme(text);
    EXPECT_TEXT(rdl_scheme_text(scheme), "int8:scale=3");
    rdl_scheme_free(scheme);

    memset(text, '\x01', sizeof text - 1);
    text[RDL_MAX_SCHEME_TEXT + 1] = '\0';
    expect_refused(text, "longer than 32768 bytes");
    text[RDL_MAX_SCHEME_TEXT] = '\0';
    expect_refused(text, "\\x01...' is not supported");
}

static void test_deep_nesting(void) {
    enum { DEPTH = 200 };
    char text[RDL_MAX_SCHEME_TEXT] = "";
    size_t used = 0;
    for (int i = 0; i < DEPTH; i++) {
        used += (size_t)snprintf(text + used, sizeof text - used, "int8:scale_format=(");
    }
    memset(text + used, ')', DEPTH);
    expect_refused(text, "third level");
}

/* Whatever a slip of the hand makes of a valid text is parsed, or refused in one line. */
static void test_mutations(void) {
    const char original[] = "e2m1:group=4x4,scale_format=(uint8:scale=2^-3),scale_min=0x1p-6";
    const char slips[] = "(),:=^-+.x019 \x7f\xc3";
    uint64_t state = 3;
    for (int i = 0; i < 3000; i++) {
        char text[sizeof original];
        memcpy(text, original, sizeof text);
        for (int edit = 0; edit <= i % 3; edit++) {
            const size_t place = next_random(&state) % (sizeof text - 1);
            text[place] = slips[next_random(&state) % sizeof slips];
        }
        rdl_scheme *scheme = NULL;
        if (rdl_scheme_parse(text, &scheme) != RDL_OK) expect_refused(text, "");
        rdl_scheme_free(scheme);
    }
}

static void test_success_keeps_the_last_message(void) {
    expect_refused("int1", "int1");
    rdl_scheme_free(parse_scheme("e2m1:scale=0.5"));
    EXPECT(strstr(rdl_last_error(), "int1"));
}

int main(void) {
    EXPECT_TEXT(rdl_last_error(), "");
    for (size_t i = 0; i < COUNT(refusals); i++)
        expect_refused(refusals[i][0], refusals[i][1]);
    expect_refused(NULL, "NULL");
    EXPECT_INVALID(rdl_scheme_parse("int8", NULL), "NULL");
    test_length_limit();
    test_deep_nesting();
    test_mutations();
    test_success_keeps_the_last_message();
    return EXIT_SUCCESS;
}

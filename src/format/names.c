#include "format/names.h"

#include "format/scheme.h"

/* clang-format off */
const char *const rdl_key_words[RDL_KEY_COUNT + 1] = {
    "exp", "man", "bias", "subnormals", "specials", "wl", "fl", "symmetric", "clamp", "table",
    "group", "scale", "zero_point", "scale_format", "offset_format", "scale_min", "scale_use",
    "quotient", "rounding", "random_bits", "overflow", NULL};
const char *const rdl_family_words[] = {"float", "fixed", "bfp", "codebook", "int", "uint", NULL};
const char *const rdl_table_words[] = {"dynamic8", "udynamic8", "nf4", "bnb_fp4", NULL};
const char *const rdl_boolean_words[] = {"false", "true", NULL};
const char *const rdl_specials_words[] = {"ieee", "fn", "fnuz", "p3109", "none", "fnu", NULL};
const char *const rdl_rounding_words[] = {
    [RDL_ROUND_NEAREST] = "nearest",
    [RDL_ROUND_NEAREST_AWAY] = "nearest_away",
    [RDL_ROUND_TOWARD_ZERO] = "toward_zero",
    [RDL_ROUND_UP] = "up",
    [RDL_ROUND_DOWN] = "down",
    [RDL_ROUND_ODD] = "odd",
    [RDL_ROUND_STOCHASTIC] = "stochastic",
    [RDL_ROUND_OFFSET_HALF_UP] = "offset_half_up",
    NULL};
const char *const rdl_overflow_words[] = {
    "saturate", "saturate_finite", "inf", "nan", "wrap", NULL};
const char *const rdl_scale_words[] = {
    [RDL_SCALE_NONE] = "none",
    [RDL_SCALE_FIXED] = "NUMBER",
    [RDL_SCALE_ABSMAX] = "absmax",
    [RDL_SCALE_MINMAX] = "minmax",
    [RDL_SCALE_SIGNED_MAX] = "signed_max",
    [RDL_SCALE_MSE] = "mse",
    [RDL_SCALE_POW2] = "pow2",
    [RDL_SCALE_POW2_CEIL] = "pow2_ceil",
    [RDL_SCALE_POW2_EVEN] = "pow2_even",
    [RDL_SCALE_POW2_RCEIL] = "pow2_rceil",
    [RDL_SCALE_RANGE] = "range",
    NULL};
const char *const rdl_scale_use_words[] = {"stored", "exact", NULL};
const char *const rdl_quotient_words[] = {"divide", "reciprocal", NULL};
/* clang-format on */

#define MX_KEYS "group=32,scale=pow2,scale_format=(e8m0)"
#define GGUF_KEYS "group=32,scale_format=(fp16),scale_use=exact,quotient=reciprocal"
#define UNDER_FP16(keys) "(" keys ",scale_format=(fp16))"
#define RANGE_KEYS(inner)                                                                          \
    "scale=range,scale_format=" UNDER_FP16(inner) ",offset_format=" UNDER_FP16(inner)
#define SIGNED_KEYS(inner) "scale=signed_max,scale_format=" UNDER_FP16(inner ",scale=signed_max")
#define IQ4 "codebook:table=(-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113),group=32,"

const rdl_name rdl_names[] = {
    {"fp32", "float:exp=8,man=23,specials=ieee"},
    {"tf32", "float:exp=8,man=10,specials=ieee"},
    {"bf16", "float:exp=8,man=7,specials=ieee"},
    {"fp16", "float:exp=5,man=10,specials=ieee"},
    {"e5m2", "float:exp=5,man=2,specials=ieee"},
    {"e4m3", "float:exp=4,man=3,specials=fn"},
    {"e4m3fnuz", "float:exp=4,man=3,specials=fnuz"},
    {"e5m2fnuz", "float:exp=5,man=2,specials=fnuz"},
    {"e3m4", "float:exp=3,man=4,specials=ieee"},
    {"e3m2", "float:exp=3,man=2,specials=none"},
    {"e2m3", "float:exp=2,man=3,specials=none"},
    {"e2m1", "float:exp=2,man=1,specials=none"},
    {"e8m0", "float:exp=8,man=0,specials=fnu"},
    {"binary8p1", "float:exp=7,man=0,specials=p3109"},
    {"binary8p2", "float:exp=6,man=1,specials=p3109"},
    {"binary8p3", "float:exp=5,man=2,specials=p3109"},
    {"binary8p4", "float:exp=4,man=3,specials=p3109"},
    {"binary8p5", "float:exp=3,man=4,specials=p3109"},
    {"binary8p6", "float:exp=2,man=5,specials=p3109"},
    {"binary8p7", "float:exp=1,man=6,specials=p3109"},
    {"int8", NULL},
    {"int4", NULL},
    {"uint8", NULL},
    {"uint4", NULL},
    {"bfp:wl=8", NULL},
    {"mxfp8", "e4m3:" MX_KEYS},
    {"mxfp8_e5m2", "e5m2:" MX_KEYS},
    {"mxfp6", "e3m2:" MX_KEYS},
    {"mxfp6_e2m3", "e2m3:" MX_KEYS},
    {"mxfp4", "e2m1:" MX_KEYS},
    {"mxint8", "fixed:wl=8,fl=6,symmetric=true," MX_KEYS},
    {"nvfp4", "e2m1:group=16,scale_format=(e4m3:group=tensor),scale_min=2^-6,quotient=reciprocal"},
    {"q8_0", "int8:" GGUF_KEYS ",rounding=nearest_away"},
    {"q5_1", "uint5:" GGUF_KEYS ",scale=range,offset_format=(fp16),rounding=offset_half_up"},
    {"q5_0", "int5:" GGUF_KEYS ",scale=signed_max,rounding=offset_half_up"},
    {"q4_1", "uint4:" GGUF_KEYS ",scale=range,offset_format=(fp16),rounding=offset_half_up"},
    {"q4_0", "int4:" GGUF_KEYS ",scale=signed_max,rounding=offset_half_up"},
    {"q6_k", "int6:group=16," SIGNED_KEYS("int8:group=16")},
    {"q5_k", "uint5:group=32," RANGE_KEYS("uint6:group=8")},
    {"q4_k", "uint4:group=32," RANGE_KEYS("uint6:group=8")},
    {"q3_k", "int3:group=16," SIGNED_KEYS("int6:group=16")},
    {"q2_k", "uint2:group=16," RANGE_KEYS("uint4:group=16")},
    {"iq4_nl", IQ4 "scale=signed_max,scale_format=(fp16)"},
    {"iq4_xs", IQ4 SIGNED_KEYS("int6:group=8")},
    {"dynamic8", NULL},
    {"udynamic8", NULL},
    {"nf4", NULL},
    {"bnb_fp4", NULL},
    {NULL, NULL},
};

/* Read, but never printed. */
static const rdl_name aliases[] = {
    {"float32", "fp32"},
    {"single", "fp32"},
    {"bfloat16", "bf16"},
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
    {"float8_e4m3b11fnuz", "float:exp=4,man=3,bias=11,specials=fnuz"},
    {NULL, NULL},
};

static const char *find_definition(const rdl_name *rows, rdl_text name) {
    for (; rows->name; rows++) {
        if (rdl_text_is(name, rows->name)) return rows->definition;
    }
    return NULL;
}

const char *rdl_name_definition(rdl_text name) {
    const char *definition = find_definition(rdl_names, name);
    return definition ? definition : find_definition(aliases, name);
}

/* What people call formats and methods, where the nearest name would have another width. */
static const rdl_name nicknames[] = {
    {"fp8", "e4m3 or mxfp8"},
    {"float8", "e4m3 or mxfp8"},
    {"bf8", "e5m2"},
    {"fp6", "e3m2 or mxfp6"},
    {"float6", "e3m2 or mxfp6"},
    {"fp4", "mxfp4, nvfp4 or bnb_fp4"},
    {"float4", "mxfp4, nvfp4 or bnb_fp4"},
    {"bfloat", "bf16"},
    {"w4a16", "int4:group=128"},
    {"w8a16", "int8:group=row"},
    {"gptq", "int4:group=128, which --calibrate improves as GPTQ does"},
    {"awq", "uint4:group=128, which --calibrate improves"},
    {NULL, NULL},
};

const char *rdl_names_meant(rdl_text typed) { return find_definition(nicknames, typed); }

const char *rdl_nearest_name(rdl_text typed) {
    rdl_suggestion suggestion = {.typed = typed};
    for (const rdl_name *row = rdl_names; row->name; row++)
        rdl_suggest(&suggestion, row->name);
    for (const rdl_name *row = aliases; row->name; row++)
        rdl_suggest(&suggestion, row->name);
    /* The families after these are names only with a width. */
    for (int family = 0; family < RDL_FAMILY_INT; family++) {
        rdl_suggest(&suggestion, rdl_family_words[family]);
    }
    return (size_t)suggestion.edits * 3 <= typed.length ? suggestion.word : NULL;
}

const char *rdl_scheme_name(size_t index) {
    return index < sizeof rdl_names / sizeof *rdl_names ? rdl_names[index].name : NULL;
}

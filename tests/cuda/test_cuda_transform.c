/* round, quantize and dequantize give the processor's bytes, for random schemes, shapes and values.
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "mirror.h"

static uint64_t state;

#define PICK(array) ((array)[next_random(&state) % COUNT(array)])

static bool one_in(uint32_t odds) { return next_random(&state) % odds == 0; }

static const char *const elements[] = {"e4m3",
                                       "e5m2",
                                       "e2m1",
                                       "e3m2",
                                       "bf16",
                                       "fp16",
                                       "fp32",
                                       "tf32",
                                       "e4m3fnuz",
                                       "e8m0",
                                       "binary8p1",
                                       "int8",
                                       "int4",
                                       "int3",
                                       "uint4",
                                       "uint8",
                                       "int16",
                                       "int32",
                                       "uint5",
                                       "nf4",
                                       "bnb_fp4",
                                       "dynamic8",
                                       "udynamic8",
                                       "mxfp4",
                                       "mxfp6",
                                       "mxfp8",
                                       "mxint8",
                                       "nvfp4",
                                       "q8_0",
                                       "q4_0",
                                       "q4_1",
                                       "q5_1:offset_format=(e3m2)",
                                       "iq4_nl",
                                       "uint3:scale=range",
                                       "bfp:wl=6",
                                       "fixed:wl=12,fl=5",
                                       "fixed:wl=30,fl=20",
                                       "fixed:wl=8,fl=4,clamp=false",
                                       "float:exp=8,man=10,bias=200",
                                       "float:exp=4,man=3,subnormals=false",
                                       "codebook:table=(0.5,-2,0.5,3,0.25)"};
static const char *const groups[] = {"tensor",  "row",      "axis0", "axis1",  "8",
                                     "32",      "24",       "7",     "flat64", "flat256",
                                     "flat100", "flat4096", "4x16",  "3x5"};
static const char *const rules[] = {"absmax",    "minmax",    "signed_max",       "pow2",
                                    "pow2_ceil", "pow2_even", "pow2_rceil",       "mse",
                                    "range",     "0.37",      "0.02,zero_point=3"};
static const char *const formats[] = {"fp16",
                                      "bf16",
                                      "e4m3",
                                      "e8m0",
                                      "e3m2",
                                      "e4m3:group=tensor",
                                      "uint8:group=flat4,scale=absmax",
                                      "udynamic8",
                                      "uint6:scale=absmax,scale_format=(e3m2)"};
static const char *const modes[] = {"nearest_away",
                                    "toward_zero",
                                    "up",
                                    "down",
                                    "odd",
                                    "stochastic",
                                    "stochastic",
                                    "stochastic",
                                    "stochastic,random_bits=3",
                                    "stochastic,random_bits=24",
                                    "stochastic,random_bits=32"};
static const char *const extras[] = {
    "overflow=saturate", "overflow=saturate_finite", "overflow=inf",    "overflow=nan",
    "overflow=wrap",     "quotient=reciprocal",      "scale_use=exact", "scale_min=0.01"};

static void append(char *text, size_t size, const char *before, const char *value,
                   const char *after) {
    const size_t used = strlen(text);
    snprintf(text + used, size - used, "%c%s%s%s", strchr(text, ':') ? ',' : ':', before, value,
             after);
}

static rdl_scheme *draw_scheme(void) {
    for (;;) {
        char text[256];
        snprintf(text, sizeof text, "%s", PICK(elements));
        if (!one_in(3)) append(text, sizeof text, "group=", PICK(groups), "");
        if (one_in(2)) append(text, sizeof text, "scale=", PICK(rules), "");
        if (one_in(4)) append(text, sizeof text, "scale_format=(", PICK(formats), ")");
        if (one_in(2)) append(text, sizeof text, "rounding=", PICK(modes), "");
        if (one_in(3)) append(text, sizeof text, "", PICK(extras), "");
        rdl_scheme *scheme = NULL;
        if (rdl_scheme_parse(text, &scheme) == RDL_OK) return scheme;
    }
}

static size_t size_of(rdl_dtype dtype) { return dtype == RDL_FLOAT32 ? 4 : 2; }

static rdl_tensor take_tensor(rdl_dtype dtype, const int64_t shape[3]) {
    const size_t count = (size_t)(shape[0] * shape[1] * shape[2]);
    return (rdl_tensor){mirror_take(count * size_of(dtype), one_in(5) ? size_of(dtype) : 0), dtype,
                        3, shape, NULL};
}

/* Like weights, with ties and stretches of zeros; or any bits at all. */
static void fill(const rdl_tensor *x, size_t count) {
    const bool wild = one_in(4), spoiled = one_in(5), coarse = one_in(3);
    const uint32_t top = x->dtype == RDL_FLOAT16 ? 0x38000000 : one_in(8) ? 0 : 0x3E000000;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = next_random(&state);
        if (!wild) bits = (bits & (x->dtype == RDL_FLOAT16 ? 0x8FFFFFFF : 0x83FFFFFF)) + top;
        if (coarse) bits &= 0xFFE00000;
        if (i / 300 % 7 == 3) bits &= 0x80000000;
        if (spoiled && one_in(1500))
            bits = x->dtype == RDL_FLOAT16 ? 0xFC000000 : one_in(2) ? 0x7F800000 : 0xFFC10000;
        memcpy((char *)x->data + i * size_of(x->dtype), (char *)&bits + 4 - size_of(x->dtype),
               size_of(x->dtype));
    }
}

static void check_packed(const rdl_scheme *scheme, const rdl_tensor *x, const rdl_tensor *out,
                         rdl_round_options options, size_t workspace) {
    rdl_quantized q = {sizeof q, scheme, one_in(3) ? RDL_LAYOUT_BITSANDBYTES : RDL_LAYOUT_NATIVE,
                       .rank = 3, .shape = x->shape};
    if (rdl_quantized_sizes(&q) != RDL_OK) q.layout = RDL_LAYOUT_NATIVE;
    if (rdl_quantized_sizes(&q) != RDL_OK) return;
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(&q, part)); part++)
        buffer->data = mirror_take(buffer->size, one_in(5));
    int64_t *refused = mirror_take(sizeof *refused, 0);
    const rdl_quantized there = quantized_on_device(q);
    const rdl_tensor device_x = tensor_on_device(*x), device_out = tensor_on_device(*out);

    rdl_cuda_call call = mirror_send(workspace);
    const rdl_status status = rdl_quantize(NULL, x, &q, &options);
    if (rdl_scheme_can_refuse(scheme)) *refused = -1;
    if (status != RDL_OK) {
        long long at[3] = {0};
        /* NOLINTNEXTLINE(cert-err34-c) */
        EXPECT(sscanf(rdl_last_error(), "the value at index [%lld, %lld, %lld]", at, at + 1,
                      at + 2) == 3);
        *refused = (at[0] * x->shape[1] + at[1]) * x->shape[2] + at[2];
    }
    options.clipped = on_device(options.clipped);
    EXPECT_OK(rdl_cuda_quantize(&call, &device_x, &there, &options, on_device(refused)));
    mirror_expect_same();

    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(&q, part)) && one_in(3); part++) {
        for (size_t k = 0; k < buffer->size; k++)
            ((uint8_t *)buffer->data)[k] = (uint8_t)next_random(&state);
    }
    call = mirror_send(workspace);
    EXPECT_OK(rdl_dequantize(NULL, &q, out));
    EXPECT_OK(rdl_cuda_dequantize(&call, &there, &device_out));
    mirror_expect_same();
}

static void check_case(const int64_t shape[3], const rdl_scheme *scheme) {
    static const rdl_dtype dtypes[] = {RDL_FLOAT32, RDL_FLOAT32, RDL_BFLOAT16, RDL_FLOAT16};
    static char name[512];
    const rdl_dtype dtype = PICK(dtypes);
    const size_t count = (size_t)(shape[0] * shape[1] * shape[2]);
    snprintf(name, sizeof name, "%s on [%d, %d, %d] of dtype %d", rdl_scheme_text(scheme),
             (int)shape[0], (int)shape[1], (int)shape[2], dtype);
    set_case(name);
    size_t workspace = 0;
    EXPECT_OK(rdl_cuda_workspace_size(scheme, 3, shape, &workspace));
    mirror_reset();
    const rdl_tensor x = take_tensor(dtype, shape), out = one_in(5) ? x : take_tensor(dtype, shape);
    fill(&x, count);
    uint64_t *seed = mirror_take(sizeof *seed, 0);
    *seed = (uint64_t)next_random(&state) << 32 | next_random(&state);
    const rdl_round_options options = {sizeof options, *seed, (uint64_t)next_random(&state) << 9,
                                       one_in(2) ? 0 : 0 - (uint64_t)(next_random(&state) % 3000),
                                       .clipped = one_in(3) ? mirror_take(count, 1) : NULL};

    rdl_cuda_call call = mirror_send(workspace);
    rdl_round_options there = options;
    there.clipped = on_device(options.clipped);
    if (one_in(2)) {
        call.seed = on_device(seed);
        there.seed = 0;
    }
    const rdl_tensor device_x = tensor_on_device(x), device_out = tensor_on_device(out);
    EXPECT_OK(rdl_round(NULL, scheme, &x, &out, &options));
    EXPECT_OK(rdl_cuda_round(&call, scheme, &device_x, &device_out, &there));
    mirror_expect_same();
    fill(&x, count);
    check_packed(scheme, &x, &out, options, workspace);
}

/* Blocks that go round their loops again, so that each barrier is needed. */
static void check_looping(void) {
    static const struct {
        const char *scheme;
        int64_t shape[3];
    } cases[] = {{"int4:group=300x16,scale=mse", {1, 300, 128}},
                 {"mxfp4:rounding=stochastic", {1, 135, 4096}},
                 {"bf16:rounding=stochastic", {1, 135, 4096}},
                 {"uint4:group=row", {1, 135, 4096}}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        rdl_scheme *scheme = parse_scheme(cases[i].scheme);
        check_case(cases[i].shape, scheme);
        rdl_scheme_free(scheme);
    }
}

int main(int count, char **arguments) {
    static const int64_t shapes[][3] = {{1, 1, 1},    {2, 0, 8},   {1, 3, 5},   {2, 9, 33},
                                        {1, 10, 64},  {3, 5, 96},  {2, 7, 200}, {1, 2, 2304},
                                        {1, 1, 4099}, {1, 40, 128}};
    static const int64_t large[][3] = {{1, 3, 12288}, {2, 130, 132}};
    state = mirror_start(count > 1 ? arguments[1] : NULL);
    check_looping();
    const int cases = mirror_is_emulated() ? 300 : 6000;
    for (int i = 0; i < cases; i++) {
        rdl_scheme *scheme = draw_scheme();
        check_case(i % 30 == 29 ? PICK(large) : PICK(shapes), scheme);
        rdl_scheme_free(scheme);
    }
    return 0;
}

/* rdl_matmul against the plain formulas, on every kernel set.
 * An argument repeats the random cases that many times; `sample` runs a few of each kind. */
#define _POSIX_C_SOURCE 200809L

#include <fenv.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fenced.h"
#include "kernels/matmul/matmul.h"
#include "matmul_reference.h"

static const char *const weight_texts[] = {"int8",
                                           "int8:group=row",
                                           "int8:group=axis0,scale_format=(bf16)",
                                           "uint8:group=row",
                                           "int8:scale=0.02,zero_point=-7",
                                           "fixed:wl=8,fl=5",
                                           "int4:group=row",
                                           "uint4:group=row",
                                           "e2m1:group=row",
                                           "int3:group=row",
                                           "q8_0",
                                           "q4_0",
                                           "mxfp4",
                                           "mxint8",
                                           "uint4:group=128",
                                           "uint8:group=32",
                                           "int8:group=96",
                                           "int8:group=5x64",
                                           "int4:group=flat64",
                                           "int8:group=flat128",
                                           "uint2:group=64",
                                           "int6:group=32,scale_format=(uint6:group=4)",
                                           "int4:group=48",
                                           "uint8:group=16",
                                           "int4:group=7",
                                           "int8:group=axis1",
                                           "nvfp4",
                                           "nf4",
                                           "nf4:scale_format=(udynamic8)",
                                           "bnb_fp4:group=16",
                                           "e4m3:group=row",
                                           "e5m2",
                                           "mxfp8",
                                           "e3m4:group=16x16",
                                           "e4m3fnuz:group=row",
                                           "float:exp=5,man=2,specials=fn,group=32",
                                           "float:exp=6,man=1,group=row",
                                           "float:exp=2,man=5,bias=40,group=row",
                                           "float:exp=2,man=5,bias=101",
                                           "float:exp=2,man=5,bias=102",
                                           "mxfp6",
                                           "dynamic8",
                                           "float:exp=3,man=0,specials=none,group=32",
                                           "float:exp=2,man=1,group=32",
                                           "int12:group=row",
                                           "bf16"};

/* NULL leaves them as floats. */
static const char *const activation_texts[] = {NULL,
                                               NULL,
                                               NULL,
                                               "int8",
                                               "int8:group=row",
                                               "uint8:group=row",
                                               "uint8:scale=0.01",
                                               "int8:scale=0.02,zero_point=5",
                                               "int8:group=32",
                                               "q8_0",
                                               "int4:group=64,scale=mse",
                                               "mxfp4",
                                               "uint7:scale=0.02",
                                               "int8:group=3x32",
                                               "int8:group=flat64",
                                               "uint8:group=32",
                                               "e4m3:group=row",
                                               "nf4"};

static const char *const output_texts[] = {"uint8:scale=0.11,zero_point=133", "int8:scale=0.3",
                                           "e4m3", "e5m2:scale=0.7"};

#define PICK(array) ((array)[below(COUNT(array))])

static uint64_t state = 1;
static size_t below(size_t limit) { return next_random(&state) % limit; }

static struct runner {
    rdl_context *context;
    const char *name;
} runners[16];
static size_t runner_count;
static int tasks;

static rdl_scheme *float32;

typedef enum range_end { NO_END, LOWEST, HIGHEST } range_end;

typedef struct matmul_case {
    const char *weight_text, *activation_text;
    int64_t m, n, k;
    range_end extreme; /* Of every weight's code. The activations then have their lowest. */
    bool large;        /* Has work for several threads, and only a sample meets the reference. */
    /* Unless 0, the activations are bfloat16 of about this size, and the weights of its inverse. */
    float brain_size;
    int outliers; /* Unless 0, all activations are small but one in this many. */

    int64_t x_shape[2], w_shape[2], out_shape[2];
    rdl_scheme *weight_scheme, *activation_scheme, *out_scheme;
    rdl_tensor x, bias;
    rdl_quantized weights, quantized_x;
    plain_operand plain_x, plain_w;
    float *plain_bias;
    rdl_product product;
} matmul_case;

static size_t size_of(rdl_dtype dtype) {
    return dtype == RDL_FLOAT64 ? 8 : dtype == RDL_FLOAT32 ? 4 : 2;
}

static rdl_dtype any_dtype(void) {
    static const rdl_dtype dtypes[] = {RDL_FLOAT32, RDL_FLOAT64, RDL_FLOAT16, RDL_BFLOAT16};
    return PICK(dtypes);
}

static size_t count_of(const rdl_tensor *x) {
    return (size_t)(x->rank == 2 ? x->shape[0] * x->shape[1] : x->shape[0]);
}

/* Dense, or transposed with the rows backwards. */
static rdl_tensor any_tensor(rdl_dtype dtype, int rank, const int64_t *shape) {
    rdl_tensor x = {NULL, dtype, rank, shape, NULL};
    const int64_t size = (int64_t)size_of(dtype);
    x.data = allocate_fenced(count_of(&x) * size_of(dtype), below(2));
    if (below(3) > 0) return x;
    int64_t *strides = allocate_fenced(2 * sizeof *strides, 0);
    strides[0] = -size;
    strides[1] = size * shape[0];
    x.data = (char *)x.data + (shape[0] - 1) * size;
    x.strides = strides;
    return x;
}

static char *start_of(const rdl_tensor *x) {
    return (char *)x->data + (x->strides ? (x->shape[0] - 1) * x->strides[0] : 0);
}

static rdl_quantized as_packed(float *values, const rdl_tensor *like) {
    return (rdl_quantized){sizeof(rdl_quantized), float32, .rank = like->rank, .shape = like->shape,
                           .codes = {values, 4 * count_of(like)}};
}

static void write_floats(float *values, const rdl_tensor *out) {
    const rdl_quantized packed = as_packed(values, out);
    EXPECT_OK(rdl_dequantize(NULL, &packed, out));
}

static float *read_floats(const rdl_tensor *x) {
    float *values = allocate_fenced(4 * count_of(x), 0);
    const rdl_quantized packed = as_packed(values, x);
    EXPECT_OK(rdl_quantize(NULL, x, &packed, NULL));
    return values;
}

/* Neighbouring groups get unlike scales, and some are all zeros. */
static void fill(const rdl_tensor *x, bool with_nan, float factor) {
    const size_t count = count_of(x);
    float *values = allocate_fenced(4 * count, 0), size = 1;
    for (size_t i = 0; i < count; i++) {
        if (i % 40 == 0) size = (float)below(12) * 0x1p-25F;
        values[i] = ((float)below(1 << 24) - 0x1p23F) * size * factor;
    }
    if (with_nan) values[below(count)] = NAN;
    write_floats(values, x);
    /* Digits that float32 lacks. */
    for (size_t i = 0; x->dtype == RDL_FLOAT64 && i < count; i++) {
        double value;
        memcpy(&value, start_of(x) + 8 * i, sizeof value);
        value *= 1.0000001;
        memcpy(start_of(x) + 8 * i, &value, sizeof value);
    }
}

static rdl_scheme_info describe(const rdl_scheme *scheme) {
    rdl_scheme_info info = {.struct_size = sizeof info};
    EXPECT_OK(rdl_scheme_describe(scheme, &info));
    return info;
}

static bool holds_nan(const rdl_scheme *scheme) {
    if (!scheme) return true;
    const rdl_scheme_info info = describe(scheme);
    return (info.scale_format ? describe(info.scale_format) : info).nan_code >= 0;
}

/* Writes codes that rounding never gives: -128, and NaN or infinity under a finite scale. */
static void scramble(const rdl_quantized *packed, range_end extreme) {
    static const uint8_t ends[] = {0x80, 0x7f, 0xff, 0x88, 0x00, 0x7c};
    const rdl_scheme_info info = describe(packed->scheme);
    uint8_t *codes = packed->codes.data;
    if (info.bits > 8) return;
    if (extreme) {
        memset(codes, (extreme == HIGHEST ? 0xff : 0) ^ (info.signed_codes ? 0x80 : 0),
               packed->codes.size);
    } else if (info.nan_code < 0) {
        for (size_t i = 0; i < packed->codes.size; i++)
            codes[i] = below(2) ? PICK(ends) : (uint8_t)below(256);
    } else {
        for (int i = 0; i < 4; i++)
            codes[below(packed->codes.size)] = PICK(ends);
    }
}

static bool prepared; /* Whatever can take that layout has it. */

static rdl_quantized in_any_layout(const rdl_quantized *native) {
    rdl_quantized other = *native;
    other.layout = prepared ? RDL_LAYOUT_PREPARED : (rdl_layout)below(4);
    if (rdl_quantized_sizes(&other) != RDL_OK) return *native;
    other = fence_packed(native->scheme, native->shape, other.layout, below(2));
    EXPECT_OK(rdl_convert_layout(NULL, native, &other));
    return other;
}

static rdl_quantized quantize(const rdl_tensor *x, const rdl_scheme *scheme) {
    const rdl_quantized packed = fence_packed(scheme, x->shape, RDL_LAYOUT_NATIVE, below(4) / 3);
    EXPECT_OK(rdl_quantize(NULL, x, &packed, NULL));
    return packed;
}

static void make_weights(matmul_case *c) {
    const rdl_tensor w = any_tensor(RDL_FLOAT32, 2, c->w_shape);
    fill(&w, c->n > 1 && below(4) == 0 && holds_nan(c->weight_scheme),
         c->brain_size != 0 ? fminf(1 / c->brain_size, 0x1p100F) : 1);
    const rdl_quantized native = quantize(&w, c->weight_scheme);
    if (c->extreme || below(2)) scramble(&native, c->extreme);
    c->weights = in_any_layout(&native);
    c->plain_w = read_operand(&native);
    c->product.weights = &c->weights;
}

static void shrink_most(const rdl_tensor *x, int outliers) {
    float *values = read_floats(x);
    for (size_t i = 0; i < count_of(x); i++)
        values[i] *= below((size_t)outliers) ? 0.125F : 1;
    write_floats(values, x);
}

static void make_activations(matmul_case *c) {
    c->x = any_tensor(c->brain_size != 0 ? RDL_BFLOAT16 : any_dtype(), 2, c->x_shape);
    fill(&c->x, c->m > 1 && below(6) == 0 && holds_nan(c->activation_scheme),
         c->brain_size != 0 ? c->brain_size : 1);
    if (c->outliers) shrink_most(&c->x, c->outliers);
    c->product.x = &c->x;
    if (!c->activation_scheme) return;
    const rdl_quantized native = quantize(&c->x, c->activation_scheme);
    if (c->extreme || below(2)) {
        scramble(&native, c->extreme ? LOWEST : NO_END);
        c->quantized_x = in_any_layout(&native);
        c->product.quantized_x = &c->quantized_x;
        c->product.x = NULL;
    } else {
        c->product.activations = c->activation_scheme;
    }
    c->plain_x = read_operand(&native);
}

static bool same_float(float a, float b) { return same_bytes(&a, &b, sizeof a); }

/* `wanted` holds the bits for quantized activations, and otherwise the activations. */
static void check_floats(const matmul_case *c, rdl_context *context, const float *wanted,
                         float *sums) {
    rdl_product product = c->product;
    product.out = &(rdl_tensor){sums, RDL_FLOAT32, 2, c->out_shape, NULL};
    memset(sums, UNTOUCHED, 4 * (size_t)(c->m * c->n));
    EXPECT_OK(rdl_matmul(context, &product));
    for (int64_t i = 0; i < c->m * c->n; i += c->large ? 97 : 1) {
        if (c->activation_scheme) {
            EXPECT(same_float(sums[i], isnan(wanted[i]) ? NAN : wanted[i]));
        } else {
            EXPECT(is_within_bound(sums[i], wanted + i / c->n * c->k,
                                   c->plain_w.values + i % c->n * c->k, c->k));
        }
    }
}

/* The bias, the function and each kind of output, on sums that have been checked. */
static void check_epilogue(const matmul_case *c, rdl_context *context, const float *sums) {
    rdl_product product = c->product;
    product.bias = below(4) ? &c->bias : NULL;
    product.function = (rdl_activation_function)below(3);
    float *results = allocate_fenced(4 * (size_t)(c->m * c->n), 0);
    for (int64_t i = 0; i < c->m * c->n; i++) {
        results[i] = apply_function(product.function,
                                    product.bias ? sums[i] + c->plain_bias[i % c->n] : sums[i]);
    }
    if (below(3) == 0) {
        const rdl_quantized out = fence_packed(c->out_scheme, c->out_shape, RDL_LAYOUT_NATIVE, 0);
        const rdl_quantized wanted = fence_packed(c->out_scheme, c->out_shape, out.layout, 0);
        const rdl_tensor floats = {results, RDL_FLOAT32, 2, c->out_shape, NULL};
        product.quantized_out = &out;
        EXPECT(rdl_matmul(context, &product) == rdl_quantize(NULL, &floats, &wanted, NULL));
        EXPECT(same_packed(&out, &wanted));
        return;
    }
    const rdl_tensor out = any_tensor(any_dtype(), 2, c->out_shape);
    const size_t size = count_of(&out) * size_of(out.dtype);
    write_floats(results, &out);
    const char *wanted = memcpy(allocate_fenced(size, 0), start_of(&out), size);
    memset(start_of(&out), UNTOUCHED, size);
    product.out = &out;
    EXPECT_OK(rdl_matmul(context, &product));
    EXPECT(same_bytes(start_of(&out), wanted, size));
}

static void check_integers(const matmul_case *c, rdl_context *context) {
    rdl_product product = c->product;
    int64_t *wide = product.sums64 = allocate_fenced(8 * (size_t)(c->m * c->n), 0);
    if (!c->plain_x.by_rows || !c->plain_w.by_rows) {
        EXPECT_INVALID(rdl_matmul(context, &product), "integer sums need");
        EXPECT(is_untouched(wide, 8 * (size_t)(c->m * c->n)));
        return;
    }
    EXPECT_OK(rdl_matmul(context, &product));
    product.sums64 = NULL;
    product.sums32 = allocate_fenced(4 * (size_t)(c->m * c->n), 0);
    const bool fits = rdl_matmul(context, &product) == RDL_OK;
    EXPECT(fits || c->k > INT32_MAX / (255 * 255));
    for (int64_t i = 0; i < c->m * c->n; i += c->large ? 97 : 1) {
        EXPECT(wide[i] == exact_sum(&c->plain_x, i / c->n, &c->plain_w, i % c->n, 0, c->k));
        EXPECT(!fits || product.sums32[i] == wide[i]);
    }
}

/* Threads, their order and the caller's floating-point flags change no bit. */
static void check_threads(const matmul_case *c, const float *sums) {
    const size_t size = 4 * (size_t)(c->m * c->n);
    for (int threads = 2; threads <= 3; threads++) {
        rdl_context *context = create_context(
            (rdl_context_options){.num_threads = threads,
                                  .parallel_for = threads == 3 ? run_in_reverse : NULL,
                                  .parallel_for_user = &tasks});
        rdl_product product = c->product;
        product.out = &(rdl_tensor){allocate_fenced(size, 0), RDL_FLOAT32, 2, c->out_shape, NULL};
        tasks = 0;
        set_float_controls(FE_UPWARD, true);
        EXPECT_OK(rdl_matmul(context, &product));
        EXPECT(has_float_controls(FE_UPWARD, true));
        set_float_controls(FE_TONEAREST, false);
        EXPECT(same_bytes(product.out->data, sums, size));
        EXPECT(threads == 2 || tasks >= 2);
        rdl_context_free(context);
    }
}

static void name_case(const matmul_case *c, const struct runner *runner) {
    char name[400];
    snprintf(name, sizeof name, "%s%s by %s in layout %d, M %d, N %d, K %d, on %s",
             c->product.quantized_x ? "packed " : "",
             c->activation_text ? c->activation_text : "floats", c->weight_text,
             (int)c->weights.layout, (int)c->m, (int)c->n, (int)c->k, runner->name);
    set_case(name);
}

static void check_on_runners(const matmul_case *c) {
    float *sums = allocate_fenced(4 * (size_t)(c->m * c->n), 0);
    float *wanted =
        c->activation_scheme ? allocate_fenced(4 * (size_t)(c->m * c->n), 0) : read_floats(&c->x);
    for (int64_t i = 0; c->activation_scheme && i < c->m * c->n; i += c->large ? 97 : 1)
        wanted[i] = ordered_sum(&c->plain_x, i / c->n, &c->plain_w, i % c->n);
    const size_t chosen = below(runner_count);
    for (size_t i = c->large ? runner_count - 1 : 0; i < runner_count; i++) {
        name_case(c, &runners[i]);
        check_floats(c, runners[i].context, wanted, sums);
        if (c->large) check_threads(c, sums);
        if (i == chosen || c->extreme) check_epilogue(c, runners[i].context, sums);
        if (i == chosen || (c->plain_x.by_rows && c->plain_w.by_rows))
            check_integers(c, runners[i].context);
    }
}

static void check(matmul_case c) {
    c.x_shape[0] = c.out_shape[0] = c.m;
    c.w_shape[0] = c.out_shape[1] = c.n;
    c.x_shape[1] = c.w_shape[1] = c.k;
    c.product.struct_size = sizeof c.product;
    c.out_scheme = parse_scheme(PICK(output_texts));
    c.weight_scheme = parse_scheme(c.weight_text);
    make_weights(&c);
    c.activation_scheme = c.activation_text ? parse_scheme(c.activation_text) : NULL;
    make_activations(&c);
    c.bias = any_tensor(any_dtype(), 1, c.w_shape);
    fill(&c.bias, false, 1);
    c.plain_bias = read_floats(&c.bias);
    check_on_runners(&c);
    free_fenced();
    free_operand(&c.plain_x);
    free_operand(&c.plain_w);
    rdl_scheme_free(c.out_scheme);
    rdl_scheme_free(c.weight_scheme);
    rdl_scheme_free(c.activation_scheme);
}

/* Sizes lie on both sides of a vector, a panel, a tile and a block of rows. */
static void check_pairs(size_t step) {
    static const int64_t ms[] = {1, 1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 65, 81};
    static const int64_t ns[] = {1, 2, 5, 6, 7, 12, 13, 17, 31, 48, 49, 97, 110};
    static const int64_t ks[] = {1,   2,   15,  16,  31,  32,  33,  64,  65,   96,  127,
                                 128, 130, 192, 255, 256, 320, 513, 576, 1056, 2113};
    for (size_t i = 0; i < COUNT(weight_texts) * COUNT(activation_texts); i += step) {
        matmul_case c = {.weight_text = weight_texts[i / COUNT(activation_texts)],
                         .activation_text = activation_texts[i % COUNT(activation_texts)]};
        do {
            c.m = PICK(ms);
            c.n = PICK(ns);
            c.k = PICK(ks);
        } while ((c.m + 3) * c.n * c.k > 60000);
        check(c);
    }
}

static void check_extremes(range_end end) {
    static const char *const texts[] = {"int8:group=row", "uint8:group=row", "uint4:group=row"};
    for (size_t i = 0; i < 2 * COUNT(texts); i++) {
        const char *w = texts[i / 2], *x = texts[i % 2];
        check((matmul_case){w, x, 17, 7, 300, .extreme = end});
        check((matmul_case){w, x, 1, 7, 300, .extreme = end});
        check((matmul_case){w, x, 2, 2, i == 3 ? 33025 : 70001, .extreme = end});
    }
    check((matmul_case){"int8:group=row", "int8:group=row", 1, 2, 140001, .extreme = end});
    check((matmul_case){"uint8:group=row", "uint8:group=row", 17, 1, 33026, .extreme = NO_END});
    check((matmul_case){"uint4:group=row", "uint8", 1, 1, 561500, .extreme = end});
    check((matmul_case){"q8_0", "q8_0", 17, 7, 320, .extreme = end});
    check((matmul_case){"uint8:group=32", "q8_0", 1, 7, 320, .extreme = end});
}

/* More rows than are packed at once, and work that threads share by weights or by activations. */
static void check_large(void) {
    static const char *const pairs[][2] = {
        {"uint8:group=row", "int8:group=row"}, {"q4_0", "q8_0"}, {"nf4", NULL}};
    for (size_t i = 0; i < COUNT(pairs); i++) {
        check((matmul_case){pairs[i][0], pairs[i][1], 531, 3, 64, .large = false});
        check((matmul_case){pairs[i][0], pairs[i][1], 70, 301, 320, .large = true});
        check((matmul_case){pairs[i][0], pairs[i][1], 1, 701, 704, .large = true});
    }
    check((matmul_case){"q4_0", "q8_0", 520, 23, 4160, .large = true});
}

/* Whole tiles and every remainder, over parts of a panel, several blocks and several threads. */
static void check_prepared(size_t step) {
    static const char *const pairs[][2] = {{"q4_0", "q8_0"},
                                           {"q8_0", "int8:group=32"},
                                           {"mxfp4", "int8:group=row"},
                                           {"uint4:group=64", "int4:group=32"},
                                           {"uint8:group=32", "mxfp4"},
                                           {"int8:group=row", "int8:group=row"},
                                           {"uint8:group=row", "int8"},
                                           {"int8:group=row", "uint8:group=row"},
                                           {"uint8:group=row", "int8:scale=0.02,zero_point=5"},
                                           {"uint4:group=row", "uint8:scale=0.01"},
                                           {"uint4:group=row", "int8:group=row"},
                                           {"e2m1:group=row", "int8:group=row"}};
    prepared = true;
    for (size_t i = 0; i < COUNT(pairs); i += step) {
        for (int64_t m = 1; m < 30; m += (int64_t)(step + below(4)))
            check((matmul_case){pairs[i][0], pairs[i][1], m, 1 + (int64_t)below(40), 64 << below(2),
                                .large = false});
        check((matmul_case){pairs[i][0], pairs[i][1], 3, 17, 128,
                            .extreme = below(2) ? LOWEST : HIGHEST});
    }
    /* Tokens that are split in fours, in twos, and not at all. */
    for (int outliers = 2; outliers <= 128; outliers *= 2)
        check(
            (matmul_case){"uint8:group=row", "int8:group=row", 11, 35, 576, .outliers = outliers});
    check((matmul_case){"q4_0", "q8_0", 487, 83, 1024, .large = true});
    check((matmul_case){"int8:group=row", "int8:group=row", 27, 301, 1024, .large = true});
    prepared = false;
}

/* Every tile of tokens, whole strips and part of one, and more columns than are decoded at once. */
static void check_strips(size_t step) {
    static const char *const pairs[][2] = {{"nf4", "e4m3:group=row"},   {"q4_0", NULL},
                                           {"uint4:group=96", "nf4"},   {"int8:group=row", NULL},
                                           {"uint8:group=32", NULL},    {"mxfp8", "mxfp8"},
                                           {"mxfp4", "uint8:group=32"}, {"dynamic8", NULL}};
    for (size_t i = 0; i < 2 * COUNT(pairs); i += step) {
        prepared = i % 2;
        const char *w = pairs[i / 2][0], *x = pairs[i / 2][1];
        for (int64_t m = 1; m < 15; m += m < 3 ? 1 : 1 + (int64_t)below(5))
            check((matmul_case){w, x, m, 64 + (int64_t)below(20), m < 4 ? 1152 : 192,
                                .large = false});
    }
    prepared = false;
    check((matmul_case){"nf4", NULL, 515, 19, 1100, .large = true});
}

/* Each of GGUF's other types, prepared or in any layout: over tiles, panels and threads. */
static void check_blocks(size_t step) {
    static const char *const types[] = {"q2_k", "q3_k", "q4_k", "q5_k",   "q6_k",
                                        "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs"};
    static const char *const inputs[] = {
        "int8:group=32", "int8:group=row", "mxfp4", NULL, "uint8:group=row", "q4_k"};
    static const int64_t depths[] = {64, 256, 512, 576};
    for (size_t i = 0; i < 2 * COUNT(types); i += step) {
        prepared = i % 2;
        const char *w = types[i / 2];
        for (size_t k = 0; k < COUNT(inputs); k += step)
            check((matmul_case){w, inputs[k], below(2) ? 1 : 2 + (int64_t)below(4),
                                1 + (int64_t)below(40), PICK(depths), .large = false});
        check(
            (matmul_case){w, "int8:group=32", 2, 17, 256, .extreme = below(2) ? LOWEST : HIGHEST});
    }
    check((matmul_case){"q5_0", "int8:group=row", 3, 20, 32, .large = false});
    if (step == 1) check((matmul_case){"q4_k", "q8_0", 547, 115, 256, .large = true});
    if (step == 1) check((matmul_case){"q6_k", NULL, 9, 150, 1280, .large = true});
    prepared = false;
}

/* Dot products of bfloat16 would flush the smallest of these, and overflow on the largest. */
static void check_bfloat16(void) {
    static const char *const texts[] = {"int8:group=row", "uint4:group=96", "nvfp4",
                                        "e5m2:group=32", "nf4"};
    static const float sizes[] = {1, 0x1p-126F, 0x1p124F};
    for (size_t i = 0; i < COUNT(texts) * COUNT(sizes); i++) {
        prepared = below(2);
        check((matmul_case){texts[i / COUNT(sizes)], NULL, 3 + (int64_t)below(6), 65,
                            i % COUNT(sizes) ? 96 : 576, .brain_size = sizes[i % COUNT(sizes)]});
    }
    prepared = false;
}

static void check_all(long rounds) {
    for (; rounds > 0; rounds--)
        check_pairs(1);
    check_extremes(LOWEST);
    check_extremes(HIGHEST);
    check_large();
    check_prepared(1);
    check_strips(1);
    check_blocks(1);
    check_bfloat16();
}

/* For emulated instructions, which are slow. */
static void check_sample(void) {
    check_pairs(5);
    check_prepared(5);
    check_strips(7);
    check_blocks(3);
    check_bfloat16();
    check((matmul_case){"uint8:group=row", "int8:group=row", 2, 2, 70001, .extreme = LOWEST});
    check((matmul_case){"uint8:group=row", "uint8:group=row", 17, 7, 300, .extreme = HIGHEST});
    check((matmul_case){"q4_0", "q8_0", 531, 3, 64, .large = false});
    check((matmul_case){"q4_0", "q8_0", 70, 301, 320, .large = true});
    check((matmul_case){"nf4", NULL, 1, 701, 704, .large = true});
}

int main(int argc, char **argv) {
    float32 = parse_scheme("fp32");
    EXPECT(unsetenv("ROUNDEL_BACKEND") == 0);
    for (size_t i = 0; rdl_kernel_set_at(i); i++) {
        runners[runner_count++] =
            (struct runner){create_context_for(i, (rdl_context_options){.num_threads = 1}),
                            rdl_kernel_set_at(i)->name};
    }
    if (argc > 1 && strcmp(argv[1], "sample") == 0) {
        check_sample();
    } else {
        check_all(argc > 1 ? strtol(argv[1], NULL, 10) : 1);
    }
    for (size_t i = 0; i < runner_count; i++)
        rdl_context_free(runners[i].context);
    rdl_scheme_free(float32);
    return EXIT_SUCCESS;
}

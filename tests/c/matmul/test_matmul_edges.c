/* What rdl_matmul refuses, its empty matmuls and its limits; and rdl_dequantize_rows. */
#define _POSIX_C_SOURCE 200809L

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/cpu.h"
#include "fenced.h"

enum { M = 3, N = 5, K = 64, MOST_SCHEMES = 64 };

static const int64_t x_shape[] = {M, K}, w_shape[] = {N, K}, out_shape[] = {M, N};
static float x_values[M * K], w_values[N * K], bias_values[N] = {-1, 0.5F, 7, -0.0F, 2};
static const rdl_tensor x = {x_values, RDL_FLOAT32, 2, x_shape, NULL};
static const rdl_tensor w = {w_values, RDL_FLOAT32, 2, w_shape, NULL};
static const rdl_tensor bias = {bias_values, RDL_FLOAT32, 1, w_shape, NULL};

static union {
    float floats[M * N];
    int32_t sums32[M * N];
    int64_t sums64[M * N];
} memory;
static const rdl_tensor out = {&memory, RDL_FLOAT32, 2, out_shape, NULL};

static rdl_scheme *schemes[MOST_SCHEMES];
static size_t scheme_count;

static const rdl_scheme *scheme(const char *text) {
    EXPECT(scheme_count < MOST_SCHEMES);
    return schemes[scheme_count++] = parse_scheme(text);
}

static rdl_quantized quantize(const rdl_tensor *values, const char *text) {
    const rdl_quantized packed = fence_packed(scheme(text), values->shape, RDL_LAYOUT_NATIVE, 0);
    EXPECT_OK(rdl_quantize(NULL, values, &packed, NULL));
    return packed;
}

static rdl_status multiply(rdl_product product) {
    product.struct_size = sizeof product;
    memset(&memory, UNTOUCHED, sizeof memory);
    const rdl_status status = rdl_matmul(NULL, &product);
    EXPECT(status == RDL_OK || is_untouched(&memory, sizeof memory));
    return status;
}

#define MULTIPLY(...) multiply((rdl_product){__VA_ARGS__})
#define REFUSED(part, ...) EXPECT_INVALID(MULTIPLY(__VA_ARGS__), part)

static void check_choices(const rdl_quantized *q) {
    const rdl_quantized qx = quantize(&x, "int8"), blocks = quantize(&w, "q8_0");
    EXPECT_INVALID(rdl_matmul(NULL, NULL), "NULL");
    EXPECT_INVALID(rdl_matmul(NULL, &(rdl_product){.weights = q, .x = &x, .out = &out}),
                   "struct_size");
    REFUSED("weights", .x = &x, .out = &out);
    REFUSED("one of x", .weights = q, .out = &out);
    REFUSED("one of x", .weights = q, .x = &x, .quantized_x = &qx, .out = &out);
    REFUSED("already", .weights = q, .quantized_x = &qx, .activations = qx.scheme, .out = &out);
    REFUSED("one of out", .weights = q, .x = &x);
    REFUSED("one of out", .weights = q, .x = &x, .out = &out, .sums32 = memory.sums32);
    REFUSED("function is 3", .weights = q, .x = &x, .out = &out, .function = 3);
    REFUSED("no seed", .weights = q, .x = &x, .out = &out,
            .activations = scheme("int8:rounding=stochastic"));
    REFUSED("neither", .weights = q, .quantized_x = &qx, .sums64 = memory.sums64, .bias = &bias);
    REFUSED("neither", .weights = q, .quantized_x = &qx, .sums32 = memory.sums32,
            .function = RDL_FUNCTION_RELU);
    REFUSED("integer sums", .weights = q, .x = &x, .sums32 = memory.sums32);
    REFUSED("integer sums", .weights = &blocks, .quantized_x = &qx, .sums64 = memory.sums64);
}

static void check_shapes_and_memory(const rdl_quantized *q) {
    const rdl_tensor narrow = {x_values, RDL_FLOAT32, 2, out_shape, NULL};
    const rdl_tensor scalar = {x_values, RDL_FLOAT32, 0, NULL, NULL};
    const rdl_tensor short_bias = {bias_values, RDL_FLOAT32, 1, x_shape, NULL};
    const rdl_tensor flat_out = {&memory, RDL_FLOAT32, 1, w_shape, NULL};
    REFUSED("[..., K]", .weights = q, .x = &narrow, .out = &out);
    REFUSED("[..., K]", .weights = q, .x = &scalar, .out = &out);
    REFUSED("bias", .weights = q, .x = &x, .bias = &short_bias, .out = &out);
    REFUSED("out", .weights = q, .x = &x, .out = &flat_out);
    rdl_quantized cut = *q;
    cut.codes.size--;
    REFUSED("codes", .weights = &cut, .x = &x, .out = &out);

    const rdl_quantized qx = quantize(&x, "int8");
    const rdl_tensor over_codes = {q->codes.data, RDL_FLOAT32, 2, out_shape, NULL};
    const rdl_tensor bias_in_out = {&memory, RDL_FLOAT32, 1, w_shape, NULL};
    const rdl_tensor repeated = {&memory, RDL_FLOAT32, 2, out_shape, (const int64_t[]){0, 4}};
    REFUSED("overlaps", .weights = q, .x = &x, .out = &narrow);
    REFUSED("overlaps", .weights = q, .x = &x, .out = &over_codes);
    REFUSED("overlaps", .weights = q, .x = &x, .bias = &bias_in_out, .out = &out);
    REFUSED("overlaps", .weights = q, .quantized_x = &qx, .sums32 = qx.codes.data);
    REFUSED("out", .weights = q, .x = &x, .out = &repeated);
}

static void check_unstorable(const rdl_quantized *q) {
    static const char *const texts[] = {"int8", "int4:scale=1", "e4m3:rounding=stochastic"};
    for (size_t i = 0; i < COUNT(texts); i++) {
        const rdl_quantized codes = fence_packed(scheme(texts[i]), out_shape, RDL_LAYOUT_NATIVE, 0);
        REFUSED("8 bits", .weights = q, .x = &x, .quantized_out = &codes);
        EXPECT(is_packed_untouched(&codes));
    }
    const rdl_scheme *fixed = scheme("int8:scale=1");
    const rdl_quantized codes = fence_packed(fixed, out_shape, RDL_LAYOUT_NATIVE, 0);
    x_values[M * K - 1] = NAN;
    EXPECT_FAILS(MULTIPLY(.weights = q, .x = &x, .quantized_out = &codes), RDL_UNREPRESENTABLE,
                 "NaN");
    EXPECT(is_packed_untouched(&codes));
    EXPECT_FAILS(MULTIPLY(.weights = q, .x = &x, .activations = fixed, .out = &out),
                 RDL_UNREPRESENTABLE, "NaN");
    x_values[M * K - 1] = 0;
}

/* Leading axes are rows, and a vector is one row. */
static void check_ranks(const rdl_quantized *q) {
    const rdl_scheme *by_row = scheme("int8:group=row");
    float wanted[M * N];
    EXPECT_OK(MULTIPLY(.weights = q, .x = &x, .activations = by_row, .out = &out));
    memcpy(wanted, &memory, sizeof wanted);
    const rdl_tensor x3 = {x_values, RDL_FLOAT32, 3, (const int64_t[]){M, 1, K}, NULL};
    const rdl_tensor out3 = {&memory, RDL_FLOAT32, 3, (const int64_t[]){M, 1, N}, NULL};
    EXPECT_OK(MULTIPLY(.weights = q, .x = &x3, .activations = by_row, .out = &out3));
    EXPECT(same_bytes(&memory, wanted, sizeof wanted));
    const rdl_tensor x1 = {x_values, RDL_FLOAT32, 1, x_shape + 1, NULL};
    const rdl_tensor out1 = {&memory, RDL_FLOAT32, 1, w_shape, NULL};
    EXPECT_OK(MULTIPLY(.weights = q, .x = &x1, .activations = by_row, .out = &out1));
    EXPECT(same_bytes(&memory, wanted, sizeof(float[N])));
}

static void check_empty(int64_t m, int64_t n, int64_t k) {
    static const float activated[N] = {0, 0.5F, 6, 0, 2};
    const rdl_tensor some_x = {x_values, RDL_FLOAT32, 2, (const int64_t[]){m, k}, NULL};
    const rdl_tensor some_w = {w_values, RDL_FLOAT32, 2, (const int64_t[]){n, k}, NULL};
    const rdl_tensor some_bias = {bias_values, RDL_FLOAT32, 1, &n, NULL};
    const rdl_tensor some_out = {&memory, RDL_FLOAT32, 2, (const int64_t[]){m, n}, NULL};
    const rdl_quantized q = quantize(&some_w, "int8:group=row"), table = quantize(&some_w, "nf4");
    EXPECT_OK(MULTIPLY(.weights = &table, .x = &some_x, .bias = &some_bias, .out = &some_out,
                       .function = RDL_FUNCTION_RELU6));
    for (int64_t i = 0; i < m * n; i += N)
        EXPECT(same_bytes(memory.floats + i, activated, sizeof activated));
    EXPECT(m * n > 0 || is_untouched(&memory, sizeof memory));
    EXPECT_OK(
        MULTIPLY(.weights = &q, .x = &some_x, .activations = q.scheme, .sums64 = memory.sums64));
    for (int64_t i = 0; i < m * n; i++)
        EXPECT(memory.sums64[i] == 0);
}

/* `depth` is the first that is refused. Every code is `code`, whose square is `square`. */
static void check_int32_limit(const char *text, int code, int64_t square, int64_t depth) {
    for (int64_t k = depth - 1; k <= depth; k++) {
        const int64_t shape[] = {1, k};
        const rdl_quantized q = fence_packed(scheme(text), shape, RDL_LAYOUT_NATIVE, 0);
        memset(q.codes.data, code, q.codes.size);
        EXPECT_OK(MULTIPLY(.weights = &q, .quantized_x = &q, .sums64 = memory.sums64));
        EXPECT(memory.sums64[0] == k * square);
        const rdl_status status =
            MULTIPLY(.weights = &q, .quantized_x = &q, .sums32 = memory.sums32);
        if (k == depth) EXPECT_INVALID(status, "int64");
        if (k < depth) EXPECT(status == RDL_OK && memory.sums32[0] == k * square);
    }
}

static void check_rows(const char *text, rdl_layout layout, int64_t width, rdl_dtype dtype,
                       size_t size) {
    static const int64_t rows[] = {2, 0, 2, 1};
    const int64_t shape[] = {3, width}, picked_shape[] = {COUNT(rows), width};
    const size_t count = 3 * (size_t)width, row_size = (size_t)width * size;
    const rdl_tensor values = {allocate_fenced(4 * count, 0), RDL_FLOAT32, 2, shape, NULL};
    const rdl_tensor whole = {allocate_fenced(3 * row_size, 0), dtype, 2, shape, NULL};
    fill_values(values.data, count, 3);
    const rdl_quantized q = fence_packed(scheme(text), shape, layout, 0);
    EXPECT_OK(rdl_quantize(NULL, &values, &q, NULL));
    EXPECT_OK(rdl_dequantize(NULL, &q, &whole));
    for (size_t step = 1; step <= 2; step++) {
        char *data = allocate_fenced(COUNT(rows) * row_size * step, step - 1);
        const int64_t strides[] = {(int64_t)(row_size * step), (int64_t)(size * step)};
        EXPECT_OK(rdl_dequantize_rows(NULL, &q, rows,
                                      &(rdl_tensor){data, dtype, 2, picked_shape, strides}));
        for (int64_t i = 0; i < picked_shape[0] * width; i++) {
            const char *wanted =
                (char *)whole.data + (size_t)(rows[i / width] * width + i % width) * size;
            EXPECT(same_bytes(data + i * strides[1], wanted, size));
        }
    }
}

static void check_refused_rows(const rdl_quantized *q) {
    const rdl_tensor two = {allocate_fenced(sizeof(float[2][K]), 0), RDL_FLOAT32, 2,
                            (const int64_t[]){2, K}, NULL};
    const rdl_tensor over_codes = {q->codes.data, RDL_FLOAT32, 2, (const int64_t[]){1, K}, NULL};
    const rdl_tensor none = {NULL, RDL_FLOAT32, 2, (const int64_t[]){0, K}, NULL};
    const int64_t rows[] = {0, 1, 2, N, -1};
    EXPECT_INVALID(rdl_dequantize_rows(NULL, q, rows + 2, &two), "row 5, at index 1");
    EXPECT_INVALID(rdl_dequantize_rows(NULL, q, rows + 4, &over_codes), "row -1");
    EXPECT_INVALID(rdl_dequantize_rows(NULL, q, NULL, &two), "NULL");
    EXPECT_INVALID(rdl_dequantize_rows(NULL, NULL, rows, &two), "quantized");
    EXPECT_INVALID(rdl_dequantize_rows(NULL, q, rows, NULL), "out");
    EXPECT_INVALID(rdl_dequantize_rows(NULL, q, rows, &out), "one width");
    EXPECT_INVALID(rdl_dequantize_rows(NULL, q, rows, &over_codes), "overlaps");
    EXPECT_INVALID(rdl_dequantize_rows(NULL, q, two.data, &two), "overlaps rows");
    EXPECT(is_untouched(two.data, sizeof(float[2][K])));
    EXPECT_OK(rdl_dequantize_rows(NULL, q, NULL, &none));
}

static void check_features(const char *setting, bool used) {
    EXPECT(setenv("ROUNDEL_DOT_PRODUCTS", setting, 1) == 0);
    rdl_context *context = create_context((rdl_context_options){0});
    rdl_executor executor;
    EXPECT_OK(rdl_executor_get(context, &executor));
    EXPECT(executor.features == (used ? rdl_cpu_features(executor.backend) : 0));
    rdl_context_free(context);
}

int main(void) {
    fill_values(x_values, COUNT(x_values), 1);
    fill_values(w_values, COUNT(w_values), 2);
    const rdl_quantized q = quantize(&w, "int8:group=row");
    check_choices(&q);
    check_shapes_and_memory(&q);
    check_unstorable(&q);
    check_ranks(&q);
    for (int i = 0; i < 7; i++)
        check_empty(i & 1 ? M : 0, i & 2 ? N : 0, i & 4 ? K : 0);
    check_int32_limit("int8:scale=1", 0x80, 16384, 131072);
    check_int32_limit("uint8:scale=1,zero_point=255", 0, 65025, 33026);

    check_rows("q4_0", RDL_LAYOUT_GGUF, 96, RDL_FLOAT16, 2);
    check_rows("nf4:scale_format=(udynamic8)", RDL_LAYOUT_BITSANDBYTES, 101, RDL_BFLOAT16, 2);
    check_rows("uint3:group=2x5", RDL_LAYOUT_NATIVE, 70001, RDL_FLOAT32, 4);
    check_rows("int8:group=axis1", RDL_LAYOUT_NATIVE, 1001, RDL_FLOAT64, 8);
    check_rows("uint8:scale=0.1,zero_point=9", RDL_LAYOUT_NATIVE, 33, RDL_FLOAT32, 4);
    check_rows("e4m3", RDL_LAYOUT_NATIVE, 1, RDL_FLOAT32, 4);
    check_refused_rows(&q);

    check_features("0", false);
    check_features("1", true);
    rdl_context *context = NULL;
    EXPECT(setenv("ROUNDEL_DOT_PRODUCTS", "yes", 1) == 0);
    EXPECT_INVALID(rdl_context_create(NULL, &context), "0 or 1");
    free_fenced();
    while (scheme_count > 0)
        rdl_scheme_free(schemes[--scheme_count]);
    return EXIT_SUCCESS;
}

/* rdl_rounded_matmul(): its refusals, and the same bits however it is run. */
#include <fenv.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

/* Ragged against every tile, and enough work for several threads. */
enum { ROWS = 37, DEPTH = 261, COLUMNS = 53, CAPACITY = 2 * DEPTH * COLUMNS };

static const int64_t a_shape[] = {ROWS, DEPTH}, b_shape[] = {DEPTH, COLUMNS},
                     out_shape[] = {ROWS, COLUMNS};
static float a_values[ROWS * DEPTH], b_values[DEPTH * COLUMNS], out_values[ROWS * COLUMNS];

typedef struct matmul_call {
    rdl_accumulation accumulation;
    rdl_tensor a, b, out;
    rdl_round_options options;
} matmul_call;

static matmul_call dense_call(const rdl_scheme *accumulator) {
    return (matmul_call){
        .accumulation = {.struct_size = sizeof(rdl_accumulation), .accumulator = accumulator},
        .a = {a_values, RDL_FLOAT32, 2, a_shape, NULL},
        .b = {b_values, RDL_FLOAT32, 2, b_shape, NULL},
        .out = {out_values, RDL_FLOAT32, 2, out_shape, NULL},
        .options = {.struct_size = sizeof(rdl_round_options), .seed = 3, .stream = 4, .offset = 5},
    };
}

static rdl_status multiply(rdl_context *context, const matmul_call *call) {
    return rdl_rounded_matmul(context, &call->accumulation, &call->a, &call->b, &call->out,
                              &call->options);
}

static void test_small_matmul(void) {
    /* In e4m3, 16 + 1 is a tie that goes back to 16, but 16 + 2 is exact. */
    float a[] = {16, 0, 1, 1}, b[] = {1, 1, 1, 1}, out = -1;
    const int64_t row[] = {1, 4}, column[] = {4, 1}, one[] = {1, 1};
    rdl_scheme *scheme = parse_scheme("e4m3");
    matmul_call call = dense_call(scheme);
    call.a = (rdl_tensor){a, RDL_FLOAT32, 2, row, NULL};
    call.b = (rdl_tensor){b, RDL_FLOAT32, 2, column, NULL};
    call.out = (rdl_tensor){&out, RDL_FLOAT32, 2, one, NULL};
    EXPECT_OK(rdl_rounded_matmul(NULL, &call.accumulation, &call.a, &call.b, &call.out, NULL));
    EXPECT(out == 16);
    call.accumulation.chunk = 2;
    EXPECT_OK(multiply(NULL, &call));
    EXPECT(out == 18);
    call.accumulation.chunk = INT64_MAX;
    EXPECT_OK(multiply(NULL, &call));
    EXPECT(out == 16);

    const int64_t empty_row[] = {1, 0}, empty_column[] = {0, 1};
    call.a = (rdl_tensor){NULL, RDL_FLOAT32, 2, empty_row, NULL};
    call.b = (rdl_tensor){NULL, RDL_FLOAT32, 2, empty_column, NULL};
    EXPECT_OK(multiply(NULL, &call));
    EXPECT(out == 0);
    rdl_scheme_free(scheme);
}

/* Expects a refusal that names `part`, then puts the call back as it was in `good`. */
static void expect_refusal(matmul_call *call, const matmul_call *good, const char *part) {
    EXPECT_INVALID(multiply(NULL, call), part);
    *call = *good;
}

static void refuse_bad_accumulations(const matmul_call *good) {
    rdl_scheme *scaled = parse_scheme("mxfp8");
    matmul_call call = *good;
    call.accumulation.struct_size = 0;
    expect_refusal(&call, good, "struct_size");
    call.accumulation.accumulator = NULL;
    expect_refusal(&call, good, "accumulator");
    call.accumulation.accumulator = scaled;
    expect_refusal(&call, good, "accumulator");
    call.accumulation.product = scaled;
    expect_refusal(&call, good, "product");
    call.accumulation.total = scaled;
    expect_refusal(&call, good, "total");
    call.accumulation.chunk = -7;
    expect_refusal(&call, good, "-7");
    uint8_t clipped = 0;
    call.options.clipped = &clipped;
    expect_refusal(&call, good, "clipped");
    rdl_scheme_free(scaled);
}

static void refuse_bad_tensors(const matmul_call *good) {
    const int64_t shallow[] = {DEPTH - 1, COLUMNS}, short_out[] = {ROWS - 1, COLUMNS},
                  narrow_out[] = {ROWS, COLUMNS - 1}, repeating[] = {0, sizeof(float)};
    matmul_call call = *good;
    call.a.dtype = RDL_FLOAT16;
    expect_refusal(&call, good, "float32");
    call.out.dtype = RDL_BFLOAT16;
    expect_refusal(&call, good, "float32");
    call.b.rank = 1;
    expect_refusal(&call, good, "1");
    call.b.shape = shallow;
    expect_refusal(&call, good, "260");
    call.out.shape = short_out;
    expect_refusal(&call, good, "36");
    call.out.shape = narrow_out;
    expect_refusal(&call, good, "52");
    call.a.data = NULL;
    expect_refusal(&call, good, "NULL");
    call.out.data = a_values + 1;
    expect_refusal(&call, good, "overlap");
    call.out.data = b_values + 1;
    expect_refusal(&call, good, "overlap");
    call.out.strides = repeating;
    expect_refusal(&call, good, "overlap");

    const rdl_accumulation *sums = &good->accumulation;
    EXPECT_INVALID(rdl_rounded_matmul(NULL, NULL, &call.a, &call.b, &call.out, NULL), "NULL");
    EXPECT_INVALID(rdl_rounded_matmul(NULL, sums, NULL, &call.b, &call.out, NULL), "NULL");
    EXPECT_INVALID(rdl_rounded_matmul(NULL, sums, &call.a, NULL, &call.out, NULL), "NULL");
    EXPECT_INVALID(rdl_rounded_matmul(NULL, sums, &call.a, &call.b, NULL, NULL), "NULL");
}

static void test_refusals_write_nothing(void) {
    static float before[COUNT(b_values)];
    fill_values(before, COUNT(before), 1);
    memcpy(a_values, before, sizeof a_values);
    memcpy(b_values, before, sizeof b_values);
    memcpy(out_values, before, sizeof out_values);
    rdl_scheme *scheme = parse_scheme("fp16");
    const matmul_call good = dense_call(scheme);
    refuse_bad_accumulations(&good);
    refuse_bad_tensors(&good);
    EXPECT(same_bytes(a_values, before, sizeof a_values));
    EXPECT(same_bytes(b_values, before, sizeof b_values));
    EXPECT(same_bytes(out_values, before, sizeof out_values));
    rdl_scheme_free(scheme);
}

typedef enum arrangement { TRANSPOSED, BACKWARDS, SPACED_UNALIGNED, ARRANGEMENTS } arrangement;

typedef struct strided_matrix {
    char bytes[CAPACITY * sizeof(float) + 1];
    int64_t strides[2];
} strided_matrix;

static char *entry(const rdl_tensor *view, int64_t index) {
    return (char *)view->data + index / view->shape[1] * view->strides[0] +
           index % view->shape[1] * view->strides[1];
}

/* A copy of the dense `source` in `matrix`, among bytes of 0xff. */
static rdl_tensor rearrange(const rdl_tensor *source, arrangement how, strided_matrix *matrix) {
    const int64_t rows = source->shape[0], columns = source->shape[1], size = sizeof(float);
    const int64_t strides[ARRANGEMENTS][2] = {
        {size, rows * size}, {-columns * size, -size}, {2 * columns * size, 2 * size}};
    const int64_t starts[ARRANGEMENTS] = {0, (rows * columns - 1) * size, 1};
    memset(matrix->bytes, 0xff, sizeof matrix->bytes);
    memcpy(matrix->strides, strides[how], sizeof matrix->strides);
    const rdl_tensor view = {matrix->bytes + starts[how], RDL_FLOAT32, 2, source->shape,
                             matrix->strides};
    for (int64_t i = 0; i < rows * columns; i++)
        memcpy(entry(&view, i), (const float *)source->data + i, sizeof(float));
    return view;
}

/* `call` has just been run, so its output is the one to match. */
static void expect_same_for_any_strides(const matmul_call *call) {
    static strided_matrix a, b, out, wanted;
    for (int turn = 0; turn < ARRANGEMENTS; turn++) {
        matmul_call strided = *call;
        strided.a = rearrange(&call->a, (arrangement)((turn + 1) % ARRANGEMENTS), &a);
        strided.b = rearrange(&call->b, (arrangement)((turn + 2) % ARRANGEMENTS), &b);
        strided.out = rearrange(&call->out, (arrangement)turn, &out);
        wanted = out;
        memset(out.bytes, 0xff, sizeof out.bytes);
        EXPECT_OK(multiply(NULL, &strided));
        EXPECT(same_bytes(out.bytes, wanted.bytes, sizeof out.bytes));
    }
}

static void expect_same_in(rdl_context_options options, const matmul_call *call) {
    static float other[ROWS * COLUMNS];
    memset(other, 0xff, sizeof other);
    matmul_call again = *call;
    again.out.data = other;
    rdl_context *context = create_context(options);
    EXPECT_OK(multiply(context, &again));
    rdl_context_free(context);
    EXPECT(same_bytes(other, call->out.data, sizeof other));
}

static void expect_same_in_any_context(const matmul_call *call) {
    for (size_t i = 0; rdl_backend_name(i); i++)
        expect_same_in((rdl_context_options){.backend = rdl_backend_name(i), .num_threads = 1},
                       call);
    int tasks = 0;
    expect_same_in((rdl_context_options){.num_threads = 7,
                                         .parallel_for = run_in_reverse,
                                         .parallel_for_user = &tasks},
                   call);
    EXPECT(tasks > 1);
    set_float_controls(FE_UPWARD, true);
    expect_same_in((rdl_context_options){.num_threads = 3}, call);
    EXPECT(has_float_controls(FE_UPWARD, true));
    set_float_controls(FE_TONEAREST, false);
}

static void fill_operand(const rdl_tensor *operand, const char *format, uint64_t seed) {
    rdl_scheme *scheme = parse_scheme(format);
    fill_values(operand->data, (size_t)(operand->shape[0] * operand->shape[1]), seed);
    EXPECT_OK(rdl_round(NULL, scheme, operand, operand, NULL));
    rdl_scheme_free(scheme);
}

static void test_same_bits(void) {
    static const struct {
        const char *operands, *accumulator, *product, *total;
        int64_t chunk;
    } cases[] = {
        {"e5m2", "float:exp=6,man=9", NULL, NULL, 64},
        {"e4m3", "fp16:rounding=stochastic", NULL, "fp32", 100},
        {"fp32", "fixed:wl=24,fl=12", "bf16:rounding=stochastic,random_bits=20", NULL, 0},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        rdl_scheme *rounds_product = cases[i].product ? parse_scheme(cases[i].product) : NULL;
        rdl_scheme *total = cases[i].total ? parse_scheme(cases[i].total) : NULL;
        rdl_scheme *accumulator = parse_scheme(cases[i].accumulator);
        matmul_call call = dense_call(accumulator);
        call.accumulation.product = rounds_product;
        call.accumulation.total = total;
        call.accumulation.chunk = cases[i].chunk;
        fill_operand(&call.a, cases[i].operands, 2);
        fill_operand(&call.b, cases[i].operands, 3);
        set_case(cases[i].accumulator);
        EXPECT_OK(multiply(NULL, &call));
        expect_same_for_any_strides(&call);
        expect_same_in_any_context(&call);
        rdl_scheme_free(accumulator);
        rdl_scheme_free(rounds_product);
        rdl_scheme_free(total);
    }
}

int main(void) {
    test_small_matmul();
    test_refusals_write_nothing();
    test_same_bits();
    return EXIT_SUCCESS;
}

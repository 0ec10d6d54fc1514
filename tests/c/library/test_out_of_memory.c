/* Every allocation of every public call fails in turn. With the argument `sites`, it prints where,
 * for check_allocation_sites.sh. */
#include <stdlib.h>
#include <string.h>

#include "graph_building.h"
#include "sample_cache.h"
#include "sample_layer.h"
#include "scarce.h"

/* Enough values for two tasks. */
enum { ROWS = 128, WIDTH = 256, SIZE = ROWS * WIDTH, FEW = 8 };

static float input[SIZE], result[SIZE];
static rdl_context *context;

/* Strided, because that takes memory of its own. */
static rdl_tensor matrix(float *values, const int64_t *shape) {
    static const int64_t columns[] = {sizeof(float), ROWS * sizeof(float)};
    return (rdl_tensor){values, RDL_FLOAT32, 2, shape, columns};
}

static rdl_scheme *parse(const char *text) {
    rdl_scheme *scheme = NULL;
    watch_handle(&scheme);
    SURVIVES(rdl_scheme_parse(text, &scheme));
    return scheme;
}

static void watch_packed(const rdl_quantized *packed) {
    watch(packed->codes.data, packed->codes.size);
    watch(packed->scales.data, packed->scales.size);
    watch(packed->zero_points.data, packed->zero_points.size);
    watch(packed->outer_scales.data, packed->outer_scales.size);
    watch(packed->outer_offsets.data, packed->outer_offsets.size);
    watch(packed->offsets.data, packed->offsets.size);
}

static void watch_result(size_t count) {
    memset(result, UNTOUCHED, sizeof result);
    watch(result, count * sizeof *result);
}

static rdl_quantized quantize(const rdl_scheme *scheme, const rdl_tensor *x) {
    const rdl_quantized packed = allocate_packed(scheme, x, RDL_LAYOUT_NATIVE);
    watch_packed(&packed);
    SURVIVES(rdl_quantize(context, x, &packed, NULL));
    return packed;
}

static void use_handles(void) {
    rdl_context *made = NULL;
    watch_handle(&made);
    SURVIVES(rdl_context_create(NULL, &made));
    rdl_context_free(made);
    rdl_scheme *scheme = parse("nf4:scale_format=(udynamic8)"), *other = NULL;
    watch_handle(&other);
    SURVIVES(rdl_scheme_with_rounding(scheme, "stochastic", &other));
    double values[16] = {0};
    size_t count = 0;
    watch(values, sizeof values);
    SURVIVES(rdl_scheme_values(other, values, COUNT(values), &count));
    rdl_scheme_free(other);
    other = NULL;
    watch_handle(&other);
    SURVIVES(rdl_scheme_parse_with("int4", "group=32", &other));
    rdl_scheme_free(other);
    rdl_scheme_free(scheme);
}

static void move_parts(const rdl_quantized *packed, const rdl_tensor *x, rdl_layout layout) {
    static uint8_t codes[SIZE];
    const size_t count = (size_t)(x->shape[0] * x->shape[1]);
    rdl_quantized moved = allocate_packed(packed->scheme, x, layout);
    watch_packed(&moved);
    SURVIVES(rdl_convert_layout(context, packed, &moved));
    SURVIVES(rdl_unpack(context, packed, RDL_PART_CODES, codes, count));
    watch_packed(&moved);
    SURVIVES(rdl_pack(context, &moved, RDL_PART_CODES, codes, count));
    int rank;
    int64_t shape[2] = {1, 1};
    SURVIVES(rdl_scale_shape(packed->scheme, 2, x->shape, &rank, shape));
    const size_t scales = (size_t)(shape[0] * shape[1]);
    watch_result(scales);
    SURVIVES(rdl_unpack(context, packed, RDL_PART_SCALES, result, scales * sizeof *result));
    watch_packed(&moved);
    SURVIVES(rdl_pack(context, &moved, RDL_PART_SCALES, result, scales * sizeof *result));
    free_packed(&moved);
}

static void use_tensors(void) {
    static const struct {
        const char *text;
        int64_t width;
        rdl_layout layout;
    } cases[] = {{"uint4:group=axis1", WIDTH, RDL_LAYOUT_NATIVE},
                 {"nvfp4", 32, RDL_LAYOUT_NATIVE},
                 {"nf4:scale_format=(udynamic8)", 32, RDL_LAYOUT_BITSANDBYTES},
                 {"int4:scale=mse,group=4x4,scale_format=(e4m3:group=row)", FEW, RDL_LAYOUT_NATIVE},
                 {"q4_0", 32, RDL_LAYOUT_GGUF},
                 {"q4_1:group=axis1", 32, RDL_LAYOUT_NATIVE},
                 {"q4_1:scale_format=(uint6:group=8)", 32, RDL_LAYOUT_NATIVE},
                 {"q4_k", 32, RDL_LAYOUT_NATIVE}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        const int64_t shape[] = {ROWS, cases[i].width}, one_row[] = {1, cases[i].width};
        const size_t count = (size_t)(ROWS * cases[i].width);
        const rdl_tensor x = matrix(input, shape), out = matrix(result, shape);
        const rdl_tensor row = matrix(result, one_row);
        rdl_scheme *scheme = parse(cases[i].text);
        watch_result(count);
        SURVIVES(rdl_round(context, scheme, &x, &out, NULL));
        rdl_quantized packed = quantize(scheme, &x);
        watch_result(count);
        SURVIVES(rdl_dequantize(context, &packed, &out));
        watch(result, count * sizeof *result);
        SURVIVES(rdl_dequantize_add(context, &packed, -1, 2, &out));
        rdl_difference difference = {.struct_size = sizeof difference};
        watch(&difference, sizeof difference);
        SURVIVES(rdl_compare(context, &x, &out, &difference));
        double mean = 0;
        watch(&mean, sizeof mean);
        SURVIVES(rdl_mean(context, &x, &mean));
        watch_result(count);
        SURVIVES(rdl_dequantize_rows(context, &packed, (int64_t[]){3}, &row));
        move_parts(&packed, &x, cases[i].layout);
        const rdl_tensor few = matrix(input, (const int64_t[]){2, FEW});
        rdl_quantized fitted = allocate_packed(scheme, &few, RDL_LAYOUT_NATIVE);
        watch_packed(&fitted);
        SURVIVES(rdl_fit(context, &few, &fitted, NULL));
        free_packed(&fitted);
        free_packed(&packed);
        rdl_scheme_free(scheme);
    }
}

static void use_matmuls(void) {
    static const char *const pairs[][2] = {{"int8:group=row", "uint8"},
                                           {"q4_0", "q8_0"},
                                           {"nvfp4", NULL},
                                           {"e3m2:group=axis1", "nvfp4"}};
    const int64_t x_shape[] = {FEW, 64}, w_shape[] = {FEW, 64}, out_shape[] = {FEW, FEW};
    const rdl_tensor x = matrix(input, x_shape), w = matrix(input + FEW, w_shape);
    const rdl_tensor out = matrix(result, out_shape), bias = {input, RDL_FLOAT32, 1, x_shape, NULL};
    rdl_scheme *narrow = parse("e4m3");
    for (size_t i = 0; i < COUNT(pairs); i++) {
        rdl_scheme *scheme = parse(pairs[i][0]), *other = pairs[i][1] ? parse(pairs[i][1]) : NULL;
        rdl_quantized weights = quantize(scheme, &w),
                      packed_x = quantize(other ? other : narrow, &x);
        rdl_quantized codes = allocate_packed(narrow, &out, RDL_LAYOUT_NATIVE);
        watch_result(FEW * ROWS);
        SURVIVES(rdl_matmul(context, &(rdl_product){sizeof(rdl_product), &weights, &x, NULL, other,
                                                    &bias, .out = &out}));
        watch_packed(&codes);
        SURVIVES(rdl_matmul(context, &(rdl_product){sizeof(rdl_product), &weights, NULL, &packed_x,
                                                    .quantized_out = &codes}));
        if (i < 2) {
            rdl_quantized prepared = allocate_packed(scheme, &w, RDL_LAYOUT_PREPARED);
            EXPECT_OK(rdl_convert_layout(NULL, &weights, &prepared));
            watch_result(FEW * ROWS);
            SURVIVES(rdl_matmul(context, &(rdl_product){sizeof(rdl_product), &prepared, &x, NULL,
                                                        other, .out = &out}));
            free_packed(&prepared);
        }
        free_packed(&codes);
        free_packed(&packed_x);
        free_packed(&weights);
        rdl_scheme_free(other);
        rdl_scheme_free(scheme);
    }
    const rdl_tensor square = matrix(input, out_shape);
    const rdl_accumulation accumulation = {sizeof accumulation, .accumulator = narrow};
    watch_result(FEW * ROWS);
    SURVIVES(rdl_rounded_matmul(context, &accumulation, &square, &square, &out, NULL));
    rdl_scheme_free(narrow);
}

static sample_layer sample;

/* Only `out` is watched: a failure may come after the cache has been written. */
static void use_layer(void) {
    watch(sample.out.data, sizeof(float[2][3][32]));
    SURVIVES(rdl_transformer_layer_run(context, &sample.layer, &sample.step));
}

static sample_cache cache;

static void use_cache(void) {
    static float out[2][BATCH][KEY_HEADS][PACKED][16];
    const int64_t shape[] = {BATCH, KEY_HEADS, PACKED, 16};
    const rdl_tensor keys = {out[0], RDL_FLOAT32, 4, shape, NULL};
    const rdl_tensor values = {out[1], RDL_FLOAT32, 4, shape, NULL};
    watch(out, sizeof out);
    SURVIVES(rdl_packed_cache_decode(context, &cache.view, &keys, &values));
}

static void use_optimizer(void) {
    const int64_t shape[] = {ROWS, FEW}, count = ROWS * FEW;
    static float zeros[ROWS * FEW];
    const rdl_tensor flat = {zeros, RDL_FLOAT32, 1, &count, NULL};
    rdl_scheme *scheme = parse("e4m3:group=64");
    rdl_quantized first = quantize(scheme, &flat), second = quantize(scheme, &flat);
    const rdl_optimizer lamb = {sizeof lamb,     RDL_UPDATE_LAMB,           0.01, 0.9, 0.99,
                                .epsilon = 1e-6, .stochastic_weights = true};
    rdl_parameter parameter = {
        sizeof parameter, matrix(result, shape), matrix(input, shape), &first, &second, .step = 1};
    int64_t skipped = -1;
    SURVIVES(rdl_optimizer_check(context, &lamb, &parameter, 1));
    watch_result((size_t)count);
    watch_packed(&first);
    watch_packed(&second);
    watch(&skipped, sizeof skipped);
    SURVIVES(rdl_optimizer_step(context, &lamb, &parameter, 1, &skipped));
    double squares[2] = {0};
    watch(squares, sizeof squares);
    SURVIVES(rdl_optimizer_measure(context, &lamb, &parameter, 1, squares));

    /* These need no device. */
    size_t size = 0;
    parameter.weight.strides = parameter.gradient.strides = NULL;
    watch(&size, sizeof size);
    SURVIVES(rdl_cuda_optimizer_workspace_size(&lamb, &parameter, 1, &size));
    SURVIVES(rdl_cuda_workspace_size(scheme, 2, shape, &size));
    free_packed(&second);
    free_packed(&first);
    rdl_scheme_free(scheme);
}

static void use_observers(void) {
    static uint8_t bytes[1 << 20];
    const int64_t shape[] = {ROWS, FEW};
    const rdl_tensor x = matrix(input, shape);
    for (rdl_observer_method method = 0; rdl_observer_method_name(method); method++) {
        rdl_observer *observer = NULL, *loaded = NULL;
        size_t size = 0;
        rdl_range range = {0};
        watch_handle(&observer);
        SURVIVES(rdl_observer_create(
            &(rdl_observer_options){sizeof(rdl_observer_options), .method = method}, &observer));
        SURVIVES(rdl_observer_observe(context, observer, &x));
        SURVIVES(rdl_observer_save(observer, NULL, 0, &size));
        memset(bytes, 0, size);
        watch(bytes, size);
        SURVIVES(rdl_observer_save(observer, bytes, sizeof bytes, &size));
        watch_handle(&loaded);
        SURVIVES(rdl_observer_load(bytes, size, &loaded));
        SURVIVES(rdl_observer_merge(loaded, observer));
        watch(&range, sizeof range);
        SURVIVES(rdl_observer_range(loaded, false, &range));
        rdl_observer_free(loaded);
        rdl_observer_free(observer);
    }
}

static bool halve(void *user, float *values, size_t count) {
    (void)user;
    for (size_t i = 0; i < count; i++)
        values[i] /= 2;
    return true;
}

static int32_t add(const rdl_node *node) {
    int32_t index = -1;
    watch(&index, sizeof index);
    SURVIVES(rdl_graph_add(graph, node, &index));
    return index;
}

/* It takes every pass that allocates, and outgrows the first array of nodes. */
static void build_graph(void) {
    const float *two = FLOATS(1, 2), *four = FLOATS(1, -2, 3, 4);
    const int32_t x = add(NODE(INPUT, .name = "x", .rank = 3, .shape = {1, 2, 4}));
    int32_t y = add(NODE(CONVOLUTION, FROM(x), .channels = 2, .window = {1}, .weights = four,
                         .bias = two, .weight_scales = FLOATS(0.1F, 0.1F)));
    y = add(NODE(BATCH_NORM, FROM(y), .weights = two, .mean = two, .variance = two));
    y = add(NODE(ADD, FROM(y, x)));
    y = add(NODE(RELU, FROM(y)));
    y = add(NODE(BIAS, FROM(y), .axis = 2, .bias = four));
    y = add(NODE(TABLE, FROM(y), .evaluate = halve));
    y = add(NODE(TABLE, FROM(y), .instructions = &(rdl_instruction){0}, .instruction_count = 1));
    y = add(NODE(MAX_POOL, FROM(y), .window = {1}));
    y = add(NODE(AVERAGE_POOL, FROM(y), .window = {1}));
    y = add(NODE(FAKE_QUANTIZE, FROM(y), .grid = signed_grid(0.5F)));
    const int32_t z = add(NODE(FAKE_QUANTIZE, FROM(x), .grid = signed_grid(0.25F)));
    y = add(NODE(MULTIPLY, FROM(y, z)));
    y = add(NODE(CONCAT, FROM(y, z), .axis = 1));
    y = add(NODE(SCALE, FROM(y), .factor = 2));
    y = add(NODE(LINEAR, FROM(y), .channels = 1, .weights = four));
    y = add(NODE(GLOBAL_POOL, FROM(y)));
    add(NODE(OUTPUT, FROM(y)));
}

/* In floats, all but the table that has no formula. */
static void use_graph(bool floats) {
    rdl_precision precisions[32] = {0};
    static uint8_t bytes[1 << 13];
    rdl_graph *prepared = NULL, *converted = NULL, *loaded = NULL;
    rdl_runner *runner = NULL;
    rdl_range ranges[32];
    size_t size = 0;
    graph = NULL;
    watch_handle(&graph);
    SURVIVES(rdl_graph_create(&graph));
    build_graph();
    watch_handle(&prepared);
    SURVIVES(rdl_graph_prepare(graph, NULL, &prepared));
    EXPECT(size_of(prepared) <= (int32_t)COUNT(ranges));
    for (int32_t i = 0; i < size_of(prepared); i++) {
        ranges[i] = (rdl_range){node_at(prepared, i).non_negative ? 0 : -8, 8};
        if (floats && !node_at(prepared, i).evaluate) precisions[i] = RDL_PRECISION_FLOAT;
    }
    watch_handle(&converted);
    const rdl_conversion conversion = {sizeof conversion, precisions, NULL, true};
    SURVIVES(rdl_graph_convert_mixed(prepared, ranges, &conversion, &converted));
    watch(memset(bytes, 0, sizeof bytes), sizeof bytes);
    SURVIVES(rdl_graph_save(converted, bytes, sizeof bytes, &size));
    watch_handle(&loaded);
    SURVIVES(rdl_graph_load(bytes, size, &loaded));
    for (int32_t i = 0; i < size_of(loaded); i++) {
        rdl_node node = {.struct_size = sizeof node};
        watch_handle(&node.weight_codes);
        SURVIVES(rdl_graph_node(loaded, i, &node));
    }
    watch_handle(&runner);
    SURVIVES(rdl_runner_create(context, loaded, &runner));
    const rdl_run run = {sizeof run, 1, (const float *[]){input}, .outputs = (float *[]){result}};
    watch_result(4);
    SURVIVES(rdl_runner_run(runner, &run));
    rdl_runner_free(runner);
    rdl_graph_free(loaded);
    rdl_graph_free(converted);
    rdl_graph_free(prepared);
    rdl_graph_free(graph);
}

static void use_graphs(void) {
    use_graph(false);
    use_graph(true);
}

/* These turns reach into the first cases of both backends. The rest only repeat the calls above. */
static void use_selftest(void) {
    rdl_selftest_outcome outcome = {.struct_size = sizeof outcome};
    watch(&outcome, sizeof outcome);
    SURVIVES_FIRST(12, rdl_selftest(0, &outcome));
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "sites") == 0) print_failed_sites();
    int tasks = 0;
    context = create_context((rdl_context_options){0, NULL, 2, run_in_reverse, &tasks});
    fill_values(input, SIZE, 1);
    run_in_scarcity("handles", use_handles);
    run_in_scarcity("tensors", use_tensors);
    run_in_scarcity("matmuls", use_matmuls);
    open_layer((layer_sizes){2, 3, 32, 2, 1, 16, 64}, "q4_0", "int8:group=32", true, &sample);
    run_in_scarcity("layer", use_layer);
    close_layer(&sample);
    open_cache("nvfp4", 16, &cache);
    run_in_scarcity("cache", use_cache);
    close_cache(&cache);
    run_in_scarcity("optimizer", use_optimizer);
    run_in_scarcity("observers", use_observers);
    run_in_scarcity("graphs", use_graphs);
    set_case("self-test");
    /* With one backend there is nothing to compare. */
    if (rdl_backend_name(1)) run_under(ONE_FAILS, use_selftest);
    rdl_context_free(context);
    return EXIT_SUCCESS;
}

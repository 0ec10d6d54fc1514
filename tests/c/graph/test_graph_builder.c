/* The shapes that the builder infers, and what it refuses. */
#include <math.h>

#include "graph_building.h"

#define REFUSED(part, ...) EXPECT_INVALID(rdl_graph_add(graph, NODE(__VA_ARGS__), NULL), part)
#define SHAPE(index, ...) EXPECT(has_shape(index, (int64_t[RDL_GRAPH_MAX_RANK]){__VA_ARGS__}))

static const float zeros[256];

static bool has_shape(int32_t index, const int64_t *shape) {
    const rdl_node node = node_at(graph, index);
    return same_bytes(node.shape, shape, sizeof node.shape) && shape[node.rank - 1] > 0;
}

static void test_shapes(void) {
    start_graph("shapes");
    const int32_t x = ADD(INPUT, .rank = 4, .shape = {1, 4, 9, 10});
    SHAPE(ADD(CONVOLUTION, FROM(x), .channels = 6, .groups = 2, .window = {3, 2}, .stride = {2, 3},
              .dilation = {2, 1}, .pad_before = {1, 0}, .pad_after = {2, 1}, .weights = zeros),
          1, 6, 4, 4);
    SHAPE(ADD(LINEAR, FROM(x), .channels = 3, .weights = zeros), 1, 4, 9, 3);
    SHAPE(ADD(AVERAGE_POOL, FROM(0), .window = {3}, .stride = {2}, .pad_after = {1}), 1, 2, 2);
    const int32_t mean = unary(RDL_OP_GLOBAL_POOL, x);
    SHAPE(mean, 1, 4, 1, 1);
    SHAPE(ADD(MULTIPLY, FROM(mean, x)), 1, 4, 9, 10);
    SHAPE(ADD(CONCAT, FROM(x, x, x), .axis = 2), 1, 4, 27, 10);
    SHAPE(ADD(TRANSPOSE, FROM(x), .order = {0, 2, 3, 1}), 1, 9, 10, 4);
    SHAPE(ADD(SLICE, FROM(x), .axis = 3, .start = 1, .stop = 8, .step = 3), 1, 4, 9, 3);
    SHAPE(ADD(SLICE, FROM(x), .axis = 1, .stop = 4, .step = INT64_MAX), 1, 1, 9, 10);
    SHAPE(ADD(RESHAPE, FROM(x), .rank = 2, .shape = {1, 360, 7}), 1, 360);
    SHAPE(ADD(RESIZE, FROM(x), .rank = 4, .shape = {1, 4, 2, 20}), 1, 4, 2, 20);
}

static void test_nodes_are_copied_without_stray_fields(void) {
    start_graph("copies");
    float weights[] = {1, 2, 3, 4};
    char name[] = "caf\xc3\xa9";
    ADD(CONVOLUTION, FROM(0), .name = name, .channels = 2, .window = {1, 9}, .weights = weights,
        .mean = weights, .factor = -1, .non_negative = true);
    weights[3] = name[0] = 0;
    const rdl_node node = node_at(graph, 1);
    EXPECT_TEXT(node.name, "caf\xc3\xa9");
    EXPECT(node.weights[3] == 4 && node.groups == 1 && node.stride[0] == 1);
    EXPECT(!node.mean && node.factor == 0 && node.window[1] == 0 && !node.non_negative);
}

static void test_refused_structure(void) {
    const int32_t out = output(start_graph("structure"));
    REFUSED("node 2 (add 'a\\x0ab'): input_count is 1, but must be 2", ADD, FROM(0),
            .name = "a\nb");
    REFUSED("must be an earlier node", RELU, FROM(2));
    REFUSED("must be an earlier node", RELU, FROM(-1));
    REFUSED("an output, which no node may read", RELU, FROM(out));
    REFUSED("inputs must not be NULL", RELU, .input_count = 1);
    REFUSED("99 is no operator", INPUT + 99, FROM(0));
    REFUSED("only conversion", REQUANTIZE, FROM(0));
    REFUSED("add a relu", ADD, FROM(0, 0), .function = RDL_FUNCTION_RELU);
    REFUSED("takes no grid", RELU, FROM(0), .grid = signed_grid(1));
    REFUSED("evaluate", TABLE, FROM(0));
    const char *const names[] = {"\x80", "\xc3", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"};
    for (size_t i = 0; i < COUNT(names); i++)
        REFUSED("UTF-8", RELU, FROM(0), .name = names[i]);
    EXPECT(size_of(graph) == 2);
}

static void test_refused_shapes(void) {
    start_graph("bad shapes");
    const int32_t other = ADD(INPUT, .rank = 3, .shape = {1, 3, 4});
    const int32_t flat = ADD(INPUT, .rank = 2, .shape = {1, INT32_MAX});
    const int32_t large = ADD(INPUT, .rank = 4, .shape = {1, 1, 4096, 4096});
    REFUSED("the rank is 7", INPUT, .rank = 7);
    REFUSED("sizes must be positive", INPUT, .rank = 2, .shape = {1, 0});
    REFUSED("1 for the batch", INPUT, .rank = 2, .shape = {8, 3});
    REFUSED("at most 2147483647", INPUT, .rank = 3, .shape = {1, INT64_MAX, INT64_MAX});
    REFUSED("at most 2147483647", CONCAT, FROM(flat, flat), .axis = 1);
    REFUSED("[1, 2, 4] and [1, 3, 4]", ADD, FROM(0, other));
    REFUSED("one rank", ADD, FROM(0, flat));
    REFUSED("only on axis 2", CONCAT, FROM(0, other), .axis = 2);
    REFUSED("axis is 0", CONCAT, FROM(0, 0));
    REFUSED("axis is 3", BIAS, FROM(0), .axis = 3, .bias = zeros);
    REFUSED("number of values must stay", RESHAPE, FROM(0), .rank = 2, .shape = {1, 9});
    REFUSED("the channels", RESIZE, FROM(0), .rank = 3, .shape = {1, 3, 4});
    REFUSED("order[0] is 1", TRANSPOSE, FROM(0), .order = {1, 0, 2});
    REFUSED("order[2] is 1", TRANSPOSE, FROM(0), .order = {0, 1, 1});
    REFUSED("stop is 5", SLICE, FROM(0), .axis = 2, .stop = 5, .step = 1);
    REFUSED("step is 0", SLICE, FROM(0), .axis = 2, .stop = 4);
    REFUSED("rank is 2", MAX_POOL, FROM(flat), .window = {1});
    REFUSED("stride is -1", MAX_POOL, FROM(0), .window = {1}, .stride = {-1});
    REFUSED("spans 5 on axis 2", MAX_POOL, FROM(0), .window = {3}, .dilation = {2});
    REFUSED("only padding", MAX_POOL, FROM(0), .window = {2}, .pad_before = {2});
    REFUSED("only padding", AVERAGE_POOL, FROM(0), .window = {2}, .pad_after = {2});
    REFUSED("only padding", MAX_POOL, FROM(0), .window = {2}, .dilation = {5}, .pad_before = {1},
            .pad_after = {1});
    REFUSED("values in a window", GLOBAL_POOL, FROM(large));
    REFUSED("values in a window", AVERAGE_POOL, FROM(large), .window = {4096, 4096});
    REFUSED("must divide", CONVOLUTION, FROM(other), .channels = 2, .groups = 2, .window = {1});
    REFUSED("the residual is", LINEAR, FROM(0, other), .channels = 4, .weights = zeros);
    REFUSED("number of weights", LINEAR, FROM(flat), .channels = 2, .weights = zeros);
}

static void test_refused_numbers(void) {
    start_graph("bad numbers");
    REFUSED("weights must not be NULL", LINEAR, FROM(0), .channels = 1);
    REFUSED("weights[3] is inf", LINEAR, FROM(0), .channels = 1,
            .weights = FLOATS(0, 0, 0, INFINITY));
    REFUSED("weight_scales[0] is -1", LINEAR, FROM(0), .channels = 1, .weights = zeros,
            .weight_scales = FLOATS(-1));
    REFUSED("bias must not be NULL", BIAS, FROM(0), .axis = 1);
    REFUSED("variance[1] + epsilon is 0", BATCH_NORM, FROM(0), .weights = zeros, .mean = zeros,
            .variance = FLOATS(1, 0));
    REFUSED("factor is inf", SCALE, FROM(0), .factor = INFINITY);
    REFUSED("scale is 0", FAKE_QUANTIZE, FROM(0), .grid = {0, 0, 0, 255});
    REFUSED("codes are -1..255", FAKE_QUANTIZE, FROM(0), .grid = {1, 0, -1, 255});
    REFUSED("zero point is -1", FAKE_QUANTIZE, FROM(0), .grid = {1, -1, 0, 255});
}

static void test_stages(void) {
    start_graph("stages");
    rdl_graph *made = NULL;
    size_t size;
    EXPECT_INVALID(rdl_graph_prepare(graph, NULL, &made), "no output");
    EXPECT_INVALID(rdl_graph_prepare(NULL, NULL, &made), "NULL");
    EXPECT_INVALID(rdl_graph_convert(graph, NULL, &made), "a prepared graph, not a float one");
    EXPECT_INVALID(rdl_graph_node(graph, 1, NODE(INPUT, .rank = 0)), "no node 1");
    output(0);
    prepare(false);
    REFUSED("a float graph, not a prepared one", RELU, FROM(0));
    EXPECT_INVALID(rdl_graph_prepare(graph, NULL, &made), "a float graph");
    EXPECT_INVALID(rdl_graph_save(graph, NULL, 0, &size), "a converted graph");
    EXPECT(!made);
}

int main(void) {
    test_shapes();
    test_nodes_are_copied_without_stray_fields();
    test_refused_structure();
    test_refused_shapes();
    test_refused_numbers();
    test_stages();
    rdl_graph_free(graph);
    return 0;
}

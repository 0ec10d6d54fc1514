/* Short ways to write graphs in tests. Each adds to `graph` and returns the node's number. */
#ifndef RDL_TESTS_GRAPH_BUILDING_H
#define RDL_TESTS_GRAPH_BUILDING_H

#include "support.h"

#define FLOATS(...) ((const float[]){__VA_ARGS__})
#define FROM(...)                                                                                  \
    .inputs = (const int32_t[]){__VA_ARGS__},                                                      \
    .input_count = sizeof((int32_t[]){__VA_ARGS__}) / sizeof(int32_t)
#define NODE(op_, ...)                                                                             \
    (&(rdl_node){.struct_size = sizeof(rdl_node), .op = RDL_OP_##op_, __VA_ARGS__})
#define ADD(...) add_node(NODE(__VA_ARGS__))

static rdl_graph *graph;

static inline int32_t add_node(const rdl_node *node) {
    int32_t index = -1;
    EXPECT_OK(rdl_graph_add(graph, node, &index));
    return index;
}

/* A new graph whose node 0 is an input of shape [1, 2, 4]. */
static inline int32_t start_graph(const char *name) {
    set_case(name);
    rdl_graph_free(graph);
    EXPECT_OK(rdl_graph_create(&graph));
    return ADD(INPUT, .name = "x", .rank = 3, .shape = {1, 2, 4});
}

static inline int32_t unary(rdl_operator op, int32_t x) {
    return add_node(
        &(rdl_node){.struct_size = sizeof(rdl_node), .op = op, .input_count = 1, .inputs = &x});
}

static inline int32_t relu(int32_t x) { return unary(RDL_OP_RELU, x); }
static inline int32_t output(int32_t x) { return unary(RDL_OP_OUTPUT, x); }
static inline int32_t sum(int32_t a, int32_t b) { return ADD(ADD, FROM(a, b)); }
static inline int32_t pool(int32_t x) { return ADD(MAX_POOL, FROM(x), .window = {1}); }
static inline int32_t concat(int32_t a, int32_t b) { return ADD(CONCAT, FROM(a, b), .axis = 2); }

static inline int32_t conv(int32_t x) {
    return ADD(CONVOLUTION, FROM(x), .name = "conv", .channels = 2, .window = {1},
               .weights = FLOATS(1, -2, 3, 4), .bias = FLOATS(5, 6));
}

static inline rdl_grid signed_grid(float scale) { return (rdl_grid){scale, 0, -127, 127}; }
static inline rdl_grid unsigned_grid(float scale) { return (rdl_grid){scale, 0, 0, 255}; }

static inline int32_t fake(int32_t x, rdl_grid grid) {
    return ADD(FAKE_QUANTIZE, FROM(x), .grid = grid);
}

static inline bool same_grid(rdl_grid a, rdl_grid b) { return same_bytes(&a, &b, sizeof a); }

static inline int32_t size_of(const rdl_graph *of) {
    int32_t count = 0;
    EXPECT_OK(rdl_graph_node_count(of, &count));
    return count;
}

static inline rdl_node node_at(const rdl_graph *of, int32_t index) {
    rdl_node node = {.struct_size = sizeof node};
    EXPECT_OK(rdl_graph_node(of, index, &node));
    return node;
}

static inline void replace_graph(rdl_graph *by) {
    rdl_graph_free(graph);
    graph = by;
}

static inline void prepare(bool keep_grids) {
    rdl_graph *made = NULL;
    const rdl_graph_options options = {sizeof options, keep_grids};
    EXPECT_OK(rdl_graph_prepare(graph, &options, &made));
    replace_graph(made);
}

static inline void convert(const rdl_range *ranges) {
    rdl_graph *made = NULL;
    EXPECT_OK(rdl_graph_convert(graph, ranges, &made));
    replace_graph(made);
}

/* One sample through a graph with one input. */
static inline rdl_status try_run(const rdl_graph *converted, const float *x,
                                 float *const *outputs) {
    rdl_runner *runner = NULL;
    EXPECT_OK(rdl_runner_create(NULL, converted, &runner));
    const rdl_run run = {.struct_size = sizeof run, .batch = 1, .inputs = &x, .outputs = outputs};
    const rdl_status status = rdl_runner_run(runner, &run);
    rdl_runner_free(runner);
    return status;
}

static inline void run_once(const rdl_graph *converted, const float *x, float *const *outputs) {
    EXPECT_OK(try_run(converted, x, outputs));
}

#endif

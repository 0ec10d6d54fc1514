/* Each pass alone, and then in their order. */
#include <stdio.h>

#include "graph/passes/passes.h"
#include "graph_building.h"

#define EXPECT_GRAPH(text) EXPECT_TEXT(outline(), text)
#define EXPECT_FLOATS(actual, ...)                                                                 \
    EXPECT(same_bytes(actual, FLOATS(__VA_ARGS__), sizeof((float[]){__VA_ARGS__})))

/* Each node as operator(inputs), then any +function, @scale, and ! if it cannot be negative. */
static const char *outline(void) {
    static char text[1024];
    size_t used = 0;
#define PRINT(...) used += (size_t)snprintf(text + used, sizeof text - used, __VA_ARGS__)
    for (int32_t index = 0; index < size_of(graph); index++) {
        const rdl_node node = node_at(graph, index);
        PRINT("%s%.4s", index ? " " : "", rdl_operator_name(node.op));
        for (int i = 0; i < node.input_count; i++)
            PRINT("%c%d%s", i ? ',' : '(', node.inputs[i], i + 1 == node.input_count ? ")" : "");
        if (node.function) PRINT("+%s", node.function == RDL_FUNCTION_RELU ? "relu" : "relu6");
        if (node.grid.scale != 0) PRINT("@%g", (double)node.grid.scale);
        if (node.non_negative) PRINT("!");
    }
    return text;
}

static rdl_draft draft;

static void begin(void) { EXPECT_OK(rdl_draft_start(graph, &draft)); }

static void finish(void) {
    rdl_graph *made = NULL;
    EXPECT_OK(rdl_graph_create(&made));
    EXPECT_OK(rdl_draft_finish(&draft, made));
    rdl_heap_free(&draft.heap);
    replace_graph(made);
}

static void apply(rdl_rule *rule) {
    begin();
    EXPECT_OK(rdl_draft_sweep(&draft, rule));
    finish();
}

/* Gives a node a grid, as gathering would. */
static int32_t on(float scale, int32_t node) {
    graph->nodes[node].grid = signed_grid(scale);
    return node;
}

/* k is 2 and -0.5. */
static int32_t norm(int32_t x) {
    return ADD(BATCH_NORM, FROM(x), .weights = FLOATS(4, -2), .bias = FLOATS(1, 2),
               .mean = FLOATS(3, 10), .variance = FLOATS(3, 15), .epsilon = 1);
}

static void test_dead_nodes(void) {
    const int32_t y = conv(start_graph("dead nodes"));
    relu(relu(y));
    ADD(INPUT, .rank = 2, .shape = {1, 1});
    output(norm(y));
    apply(rdl_fold_batch_norm);
    EXPECT_GRAPH("inpu inpu conv(0) outp(2)");
}

static void test_batch_norm(void) {
    start_graph("batch norm");
    output(norm(ADD(CONVOLUTION, FROM(0), .channels = 2, .window = {1}, .bias = FLOATS(5, 6),
                    .weights = FLOATS(1, -2, 3, 4), .weight_scales = FLOATS(1, 3))));
    apply(rdl_fold_batch_norm);
    EXPECT_GRAPH("inpu conv(0) outp(1)");
    const rdl_node node = node_at(graph, 1);
    EXPECT_FLOATS(node.weights, 2, -4, -1.5f, -2);
    EXPECT_FLOATS(node.bias, 5, 4);
    EXPECT_FLOATS(node.weight_scales, 2, 1.5f);
    EXPECT(node.origin == 2 && node.fused_count == 2 && node.fused[0] == 1 && node.fused[1] == 2);

    const int32_t shared = conv(start_graph("batch norm of a value that is read elsewhere"));
    output(sum(norm(shared), shared));
    apply(rdl_fold_batch_norm);
    EXPECT_GRAPH("inpu conv(0) conv(1) add(2,1) outp(3)");
    EXPECT_FLOATS(node_at(graph, 1).weights, 1, -2, 3, 4);
    EXPECT_FLOATS(node_at(graph, 2).weights, 2, -0.5f);
    EXPECT_FLOATS(node_at(graph, 2).bias, -5, 7);
    EXPECT(node_at(graph, 2).groups == 2 && node_at(graph, 2).fused_count == 1);

    start_graph("batch norm across a linear node's channels");
    output(norm(ADD(LINEAR, FROM(0), .channels = 2, .weights = FLOATS(1, 2, 3, 4, 5, 6, 7, 8))));
    apply(rdl_fold_batch_norm);
    EXPECT_GRAPH("inpu line(0) conv(1) outp(2)");

    output(ADD(BATCH_NORM, FROM(conv(start_graph("overflow"))), .name = "bn", .mean = FLOATS(0, 0),
               .weights = FLOATS(1, 3e38f), .variance = FLOATS(1, 1)));
    rdl_graph *made = NULL;
    EXPECT_INVALID(rdl_graph_prepare(graph, NULL, &made),
                   "node 2 (batch_norm 'bn'): folding it overflows the weights of channel 1");
}

static void test_bias(void) {
    output(ADD(BIAS, FROM(conv(start_graph("bias"))), .axis = 1, .bias = FLOATS(10, 20)));
    apply(rdl_fuse_bias);
    EXPECT_GRAPH("inpu conv(0) outp(1)");
    EXPECT_FLOATS(node_at(graph, 1).bias, 15, 26);

    output(ADD(BIAS, FROM(conv(start_graph("last axis"))), .axis = 2, .bias = FLOATS(1, 2, 3, 4)));
    apply(rdl_fuse_bias);
    EXPECT_GRAPH("inpu conv(0) resh(1) conv(2) resh(3) outp(4)");
    EXPECT_FLOATS(node_at(graph, 3).bias, 1, 2, 3, 4, 1, 2, 3, 4);
    EXPECT(node_at(graph, 3).fused[0] == 2 && node_at(graph, 4).fused_count == 0);
    EXPECT(node_at(graph, 4).origin == 2 && node_at(graph, 4).shape[2] == 4);
}

static void test_residual(void) {
    const int32_t early = conv(start_graph("a residual that is made after the convolution"));
    output(sum(relu(0), early));
    apply(rdl_fuse_residual);
    EXPECT_GRAPH("inpu relu(0) conv(0,1) outp(2)");

    const int32_t twice = conv(start_graph("both terms"));
    output(sum(twice, twice));
    apply(rdl_fuse_residual);
    EXPECT_GRAPH("inpu conv(0) add(1,1) outp(2)");

    output(sum(sum(conv(start_graph("one residual only")), 0), 0));
    apply(rdl_fuse_residual);
    EXPECT_GRAPH("inpu conv(0,0) add(1,0) outp(2)");

    const int32_t mean = unary(RDL_OP_GLOBAL_POOL, start_graph("repeated term"));
    output(sum(conv(0), mean));
    apply(rdl_fuse_residual);
    EXPECT_GRAPH("inpu glob(0) conv(0) add(2,1) outp(3)");
}

static void test_activation(void) {
    output(relu(unary(RDL_OP_RELU6, conv(start_graph("activation")))));
    apply(rdl_fuse_activation);
    EXPECT_GRAPH("inpu conv(0)+relu6 relu(1) outp(2)");

    const int32_t shared = conv(start_graph("read elsewhere"));
    output(relu(sum(shared, relu(shared))));
    apply(rdl_fuse_activation);
    EXPECT_GRAPH("inpu conv(0) relu(1) add(1,2)+relu outp(3)");

    int32_t x = on(1, relu(conv(start_graph("grids"))));
    x = relu(on(2, conv(x)));
    output(on(4, relu(on(3, conv(x)))));
    apply(rdl_fuse_activation);
    EXPECT_GRAPH("inpu conv(0)+relu@1 conv(1)+relu@2 conv(2)@3 relu(3)@4 outp(4)");
}

static void test_sign(void) {
    const int32_t positive = pool(relu(start_graph("sign")));
    const int32_t x = ADD(SCALE, FROM(sum(positive, positive)), .factor = 2);
    output(concat(positive, ADD(SCALE, FROM(x), .factor = -2)));
    output(conv(fake(0, (rdl_grid){1, -128, -128, 127})));
    apply(rdl_infer_sign);
    EXPECT_GRAPH("inpu relu(0)! max_(1)! add(2,2)! scal(3)! scal(4) conc(2,5) outp(6) "
                 "fake(0)@1! conv(8) outp(9)");
}

static void gather(void) {
    begin();
    rdl_gather_grids(&draft);
    finish();
}

static void test_gather(void) {
    output(fake(pool(conv(fake(start_graph("gather"), signed_grid(1)))), signed_grid(2)));
    gather();
    EXPECT_GRAPH("inpu@1 quan(0)@1 conv(1)@2 max_(2) requ(3)@2 outp(4)");

    int32_t x = conv(start_graph("the wider of two grids"));
    output(fake(x, signed_grid(3)));
    output(fake(x, signed_grid(2)));
    gather();
    EXPECT_GRAPH("inpu conv(0)@3 requ(1)@3 outp(2) requ(1)@2 outp(4)");

    x = conv(start_graph("a grid that is also a ReLU must not clip another reader's values"));
    output(sum(x, fake(x, unsigned_grid(127))));
    gather();
    EXPECT(same_grid(node_at(graph, 1).grid, signed_grid(255)));

    x = relu(fake(conv(start_graph("a ReLU of codes is left to keep its grid")), signed_grid(1)));
    output(fake(x, signed_grid(2)));
    output(fake(x, signed_grid(3)));
    gather();
    EXPECT_GRAPH("inpu conv(0)@1 requ(1)@1 relu(2) requ(3)@2 outp(4) requ(3)@3 outp(6)");

    x = conv(start_graph("the grid of a part says nothing of the rest"));
    output(fake(ADD(SLICE, FROM(x), .axis = 1, .stop = 1, .step = 1), signed_grid(1)));
    output(x);
    gather();
    EXPECT_GRAPH("inpu conv(0) slic(1) requ(2)@1 outp(3) outp(1)");
}

static void test_squash(void) {
    const int32_t x = fake(on(1, conv(start_graph("squash"))), signed_grid(1));
    output(fake(fake(fake(x, signed_grid(2)), signed_grid(2)), unsigned_grid(2)));
    apply(rdl_squash);
    EXPECT_GRAPH("inpu conv(0)@1 fake(1)@2 fake(2)@2 outp(3)");
}

static void test_propagate(void) {
    const int32_t x = pool(on(1, start_graph("propagate")));
    output(conv(unary(RDL_OP_GLOBAL_POOL, concat(x, on(2, conv(0))))));
    apply(rdl_propagate_grid);
    EXPECT_GRAPH("inpu@1 max_(0)@1 conv(0)@2 requ(1)@2 conc(3,2)@2 glob(4)@2 conv(5) outp(6)");

    output(concat(0, conv(on(1, start_graph("a concat that needs calibration")))));
    apply(rdl_propagate_grid);
    EXPECT_GRAPH("inpu@1 conv(0) requ(0) conc(2,1) outp(3)");
}

static void test_classes(void) {
    const int32_t a = pool(relu(start_graph("classes"))), b = relu(0);
    output(concat(pool(conv(0)), a));
    output(pool(b));
    begin();
    EXPECT_OK(rdl_draft_sweep(&draft, rdl_infer_sign));
    rdl_find_classes(&draft);
    finish();
    EXPECT_GRAPH(
        "inpu relu(0) max_(1) relu(0)! conv(0) max_(4) conc(5,2) outp(6) max_(3)! outp(8)!");
    const int32_t leaders[] = {0, 1, 1, 3, 1, 1, 1, 7, 3, 9};
    for (int32_t i = 0; i < size_of(graph); i++)
        EXPECT(node_at(graph, i).leader == leaders[i]);
}

static void test_unsigned(void) {
    const rdl_grid shifted = {255, 3, -128, 127};
    int32_t x = fake(start_graph("unsigned"), signed_grid(255));
    x = fake(fake(relu(x), signed_grid(255)), unsigned_grid(255));
    output(fake(x, shifted));
    apply(rdl_infer_sign);
    for (int round = 0; round < 2; round++) {
        apply(rdl_make_unsigned);
        EXPECT(same_grid(node_at(graph, 1).grid, signed_grid(255)));
        EXPECT(same_grid(node_at(graph, 3).grid, unsigned_grid(127)));
        EXPECT(same_grid(node_at(graph, 4).grid, unsigned_grid(255)));
        EXPECT(same_grid(node_at(graph, 5).grid, shifted));
    }
}

static void test_in_order(void) {
    int32_t x = ADD(BIAS, FROM(conv(start_graph("block"))), .axis = 1, .bias = FLOATS(1, 1));
    output(pool(relu(sum(0, ADD(BIAS, FROM(norm(x)), .axis = 1, .bias = FLOATS(1, 1))))));
    prepare(false);
    EXPECT_GRAPH("inpu conv(0,0)+relu! max_(1)! outp(2)!");
    EXPECT_FLOATS(node_at(graph, 1).bias, 8, 4.5f);
    EXPECT(node_at(graph, 1).origin == 6 && node_at(graph, 1).fused_count == 6);
    EXPECT_TEXT(node_at(graph, 1).name, "conv");

    for (int keep = 0; keep < 2; keep++) {
        const rdl_grid a = signed_grid(255), b = signed_grid(510);
        x = fake(relu(fake(conv(fake(start_graph("QDQ"), a)), a)), a);
        x = fake(pool(x), a);
        output(fake(concat(x, fake(conv(x), b)), b));
        prepare(keep);
        EXPECT_GRAPH(keep ? "inpu@255 conv(0)+relu@255! max_(1)@255! conv(2)@510 requ(2)@510 "
                            "conc(4,3)@510 outp(5)"
                          : "inpu@255 conv(0)+relu@127! max_(1)@127! conv(2)@510 requ(2)@510 "
                            "conc(4,3)@510 outp(5)");
    }

    x = fake(conv(start_graph("a grid before a sum clips, so it stays")), unsigned_grid(1));
    output(sum(x, 0));
    prepare(false);
    EXPECT_GRAPH("inpu conv(0)@1! add(1,0) outp(2)");

    x = fake(relu(start_graph("grids that become one")), signed_grid(255));
    output(fake(x, unsigned_grid(127)));
    prepare(false);
    EXPECT_GRAPH("inpu relu(0)@127! outp(1)!");
}

int main(void) {
    test_dead_nodes();
    test_batch_norm();
    test_bias();
    test_residual();
    test_activation();
    test_sign();
    test_gather();
    test_squash();
    test_propagate();
    test_classes();
    test_unsigned();
    test_in_order();
    rdl_graph_free(graph);
    return 0;
}

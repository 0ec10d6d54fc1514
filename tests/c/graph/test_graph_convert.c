/* The numbers of a converted graph. */
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "fenced.h"
#include "graph_building.h"

#define RANGES(...) ((const rdl_range[]){__VA_ARGS__})
#define NO_RANGE                                                                                   \
    { NAN, NAN }

static rdl_status try_convert(const rdl_range *ranges) {
    rdl_graph *made = NULL;
    const rdl_status status = rdl_graph_convert(graph, ranges, &made);
    EXPECT((status == RDL_OK) == (made != NULL));
    rdl_graph_free(made);
    return status;
}

static void test_ranges(void) {
    output(pool(unary(RDL_OP_RELU6, conv(start_graph("ranges")))));
    ADD(INPUT, .name = "unread", .rank = 2, .shape = {1, 1});
    prepare(false);
    EXPECT_INVALID(try_convert(NULL), "node 0 (input 'x'): it has neither a grid nor a range");
    EXPECT_INVALID(try_convert(RANGES({0, 1}, {2, 1}, NO_RANGE, NO_RANGE, NO_RANGE)), "2 to 1");
    EXPECT_INVALID(try_convert(RANGES({0, NAN}, {0, 1}, NO_RANGE, NO_RANGE, NO_RANGE)), "finite");
    convert(RANGES({-254, 3}, {0, 1}, {0, 63.75f}, NO_RANGE, NO_RANGE));
    const rdl_node node = node_at(graph, 2);
    EXPECT(node_at(graph, 0).grid.scale == 0 && node_at(graph, 1).op == RDL_OP_QUANTIZE);
    EXPECT(same_grid(node_at(graph, 1).grid, signed_grid(2)));
    EXPECT(same_grid(node.grid, unsigned_grid(0.25f)) && node.low == 0 && node.high == 24);
    EXPECT(node_at(graph, 3).leader == 2 && node_at(graph, 3).high == 255);
    EXPECT(same_bytes(node.weight_codes, (int8_t[]){64, -127, 95, 127}, 4) && !node.weights);
    EXPECT(node.weight_scales[0] == 2.f / 127 && node.multipliers[0] == 16.f / 127);
    EXPECT(node.bias_codes[0] == 159 && node.bias_codes[1] == 95);
    EXPECT(same_grid(node_at(graph, 7).grid, signed_grid(1.f / 127)));
}

/* From an input of scale 1. */
static rdl_node convert_linear(const float *weights, float bias, const float *scale) {
    start_graph("weights");
    output(ADD(LINEAR, FROM(0), .channels = 1, .weights = weights, .bias = &bias,
               .weight_scales = scale));
    prepare(false);
    convert(RANGES({-127, 127}, {0, 1e-30f}, NO_RANGE));
    return node_at(graph, 2);
}

static void test_weights(void) {
    rdl_node node = convert_linear(FLOATS(-300, 300, 0.5f, 1.5f), 2.5f, FLOATS(1));
    EXPECT(same_bytes(node.weight_codes, (int8_t[]){-128, 127, 0, 2}, 4) && *node.bias_codes == 2);
    EXPECT(node.grid.scale == 0x1p-60f);

    /* The weights take 255 * 128 of the bound, exactly what the larger bias leaves. */
    const float weights[] = {127, -1, 0, 0};
    node = convert_linear(weights, 0x1p31f - 256 * 128, NULL);
    EXPECT(*node.weight_scales == 1 && *node.bias_codes == INT32_MAX - 32767);
    node = convert_linear(weights, -(0x1p31f - 255 * 128), NULL);
    EXPECT(*node.weight_scales == 2 && *node.weight_codes == 64);
    EXPECT(*node.bias_codes == -(1 << 30) + 255 * 64);

    node = convert_linear(FLOATS(0, 0, 0, 0), 1, NULL);
    EXPECT(*node.weight_scales == 0x1p-30f && *node.bias_codes == 1 << 30);
    node = convert_linear(weights, 0, FLOATS(1e30f));
    EXPECT(*node.multipliers == 0x1p64f);

    output(ADD(LINEAR, FROM(start_graph("huge bias")), .channels = 1, .weights = weights,
               .bias = FLOATS(3e38f)));
    prepare(false);
    EXPECT_INVALID(try_convert(RANGES({0, 1e-30f}, {0, 1}, NO_RANGE)), "no int32 holds");
}

/* Whole weights under a scale of 1 are their own codes. */
static void test_reading_weights(int64_t inputs, int64_t channels, int64_t groups, int64_t window) {
    enum { MOST = 40000 };
    static float weights[MOST], scales[MOST];
    static int8_t wanted[MOST], codes[MOST + 1];
    const size_t count = (size_t)(channels * inputs / groups * window);
    uint64_t seed = 1;
    for (size_t i = 0; i < count; i++) {
        weights[i] = wanted[i] = (int8_t)((int)(next_random(&seed) % 256) - 128);
        scales[i] = 1;
    }
    start_graph("reading weights");
    const int32_t x = ADD(INPUT, .rank = 3, .shape = {1, inputs, window});
    output(ADD(CONVOLUTION, FROM(x), .channels = channels, .groups = groups, .window = {window},
               .weights = weights, .weight_scales = scales));
    prepare(false);
    convert(RANGES({0, 1}, {0, 1}, {0, 1}, NO_RANGE));

    rdl_node node = {.struct_size = sizeof node};
    EXPECT_OK(rdl_graph_outline(graph, 4, &node));
    EXPECT(node.bias_codes && !node.weight_codes);
    memset(codes, UNTOUCHED, sizeof codes);
    EXPECT_INVALID(rdl_graph_weight_codes(graph, 4, codes, count - 1), "capacity is");
    EXPECT_INVALID(rdl_graph_weight_codes(graph, 4, NULL, count), "NULL");
    EXPECT_INVALID(rdl_graph_weight_codes(graph, 3, codes, count), "node 3 has no int8 weights");
    EXPECT_INVALID(rdl_graph_weight_codes(graph, 99, codes, count), "no node 99");
    EXPECT_OK(rdl_graph_weight_codes(graph, 4, codes, count));
    EXPECT(same_bytes(codes, wanted, count) && (uint8_t)codes[count] == UNTOUCHED);
    node = node_at(graph, 4);
    EXPECT(same_bytes(node.weight_codes, wanted, count));
    EXPECT(node_at(graph, 4).weight_codes == node.weight_codes);
}

static bool root(void *user, float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = sqrtf(values[i]);
    return user == NULL;
}

static void prepare_root(rdl_grid from, void *user) {
    const int32_t x = fake(start_graph("table"), from);
    output(fake(ADD(TABLE, FROM(x), .evaluate = root, .user = user), (rdl_grid){1, -9, -128, 5}));
    prepare(false);
}

static void test_table(void) {
    prepare_root((rdl_grid){4, -100, -100, 127}, NULL);
    convert(NULL);
    const uint8_t *table = node_at(graph, 2).table;
    EXPECT((int8_t)table[256 - 100] == -9 && (int8_t)table[256 - 91] == -3 && table[127] == 5);
    prepare_root(signed_grid(1), NULL);
    EXPECT_FAILS(try_convert(NULL), RDL_UNREPRESENTABLE, "NaN for -127");
    prepare_root(unsigned_grid(1), &graph);
    EXPECT_INVALID(try_convert(NULL), "its function failed");
}

/* Nothing below the threshold is clipped, and the steps are half the size. */
static void test_unsigned_rule(void) {
    const float x[8] = {-5, 0, 127, 128, 255 * 126, 255 * 127, 1e6f, 254};
    const float kept[8] = {0, 0, 0, 255, 255 * 126, 255 * 127, 255 * 127, 255};
    const float used[8] = {0, 0, 127, 127, 127 * 253, 127 * 255, 127 * 255, 254};
    for (int keep = 0; keep < 2; keep++) {
        set_case("unsigned rule");
        replace_graph(NULL);
        EXPECT_OK(rdl_graph_create(&graph));
        ADD(INPUT, .rank = 2, .shape = {1, 8}, .non_negative = true);
        output(fake(relu(fake(0, signed_grid(255))), signed_grid(255)));
        prepare(keep);
        convert(NULL);
        float y[8];
        run_once(graph, x, (float *[]){y});
        EXPECT(same_bytes(y, keep ? kept : used, sizeof y));
    }
}

enum { STEPS = 12, VALUES = 8 };

/* A random fake-quantized network, built and worked out together. Scales are powers of two, so its
 * float arithmetic is exact. */
typedef struct network {
    uint64_t random;
    float values[4 * STEPS + 8][VALUES];
} network;

static int32_t add_fake(network *n, int32_t x) {
    static const rdl_grid grids[] = {{1, 0, -127, 127}, {1, 0, 0, 255},    {0.5f, 0, -128, 127},
                                     {2, 100, 0, 255},  {1, -9, -20, 127}, {4, -128, -128, 127}};
    const rdl_grid g = grids[next_random(&n->random) % COUNT(grids)];
    const int32_t y = fake(x, g);
    for (int i = 0; i < VALUES; i++) {
        const float code = rintf(n->values[x][i] / g.scale) + (float)g.zero_point;
        n->values[y][i] =
            (fminf(fmaxf(code, (float)g.min), (float)g.max) - (float)g.zero_point) * g.scale;
    }
    return y;
}

static int32_t add_random_step(network *n, int32_t a, int32_t b) {
    const uint32_t kind = next_random(&n->random) % 5;
    const float *x = n->values[a], *z = n->values[b];
    int32_t y = kind == 0   ? relu(a)
                : kind == 1 ? pool(a)
                : kind == 2 ? ADD(SLICE, FROM(concat(a, b)), .axis = 2, .stop = 8, .step = 2)
                : kind == 3
                    ? sum(a, b)
                    : ADD(CONVOLUTION, FROM(a), .channels = 2, .groups = 2, .window = {1},
                          .weights = FLOATS(-1.25f, 0.75f), .weight_scales = FLOATS(0.25f, 0.25f));
    for (int i = 0; i < VALUES; i++) {
        const float results[] = {fmaxf(x[i], 0), x[i], (i & 2 ? z : x)[(i & 4) + 2 * (i & 1)],
                                 x[i] + z[i], x[i] * (i < 4 ? -1.25f : 0.75f)};
        n->values[y][i] = results[kind];
    }
    for (uint32_t fakes = next_random(&n->random) % 2 + (kind >= 2); fakes > 0; fakes--)
        y = add_fake(n, y);
    return y;
}

static void test_kept_grids_give_the_trained_model(void) {
    for (uint64_t seed = 0; seed < 2000; seed++) {
        network n = {.random = seed};
        start_graph("random QDQ");
        for (int i = 0; i < VALUES; i++)
            n.values[0][i] = (float)(next_random(&n.random) % 2400) / 8 - 150;
        int32_t tensors[STEPS] = {add_fake(&n, 0), add_fake(&n, 0)};
        for (uint32_t i = 2; i < STEPS; i++) {
            const int32_t a = tensors[i - 1 - next_random(&n.random) % 2];
            tensors[i] = add_random_step(&n, a, tensors[next_random(&n.random) % i]);
        }
        const int32_t ends[] = {tensors[STEPS - 1], tensors[next_random(&n.random) % STEPS]};
        output(ends[0]);
        output(ends[1]);
        prepare(true);
        convert(NULL);
        float y[2][VALUES];
        run_once(graph, n.values[0], (float *[]){y[0], y[1]});
        for (int i = 0; i < 2 * VALUES; i++)
            EXPECT(y[i / VALUES][i % VALUES] == n.values[ends[i / VALUES]][i % VALUES]);
    }
}

static size_t bytes_under(int rounding_mode, bool flush, uint8_t *bytes, size_t capacity) {
    const int32_t y = conv(start_graph("float environment"));
    set_float_controls(rounding_mode, flush);
    const int32_t z = ADD(BATCH_NORM, FROM(y), .weights = FLOATS(0.7f, 1e-20f),
                          .mean = FLOATS(0.1f, 0), .variance = FLOATS(3, 1e-40f));
    output(fake(unary(RDL_OP_RELU6, z), signed_grid(0.3f)));
    prepare(false);
    convert(RANGES({-0.9f, 1.1f}, NO_RANGE, NO_RANGE));
    size_t size = 0;
    EXPECT_OK(rdl_graph_save(graph, bytes, capacity, &size));
    EXPECT(has_float_controls(rounding_mode, flush));
    set_float_controls(FE_TONEAREST, false);
    return size;
}

static void test_float_environment(void) {
    uint8_t plain[1024], odd[1024];
    const size_t size = bytes_under(FE_TONEAREST, false, plain, sizeof plain);
    EXPECT(bytes_under(FE_UPWARD, true, odd, sizeof odd) == size && same_bytes(plain, odd, size));
    EXPECT(bytes_under(FE_DOWNWARD, true, odd, sizeof odd) == size && same_bytes(plain, odd, size));
}

/* Long chains of fused nodes, of removed ones, of one class, and of outputs. */
static void test_node_limit(void) {
    const int32_t part = RDL_GRAPH_MAX_NODES / 4;
    int32_t x = conv(fake(start_graph("node limit"), signed_grid(1)));
    while (x < part)
        x = ADD(BIAS, FROM(x), .axis = 1, .bias = FLOATS(1, 0));
    while (x < 2 * part)
        x = fake(x, signed_grid(1));
    while (x < 3 * part)
        x = pool(x);
    while (size_of(graph) < RDL_GRAPH_MAX_NODES)
        output(x);
    EXPECT_INVALID(rdl_graph_add(graph, NODE(OUTPUT, FROM(x)), NULL), "at most 65536 nodes");
    prepare(false);
    EXPECT(node_at(graph, 1).fused_count == part - 1 && node_at(graph, part + 1).leader == 1);
    convert(NULL);
    EXPECT(size_of(graph) == 3 * part + 1);
}

int main(void) {
    test_ranges();
    test_weights();
    test_reading_weights(2051, 3, 1, 3);
    test_reading_weights(21, 51, 3, 5);
    test_reading_weights(19, 19, 19, 9);
    test_reading_weights(37, 33, 1, 1);
    test_table();
    test_unsigned_rule();
    test_kept_grids_give_the_trained_model();
    test_float_environment();
    test_node_limit();
    rdl_graph_free(graph);
    return 0;
}

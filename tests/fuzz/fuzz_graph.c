/* The builder on any nodes; then the passes, conversion, the file and a run. */
#include <math.h>

#include "converted.h"
#include "graph/operator.h"
#include "random_graph.h"

enum { MOST_WEIGHTS = 1 << 14 };

static bool evaluate(void *user, float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = *(const float *)user * table_function(values[i]);
    return true;
}

static float *take_floats(int64_t count, float low) {
    float *values = block((size_t)count * sizeof *values);
    builder b = {.seed = take_bits(1)};
    const float scale = rarely_wild_float(1);
    for (int64_t i = 0; i < count; i++)
        values[i] = scale * draw_real(&b, low, 1);
    if (count > 0) values[take(0, count - 1)] = rarely_wild_float(1);
    return values;
}

static void take_window(rdl_node *node) {
    for (int axis = 0; axis < 2; axis++) {
        node->window[axis] = rarely_wild(take(1, 3));
        if (!one_in(2)) continue;
        node->stride[axis] = rarely_wild(take(0, 3));
        node->dilation[axis] = rarely_wild(take(0, 2));
        node->pad_before[axis] = rarely_wild(take(0, 2));
        node->pad_after[axis] = rarely_wild(take(0, 2));
    }
    node->count_padding = one_in(2);
}

static void take_shape(rdl_node *node, const rdl_node *x) {
    static const int ranks[] = {4, 3, 4, 2, 4, 3, 5, 6};
    node->rank = node->op == RDL_OP_RESIZE ? x->rank : TAKE_FROM(ranks);
    int64_t rest = sample_size(x);
    node->shape[0] = 1;
    for (int axis = 1; axis < node->rank; axis++) {
        int64_t size = take(0, node->rank > 4 ? 2 : axis == 1 ? 35 : 8);
        size = size == 0 ? 4 : size;
        if (node->op == RDL_OP_RESIZE && axis == 1) size = x->shape[1];
        if (node->op == RDL_OP_RESHAPE) {
            size = axis == node->rank - 1 ? rest : rest % size == 0 ? size : 1;
            rest /= size;
        }
        node->shape[axis] = rarely_wild(size);
    }
    node->rank = (int32_t)rarely_wild(node->rank);
}

/* Arrays have the sizes that the header asks for. Returns false if those are too large. */
static bool take_arrays(rdl_node *node, const rdl_node *x) {
    double channels = (double)x->shape[node->axis > 0 && node->axis < x->rank ? node->axis : 0];
    double depth = 1;
    if (node->op == RDL_OP_BATCH_NORM) channels = (double)x->shape[1];
    if (node->op == RDL_OP_LINEAR) depth = (double)x->shape[x->rank - 1];
    if (node->op == RDL_OP_CONVOLUTION) {
        node->groups = rarely_wild((int64_t[]){0, x->shape[1], 1, 2}[take(0, 3)]);
        take_window(node);
        depth = floor((double)x->shape[1] / fmax(1, (double)node->groups)) *
                (double)node->window[0] * (x->rank == 4 ? (double)node->window[1] : 1);
    }
    if (node->op == RDL_OP_LINEAR || node->op == RDL_OP_CONVOLUTION) {
        const int64_t same = x->shape[node->op == RDL_OP_LINEAR ? x->rank - 1 : 1];
        channels = (double)(node->channels = rarely_wild(one_in(2) ? take(1, 40) : same));
    }
    channels = fmax(channels, 0);
    if (channels * fmax(depth, 1) > MOST_WEIGHTS) return false;
    const int64_t count = (int64_t)channels;
    node->weights = take_floats((int64_t)(channels * fmax(depth, 0)), -1);
    node->bias = one_in(4) ? NULL : take_floats(count, -1);
    if (one_in(8)) node->weight_scales = take_floats(count, 0);
    if (node->op != RDL_OP_BATCH_NORM) return true;
    node->mean = take_floats(count, -1);
    node->variance = take_floats(count, 0);
    node->epsilon = rarely_wild_float(1e-5F);
    return true;
}

static void take_grid(rdl_node *node) {
    static const rdl_grid grids[] = {{0, 0, -127, 127}, {0, 0, 0, 255}, {0, 3, -128, 127},
                                     {0, 128, 0, 255},  {0, 0, -8, 7},  {0, 5, 3, 200}};
    node->grid = TAKE_FROM(grids);
    node->grid.scale = rarely_wild_float((float)take(1, 8) / 128);
    node->grid.zero_point = (int32_t)rarely_wild(node->grid.zero_point);
    node->grid.min = (int32_t)rarely_wild(node->grid.min);
    node->grid.max = (int32_t)rarely_wild(node->grid.max);
}

static void take_formula(rdl_node *node) {
    const int32_t count = (int32_t)take(1, 4);
    rdl_instruction *own = block((size_t)count * sizeof *own);
    for (int32_t i = 0; i < count; i++) {
        const int64_t primitive = rarely_wild(take(0, i ? RDL_PRIMITIVE_ATAN : 0));
        own[i] = (rdl_instruction){(rdl_primitive)primitive, .constant = rarely_wild_float(2)};
        if (i > 0 && primitive >= RDL_PRIMITIVE_ADD)
            own[i].operands[0] = (int32_t)rarely_wild(i - 1);
    }
    node->instructions = own;
    node->instruction_count = count;
}

static bool take_attributes(rdl_node *node, const rdl_node *x) {
    node->axis = (int32_t)rarely_wild(take(1, x->rank - 1));
    switch (node->op) {
    case RDL_OP_CONVOLUTION:
    case RDL_OP_LINEAR:
    case RDL_OP_BATCH_NORM:
    case RDL_OP_BIAS: return take_arrays(node, x);
    case RDL_OP_MAX_POOL:
    case RDL_OP_AVERAGE_POOL: take_window(node); break;
    case RDL_OP_INPUT: node->non_negative = one_in(4); /* fallthrough */
    case RDL_OP_RESHAPE:
    case RDL_OP_RESIZE: take_shape(node, x); break;
    case RDL_OP_TRANSPOSE:
        for (int axis = 1; axis < x->rank; axis++) {
            const int64_t other = take(1, axis);
            node->order[axis] = node->order[other];
            node->order[other] = (int32_t)rarely_wild(axis);
        }
        break;
    case RDL_OP_SLICE:
        node->start = rarely_wild(take(0, 2));
        node->stop = rarely_wild(x->shape[(uint32_t)node->axis % RDL_GRAPH_MAX_RANK] - take(0, 1));
        node->step = rarely_wild(take(1, 3));
        break;
    case RDL_OP_SCALE: node->factor = rarely_wild_float((float)take(-8, 8) / 4); break;
    case RDL_OP_TABLE:
        if (one_in(2)) {
            node->evaluate = evaluate;
            node->user = take_floats(1, -1);
        } else {
            take_formula(node);
        }
        node->non_negative = one_in(4);
        break;
    case RDL_OP_FAKE_QUANTIZE: take_grid(node); break;
    default: break;
    }
    return true;
}

static void add_any(rdl_graph *graph, rdl_operator op) {
    int32_t count, after, index = -1;
    EXPECT_OK(rdl_graph_node_count(graph, &count));
    rdl_node node = {sizeof node, op, .input_count = op != RDL_OP_INPUT};
    if (op == RDL_OP_ADD || op == RDL_OP_MULTIPLY) node.input_count = 2;
    if (op == RDL_OP_CONCAT || one_in(32)) node.input_count = (int32_t)take(1, 3);
    int32_t *inputs = block((size_t)node.input_count * sizeof *inputs);
    for (int32_t i = 0; i < node.input_count; i++)
        inputs[i] = (int32_t)rarely_wild(count - 1 - (count && one_in(2) ? take(0, count - 1) : 0));
    node.inputs = inputs;
    if (one_in(16)) {
        char *name = block(5);
        fill_bytes(name, 4);
        name[4] = '\0';
        node.name = name;
    }
    rdl_node x = {.rank = 2, .shape = {1, 1}};
    if (node.input_count > 0 && inputs[0] >= 0 && inputs[0] < count) x = node_of(graph, inputs[0]);
    if (!take_attributes(&node, &x)) return;
    const bool added = ACCEPTED(rdl_graph_add(graph, &node, &index));
    EXPECT_OK(rdl_graph_node_count(graph, &after));
    EXPECT(after == count + added && index == (added ? count : -1));
}

static rdl_graph *convert(const rdl_graph *prepared) {
    int32_t count;
    EXPECT_OK(rdl_graph_node_count(prepared, &count));
    rdl_range *ranges = block((size_t)count * sizeof *ranges);
    rdl_precision *precisions = block((size_t)count * sizeof *precisions);
    const int64_t most = one_in(2) ? RDL_PRECISION_FLOAT : RDL_PRECISION_INT8;
    for (int32_t i = 0; i < count; i++) {
        ranges[i].max = rarely_wild_float((float)take(1, 6));
        ranges[i].min = node_of(prepared, i).non_negative ? 0 : -ranges[i].max;
        precisions[i] = (rdl_precision)take(0, most);
        if (one_in(16)) ranges[i].min = rarely_wild_float(-1);
    }
    rdl_graph *converted = NULL;
    const rdl_conversion conversion = {sizeof conversion, precisions, NULL, one_in(2)};
    const bool accepted = ACCEPTED(
        rdl_graph_convert_mixed(prepared, one_in(64) ? NULL : ranges, &conversion, &converted));
    EXPECT(accepted == (converted != NULL));
    return converted;
}

bool try_input(void) {
    rdl_graph *graph = NULL, *prepared = NULL, *converted = NULL;
    EXPECT_OK(rdl_graph_create(&graph));
    const rdl_graph_options options = {sizeof options, one_in(2)};
    add_any(graph, RDL_OP_INPUT);
    for (int64_t nodes = take(1, 16); nodes > 0 && bytes_left() > 0; nodes--)
        add_any(graph, (rdl_operator)rarely_wild(take(RDL_OP_INPUT, rdl_last_operator())));
    for (int64_t outputs = take(1, 2); outputs > 0; outputs--)
        add_any(graph, RDL_OP_OUTPUT);
    if (ACCEPTED(rdl_graph_prepare(graph, &options, &prepared))) converted = convert(prepared);
    rdl_graph_free(graph);
    rdl_graph_free(prepared);
    if (!converted) return false;
    check_converted(converted);
    rdl_graph_free(converted);
    return true;
}

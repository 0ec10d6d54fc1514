#include "random_graph.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "graph/operator.h"

enum { LARGE = 1500 }; /* A sample of more values is not made to grow. */

builder start_graph(uint64_t seed, bool zero_points) {
    builder b = {NULL, seed, zero_points};
    EXPECT_OK(rdl_graph_create(&b.graph));
    return b;
}

int64_t draw(builder *b, int64_t low, int64_t high) {
    return low + next_random(&b->seed) % (high - low + 1);
}

float draw_real(builder *b, float low, float high) {
    return low + (high - low) * (float)(next_random(&b->seed) >> 8) * 0x1p-24F;
}

rdl_node node_of(const rdl_graph *graph, int32_t index) {
    rdl_node node = {.struct_size = sizeof node};
    EXPECT_OK(rdl_graph_node(graph, index, &node));
    return node;
}

static int32_t add_as_it_is(builder *b, rdl_node node, const int32_t *inputs, int32_t count) {
    node.struct_size = sizeof node;
    node.inputs = count ? inputs : NULL;
    node.input_count = count;
    int32_t index;
    EXPECT_OK(rdl_graph_add(b->graph, &node, &index));
    return index;
}

static int32_t add_grid(builder *b, int32_t x) {
    const int32_t min = (int32_t[]){0, 0, -128, -127, -8, 3}[draw(b, 0, 5)];
    const int32_t max = min == -8 ? 7 : min < 0 ? 127 : 255;
    const int32_t zero = (int32_t)draw(b, min, max);
    const rdl_grid grid = {draw_real(b, 3, 6) / (float)(max - min), zero, min, max};
    return add_as_it_is(b, (rdl_node){.op = RDL_OP_FAKE_QUANTIZE, .grid = grid}, &x, 1);
}

static float *draw_weights(builder *b, rdl_node *node, const rdl_node *x) {
    int64_t depth = x->shape[x->rank - 1];
    if (node->op == RDL_OP_CONVOLUTION) {
        depth = x->shape[1] / (node->groups ? node->groups : 1) * node->window[0] *
                (x->rank == 4 ? node->window[1] : 1);
    }
    const int64_t count = node->channels * depth;
    EXPECT(count + node->channels > 0);
    float *numbers = malloc((size_t)(count + node->channels) * sizeof *numbers);
    EXPECT(numbers != NULL);
    const float bound = sqrtf(3 / (float)depth);
    for (int64_t i = 0; i < count + node->channels; i++)
        numbers[i] = draw_real(b, -1, 1) * (i < count ? bound : 0.5F);
    node->weights = numbers;
    node->bias = draw(b, 0, 3) ? numbers + count : NULL;
    return numbers;
}

int32_t add_node(builder *b, rdl_node node, int32_t x, int32_t y) {
    float *numbers = NULL;
    if ((node.op == RDL_OP_CONVOLUTION || node.op == RDL_OP_LINEAR) && !node.weights) {
        const rdl_node input = node_of(b->graph, x);
        numbers = draw_weights(b, &node, &input);
    }
    const int32_t index = add_as_it_is(b, node, (int32_t[]){x, y}, (x >= 0) + (y >= 0));
    free(numbers);
    const bool grid = b->zero_points && node.op != RDL_OP_OUTPUT && draw(b, 0, 1);
    return grid ? add_grid(b, index) : index;
}

static int64_t draw_divisor(builder *b, int64_t number) {
    int64_t divisor = draw(b, 1, number);
    while (number % divisor != 0)
        divisor--;
    return divisor;
}

/* A pool keeps a value in every window. */
static void draw_window(builder *b, const rdl_node *x, rdl_node *node) {
    const bool pool = node->op != RDL_OP_CONVOLUTION, usual = draw(b, 0, 3) == 0;
    for (int a = 0; a < x->rank - 2; a++) {
        node->window[a] = usual ? 3 : draw(b, 1, 4);
        node->stride[a] = draw(b, 0, 1) && sample_size(x) < LARGE ? 1 : draw(b, 1, 3);
        node->dilation[a] = draw(b, 0, 2) ? 1 : draw(b, 2, 3);
        if (pool && node->dilation[a] > x->shape[2 + a]) node->dilation[a] = 1;
        const int64_t most = pool ? node->window[a] - 1 : draw(b, 0, 5) ? node->window[a] / 2 : 5;
        node->pad_before[a] = draw(b, 0, most);
        node->pad_after[a] = draw(b, 0, most);
        const int64_t padded = node->pad_before[a] + x->shape[2 + a] + node->pad_after[a];
        if ((node->window[a] - 1) * node->dilation[a] >= padded) {
            node->window[a] = node->dilation[a] = 1;
            if (pool) node->pad_before[a] = node->pad_after[a] = 0;
        }
    }
}

/* A convolution or a linear node, perhaps with a residual. */
static int32_t add_weighted(builder *b, int32_t x, const rdl_node *input, rdl_operator op) {
    rdl_node node = {.op = op};
    const int64_t size = input->shape[op == RDL_OP_LINEAR ? input->rank - 1 : 1];
    const int64_t most = 1 + LARGE * size / sample_size(input);
    node.channels = draw(b, 1, most < 70 ? most : 70);
    if (op == RDL_OP_CONVOLUTION) {
        draw_window(b, input, &node);
        node.groups = (int64_t[]){1, size, draw_divisor(b, size)}[draw(b, 0, 2)];
        const bool plain = node.groups == size && draw(b, 0, 2);
        node.channels = node.groups * (plain ? 1 : 1 + (node.channels - 1) / node.groups);
    }
    const int32_t y = add_node(b, node, x, -1);
    if (draw(b, 0, 2)) return y;
    return add_node(b, (rdl_node){.op = RDL_OP_ADD}, add_node(b, node, x, -1), y);
}

/* An earlier tensor of this shape but along `free_axis`, or else a new input, which may repeat. */
static int32_t find_partner(builder *b, int32_t x, const rdl_node *like, int free_axis) {
    for (int32_t other = (int32_t)draw(b, 0, x + 2); other <= x; other++) {
        const rdl_node node = node_of(b->graph, other);
        bool fits = node.rank == like->rank && node.op != RDL_OP_OUTPUT;
        for (int axis = 1; fits && axis < node.rank; axis++) {
            fits = node.shape[axis] == like->shape[axis] || axis == free_axis ||
                   (free_axis == 0 && node.shape[axis] == 1);
        }
        if (fits && (other < x || draw(b, 0, 3) == 0)) return other;
    }
    rdl_node input = {.op = RDL_OP_INPUT, .rank = like->rank, .shape = {1}};
    for (int axis = 1; axis < like->rank; axis++) {
        input.shape[axis] = like->shape[axis];
        if (free_axis == 0 && draw(b, 0, 2) == 0) {
            input.shape[axis] = like->shape[axis] == 1 && sample_size(like) < LARGE ? 3 : 1;
        }
    }
    return add_node(b, input, -1, -1);
}

static int32_t add_concat(builder *b, int32_t x, const rdl_node *input) {
    const rdl_node node = {.op = RDL_OP_CONCAT, .axis = (int32_t)draw(b, 1, input->rank - 1)};
    const int32_t count = sample_size(input) < LARGE ? (int32_t)draw(b, 2, 3) : 1;
    int32_t inputs[3] = {x};
    for (int32_t i = 1; i < count; i++)
        inputs[i] = find_partner(b, x, input, node.axis);
    return add_as_it_is(b, node, inputs, count);
}

static void draw_move(builder *b, const rdl_node *x, rdl_node *node) {
    if (node->op == RDL_OP_SLICE) {
        node->axis = (int32_t)draw(b, 1, x->rank - 1);
        node->start = draw(b, 0, x->shape[node->axis] / 3);
        node->stop = x->shape[node->axis] - draw(b, 0, x->shape[node->axis] / 3);
        node->step = draw(b, 0, 1) ? 1 : draw(b, 2, 3);
    } else if (node->op == RDL_OP_TRANSPOSE) {
        for (int axis = 1; axis < x->rank; axis++) {
            const int64_t other = draw(b, 1, axis);
            node->order[axis] = node->order[other];
            node->order[other] = axis;
        }
    } else if (node->op == RDL_OP_RESIZE) {
        node->rank = x->rank;
        memcpy(node->shape, x->shape, sizeof node->shape);
        for (int axis = 2; axis < x->rank; axis++)
            node->shape[axis] = draw(b, 1, x->shape[axis] * (sample_size(x) < LARGE ? 2 : 1));
    } else {
        node->rank = (int32_t)(draw(b, 0, 1) ? draw(b, 3, 4) : draw(b, 2, RDL_GRAPH_MAX_RANK));
        int64_t rest = sample_size(x);
        for (int axis = 0; axis < node->rank; rest /= node->shape[axis++])
            node->shape[axis] = axis == 0                ? 1
                                : axis == node->rank - 1 ? rest
                                                         : draw_divisor(b, rest);
    }
}

static bool evaluate(void *user, float *values, size_t count) {
    (void)user;
    for (size_t i = 0; i < count; i++)
        values[i] = table_function(values[i]);
    return true;
}

static bool suits(rdl_operator op, int rank) {
    if (op == RDL_OP_CONVOLUTION || op == RDL_OP_MAX_POOL || op == RDL_OP_AVERAGE_POOL)
        return rank == 3 || rank == 4;
    if (op == RDL_OP_GLOBAL_POOL || op == RDL_OP_RESIZE) return rank >= 3;
    return op != RDL_OP_BATCH_NORM && op != RDL_OP_BIAS;
}

/* Any but the ports and the four that only round, which the graphs get in other ways. */
static rdl_operator draw_operator(builder *b) {
    enum { ROUNDING = RDL_OP_REQUANTIZE - RDL_OP_FAKE_QUANTIZE + 1 };
    const int64_t op = draw(b, RDL_OP_CONVOLUTION, rdl_last_operator() - ROUNDING);
    return (rdl_operator)(op < RDL_OP_FAKE_QUANTIZE ? op : op + ROUNDING);
}

int32_t add_random(builder *b, int32_t x) {
    const rdl_node input = node_of(b->graph, x);
    rdl_node node = {0};
    do {
        node.op = draw(b, 0, 3) ? draw_operator(b) : RDL_OP_CONVOLUTION;
    } while (!suits(node.op, input.rank));
    switch (node.op) {
    case RDL_OP_CONVOLUTION:
    case RDL_OP_LINEAR: return add_weighted(b, x, &input, node.op);
    case RDL_OP_ADD:
    case RDL_OP_MULTIPLY: {
        const int32_t y = find_partner(b, x, &input, 0);
        return draw(b, 0, 1) ? add_node(b, node, x, y) : add_node(b, node, y, x);
    }
    case RDL_OP_CONCAT: return add_concat(b, x, &input);
    case RDL_OP_MAX_POOL:
    case RDL_OP_AVERAGE_POOL:
        node.count_padding = node.op == RDL_OP_AVERAGE_POOL && draw(b, 0, 1);
        draw_window(b, &input, &node);
        break;
    case RDL_OP_RESHAPE:
    case RDL_OP_TRANSPOSE:
    case RDL_OP_SLICE:
    case RDL_OP_RESIZE: draw_move(b, &input, &node); break;
    case RDL_OP_SCALE: node.factor = draw_real(b, -2, 2); break;
    case RDL_OP_TABLE: node.evaluate = evaluate; break;
    default: break;
    }
    return add_node(b, node, x, -1);
}

rdl_graph *finish_graph(builder *b) {
    rdl_graph *prepared, *converted;
    const rdl_graph_options options = {sizeof options, .keep_grids = draw(b, 0, 1)};
    EXPECT_OK(rdl_graph_prepare(b->graph, &options, &prepared));
    int32_t count;
    EXPECT_OK(rdl_graph_node_count(prepared, &count));
    rdl_range *ranges = calloc((size_t)count, sizeof *ranges);
    EXPECT(ranges != NULL);
    for (int32_t i = 0; i < count; i++) {
        /* Scales in simple ratios give many ties. */
        ranges[i].max = draw(b, 0, 1) ? (float)draw(b, 2, 4) : draw_real(b, 1.5F, 7);
        if (draw(b, 0, 59) == 0) ranges[i].max *= draw(b, 0, 1) ? 0x1p-70F : 0x1p50F;
        ranges[i].min = node_of(prepared, i).non_negative ? 0 : -ranges[i].max;
    }
    EXPECT_OK(rdl_graph_convert(prepared, ranges, &converted));
    free(ranges);
    rdl_graph_free(prepared);
    rdl_graph_free(b->graph);
    b->graph = NULL;
    return converted;
}

/* The rules of a node's name, inputs and attributes, and the shape that follows from them. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/status.h"
#include "graph/graph.h"
#include "graph/operators.h"

/* 255 times as many still fit in an int32. */
enum { MOST_IN_WINDOW = 1 << 23 };

typedef struct shape_text {
    char text[24 * RDL_GRAPH_MAX_RANK];
} shape_text;

static shape_text shape_of(const rdl_node *node) {
    shape_text s = {""};
    size_t used = 0;
    for (int axis = 0; axis < node->rank; axis++) {
        used += (size_t)snprintf(s.text + used, sizeof s.text - used, "%s%" PRId64 "%s",
                                 axis ? ", " : "[", node->shape[axis],
                                 axis + 1 == node->rank ? "]" : "");
    }
    return s;
}

/* Saturates, so that a product past the limit stays past it. Both are positive. */
static int64_t times(int64_t a, int64_t b) { return a > INT64_MAX / b ? INT64_MAX : a * b; }

int64_t rdl_node_span(const rdl_node *node, int first, int end) {
    int64_t count = 1;
    for (int axis = first; axis < end; axis++)
        count = times(count, node->shape[axis]);
    return count;
}

int64_t rdl_node_channels(const rdl_node *node) {
    if (node->op == RDL_OP_BATCH_NORM) return node->shape[1];
    return node->op == RDL_OP_BIAS ? node->shape[node->axis] : node->channels;
}

int64_t rdl_node_depth(const rdl_graph *graph, const rdl_node *node) {
    return rdl_is(node, RDL_WEIGHTED) ? rdl_weights_depth(node, rdl_input_of(graph, node, 0)) : 1;
}

int64_t rdl_weights_depth(const rdl_node *node, const rdl_node *input) {
    if (node->op == RDL_OP_LINEAR) return input->shape[input->rank - 1];
    return input->shape[1] / node->groups * node->window[0] *
           (input->rank == 4 ? node->window[1] : 1);
}

static rdl_status within(const char *what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return RDL_OK;
    return RDL_INVALID("%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, what, value,
                       least, most);
}

static bool is_utf8(const unsigned char *text) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    while (*text) {
        uint32_t point = *text++;
        if (point < 0x80) continue;
        if (point < 0xC0 || point >= 0xF8) return false;
        const int more = 1 + (point >= 0xE0) + (point >= 0xF0);
        point &= 0x3Fu >> more;
        for (int i = 0; i < more; i++) {
            if ((*text & 0xC0) != 0x80) return false;
            point = point << 6 | (*text++ & 0x3Fu);
        }
        if (point < least[more] || point > 0x10FFFF || point >> 11 == 0xD800 >> 11) return false;
    }
    return true;
}

static rdl_status check_inputs(const rdl_graph *graph, const rdl_node *node) {
    const rdl_operator_info *info = rdl_operator_info_of(node->op);
    if (info->least_inputs == info->most_inputs && node->input_count != info->most_inputs)
        return RDL_INVALID("input_count is %d, but must be %d", node->input_count,
                           info->most_inputs);
    const rdl_status status =
        within("input_count", node->input_count, info->least_inputs, info->most_inputs);
    if (status != RDL_OK) return status;
    if (node->input_count > 0 && !node->inputs) return RDL_INVALID("inputs must not be NULL");
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] < 0 || node->inputs[i] >= graph->count)
            return RDL_INVALID("input %d is node %d, but must be an earlier node", i,
                               node->inputs[i]);
        if (rdl_input_of(graph, node, i)->op == RDL_OP_OUTPUT)
            return RDL_INVALID("input %d is node %d, an output, which no node may read", i,
                               node->inputs[i]);
    }
    return RDL_OK;
}

static rdl_status check_shape(rdl_node *node) {
    const rdl_status status = within("the rank", node->rank, 2, RDL_GRAPH_MAX_RANK);
    if (status != RDL_OK) return status;
    for (int axis = 0; axis < RDL_GRAPH_MAX_RANK; axis++) {
        if (axis >= node->rank) node->shape[axis] = 0;
        if (axis < node->rank && node->shape[axis] < 1)
            return RDL_INVALID("the shape is %s, but sizes must be positive", shape_of(node).text);
    }
    if (node->shape[0] != 1)
        return RDL_INVALID("the shape is %s, but must start with 1 for the batch",
                           shape_of(node).text);
    if (rdl_node_span(node, 1, node->rank) > RDL_GRAPH_MAX_SAMPLE)
        return RDL_INVALID("the shape is %s, but a sample may hold at most %d values",
                           shape_of(node).text, RDL_GRAPH_MAX_SAMPLE);
    return RDL_OK;
}

static rdl_status check_window_size(int64_t count) {
    return within("the number of values in a window", count, 1, MOST_IN_WINDOW);
}

static rdl_status infer_window_axis(rdl_node *node, int axis) {
    if (node->stride[axis] == 0) node->stride[axis] = 1;
    if (node->dilation[axis] == 0) node->dilation[axis] = 1;
    const int64_t stride = node->stride[axis], dilation = node->dilation[axis];
    const int64_t before = node->pad_before[axis], size = node->shape[2 + axis];
    rdl_status status = within("window", node->window[axis], 1, INT32_MAX);
    if (status == RDL_OK) status = within("stride", stride, 1, INT32_MAX);
    if (status == RDL_OK) status = within("dilation", dilation, 1, INT32_MAX);
    if (status == RDL_OK) status = within("pad_before", before, 0, INT32_MAX);
    if (status == RDL_OK) status = within("pad_after", node->pad_after[axis], 0, INT32_MAX);
    if (status != RDL_OK) return status;
    const int64_t extent = (node->window[axis] - 1) * dilation + 1;
    const int64_t padded = before + size + node->pad_after[axis];
    if (extent > padded)
        return RDL_INVALID("the window spans %" PRId64 " on axis %d, but the padded input has only "
                           "%" PRId64,
                           extent, 2 + axis, padded);
    const int64_t steps = (padded - extent) / stride;
    node->shape[2 + axis] = steps + 1;
    /* Padding alone has no maximum and no average. */
    const bool may_miss =
        before >= extent || steps * stride - before >= size || (before > 0 && dilation > size);
    if (may_miss && node->op != RDL_OP_CONVOLUTION)
        return RDL_INVALID("on axis %d a window could hold only padding, which a pool's may not",
                           2 + axis);
    return RDL_OK;
}

static rdl_status infer_window(rdl_node *node) {
    rdl_status status = within("the input's rank", node->rank, 3, 4);
    int64_t values = 1;
    for (int axis = 0; status == RDL_OK && axis < node->rank - 2; axis++) {
        /* A pool reads only the part of its window that is inside the input. */
        const int64_t size = node->shape[2 + axis];
        const bool clipped = node->op != RDL_OP_CONVOLUTION && size < node->window[axis];
        status = infer_window_axis(node, axis);
        if (status == RDL_OK) values *= clipped ? size : node->window[axis];
    }
    if (status != RDL_OK) return status;
    if (node->rank == 3) {
        node->window[1] = node->stride[1] = node->dilation[1] = 0;
        node->pad_before[1] = node->pad_after[1] = 0;
    }
    return check_window_size(values);
}

static rdl_status infer_filter(const rdl_graph *graph, rdl_node *node) {
    const bool linear = node->op == RDL_OP_LINEAR;
    if (node->groups == 0) node->groups = 1;
    rdl_status status = within("channels", node->channels, 1, RDL_GRAPH_MAX_SAMPLE);
    if (status == RDL_OK) status = within("groups", node->groups, 1, linear ? 1 : node->channels);
    if (status == RDL_OK && !linear) status = infer_window(node);
    if (status != RDL_OK) return status;
    if (node->channels % node->groups != 0 || node->shape[1] % node->groups != 0)
        return RDL_INVALID("groups is %" PRId64 ", but must divide the input's %" PRId64
                           " channels and the output's %" PRId64,
                           node->groups, node->shape[1], node->channels);
    node->shape[linear ? node->rank - 1 : 1] = node->channels;
    const rdl_node *last = rdl_input_of(graph, node, node->input_count - 1);
    if (node->input_count == 2 && memcmp(last->shape, node->shape, sizeof node->shape) != 0)
        return RDL_INVALID("the residual is %s, but must have the output's shape, %s",
                           shape_of(last).text, shape_of(node).text);
    return within("the number of weights", times(node->channels, rdl_node_depth(graph, node)), 1,
                  RDL_GRAPH_MAX_SAMPLE);
}

static rdl_status infer_broadcast(rdl_node *node, const rdl_node *a, const rdl_node *b) {
    bool fits = a->rank == b->rank;
    for (int axis = 1; fits && axis < a->rank; axis++) {
        if (a->shape[axis] == 1) node->shape[axis] = b->shape[axis];
        fits = b->shape[axis] == 1 || b->shape[axis] == node->shape[axis];
    }
    if (fits) return RDL_OK;
    return RDL_INVALID("the inputs are %s and %s, but must have one rank, and sizes that are equal "
                       "or 1",
                       shape_of(a).text, shape_of(b).text);
}

static rdl_status infer_concat(const rdl_graph *graph, rdl_node *node) {
    for (int i = 1; i < node->input_count; i++) {
        const rdl_node *part = rdl_input_of(graph, node, i);
        for (int axis = 1; axis < RDL_GRAPH_MAX_RANK; axis++) {
            if (part->rank == node->rank &&
                (axis == node->axis || part->shape[axis] == node->shape[axis]))
                continue;
            return RDL_INVALID("inputs 0 and %d are %s and %s, but may differ only on axis %d", i,
                               shape_of(rdl_input_of(graph, node, 0)).text, shape_of(part).text,
                               node->axis);
        }
        node->shape[node->axis] += part->shape[node->axis];
    }
    return RDL_OK;
}

static rdl_status infer_global_pool(rdl_node *node) {
    rdl_status status = within("the input's rank", node->rank, 3, RDL_GRAPH_MAX_RANK);
    if (status == RDL_OK) status = check_window_size(rdl_node_span(node, 2, node->rank));
    for (int axis = 2; axis < node->rank; axis++)
        node->shape[axis] = 1;
    return status;
}

static rdl_status infer_transpose(rdl_node *node, const rdl_node *input) {
    unsigned seen = 0;
    for (int axis = 0; axis < node->rank; axis++) {
        const int32_t from = node->order[axis];
        if (from < 0 || from >= node->rank || seen >> from & 1 || (axis == 0 && from != 0))
            return RDL_INVALID("order[%d] is %d, but the order must hold each of the %d axes once, "
                               "with the batch first",
                               axis, from, node->rank);
        seen |= 1u << from;
        node->shape[axis] = input->shape[from];
    }
    for (int axis = node->rank; axis < RDL_GRAPH_MAX_RANK; axis++)
        node->order[axis] = 0;
    return RDL_OK;
}

static rdl_status infer_slice(rdl_node *node) {
    int64_t *size = &node->shape[node->axis];
    rdl_status status = within("start", node->start, 0, *size - 1);
    if (status == RDL_OK) status = within("stop", node->stop, node->start + 1, *size);
    if (status == RDL_OK) status = within("step", node->step, 1, INT64_MAX);
    if (status == RDL_OK) *size = (node->stop - node->start - 1) / node->step + 1;
    return status;
}

static rdl_status check_new_shape(const rdl_node *node, const rdl_node *input) {
    const bool reshape = node->op == RDL_OP_RESHAPE;
    if (reshape ? rdl_node_span(node, 1, node->rank) == rdl_node_span(input, 1, input->rank)
                : node->rank >= 3 && node->rank == input->rank && node->shape[1] == input->shape[1])
        return RDL_OK;
    return RDL_INVALID("%s cannot become %s: %s", shape_of(input).text, shape_of(node).text,
                       reshape ? "the number of values must stay"
                               : "the channels and the rank, of at least 3, must stay");
}

/* Unless it was given, the shape starts as the first input's. */
static rdl_status infer_shape(const rdl_graph *graph, rdl_node *node) {
    const rdl_node *input = rdl_input_of(graph, node, 0);
    switch (node->op) {
    case RDL_OP_CONVOLUTION:
    case RDL_OP_LINEAR: return infer_filter(graph, node);
    case RDL_OP_ADD:
    case RDL_OP_MULTIPLY: return infer_broadcast(node, input, rdl_input_of(graph, node, 1));
    case RDL_OP_CONCAT: return infer_concat(graph, node);
    case RDL_OP_MAX_POOL:
    case RDL_OP_AVERAGE_POOL: return infer_window(node);
    case RDL_OP_GLOBAL_POOL: return infer_global_pool(node);
    case RDL_OP_RESHAPE:
    case RDL_OP_RESIZE: return check_new_shape(node, input);
    case RDL_OP_TRANSPOSE: return infer_transpose(node, input);
    case RDL_OP_SLICE: return infer_slice(node);
    case RDL_OP_SCALE:
        if (isfinite(node->factor)) return RDL_OK;
        return RDL_INVALID("factor is %g, but must be finite", (double)node->factor);
    case RDL_OP_INPUT:
    case RDL_OP_OUTPUT:
    case RDL_OP_BATCH_NORM:
    case RDL_OP_BIAS:
    case RDL_OP_RELU:
    case RDL_OP_RELU6:
    case RDL_OP_TABLE:
    case RDL_OP_FAKE_QUANTIZE:
    case RDL_OP_QUANTIZE:
    case RDL_OP_DEQUANTIZE:
    case RDL_OP_REQUANTIZE: break;
    }
    return RDL_OK;
}

rdl_status rdl_node_infer(const rdl_graph *graph, rdl_node *node) {
    if (node->name && !is_utf8((const unsigned char *)node->name))
        return RDL_INVALID("the name must be UTF-8");
    rdl_status status = check_inputs(graph, node);
    if (status != RDL_OK) return status;
    const unsigned reads = rdl_operator_info_of(node->op)->reads;
    if (reads & RDL_READS_SHAPE) {
        status = check_shape(node);
    } else {
        node->rank = rdl_input_of(graph, node, 0)->rank;
        memcpy(node->shape, rdl_input_of(graph, node, 0)->shape, sizeof node->shape);
    }
    if (reads & RDL_READS_AXIS) status = within("axis", node->axis, 1, node->rank - 1);
    if (status == RDL_OK && node->op != RDL_OP_INPUT) status = infer_shape(graph, node);
    return status == RDL_OK ? check_shape(node) : status;
}

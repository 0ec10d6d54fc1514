#include "graph_reference.h"

#include <math.h>
#include <string.h>

typedef struct operand {
    const rdl_node *node;
    const int16_t *codes;
    double scale;
    int32_t zero;
} operand;

typedef struct place {
    int64_t at[RDL_GRAPH_MAX_RANK];
} place;

int64_t sample_size(const rdl_node *node) {
    int64_t size = 1;
    for (int axis = 1; axis < node->rank; axis++)
        size *= node->shape[axis];
    return size;
}

float table_function(float x) { return x * x / 2 - x; }

static operand operand_of(const rdl_node *nodes, int16_t *const *codes, int32_t index) {
    const rdl_node *node = &nodes[index];
    return (operand){node, codes[index], node->grid.scale, node->grid.zero_point};
}

/* An axis of size 1 is repeated. */
static int64_t index_of(const rdl_node *node, const place *p) {
    int64_t index = 0;
    for (int axis = 1; axis < node->rank; axis++)
        index = index * node->shape[axis] + (node->shape[axis] == 1 ? 0 : p->at[axis]);
    return index;
}

static int32_t u_at(const operand *x, const place *p) {
    return x->codes[index_of(x->node, p)] - x->zero;
}

static float times(int64_t whole, double constant) {
    return (float)whole * (float)fmax(-0x1p64, fmin(0x1p64, constant));
}

/* The index within a channel of a window's tap, or -1 in the padding. */
static int64_t tap_index(const rdl_node *node, const rdl_node *x, const place *p, int64_t tap) {
    const int64_t width = node->rank == 4 ? node->window[1] : 1;
    const int64_t steps[2] = {tap / width, tap % width};
    int64_t index = 0;
    for (int a = 0; a < (node->rank == 4 ? 2 : 1); a++) {
        const int64_t i =
            p->at[2 + a] * node->stride[a] - node->pad_before[a] + steps[a] * node->dilation[a];
        if (i < 0 || i >= x->shape[2 + a]) return -1;
        index = index * x->shape[2 + a] + i;
    }
    return index;
}

static int64_t tap_count(const rdl_node *node) {
    return node->window[0] * (node->rank == 4 ? node->window[1] : 1);
}

static int64_t convolve(const rdl_node *node, const operand *x, const place *p) {
    const int64_t taps = tap_count(node), inputs = x->node->shape[1] / node->groups;
    const int64_t plane = sample_size(x->node) / x->node->shape[1];
    const int64_t first = p->at[1] / (node->channels / node->groups) * inputs;
    int64_t sum = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        const int64_t index = tap_index(node, x->node, p, tap);
        for (int64_t c = 0; index >= 0 && c < inputs; c++) {
            sum += (int64_t)(x->codes[(first + c) * plane + index] - x->zero) *
                   node->weight_codes[(p->at[1] * inputs + c) * taps + tap];
        }
    }
    return sum;
}

static int64_t dot(const rdl_node *node, const operand *x, place p) {
    const int last = node->rank - 1;
    const int64_t depth = x->node->shape[last];
    const int8_t *weights = node->weight_codes + p.at[last] * depth;
    p.at[last] = 0;
    const int16_t *row = x->codes + index_of(x->node, &p);
    int64_t sum = 0;
    for (int64_t k = 0; k < depth; k++)
        sum += (int64_t)(row[k] - x->zero) * weights[k];
    return sum;
}

static float weighted_sum(const rdl_node *node, const operand *x, const operand *residual,
                          const place *p) {
    const bool linear = node->op == RDL_OP_LINEAR;
    const int64_t channel = p->at[linear ? node->rank - 1 : 1];
    const int64_t sum = linear ? dot(node, x, *p) : convolve(node, x, p);
    const float t = times(sum + node->bias_codes[channel],
                          x->scale * node->weight_scales[channel] / node->grid.scale);
    if (node->input_count == 1) return t;
    return t + times(u_at(residual, p), residual->scale / node->grid.scale);
}

static float pool(const rdl_node *node, const operand *x, const place *p) {
    const bool global = node->op == RDL_OP_GLOBAL_POOL;
    const int64_t plane = sample_size(x->node) / x->node->shape[1];
    const int64_t taps = global ? plane : tap_count(node);
    int64_t sum = 0, count = 0, largest = -1000;
    for (int64_t tap = 0; tap < taps; tap++) {
        const int64_t index = global ? tap : tap_index(node, x->node, p, tap);
        count += index >= 0 || node->count_padding;
        if (index < 0) continue;
        const int64_t u = x->codes[p->at[1] * plane + index] - x->zero;
        sum += u;
        if (u > largest) largest = u;
    }
    if (node->op == RDL_OP_MAX_POOL) return (float)largest;
    return count == 0 ? 0 : times(sum, x->scale / ((double)node->grid.scale * (double)count));
}

/* Where a transpose, a slice or a resize finds a code. */
static place source_of(const rdl_node *node, const rdl_node *x, const place *p) {
    place from = *p;
    for (int axis = 1; axis < node->rank; axis++) {
        if (node->op == RDL_OP_TRANSPOSE) from.at[node->order[axis]] = p->at[axis];
        if (node->op == RDL_OP_RESIZE)
            from.at[axis] = p->at[axis] * x->shape[axis] / node->shape[axis];
        if (node->op == RDL_OP_SLICE && axis == node->axis)
            from.at[axis] = node->start + p->at[axis] * node->step;
    }
    return from;
}

static int32_t concatenated(const rdl_node *nodes, const rdl_node *node, int16_t *const *codes,
                            place p) {
    const int32_t *input = node->inputs;
    for (; p.at[node->axis] >= nodes[*input].shape[node->axis]; input++)
        p.at[node->axis] -= nodes[*input].shape[node->axis];
    const operand x = operand_of(nodes, codes, *input);
    return u_at(&x, &p);
}

static float steps_of(const rdl_node *node, const operand *a, const operand *b, const place *p) {
    const double scale = node->grid.scale;
    switch (node->op) {
    case RDL_OP_CONVOLUTION:
    case RDL_OP_LINEAR: return weighted_sum(node, a, b, p);
    case RDL_OP_ADD:
        return times(u_at(a, p), a->scale / scale) + times(u_at(b, p), b->scale / scale);
    case RDL_OP_MULTIPLY:
        return times((int64_t)u_at(a, p) * u_at(b, p), a->scale * b->scale / scale);
    case RDL_OP_MAX_POOL:
    case RDL_OP_AVERAGE_POOL:
    case RDL_OP_GLOBAL_POOL: return pool(node, a, p);
    case RDL_OP_SCALE: return times(u_at(a, p), node->factor * a->scale / scale);
    case RDL_OP_RELU:
    case RDL_OP_RELU6:
    case RDL_OP_REQUANTIZE: return times(u_at(a, p), a->scale / scale);
    case RDL_OP_TABLE: return table_function(times(u_at(a, p), a->scale)) / node->grid.scale;
    case RDL_OP_RESHAPE: return (float)(a->codes[index_of(node, p)] - a->zero);
    default: {
        EXPECT(node->op == RDL_OP_TRANSPOSE || node->op == RDL_OP_SLICE ||
               node->op == RDL_OP_RESIZE);
        const place from = source_of(node, a->node, p);
        return (float)u_at(a, &from);
    }
    }
}

void reference_codes(const rdl_node *nodes, int32_t index, const float *floats,
                     int16_t *const *codes) {
    const rdl_node *node = &nodes[index];
    const operand a = operand_of(nodes, codes, node->inputs[0]);
    const operand b = operand_of(nodes, codes, node->inputs[node->input_count - 1]);
    place p = {{0}};
    for (int64_t i = 0, size = sample_size(node); i < size; i++) {
        const float t = node->op == RDL_OP_QUANTIZE ? floats[i] / node->grid.scale
                        : node->op == RDL_OP_CONCAT ? (float)concatenated(nodes, node, codes, p)
                                                    : steps_of(node, &a, &b, &p);
        const double code = (double)rintf(t) + node->grid.zero_point;
        codes[index][i] = (int16_t)(code < node->low    ? node->low
                                    : code > node->high ? node->high
                                                        : code);
        for (int axis = node->rank - 1; axis > 0 && ++p.at[axis] == node->shape[axis]; axis--)
            p.at[axis] = 0;
    }
}

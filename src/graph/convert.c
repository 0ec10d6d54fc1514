/* From a prepared graph and its ranges to integers, and to floats where they are asked for. */
#include <math.h>

#include "core/float_env.h"
#include "core/status.h"
#include "graph/converted.h"
#include "graph/infer.h"

/* The magnitudes that a grid must span, on either side of zero. */
typedef struct extent {
    bool known;
    float below, above;
} extent;

/* What is known of a node of the prepared graph. */
typedef struct tensor_state {
    bool read;
    /* Its codes are on the grid of its leader. A float tensor's codes may have their own. */
    bool shares;
    extent own;
    /* Of a leader: what the shared grid must span, and the first converted node that has it. */
    extent shared;
    int32_t first;
    /* Converted nodes: the one made from it, and those that hold its values as codes and as floats.
     * The last two are -1 until there is one. */
    int32_t made, codes, floats;
} tensor_state;

typedef struct converter {
    const rdl_graph *prepared;
    rdl_conversion asked;
    rdl_graph *graph;
    tensor_state *tensors;
    rdl_heap scratch; /* For one node. */
    rdl_float_env callers_env;
} converter;

static rdl_precision precision_of(const converter *c, int32_t index) {
    const rdl_node *node = &c->prepared->nodes[index];
    /* On a grid, these would give the same values in floats. */
    if (rdl_is(node, RDL_MOVES | RDL_QUANTIZES) && rdl_grid_is_set(node->grid))
        return RDL_PRECISION_INT8;
    return c->asked.precisions ? c->asked.precisions[index] : RDL_PRECISION_INT8;
}

static rdl_status take_range(converter *c, int32_t index, rdl_range range) {
    if (isnan(range.min) && isnan(range.max)) return RDL_OK;
    if (!isfinite(range.min) || !isfinite(range.max) || range.min > range.max)
        return RDL_INVALID("its range is %g to %g, but must be finite and in order",
                           (double)range.min, (double)range.max);
    tensor_state *own = &c->tensors[index];
    extent *shared = &c->tensors[c->prepared->nodes[index].leader].shared;
    own->own = (extent){true, fmaxf(-range.min, 0), fmaxf(range.max, 0)};
    if (own->shares)
        *shared = (extent){true, fmaxf(shared->below, own->own.below),
                           fmaxf(shared->above, own->own.above)};
    return RDL_OK;
}

static rdl_status gather_ranges(converter *c, const rdl_range *ranges) {
    for (int32_t index = 0; index < c->prepared->count; index++) {
        const rdl_node *node = &c->prepared->nodes[index];
        const rdl_precision precision = precision_of(c, index);
        if ((unsigned)precision > RDL_PRECISION_FLOAT)
            return rdl_blame(RDL_INVALID("%d is no precision", (int)precision), index, node);
        const bool integer = precision == RDL_PRECISION_INT8;
        c->tensors[index] =
            (tensor_state){.shares = integer, .first = -1, .codes = -1, .floats = -1};
        for (int i = 0; i < node->input_count; i++) {
            c->tensors[node->inputs[i]].read = true;
            c->tensors[node->inputs[i]].shares |= integer && rdl_is(node, RDL_MOVES);
        }
    }
    for (int32_t index = 0; ranges && index < c->prepared->count; index++) {
        const rdl_node *node = &c->prepared->nodes[index];
        if (node->op == RDL_OP_OUTPUT || rdl_grid_is_set(node->grid)) continue;
        const rdl_status status = take_range(c, index, ranges[index]);
        if (status != RDL_OK) return rdl_blame(status, index, node);
    }
    return RDL_OK;
}

/* Gives `node`, which is added next, the grid of the prepared node `index`. */
static rdl_status set_grid(converter *c, int32_t index, rdl_node *node) {
    const rdl_node *tensor = &c->prepared->nodes[index];
    tensor_state *own = &c->tensors[index], *leader = &c->tensors[tensor->leader];
    own->codes = c->graph->count;
    if (own->shares && leader->first < 0) leader->first = own->codes;
    node->leader = own->shares ? leader->first : own->codes;
    node->grid = tensor->grid;
    if (rdl_grid_is_set(node->grid)) return RDL_OK;
    const extent range = own->shares ? leader->shared : own->own;
    if (!range.known && leader->read)
        return RDL_INVALID("it has neither a grid nor a range; calibrate it, or put a "
                           "fake_quantize node after it");
    node->grid = c->asked.zero_points && !tensor->non_negative
                     ? rdl_grid_between(range.below, range.above)
                     : rdl_grid_for(fmaxf(range.below, range.above), tensor->non_negative);
    return RDL_OK;
}

/* Adds a node that gives the values of the prepared node `index` as floats, or else as codes. */
static rdl_status add_conversion(converter *c, int32_t index, bool floats) {
    tensor_state *own = &c->tensors[index];
    const int32_t input = floats ? own->codes : own->made;
    const rdl_node *source = &c->graph->nodes[input];
    rdl_node node = {.op = floats ? RDL_OP_DEQUANTIZE : RDL_OP_QUANTIZE,
                     .name = floats ? NULL : source->name,
                     .input_count = 1,
                     .inputs = &input,
                     .non_negative = source->non_negative,
                     .origin = source->origin,
                     .leader = c->graph->count};
    if (floats) own->floats = c->graph->count;
    rdl_status status = floats ? RDL_OK : set_grid(c, index, &node);
    if (status == RDL_OK) status = rdl_node_infer(c->graph, &node);
    return status == RDL_OK ? rdl_converted_append(c->graph, &node) : status;
}

/* Points the node at its inputs, each as codes or as floats. */
static rdl_status connect(converter *c, rdl_node *node, rdl_precision precision) {
    int32_t *inputs = rdl_heap_take(&c->scratch, (size_t)node->input_count, sizeof *inputs);
    if (!inputs) return RDL_OUT_OF_MEMORY;
    for (int i = 0; i < node->input_count; i++) {
        const tensor_state *from = &c->tensors[node->inputs[i]];
        if (node->op == RDL_OP_REQUANTIZE && precision == RDL_PRECISION_INT8 && !from->shares &&
            from->floats == from->made)
            node->op = RDL_OP_QUANTIZE;
        const bool floats =
            precision == RDL_PRECISION_FLOAT || (precision == RDL_PRECISION_FLOAT_OUTPUT && i > 0);
        inputs[i] = node->op == RDL_OP_QUANTIZE ? from->made : floats ? from->floats : from->codes;
        /* An output's own dequantize node writes straight into the caller's array. */
        if (inputs[i] >= 0 && (node->op != RDL_OP_OUTPUT || inputs[i] == from->made)) continue;
        inputs[i] = c->graph->count;
        const rdl_status status = add_conversion(c, node->inputs[i], floats);
        if (status != RDL_OK) return status;
    }
    node->inputs = inputs;
    return RDL_OK;
}

static rdl_status convert_parameters(converter *c, int32_t index, rdl_node *node,
                                     rdl_precision precision) {
    const rdl_operator_info *info = rdl_operator_info_of(node->op);
    const float *means = c->asked.input_means ? c->asked.input_means[index] : NULL;
    const rdl_node_conversion conversion = {c->graph, precision, means, &c->scratch,
                                            &c->callers_env};
    return info->convert ? info->convert(&conversion, node) : RDL_OK;
}

static rdl_status convert_node(converter *c, int32_t index) {
    rdl_node node = c->prepared->nodes[index];
    tensor_state *own = &c->tensors[index];
    const rdl_precision asked = precision_of(c, index);
    const bool in_floats = rdl_is(&node, RDL_NO_CODES) ||
                           (asked != RDL_PRECISION_INT8 && !rdl_is(&node, RDL_WEIGHTED));
    const rdl_precision precision = in_floats ? RDL_PRECISION_FLOAT : asked;
    const bool has_grid = rdl_grid_is_set(node.grid);
    rdl_status status = connect(c, &node, precision);
    own->made = node.leader = c->graph->count;
    node.grid = (rdl_grid){0};
    if (status == RDL_OK && precision == RDL_PRECISION_INT8) status = set_grid(c, index, &node);
    if (status == RDL_OK) status = convert_parameters(c, index, &node, precision);
    if (status == RDL_OK) status = rdl_converted_append(c->graph, &node);
    if (status != RDL_OK || precision == RDL_PRECISION_INT8 || node.op == RDL_OP_OUTPUT)
        return status;
    if (has_grid || asked == RDL_PRECISION_INT8) return add_conversion(c, index, false);
    own->floats = own->made;
    return RDL_OK;
}

rdl_status rdl_graph_convert(const rdl_graph *prepared, const rdl_range *ranges,
                             rdl_graph **converted) {
    return rdl_graph_convert_mixed(prepared, ranges, NULL, converted);
}

rdl_status rdl_graph_convert_mixed(const rdl_graph *prepared, const rdl_range *ranges,
                                   const rdl_conversion *conversion, rdl_graph **converted) {
    if (!converted) return RDL_INVALID("converted must not be NULL");
    converter c = {.prepared = prepared};
    rdl_status status = rdl_graph_expect(prepared, RDL_STAGE_PREPARED);
    if (status == RDL_OK)
        status = rdl_read_struct("conversion", conversion, &c.asked, sizeof c.asked);
    if (status == RDL_OK) status = rdl_graph_create(&c.graph);
    if (status != RDL_OK) return status;
    c.graph->stage = RDL_STAGE_CONVERTED;
    rdl_heap heap = {0};
    c.tensors = rdl_heap_take(&heap, (size_t)prepared->count, sizeof *c.tensors);
    rdl_float_env_enter(&c.callers_env);
    status = c.tensors ? gather_ranges(&c, ranges) : RDL_OUT_OF_MEMORY;
    for (int32_t index = 0; c.tensors && status == RDL_OK && index < prepared->count; index++) {
        status = rdl_blame(convert_node(&c, index), index, &prepared->nodes[index]);
        rdl_heap_free(&c.scratch);
    }
    rdl_float_env_leave(&c.callers_env);
    rdl_heap_free(&heap);
    return rdl_graph_hand_over(status, c.graph, converted);
}

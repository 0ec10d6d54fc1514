/* From a prepared graph and its ranges to integers. */
#include <math.h>

#include "core/float_env.h"
#include "core/status.h"
#include "graph/converted.h"
#include "graph/grid.h"
#include "graph/operators.h"

/* What is known of a node of the prepared graph. */
typedef struct place {
    bool read, ranged;
    float threshold; /* Of a leader: its class's. */
    int32_t made;    /* The converted node that holds its codes. */
} place;

typedef struct converter {
    const rdl_graph *prepared;
    rdl_graph *graph;
    place *places;
    rdl_heap scratch; /* For one node. */
    rdl_float_env callers_env;
} converter;

static rdl_status take_range(place *leader, rdl_range range) {
    if (isnan(range.min) && isnan(range.max)) return RDL_OK;
    if (!isfinite(range.min) || !isfinite(range.max) || range.min > range.max)
        return RDL_INVALID("its range is %g to %g, but must be finite and in order",
                           (double)range.min, (double)range.max);
    leader->ranged = true;
    leader->threshold = fmaxf(leader->threshold, fmaxf(fabsf(range.min), fabsf(range.max)));
    return RDL_OK;
}

static rdl_status gather_ranges(converter *c, const rdl_range *ranges) {
    for (int32_t index = 0; index < c->prepared->count; index++) {
        const rdl_node *node = &c->prepared->nodes[index];
        for (int i = 0; i < node->input_count; i++)
            c->places[node->inputs[i]].read = true;
        if (!ranges || node->op == RDL_OP_OUTPUT || rdl_grid_is_set(node->grid)) continue;
        const rdl_status status = take_range(&c->places[node->leader], ranges[index]);
        if (status != RDL_OK) return rdl_blame(status, index, node);
    }
    return RDL_OK;
}

static rdl_status fill_table(converter *c, rdl_node *node, rdl_grid from) {
    uint8_t *table = rdl_heap_take(&c->scratch, 256, 1);
    if (!table) return RDL_OUT_OF_MEMORY;
    float arguments[256], values[256];
    for (int byte = 0; byte < 256; byte++) {
        /* The function need not be defined for bytes that are not on the grid. */
        const int code = from.min < 0 && byte > INT8_MAX ? byte - 256 : byte;
        const int held = code < from.min ? from.min : code > from.max ? from.max : code;
        arguments[byte] = values[byte] = (float)(held - from.zero_point) * from.scale;
    }
    rdl_float_env_leave(&c->callers_env);
    const bool evaluated = node->evaluate(node->user, values, 256);
    rdl_float_env_enter(&c->callers_env);
    if (!evaluated) return RDL_INVALID("its function failed");
    const rdl_grid to = node->grid;
    for (int byte = 0; byte < 256; byte++) {
        if (isnan(values[byte]))
            return RDL_FAIL(RDL_UNREPRESENTABLE,
                            "its function gives NaN for %g, which its input "
                            "may hold",
                            (double)arguments[byte]);
        const double code = (double)rintf(values[byte] / to.scale) + to.zero_point;
        table[byte] = (uint8_t)(int)fmax(to.min, fmin(code, to.max));
    }
    node->table = table;
    node->evaluate = NULL;
    node->user = NULL;
    return RDL_OK;
}

/* A node of one input that leads its own class. */
static rdl_status append_after(converter *c, int32_t input, rdl_node node) {
    node.input_count = 1;
    node.inputs = &input;
    node.leader = c->graph->count;
    const rdl_status status = rdl_node_infer(c->graph, &node);
    return status == RDL_OK ? rdl_converted_append(c->graph, &node) : status;
}

static rdl_node boundary(rdl_operator op, const rdl_node *tensor) {
    return (rdl_node){.op = op, .non_negative = tensor->non_negative, .origin = tensor->origin};
}

static rdl_status convert_input(converter *c, rdl_node node) {
    rdl_node quantize = boundary(RDL_OP_QUANTIZE, &node);
    quantize.name = node.name;
    quantize.grid = node.grid;
    node.grid = (rdl_grid){0};
    node.leader = c->graph->count;
    const rdl_status status = rdl_converted_append(c->graph, &node);
    return status == RDL_OK ? append_after(c, node.leader, quantize) : status;
}

static rdl_status convert_output(converter *c, const rdl_node *node) {
    const int32_t codes = c->places[node->inputs[0]].made;
    const rdl_status status =
        append_after(c, codes, boundary(RDL_OP_DEQUANTIZE, &c->graph->nodes[codes]));
    return status == RDL_OK ? append_after(c, c->graph->count - 1, *node) : status;
}

static rdl_status convert_inner(converter *c, int32_t index, rdl_node node) {
    int32_t *inputs = rdl_heap_take(&c->scratch, (size_t)node.input_count, sizeof *inputs);
    if (!inputs) return RDL_OUT_OF_MEMORY;
    for (int i = 0; i < node.input_count; i++)
        inputs[i] = c->places[node.inputs[i]].made;
    /* It reads the floats of an input, whose node is just before that of its first codes. */
    if (node.op == RDL_OP_QUANTIZE) inputs[0]--;
    node.inputs = inputs;
    node.leader = node.leader == index ? c->graph->count : c->places[node.leader].made;
    const rdl_node *input = rdl_input_of(c->graph, &node, 0);
    rdl_status status = RDL_OK;
    if (rdl_is(&node, RDL_WEIGHTED)) status = rdl_quantize_weights(&node, input, &c->scratch);
    if (node.op == RDL_OP_TABLE) status = fill_table(c, &node, input->grid);
    return status == RDL_OK ? rdl_converted_append(c->graph, &node) : status;
}

static rdl_status convert_node(converter *c, int32_t index) {
    rdl_node node = c->prepared->nodes[index];
    if (node.op == RDL_OP_OUTPUT) return convert_output(c, &node);
    if (!rdl_grid_is_set(node.grid)) {
        const place *leader = &c->places[node.leader];
        if (!leader->ranged && leader->read)
            return RDL_INVALID("it has neither a grid nor a range; calibrate it, or put a "
                               "fake_quantize node after it");
        node.grid = rdl_grid_for(leader->threshold, node.non_negative);
    }
    return node.op == RDL_OP_INPUT ? convert_input(c, node) : convert_inner(c, index, node);
}

rdl_status rdl_graph_convert(const rdl_graph *prepared, const rdl_range *ranges,
                             rdl_graph **converted) {
    if (!converted) return RDL_INVALID("converted must not be NULL");
    converter c = {.prepared = prepared};
    rdl_status status = rdl_graph_expect(prepared, RDL_STAGE_PREPARED);
    if (status == RDL_OK) status = rdl_graph_create(&c.graph);
    if (status != RDL_OK) return status;
    c.graph->stage = RDL_STAGE_CONVERTED;
    rdl_heap heap = {0};
    c.places = rdl_heap_take(&heap, (size_t)prepared->count, sizeof *c.places);
    rdl_float_env_enter(&c.callers_env);
    status = c.places ? gather_ranges(&c, ranges) : RDL_OUT_OF_MEMORY;
    for (int32_t index = 0; c.places && status == RDL_OK && index < prepared->count; index++) {
        status = rdl_blame(convert_node(&c, index), index, &prepared->nodes[index]);
        c.places[index].made = c.graph->count - 1;
        rdl_heap_free(&c.scratch);
    }
    rdl_float_env_leave(&c.callers_env);
    rdl_heap_free(&heap);
    return rdl_graph_hand_over(status, c.graph, converted);
}

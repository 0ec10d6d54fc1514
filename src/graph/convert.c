/* From a prepared graph and its ranges to integers, and to floats where they are asked for. */
#include <math.h>

#include "core/float_env.h"
#include "core/status.h"
#include "graph/converted.h"
#include "graph/formula.h"
#include "graph/grid.h"
#include "graph/operators.h"

/* The magnitudes that a grid must span, on either side of zero. */
typedef struct extent {
    bool known;
    float below, above;
} extent;

/* What is known of a node of the prepared graph. */
typedef struct place {
    bool read;
    bool
        shares; /* Its codes are on its class's grid. Those of a float tensor may have their own. */
    extent own, shared; /* The second is a leader's, like the next. */
    int32_t first;      /* The first converted node on the class's grid. */
    /* The converted nodes that stand for it, and that hold its values; -1 until there is one. */
    int32_t made, codes, floats;
} place;

typedef struct converter {
    const rdl_graph *prepared;
    rdl_conversion asked;
    rdl_graph *graph;
    place *places;
    rdl_heap scratch; /* For one node. */
    rdl_float_env callers_env;
} converter;

static rdl_precision precision_of(const converter *c, int32_t index) {
    const rdl_node *node = &c->prepared->nodes[index];
    /* On a grid, these would give the same values in floats. */
    if (rdl_is(node, RDL_MOVES | RDL_REGRIDS) && rdl_grid_is_set(node->grid))
        return RDL_PRECISION_INT8;
    return c->asked.precisions ? c->asked.precisions[index] : RDL_PRECISION_INT8;
}

static rdl_status take_range(converter *c, int32_t index, rdl_range range) {
    if (isnan(range.min) && isnan(range.max)) return RDL_OK;
    if (!isfinite(range.min) || !isfinite(range.max) || range.min > range.max)
        return RDL_INVALID("its range is %g to %g, but must be finite and in order",
                           (double)range.min, (double)range.max);
    place *own = &c->places[index];
    extent *shared = &c->places[c->prepared->nodes[index].leader].shared;
    own->own = (extent){true, fmaxf(-range.min, 0), fmaxf(range.max, 0)};
    if (own->shares)
        *shared = (extent){true, fmaxf(shared->below, own->own.below),
                           fmaxf(shared->above, own->own.above)};
    return RDL_OK;
}

static rdl_status survey(converter *c, const rdl_range *ranges) {
    for (int32_t index = 0; index < c->prepared->count; index++) {
        const rdl_node *node = &c->prepared->nodes[index];
        const rdl_precision precision = precision_of(c, index);
        if ((unsigned)precision > RDL_PRECISION_FLOAT)
            return rdl_blame(RDL_INVALID("%d is no precision", (int)precision), index, node);
        const bool integer = precision == RDL_PRECISION_INT8;
        c->places[index] = (place){.shares = integer, .first = -1, .codes = -1, .floats = -1};
        for (int i = 0; i < node->input_count; i++) {
            c->places[node->inputs[i]].read = true;
            c->places[node->inputs[i]].shares |= integer && rdl_is(node, RDL_MOVES);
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
    place *own = &c->places[index], *leader = &c->places[tensor->leader];
    own->codes = c->graph->count;
    if (own->shares && leader->first < 0) leader->first = own->codes;
    node->leader = own->shares ? leader->first : own->codes;
    node->grid = tensor->grid;
    if (rdl_grid_is_set(node->grid)) return RDL_OK;
    const extent span = own->shares ? leader->shared : own->own;
    if (!span.known && leader->read)
        return RDL_INVALID("it has neither a grid nor a range; calibrate it, or put a "
                           "fake_quantize node after it");
    node->grid = c->asked.zero_points && !tensor->non_negative
                     ? rdl_grid_between(span.below, span.above)
                     : rdl_grid_for(fmaxf(span.below, span.above), tensor->non_negative);
    return RDL_OK;
}

static rdl_status evaluate(converter *c, const rdl_node *node, float values[256]) {
    if (node->instructions) {
        float *workspace = rdl_heap_take(&c->scratch, (size_t)node->instruction_count,
                                         RDL_FORMULA_LANES * sizeof *workspace);
        if (!workspace) return RDL_OUT_OF_MEMORY;
        rdl_formula_evaluate(node->instructions, node->instruction_count, values, 256, workspace,
                             values);
        return RDL_OK;
    }
    rdl_float_env_leave(&c->callers_env);
    const bool evaluated = node->evaluate(node->user, values, 256);
    rdl_float_env_enter(&c->callers_env);
    return evaluated ? RDL_OK : RDL_INVALID("its function failed");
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
    const rdl_status status = evaluate(c, node, values);
    if (status != RDL_OK) return status;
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
    node->instructions = NULL;
    node->instruction_count = 0;
    return RDL_OK;
}

/* Adds a quantize or a dequantize node, for the form that the prepared node `index` lacks. */
static rdl_status add_form(converter *c, int32_t index, bool floats) {
    place *own = &c->places[index];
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

/* Points the node at its inputs, each in the form that it reads. */
static rdl_status connect(converter *c, rdl_node *node, rdl_precision precision) {
    int32_t *inputs = rdl_heap_take(&c->scratch, (size_t)node->input_count, sizeof *inputs);
    if (!inputs) return RDL_OUT_OF_MEMORY;
    for (int i = 0; i < node->input_count; i++) {
        const place *from = &c->places[node->inputs[i]];
        if (node->op == RDL_OP_REQUANTIZE && precision == RDL_PRECISION_INT8 && !from->shares &&
            from->floats == from->made)
            node->op = RDL_OP_QUANTIZE;
        const bool floats =
            precision == RDL_PRECISION_FLOAT || (precision == RDL_PRECISION_FLOAT_OUTPUT && i > 0);
        inputs[i] = node->op == RDL_OP_QUANTIZE ? from->made : floats ? from->floats : from->codes;
        /* An output's own dequantize node writes straight into the caller's array. */
        if (inputs[i] >= 0 && (node->op != RDL_OP_OUTPUT || inputs[i] == from->made)) continue;
        inputs[i] = c->graph->count;
        const rdl_status status = add_form(c, node->inputs[i], floats);
        if (status != RDL_OK) return status;
    }
    node->inputs = inputs;
    return RDL_OK;
}

static rdl_status set_arrays(converter *c, int32_t index, rdl_node *node, rdl_precision precision) {
    if (node->op == RDL_OP_TABLE && precision == RDL_PRECISION_INT8)
        return fill_table(c, node, rdl_input_of(c->graph, node, 0)->grid);
    if (node->evaluate) return RDL_INVALID("to run on floats it needs instructions, not evaluate");
    if (!rdl_is(node, RDL_WEIGHTED)) return RDL_OK;
    const float *means = c->asked.input_means ? c->asked.input_means[index] : NULL;
    if (precision != RDL_PRECISION_FLOAT)
        return rdl_quantize_weights(node, rdl_input_of(c->graph, node, 0), means, &c->scratch);
    node->weight_scales = NULL;
    if (!node->bias) node->bias = rdl_heap_take(&c->scratch, (size_t)node->channels, sizeof(float));
    return node->bias ? RDL_OK : RDL_OUT_OF_MEMORY;
}

static rdl_status convert_node(converter *c, int32_t index) {
    rdl_node node = c->prepared->nodes[index];
    place *own = &c->places[index];
    const rdl_precision asked = precision_of(c, index);
    const bool in_floats = rdl_is(&node, RDL_NO_CODES) ||
                           (asked != RDL_PRECISION_INT8 && !rdl_is(&node, RDL_WEIGHTED));
    const rdl_precision precision = in_floats ? RDL_PRECISION_FLOAT : asked;
    const bool has_grid = rdl_grid_is_set(node.grid);
    rdl_status status = connect(c, &node, precision);
    own->made = node.leader = c->graph->count;
    node.grid = (rdl_grid){0};
    if (status == RDL_OK && precision == RDL_PRECISION_INT8) status = set_grid(c, index, &node);
    if (status == RDL_OK) status = set_arrays(c, index, &node, precision);
    if (status == RDL_OK) status = rdl_converted_append(c->graph, &node);
    if (status != RDL_OK || precision == RDL_PRECISION_INT8 || node.op == RDL_OP_OUTPUT)
        return status;
    if (has_grid || asked == RDL_PRECISION_INT8) return add_form(c, index, false);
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
    c.places = rdl_heap_take(&heap, (size_t)prepared->count, sizeof *c.places);
    rdl_float_env_enter(&c.callers_env);
    status = c.places ? survey(&c, ranges) : RDL_OUT_OF_MEMORY;
    for (int32_t index = 0; c.places && status == RDL_OK && index < prepared->count; index++) {
        status = rdl_blame(convert_node(&c, index), index, &prepared->nodes[index]);
        rdl_heap_free(&c.scratch);
    }
    rdl_float_env_leave(&c.callers_env);
    rdl_heap_free(&heap);
    return rdl_graph_hand_over(status, c.graph, converted);
}

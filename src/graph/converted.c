#include "graph/converted.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "core/status.h"
#include "graph/formula.h"
#include "graph/grid.h"
#include "graph/operators.h"

bool rdl_sum_fits(double bias, const int8_t *codes, int64_t depth) {
    int64_t sum = 0;
    for (int64_t i = 0; i < depth; i++)
        sum += abs(codes[i]);
    return fabs(bias) + (double)(UINT8_MAX * sum) < 0x1p31;
}

bool rdl_reads_floats(const rdl_node *node, int input) {
    if (node->op == RDL_OP_QUANTIZE || node->op == RDL_OP_DEQUANTIZE)
        return node->op == RDL_OP_QUANTIZE;
    return !rdl_grid_is_set(node->grid) && (input > 0 || !node->weight_codes);
}

static rdl_status check_links(const rdl_graph *graph, const rdl_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        const rdl_node *input = rdl_input_of(graph, node, i);
        if (rdl_reads_floats(node, i) == rdl_grid_is_set(input->grid))
            return RDL_INVALID("it cannot read node %d (%s)", node->inputs[i],
                               rdl_operator_name(input->op));
        if (rdl_is(node, RDL_MOVES) && !rdl_grid_equal(input->grid, node->grid))
            return RDL_INVALID("it moves codes, so it must have the grid of node %d",
                               node->inputs[i]);
    }
    if (node->leader < 0 || node->leader > graph->count ||
        (node->leader < graph->count &&
         !rdl_grid_equal(graph->nodes[node->leader].grid, node->grid)))
        return RDL_INVALID("its leader is %d, but must be itself or an earlier node with its grid",
                           node->leader);
    for (int i = -1; i < node->fused_count; i++) {
        const int32_t source = i < 0 ? node->origin : node->fused[i];
        if (source < 0 || source >= RDL_GRAPH_MAX_NODES)
            return RDL_INVALID("it comes from node %d, which no float graph has", source);
    }
    return RDL_OK;
}

static rdl_status check_numbers(const rdl_graph *graph, const rdl_node *node) {
    const unsigned most = rdl_is(node, RDL_TAKES_FUNCTION) ? RDL_FUNCTION_RELU6 : RDL_FUNCTION_NONE;
    if ((unsigned)node->function > most)
        return RDL_INVALID("it cannot have function %d", (int)node->function);
    const int64_t depth = rdl_node_depth(graph, node);
    if (node->weights) {
        const rdl_status status =
            rdl_check_array("weights", node->weights, node->channels * depth, true);
        return status == RDL_OK ? rdl_check_array("bias", node->bias, node->channels, true)
                                : status;
    }
    if (node->op == RDL_OP_TABLE && !node->table)
        return rdl_formula_check(node->instructions, node->instruction_count);
    for (int64_t c = 0; c < node->channels; c++) {
        if (!(node->weight_scales[c] > 0) || !isfinite(node->weight_scales[c]))
            return RDL_INVALID("weight_scales[%" PRId64 "] is %g, but must be positive and finite",
                               c, (double)node->weight_scales[c]);
        if (!rdl_sum_fits(node->bias_codes[c], node->weight_codes + c * depth, depth))
            return RDL_INVALID("the sum of channel %" PRId64 " could overflow int32", c);
    }
    for (int i = 0; node->table && i < 256; i++) {
        const int code = node->table[i] - (node->grid.min < 0 && node->table[i] > 127 ? 256 : 0);
        if (code < node->grid.min || code > node->grid.max)
            return RDL_INVALID("table[%d] is %d, which is not on its grid", i, code);
    }
    return RDL_OK;
}

static void set_clamp(rdl_node *node) {
    const rdl_grid grid = node->grid;
    const rdl_activation_function function =
        node->function ? node->function : rdl_operator_info_of(node->op)->function;
    node->low = function == RDL_FUNCTION_NONE ? grid.min : grid.zero_point;
    node->high = grid.max;
    if (function == RDL_FUNCTION_RELU6)
        node->high = (int32_t)fmin(grid.max, grid.zero_point + (double)rintf(6 / grid.scale));
}

static float constant(double value) { return (float)fmax(-0x1p64, fmin(value, 0x1p64)); }

static void set_multipliers(const rdl_graph *graph, rdl_node *node, float *multipliers) {
    const double y = node->grid.scale, x = rdl_input_of(graph, node, 0)->grid.scale;
    if (!rdl_grid_is_set(node->grid)) {
        for (int64_t c = 0; c < node->channels; c++)
            multipliers[c] = (float)fmin(x * node->weight_scales[c], FLT_MAX);
        node->multipliers = multipliers;
        return;
    }
    const double other = node->input_count > 1 ? rdl_input_of(graph, node, 1)->grid.scale : 0;
    float *own = node->input_multipliers;
    switch (node->op) {
    case RDL_OP_CONVOLUTION:
    case RDL_OP_LINEAR:
        for (int64_t c = 0; c < node->channels; c++)
            multipliers[c] = constant(x * node->weight_scales[c] / y);
        node->multipliers = multipliers;
        own[1] = constant(other / y);
        break;
    case RDL_OP_ADD:
    case RDL_OP_RELU:
    case RDL_OP_RELU6:
    case RDL_OP_REQUANTIZE:
        own[0] = constant(x / y);
        own[1] = constant(other / y);
        break;
    case RDL_OP_MULTIPLY: own[0] = constant(x * other / y); break;
    case RDL_OP_SCALE: own[0] = constant(node->factor * x / y); break;
    case RDL_OP_INPUT:
    case RDL_OP_OUTPUT:
    case RDL_OP_BATCH_NORM:
    case RDL_OP_BIAS:
    case RDL_OP_CONCAT:
    case RDL_OP_MAX_POOL:
    case RDL_OP_AVERAGE_POOL:
    case RDL_OP_GLOBAL_POOL:
    case RDL_OP_RESHAPE:
    case RDL_OP_TRANSPOSE:
    case RDL_OP_SLICE:
    case RDL_OP_RESIZE:
    case RDL_OP_TABLE:
    case RDL_OP_FAKE_QUANTIZE:
    case RDL_OP_QUANTIZE:
    case RDL_OP_DEQUANTIZE: break;
    }
}

rdl_status rdl_converted_append(rdl_graph *graph, const rdl_node *node) {
    if (rdl_is(node, RDL_FLOAT_ONLY)) return RDL_INVALID("no converted graph holds this operator");
    const bool makes_codes =
        node->op == RDL_OP_QUANTIZE || !rdl_grid_equal(node->grid, (rdl_grid){0});
    rdl_status status = makes_codes ? rdl_grid_check(node->grid) : RDL_OK;
    if (status == RDL_OK) status = check_links(graph, node);
    if (status == RDL_OK) status = check_numbers(graph, node);
    if (status != RDL_OK) return status;
    if (!makes_codes && !node->weight_codes) return rdl_graph_append(graph, node);
    rdl_heap heap = {0};
    float *multipliers = rdl_heap_take(&heap, (size_t)node->channels, sizeof *multipliers);
    if (!multipliers) return RDL_OUT_OF_MEMORY;
    rdl_node whole = *node;
    if (makes_codes) set_clamp(&whole);
    set_multipliers(graph, &whole, multipliers);
    status = rdl_graph_append(graph, &whole);
    rdl_heap_free(&heap);
    return status;
}

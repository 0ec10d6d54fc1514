#include "graph/converted.h"

#include "core/status.h"

/* Whether the node takes that input as floats, or else as codes. */
static bool reads_floats(const rdl_node *node, int input) {
    if (node->op == RDL_OP_QUANTIZE || node->op == RDL_OP_DEQUANTIZE)
        return node->op == RDL_OP_QUANTIZE;
    return !rdl_grid_is_set(node->grid) && (input > 0 || !node->weight_codes);
}

static rdl_status check_links(const rdl_graph *graph, const rdl_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        const rdl_node *input = rdl_input_of(graph, node, i);
        if (reads_floats(node, i) == rdl_grid_is_set(input->grid))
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

static void set_clamp(rdl_node *node) {
    const rdl_grid grid = node->grid;
    const rdl_activation_function function = rdl_function_of(node);
    node->low = function == RDL_FUNCTION_NONE ? grid.min : grid.zero_point;
    node->high = grid.max;
    if (function == RDL_FUNCTION_RELU6)
        node->high = (int32_t)fmin(grid.max, grid.zero_point + (double)rintf(6 / grid.scale));
}

rdl_status rdl_converted_append(rdl_graph *graph, const rdl_node *node) {
    if (rdl_is(node, RDL_FLOAT_ONLY)) return RDL_INVALID("no converted graph holds this operator");
    const bool has_grid = node->op == RDL_OP_QUANTIZE || !rdl_grid_equal(node->grid, (rdl_grid){0});
    rdl_status status = has_grid ? rdl_grid_check(node->grid) : RDL_OK;
    if (status == RDL_OK) status = check_links(graph, node);
    if (status != RDL_OK) return status;
    const unsigned most = rdl_is(node, RDL_TAKES_FUNCTION) ? RDL_FUNCTION_RELU6 : RDL_FUNCTION_NONE;
    if ((unsigned)node->function > most)
        return RDL_INVALID("it cannot have function %d", (int)node->function);

    const rdl_operator_info *info = rdl_operator_info_of(node->op);
    rdl_heap heap = {0};
    rdl_node whole = *node;
    if (has_grid) set_clamp(&whole);
    if (info->complete) status = info->complete(graph, &whole, &heap);
    if (status == RDL_OK) status = rdl_graph_append(graph, &whole);
    rdl_heap_free(&heap);
    return status;
}

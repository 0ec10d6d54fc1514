/* Making a ReLU or ReLU6 the clamp of the node before it. */
#include "graph/passes/passes.h"

rdl_status rdl_fuse_activation(rdl_draft *draft, rdl_item *item) {
    const rdl_activation_function function = rdl_operator_info_of(item->node.op)->function;
    if (function == RDL_FUNCTION_NONE) return RDL_OK;
    rdl_item *producer = item->inputs[0];
    rdl_node *node = &producer->node;
    if (!rdl_is(node, RDL_TAKES_FUNCTION) || node->function != RDL_FUNCTION_NONE ||
        producer->readers != 1)
        return RDL_OK;
    /* Clamping commutes with rounding, so one grid may be on either side or both. Two may not. */
    if (!rdl_grid_is_set(node->grid)) node->grid = item->node.grid;
    if (rdl_grid_is_set(item->node.grid) && !rdl_grid_equal(node->grid, item->node.grid))
        return RDL_OK;
    node->function = function;
    rdl_draft_absorb(draft, producer, item);
    return RDL_OK;
}

/* Inferring which tensors cannot be negative. Weights are never looked at, as training changes
 * them. */
#include "graph/passes/passes.h"

rdl_status rdl_infer_sign(rdl_draft *draft, rdl_item *item) {
    (void)draft;
    rdl_node *node = &item->node;
    bool inherited = rdl_is(node, RDL_KEEPS_SIGN) && node->factor >= 0;
    for (int i = 0; i < node->input_count; i++)
        inherited &= item->inputs[i]->node.non_negative;
    node->non_negative |= inherited || rdl_function_of(node) != RDL_FUNCTION_NONE ||
                          (rdl_grid_is_set(node->grid) && !rdl_grid_has_negatives(node->grid));
    return RDL_OK;
}

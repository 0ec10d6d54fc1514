/* Adding a bias node's constants to a layer's bias. */
#include "graph/passes/passes.h"

rdl_status rdl_fuse_bias(rdl_draft *draft, rdl_item *item) {
    const rdl_node *node = &item->node;
    if (node->op != RDL_OP_BIAS) return RDL_OK;
    rdl_item *layer = rdl_weighted_before(draft, item, node->axis);
    if (!layer) return RDL_OUT_OF_MEMORY;
    for (int64_t channel = 0; channel < layer->node.channels; channel++)
        layer->bias[channel] += node->bias[channel % node->shape[node->axis]];
    return rdl_weighted_absorb(draft, layer, item);
}

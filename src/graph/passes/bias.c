/* Adding a bias node's constants to a filter's bias. */
#include "graph/passes/passes.h"

rdl_status rdl_fuse_bias(rdl_draft *draft, rdl_item *item) {
    const rdl_node *node = &item->node;
    if (node->op != RDL_OP_BIAS) return RDL_OK;
    rdl_item *filter = rdl_filter_before(draft, item, node->axis);
    if (!filter) return RDL_OUT_OF_MEMORY;
    for (int64_t channel = 0; channel < filter->node.channels; channel++)
        filter->bias[channel] += node->bias[channel % node->shape[node->axis]];
    return rdl_filter_absorb(draft, filter, item);
}

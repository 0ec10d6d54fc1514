/* Making one term of a sum the residual of the layer that makes the other. */
#include <string.h>

#include "graph/passes/passes.h"

rdl_status rdl_fuse_residual(rdl_draft *draft, rdl_item *item) {
    if (item->node.op != RDL_OP_ADD) return RDL_OK;
    rdl_item *const *terms = item->inputs;
    if (memcmp(terms[0]->node.shape, terms[1]->node.shape, sizeof item->node.shape) != 0)
        return RDL_OK;
    const int own = rdl_item_can_absorb(terms[0]) ? 0 : 1;
    rdl_item *layer = terms[own];
    if (!rdl_item_can_absorb(layer)) return RDL_OK;
    layer->inputs[layer->node.input_count++] = terms[1 - own];
    rdl_draft_absorb(draft, layer, item);
    return RDL_OK;
}

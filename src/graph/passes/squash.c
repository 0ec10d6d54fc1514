/* Removing a quantize or requantize node whose input has its grid already. */
#include "graph/passes/passes.h"

rdl_status rdl_squash(rdl_draft *draft, rdl_item *item) {
    if (rdl_is(&item->node, RDL_QUANTIZES) && rdl_grid_is_set(item->node.grid) &&
        rdl_grid_equal(item->node.grid, item->inputs[0]->node.grid))
        rdl_draft_bypass(draft, item);
    return RDL_OK;
}

/* Taking grids forward through the operators that keep them, and giving a concat's inputs one. */
#include "graph/passes/passes.h"

/* Unset if calibration has to settle it. */
static rdl_grid shared_grid(const rdl_item *item) {
    const rdl_grid first = item->inputs[0]->node.grid;
    rdl_grid cover = first;
    bool same = true, known = true;
    for (int i = 0; i < item->node.input_count; i++) {
        const rdl_grid grid = item->inputs[i]->node.grid;
        same &= rdl_grid_equal(grid, first);
        known &= rdl_grid_is_set(grid);
        cover = rdl_grid_cover(cover, grid);
    }
    if (same) return first;
    return known && !rdl_grid_is_set(item->wanted) ? cover : item->wanted;
}

rdl_status rdl_propagate_grid(rdl_draft *draft, rdl_item *item) {
    rdl_node *node = &item->node;
    if (rdl_is(node, RDL_BOUNDED) && !rdl_grid_is_set(node->grid))
        node->grid = item->inputs[0]->node.grid;
    if (!rdl_is(node, RDL_MOVES)) return RDL_OK;
    node->grid = shared_grid(item);
    for (int i = 0; i < node->input_count; i++) {
        if (rdl_grid_equal(item->inputs[i]->node.grid, node->grid)) continue;
        rdl_item *bridge = rdl_draft_insert(draft, item, i, RDL_OP_REQUANTIZE);
        if (!bridge) return RDL_OUT_OF_MEMORY;
        bridge->node.grid = node->grid;
    }
    return RDL_OK;
}

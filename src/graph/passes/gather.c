/* Taking the grids of fake-quantize nodes back to the nodes that compute their values. */
#include "graph/passes/passes.h"

static bool is_activation(const rdl_item *item) {
    return rdl_operator_info_of(item->node.op)->function != RDL_FUNCTION_NONE;
}

static void mark_on_grid(rdl_item *item) {
    item->on_grid = rdl_is(&item->node, RDL_MOVES) || is_activation(item);
    for (int i = 0; i < item->node.input_count; i++)
        item->on_grid &= item->inputs[i]->on_grid;
    item->on_grid |= rdl_is(&item->node, RDL_QUANTIZES);
}

/* Decides the item's grid once all its readers have asked. For a reader that takes floats, a
 * fake-quantize node's grid is only a guess at the range that it needs. */
static void settle(rdl_item *item) {
    /* A ReLU of codes needs no guess: its input's grid serves every reader exactly. */
    if (is_activation(item) && item->on_grid && (item->read_float || item->disputed))
        item->wanted = (rdl_grid){0};
    if (!item->read_float || !rdl_grid_is_set(item->wanted)) return;
    if (!item->read_whole) {
        item->wanted = (rdl_grid){0};
    } else if (!item->node.non_negative && !rdl_grid_has_negatives(item->wanted)) {
        item->wanted = rdl_grid_for(rdl_grid_threshold(item->wanted), false);
    }
}

static void want(rdl_item *item, rdl_grid grid) {
    item->disputed |= rdl_grid_is_set(grid) && rdl_grid_is_set(item->wanted) &&
                      !rdl_grid_equal(grid, item->wanted);
    item->wanted = rdl_grid_cover(grid, item->wanted);
}

static void ask(rdl_item *input, const rdl_item *reader) {
    const rdl_node *node = &reader->node;
    if (rdl_is(node, RDL_QUANTIZES)) {
        want(input, node->grid);
        input->read_whole = true;
    } else if (rdl_is(node, RDL_MOVES)) {
        want(input, reader->wanted);
        input->disputed |= reader->disputed;
        input->read_whole |= reader->read_whole && !rdl_is(node, RDL_DROPS);
        input->read_float |= reader->read_float;
    } else {
        input->read_float = true;
    }
}

void rdl_gather_grids(rdl_draft *draft) {
    for (rdl_item *item = draft->first; item; item = item->next)
        mark_on_grid(item);
    for (rdl_item *item = draft->last; item; item = item->previous) {
        rdl_node *node = &item->node;
        settle(item);
        for (int i = 0; i < node->input_count; i++)
            ask(item->inputs[i], item);
        if (rdl_is(node, RDL_QUANTIZES)) {
            /* An input's floats are at hand, so each of its grids is reached in one rounding. */
            const bool from_floats = item->inputs[0]->node.op == RDL_OP_INPUT;
            node->op = from_floats ? RDL_OP_QUANTIZE : RDL_OP_REQUANTIZE;
        } else if (!rdl_is(node, RDL_MOVES)) {
            node->grid = item->wanted;
        }
    }
}

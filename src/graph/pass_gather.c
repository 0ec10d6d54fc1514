/* Taking the grids of fake-quantize nodes back to the nodes that compute their values. */
#include "graph/passes.h"

/* Once all the readers have asked. A grid is only a guess at the range that other readers need. */
static void settle(rdl_item *item) {
    if (!item->read_float || !rdl_grid_is_set(item->wanted)) return;
    if (!item->read_whole) {
        item->wanted = (rdl_grid){0};
    } else if (!item->node.non_negative && !rdl_grid_has_negatives(item->wanted)) {
        item->wanted = rdl_grid_for(rdl_grid_threshold(item->wanted), false);
    }
}

static void ask(rdl_item *input, const rdl_item *reader) {
    const rdl_node *node = &reader->node;
    if (rdl_is(node, RDL_REGRIDS)) {
        input->wanted = rdl_grid_cover(node->grid, input->wanted);
        input->read_whole = true;
    } else if (rdl_is(node, RDL_MOVES)) {
        input->wanted = rdl_grid_cover(reader->wanted, input->wanted);
        input->read_whole |= reader->read_whole && !rdl_is(node, RDL_DROPS);
        input->read_float |= reader->read_float;
    } else {
        input->read_float = true;
    }
}

void rdl_gather_grids(rdl_draft *draft) {
    for (rdl_item *item = draft->last; item; item = item->previous) {
        rdl_node *node = &item->node;
        settle(item);
        for (int i = 0; i < node->input_count; i++)
            ask(item->inputs[i], item);
        if (rdl_is(node, RDL_REGRIDS)) {
            /* An input's floats are at hand, so each of its grids is reached in one rounding. */
            const bool from_floats = item->inputs[0]->node.op == RDL_OP_INPUT;
            node->op = from_floats ? RDL_OP_QUANTIZE : RDL_OP_REQUANTIZE;
        } else if (!rdl_is(node, RDL_MOVES)) {
            node->grid = item->wanted;
        }
    }
}

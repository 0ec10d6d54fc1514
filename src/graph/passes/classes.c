/* Tensors that are joined by moves of codes share a grid, and so a sign. */
#include "graph/passes/passes.h"

static rdl_item *root_of(rdl_item *item) {
    while (item->leader) {
        if (item->leader->leader) item->leader = item->leader->leader;
        item = item->leader;
    }
    return item;
}

static void join(rdl_item *a, rdl_item *b) {
    if (a == b) return;
    rdl_item *first = a->index < b->index ? a : b, *second = first == a ? b : a;
    second->leader = first;
    first->node.non_negative &= second->node.non_negative;
}

void rdl_find_classes(rdl_draft *draft) {
    int32_t count = 0;
    for (rdl_item *item = draft->first; item; item = item->next) {
        item->index = count++;
        item->leader = NULL;
        for (int i = 0; rdl_is(&item->node, RDL_MOVES) && i < item->node.input_count; i++)
            join(root_of(item), root_of(item->inputs[i]));
    }
    for (rdl_item *item = draft->first; item; item = item->next) {
        if (!item->leader) continue;
        item->leader = root_of(item->leader);
        item->node.non_negative = item->leader->node.non_negative;
    }
}

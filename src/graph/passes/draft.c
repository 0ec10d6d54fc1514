#include "graph/passes/draft.h"

#include <string.h>

#include "core/status.h"

/* Before `next`, or last if that is NULL. */
static void link_item(rdl_draft *draft, rdl_item *item, rdl_item *next) {
    item->next = next;
    item->previous = next ? next->previous : draft->last;
    *(item->previous ? &item->previous->next : &draft->first) = item;
    *(next ? &next->previous : &draft->last) = item;
}

static void unlink_item(rdl_draft *draft, const rdl_item *item) {
    *(item->previous ? &item->previous->next : &draft->first) = item->next;
    *(item->next ? &item->next->previous : &draft->last) = item->previous;
}

/* Leaves space for a residual. */
static rdl_item **take_inputs(rdl_draft *draft, int32_t count) {
    return (rdl_item **)rdl_heap_take(&draft->heap, (size_t)count + 1, sizeof(rdl_item *));
}

rdl_status rdl_draft_start(const rdl_graph *graph, rdl_draft *draft) {
    *draft = (rdl_draft){0};
    rdl_item *items = rdl_heap_take(&draft->heap, (size_t)graph->count, sizeof *items);
    if (!items) return RDL_OUT_OF_MEMORY;
    bool has_output = false;
    for (int32_t index = graph->count - 1; index >= 0; index--) {
        const rdl_node *node = &graph->nodes[index];
        rdl_item *item = &items[index];
        has_output |= node->op == RDL_OP_OUTPUT;
        if (item->readers == 0 && node->op != RDL_OP_INPUT && node->op != RDL_OP_OUTPUT) continue;
        item->node = *node;
        item->source = index;
        item->last_fused = item;
        item->inputs = take_inputs(draft, node->input_count);
        if (!item->inputs) return RDL_OUT_OF_MEMORY;
        for (int i = 0; i < node->input_count; i++) {
            item->inputs[i] = &items[node->inputs[i]];
            item->inputs[i]->readers++;
        }
        link_item(draft, item, draft->first);
    }
    return has_output ? RDL_OK : RDL_INVALID("the graph has no output node");
}

rdl_status rdl_draft_sweep(rdl_draft *draft, rdl_rule *rule) {
    for (rdl_item *item = draft->first, *next; item; item = next) {
        next = item->next;
        for (int i = 0; i < item->node.input_count; i++) {
            while (item->inputs[i]->replacement)
                item->inputs[i] = item->inputs[i]->replacement;
        }
        const rdl_status status = rule(draft, item);
        if (status != RDL_OK) return rdl_blame(status, item->source, &item->node);
    }
    return RDL_OK;
}

rdl_item *rdl_draft_insert(rdl_draft *draft, rdl_item *reader, int input, rdl_operator op) {
    rdl_item *item = rdl_heap_take(&draft->heap, 1, sizeof *item);
    rdl_item **inputs = take_inputs(draft, 1);
    if (!item || !inputs) return NULL;
    inputs[0] = reader->inputs[input];
    const rdl_node *from = &inputs[0]->node;
    *item =
        (rdl_item){.node = {.op = op, .input_count = 1, .rank = from->rank, .origin = from->origin},
                   .inputs = inputs,
                   .readers = 1,
                   .source = -1,
                   .last_fused = item};
    memcpy(item->node.shape, from->shape, sizeof from->shape);
    reader->inputs[input] = item;
    link_item(draft, item, reader);
    return item;
}

void rdl_draft_bypass(rdl_draft *draft, rdl_item *item) {
    item->replacement = item->inputs[0];
    item->replacement->readers += item->readers - 1;
    unlink_item(draft, item);
}

void rdl_draft_absorb(rdl_draft *draft, rdl_item *producer, rdl_item *item) {
    unlink_item(draft, producer);
    link_item(draft, producer, item);
    unlink_item(draft, item);
    item->replacement = producer;
    producer->readers = item->readers;
    producer->node.origin = item->node.origin;
    producer->last_fused->next_fused = item;
    producer->last_fused = item;
}

bool rdl_item_can_absorb(const rdl_item *item) {
    return rdl_is(&item->node, RDL_WEIGHTED) && item->readers == 1 && item->node.input_count == 1 &&
           item->node.function == RDL_FUNCTION_NONE && !rdl_grid_is_set(item->node.grid);
}

rdl_status rdl_draft_finish(rdl_draft *draft, rdl_graph *graph) {
    /* Neither list of a node can be longer. */
    int32_t *inputs = rdl_heap_take(&draft->heap, RDL_GRAPH_MAX_NODES, 2 * sizeof *inputs);
    if (!inputs) return RDL_OUT_OF_MEMORY;
    int32_t *fused = inputs + RDL_GRAPH_MAX_NODES;
    rdl_status status = RDL_OK;
    for (rdl_item *item = draft->first; item && status == RDL_OK; item = item->next) {
        rdl_node node = item->node;
        item->index = graph->count;
        node.leader = (item->leader ? item->leader : item)->index;
        node.inputs = inputs;
        node.fused = fused;
        for (int i = 0; i < node.input_count; i++)
            inputs[i] = item->inputs[i]->index;
        for (const rdl_item *part = item; part; part = part->next_fused) {
            if (part->source >= 0) fused[node.fused_count++] = part->source;
        }
        status = rdl_graph_append(graph, &node);
    }
    return status;
}

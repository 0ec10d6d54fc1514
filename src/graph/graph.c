#include "graph/graph.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "graph/operator.h"
#include "tensor/team.h"

typedef union rdl_allocation {
    union rdl_allocation *previous;
    max_align_t alignment;
} rdl_allocation;

void *rdl_heap_take(rdl_heap *heap, size_t count, size_t size) {
    rdl_allocation *allocation =
        count < SIZE_MAX / 2 / size ? calloc(1, sizeof *allocation + count * size) : NULL;
    if (!allocation) {
        rdl_set_error("out of memory for %zu items of %zu bytes", count, size);
        return NULL;
    }
    allocation->previous = heap->last;
    heap->last = allocation;
    return allocation + 1;
}

void rdl_heap_free(rdl_heap *heap) {
    while (heap->last) {
        rdl_allocation *allocation = heap->last;
        heap->last = allocation->previous;
        free(allocation);
    }
}

rdl_status rdl_graph_create(rdl_graph **graph) {
    if (!graph) return RDL_INVALID("graph must not be NULL");
    rdl_graph *created = calloc(1, sizeof *created);
    if (!created) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a graph");
    *graph = created;
    return RDL_OK;
}

void rdl_graph_free(rdl_graph *graph) {
    if (!graph) return;
    rdl_heap_free(&graph->heap);
    for (int32_t i = 0; i < graph->count; i++) {
        rdl_weight_panels_release(graph->weights[i].panels);
        free(graph->weights[i].codes);
    }
    free(graph->weights);
    free(graph->nodes);
    free(graph);
}

rdl_status rdl_graph_hand_over(rdl_status status, rdl_graph *made, rdl_graph **result) {
    if (status == RDL_OK) {
        *result = made;
    } else {
        rdl_graph_free(made);
    }
    return status;
}

rdl_status rdl_graph_expect(const rdl_graph *graph, rdl_stage stage) {
    static const char *const names[] = {"float", "prepared", "converted"};
    if (!graph) return RDL_INVALID("the graph must not be NULL");
    if (graph->stage == stage) return RDL_OK;
    return RDL_INVALID("this takes a %s graph, not a %s one", names[stage], names[graph->stage]);
}

rdl_status rdl_graph_node_count(const rdl_graph *graph, int32_t *count) {
    if (!graph || !count) return RDL_INVALID("graph and count must not be NULL");
    *count = graph->count;
    return RDL_OK;
}

static rdl_status check_index(const rdl_graph *graph, int32_t index) {
    if (!graph) return RDL_INVALID("graph must not be NULL");
    if (index >= 0 && index < graph->count) return RDL_OK;
    return RDL_INVALID("there is no node %d in a graph of %d", index, graph->count);
}

/* Threads that read the graph may race to make the copy. */
static rdl_status lend_codes(struct rdl_node_weights *own, const int8_t **codes) {
    int8_t *kept = atomic_load(&own->codes);
    if (!kept) {
        void *made;
        const rdl_status status = rdl_allocate(rdl_weight_count(own->panels), 1, &made);
        if (status != RDL_OK) return status;
        rdl_weight_panels_read(own->panels, made);
        if (atomic_compare_exchange_strong(&own->codes, &kept, made)) kept = made;
        if (kept != made) free(made);
    }
    *codes = kept;
    return RDL_OK;
}

rdl_status rdl_graph_node(const rdl_graph *graph, int32_t index, rdl_node *node) {
    rdl_status status = check_index(graph, index);
    if (status != RDL_OK) return status;
    rdl_node whole = graph->nodes[index];
    if (graph->weights[index].panels)
        status = lend_codes(&graph->weights[index], &whole.weight_codes);
    return status == RDL_OK ? rdl_write_struct("node", node, &whole, sizeof whole) : status;
}

rdl_status rdl_graph_outline(const rdl_graph *graph, int32_t index, rdl_node *node) {
    const rdl_status status = check_index(graph, index);
    if (status != RDL_OK) return status;
    return rdl_write_struct("node", node, &graph->nodes[index], sizeof *node);
}

rdl_status rdl_graph_weight_codes(const rdl_graph *graph, int32_t index, int8_t *codes,
                                  size_t capacity) {
    const rdl_status status = check_index(graph, index);
    if (status != RDL_OK) return status;
    const rdl_weight_panels *panels = graph->weights[index].panels;
    if (!panels) return RDL_INVALID("node %d has no int8 weights", index);
    if (!codes) return RDL_INVALID("codes must not be NULL");
    if (capacity < (size_t)rdl_weight_count(panels))
        return RDL_INVALID("capacity is %zu, but node %d has %" PRId64 " weights", capacity, index,
                           rdl_weight_count(panels));
    rdl_weight_panels_read(panels, codes);
    return RDL_OK;
}

rdl_status rdl_blame(rdl_status status, int32_t index, const rdl_node *node) {
    if (status == RDL_OK) return status;
    const char *op = rdl_operator_name(node->op);
    if (!op) return RDL_FAIL(status, "node %d: %s", index, rdl_last_error());
    if (!node->name) return RDL_FAIL(status, "node %d (%s): %s", index, op, rdl_last_error());
    return RDL_FAIL(status, "node %d (%s %s): %s", index, op,
                    rdl_quote(node->name, strlen(node->name)).text, rdl_last_error());
}

static rdl_status reserve_node(rdl_graph *graph) {
    const int most =
        graph->stage == RDL_STAGE_FLOAT ? RDL_GRAPH_MAX_NODES : RDL_GRAPH_MAX_MADE_NODES;
    if (graph->count == most) return RDL_INVALID("the graph may hold at most %d nodes", most);
    if (graph->count < graph->capacity) return RDL_OK;
    const int32_t capacity = graph->capacity ? 2 * graph->capacity : 16;
    rdl_node *nodes = realloc(graph->nodes, (size_t)capacity * sizeof *nodes);
    if (nodes) graph->nodes = nodes;
    void *weights =
        nodes ? realloc(graph->weights, (size_t)capacity * sizeof *graph->weights) : NULL;
    if (!weights) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for %d nodes", capacity);
    graph->weights = weights;
    graph->capacity = capacity;
    return RDL_OK;
}

static const void *keep(rdl_graph *graph, const void *array, int64_t count, size_t size,
                        rdl_status *status) {
    if (!array || count == 0 || *status != RDL_OK) return NULL;
    void *copy = rdl_heap_take(&graph->heap, (size_t)count, size);
    if (copy) return memcpy(copy, array, (size_t)count * size);
    *status = RDL_OUT_OF_MEMORY;
    return NULL;
}

rdl_status rdl_graph_append(rdl_graph *graph, const rdl_node *node) {
    const rdl_parameter_shape shape = rdl_parameter_shape_of(graph, node);
    const int64_t channels = shape.channels, weights = channels * shape.depth;
    rdl_status status = reserve_node(graph);
    rdl_node own = *node;
    own.struct_size = sizeof own;
#define KEEP(field, count) own.field = keep(graph, own.field, count, sizeof *own.field, &status)
    KEEP(name, own.name ? (int64_t)strlen(own.name) + 1 : 0);
    KEEP(inputs, own.input_count);
    KEEP(weights, weights);
    KEEP(bias, channels);
    KEEP(mean, channels);
    KEEP(variance, channels);
    KEEP(weight_scales, channels);
    KEEP(fused, own.fused_count);
    KEEP(bias_codes, channels);
    KEEP(multipliers, channels);
    KEEP(table, 256);
    KEEP(instructions, own.instruction_count);
#undef KEEP
    rdl_weight_panels *panels = NULL;
    if (status == RDL_OK && own.weight_codes)
        status = rdl_weight_panels_make(node, shape.depth, &panels);
    if (status != RDL_OK) return status;
    own.weight_codes = NULL;
    graph->weights[graph->count].panels = panels;
    atomic_init(&graph->weights[graph->count].codes, NULL);
    graph->nodes[graph->count++] = own;
    return RDL_OK;
}

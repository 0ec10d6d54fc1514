/* A graph's storage.
 *
 * This folder builds, converts, saves and loads graphs, and includes nothing from those below it.
 * passes/ prepares a graph, and run/ runs a converted one. ops/ has the operators, which use this
 * folder and run/, and are reached only through graph/operator.h. */
#ifndef RDL_GRAPH_GRAPH_H
#define RDL_GRAPH_GRAPH_H

#include <roundel/graph.h>

#include "graph/weight_panels.h"

/* Passes add nodes, so what they make may be larger than what a caller may build. */
enum { RDL_GRAPH_MAX_MADE_NODES = 4 * RDL_GRAPH_MAX_NODES };

typedef enum rdl_stage { RDL_STAGE_FLOAT, RDL_STAGE_PREPARED, RDL_STAGE_CONVERTED } rdl_stage;

/* Allocations that are freed together. */
typedef struct rdl_heap {
    union rdl_allocation *last;
} rdl_heap;

/* Zeros; or NULL, with the error's message set. */
void *rdl_heap_take(rdl_heap *heap, size_t count, size_t size);
void rdl_heap_free(rdl_heap *heap);

struct rdl_graph {
    rdl_stage stage;
    int32_t count, capacity;
    rdl_node *nodes; /* None has `weight_codes`: they are in `panels`. */
    struct rdl_node_weights {
        rdl_weight_panels *panels; /* NULL unless the node has int8 weights. */
        int8_t *_Atomic codes;     /* A row-major copy, once rdl_graph_node() has needed one. */
    } * weights;
    rdl_heap heap; /* What the nodes point to. */
};

/* Refuses NULL, and a graph at another stage. */
rdl_status rdl_graph_expect(const rdl_graph *graph, rdl_stage stage);

/* Gives `made` to the caller if `status` is RDL_OK, and else frees it. */
rdl_status rdl_graph_hand_over(rdl_status status, rdl_graph *made, rdl_graph **result);

/* Copies a node whose shape is known, arrays included, without checking it. */
rdl_status rdl_graph_append(rdl_graph *graph, const rdl_node *node);

/* Unless `status` is RDL_OK, puts the node's number, operator and name before the message. */
rdl_status rdl_blame(rdl_status status, int32_t index, const rdl_node *node);

static inline const rdl_node *rdl_input_of(const rdl_graph *graph, const rdl_node *node, int i) {
    return &graph->nodes[node->inputs[i]];
}

#endif

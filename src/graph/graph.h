/* A graph's storage, and the checks that a node passes on its way in. */
#ifndef RDL_GRAPH_GRAPH_H
#define RDL_GRAPH_GRAPH_H

#include <roundel/graph.h>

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
    rdl_node *nodes;
    rdl_heap heap; /* What the nodes point to. */
};

bool rdl_graph_is_converted(const rdl_graph *graph);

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

/* Checks the name, inputs and attributes of the graph's next node, and fills in its shape. */
rdl_status rdl_node_infer(const rdl_graph *graph, rdl_node *node);

/* Refuses values that are not finite. */
rdl_status rdl_check_array(const char *name, const float *values, int64_t count, bool required);

/* The product of the sizes of axes [first, end). */
int64_t rdl_node_span(const rdl_node *node, int first, int end);

/* The length of the node's arrays that have one value a channel, and its weights for each. */
int64_t rdl_node_channels(const rdl_node *node);
int64_t rdl_node_depth(const rdl_graph *graph, const rdl_node *node);
int64_t rdl_weights_depth(const rdl_node *node, const rdl_node *input);

#endif

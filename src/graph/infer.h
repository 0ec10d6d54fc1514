/* The checks that a node passes on its way into a graph, and what operators build theirs from. */
#ifndef RDL_GRAPH_INFER_H
#define RDL_GRAPH_INFER_H

#include "core/status.h"
#include "graph/operator.h"

/* Checks the name, inputs and attributes of the graph's next node, and fills in its shape. */
rdl_status rdl_node_infer(const rdl_graph *graph, rdl_node *node);

/* Both ends are allowed. */
rdl_status rdl_check_within(const char *what, int64_t value, int64_t least, int64_t most);

/* Refuses values that are not finite. */
rdl_status rdl_check_array(const char *name, const float *values, int64_t count, bool required);

typedef struct rdl_node_shape_text {
    char text[24 * RDL_GRAPH_MAX_RANK];
} rdl_node_shape_text;

rdl_node_shape_text rdl_print_node_shape(const rdl_node *node);

/* Of two positive numbers. A product past a limit stays past it. */
static inline int64_t rdl_saturating_product(int64_t a, int64_t b) {
    return a > INT64_MAX / b ? INT64_MAX : a * b;
}

/* The product of the sizes of axes [first, end). */
int64_t rdl_axes_size(const rdl_node *node, int first, int end);

#endif

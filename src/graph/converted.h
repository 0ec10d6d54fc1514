/* The nodes of a converted graph. docs/reference/int8-formulas.md has the formulas. */
#ifndef RDL_GRAPH_CONVERTED_H
#define RDL_GRAPH_CONVERTED_H

#include <math.h>

#include "core/float_env.h"
#include "graph/grid.h"
#include "graph/operator.h"

/* What an operator is given to convert one node. */
typedef struct rdl_node_conversion {
    const rdl_graph *graph; /* The converted one, which holds the node's inputs. */
    rdl_precision precision;
    const float *input_means;   /* NULL, or the node's item of rdl_conversion's. */
    rdl_heap *heap;             /* Lasts until the node has been copied. */
    rdl_float_env *callers_env; /* To go back to while the caller's code runs. */
} rdl_node_conversion;

/* Conversion and loading both add their nodes here. It checks all that the runner relies on and
 * rdl_node_infer() does not, and works out the clamp and the multipliers. */
rdl_status rdl_converted_append(rdl_graph *graph, const rdl_node *node);

static inline bool rdl_makes_codes(const rdl_node *node) { return rdl_grid_is_set(node->grid); }

/* The scale of that input, or 0 if the node has fewer. */
static inline double rdl_input_scale(const rdl_graph *graph, const rdl_node *node, int input) {
    return input < node->input_count ? rdl_input_of(graph, node, input)->grid.scale : 0;
}

/* A ratio of scales, held where its product with any int32 is finite. */
static inline float rdl_multiplier(double ratio) {
    return (float)fmax(-0x1p64, fmin(ratio, 0x1p64));
}

#endif

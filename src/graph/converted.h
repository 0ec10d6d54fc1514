/* The nodes of a converted graph. docs/reference/int8-formulas.md has the formulas. */
#ifndef RDL_GRAPH_CONVERTED_H
#define RDL_GRAPH_CONVERTED_H

#include "graph/graph.h"

/* Conversion and loading both add their nodes here. It checks all that the executor relies on and
 * rdl_node_infer() does not, and works out the clamp and the multipliers. */
rdl_status rdl_converted_append(rdl_graph *graph, const rdl_node *node);

/* Whether the node takes that input as floats, or else as codes. */
bool rdl_reads_floats(const rdl_node *node, int input);

/* Whether no input can overflow a channel's sum. */
bool rdl_sum_fits(double bias, const int8_t *codes, int64_t depth);

/* Replaces a filter's float weights and bias by integers, which go in `heap`. `means` is NULL, or
 * an item of rdl_conversion's `input_means`. */
rdl_status rdl_quantize_weights(rdl_node *node, const rdl_node *input, const float *means,
                                rdl_heap *heap);

#endif

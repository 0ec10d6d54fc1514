/* The functions of rdl_operator_info for an operator with weights and a bias. Converted, it has
 * int8 weights with a scale for each channel and an int32 bias, unless it runs in floats. */
#ifndef RDL_GRAPH_OPS_SHARED_WEIGHTS_H
#define RDL_GRAPH_OPS_SHARED_WEIGHTS_H

#include "graph/converted.h"
#include "graph/stream.h"

rdl_status rdl_take_weights(const rdl_graph *graph, const rdl_node *given, rdl_node *node);
rdl_status rdl_convert_weights(const rdl_node_conversion *conversion, rdl_node *node);
void rdl_transfer_weights(rdl_stream *stream, const rdl_graph *graph, rdl_node *node);
rdl_status rdl_complete_weights(const rdl_graph *graph, rdl_node *node, rdl_heap *heap);

#endif

/* A graph as its passes see it. */
#ifndef RDL_GRAPH_GRAPH_H
#define RDL_GRAPH_GRAPH_H

#include <roundel/graph.h>

bool rdl_graph_is_converted(const rdl_graph *graph);

#endif

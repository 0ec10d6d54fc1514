/* Float graphs with random weights, whose values stay near 1, and their conversion. */
#ifndef RDL_TESTS_RANDOM_GRAPH_H
#define RDL_TESTS_RANDOM_GRAPH_H

#include "graph_reference.h"

typedef struct builder {
    rdl_graph *graph;
    uint64_t seed;
    bool zero_points; /* Some tensors get a fake-quantize node with a random grid. */
} builder;

builder start_graph(uint64_t seed, bool zero_points);

/* Both ends included. */
int64_t draw(builder *b, int64_t low, int64_t high);
float draw_real(builder *b, float low, float high);

rdl_node node_of(const rdl_graph *graph, int32_t index);

/* Adds a node that reads `x`, or nothing if that is -1, and `y` unless that is. One of a
 * convolution or linear node without weights gets random ones. */
int32_t add_node(builder *b, rdl_node node, int32_t x, int32_t y);

/* Adds an operator, and whatever more it needs, that suits the shape of `x`. */
int32_t add_random(builder *b, int32_t x);

/* Converts the graph under random ranges, and frees it. */
rdl_graph *finish_graph(builder *b);

#endif

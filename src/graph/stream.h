/* Little-endian numbers in a model's file. The same calls write and read them, so the two cannot
 * disagree. */
#ifndef RDL_GRAPH_STREAM_H
#define RDL_GRAPH_STREAM_H

#include "graph/graph.h"

/* Reads if it has a source, writes if it has a target, and else only counts. After a failure
 * nothing more happens. */
typedef struct rdl_stream {
    const uint8_t *source;
    uint8_t *target;
    size_t used, size;
    rdl_status status;
    rdl_heap heap;                   /* The arrays of the node being read. */
    const rdl_weight_panels *panels; /* Of the node being written. */
} rdl_stream;

void rdl_stream_numbers(rdl_stream *s, void *values, size_t count, size_t size);

#define RDL_STREAM_NUMBER(s, value) rdl_stream_numbers(s, &(value), 1, sizeof(value))

/* Returns `values` if writing. What is read is followed by a zero. */
const void *rdl_stream_array(rdl_stream *s, const void *values, size_t count, size_t size);

/* Reads `count` int8 weights, or writes those of the stream's panels and returns NULL. */
const int8_t *rdl_stream_weight_codes(rdl_stream *s, size_t count);

#endif

/* The int8 weights of a convolution or linear node, in the prepared layout of storage/panels.h. It
 * is their only copy, which a graph shares with its runners on any backend.
 *
 * Each group starts a panel, and each row holds a channel's weights by tap and then by input
 * channel, followed by zeros. Weights stay signed, as the unsigned operand of a product is the
 * activation. */
#ifndef RDL_GRAPH_WEIGHT_PANELS_H
#define RDL_GRAPH_WEIGHT_PANELS_H

#include <roundel/graph.h>

typedef struct rdl_weight_panels {
    _Atomic int64_t shares;
    bool depthwise;       /* Each group has one input and one output, so they count as one group. */
    int64_t groups, rows; /* `rows` are the outputs of a group. */
    int64_t taps, inputs, width;
    int64_t group_size; /* In bytes. */
    uint8_t *bytes;
    int32_t *sums; /* Of each channel's weights, which is what a zero point multiplies. */
} rdl_weight_panels;

/* From the `weight_codes` of a node that has `depth` for each channel. The caller gets one share.
 */
rdl_status rdl_weight_panels_make(const rdl_node *node, int64_t depth, rdl_weight_panels **panels);

rdl_weight_panels *rdl_weight_panels_share(rdl_weight_panels *panels);

/* The last share frees them. NULL is ignored. */
void rdl_weight_panels_release(rdl_weight_panels *panels);

static inline int64_t rdl_weight_count(const rdl_weight_panels *panels) {
    return panels->groups * panels->rows * panels->taps * panels->inputs;
}

/* Gives back the `weight_codes`. */
void rdl_weight_panels_read(const rdl_weight_panels *panels, int8_t *codes);

#endif

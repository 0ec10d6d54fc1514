/* Finding or making the filter that takes in a batch norm or a bias. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/status.h"
#include "graph/passes/passes.h"

static bool is_viewed(const rdl_item *filter, const rdl_item *item) {
    return memcmp(filter->node.shape, item->node.shape, sizeof item->node.shape) != 0;
}

/* A depthwise convolution that changes nothing. If the tensor is not one that a convolution takes,
 * or the axis is not the channels, it reads a view whose channels are the axes up to that one. */
static rdl_item *insert_identity(rdl_draft *draft, rdl_item *item, int axis) {
    const rdl_node *node = &item->node;
    const int64_t channels = rdl_node_span(node, 1, axis + 1);
    if (axis != 1 || node->rank < 3 || node->rank > 4) {
        rdl_item *view = rdl_draft_insert(draft, item, 0, RDL_OP_RESHAPE);
        if (!view) return NULL;
        const int64_t shape[RDL_GRAPH_MAX_RANK] = {1, channels,
                                                   rdl_node_span(node, axis + 1, node->rank)};
        view->node.rank = 3;
        memcpy(view->node.shape, shape, sizeof shape);
    }
    rdl_item *filter = rdl_draft_insert(draft, item, 0, RDL_OP_CONVOLUTION);
    float *ones = rdl_heap_take(&draft->heap, (size_t)channels, sizeof *ones);
    if (!filter || !ones) return NULL;
    for (int64_t i = 0; i < channels; i++)
        ones[i] = 1;
    for (int i = 0; i < filter->node.rank - 2; i++)
        filter->node.window[i] = filter->node.stride[i] = filter->node.dilation[i] = 1;
    filter->node.name = node->name;
    filter->node.channels = filter->node.groups = channels;
    filter->node.weights = filter->weights = ones;
    return filter;
}

rdl_item *rdl_filter_before(rdl_draft *draft, rdl_item *item, int axis) {
    rdl_item *filter = item->inputs[0];
    const int channel_axis = filter->node.op == RDL_OP_LINEAR ? filter->node.rank - 1 : 1;
    if (!rdl_item_is_open_filter(filter) || axis != channel_axis)
        filter = insert_identity(draft, item, axis);
    if (!filter || filter->bias) return filter;
    const size_t channels = (size_t)filter->node.channels;
    filter->bias = rdl_heap_take(&draft->heap, channels, sizeof(float));
    if (!filter->bias) return NULL;
    if (filter->node.bias) memcpy(filter->bias, filter->node.bias, channels * sizeof(float));
    filter->node.bias = filter->bias;
    return filter;
}

rdl_status rdl_filter_absorb(rdl_draft *draft, rdl_item *filter, rdl_item *item) {
    for (int64_t channel = 0; channel < filter->node.channels; channel++) {
        if (!isfinite(filter->bias[channel]))
            return RDL_INVALID("folding it overflows the bias of channel %" PRId64, channel);
    }
    if (!is_viewed(filter, item)) {
        rdl_draft_absorb(draft, filter, item);
        return RDL_OK;
    }
    /* The item stays, to undo the view. */
    rdl_node back = {.op = RDL_OP_RESHAPE, .input_count = 1, .rank = item->node.rank};
    memcpy(back.shape, item->node.shape, sizeof back.shape);
    filter->node.origin = back.origin = item->node.origin;
    filter->source = item->source;
    item->source = -1;
    item->node = back;
    return RDL_OK;
}

/* Finding or making the layer that takes in a batch norm or a bias. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/status.h"
#include "graph/passes/passes.h"

static bool is_viewed(const rdl_item *layer, const rdl_item *item) {
    return memcmp(layer->node.shape, item->node.shape, sizeof item->node.shape) != 0;
}

/* A depthwise convolution that changes nothing. If the tensor is not one that a convolution takes,
 * or the axis is not the channels, it reads a view whose channels are the axes up to that one. */
static rdl_item *insert_identity(rdl_draft *draft, rdl_item *item, int axis) {
    const rdl_node *node = &item->node;
    const int64_t channels = rdl_axes_size(node, 1, axis + 1);
    if (axis != 1 || node->rank < 3 || node->rank > 4) {
        rdl_item *view = rdl_draft_insert(draft, item, 0, RDL_OP_RESHAPE);
        if (!view) return NULL;
        const int64_t shape[RDL_GRAPH_MAX_RANK] = {1, channels,
                                                   rdl_axes_size(node, axis + 1, node->rank)};
        view->node.rank = 3;
        memcpy(view->node.shape, shape, sizeof shape);
    }
    rdl_item *layer = rdl_draft_insert(draft, item, 0, RDL_OP_CONVOLUTION);
    float *ones = rdl_heap_take(&draft->heap, (size_t)channels, sizeof *ones);
    if (!layer || !ones) return NULL;
    for (int64_t i = 0; i < channels; i++)
        ones[i] = 1;
    for (int i = 0; i < layer->node.rank - 2; i++)
        layer->node.window[i] = layer->node.stride[i] = layer->node.dilation[i] = 1;
    layer->node.name = node->name;
    layer->node.channels = layer->node.groups = channels;
    layer->node.weights = layer->weights = ones;
    return layer;
}

rdl_item *rdl_weighted_before(rdl_draft *draft, rdl_item *item, int axis) {
    rdl_item *layer = item->inputs[0];
    const int channel_axis = rdl_is(&layer->node, RDL_ALONG_LAST) ? layer->node.rank - 1 : 1;
    if (!rdl_item_can_absorb(layer) || axis != channel_axis)
        layer = insert_identity(draft, item, axis);
    if (!layer || layer->bias) return layer;
    const size_t channels = (size_t)layer->node.channels;
    layer->bias = rdl_heap_take(&draft->heap, channels, sizeof(float));
    if (!layer->bias) return NULL;
    if (layer->node.bias) memcpy(layer->bias, layer->node.bias, channels * sizeof(float));
    layer->node.bias = layer->bias;
    return layer;
}

rdl_status rdl_weighted_absorb(rdl_draft *draft, rdl_item *layer, rdl_item *item) {
    for (int64_t channel = 0; channel < layer->node.channels; channel++) {
        if (!isfinite(layer->bias[channel]))
            return RDL_INVALID("folding it overflows the bias of channel %" PRId64, channel);
    }
    if (!is_viewed(layer, item)) {
        rdl_draft_absorb(draft, layer, item);
        return RDL_OK;
    }
    /* The item stays, to undo the view. */
    rdl_node back = {.op = RDL_OP_RESHAPE, .input_count = 1, .rank = item->node.rank};
    memcpy(back.shape, item->node.shape, sizeof back.shape);
    layer->node.origin = back.origin = item->node.origin;
    layer->source = item->source;
    item->source = -1;
    item->node = back;
    return RDL_OK;
}

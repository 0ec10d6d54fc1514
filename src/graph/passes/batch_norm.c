/* Folding a batch norm into a layer's weights and bias. */
#include <inttypes.h>
#include <math.h>

#include "core/status.h"
#include "graph/passes/passes.h"

/* Multiplies each of `count` values by `factor`, and says whether all stayed finite. */
static bool multiply(const float *values, int64_t count, double factor, float *results) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++) {
        results[i] = (float)(values[i] * factor);
        finite &= isfinite(results[i]) != 0;
    }
    return finite;
}

rdl_status rdl_fold_batch_norm(rdl_draft *draft, rdl_item *item) {
    const rdl_node *norm = &item->node;
    if (norm->op != RDL_OP_BATCH_NORM) return RDL_OK;
    rdl_item *layer = rdl_weighted_before(draft, item, 1);
    if (!layer) return RDL_OUT_OF_MEMORY;
    rdl_node *node = &layer->node;
    const int64_t depth =
        rdl_operator_info_of(node->op)->parameter_shape(node, &layer->inputs[0]->node).depth;
    const size_t channels = (size_t)node->channels;
    if (!layer->weights)
        layer->weights = rdl_heap_take(&draft->heap, channels * (size_t)depth, sizeof(float));
    if (!layer->weight_scales)
        layer->weight_scales = rdl_heap_take(&draft->heap, channels, sizeof(float));
    if (!layer->weights || !layer->weight_scales) return RDL_OUT_OF_MEMORY;
    for (int64_t c = 0; c < node->channels; c++) {
        const double k = norm->weights[c] / sqrt(norm->variance[c] + norm->epsilon);
        if (!multiply(node->weights + c * depth, depth, k, layer->weights + c * depth) ||
            (node->weight_scales &&
             !multiply(node->weight_scales + c, 1, fabs(k), layer->weight_scales + c)))
            return RDL_INVALID("folding it overflows the weights of channel %" PRId64, c);
        layer->bias[c] = (float)(((double)layer->bias[c] - norm->mean[c]) * k +
                                 (norm->bias ? norm->bias[c] : 0));
    }
    node->weights = layer->weights;
    if (node->weight_scales) node->weight_scales = layer->weight_scales;
    return rdl_weighted_absorb(draft, layer, item);
}

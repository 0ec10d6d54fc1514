/* A filter's weights as int8 and its bias as int32. */
#include <inttypes.h>
#include <math.h>

#include "core/status.h"
#include "graph/converted.h"
#include "graph/grid.h"

static float scale_for(const float *weights, int64_t depth) {
    float largest = 0;
    for (int64_t i = 0; i < depth; i++)
        largest = fabsf(weights[i]) > largest ? fabsf(weights[i]) : largest;
    return largest / INT8_MAX;
}

static void encode(const float *weights, int64_t depth, float scale, float least, int8_t *codes) {
    for (int64_t i = 0; i < depth; i++) {
        const float steps = weights[i] / scale;
        codes[i] = (int8_t)rintf(steps < least ? least : steps > INT8_MAX ? INT8_MAX : steps);
    }
}

/* What a channel's sum loses, on average, when its weights are rounded. */
static double mean_loss(const float *weights, const int8_t *codes, int64_t depth, float scale,
                        const float *means) {
    double loss = 0;
    for (int64_t i = 0; i < depth; i++)
        loss += (weights[i] - (double)codes[i] * scale) * means[i];
    return loss;
}

rdl_status rdl_quantize_weights(rdl_node *node, const rdl_node *input, const float *means,
                                rdl_heap *heap) {
    const int64_t depth = rdl_weights_depth(node, input);
    const size_t channels = (size_t)node->channels;
    int8_t *codes = rdl_heap_take(heap, channels, (size_t)depth);
    int32_t *biases = rdl_heap_take(heap, channels, sizeof *biases);
    float *scales = rdl_heap_take(heap, channels, sizeof *scales);
    if (!codes || !biases || !scales) return RDL_OUT_OF_MEMORY;
    const float *trained = node->weight_scales;
    for (int64_t c = 0; c < node->channels; c++) {
        const float *weights = node->weights + c * depth;
        const double real_bias = node->bias ? node->bias[c] : 0;
        float scale = fmaxf(trained ? trained[c] : scale_for(weights, depth), RDL_LEAST_SCALE);
        for (;;) {
            int8_t *own = codes + c * depth;
            encode(weights, depth, scale, trained ? INT8_MIN : -INT8_MAX, own);
            const double loss = means && !trained
                                    ? mean_loss(weights, own, depth, scale,
                                                means + c / (node->channels / node->groups) * depth)
                                    : 0;
            const double bias = rint((real_bias + loss) / ((double)input->grid.scale * scale));
            if (fabs(bias) < 0x1p31 && rdl_sum_fits(bias, own, depth)) {
                biases[c] = (int32_t)bias;
                break;
            }
            scale *= 2;
            if (isinf(scale))
                return RDL_INVALID("bias[%" PRId64 "] is %g, which no int32 holds when the input's "
                                   "scale is %g",
                                   c, real_bias, (double)input->grid.scale);
        }
        scales[c] = scale;
    }
    node->weights = node->bias = NULL;
    node->weight_codes = codes;
    node->bias_codes = biases;
    node->weight_scales = scales;
    return RDL_OK;
}

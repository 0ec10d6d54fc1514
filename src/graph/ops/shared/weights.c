#include "graph/ops/shared/weights.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

#include "graph/infer.h"

static rdl_status check_floats(const rdl_graph *graph, const rdl_node *node, bool needs_bias) {
    const int64_t count = node->channels * rdl_parameter_shape_of(graph, node).depth;
    const rdl_status status = rdl_check_array("weights", node->weights, count, true);
    return status == RDL_OK ? rdl_check_array("bias", node->bias, node->channels, needs_bias)
                            : status;
}

rdl_status rdl_take_weights(const rdl_graph *graph, const rdl_node *given, rdl_node *node) {
    node->weights = given->weights;
    node->bias = given->bias;
    node->weight_scales = given->weight_scales;
    rdl_status status = check_floats(graph, node, false);
    if (status == RDL_OK)
        status = rdl_check_array("weight_scales", node->weight_scales, node->channels, false);
    for (int64_t c = 0; status == RDL_OK && node->weight_scales && c < node->channels; c++) {
        if (node->weight_scales[c] < 0)
            return RDL_INVALID("weight_scales[%" PRId64 "] is %g, but must not be negative", c,
                               (double)node->weight_scales[c]);
    }
    return status;
}

/* Whether no input can overflow a channel's sum. */
static bool sum_fits(double bias, const int8_t *codes, int64_t depth) {
    int64_t sum = 0;
    for (int64_t i = 0; i < depth; i++)
        sum += abs(codes[i]);
    return fabs(bias) + (double)(UINT8_MAX * sum) < 0x1p31;
}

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

static rdl_status quantize(const rdl_node_conversion *conversion, rdl_node *node) {
    const rdl_node *input = rdl_input_of(conversion->graph, node, 0);
    const float *means = conversion->input_means;
    rdl_heap *heap = conversion->heap;
    const int64_t depth = rdl_parameter_shape_of(conversion->graph, node).depth;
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
            if (fabs(bias) < 0x1p31 && sum_fits(bias, own, depth)) {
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

rdl_status rdl_convert_weights(const rdl_node_conversion *conversion, rdl_node *node) {
    if (conversion->precision != RDL_PRECISION_FLOAT) return quantize(conversion, node);
    node->weight_scales = NULL;
    if (!node->bias)
        node->bias = rdl_heap_take(conversion->heap, (size_t)node->channels, sizeof(float));
    return node->bias ? RDL_OK : RDL_OUT_OF_MEMORY;
}

void rdl_transfer_weights(rdl_stream *s, const rdl_graph *graph, rdl_node *node) {
    const size_t channels = (size_t)node->channels;
    const size_t count = channels * (size_t)rdl_parameter_shape_of(graph, node).depth;
    if (!rdl_makes_codes(node) && !rdl_makes_codes(rdl_input_of(graph, node, 0))) {
        node->bias = rdl_stream_array(s, node->bias, channels, sizeof(float));
        node->weights = rdl_stream_array(s, node->weights, count, sizeof(float));
        return;
    }
    node->weight_scales = rdl_stream_array(s, node->weight_scales, channels, sizeof(float));
    node->bias_codes = rdl_stream_array(s, node->bias_codes, channels, sizeof(int32_t));
    node->weight_codes = rdl_stream_array(s, node->weight_codes, count, 1);
}

rdl_status rdl_complete_weights(const rdl_graph *graph, rdl_node *node, rdl_heap *heap) {
    if (node->weights) return check_floats(graph, node, true);
    const int64_t depth = rdl_parameter_shape_of(graph, node).depth;
    const double x = rdl_input_scale(graph, node, 0), y = node->grid.scale;
    float *multipliers = rdl_heap_take(heap, (size_t)node->channels, sizeof *multipliers);
    if (!multipliers) return RDL_OUT_OF_MEMORY;
    for (int64_t c = 0; c < node->channels; c++) {
        const double scale = node->weight_scales[c];
        if (!(scale > 0) || !isfinite(scale))
            return RDL_INVALID("weight_scales[%" PRId64 "] is %g, but must be positive and finite",
                               c, scale);
        if (!sum_fits(node->bias_codes[c], node->weight_codes + c * depth, depth))
            return RDL_INVALID("the sum of channel %" PRId64 " could overflow int32", c);
        multipliers[c] =
            rdl_makes_codes(node) ? rdl_multiplier(x * scale / y) : (float)fmin(x * scale, FLT_MAX);
    }
    node->multipliers = multipliers;
    if (rdl_makes_codes(node))
        node->input_multipliers[1] = rdl_multiplier(rdl_input_scale(graph, node, 1) / y);
    return RDL_OK;
}

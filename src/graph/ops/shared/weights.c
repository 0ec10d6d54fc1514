#include "graph/ops/shared/weights.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

#include "graph/infer.h"

/* The least scale is RDL_LEAST_SCALE. Only a trained scale can give the code -128. */
#define WEIGHT_SCHEME "int8:group=row,symmetric=false,scale_min=2^-60"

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

/* What a channel's sum loses, on average, when its weights are rounded. */
static double mean_loss(const float *weights, const int8_t *codes, int64_t depth, float scale,
                        const float *means) {
    double loss = 0;
    for (int64_t i = 0; i < depth; i++)
        loss += (weights[i] - (double)codes[i] * scale) * means[i];
    return loss;
}

typedef struct quantizer {
    const rdl_node *node;
    const float *means;
    float input_scale;
    int64_t depth;
    rdl_context *context;
    rdl_scheme *scheme;
    int8_t *codes;
    int32_t *biases;
    float *scales;
} quantizer;

/* Writes the codes of `count` channels from `first`, and their scales unless those are kept. */
static rdl_status quantize_channels(const quantizer *q, int64_t first, int64_t count,
                                    bool keep_scales) {
    const int64_t shape[2] = {count, q->depth};
    const rdl_tensor weights = {(void *)(q->node->weights + first * q->depth), RDL_FLOAT32, 2,
                                shape, NULL};
    const rdl_quantized packed = {
        sizeof packed,
        q->scheme,
        .rank = 2,
        .shape = shape,
        .codes = {q->codes + first * q->depth, (size_t)(count * q->depth)},
        .scales = {q->scales + first, (size_t)count * sizeof *q->scales}};
    const rdl_round_options options = {sizeof options, .keep_scales = keep_scales};
    return rdl_quantize(q->context, &weights, &packed, &options);
}

/* Sets the channel's bias, after doubling its scale until no sum can overflow. */
static rdl_status fit_bias(const quantizer *q, int64_t c) {
    const rdl_node *node = q->node;
    const float *weights = node->weights + c * q->depth;
    const int8_t *codes = q->codes + c * q->depth;
    const int64_t group = c / (node->channels / node->groups);
    const double real_bias = node->bias ? node->bias[c] : 0;
    for (;;) {
        const float scale = q->scales[c];
        const double loss =
            q->means ? mean_loss(weights, codes, q->depth, scale, q->means + group * q->depth) : 0;
        const double bias = rint((real_bias + loss) / ((double)q->input_scale * scale));
        if (sum_fits(bias, codes, q->depth)) {
            q->biases[c] = (int32_t)bias;
            return RDL_OK;
        }
        q->scales[c] *= 2;
        if (isinf(q->scales[c]))
            return RDL_INVALID("bias[%" PRId64 "] is %g, which no int32 holds when the input's "
                               "scale is %g",
                               c, real_bias, (double)q->input_scale);
        const rdl_status status = quantize_channels(q, c, 1, true);
        if (status != RDL_OK) return status;
    }
}

static rdl_status quantize(const rdl_node_conversion *conversion, rdl_node *node) {
    const float *trained = node->weight_scales;
    const size_t channels = (size_t)node->channels;
    quantizer q = {node, trained ? NULL : conversion->input_means,
                   rdl_input_of(conversion->graph, node, 0)->grid.scale,
                   .depth = rdl_parameter_shape_of(conversion->graph, node).depth};
    q.codes = rdl_heap_take(conversion->heap, channels, (size_t)q.depth);
    q.biases = rdl_heap_take(conversion->heap, channels, sizeof *q.biases);
    q.scales = rdl_heap_take(conversion->heap, channels, sizeof *q.scales);
    if (!q.codes || !q.biases || !q.scales) return RDL_OUT_OF_MEMORY;
    for (size_t c = 0; trained && c < channels; c++)
        q.scales[c] = fmaxf(trained[c], RDL_LEAST_SCALE);

    /* Conversion takes no context, so it must not start threads or call an interrupt check. */
    const rdl_context_options alone = {sizeof alone, .num_threads = 1};
    rdl_status status = rdl_context_create(&alone, &q.context);
    if (status == RDL_OK) status = rdl_scheme_parse(WEIGHT_SCHEME, &q.scheme);
    if (status == RDL_OK) status = quantize_channels(&q, 0, node->channels, trained != NULL);
    for (int64_t c = 0; status == RDL_OK && c < node->channels; c++)
        status = fit_bias(&q, c);
    rdl_scheme_free(q.scheme);
    rdl_context_free(q.context);
    node->weights = node->bias = NULL;
    node->weight_codes = q.codes;
    node->bias_codes = q.biases;
    node->weight_scales = q.scales;
    return status;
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
    node->weight_codes = rdl_stream_weight_codes(s, count);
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

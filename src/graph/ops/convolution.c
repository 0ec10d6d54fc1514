/* Convolution, and linear, which is a convolution of one tap over rows of the last axis. */
#include <inttypes.h>
#include <string.h>

#include "graph/ops/shared/layer.h"
#include "graph/ops/shared/weights.h"

/* Shapes. */

static rdl_parameter_shape convolution_weights(const rdl_node *node, const rdl_node *input) {
    const int64_t taps = node->window[0] * (input->rank == 4 ? node->window[1] : 1);
    return (rdl_parameter_shape){node->channels, input->shape[1] / node->groups * taps};
}

static rdl_parameter_shape linear_weights(const rdl_node *node, const rdl_node *input) {
    return (rdl_parameter_shape){node->channels, input->shape[input->rank - 1]};
}

static rdl_status check_channels(rdl_node *node, int64_t most_groups) {
    if (node->groups == 0) node->groups = 1;
    const rdl_status status = rdl_check_within("channels", node->channels, 1, RDL_GRAPH_MAX_SAMPLE);
    return status == RDL_OK ? rdl_check_within("groups", node->groups, 1, most_groups) : status;
}

static rdl_status set_channels(const rdl_graph *graph, rdl_node *node, int axis) {
    node->shape[axis] = node->channels;
    const rdl_node *last = rdl_input_of(graph, node, node->input_count - 1);
    if (node->input_count == 2 && memcmp(last->shape, node->shape, sizeof node->shape) != 0)
        return RDL_INVALID("the residual is %s, but must have the output's shape, %s",
                           rdl_print_node_shape(last).text, rdl_print_node_shape(node).text);
    const int64_t depth = rdl_parameter_shape_of(graph, node).depth;
    return rdl_check_within("the number of weights", rdl_saturating_product(node->channels, depth),
                            1, RDL_GRAPH_MAX_SAMPLE);
}

static rdl_status infer_convolution(const rdl_graph *graph, rdl_node *node) {
    rdl_status status = check_channels(node, node->channels);
    if (status == RDL_OK) status = rdl_infer_window(node, false);
    if (status != RDL_OK) return status;
    if (node->channels % node->groups != 0 || node->shape[1] % node->groups != 0)
        return RDL_INVALID("groups is %" PRId64 ", but must divide the input's %" PRId64
                           " channels and the output's %" PRId64,
                           node->groups, node->shape[1], node->channels);
    return set_channels(graph, node, 1);
}

static rdl_status infer_linear(const rdl_graph *graph, rdl_node *node) {
    const rdl_status status = check_channels(node, 1);
    return status == RDL_OK ? set_channels(graph, node, node->rank - 1) : status;
}

/* With float weights, by plain loops. */

/* A step's parameters. */
typedef struct float_layer {
    rdl_geometry geometry;
    int64_t groups, channels; /* The outputs of a group. */
    float numbers[];          /* The bias, and then the weights as [tap][input channel][channel]. */
} float_layer;

static void add_floats(const rdl_step_task *task, int64_t offset, int64_t tap, void *memory) {
    const float_layer *own = task->step->parameters;
    const int64_t inputs = own->geometry.channels / own->groups;
    const int64_t channels = own->channels, all = own->groups * channels;
    const float *values = rdl_float_input(task, 0) + offset;
    const float *weights = own->numbers + all + tap * inputs * all;
    float *restrict sums = memory;
    if (inputs == 1 && channels == 1) {
        for (int64_t c = 0; c < all; c++)
            sums[c] += values[c] * weights[c];
        return;
    }
    for (int64_t input = 0; input < inputs; input++, weights += all) {
        for (int64_t group = 0; group < own->groups; group++) {
            const float value = values[group * inputs + input];
            for (int64_t c = group * channels; c < (group + 1) * channels; c++)
                sums[c] += value * weights[c];
        }
    }
}

static void float_pixel(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel) {
    const float_layer *own = task->step->parameters;
    const int64_t channels = own->groups * own->channels;
    float *sums = rdl_float_output(task) + pixel * channels;
    memset(sums, 0, (size_t)channels * sizeof *sums);
    rdl_for_each_tap(task, &own->geometry, run, sums, add_floats);
    for (int64_t c = 0; c < channels; c++)
        sums[c] += own->numbers[c];
    rdl_finish_floats(task, pixel * channels, channels);
}

static void run_floats(const rdl_step_task *task) {
    const float_layer *own = task->step->parameters;
    rdl_for_each_pixel(task, &own->geometry, float_pixel);
}

static rdl_status schedule_floats(const rdl_node *node, rdl_geometry geometry, rdl_step *step) {
    const int64_t channels = node->channels, inputs = geometry.channels / node->groups;
    const int64_t taps = geometry.window[0] * geometry.window[1], depth = taps * inputs;
    const rdl_status status =
        rdl_step_allocate(step, (int64_t)sizeof(float_layer) + 4 * channels * (1 + depth));
    if (status != RDL_OK) return status;
    float_layer *own = step->parameters;
    *own = (float_layer){geometry, node->groups, channels / node->groups};
    memcpy(own->numbers, node->bias, 4 * (size_t)channels);
    for (int64_t i = 0, to = channels; i < depth; i++) {
        for (int64_t from = i % inputs * taps + i / inputs; from < channels * depth; from += depth)
            own->numbers[to++] = node->weights[from];
    }
    step->work = step->output.count * (1 + depth / 2);
    step->run = run_floats;
    return RDL_OK;
}

static rdl_status schedule(const rdl_scheduler *s, rdl_geometry geometry, rdl_step *step) {
    if (!s->weights) return schedule_floats(s->node, geometry, step);
    return s->weights->depthwise ? rdl_schedule_depthwise(s, geometry, step)
                                 : rdl_schedule_patches(s, geometry, step);
}

static rdl_status schedule_convolution(rdl_scheduler *s) {
    rdl_step *step = rdl_add_dense_step(s, NULL, RDL_CHANNELS_LAST);
    return schedule(s, rdl_geometry_of(s->node, step), step);
}

static rdl_status schedule_linear(rdl_scheduler *s) {
    rdl_step *step = rdl_add_dense_step(s, NULL, RDL_ROW_MAJOR);
    const rdl_array *input = &step->inputs[0];
    const int64_t width = input->sizes[input->rank - 1];
    return schedule(s, rdl_geometry_of_row(input->count / width, 1, width), step);
}

const rdl_operator_info rdl_op_convolution = {
    .name = "convolution",
    .least_inputs = 1,
    .most_inputs = 2,
    .traits = RDL_WEIGHTED | RDL_TAKES_FUNCTION,
    .reads = RDL_READS_WINDOW | RDL_READS_CHANNELS,
    .infer = infer_convolution,
    .parameter_shape = convolution_weights,
    .take_parameters = rdl_take_weights,
    .convert = rdl_convert_weights,
    .transfer = rdl_transfer_weights,
    .complete = rdl_complete_weights,
    .schedule = schedule_convolution,
};

const rdl_operator_info rdl_op_linear = {
    .name = "linear",
    .least_inputs = 1,
    .most_inputs = 2,
    .traits = RDL_WEIGHTED | RDL_ALONG_LAST | RDL_TAKES_FUNCTION,
    .reads = RDL_READS_CHANNELS,
    .infer = infer_linear,
    .parameter_shape = linear_weights,
    .take_parameters = rdl_take_weights,
    .convert = rdl_convert_weights,
    .transfer = rdl_transfer_weights,
    .complete = rdl_complete_weights,
    .schedule = schedule_linear,
};

/* The geometry of windows, and weights packed for the kernels. */
#include <string.h>

#include "graph/run/steps.h"

static rdl_geometry geometry_of(const rdl_node *node, const rdl_step *step) {
    const rdl_array *input = &step->inputs[0];
    rdl_geometry g = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, .count_padding = node->count_padding};
    g.channels = input->sizes[node->op == RDL_OP_LINEAR ? input->rank - 1 : 1];
    if (node->op == RDL_OP_LINEAR || node->op == RDL_OP_GLOBAL_POOL) {
        g.input[1] = input->count / g.channels;
        *(node->op == RDL_OP_LINEAR ? &g.output[1] : &g.window[1]) = g.input[1];
        return g;
    }
    for (int given = 0, axis = 4 - input->rank; axis < 2; given++, axis++) {
        g.input[axis] = input->sizes[2 + given];
        g.output[axis] = step->output.sizes[2 + given];
        g.window[axis] = node->window[given];
        g.stride[axis] = node->stride[given];
        g.dilation[axis] = node->dilation[given];
        g.pad[axis] = node->pad_before[given];
    }
    return g;
}

/* Long enough for any run of pixels, or any part of one window's row. */
static int64_t padding_size(const rdl_geometry *g) {
    return (g->input[1] + g->window[1]) * g->channels + RDL_PADDING;
}

rdl_pixel_run rdl_pixel_run_at(const rdl_geometry *g, int64_t pixel, int64_t end) {
    const int64_t row = pixel / g->output[1], sample = row / g->output[0];
    const int64_t place[2] = {row - sample * g->output[0], pixel - row * g->output[1]};
    rdl_pixel_run run = {.count = 1};
    int64_t start[2];
    for (int axis = 0; axis < 2; axis++) {
        const int64_t dilation = g->dilation[axis], window = g->window[axis];
        start[axis] = place[axis] * g->stride[axis] - g->pad[axis];
        const int64_t left = rdl_max(0, g->input[axis] - start[axis]);
        run.first[axis] =
            start[axis] >= 0 ? 0 : rdl_min(window, rdl_ceil_div(-start[axis], dilation));
        run.end[axis] = (window - 1) * dilation < left
                            ? window
                            : rdl_max(run.first[axis], rdl_ceil_div(left, dilation));
    }
    run.origin = ((sample * g->input[0] + start[0]) * g->input[1] + start[1]) * g->channels;
    if (run.first[1] == 0 && run.end[1] == g->window[1]) {
        const int64_t spare = g->input[1] - 1 - start[1] - (g->window[1] - 1) * g->dilation[1];
        run.count =
            rdl_min(rdl_min(1 + spare / g->stride[1], g->output[1] - place[1]), end - pixel);
    }
    return run;
}

void rdl_step_pool(const rdl_node *node, rdl_step *step) {
    rdl_geometry *g = &step->geometry;
    *g = geometry_of(node, step);
    step->window_kind = node->op == RDL_OP_MAX_POOL ? RDL_WINDOW_MAX : RDL_WINDOW_SUM;
    const int64_t taps = rdl_min(g->window[0], g->input[0]) * rdl_min(g->window[1], g->input[1]);
    const bool floats = rdl_holds_floats(&step->output);
    step->run = floats ? rdl_run_float_pool : rdl_run_window;
    step->room = floats ? g->channels * (int64_t)sizeof(double) : taps * (int64_t)sizeof(void *);
    step->work = step->output.count * taps / (floats ? 1 : 4);
}

/* For the loops of run_floats.c: [tap][input channel][channel], then the biases and multipliers. */
static rdl_status pack_plainly(const rdl_node *node, rdl_step *step) {
    rdl_filter *filter = &step->filter;
    const int64_t channels = node->channels, inputs = step->geometry.channels / filter->groups;
    const int64_t taps = filter->depth / inputs, size = rdl_value_size(&step->inputs[0]);
    const int64_t bytes = rdl_round_up(channels * filter->depth * size, 64);
    const rdl_status status = rdl_allocate(bytes + 8 * channels, 1, &step->memory);
    if (status != RDL_OK) return status;
    char *memory = step->memory;
    for (int64_t i = 0, to = 0; i < filter->depth; i++) {
        const int64_t first = i % inputs * taps + i / inputs;
        for (int64_t from = first; from < channels * filter->depth; from += filter->depth, to++) {
            if (node->weights) memcpy(memory + 4 * to, node->weights + from, 4);
            if (!node->weights) memory[to] = (char)node->weight_codes[from];
        }
    }
    filter->weights = memory;
    step->work = step->output.count * (1 + filter->depth / 2);
    if (node->weights) {
        filter->bias = memcpy(memory + bytes, node->bias, 4 * (size_t)channels);
        step->run = rdl_run_float_filter;
        return RDL_OK;
    }
    filter->offsets = memcpy(memory + bytes, node->bias_codes, 4 * (size_t)channels);
    filter->multipliers =
        memcpy(memory + bytes + 4 * channels, node->multipliers, 4 * (size_t)channels);
    step->run = rdl_run_depthwise_to_floats;
    step->room = 4 * channels;
    return RDL_OK;
}

/* The sum of a channel's weights, which go to `place` in the order of taps, then input channels. */
static int64_t pack_channel(const int8_t *weights, int64_t taps, int64_t inputs, int size,
                            int64_t per_word, int64_t word_stride, char *place) {
    int64_t sum = 0, in_word = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        for (int64_t input = 0; input < inputs; input++) {
            const int16_t weight = (int16_t)weights[input * taps + tap];
            sum += weight;
            place[in_word * size] = (char)weight;
            if (size == 2) memcpy(place + 2 * in_word, &weight, sizeof weight);
            if (++in_word < per_word) continue;
            in_word = 0;
            place += word_stride;
        }
    }
    return sum;
}

typedef struct filter_memory {
    char *weights;
    uint32_t *offsets;
    float *multipliers;
    uint8_t *padding;
} filter_memory;

static filter_memory take_filter(rdl_arena *arena, const rdl_step *step, int64_t strips) {
    const int64_t channels = step->filter.groups * step->filter.channels + RDL_PADDING;
    filter_memory memory;
    memory.weights = rdl_arena_take(arena, strips, step->filter.panel_stride);
    memory.offsets = rdl_arena_take(arena, channels, sizeof *memory.offsets);
    memory.multipliers = rdl_arena_take(arena, channels, sizeof *memory.multipliers);
    memory.padding = rdl_arena_take(arena, padding_size(&step->geometry), 1);
    return memory;
}

rdl_status rdl_step_filter(const rdl_node *node, const rdl_matmul_kernels *kernels,
                           rdl_step *step) {
    rdl_geometry *g = &step->geometry;
    rdl_filter *filter = &step->filter;
    *g = geometry_of(node, step);
    const int64_t groups = rdl_max(1, node->groups), taps = g->window[0] * g->window[1];
    const int64_t inputs = g->channels / groups, lanes = kernels->lanes;
    const int size = kernels->integer_size, zero = rdl_unsigned_zero(step->inputs[0].grid);
    const bool depthwise = groups > 1 && inputs == 1 && groups == node->channels;
    *filter = (rdl_filter){groups, node->channels / groups, .depth = taps * inputs};
    if (node->weights || (depthwise && rdl_holds_floats(&step->output)))
        return pack_plainly(node, step);
    const int64_t group_strips = rdl_ceil_div(filter->channels, lanes);
    const int64_t strips = depthwise ? taps : groups * group_strips;
    filter->panel_stride = depthwise ? 4 * rdl_round_up(groups, lanes)
                                     : 4 * lanes * (rdl_ceil_div(filter->depth * size, 4) | 1);
    step->run = depthwise ? rdl_run_window : rdl_run_convolution;
    step->room = depthwise ? taps * (int64_t)sizeof(void *) : rdl_convolution_room(filter, kernels);
    step->work = step->output.count * (1 + filter->depth / (depthwise ? 8 : 64));

    rdl_arena arena = {0};
    take_filter(&arena, step, strips);
    const rdl_status status = rdl_allocate(arena.used, 1, &step->memory);
    if (status != RDL_OK) return status;
    memset(step->memory, 0, (size_t)arena.used);
    arena = (rdl_arena){step->memory, 0};
    const filter_memory memory = take_filter(&arena, step, strips);
    /* For the static analyser, which loses track of the arena's memory. */
    if (!memory.offsets || !memory.multipliers || !memory.padding) __builtin_unreachable();
    for (int64_t channel = 0; channel < node->channels; channel++) {
        const int64_t inside = channel % filter->channels;
        const int64_t strip = channel / filter->channels * group_strips + inside / lanes;
        const int8_t *weights = node->weight_codes + channel * filter->depth;
        const int64_t sum = depthwise
                                ? pack_channel(weights, taps, 1, size, 1, filter->panel_stride,
                                               memory.weights + 4 * channel)
                                : pack_channel(weights, taps, inputs, size, 4 / size, 4 * lanes,
                                               memory.weights + strip * filter->panel_stride +
                                                   4 * (inside % lanes));
        memory.offsets[channel] =
            (uint32_t)(node->bias_codes[channel] + (kernels->bias - zero) * sum);
        memory.multipliers[channel] = node->multipliers[channel];
    }
    filter->weights = memory.weights;
    filter->offsets = memory.offsets;
    filter->multipliers = memory.multipliers;
    g->padding = memset(memory.padding, zero, (size_t)padding_size(g));
    return RDL_OK;
}

/* Convolution, and linear, which is a convolution of one tap over rows of the last axis. */
#include <inttypes.h>
#include <string.h>

#include "graph/ops/shared/weights.h"
#include "graph/ops/shared/window.h"
#include "graph/run/elementwise.h"
#include "graph/run/schedule.h"

enum {
    BLOCK_PIXELS = 5 * RDL_TILE_ROWS,
    BLOCK_CHANNELS = 64,
};

/* A step's parameters. The arrays follow it in one allocation. */
typedef struct layer {
    rdl_geometry geometry;
    int64_t groups, channels, depth; /* The outputs of a group, and the weights of each. */
    /* For GEMM, each group's panels; for the window kernel, a row for each tap; and for the plain
     * loops, [tap][input channel][channel]. */
    char *weights;
    int64_t weight_stride; /* The bytes of such a panel or row. */
    float *bias;           /* With float weights. The next three are for int8 weights. */
    uint32_t *offsets;
    float *multipliers;
    uint8_t *padding; /* A row of the input's zero point, for taps outside the image. */
} layer;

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

/* From sums to outputs. */

static rdl_requantizer requantizer_at(const rdl_step_task *task, int64_t pixel, int64_t rows,
                                      int64_t channel, int64_t channels) {
    const rdl_step *step = task->step;
    const layer *own = step->parameters;
    const int64_t stride = own->groups * own->channels, offset = pixel * stride + channel;
    rdl_requantizer out = {rows,
                           channels,
                           own->offsets + channel,
                           own->multipliers + channel,
                           .target = task->output + offset,
                           .stride = stride,
                           .clamp = step->clamp};
    if (step->input_count == 2) {
        out.residual = task->inputs[1] + offset;
        out.residual_zero = rdl_unsigned_zero(step->inputs[1].grid);
        out.residual_multiplier = step->multipliers[1];
    }
    return out;
}

/* Adds any residual to `count` outputs from `offset`, and applies the function. */
static void finish_floats(const rdl_step_task *task, int64_t offset, int64_t count) {
    float *restrict target = rdl_float_output(task) + offset;
    if (task->step->input_count == 2) {
        const float *residual = rdl_float_input(task, 1) + offset;
        for (int64_t i = 0; i < count; i++)
            target[i] += residual[i];
    }
    rdl_apply_function(task->step->function, target, count);
}

/* The float outputs of `count` channels of a pixel, from their integer sums. */
static void sums_to_floats(const rdl_step_task *task, const uint32_t *sums, int64_t pixel,
                           int64_t channel, int64_t count) {
    const layer *own = task->step->parameters;
    const int64_t offset = pixel * own->groups * own->channels + channel;
    const uint32_t *offsets = own->offsets + channel;
    const float *multipliers = own->multipliers + channel;
    float *restrict target = rdl_float_output(task) + offset;
    for (int64_t i = 0; i < count; i++)
        target[i] = (float)(int32_t)(sums[i] + offsets[i]) * multipliers[i];
    finish_floats(task, offset, count);
}

/* By GEMM: the windows of a few pixels are gathered into blocks, and the weights are the panels. */

typedef struct gathered {
    const rdl_step_task *task;
    const layer *layer;
    rdl_geometry geometry;
    uint32_t *sums;
    rdl_gemm_row *blocks; /* BLOCK_PIXELS rows for each block_depth() of the depth. */
    int64_t group, pixel, count;
} gathered;

static int64_t block_depth(const rdl_matmul_kernels *kernels) {
    return RDL_GEMM_BYTES / kernels->integer_size;
}

static bool is_inside(const rdl_pixel_run *run, int axis, int64_t tap) {
    return tap >= run->first[axis] && tap < run->end[axis];
}

/* Copies `length` codes of each of the rows to `column` of the blocks, from row `row`. What spills
 * past them is overwritten by the next copy, or meets weights of zero. */
static void copy_codes(const gathered *c, rdl_rows rows, int64_t length, int64_t row,
                       int64_t column) {
    const rdl_matmul_kernels *kernels = c->task->kernels;
    const int shift = __builtin_ctzll((uint64_t)block_depth(kernels));
    for (int64_t done = 0; done < length;) {
        const int64_t block = (column + done) >> shift, inside = column + done - (block << shift);
        const int64_t count = rdl_min(length - done, (INT64_C(1) << shift) - inside);
        char *target =
            (char *)&c->blocks[block * BLOCK_PIXELS + row] + inside * kernels->integer_size;
        kernels->pack_integers(&rows, done, count, kernels->bias, kernels->integer_size, target,
                               sizeof *c->blocks);
        done += count;
    }
}

static void gather_windows(const gathered *c) {
    static const rdl_row_format format = {.form = RDL_FORM_BYTES};
    const rdl_geometry *g = &c->geometry;
    const int64_t channels = g->channels / c->layer->groups;
    const bool adjoining = channels == g->channels && g->dilation[1] == 1;
    const uint8_t *image = c->task->inputs[0] + c->group * channels, *padding = c->layer->padding;
    for (int64_t row = 0; row < c->count;) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, c->pixel + row, c->pixel + c->count);
        for (int64_t y = 0; y < g->window[0]; y++) {
            for (int64_t x = 0, next = 0; x < g->window[1]; x = next) {
                const bool inside = is_inside(&run, 0, y) && is_inside(&run, 1, x);
                next = x < run.first[1] ? run.first[1] : g->window[1];
                if (inside) next = adjoining ? run.end[1] : x + 1;
                const rdl_rows rows = {
                    &format, inside ? image + (run.origin + rdl_tap_offset(g, y, x)) : padding,
                    inside ? g->stride[1] * g->channels : 0, .count = run.count};
                copy_codes(c, rows, (next - x) * channels, row, (y * g->window[1] + x) * channels);
            }
        }
        row += run.count;
    }
}

/* Some of the group's channels, from `first`. */
static void multiply_windows(const gathered *c, int64_t first, int64_t channels) {
    const rdl_matmul_kernels *kernels = c->task->kernels;
    const layer *own = c->layer;
    const int64_t lanes = kernels->lanes, depth = block_depth(kernels);
    const int64_t panel = c->group * rdl_ceil_div(own->channels, lanes) + first / lanes;
    const char *panels = own->weights + panel * own->weight_stride;
    rdl_gemm gemm = {.kind = RDL_MATMUL_INTEGERS,
                     .rows = c->count,
                     .panel_count = rdl_ceil_div(channels, lanes),
                     .panel_stride = own->weight_stride,
                     .sums = c->sums,
                     .sum_stride = BLOCK_CHANNELS};
    gemm.ahead = panels + gemm.panel_count * own->weight_stride;
    for (int64_t column = 0; column < own->depth; column += depth) {
        gemm.block = c->blocks + column / depth * BLOCK_PIXELS;
        gemm.steps = rdl_ceil_div(rdl_min(depth, own->depth - column) * kernels->integer_size, 4);
        gemm.panels = panels + column * kernels->integer_size * lanes;
        gemm.first = column == 0;
        gemm.ahead_start += gemm.ahead_size;
        gemm.ahead_size = gemm.panel_count * gemm.steps * 4 * lanes;
        kernels->gemm(&gemm);
    }
    const int64_t channel = c->group * own->channels + first;
    if (rdl_holds_floats(&c->task->step->output)) {
        for (int64_t row = 0; row < c->count; row++)
            sums_to_floats(c->task, c->sums + row * BLOCK_CHANNELS, c->pixel + row, channel,
                           channels);
        return;
    }
    const rdl_requantizer out = requantizer_at(c->task, c->pixel, c->count, channel, channels);
    kernels->layers.requantize(c->sums, BLOCK_CHANNELS, &out);
}

/* Where each window is just its own pixel, all samples form one long row. */
static void join_pixels(rdl_geometry *g, int64_t pixels) {
    for (int axis = 0; axis < 2; axis++) {
        if (g->window[axis] > 1 || g->stride[axis] > 1 || g->input[axis] != g->output[axis]) return;
    }
    g->input[0] = g->output[0] = 1;
    g->input[1] = g->output[1] = pixels;
}

static void run_gemm(const rdl_step_task *task) {
    const layer *own = task->step->parameters;
    gathered c = {task, own, own->geometry, .sums = (uint32_t *)(void *)task->workspace};
    c.blocks = (rdl_gemm_row *)(void *)(c.sums + (int64_t)BLOCK_PIXELS * BLOCK_CHANNELS);
    rdl_task_share pixels = {0, task->samples * c.geometry.output[0] * c.geometry.output[1]};
    rdl_task_share channels = {0, own->channels};
    join_pixels(&c.geometry, pixels.end);

    /* Workers share out the pixels, unless there are few and each would read all the weights. */
    if (pixels.end < (int64_t)BLOCK_PIXELS * task->workers &&
        channels.end >= (int64_t)BLOCK_CHANNELS * task->workers) {
        channels = rdl_share_of(task, channels.end, BLOCK_CHANNELS);
    } else {
        pixels = rdl_share_of(task, pixels.end, RDL_TILE_ROWS);
    }
    for (c.pixel = pixels.begin; c.pixel < pixels.end; c.pixel += c.count) {
        c.count = rdl_min(BLOCK_PIXELS, pixels.end - c.pixel);
        for (c.group = 0; c.group < own->groups; c.group++) {
            gather_windows(&c);
            for (int64_t first = channels.begin; first < channels.end; first += BLOCK_CHANNELS)
                multiply_windows(&c, first, rdl_min(BLOCK_CHANNELS, channels.end - first));
        }
    }
}

/* Depthwise, by the window kernel. */

static void run_depthwise(const rdl_step_task *task) {
    const layer *own = task->step->parameters;
    const rdl_geometry *g = &own->geometry;
    const uint8_t **taps = (const uint8_t **)(void *)task->workspace;
    const rdl_window window = {.kind = RDL_WINDOW_WEIGHTS,
                               .taps = taps,
                               .tap_count = own->depth,
                               .step = g->stride[1] * g->channels,
                               .weights = (const uint32_t *)(const void *)own->weights,
                               .weight_stride = own->weight_stride / 4};
    const rdl_task_share share = rdl_share_of_pixels(task, g);
    for (int64_t pixel = share.begin; pixel < share.end;) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, pixel, share.end);
        for (int64_t y = 0, tap = 0; y < g->window[0]; y++) {
            for (int64_t x = 0; x < g->window[1]; x++) {
                const bool inside = is_inside(&run, 0, y) && is_inside(&run, 1, x);
                taps[tap++] = inside ? task->inputs[0] + (run.origin + rdl_tap_offset(g, y, x))
                                     : own->padding;
            }
        }
        const rdl_requantizer out = requantizer_at(task, pixel, run.count, 0, g->channels);
        task->kernels->layers.window(&window, &out);
        pixel += run.count;
    }
}

/* By plain loops: depthwise from codes to floats, and anything with float weights. */

static void add_codes(const rdl_step_task *task, int64_t offset, int64_t tap, void *memory) {
    const layer *own = task->step->parameters;
    const int64_t channels = own->geometry.channels;
    const int8_t *weights = (const int8_t *)own->weights + tap * channels;
    const uint8_t *codes = task->inputs[0] + offset;
    const int zero = rdl_unsigned_zero(task->step->inputs[0].grid);
    int32_t *restrict sums = memory;
    for (int64_t c = 0; c < channels; c++)
        sums[c] += (int16_t)((codes[c] - zero) * weights[c]);
}

static void depthwise_pixel(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel) {
    const layer *own = task->step->parameters;
    const int64_t channels = own->geometry.channels;
    uint32_t *sums = memset(task->workspace, 0, (size_t)channels * sizeof *sums);
    rdl_for_each_tap(task, &own->geometry, run, sums, add_codes);
    sums_to_floats(task, sums, pixel, 0, channels);
}

static void run_depthwise_to_floats(const rdl_step_task *task) {
    const layer *own = task->step->parameters;
    rdl_for_each_pixel(task, &own->geometry, depthwise_pixel);
}

static void add_floats(const rdl_step_task *task, int64_t offset, int64_t tap, void *memory) {
    const layer *own = task->step->parameters;
    const int64_t inputs = own->geometry.channels / own->groups;
    const int64_t channels = own->channels, all = own->groups * channels;
    const float *values = rdl_float_input(task, 0) + offset;
    const float *weights = (const float *)(const void *)own->weights + tap * inputs * all;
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
    const layer *own = task->step->parameters;
    const int64_t channels = own->groups * own->channels;
    float *sums = rdl_float_output(task) + pixel * channels;
    memset(sums, 0, (size_t)channels * sizeof *sums);
    rdl_for_each_tap(task, &own->geometry, run, sums, add_floats);
    for (int64_t c = 0; c < channels; c++)
        sums[c] += own->bias[c];
    finish_floats(task, pixel * channels, channels);
}

static void run_floats(const rdl_step_task *task) {
    const layer *own = task->step->parameters;
    rdl_for_each_pixel(task, &own->geometry, float_pixel);
}

/* Choosing among those, and packing the weights. */

/* Enough for any run of pixels, or any part of one window's row. */
static int64_t padding_size(const rdl_geometry *g) {
    return (g->input[1] + g->window[1]) * g->channels + RDL_PADDING;
}

static void take_arrays(rdl_arena *arena, layer *own, int64_t weight_rows, bool padded) {
    const int64_t channels = own->groups * own->channels + RDL_PADDING;
    rdl_arena_take(arena, 1, sizeof *own);
    own->weights = rdl_arena_take(arena, weight_rows, own->weight_stride);
    own->bias = rdl_arena_take(arena, channels, sizeof *own->bias);
    own->offsets = rdl_arena_take(arena, channels, sizeof *own->offsets);
    own->multipliers = rdl_arena_take(arena, channels, sizeof *own->multipliers);
    own->padding = rdl_arena_take(arena, padded ? padding_size(&own->geometry) : 0, 1);
}

/* Makes `*own`, with its arrays, the step's parameters. */
static rdl_status allocate(rdl_step *step, layer *own, int64_t weight_rows, bool padded) {
    rdl_arena sizes = {0};
    take_arrays(&sizes, own, weight_rows, padded);
    const rdl_status status = rdl_step_allocate(step, sizes.used);
    if (status != RDL_OK) return status;
    /* For the static analyser, which cannot see the allocation. */
    if (!step->parameters) __builtin_unreachable();
    take_arrays(&(rdl_arena){step->parameters, 0}, own, weight_rows, padded);
    *(layer *)step->parameters = *own;
    return RDL_OK;
}

static rdl_status pack_for_plain_loops(const rdl_node *node, layer own, rdl_step *step) {
    const int64_t channels = node->channels, inputs = own.geometry.channels / own.groups;
    const int64_t taps = own.depth / inputs;
    own.weight_stride = channels * rdl_value_size(&step->inputs[0]);
    const rdl_status status = allocate(step, &own, own.depth, false);
    if (status != RDL_OK) return status;
    for (int64_t i = 0, to = 0; i < own.depth; i++) {
        const int64_t first = i % inputs * taps + i / inputs;
        for (int64_t from = first; from < channels * own.depth; from += own.depth, to++) {
            if (node->weights) memcpy(own.weights + 4 * to, node->weights + from, 4);
            if (!node->weights) own.weights[to] = (char)node->weight_codes[from];
        }
    }
    step->work = step->output.count * (1 + own.depth / 2);
    if (node->weights) {
        memcpy(own.bias, node->bias, 4 * (size_t)channels);
        step->run = run_floats;
        return RDL_OK;
    }
    memcpy(own.offsets, node->bias_codes, 4 * (size_t)channels);
    memcpy(own.multipliers, node->multipliers, 4 * (size_t)channels);
    step->run = run_depthwise_to_floats;
    step->workspace_size = 4 * channels;
    return RDL_OK;
}

/* The sum of a channel's weights, which go to `target` in the order of taps, then input channels.
 */
static int64_t pack_channel(const int8_t *weights, int64_t taps, int64_t inputs, int size,
                            int64_t per_word, int64_t word_stride, char *target) {
    int64_t sum = 0, in_word = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        for (int64_t input = 0; input < inputs; input++) {
            const int16_t weight = (int16_t)weights[input * taps + tap];
            sum += weight;
            target[in_word * size] = (char)weight;
            if (size == 2) memcpy(target + 2 * in_word, &weight, sizeof weight);
            if (++in_word < per_word) continue;
            in_word = 0;
            target += word_stride;
        }
    }
    return sum;
}

static int64_t gemm_workspace_size(const layer *own, const rdl_matmul_kernels *kernels) {
    const int64_t blocks = rdl_ceil_div(own->depth, block_depth(kernels));
    return BLOCK_PIXELS * (4 * (int64_t)BLOCK_CHANNELS + blocks * (int64_t)sizeof(rdl_gemm_row));
}

static rdl_status pack(const rdl_scheduler *s, rdl_geometry geometry, rdl_step *step) {
    const rdl_node *node = s->node;
    const int64_t groups = node->groups, taps = geometry.window[0] * geometry.window[1];
    const int64_t inputs = geometry.channels / groups, lanes = s->kernels->lanes;
    const int size = s->kernels->integer_size, zero = rdl_unsigned_zero(step->inputs[0].grid);
    const bool depthwise = groups > 1 && inputs == 1 && groups == node->channels;
    layer own = {geometry, groups, node->channels / groups, .depth = taps * inputs};
    if (node->weights || (depthwise && !rdl_makes_codes(node)))
        return pack_for_plain_loops(node, own, step);

    const int64_t group_panels = rdl_ceil_div(own.channels, lanes);
    /* With an odd number of words, panels start in different sets of the cache. */
    own.weight_stride = depthwise ? 4 * rdl_round_up(groups, lanes)
                                  : 4 * lanes * (rdl_ceil_div(own.depth * size, 4) | 1);
    step->run = depthwise ? run_depthwise : run_gemm;
    step->workspace_size =
        depthwise ? taps * (int64_t)sizeof(void *) : gemm_workspace_size(&own, s->kernels);
    step->work = step->output.count * (1 + own.depth / (depthwise ? 8 : 64));
    const rdl_status status = allocate(step, &own, depthwise ? taps : groups * group_panels, true);
    if (status != RDL_OK) return status;
    for (int64_t channel = 0; channel < node->channels; channel++) {
        const int64_t inside = channel % own.channels;
        const int64_t panel = channel / own.channels * group_panels + inside / lanes;
        const int8_t *weights = node->weight_codes + channel * own.depth;
        const int64_t sum =
            depthwise
                ? pack_channel(weights, taps, 1, size, 1, own.weight_stride,
                               own.weights + 4 * channel)
                : pack_channel(weights, taps, inputs, size, 4 / size, 4 * lanes,
                               own.weights + panel * own.weight_stride + 4 * (inside % lanes));
        own.offsets[channel] =
            (uint32_t)(node->bias_codes[channel] + (s->kernels->bias - zero) * sum);
        own.multipliers[channel] = node->multipliers[channel];
    }
    memset(own.padding, zero, (size_t)padding_size(&geometry));
    return RDL_OK;
}

static rdl_status schedule_convolution(rdl_scheduler *s) {
    rdl_step *step = rdl_add_dense_step(s, NULL, RDL_CHANNELS_LAST);
    return pack(s, rdl_geometry_of(s->node, step), step);
}

static rdl_status schedule_linear(rdl_scheduler *s) {
    rdl_step *step = rdl_add_dense_step(s, NULL, RDL_ROW_MAJOR);
    const rdl_array *input = &step->inputs[0];
    const int64_t width = input->sizes[input->rank - 1];
    return pack(s, rdl_geometry_of_row(input->count / width, 1, width), step);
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

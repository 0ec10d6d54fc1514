/* A convolution with a group for each channel. Each worker first spreads the weights into its
 * workspace, which takes about as long as one pixel. */
#include "graph/ops/shared/layer.h"

enum { BAND_BYTES = 16 << 10 }; /* Of the input, which is read once for each vector of channels. */

static int64_t weight_stride(const rdl_layer *own) {
    return rdl_round_up(own->channels, RDL_PANEL_ROWS);
}

static const uint32_t *spread_weights(const rdl_step_task *task) {
    const rdl_layer *own = task->step->parameters;
    const rdl_weight_panels *panels = task->step->weights;
    uint32_t *weights = (uint32_t *)(void *)task->workspace;
    task->kernels->layers.spread(panels->bytes, panels->width, panels->taps, own->channels, weights,
                                 weight_stride(own));
    return weights;
}

static void run_any_window(const rdl_step_task *task) {
    const rdl_layer *own = task->step->parameters;
    const rdl_geometry *g = &own->geometry;
    const int64_t count = task->step->weights->taps;
    const uint8_t **taps =
        (const uint8_t **)(void *)(task->workspace + 4 * count * weight_stride(own));
    const rdl_window window = {.kind = RDL_WINDOW_WEIGHTS,
                               .taps = taps,
                               .tap_count = count,
                               .step = g->stride[1] * g->channels,
                               .weights = spread_weights(task),
                               .weight_stride = weight_stride(own)};
    const rdl_task_share share = rdl_share_of_pixels(task, g);
    for (int64_t pixel = share.begin; pixel < share.end;) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, pixel, share.end);
        for (int64_t y = 0, tap = 0; y < g->window[0]; y++) {
            for (int64_t x = 0; x < g->window[1]; x++) {
                taps[tap++] = rdl_tap_is_inside(&run, y, x)
                                  ? task->inputs[0] + (run.origin + rdl_tap_offset(g, y, x))
                                  : own->padding;
            }
        }
        const rdl_requantizer out = rdl_layer_output(task, pixel, run.count, 0, g->channels);
        task->kernels->layers.window(&window, &out);
        rdl_layer_finish(task, &out);
        pixel += run.count;
    }
}

static bool slides(const rdl_geometry *g) {
    return g->window[0] == 3 && g->window[1] == 3 && g->dilation[0] == 1 && g->dilation[1] == 1 &&
           g->stride[0] == g->stride[1] && g->stride[0] <= 2;
}

static void run_sliding(const rdl_step_task *task) {
    const rdl_layer *own = task->step->parameters;
    const rdl_geometry *g = &own->geometry;
    rdl_slide slide = {.padding = own->padding,
                       .height = g->input[0],
                       .width = g->input[1],
                       .left = -g->pad[1],
                       .outputs = g->output[1],
                       .stride = (int)g->stride[0],
                       .weights = spread_weights(task),
                       .weight_stride = weight_stride(own)};
    const int64_t line_size = g->input[1] * g->channels;
    const int64_t band = rdl_max(1, BAND_BYTES / (slide.stride * line_size));
    const rdl_task_share share = rdl_share_of(task, task->samples * g->output[0], 1);
    for (int64_t line = share.begin, lines = 0; line < share.end; line += lines) {
        const int64_t sample = line / g->output[0], y = line % g->output[0];
        lines = rdl_min(band, rdl_min(share.end - line, g->output[0] - y));
        slide.image = task->inputs[0] + sample * g->input[0] * line_size;
        slide.top = y * slide.stride - g->pad[0];
        const rdl_requantizer out =
            rdl_layer_output(task, line * slide.outputs, lines * slide.outputs, 0, g->channels);
        task->kernels->layers.slide(&slide, &out);
        rdl_layer_finish(task, &out);
    }
}

rdl_status rdl_schedule_depthwise(const rdl_scheduler *s, rdl_geometry geometry, rdl_step *step) {
    const rdl_status status = rdl_layer_make(s, geometry, s->kernels->bias, step);
    if (status != RDL_OK) return status;
    const int64_t taps = s->weights->taps;
    step->workspace_size = taps * (4 * weight_stride(step->parameters) + (int64_t)sizeof(void *));
    step->work = step->output.count * (1 + taps / 8);
    step->run = slides(&geometry) ? run_sliding : run_any_window;
    return RDL_OK;
}

/* Windows that make floats. Each value is summed in one order, so loops over channels may be
 * vectorised, and pixels shared out, without changing a bit. */
#include <math.h>
#include <string.h>

#include "graph/run/steps.h"

/* Adds one tap of a window, whose values start at `place` of the input, to the sums. */
typedef void tap_function(const rdl_step_task *task, int64_t place, int64_t tap, void *sums);
typedef void pixel_function(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel);

static inline void each_tap(const rdl_step_task *task, const rdl_pixel_run *run, void *sums,
                            tap_function *add) {
    const rdl_geometry *g = &task->step->geometry;
    for (int64_t y = run->first[0]; y < run->end[0]; y++) {
        for (int64_t x = run->first[1]; x < run->end[1]; x++)
            add(task, run->origin + rdl_tap_offset(g, y, x), y * g->window[1] + x, sums);
    }
}

static inline void each_pixel(const rdl_step_task *task, pixel_function *make) {
    const rdl_geometry *g = &task->step->geometry;
    const int64_t pixels = task->samples * g->output[0] * g->output[1];
    const int64_t end = rdl_share_start(pixels, 1, task->worker + 1, task->workers);
    for (int64_t pixel = rdl_share_start(pixels, 1, task->worker, task->workers); pixel < end;
         pixel++) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, pixel, pixel + 1);
        make(task, &run, pixel);
    }
}

/* Adds any residual to `count` outputs from `place`, and applies the function. */
static void finish(const rdl_step_task *task, int64_t place, int64_t count) {
    float *restrict target = rdl_float_output(task) + place;
    if (task->step->input_count == 2) {
        const float *residual = rdl_float_input(task, 1) + place;
        for (int64_t i = 0; i < count; i++)
            target[i] += residual[i];
    }
    rdl_apply_function(task->step->function, target, count);
}

void rdl_sums_to_floats(const rdl_step_task *task, const uint32_t *sums, int64_t pixel,
                        int64_t channel, int64_t count) {
    const rdl_filter *filter = &task->step->filter;
    const int64_t place = pixel * filter->groups * filter->channels + channel;
    const uint32_t *offsets = filter->offsets + channel;
    const float *multipliers = filter->multipliers + channel;
    float *restrict target = rdl_float_output(task) + place;
    for (int64_t i = 0; i < count; i++)
        target[i] = (float)(int32_t)(sums[i] + offsets[i]) * multipliers[i];
    finish(task, place, count);
}

static void add_levels(const rdl_step_task *task, int64_t place, int64_t tap, void *sums) {
    const int64_t channels = task->step->geometry.channels;
    const int8_t *weights = (const int8_t *)task->step->filter.weights + tap * channels;
    const uint8_t *levels = task->inputs[0] + place;
    const int zero = rdl_unsigned_zero(task->step->inputs[0].grid);
    int32_t *restrict own = sums;
    for (int64_t c = 0; c < channels; c++)
        own[c] += (int16_t)((levels[c] - zero) * weights[c]);
}

static void depthwise_pixel(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel) {
    const int64_t channels = task->step->geometry.channels;
    uint32_t *sums = memset(task->room, 0, (size_t)channels * sizeof *sums);
    each_tap(task, run, sums, add_levels);
    rdl_sums_to_floats(task, sums, pixel, 0, channels);
}

void rdl_run_depthwise_to_floats(const rdl_step_task *task) { each_pixel(task, depthwise_pixel); }

static void add_products(const rdl_step_task *task, int64_t place, int64_t tap, void *sums) {
    const rdl_filter *filter = &task->step->filter;
    const int64_t inputs = task->step->geometry.channels / filter->groups;
    const int64_t channels = filter->channels, all = filter->groups * channels;
    const float *values = rdl_float_input(task, 0) + place;
    const float *weights = (const float *)(const void *)filter->weights + tap * inputs * all;
    float *restrict own = sums;
    if (inputs == 1 && channels == 1) {
        for (int64_t c = 0; c < all; c++)
            own[c] += values[c] * weights[c];
        return;
    }
    for (int64_t input = 0; input < inputs; input++, weights += all) {
        for (int64_t group = 0; group < filter->groups; group++) {
            const float value = values[group * inputs + input];
            for (int64_t c = group * channels; c < (group + 1) * channels; c++)
                own[c] += value * weights[c];
        }
    }
}

static void filter_pixel(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel) {
    const rdl_filter *filter = &task->step->filter;
    const int64_t channels = filter->groups * filter->channels;
    float *sums = rdl_float_output(task) + pixel * channels;
    memset(sums, 0, (size_t)channels * sizeof *sums);
    each_tap(task, run, sums, add_products);
    for (int64_t c = 0; c < channels; c++)
        sums[c] += filter->bias[c];
    finish(task, pixel * channels, channels);
}

void rdl_run_float_filter(const rdl_step_task *task) { each_pixel(task, filter_pixel); }

static void add_to_pool(const rdl_step_task *task, int64_t place, int64_t tap, void *sums) {
    (void)tap;
    const int64_t channels = task->step->geometry.channels;
    const float *values = rdl_float_input(task, 0) + place;
    double *restrict own = sums;
    if (task->step->window_kind == RDL_WINDOW_SUM) {
        for (int64_t c = 0; c < channels; c++)
            own[c] += values[c];
        return;
    }
    for (int64_t c = 0; c < channels; c++)
        own[c] = values[c] > own[c] || isnan(values[c]) ? values[c] : own[c];
}

static void pool_pixel(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel) {
    const rdl_geometry *g = &task->step->geometry;
    const bool averages = task->step->window_kind == RDL_WINDOW_SUM;
    double *sums = (double *)(void *)task->room;
    for (int64_t c = 0; c < g->channels; c++)
        sums[c] = averages ? 0 : -HUGE_VAL;
    each_tap(task, run, sums, add_to_pool);
    const double divisor = averages ? (double)rdl_divisor(g, run) : 1;
    float *target = rdl_float_output(task) + pixel * g->channels;
    for (int64_t c = 0; c < g->channels; c++)
        target[c] = (float)(sums[c] / divisor);
}

void rdl_run_float_pool(const rdl_step_task *task) { each_pixel(task, pool_pixel); }

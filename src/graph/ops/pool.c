/* Max, average and global average pools. */
#include <math.h>

#include "graph/converted.h"
#include "graph/ops/shared/window.h"
#include "graph/run/schedule.h"

typedef struct pool {
    rdl_geometry geometry;
    rdl_window_kind kind;
    bool count_padding;
} pool;

static rdl_status infer_local(const rdl_graph *graph, rdl_node *node) {
    (void)graph;
    return rdl_infer_window(node, true);
}

static rdl_status infer_global(const rdl_graph *graph, rdl_node *node) {
    (void)graph;
    rdl_status status = rdl_check_within("the input's rank", node->rank, 3, RDL_GRAPH_MAX_RANK);
    if (status == RDL_OK) status = rdl_check_window_size(rdl_axes_size(node, 2, node->rank));
    for (int axis = 2; axis < node->rank; axis++)
        node->shape[axis] = 1;
    return status;
}

static int64_t divisor_of(const pool *own, const rdl_pixel_run *run) {
    const int64_t *window = own->geometry.window;
    const int64_t inside = (run->end[0] - run->first[0]) * (run->end[1] - run->first[1]);
    return own->count_padding ? window[0] * window[1] : rdl_max(1, inside);
}

/* Only those inside the image, however large the window is. */
static int64_t list_taps(const rdl_geometry *g, const uint8_t *image, const rdl_pixel_run *run,
                         const uint8_t **taps) {
    int64_t count = 0;
    for (int64_t y = run->first[0]; y < run->end[0]; y++) {
        for (int64_t x = run->first[1]; x < run->end[1]; x++)
            taps[count++] = image + (run->origin + rdl_tap_offset(g, y, x));
    }
    return count;
}

static void pool_codes(const rdl_step_task *task) {
    const rdl_step *step = task->step;
    const pool *own = step->parameters;
    const rdl_geometry *g = &own->geometry;
    const rdl_grid from = step->inputs[0].grid;
    const int32_t zero = rdl_unsigned_zero(from);
    const uint8_t **taps = (const uint8_t **)(void *)task->workspace;
    rdl_window window = {own->kind, taps, .step = g->stride[1] * g->channels, .offset = -zero,
                         .multiplier = 1};
    const rdl_task_share share = rdl_share_of_pixels(task, g);
    for (int64_t pixel = share.begin; pixel < share.end;) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, pixel, share.end);
        window.tap_count = list_taps(g, task->inputs[0], &run, taps);
        if (own->kind == RDL_WINDOW_SUM) {
            const double divisor = (double)step->output.grid.scale * (double)divisor_of(own, &run);
            window.offset = -(int32_t)(window.tap_count * zero);
            window.multiplier = rdl_multiplier(from.scale / divisor);
        }
        const rdl_requantizer out = {run.count, g->channels,
                                     .target = task->output + pixel * g->channels,
                                     .stride = g->channels, .clamp = step->clamp};
        task->kernels->layers.window(&window, &out);
        pixel += run.count;
    }
}

static void add_tap(const rdl_step_task *task, int64_t offset, int64_t tap, void *memory) {
    (void)tap;
    const pool *own = task->step->parameters;
    const int64_t channels = own->geometry.channels;
    const float *values = rdl_float_input(task, 0) + offset;
    double *restrict sums = memory;
    if (own->kind == RDL_WINDOW_SUM) {
        for (int64_t c = 0; c < channels; c++)
            sums[c] += values[c];
        return;
    }
    for (int64_t c = 0; c < channels; c++)
        sums[c] = values[c] > sums[c] || isnan(values[c]) ? values[c] : sums[c];
}

static void pool_pixel(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel) {
    const pool *own = task->step->parameters;
    const rdl_geometry *g = &own->geometry;
    const bool averages = own->kind == RDL_WINDOW_SUM;
    double *sums = (double *)(void *)task->workspace;
    for (int64_t c = 0; c < g->channels; c++)
        sums[c] = averages ? 0 : -HUGE_VAL;
    rdl_for_each_tap(task, g, run, sums, add_tap);
    const double divisor = averages ? (double)divisor_of(own, run) : 1;
    float *target = rdl_float_output(task) + pixel * g->channels;
    for (int64_t c = 0; c < g->channels; c++)
        target[c] = (float)(sums[c] / divisor);
}

static void pool_floats(const rdl_step_task *task) {
    const pool *own = task->step->parameters;
    rdl_for_each_pixel(task, &own->geometry, pool_pixel);
}

static rdl_status schedule(rdl_scheduler *s, rdl_window_kind kind, bool global) {
    const bool floats = !rdl_makes_codes(s->node);
    rdl_step *step = rdl_add_dense_step(s, floats ? pool_floats : pool_codes, RDL_CHANNELS_LAST);
    const int64_t channels = step->inputs[0].sizes[1], pixels = step->inputs[0].count / channels;
    const rdl_geometry g =
        global ? rdl_geometry_of_row(pixels, pixels, channels) : rdl_geometry_of(s->node, step);
    const int64_t taps = rdl_min(g.window[0], g.input[0]) * rdl_min(g.window[1], g.input[1]);
    step->workspace_size =
        floats ? channels * (int64_t)sizeof(double) : taps * (int64_t)sizeof(void *);
    step->work = step->output.count * taps / (floats ? 1 : 4);
    const rdl_status status = rdl_step_allocate(step, sizeof(pool));
    if (status == RDL_OK) *(pool *)step->parameters = (pool){g, kind, s->node->count_padding};
    return status;
}

static rdl_status schedule_max(rdl_scheduler *s) { return schedule(s, RDL_WINDOW_MAX, false); }
static rdl_status schedule_average(rdl_scheduler *s) { return schedule(s, RDL_WINDOW_SUM, false); }
static rdl_status schedule_global(rdl_scheduler *s) { return schedule(s, RDL_WINDOW_SUM, true); }

const rdl_operator_info rdl_op_max_pool = {
    .name = "max_pool",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_MOVES | RDL_DROPS | RDL_KEEPS_SIGN,
    .reads = RDL_READS_WINDOW,
    .infer = infer_local,
    .schedule = schedule_max,
};

const rdl_operator_info rdl_op_average_pool = {
    .name = "average_pool",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_BOUNDED | RDL_KEEPS_SIGN,
    .reads = RDL_READS_WINDOW | RDL_READS_DIVISOR,
    .infer = infer_local,
    .schedule = schedule_average,
};

const rdl_operator_info rdl_op_global_pool = {
    .name = "global_pool",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_BOUNDED | RDL_KEEPS_SIGN,
    .infer = infer_global,
    .schedule = schedule_global,
};

/* Convolutions and pools. A convolution gathers the windows of a few pixels into tiles, and gives
 * them to the matmul microkernel with its weights as the strips. */
#include "graph/run/steps.h"

enum {
    MOST_PIXELS = 5 * RDL_TILE_ROWS,
    BLOCK_CHANNELS = 64,
};

static rdl_requantizer requantizer_at(const rdl_step_task *task, int64_t pixel, int64_t rows,
                                      int64_t channel, int64_t channels) {
    const rdl_step *step = task->step;
    const rdl_geometry *g = &step->geometry;
    const rdl_filter *filter = &step->filter;
    const int64_t stride = filter->weights ? filter->groups * filter->channels : g->channels;
    const int64_t place = pixel * stride + channel;
    rdl_requantizer out = {rows, channels, .target = task->output + place, .stride = stride,
                           .clamp = step->clamp};
    if (filter->weights) {
        out.offsets = filter->offsets + channel;
        out.multipliers = filter->multipliers + channel;
    }
    if (step->input_count == 2) {
        out.residual = task->inputs[1] + place;
        out.residual_zero = rdl_unsigned_zero(step->inputs[1].grid);
        out.residual_multiplier = step->multipliers[1];
    }
    return out;
}

static bool is_inside(const rdl_pixel_run *run, int axis, int64_t tap) {
    return tap >= run->first[axis] && tap < run->end[axis];
}

static float average_multiplier(const rdl_step *step, const rdl_pixel_run *run) {
    const int64_t count = rdl_divisor(&step->geometry, run);
    const double exact =
        step->inputs[0].grid.scale / ((double)step->output.grid.scale * (double)count);
    return exact < 0x1p64 ? (float)exact : 0x1p64F;
}

/* A pool gets only the taps inside the image, however large its window is. */
static int64_t list_taps(const rdl_step_task *task, const rdl_pixel_run *run,
                         const uint8_t **taps) {
    const rdl_geometry *g = &task->step->geometry;
    const rdl_pixel_run whole = {.end = {g->window[0], g->window[1]}};
    const rdl_pixel_run *listed = task->step->window_kind == RDL_WINDOW_WEIGHTS ? &whole : run;
    int64_t count = 0;
    for (int64_t y = listed->first[0]; y < listed->end[0]; y++) {
        for (int64_t x = listed->first[1]; x < listed->end[1]; x++) {
            const bool inside = is_inside(run, 0, y) && is_inside(run, 1, x);
            taps[count++] =
                inside ? task->inputs[0] + (run->origin + rdl_tap_offset(g, y, x)) : g->padding;
        }
    }
    return count;
}

void rdl_run_window(const rdl_step_task *task) {
    const rdl_step *step = task->step;
    const rdl_geometry *g = &step->geometry;
    const uint8_t **taps = (const uint8_t **)(void *)task->room;
    rdl_window window = {step->window_kind,
                         taps,
                         0,
                         g->stride[1] * g->channels,
                         (const uint32_t *)(const void *)step->filter.weights,
                         step->filter.panel_stride / 4,
                         .multiplier = 1};
    const bool sums = window.kind == RDL_WINDOW_SUM;
    const int32_t zero = rdl_unsigned_zero(step->inputs[0].grid);
    const int64_t pixels = task->samples * g->output[0] * g->output[1];
    const int64_t end = rdl_share_start(pixels, 1, task->worker + 1, task->workers);
    for (int64_t pixel = rdl_share_start(pixels, 1, task->worker, task->workers); pixel < end;) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, pixel, end);
        window.tap_count = list_taps(task, &run, taps);
        window.offset = -(int32_t)((sums ? window.tap_count : 1) * zero);
        if (sums) window.multiplier = average_multiplier(step, &run);
        const rdl_requantizer out = requantizer_at(task, pixel, run.count, 0, g->channels);
        task->kernels->layers.window(&window, &out);
        pixel += run.count;
    }
}

static int64_t stretch_of(const rdl_matmul_kernels *kernels) {
    return RDL_GEMM_BYTES / kernels->integer_size;
}

int64_t rdl_convolution_room(const rdl_filter *filter, const rdl_matmul_kernels *kernels) {
    const int64_t tiles = rdl_ceil_div(filter->depth, stretch_of(kernels));
    return MOST_PIXELS * (4 * (int64_t)BLOCK_CHANNELS + tiles * (int64_t)sizeof(rdl_gemm_row));
}

typedef struct convolution {
    const rdl_step_task *task;
    rdl_geometry geometry;
    uint32_t *sums;
    rdl_gemm_row *tiles; /* MOST_PIXELS rows for each stretch of the depth. */
    int64_t group, pixel, count;
} convolution;

/* Copies `length` levels of each of the rows to `column` of the tiles from row `row`. What spills
 * past them is overwritten by the next copy, or meets weights of zero. */
static void copy_levels(const convolution *c, rdl_rows rows, int64_t length, int64_t row,
                        int64_t column) {
    const rdl_matmul_kernels *kernels = c->task->kernels;
    const int shift = __builtin_ctzll((uint64_t)stretch_of(kernels));
    for (int64_t done = 0; done < length;) {
        const int64_t tile = (column + done) >> shift, inside = column + done - (tile << shift);
        const int64_t count = rdl_min(length - done, (INT64_C(1) << shift) - inside);
        char *target = (char *)&c->tiles[tile * MOST_PIXELS + row] + inside * kernels->integer_size;
        kernels->pack_integers(&rows, done, count, kernels->bias, kernels->integer_size, target,
                               sizeof *c->tiles);
        done += count;
    }
}

static void gather_windows(const convolution *c) {
    static const rdl_row_format format = {.form = RDL_FORM_BYTES};
    const rdl_geometry *g = &c->geometry;
    const int64_t channels = g->channels / c->task->step->filter.groups;
    const bool adjoining = channels == g->channels && g->dilation[1] == 1;
    const uint8_t *image = c->task->inputs[0] + c->group * channels;
    for (int64_t row = 0; row < c->count;) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, c->pixel + row, c->pixel + c->count);
        for (int64_t y = 0; y < g->window[0]; y++) {
            for (int64_t x = 0, next = 0; x < g->window[1]; x = next) {
                const bool inside = is_inside(&run, 0, y) && is_inside(&run, 1, x);
                next = x < run.first[1] ? run.first[1] : g->window[1];
                if (inside) next = adjoining ? run.end[1] : x + 1;
                const rdl_rows rows = {
                    &format, inside ? image + (run.origin + rdl_tap_offset(g, y, x)) : g->padding,
                    inside ? g->stride[1] * g->channels : 0, .count = run.count};
                copy_levels(c, rows, (next - x) * channels, row, (y * g->window[1] + x) * channels);
            }
        }
        row += run.count;
    }
}

/* Some of the group's channels, from `first`. */
static void multiply_windows(const convolution *c, int64_t first, int64_t channels) {
    const rdl_matmul_kernels *kernels = c->task->kernels;
    const rdl_filter *filter = &c->task->step->filter;
    const int64_t lanes = kernels->lanes, stretch = stretch_of(kernels);
    const int64_t strip = c->group * rdl_ceil_div(filter->channels, lanes) + first / lanes;
    const char *strips = filter->weights + strip * filter->panel_stride;
    rdl_gemm gemm = {.kind = RDL_MATMUL_INTEGERS,
                     .rows = c->count,
                     .panel_count = rdl_ceil_div(channels, lanes),
                     .panel_stride = filter->panel_stride,
                     .sums = c->sums,
                     .sum_stride = BLOCK_CHANNELS};
    gemm.ahead = strips + gemm.panel_count * filter->panel_stride;
    for (int64_t column = 0; column < filter->depth; column += stretch) {
        gemm.block = c->tiles + column / stretch * MOST_PIXELS;
        gemm.steps =
            rdl_ceil_div(rdl_min(stretch, filter->depth - column) * kernels->integer_size, 4);
        gemm.panels = strips + column * kernels->integer_size * lanes;
        gemm.first = column == 0;
        gemm.ahead_start += gemm.ahead_size;
        gemm.ahead_size = gemm.panel_count * gemm.steps * 4 * lanes;
        kernels->gemm(&gemm);
    }
    const int64_t channel = c->group * filter->channels + first;
    if (rdl_holds_floats(&c->task->step->output)) {
        for (int64_t row = 0; row < c->count; row++)
            rdl_sums_to_floats(c->task, c->sums + row * BLOCK_CHANNELS, c->pixel + row, channel,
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

void rdl_run_convolution(const rdl_step_task *task) {
    const rdl_filter *filter = &task->step->filter;
    convolution c = {task, task->step->geometry, .sums = (uint32_t *)(void *)task->room};
    c.tiles = (rdl_gemm_row *)(void *)(c.sums + (int64_t)MOST_PIXELS * BLOCK_CHANNELS);
    const int64_t pixels = task->samples * c.geometry.output[0] * c.geometry.output[1];
    join_pixels(&c.geometry, pixels);

    /* Workers share out the pixels, unless there are few and each would read all the weights. */
    int64_t bounds[2][2] = {{0, pixels}, {0, filter->channels}};
    const bool by_channels = pixels < (int64_t)MOST_PIXELS * task->workers &&
                             filter->channels >= (int64_t)BLOCK_CHANNELS * task->workers;
    const int64_t whole = bounds[by_channels][1],
                  unit = by_channels ? BLOCK_CHANNELS : RDL_TILE_ROWS;
    for (int i = 0; i < 2; i++)
        bounds[by_channels][i] = rdl_share_start(whole, unit, task->worker + i, task->workers);

    for (c.pixel = bounds[0][0]; c.pixel < bounds[0][1]; c.pixel += c.count) {
        c.count = rdl_min(MOST_PIXELS, bounds[0][1] - c.pixel);
        for (c.group = 0; c.group < filter->groups; c.group++) {
            gather_windows(&c);
            for (int64_t first = bounds[1][0]; first < bounds[1][1]; first += BLOCK_CHANNELS)
                multiply_windows(&c, first, rdl_min(BLOCK_CHANNELS, bounds[1][1] - first));
        }
    }
}

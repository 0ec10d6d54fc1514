/* A layer as a matmul: the windows of a block of pixels are gathered into patches, which then meet
 * the weights a few panels at a time. */
#include "graph/ops/shared/layer.h"

enum {
    MOST_PIXELS = 5 * RDL_PATCH_GRAIN,
    PATCH_BYTES = 256 << 10, /* Of a block, which stays in the L2 cache. */
    WEIGHT_BYTES = 16 << 10, /* Of the panels in one call, which stay in the L1 cache. */
};

/* With an odd number of cache lines, rows start in different sets. */
static int64_t patch_stride(const rdl_weight_panels *weights) {
    return 64 * (rdl_ceil_div(weights->width + RDL_PADDING, 64) | 1);
}

static int64_t block_pixels(const rdl_weight_panels *weights) {
    const int64_t fitting = rdl_round_up(1 + PATCH_BYTES / patch_stride(weights), RDL_PATCH_GRAIN);
    return rdl_min(MOST_PIXELS, fitting);
}

static rdl_patches take_patches(rdl_arena *arena, const rdl_step *step,
                                const rdl_matmul_kernels *kernels) {
    const rdl_layer *own = step->parameters;
    const int64_t pixels = block_pixels(step->weights);
    rdl_patches patches = {.width = step->weights->width,
                           .stride = patch_stride(step->weights),
                           .origin = own->origin};
    const int64_t blocks = pixels / RDL_NOTED_ROWS * rdl_ceil_div(patches.width, RDL_NOTED_COLUMNS);
    patches.bytes = rdl_arena_take(arena, pixels, patches.stride);
    patches.notes =
        rdl_arena_take(arena, kernels->integer_size == 2 ? blocks : 0, sizeof *patches.notes);
    return patches;
}

/* What spills past one part of a patch is overwritten by the next, or meets weights of zero. */
static void gather_windows(const rdl_step_task *task, const rdl_geometry *g, int64_t group,
                           int64_t pixel, const rdl_patches *patches) {
    const rdl_layer *own = task->step->parameters;
    const int64_t channels = task->step->weights->inputs;
    const bool adjoining = channels == g->channels && g->dilation[1] == 1;
    const uint8_t *image = task->inputs[0] + group * channels;
    for (int64_t row = 0; row < patches->count;) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, pixel + row, pixel + patches->count);
        for (int64_t y = 0; y < g->window[0]; y++) {
            for (int64_t x = 0, next = 0; x < g->window[1]; x = next) {
                const bool inside = rdl_tap_is_inside(&run, y, x);
                next = x < run.first[1] ? run.first[1] : g->window[1];
                if (inside) next = adjoining ? run.end[1] : x + 1;
                task->kernels->layers.gather(
                    patches, row, run.count, (y * g->window[1] + x) * channels,
                    (next - x) * channels,
                    inside ? image + (run.origin + rdl_tap_offset(g, y, x)) : own->padding,
                    inside ? g->stride[1] * g->channels : 0);
            }
        }
        row += run.count;
    }
    task->kernels->layers.survey(patches);
}

/* Where each window is just its own pixel, all samples form one long row. */
static void join_pixels(rdl_geometry *g, int64_t pixels) {
    for (int axis = 0; axis < 2; axis++) {
        if (g->window[axis] > 1 || g->stride[axis] > 1 || g->input[axis] != g->output[axis]) return;
    }
    g->input[0] = g->output[0] = 1;
    g->input[1] = g->output[1] = pixels;
}

static void run(const rdl_step_task *task) {
    const rdl_layer *own = task->step->parameters;
    const rdl_weight_panels *weights = task->step->weights;
    rdl_patches patches = take_patches(&(rdl_arena){task->workspace, 0}, task->step, task->kernels);
    rdl_geometry g = own->geometry;
    rdl_task_share pixels = {0, task->samples * g.output[0] * g.output[1]};
    rdl_task_share channels = {0, weights->rows};
    join_pixels(&g, pixels.end);

    /* The widest tile, in whole panels. */
    const int64_t unit =
        task->kernels->lanes == RDL_PANEL_ROWS ? 4 * RDL_PANEL_ROWS : RDL_PANEL_ROWS;
    /* Workers share out the pixels, unless there are few and each would read all the weights. */
    if (pixels.end < (int64_t)MOST_PIXELS * task->workers &&
        channels.end >= 4 * unit * task->workers) {
        channels = rdl_share_of(task, channels.end, unit);
    } else {
        pixels = rdl_share_of(task, pixels.end,
                              task->kernels->integer_size == 2 ? RDL_NOTED_ROWS : RDL_PATCH_GRAIN);
    }
    const int64_t step = unit * rdl_max(1, WEIGHT_BYTES / (unit * weights->width));
    const int64_t most = block_pixels(weights);
    for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += patches.count) {
        const int64_t left = pixels.end - pixel,
                      even = rdl_ceil_div(left, rdl_ceil_div(left, most));
        patches.count = rdl_min(left, rdl_round_up(even, RDL_PATCH_GRAIN));
        for (int64_t group = 0; group < weights->groups; group++) {
            const uint8_t *panels = weights->bytes + group * weights->group_size;
            gather_windows(task, &g, group, pixel, &patches);
            for (int64_t first = channels.begin; first < channels.end; first += step) {
                const rdl_requantizer out =
                    rdl_layer_output(task, pixel, patches.count, group * weights->rows + first,
                                     rdl_min(step, channels.end - first));
                task->kernels->layers.multiply(&patches, panels + first * weights->width, &out);
                rdl_layer_finish(task, &out);
            }
        }
    }
}

rdl_status rdl_schedule_patches(const rdl_scheduler *s, rdl_geometry geometry, rdl_step *step) {
    const int origin = s->kernels->layers.patch_origin(rdl_unsigned_zero(step->inputs[0].grid));
    const rdl_status status = rdl_layer_make(s, geometry, origin, step);
    if (status != RDL_OK) return status;
    rdl_arena sizes = {0};
    take_patches(&sizes, step, s->kernels);
    step->workspace_size = sizes.used;
    step->work = step->output.count * (1 + s->weights->width / 64);
    step->run = run;
    return RDL_OK;
}

/* A layer as a matmul: the windows of a block of pixels are gathered into patches, which then meet
 * the weights a few panels at a time. */
#include "graph/ops/shared/layer.h"

enum {
    MOST_PIXELS = 5 * RDL_PATCH_GRAIN,
    PATCH_BYTES = 256 << 10, /* Of a block, which stays in the L2 cache. */
    WEIGHT_BYTES = 16 << 10, /* Of the panels in one call, which stay in the L1 cache. */
    PART_CHANNELS = 64,      /* Whole tiles, and a cache line of codes. */
    ITEMS_PER_WORKER = 8,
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

static void multiply_part(const rdl_step_task *task, const rdl_patches *patches, int64_t group,
                          int64_t pixel, int64_t first, int64_t end) {
    const rdl_weight_panels *weights = task->step->weights;
    const uint8_t *panels = weights->bytes + group * weights->group_size;
    /* The widest tile, in whole panels. */
    const int64_t unit = task->kernels->lanes == RDL_PANEL_ROWS ? PART_CHANNELS : RDL_PANEL_ROWS;
    const int64_t step = unit * rdl_max(1, WEIGHT_BYTES / (unit * weights->width));
    for (; first < end; first += step) {
        const rdl_requantizer out = rdl_layer_output(
            task, pixel, patches->count, group * weights->rows + first, rdl_min(step, end - first));
        task->kernels->layers.multiply(patches, panels + first * weights->width, &out);
        rdl_layer_finish(task, &out);
    }
}

/* An item is a block of pixels, or if there are few of those, a part of its channels. */
static void run(const rdl_step_task *task) {
    const rdl_layer *own = task->step->parameters;
    const rdl_weight_panels *weights = task->step->weights;
    rdl_patches patches = take_patches(&(rdl_arena){task->workspace, 0}, task->step, task->kernels);
    rdl_geometry g = own->geometry;
    const int64_t pixels = task->samples * g.output[0] * g.output[1];
    join_pixels(&g, pixels);

    const int64_t wanted = task->workers > 1 ? (int64_t)ITEMS_PER_WORKER * task->workers : 1;
    const int64_t grains = rdl_ceil_div(pixels, RDL_PATCH_GRAIN);
    const int64_t lines = weights->groups > 1 ? 1 : rdl_ceil_div(weights->rows, PART_CHANNELS);
    const int64_t blocks = rdl_max(rdl_ceil_div(pixels, block_pixels(weights)),
                                   rdl_min(grains, rdl_ceil_div(wanted, 2 * lines)));
    const int64_t parts = rdl_min(lines, rdl_ceil_div(wanted, blocks));
    int turn = 0;
    int64_t item, gathered = -1;
    while (rdl_take_items(task->progress, task->worker, task->workers, blocks * parts, 1, &turn,
                          &item)) {
        const int64_t block = item / parts, part = item % parts;
        const int64_t pixel = block * grains / blocks * RDL_PATCH_GRAIN;
        const int64_t first = part * lines / parts * PART_CHANNELS;
        const int64_t end =
            part + 1 < parts ? (part + 1) * lines / parts * PART_CHANNELS : weights->rows;
        patches.count = rdl_min(pixels, (block + 1) * grains / blocks * RDL_PATCH_GRAIN) - pixel;
        for (int64_t group = 0; group < weights->groups; group++) {
            if (block != gathered) gather_windows(task, &g, group, pixel, &patches);
            multiply_part(task, &patches, group, pixel, first, end);
        }
        gathered = block;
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

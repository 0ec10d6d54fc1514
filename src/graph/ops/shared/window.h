/* Sliding windows, for convolutions and pools. A *tap* is one position of a window. */
#ifndef RDL_GRAPH_OPS_SHARED_WINDOW_H
#define RDL_GRAPH_OPS_SHARED_WINDOW_H

#include "graph/infer.h"
#include "graph/run/steps.h"

/* Checks the window's attributes and sets the output's spatial sizes. A pool reads only the taps
 * that are inside its input, and each of its windows must have one. */
rdl_status rdl_infer_window(rdl_node *node, bool is_pool);

/* Refuses a window whose sum of codes could overflow int32. */
rdl_status rdl_check_window_size(int64_t taps);

/* Windows over an image whose channels are last. One of a single axis has a height of 1. */
typedef struct rdl_geometry {
    int64_t input[2], output[2], window[2], stride[2], dilation[2], pad[2];
    int64_t channels; /* Of the input. */
} rdl_geometry;

rdl_geometry rdl_geometry_of(const rdl_node *node, const rdl_step *step);

/* An image of one row, with no padding and a stride of 1. */
rdl_geometry rdl_geometry_of_row(int64_t pixels, int64_t window, int64_t channels);

/* The worker's share of the output pixels, which are counted through all samples. */
static inline rdl_task_share rdl_share_of_pixels(const rdl_step_task *task, const rdl_geometry *g) {
    return rdl_share_of(task, task->samples * g->output[0] * g->output[1], 1);
}

/* Output pixels of one row whose windows leave the image in the same places. */
typedef struct rdl_pixel_run {
    int64_t count;
    int64_t origin;           /* Of the first window, in values; it may lie outside the image. */
    int64_t first[2], end[2]; /* The taps that are inside. */
} rdl_pixel_run;

/* The longest run that starts at `pixel` and stops by `end`. */
rdl_pixel_run rdl_pixel_run_at(const rdl_geometry *geometry, int64_t pixel, int64_t end);

static inline int64_t rdl_tap_offset(const rdl_geometry *g, int64_t y, int64_t x) {
    return (y * g->dilation[0] * g->input[1] + x * g->dilation[1]) * g->channels;
}

/* For steps that make floats. Each value is summed in one order, so loops over channels may be
 * vectorised, and pixels shared out, without changing a bit. A tap function adds the tap whose
 * values start at `offset` of the input to the sums. */
typedef void rdl_tap_function(const rdl_step_task *task, int64_t offset, int64_t tap, void *sums);
typedef void rdl_pixel_function(const rdl_step_task *task, const rdl_pixel_run *run, int64_t pixel);

static inline void rdl_for_each_tap(const rdl_step_task *task, const rdl_geometry *g,
                                    const rdl_pixel_run *run, void *sums, rdl_tap_function *add) {
    for (int64_t y = run->first[0]; y < run->end[0]; y++) {
        for (int64_t x = run->first[1]; x < run->end[1]; x++)
            add(task, run->origin + rdl_tap_offset(g, y, x), y * g->window[1] + x, sums);
    }
}

static inline void rdl_for_each_pixel(const rdl_step_task *task, const rdl_geometry *g,
                                      rdl_pixel_function *make) {
    const rdl_task_share share = rdl_share_of_pixels(task, g);
    for (int64_t pixel = share.begin; pixel < share.end; pixel++) {
        const rdl_pixel_run run = rdl_pixel_run_at(g, pixel, pixel + 1);
        make(task, &run, pixel);
    }
}

#endif

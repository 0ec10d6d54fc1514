/* The steps of a convolution or linear node that has int8 weights. */
#ifndef RDL_GRAPH_OPS_SHARED_LAYER_H
#define RDL_GRAPH_OPS_SHARED_LAYER_H

#include "graph/ops/shared/window.h"
#include "graph/run/schedule.h"

rdl_status rdl_schedule_patches(const rdl_scheduler *s, rdl_geometry geometry, rdl_step *step);
rdl_status rdl_schedule_depthwise(const rdl_scheduler *s, rdl_geometry geometry, rdl_step *step);

/* Their parameters. The arrays follow in one allocation. */
typedef struct rdl_layer {
    rdl_geometry geometry;
    int64_t channels; /* Of the output. */
    int origin;       /* What the kernels subtract from each code. */
    uint32_t *offsets;
    float *multipliers;
    uint8_t *padding; /* A line of the input's zero point, for taps outside the image. */
} rdl_layer;

/* Gives the step its parameters and a share of the node's weights. */
rdl_status rdl_layer_make(const rdl_scheduler *s, rdl_geometry geometry, int origin,
                          rdl_step *step);

/* For `channels` outputs from `channel`, of `rows` pixels from `pixel`. */
rdl_requantizer rdl_layer_output(const rdl_step_task *task, int64_t pixel, int64_t rows,
                                 int64_t channel, int64_t channels);

/* What is left to do after a kernel has written to `out`. */
void rdl_layer_finish(const rdl_step_task *task, const rdl_requantizer *out);

/* Adds any residual to `count` float outputs from `offset`, and applies the function. */
void rdl_finish_floats(const rdl_step_task *task, int64_t offset, int64_t count);

static inline bool rdl_tap_is_inside(const rdl_pixel_run *run, int64_t y, int64_t x) {
    return y >= run->first[0] && y < run->end[0] && x >= run->first[1] && x < run->end[1];
}

#endif

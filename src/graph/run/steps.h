/* A converted graph as a list of steps over buffers, which is what a runner runs. */
#ifndef RDL_GRAPH_RUN_STEPS_H
#define RDL_GRAPH_RUN_STEPS_H

#include <roundel/runner.h>

#include "kernels/matmul/matmul.h"
#include "tensor/arena.h"
#include "tensor/team.h"

enum { RDL_AXES = RDL_GRAPH_MAX_RANK };

/* Levels in a buffer, or floats if there is no grid. Axis 0 is the batch: its size is 1, and its
 * stride a sample's. */
typedef struct rdl_array {
    int32_t buffer;
    int rank;
    int64_t offset, count; /* `count` is of one sample. */
    int64_t sizes[RDL_AXES], strides[RDL_AXES];
    rdl_grid grid;
} rdl_array;

typedef struct rdl_buffer_use {
    int64_t size; /* Of one sample, like `place`. */
    int64_t first_step, last_step;
    int64_t place;
} rdl_buffer_use;

/* Windows over an image whose channels are last. One of a single axis has a height of 1. */
typedef struct rdl_geometry {
    int64_t input[2], output[2], window[2], stride[2], dilation[2], pad[2];
    int64_t channels; /* Of the input. */
    bool count_padding;
    const uint8_t *padding; /* A row of the level that stands outside the image. */
} rdl_geometry;

typedef struct rdl_filter {
    int64_t groups, channels, depth; /* Outputs of a group, and the products in each. */
    const char *weights;             /* Strips for each group, or as rdl_window has them. */
    int64_t panel_stride;
    const uint32_t *offsets;
    const float *multipliers;
    const float *bias; /* With float weights. */
} rdl_filter;

typedef struct rdl_step rdl_step;

/* One worker's part of a step, on `samples` samples. */
typedef struct rdl_step_task {
    const rdl_step *step;
    const rdl_matmul_kernels *kernels;
    int64_t samples;
    const uint8_t *inputs[2];
    uint8_t *output;
    float *floats; /* The caller's, for an input or an output. */
    char *room;
    int worker, workers;
} rdl_step_task;

typedef void rdl_step_function(const rdl_step_task *task);

struct rdl_step {
    rdl_step_function *run; /* NULL if the output is another view of an input. */
    int32_t node;
    bool completes; /* The node, whose codes are then in `result`. */
    int input_count;
    rdl_array inputs[2], output, result;
    int32_t port;       /* Which of the run's inputs, if there are none here, or of its outputs. */
    int64_t work, room; /* Of a sample, in values that take as long to round; a worker's bytes. */
    rdl_clamp clamp;
    float multipliers[2];
    rdl_combination combination;
    rdl_window_kind window_kind;
    rdl_geometry geometry;
    rdl_filter filter;
    rdl_activation_function function; /* Of a step that makes floats. */
    int32_t instruction_count;
    uint8_t flip; /* Of a copy. */
    void *memory; /* For free(): the weights and padding, the table or the instructions. */
};

typedef struct rdl_schedule {
    rdl_step *steps;
    rdl_buffer_use *buffers;
    int64_t step_count, memory_size;
    int32_t buffer_count, node_count, input_count, output_count;
} rdl_schedule;

/* Whatever this returns, follow it with rdl_schedule_free(). */
rdl_status rdl_schedule_make(const rdl_graph *graph, const rdl_matmul_kernels *kernels,
                             rdl_schedule *schedule);
void rdl_schedule_free(rdl_schedule *schedule);

/* Gives each buffer a place that no other has while it is in use, and sets `memory_size`. */
rdl_status rdl_memory_plan(rdl_schedule *schedule);

static inline int32_t rdl_unsigned_code(rdl_grid grid, int32_t code) {
    return grid.min < 0 ? code + 128 : code;
}
static inline int32_t rdl_unsigned_zero(rdl_grid grid) {
    return rdl_unsigned_code(grid, grid.zero_point);
}

static inline bool rdl_holds_floats(const rdl_array *array) { return array->grid.scale == 0; }
static inline int64_t rdl_value_size(const rdl_array *array) {
    return rdl_holds_floats(array) ? (int64_t)sizeof(float) : 1;
}

static inline const float *rdl_float_input(const rdl_step_task *task, int input) {
    return (const float *)(const void *)task->inputs[input];
}
static inline float *rdl_float_output(const rdl_step_task *task) {
    return (float *)(void *)task->output;
}

/* A dense array like `array`, with the channels last or in row-major order. */
rdl_array rdl_array_dense(rdl_array array, bool channels_last);

/* Each completes a step whose arrays are set. Those of a convolution or a pool have the channels
 * last, and those of a linear node are row-major. */
rdl_status rdl_step_filter(const rdl_node *node, const rdl_matmul_kernels *kernels, rdl_step *step);
void rdl_step_pool(const rdl_node *node, rdl_step *step);
rdl_status rdl_step_table(const rdl_node *node, rdl_step *step);

rdl_step_function rdl_run_convolution, rdl_run_window, rdl_run_copy, rdl_run_combine,
    rdl_run_resize, rdl_run_quantize, rdl_run_dequantize, rdl_run_load, rdl_run_store,
    rdl_run_float_filter, rdl_run_float_pool, rdl_run_depthwise_to_floats;

void rdl_apply_function(rdl_activation_function function, float *values, int64_t count);

/* The float outputs of `count` channels of a pixel, from a filter's integer sums. */
void rdl_sums_to_floats(const rdl_step_task *task, const uint32_t *sums, int64_t pixel,
                        int64_t channel, int64_t count);

/* The room that rdl_run_convolution() needs. */
int64_t rdl_convolution_room(const rdl_filter *filter, const rdl_matmul_kernels *kernels);

/* Output pixels of one row whose windows leave the image in the same places. */
typedef struct rdl_pixel_run {
    int64_t count;
    int64_t origin;           /* Of the first window, in values; it may lie outside the image. */
    int64_t first[2], end[2]; /* The taps that are inside. */
} rdl_pixel_run;

/* The run from `pixel`, which counts through all samples, that stops by `end`. */
rdl_pixel_run rdl_pixel_run_at(const rdl_geometry *geometry, int64_t pixel, int64_t end);

static inline int64_t rdl_tap_offset(const rdl_geometry *g, int64_t y, int64_t x) {
    return (y * g->dilation[0] * g->input[1] + x * g->dilation[1]) * g->channels;
}

/* Of an average. */
static inline int64_t rdl_divisor(const rdl_geometry *g, const rdl_pixel_run *run) {
    const int64_t inside = (run->end[0] - run->first[0]) * (run->end[1] - run->first[1]);
    return g->count_padding ? g->window[0] * g->window[1] : rdl_max(1, inside);
}

#endif

/* A step is one loop over buffers, which threads share. A runner runs a list of them. */
#ifndef RDL_GRAPH_RUN_STEPS_H
#define RDL_GRAPH_RUN_STEPS_H

#include <roundel/runner.h>

#include "graph/weight_panels.h"
#include "kernels/matmul/matmul.h"
#include "tensor/arena.h"
#include "tensor/team.h"

enum { RDL_AXES = RDL_GRAPH_MAX_RANK, RDL_STEP_INPUTS = 2 };

/* A tensor in a buffer: unsigned codes, or floats if it has no grid. Axis 0 is the batch: its size
 * is 1, and its stride a sample's. */
typedef struct rdl_array {
    int32_t buffer;
    int rank;
    int64_t offset, count; /* `count` is of one sample. */
    int64_t sizes[RDL_AXES], strides[RDL_AXES];
    rdl_grid grid;
} rdl_array;

typedef struct rdl_step rdl_step;

/* One worker's share of a step, on `samples` samples. */
typedef struct rdl_step_task {
    const rdl_step *step;
    const rdl_matmul_kernels *kernels;
    int64_t samples;
    const uint8_t *inputs[RDL_STEP_INPUTS];
    uint8_t *output;
    float *floats; /* The caller's array, if the step has a port. */
    char *workspace;
    int worker, workers;
    rdl_progress *progress; /* One for each worker. */
} rdl_step_task;

typedef void rdl_step_function(const rdl_step_task *task);

struct rdl_step {
    rdl_step_function *run; /* NULL if the output is another view of an input. */
    int32_t node;
    int input_count;
    rdl_array inputs[RDL_STEP_INPUTS], output;
    bool completes; /* It is the last step of a node that makes codes, which are in `result`. */
    rdl_array result;

    /* From the node. */
    rdl_clamp clamp;
    float multipliers[2];
    rdl_activation_function function; /* For floats. On codes it is part of the clamp. */

    /* The operator may change the rest. */
    int32_t port; /* -1, or which of the run's outputs it writes; without inputs, which it reads. */
    bool refuses_nan;           /* The run fails if input 0, which is floats, holds one. */
    int64_t work;               /* For one sample, in values that would take as long to round. */
    int64_t workspace_size;     /* Bytes for each worker. */
    void *parameters;           /* From rdl_step_allocate(). */
    rdl_weight_panels *weights; /* NULL, or a share that the schedule releases. */
};

/* A uint8 code as it is, or an int8 code plus 128. */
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

typedef struct rdl_task_share {
    int64_t begin, end;
} rdl_task_share;

/* The worker's share of `count` things, which are divided in multiples of `unit`. */
static inline rdl_task_share rdl_share_of(const rdl_step_task *task, int64_t count, int64_t unit) {
    return (rdl_task_share){rdl_share_start(count, unit, task->worker, task->workers),
                            rdl_share_start(count, unit, task->worker + 1, task->workers)};
}

/* Its share of the output's values. */
static inline rdl_task_share rdl_share_of_values(const rdl_step_task *task) {
    return rdl_share_of(task, task->samples * task->step->output.count, 64);
}

#endif

/* From a converted graph to steps over buffers, and what operators add their steps with. */
#ifndef RDL_GRAPH_RUN_SCHEDULE_H
#define RDL_GRAPH_RUN_SCHEDULE_H

#include "graph/operator.h"
#include "graph/run/steps.h"

typedef struct rdl_buffer_use {
    int64_t size; /* For one sample, like `offset`. */
    int64_t first_step, last_step;
    int64_t offset;
} rdl_buffer_use;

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

/* Gives each buffer memory that no other has while it is in use, and sets `memory_size`. */
rdl_status rdl_memory_plan(rdl_schedule *schedule);

/* The order of a dense array in memory. Convolutions and pools need the channels last, and reshapes
 * and linear nodes row-major order. A tensor is copied only where the order that it has won't do.
 */
typedef enum rdl_memory_order { RDL_ROW_MAJOR, RDL_CHANNELS_LAST } rdl_memory_order;

/* An array like `array`, but dense. */
rdl_array rdl_array_dense(rdl_array array, rdl_memory_order order);
bool rdl_array_has_order(const rdl_array *array, rdl_memory_order order);

/* The output of a node. */
typedef struct rdl_scheduled {
    rdl_array array; /* Each step of the node sets this to its output. */
    rdl_array copy;  /* In the other order, once a reader has needed that. */
    int32_t port;    /* Which of the run's inputs it is, or -1. */
    /* Whether its floats need a buffer. An input can be quantized straight from the caller's array,
     * and an output dequantized straight into one. */
    bool buffered;
} rdl_scheduled;

typedef struct rdl_scheduler {
    rdl_schedule *schedule;
    const rdl_matmul_kernels *kernels;
    rdl_scheduled *tensors; /* One for each node. */
    /* The node that is being scheduled. */
    int32_t index;
    const rdl_node *node;
    rdl_weight_panels *weights;
    rdl_scheduled *own;
} rdl_scheduler;

/* An input as it lies in memory. */
static inline const rdl_array *rdl_given_input(const rdl_scheduler *s, int input) {
    return &s->tensors[s->node->inputs[input]].array;
}

/* An input in that order. This adds a step if it has to be copied. */
rdl_array rdl_input_in_order(rdl_scheduler *s, int input, rdl_memory_order order);

/* The order of the node's largest input, which spares the most copying. */
rdl_memory_order rdl_cheapest_order(const rdl_scheduler *s);

/* A dense array with the node's shape and grid: in no buffer yet, or in a new one. */
rdl_array rdl_output_like(const rdl_scheduler *s, rdl_memory_order order);
rdl_array rdl_new_output(rdl_scheduler *s, rdl_memory_order order);

/* A node may add one step for each of its inputs, with those that copy them, and one more. The same
 * goes for new buffers. */
rdl_step *rdl_add_step(rdl_scheduler *s, rdl_step_function *run, int input_count,
                       const rdl_array *inputs, rdl_array output);

/* The usual step: from all the node's inputs to a new output, all in one order. */
rdl_step *rdl_add_dense_step(rdl_scheduler *s, rdl_step_function *run, rdl_memory_order order);

/* Gives the step `size` zero bytes of `parameters`, aligned to a cache line. The schedule frees
 * them. A step must keep nothing of the graph, which may be freed first. */
rdl_status rdl_step_allocate(rdl_step *step, int64_t size);

#endif

/* From nodes to steps. Convolutions and pools want the channels last, and reshapes and linear nodes
 * row-major order; a tensor is copied only where the order that it has will not do. */
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "graph/operators.h"
#include "graph/run/steps.h"

typedef struct scheduler {
    rdl_schedule *schedule;
    const rdl_matmul_kernels *kernels;
    rdl_array (*arrays)[2]; /* For each node: its own, then any copy in the other order. */
    int32_t *ports;         /* For each node: which of the run's inputs it is, or -1. */
    /* For each node: whether its floats need a buffer. An input is quantized straight from the
     * caller's array, and an output dequantized straight into one. */
    bool *buffered;
    int32_t index;
    rdl_node node;
} scheduler;

rdl_array rdl_array_dense(rdl_array array, bool channels_last) {
    int64_t stride = channels_last && array.rank > 1 ? array.sizes[1] : 1;
    for (int axis = array.rank - 1; axis >= 0; axis--) {
        array.strides[axis] = channels_last && axis == 1 ? 1 : stride;
        if (!channels_last || axis != 1) stride *= array.sizes[axis];
    }
    array.count = stride;
    return array;
}

static bool has_order(const rdl_array *array, bool channels_last) {
    const rdl_array dense = rdl_array_dense(*array, channels_last);
    for (int axis = 1; axis < array->rank; axis++) {
        if (array->sizes[axis] > 1 && array->strides[axis] != dense.strides[axis]) return false;
    }
    return true;
}

static rdl_array in_new_buffer(scheduler *s, rdl_array array, bool channels_last) {
    rdl_schedule *schedule = s->schedule;
    array = rdl_array_dense(array, channels_last);
    array.offset = 0;
    array.buffer = schedule->buffer_count++;
    schedule->buffers[array.buffer] = (rdl_buffer_use){.size = array.count * rdl_value_size(&array),
                                                       .first_step = schedule->step_count};
    return array;
}

static rdl_array own_shape(const scheduler *s) {
    rdl_array array = {.rank = s->node.rank, .grid = s->node.grid};
    memcpy(array.sizes, s->node.shape, sizeof array.sizes);
    return array;
}

static rdl_step *add_step(scheduler *s, rdl_step_function *run, int input_count,
                          const rdl_array *inputs, rdl_array output) {
    rdl_schedule *schedule = s->schedule;
    rdl_step *step = &schedule->steps[schedule->step_count];
    const rdl_node *node = &s->node;
    *step = (rdl_step){.run = run,
                       .node = s->index,
                       .input_count = input_count,
                       .output = output,
                       .port = -1,
                       .work = output.count,
                       .clamp = {rdl_unsigned_zero(node->grid),
                                 rdl_unsigned_code(node->grid, node->low),
                                 rdl_unsigned_code(node->grid, node->high)},
                       .multipliers = {node->input_multipliers[0], node->input_multipliers[1]}};
    if (rdl_holds_floats(&output)) {
        step->function = node->function ? node->function : rdl_operator_info_of(node->op)->function;
        step->multipliers[0] = node->op == RDL_OP_SCALE ? node->factor : 1;
    }
    for (int i = 0; i < input_count; i++) {
        step->inputs[i] = inputs[i];
        schedule->buffers[inputs[i].buffer].last_step = schedule->step_count;
    }
    schedule->buffers[output.buffer].last_step = schedule->step_count++;
    return step;
}

static const rdl_array *given(const scheduler *s, int input) {
    return &s->arrays[s->node.inputs[input]][0];
}

static rdl_array in_order(scheduler *s, int input, bool channels_last) {
    rdl_array *arrays = s->arrays[s->node.inputs[input]];
    if (has_order(&arrays[0], channels_last)) return rdl_array_dense(arrays[0], channels_last);
    if (arrays[1].rank == 0) {
        arrays[1] = in_new_buffer(s, arrays[0], channels_last);
        add_step(s, rdl_run_copy, 1, &arrays[0], arrays[1]);
    }
    return arrays[1];
}

/* A step from all the node's inputs to a new tensor, all in one order. */
static rdl_step *add_ordered(scheduler *s, rdl_step_function *run, bool channels_last) {
    rdl_array inputs[2];
    const int count = s->node.input_count > 1 ? 2 : 1;
    for (int i = 0; i < count; i++)
        inputs[i] = in_order(s, i, channels_last);
    return add_step(s, run, count, inputs, in_new_buffer(s, own_shape(s), channels_last));
}

/* The order of the largest input, which spares the most copying. */
static bool prefers_channels_last(const scheduler *s) {
    const rdl_array *largest = given(s, 0);
    for (int i = 1; i < s->node.input_count; i++) {
        if (given(s, i)->count > largest->count) largest = given(s, i);
    }
    return has_order(largest, true);
}

static rdl_array add_concat(scheduler *s) {
    const int axis = s->node.axis;
    const rdl_array whole = in_new_buffer(s, own_shape(s), prefers_channels_last(s));
    rdl_array part = whole;
    for (int i = 0; i < s->node.input_count; i++) {
        part.sizes[axis] = given(s, i)->sizes[axis];
        part.count = given(s, i)->count;
        add_step(s, rdl_run_copy, 1, given(s, i), part);
        part.offset += part.sizes[axis] * part.strides[axis];
    }
    return whole;
}

/* A transpose or a slice: a view, which is copied unless it is dense. */
static void add_view(scheduler *s) {
    const rdl_node *node = &s->node;
    const rdl_array *input = given(s, 0);
    rdl_array view = *input;
    memcpy(view.sizes, node->shape, sizeof view.sizes);
    if (node->op == RDL_OP_SLICE) {
        view.offset += node->start * view.strides[node->axis];
        if (view.sizes[node->axis] > 1) view.strides[node->axis] *= node->step;
    } else {
        for (int axis = 0; axis < view.rank; axis++)
            view.strides[axis] = input->strides[node->order[axis]];
        if (has_order(&view, false) || has_order(&view, true)) {
            add_step(s, NULL, 1, input, view);
            return;
        }
    }
    const bool channels_last = node->op == RDL_OP_SLICE && has_order(input, true);
    add_step(s, rdl_run_copy, 1, &view, in_new_buffer(s, own_shape(s), channels_last));
}

static void add_reshape(scheduler *s) {
    const rdl_array input = in_order(s, 0, false);
    rdl_array view = rdl_array_dense(own_shape(s), false);
    view.buffer = input.buffer;
    add_step(s, NULL, 1, &input, view);
}

static rdl_status add_computation(scheduler *s) {
    const rdl_node *node = &s->node;
    switch (node->op) {
    case RDL_OP_CONVOLUTION:
    case RDL_OP_LINEAR:
        return rdl_step_filter(node, s->kernels,
                               add_ordered(s, NULL, node->op == RDL_OP_CONVOLUTION));
    case RDL_OP_MAX_POOL:
    case RDL_OP_AVERAGE_POOL:
    case RDL_OP_GLOBAL_POOL: rdl_step_pool(node, add_ordered(s, NULL, true)); break;
    case RDL_OP_TABLE: return rdl_step_table(node, add_ordered(s, NULL, prefers_channels_last(s)));
    case RDL_OP_ADD:
    case RDL_OP_MULTIPLY:
        add_ordered(s, rdl_run_combine, prefers_channels_last(s))->combination =
            node->op == RDL_OP_ADD ? RDL_COMBINE_ADD : RDL_COMBINE_MULTIPLY;
        break;
    case RDL_OP_SCALE:
    case RDL_OP_RELU:
    case RDL_OP_RELU6:
    case RDL_OP_REQUANTIZE: add_ordered(s, rdl_run_combine, prefers_channels_last(s)); break;
    case RDL_OP_RESIZE: add_ordered(s, rdl_run_resize, true); break;
    case RDL_OP_RESHAPE: add_reshape(s); break;
    case RDL_OP_TRANSPOSE:
    case RDL_OP_SLICE: add_view(s); break;
    case RDL_OP_DEQUANTIZE: add_ordered(s, rdl_run_dequantize, prefers_channels_last(s)); break;
    case RDL_OP_QUANTIZE:
        if (s->ports[node->inputs[0]] < 0) {
            add_ordered(s, rdl_run_quantize, prefers_channels_last(s));
            break;
        }
        add_step(s, rdl_run_quantize, 0, NULL, in_new_buffer(s, own_shape(s), false))->port =
            s->ports[node->inputs[0]];
        break;
    case RDL_OP_INPUT: /* add_node() takes these three. */
    case RDL_OP_OUTPUT:
    case RDL_OP_CONCAT:
    case RDL_OP_BATCH_NORM:
    case RDL_OP_BIAS:
    case RDL_OP_FAKE_QUANTIZE:
        return RDL_INVALID("node %d is a %s, which no converted graph holds", s->index,
                           rdl_operator_name(node->op));
    }
    return RDL_OK;
}

static rdl_status add_node(scheduler *s) {
    rdl_schedule *schedule = s->schedule;
    const rdl_node *node = &s->node;
    rdl_array *own = &s->arrays[s->index][0];
    s->ports[s->index] = node->op == RDL_OP_INPUT ? schedule->input_count++ : -1;
    if (node->op == RDL_OP_INPUT) {
        if (!s->buffered[s->index]) return RDL_OK;
        *own = in_new_buffer(s, own_shape(s), false);
        add_step(s, rdl_run_load, 0, NULL, *own)->port = s->ports[s->index];
    } else if (node->op == RDL_OP_DEQUANTIZE && !s->buffered[s->index]) {
        *own = in_order(s, 0, false);
    } else if (node->op == RDL_OP_OUTPUT) {
        const rdl_array array = in_order(s, 0, false);
        add_step(s, rdl_holds_floats(&array) ? rdl_run_store : rdl_run_dequantize, 1, &array, array)
            ->port = schedule->output_count++;
    } else {
        if (node->op == RDL_OP_CONCAT) *own = add_concat(s);
        const rdl_status status = node->op == RDL_OP_CONCAT ? RDL_OK : add_computation(s);
        if (status != RDL_OK) return status;
        rdl_step *last = &schedule->steps[schedule->step_count - 1];
        if (node->op != RDL_OP_CONCAT) *own = last->output;
        last->completes = !rdl_holds_floats(own);
        last->result = *own;
    }
    return RDL_OK;
}

static rdl_node node_at(const rdl_graph *graph, int32_t index) {
    rdl_node node = {.struct_size = sizeof node};
    (void)rdl_graph_node(graph, index, &node);
    return node;
}

static void find_buffered(const rdl_graph *graph, int32_t count, bool *buffered) {
    for (int32_t index = 0; index < count; index++) {
        const rdl_node node = node_at(graph, index);
        for (int i = 0; i < node.input_count; i++) {
            const bool from_port = node_at(graph, node.inputs[i]).op == RDL_OP_INPUT;
            buffered[node.inputs[i]] |= node.op != (from_port ? RDL_OP_QUANTIZE : RDL_OP_OUTPUT);
        }
    }
}

rdl_status rdl_schedule_make(const rdl_graph *graph, const rdl_matmul_kernels *kernels,
                             rdl_schedule *schedule) {
    *schedule = (rdl_schedule){0};
    rdl_status status = rdl_graph_node_count(graph, &schedule->node_count);
    if (status != RDL_OK) return status;
    const size_t nodes = (size_t)schedule->node_count + 1;
    size_t most = nodes;
    for (int32_t i = 0; i < schedule->node_count; i++)
        most += (size_t)node_at(graph, i).input_count;
    scheduler s = {schedule, kernels, calloc(nodes, sizeof *s.arrays),
                   .ports = calloc(nodes, sizeof *s.ports),
                   .buffered = calloc(nodes, sizeof *s.buffered)};
    schedule->steps = calloc(most, sizeof *schedule->steps);
    schedule->buffers = calloc(most, sizeof *schedule->buffers);
    if (!s.arrays || !s.ports || !s.buffered || !schedule->steps || !schedule->buffers) {
        status = RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for %zu steps", most);
    }
    if (status == RDL_OK) find_buffered(graph, schedule->node_count, s.buffered);
    for (; status == RDL_OK && s.index < schedule->node_count; s.index++) {
        s.node = node_at(graph, s.index);
        status = add_node(&s);
    }
    free((void *)s.arrays);
    free(s.ports);
    free(s.buffered);
    return status == RDL_OK ? rdl_memory_plan(schedule) : status;
}

void rdl_schedule_free(rdl_schedule *schedule) {
    for (int64_t i = 0; i < schedule->step_count; i++)
        free(schedule->steps[i].memory);
    free(schedule->steps);
    free(schedule->buffers);
}

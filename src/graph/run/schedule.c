#include "graph/run/schedule.h"

#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "graph/converted.h"
#include "graph/run/elementwise.h"

rdl_array rdl_array_dense(rdl_array array, rdl_memory_order order) {
    const bool channels_last = order == RDL_CHANNELS_LAST;
    int64_t stride = channels_last && array.rank > 1 ? array.sizes[1] : 1;
    for (int axis = array.rank - 1; axis >= 0; axis--) {
        array.strides[axis] = channels_last && axis == 1 ? 1 : stride;
        if (!channels_last || axis != 1) stride *= array.sizes[axis];
    }
    array.count = stride;
    return array;
}

bool rdl_array_has_order(const rdl_array *array, rdl_memory_order order) {
    const rdl_array dense = rdl_array_dense(*array, order);
    for (int axis = 1; axis < array->rank; axis++) {
        if (array->sizes[axis] > 1 && array->strides[axis] != dense.strides[axis]) return false;
    }
    return true;
}

static rdl_array in_new_buffer(rdl_schedule *schedule, rdl_array dense) {
    dense.offset = 0;
    dense.buffer = schedule->buffer_count++;
    schedule->buffers[dense.buffer] = (rdl_buffer_use){.size = dense.count * rdl_value_size(&dense),
                                                       .first_step = schedule->step_count};
    return dense;
}

rdl_array rdl_output_like(const rdl_scheduler *s, rdl_memory_order order) {
    rdl_array array = {.rank = s->node->rank, .grid = s->node->grid};
    memcpy(array.sizes, s->node->shape, sizeof array.sizes);
    return rdl_array_dense(array, order);
}

rdl_array rdl_new_output(rdl_scheduler *s, rdl_memory_order order) {
    return in_new_buffer(s->schedule, rdl_output_like(s, order));
}

rdl_step *rdl_add_step(rdl_scheduler *s, rdl_step_function *run, int input_count,
                       const rdl_array *inputs, rdl_array output) {
    rdl_schedule *schedule = s->schedule;
    rdl_step *step = &schedule->steps[schedule->step_count];
    const rdl_node *node = s->node;
    const rdl_grid grid = node->grid;
    *step = (rdl_step){.run = run,
                       .node = s->index,
                       .input_count = input_count,
                       .output = output,
                       .clamp = {rdl_unsigned_zero(grid), rdl_unsigned_code(grid, node->low),
                                 rdl_unsigned_code(grid, node->high)},
                       .multipliers = {node->input_multipliers[0], node->input_multipliers[1]},
                       .function = rdl_function_of(node),
                       .port = -1,
                       .work = output.count};
    for (int i = 0; i < input_count; i++) {
        step->inputs[i] = inputs[i];
        schedule->buffers[inputs[i].buffer].last_step = schedule->step_count;
    }
    schedule->buffers[output.buffer].last_step = schedule->step_count++;
    s->own->array = output;
    return step;
}

rdl_array rdl_input_in_order(rdl_scheduler *s, int input, rdl_memory_order order) {
    rdl_scheduled *tensor = &s->tensors[s->node->inputs[input]];
    const rdl_array dense = rdl_array_dense(tensor->array, order);
    if (rdl_array_has_order(&tensor->array, order)) return dense;
    if (tensor->copy.rank == 0) {
        tensor->copy = in_new_buffer(s->schedule, dense);
        rdl_add_step(s, rdl_run_copy, 1, &tensor->array, tensor->copy);
    }
    return tensor->copy;
}

rdl_step *rdl_add_dense_step(rdl_scheduler *s, rdl_step_function *run, rdl_memory_order order) {
    rdl_array inputs[RDL_STEP_INPUTS];
    const int count = (int)rdl_min(s->node->input_count, RDL_STEP_INPUTS);
    for (int i = 0; i < count; i++)
        inputs[i] = rdl_input_in_order(s, i, order);
    return rdl_add_step(s, run, count, inputs, rdl_new_output(s, order));
}

rdl_memory_order rdl_cheapest_order(const rdl_scheduler *s) {
    const rdl_array *largest = rdl_given_input(s, 0);
    for (int i = 1; i < s->node->input_count; i++) {
        if (rdl_given_input(s, i)->count > largest->count) largest = rdl_given_input(s, i);
    }
    return rdl_array_has_order(largest, RDL_CHANNELS_LAST) ? RDL_CHANNELS_LAST : RDL_ROW_MAJOR;
}

rdl_status rdl_step_allocate(rdl_step *step, int64_t size) {
    const rdl_status status = rdl_allocate(size, 1, &step->parameters);
    if (status == RDL_OK) memset(step->parameters, 0, (size_t)size);
    return status;
}

static void find_buffered(const rdl_graph *graph, rdl_scheduled *tensors) {
    for (const rdl_node *node = graph->nodes; node < graph->nodes + graph->count; node++) {
        for (int i = 0; i < node->input_count; i++) {
            const bool from_port = rdl_input_of(graph, node, i)->op == RDL_OP_INPUT;
            tensors[node->inputs[i]].buffered |=
                node->op != (from_port ? RDL_OP_QUANTIZE : RDL_OP_OUTPUT);
        }
    }
}

static rdl_status add_node(rdl_scheduler *s) {
    s->own->port = -1;
    const rdl_status status = rdl_operator_info_of(s->node->op)->schedule(s);
    if (status != RDL_OK || !rdl_makes_codes(s->node)) return status;
    rdl_step *last = &s->schedule->steps[s->schedule->step_count - 1];
    last->completes = true;
    last->result = s->own->array;
    return RDL_OK;
}

rdl_status rdl_schedule_make(const rdl_graph *graph, const rdl_matmul_kernels *kernels,
                             rdl_schedule *schedule) {
    *schedule = (rdl_schedule){.node_count = graph->count};
    const size_t nodes = (size_t)graph->count + 1;
    size_t most = nodes;
    for (int32_t i = 0; i < graph->count; i++)
        most += (size_t)graph->nodes[i].input_count;
    rdl_scheduler s = {schedule, kernels, .tensors = calloc(nodes, sizeof *s.tensors)};
    schedule->steps = calloc(most, sizeof *schedule->steps);
    schedule->buffers = calloc(most, sizeof *schedule->buffers);
    rdl_status status = RDL_OK;
    if (!s.tensors || !schedule->steps || !schedule->buffers)
        status = RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for %zu steps", most);
    if (status == RDL_OK) find_buffered(graph, s.tensors);
    for (; status == RDL_OK && s.index < graph->count; s.index++) {
        s.node = &graph->nodes[s.index];
        s.weights = graph->weights[s.index].panels;
        s.own = &s.tensors[s.index];
        status = add_node(&s);
    }
    free(s.tensors);
    return status == RDL_OK ? rdl_memory_plan(schedule) : status;
}

void rdl_schedule_free(rdl_schedule *schedule) {
    for (int64_t i = 0; i < schedule->step_count; i++) {
        free(schedule->steps[i].parameters);
        rdl_weight_panels_release(schedule->steps[i].weights);
    }
    free(schedule->steps);
    free(schedule->buffers);
}

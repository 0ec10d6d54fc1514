/* Nearest-neighbour resizing of the axes after the channels. */
#include <string.h>

#include "graph/infer.h"
#include "graph/run/schedule.h"

static rdl_status infer(const rdl_graph *graph, rdl_node *node) {
    const rdl_node *input = rdl_input_of(graph, node, 0);
    if (node->rank >= 3 && node->rank == input->rank && node->shape[1] == input->shape[1])
        return RDL_OK;
    return RDL_INVALID("%s cannot become %s: the channels and the rank, of at least 3, must stay",
                       rdl_print_node_shape(input).text, rdl_print_node_shape(node).text);
}

static void resize(const rdl_step_task *task) {
    const rdl_array *input = &task->step->inputs[0], *output = &task->step->output;
    const int64_t channels = output->sizes[1], size = rdl_value_size(output);
    const rdl_task_share share = rdl_share_of(task, task->samples * output->count / channels, 1);
    for (int64_t pixel = share.begin; pixel < share.end; pixel++) {
        int64_t rest = pixel, offset = 0;
        for (int axis = output->rank - 1; axis >= 2; rest /= output->sizes[axis--]) {
            offset += rest % output->sizes[axis] * input->sizes[axis] / output->sizes[axis] *
                      input->strides[axis];
        }
        memcpy(task->output + pixel * channels * size,
               task->inputs[0] + (rest * input->count + offset) * size, (size_t)(channels * size));
    }
}

static rdl_status schedule(rdl_scheduler *s) {
    rdl_add_dense_step(s, resize, RDL_CHANNELS_LAST);
    return RDL_OK;
}

const rdl_operator_info rdl_op_resize = {
    .name = "resize",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_MOVES | RDL_DROPS | RDL_KEEPS_SIGN,
    .reads = RDL_READS_SHAPE,
    .infer = infer,
    .schedule = schedule,
};

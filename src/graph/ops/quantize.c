/* From floats to codes. */
#include "graph/run/schedule.h"

static void quantize(const rdl_step_task *task) {
    const rdl_task_share share = rdl_share_of_values(task);
    const float *values = task->floats ? task->floats : rdl_float_input(task, 0);
    task->kernels->layers.quantize(values + share.begin, share.end - share.begin,
                                   task->step->output.grid.scale, task->step->clamp,
                                   task->output + share.begin);
}

static rdl_status schedule(rdl_scheduler *s) {
    const int32_t port = s->tensors[s->node->inputs[0]].port;
    if (port >= 0) {
        rdl_add_step(s, quantize, 0, NULL, rdl_new_output(s, RDL_ROW_MAJOR))->port = port;
    } else {
        rdl_add_dense_step(s, quantize, rdl_cheapest_order(s))->refuses_nan = true;
    }
    return RDL_OK;
}

const rdl_operator_info rdl_op_quantize = {
    .name = "quantize",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_QUANTIZES | RDL_KEEPS_SIGN | RDL_INTERNAL,
    .schedule = schedule,
};

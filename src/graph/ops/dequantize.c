/* Dequantize, and output, which dequantizes straight into the caller's array where it can. */
#include <math.h>

#include "graph/run/schedule.h"

static void dequantize(const rdl_step_task *task) {
    const rdl_grid grid = task->step->inputs[0].grid;
    const int32_t zero = rdl_unsigned_zero(grid);
    const uint8_t *restrict source = task->inputs[0];
    float *restrict target = task->floats ? task->floats : rdl_float_output(task);
    const rdl_task_share share = rdl_share_of_values(task);
    for (int64_t i = share.begin; i < share.end; i++)
        target[i] = (float)(source[i] - zero) * grid.scale;
}

/* Processors differ in the NaNs that they make. */
static void store(const rdl_step_task *task) {
    const float *source = rdl_float_input(task, 0);
    float *restrict target = task->floats;
    const rdl_task_share share = rdl_share_of_values(task);
    for (int64_t i = share.begin; i < share.end; i++)
        target[i] = isnan(source[i]) ? NAN : source[i];
}

/* If only outputs read it, they get its input's codes. */
static rdl_status schedule_dequantize(rdl_scheduler *s) {
    if (s->own->buffered) {
        rdl_add_dense_step(s, dequantize, rdl_cheapest_order(s));
    } else {
        const rdl_array codes = rdl_input_in_order(s, 0, RDL_ROW_MAJOR);
        s->own->array = codes;
    }
    return RDL_OK;
}

static rdl_status schedule_output(rdl_scheduler *s) {
    const rdl_array array = rdl_input_in_order(s, 0, RDL_ROW_MAJOR);
    rdl_add_step(s, rdl_holds_floats(&array) ? store : dequantize, 1, &array, array)->port =
        s->schedule->output_count++;
    return RDL_OK;
}

const rdl_operator_info rdl_op_dequantize = {
    .name = "dequantize",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_NO_CODES | RDL_KEEPS_SIGN | RDL_INTERNAL,
    .schedule = schedule_dequantize,
};

const rdl_operator_info rdl_op_output = {
    .name = "output",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_NO_CODES | RDL_KEEPS_SIGN,
    .schedule = schedule_output,
};

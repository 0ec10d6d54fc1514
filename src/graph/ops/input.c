/* One of the caller's float arrays. */
#include <string.h>

#include "graph/run/schedule.h"

static rdl_status take_parameters(const rdl_graph *graph, const rdl_node *given, rdl_node *node) {
    (void)graph;
    node->non_negative = given->non_negative;
    return RDL_OK;
}

static void load(const rdl_step_task *task) {
    const rdl_task_share share = rdl_share_of_values(task);
    memcpy(rdl_float_output(task) + share.begin, task->floats + share.begin,
           (size_t)(share.end - share.begin) * sizeof(float));
}

static rdl_status schedule(rdl_scheduler *s) {
    s->own->port = s->schedule->input_count++;
    if (s->own->buffered)
        rdl_add_step(s, load, 0, NULL, rdl_new_output(s, RDL_ROW_MAJOR))->port = s->own->port;
    return RDL_OK;
}

const rdl_operator_info rdl_op_input = {
    .name = "input",
    .least_inputs = 0,
    .most_inputs = 0,
    .traits = RDL_NO_CODES,
    .reads = RDL_READS_SHAPE,
    .take_parameters = take_parameters,
    .schedule = schedule,
};

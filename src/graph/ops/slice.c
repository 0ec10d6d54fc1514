/* Evenly spaced indices of one axis. */
#include "graph/infer.h"
#include "graph/run/elementwise.h"
#include "graph/run/schedule.h"

static rdl_status infer(const rdl_graph *graph, rdl_node *node) {
    (void)graph;
    int64_t *size = &node->shape[node->axis];
    rdl_status status = rdl_check_within("start", node->start, 0, *size - 1);
    if (status == RDL_OK) status = rdl_check_within("stop", node->stop, node->start + 1, *size);
    if (status == RDL_OK) status = rdl_check_within("step", node->step, 1, INT64_MAX);
    if (status == RDL_OK) *size = (node->stop - node->start - 1) / node->step + 1;
    return status;
}

static rdl_status schedule(rdl_scheduler *s) {
    const rdl_node *node = s->node;
    rdl_array view = *rdl_given_input(s, 0);
    view.sizes[node->axis] = node->shape[node->axis];
    view.offset += node->start * view.strides[node->axis];
    /* With a single index, the step may be so large that this would overflow. */
    if (view.sizes[node->axis] > 1) view.strides[node->axis] *= node->step;
    rdl_add_step(s, rdl_run_copy, 1, &view, rdl_new_output(s, rdl_cheapest_order(s)));
    return RDL_OK;
}

const rdl_operator_info rdl_op_slice = {
    .name = "slice",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_MOVES | RDL_DROPS | RDL_KEEPS_SIGN,
    .reads = RDL_READS_AXIS | RDL_READS_BOUNDS,
    .infer = infer,
    .schedule = schedule,
};

/* The axes in another order. */
#include "graph/infer.h"
#include "graph/run/elementwise.h"
#include "graph/run/schedule.h"

static rdl_status infer(const rdl_graph *graph, rdl_node *node) {
    const rdl_node *input = rdl_input_of(graph, node, 0);
    unsigned seen = 0;
    for (int axis = 0; axis < node->rank; axis++) {
        const int32_t from = node->order[axis];
        if (from < 0 || from >= node->rank || seen >> from & 1 || (axis == 0 && from != 0))
            return RDL_INVALID("order[%d] is %d, but the order must hold each of the %d axes once, "
                               "with the batch first",
                               axis, from, node->rank);
        seen |= 1u << from;
        node->shape[axis] = input->shape[from];
    }
    for (int axis = node->rank; axis < RDL_GRAPH_MAX_RANK; axis++)
        node->order[axis] = 0;
    return RDL_OK;
}

/* A view, which is copied unless it is dense. */
static rdl_status schedule(rdl_scheduler *s) {
    const rdl_array *input = rdl_given_input(s, 0);
    rdl_array view = *input;
    for (int axis = 0; axis < view.rank; axis++) {
        view.sizes[axis] = s->node->shape[axis];
        view.strides[axis] = input->strides[s->node->order[axis]];
    }
    if (rdl_array_has_order(&view, RDL_ROW_MAJOR) ||
        rdl_array_has_order(&view, RDL_CHANNELS_LAST)) {
        rdl_add_step(s, NULL, 1, input, view);
    } else {
        rdl_add_step(s, rdl_run_copy, 1, &view, rdl_new_output(s, RDL_ROW_MAJOR));
    }
    return RDL_OK;
}

const rdl_operator_info rdl_op_transpose = {
    .name = "transpose",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_MOVES | RDL_KEEPS_SIGN,
    .reads = RDL_READS_ORDER,
    .infer = infer,
    .schedule = schedule,
};

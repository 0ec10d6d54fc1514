/* The same values in row-major order, under another shape. */
#include "graph/infer.h"
#include "graph/run/schedule.h"

static rdl_status infer(const rdl_graph *graph, rdl_node *node) {
    const rdl_node *input = rdl_input_of(graph, node, 0);
    if (rdl_axes_size(node, 1, node->rank) == rdl_axes_size(input, 1, input->rank)) return RDL_OK;
    return RDL_INVALID("%s cannot become %s: the number of values must stay",
                       rdl_print_node_shape(input).text, rdl_print_node_shape(node).text);
}

static rdl_status schedule(rdl_scheduler *s) {
    const rdl_array input = rdl_input_in_order(s, 0, RDL_ROW_MAJOR);
    rdl_array view = rdl_output_like(s, RDL_ROW_MAJOR);
    view.buffer = input.buffer;
    rdl_add_step(s, NULL, 1, &input, view);
    return RDL_OK;
}

const rdl_operator_info rdl_op_reshape = {
    .name = "reshape",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_MOVES | RDL_KEEPS_SIGN,
    .reads = RDL_READS_SHAPE,
    .infer = infer,
    .schedule = schedule,
};

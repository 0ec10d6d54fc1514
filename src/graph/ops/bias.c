/* A constant for each index of an axis. passes/bias.c adds it to a convolution or linear node. */
#include "graph/infer.h"

static rdl_parameter_shape parameter_shape(const rdl_node *node, const rdl_node *input) {
    return (rdl_parameter_shape){input->shape[node->axis], 1};
}

static rdl_status take_parameters(const rdl_graph *graph, const rdl_node *given, rdl_node *node) {
    node->bias = given->bias;
    return rdl_check_array("bias", node->bias, rdl_parameter_shape_of(graph, node).channels, true);
}

const rdl_operator_info rdl_op_bias = {
    .name = "bias",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_FLOAT_ONLY,
    .reads = RDL_READS_AXIS,
    .parameter_shape = parameter_shape,
    .take_parameters = take_parameters,
};

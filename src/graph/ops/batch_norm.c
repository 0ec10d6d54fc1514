/* Batch norm on fixed statistics. passes/batch_norm.c folds it into a convolution or linear node.
 */
#include <inttypes.h>
#include <math.h>

#include "graph/infer.h"

static rdl_parameter_shape parameter_shape(const rdl_node *node, const rdl_node *input) {
    (void)node;
    return (rdl_parameter_shape){input->shape[1], 1};
}

static rdl_status take_parameters(const rdl_graph *graph, const rdl_node *given, rdl_node *node) {
    const int64_t channels = rdl_parameter_shape_of(graph, node).channels;
    node->weights = given->weights;
    node->bias = given->bias;
    node->mean = given->mean;
    node->variance = given->variance;
    node->epsilon = given->epsilon;
    rdl_status status = rdl_check_array("weights", node->weights, channels, true);
    if (status == RDL_OK) status = rdl_check_array("bias", node->bias, channels, false);
    if (status == RDL_OK) status = rdl_check_array("mean", node->mean, channels, true);
    if (status == RDL_OK) status = rdl_check_array("variance", node->variance, channels, true);
    for (int64_t c = 0; status == RDL_OK && c < channels; c++) {
        const double spread = node->variance[c] + node->epsilon;
        if (!(spread > 0) || !isfinite(spread))
            return RDL_INVALID("variance[%" PRId64 "] + epsilon is %g, but must be positive and "
                               "finite",
                               c, spread);
    }
    return status;
}

const rdl_operator_info rdl_op_batch_norm = {
    .name = "batch_norm",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_FLOAT_ONLY,
    .parameter_shape = parameter_shape,
    .take_parameters = take_parameters,
};

/* A grid that training chose. passes/gather.c gives it to the node that computes the values. */
#include "graph/grid.h"
#include "graph/operator.h"

static rdl_status take_parameters(const rdl_graph *graph, const rdl_node *given, rdl_node *node) {
    (void)graph;
    node->grid = given->grid;
    return rdl_grid_check(node->grid);
}

const rdl_operator_info rdl_op_fake_quantize = {
    .name = "fake_quantize",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_QUANTIZES | RDL_KEEPS_SIGN | RDL_FLOAT_ONLY,
    .take_parameters = take_parameters,
};

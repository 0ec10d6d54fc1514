/* Tensors side by side along an axis. */
#include "graph/infer.h"
#include "graph/run/elementwise.h"
#include "graph/run/schedule.h"

static rdl_status infer(const rdl_graph *graph, rdl_node *node) {
    for (int i = 1; i < node->input_count; i++) {
        const rdl_node *part = rdl_input_of(graph, node, i);
        for (int axis = 1; axis < RDL_GRAPH_MAX_RANK; axis++) {
            if (part->rank == node->rank &&
                (axis == node->axis || part->shape[axis] == node->shape[axis]))
                continue;
            return RDL_INVALID("inputs 0 and %d are %s and %s, but may differ only on axis %d", i,
                               rdl_print_node_shape(rdl_input_of(graph, node, 0)).text,
                               rdl_print_node_shape(part).text, node->axis);
        }
        node->shape[node->axis] += part->shape[node->axis];
    }
    return RDL_OK;
}

static rdl_status schedule(rdl_scheduler *s) {
    const int axis = s->node->axis;
    const rdl_array whole = rdl_new_output(s, rdl_cheapest_order(s));
    rdl_array part = whole;
    for (int i = 0; i < s->node->input_count; i++) {
        const rdl_array *input = rdl_given_input(s, i);
        part.sizes[axis] = input->sizes[axis];
        part.count = input->count;
        rdl_add_step(s, rdl_run_copy, 1, input, part);
        part.offset += part.sizes[axis] * part.strides[axis];
    }
    s->own->array = whole;
    return RDL_OK;
}

const rdl_operator_info rdl_op_concat = {
    .name = "concat",
    .least_inputs = 1,
    .most_inputs = RDL_GRAPH_MAX_NODES,
    .traits = RDL_MOVES | RDL_KEEPS_SIGN,
    .reads = RDL_READS_AXIS,
    .infer = infer,
    .schedule = schedule,
};

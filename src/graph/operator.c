#include "graph/operator.h"

#define FIELD(group, field, type, count)                                                           \
    { RDL_READS_##group, offsetof(rdl_node, field), sizeof(type), count }

static const rdl_attribute attributes[] = {
    FIELD(SHAPE, rank, int32_t, 1),
    FIELD(SHAPE, shape, int64_t, RDL_GRAPH_MAX_RANK),
    FIELD(WINDOW, window, int64_t, 2),
    FIELD(WINDOW, stride, int64_t, 2),
    FIELD(WINDOW, dilation, int64_t, 2),
    FIELD(WINDOW, pad_before, int64_t, 2),
    FIELD(WINDOW, pad_after, int64_t, 2),
    FIELD(DIVISOR, count_padding, bool, 1),
    FIELD(CHANNELS, channels, int64_t, 1),
    FIELD(CHANNELS, groups, int64_t, 1),
    FIELD(AXIS, axis, int32_t, 1),
    FIELD(BOUNDS, start, int64_t, 1),
    FIELD(BOUNDS, stop, int64_t, 1),
    FIELD(BOUNDS, step, int64_t, 1),
    FIELD(ORDER, order, int32_t, RDL_GRAPH_MAX_RANK),
    FIELD(FACTOR, factor, float, 1),
    {0},
};

const rdl_attribute *rdl_next_attribute(rdl_operator op, const rdl_attribute *previous) {
    for (const rdl_attribute *next = previous ? previous + 1 : attributes; next->group; next++) {
        if (next->group & rdl_operator_info_of(op)->reads) return next;
    }
    return NULL;
}

const char *rdl_operator_name(rdl_operator op) {
    const rdl_operator_info *info = rdl_operator_info_of(op);
    return info ? info->name : NULL;
}

rdl_parameter_shape rdl_parameter_shape_of(const rdl_graph *graph, const rdl_node *node) {
    const rdl_operator_info *info = rdl_operator_info_of(node->op);
    return info->parameter_shape ? info->parameter_shape(node, rdl_input_of(graph, node, 0))
                                 : (rdl_parameter_shape){0};
}

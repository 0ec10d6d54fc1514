#include "graph/infer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

rdl_node_shape_text rdl_print_node_shape(const rdl_node *node) {
    rdl_node_shape_text s = {""};
    size_t used = 0;
    for (int axis = 0; axis < node->rank; axis++) {
        used += (size_t)snprintf(s.text + used, sizeof s.text - used, "%s%" PRId64 "%s",
                                 axis ? ", " : "[", node->shape[axis],
                                 axis + 1 == node->rank ? "]" : "");
    }
    return s;
}

int64_t rdl_axes_size(const rdl_node *node, int first, int end) {
    int64_t count = 1;
    for (int axis = first; axis < end; axis++)
        count = rdl_saturating_product(count, node->shape[axis]);
    return count;
}

rdl_status rdl_check_within(const char *what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return RDL_OK;
    return RDL_INVALID("%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, what, value,
                       least, most);
}

rdl_status rdl_check_array(const char *name, const float *values, int64_t count, bool required) {
    if (!values) return required ? RDL_INVALID("%s must not be NULL", name) : RDL_OK;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return RDL_INVALID("%s[%" PRId64 "] is %g, but must be finite", name, i,
                               (double)values[i]);
    }
    return RDL_OK;
}

static bool is_utf8(const unsigned char *text) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    while (*text) {
        uint32_t point = *text++;
        if (point < 0x80) continue;
        if (point < 0xC0 || point >= 0xF8) return false;
        const int more = 1 + (point >= 0xE0) + (point >= 0xF0);
        point &= 0x3Fu >> more;
        for (int i = 0; i < more; i++) {
            if ((*text & 0xC0) != 0x80) return false;
            point = point << 6 | (*text++ & 0x3Fu);
        }
        if (point < least[more] || point > 0x10FFFF || point >> 11 == 0xD800 >> 11) return false;
    }
    return true;
}

static rdl_status check_inputs(const rdl_graph *graph, const rdl_node *node) {
    const rdl_operator_info *info = rdl_operator_info_of(node->op);
    if (info->least_inputs == info->most_inputs && node->input_count != info->most_inputs)
        return RDL_INVALID("input_count is %d, but must be %d", node->input_count,
                           info->most_inputs);
    const rdl_status status =
        rdl_check_within("input_count", node->input_count, info->least_inputs, info->most_inputs);
    if (status != RDL_OK) return status;
    if (node->input_count > 0 && !node->inputs) return RDL_INVALID("inputs must not be NULL");
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] < 0 || node->inputs[i] >= graph->count)
            return RDL_INVALID("input %d is node %d, but must be an earlier node", i,
                               node->inputs[i]);
        if (rdl_input_of(graph, node, i)->op == RDL_OP_OUTPUT)
            return RDL_INVALID("input %d is node %d, an output, which no node may read", i,
                               node->inputs[i]);
    }
    return RDL_OK;
}

static rdl_status check_shape(rdl_node *node) {
    const rdl_status status = rdl_check_within("the rank", node->rank, 2, RDL_GRAPH_MAX_RANK);
    if (status != RDL_OK) return status;
    for (int axis = 0; axis < RDL_GRAPH_MAX_RANK; axis++) {
        if (axis >= node->rank) node->shape[axis] = 0;
        if (axis < node->rank && node->shape[axis] < 1)
            return RDL_INVALID("the shape is %s, but sizes must be positive",
                               rdl_print_node_shape(node).text);
    }
    if (node->shape[0] != 1)
        return RDL_INVALID("the shape is %s, but must start with 1 for the batch",
                           rdl_print_node_shape(node).text);
    if (rdl_axes_size(node, 1, node->rank) > RDL_GRAPH_MAX_SAMPLE)
        return RDL_INVALID("the shape is %s, but a sample may hold at most %d values",
                           rdl_print_node_shape(node).text, RDL_GRAPH_MAX_SAMPLE);
    return RDL_OK;
}

rdl_status rdl_node_infer(const rdl_graph *graph, rdl_node *node) {
    if (node->name && !is_utf8((const unsigned char *)node->name))
        return RDL_INVALID("the name must be UTF-8");
    rdl_status status = check_inputs(graph, node);
    if (status != RDL_OK) return status;
    const rdl_operator_info *info = rdl_operator_info_of(node->op);
    if (info->reads & RDL_READS_SHAPE) {
        status = check_shape(node);
    } else {
        node->rank = rdl_input_of(graph, node, 0)->rank;
        memcpy(node->shape, rdl_input_of(graph, node, 0)->shape, sizeof node->shape);
    }
    if (info->reads & RDL_READS_AXIS)
        status = rdl_check_within("axis", node->axis, 1, node->rank - 1);
    if (status == RDL_OK && info->infer) status = info->infer(graph, node);
    return status == RDL_OK ? check_shape(node) : status;
}

/* Adding a caller's node to a float graph. */
#include <string.h>

#include "core/float_env.h"
#include "graph/grid.h"
#include "graph/infer.h"

/* Only the attributes that the operator reads, so that no pass meets a stray one. */
static rdl_node attributes_read(const rdl_node *given) {
    const rdl_operator op = given->op;
    rdl_node node = {
        .op = op, .name = given->name, .input_count = given->input_count, .inputs = given->inputs};
    for (const rdl_attribute *a = rdl_next_attribute(op, NULL); a; a = rdl_next_attribute(op, a))
        memcpy((char *)&node + a->offset, (const char *)given + a->offset, a->size * a->count);
    return node;
}

static rdl_status add(rdl_graph *graph, const rdl_node *given) {
    const rdl_operator_info *info = rdl_operator_info_of(given->op);
    if (!info) return RDL_INVALID("%d is no operator", (int)given->op);
    if (rdl_is(given, RDL_INTERNAL)) return RDL_INVALID("only conversion adds this operator");
    /* Dropping either of these would change what the caller meant. */
    if (given->function != RDL_FUNCTION_NONE)
        return RDL_INVALID("the library sets function; add a relu or relu6 node instead");
    if (!rdl_is(given, RDL_QUANTIZES) && rdl_grid_is_set(given->grid))
        return RDL_INVALID("it takes no grid; add a fake_quantize node instead");
    rdl_node node = attributes_read(given);
    node.origin = node.leader = graph->count;
    rdl_status status = rdl_node_infer(graph, &node);
    if (status == RDL_OK && info->take_parameters)
        status = info->take_parameters(graph, given, &node);
    return status == RDL_OK ? rdl_graph_append(graph, &node) : status;
}

rdl_status rdl_graph_add(rdl_graph *graph, const rdl_node *node, int32_t *index) {
    if (!node) return RDL_INVALID("node must not be NULL");
    rdl_node given;
    rdl_status status = rdl_graph_expect(graph, RDL_STAGE_FLOAT);
    if (status == RDL_OK) status = rdl_read_struct("node", node, &given, sizeof given);
    if (status != RDL_OK) return status;
    const int32_t number = graph->count;
    rdl_float_env env;
    rdl_float_env_enter(&env);
    status = rdl_blame(add(graph, &given), number, &given);
    rdl_float_env_leave(&env);
    if (status == RDL_OK && index) *index = number;
    return status;
}

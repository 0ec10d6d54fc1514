/* Adding a caller's node to a float graph. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "graph/formula.h"
#include "graph/graph.h"
#include "graph/grid.h"
#include "graph/operators.h"

/* Only the fields that the operator reads, so that no pass meets a stray one. */
static rdl_node fields_read(const rdl_node *given) {
    const rdl_operator op = given->op;
    const bool weighted = rdl_is(given, RDL_WEIGHTED), norm = op == RDL_OP_BATCH_NORM;
    rdl_node node = {
        .op = op, .name = given->name, .input_count = given->input_count, .inputs = given->inputs};
    for (const rdl_attribute *a = rdl_next_attribute(op, NULL); a; a = rdl_next_attribute(op, a))
        memcpy((char *)&node + a->offset, (const char *)given + a->offset, a->size * a->count);
    if (weighted || norm) node.weights = given->weights;
    if (weighted || norm || op == RDL_OP_BIAS) node.bias = given->bias;
    if (weighted) node.weight_scales = given->weight_scales;
    if (norm) {
        node.mean = given->mean;
        node.variance = given->variance;
        node.epsilon = given->epsilon;
    }
    if (op == RDL_OP_TABLE) {
        node.evaluate = given->evaluate;
        node.user = given->user;
        node.instructions = given->instructions;
        node.instruction_count = given->instruction_count;
    }
    if (op == RDL_OP_FAKE_QUANTIZE) node.grid = given->grid;
    if (op == RDL_OP_INPUT || op == RDL_OP_TABLE) node.non_negative = given->non_negative;
    return node;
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

static rdl_status check_arrays(const rdl_graph *graph, const rdl_node *node) {
    const int64_t channels = rdl_node_channels(node);
    const bool norm = node->op == RDL_OP_BATCH_NORM;
    rdl_status status =
        rdl_check_array("weights", node->weights, channels * rdl_node_depth(graph, node),
                        norm || rdl_is(node, RDL_WEIGHTED));
    if (status == RDL_OK)
        status = rdl_check_array("bias", node->bias, channels, node->op == RDL_OP_BIAS);
    if (status == RDL_OK) status = rdl_check_array("mean", node->mean, channels, norm);
    if (status == RDL_OK) status = rdl_check_array("variance", node->variance, channels, norm);
    if (status == RDL_OK)
        status = rdl_check_array("weight_scales", node->weight_scales, channels, false);
    for (int64_t i = 0; status == RDL_OK && i < channels; i++) {
        if (node->weight_scales && node->weight_scales[i] < 0)
            return RDL_INVALID("weight_scales[%" PRId64 "] is %g, but must not be negative", i,
                               (double)node->weight_scales[i]);
        const double spread = node->variance ? node->variance[i] + node->epsilon : 1;
        if (!(spread > 0) || !isfinite(spread))
            return RDL_INVALID("variance[%" PRId64 "] + epsilon is %g, but must be positive and "
                               "finite",
                               i, spread);
    }
    return status;
}

static rdl_status add(rdl_graph *graph, const rdl_node *given) {
    if (!rdl_operator_name(given->op)) return RDL_INVALID("%d is no operator", (int)given->op);
    if (rdl_is(given, RDL_MADE)) return RDL_INVALID("only conversion adds this operator");
    /* Dropping either of these would change what the caller meant. */
    if (given->function != RDL_FUNCTION_NONE)
        return RDL_INVALID("the library sets function; add a relu or relu6 node instead");
    if (given->op != RDL_OP_FAKE_QUANTIZE && rdl_grid_is_set(given->grid))
        return RDL_INVALID("it takes no grid; add a fake_quantize node instead");
    const bool has_formula = given->instructions || given->instruction_count != 0;
    if (given->op == RDL_OP_TABLE && has_formula == (given->evaluate != NULL))
        return RDL_INVALID("it needs either evaluate or instructions");
    rdl_node node = fields_read(given);
    node.origin = node.leader = graph->count;
    rdl_status status = rdl_node_infer(graph, &node);
    if (status == RDL_OK) status = check_arrays(graph, &node);
    if (status == RDL_OK && node.op == RDL_OP_TABLE && has_formula)
        status = rdl_formula_check(node.instructions, node.instruction_count);
    if (status == RDL_OK && node.op == RDL_OP_FAKE_QUANTIZE) status = rdl_grid_check(node.grid);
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

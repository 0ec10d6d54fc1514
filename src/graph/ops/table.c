/* Any function of one value: a lookup table on codes, or a formula on floats. */
#include <string.h>

#include "graph/converted.h"
#include "graph/infer.h"
#include "graph/ops/shared/formula.h"
#include "graph/run/schedule.h"
#include "graph/stream.h"

static rdl_status take_parameters(const rdl_graph *graph, const rdl_node *given, rdl_node *node) {
    (void)graph;
    const bool has_formula = given->instructions || given->instruction_count != 0;
    if (has_formula == (given->evaluate != NULL))
        return RDL_INVALID("it needs either evaluate or instructions");
    node->evaluate = given->evaluate;
    node->user = given->user;
    node->instructions = given->instructions;
    node->instruction_count = given->instruction_count;
    node->non_negative = given->non_negative;
    return has_formula ? rdl_formula_check(node->instructions, node->instruction_count) : RDL_OK;
}

static rdl_status evaluate(const rdl_node_conversion *c, const rdl_node *node, float values[256]) {
    if (node->instructions) {
        float *workspace = rdl_heap_take(c->heap, (size_t)node->instruction_count,
                                         RDL_FORMULA_LANES * sizeof *workspace);
        if (!workspace) return RDL_OUT_OF_MEMORY;
        rdl_formula_evaluate(node->instructions, node->instruction_count, values, 256, workspace,
                             values);
        return RDL_OK;
    }
    rdl_float_env_leave(c->callers_env);
    const bool evaluated = node->evaluate(node->user, values, 256);
    rdl_float_env_enter(c->callers_env);
    return evaluated ? RDL_OK : RDL_INVALID("its function failed");
}

static rdl_status fill_table(const rdl_node_conversion *c, rdl_node *node) {
    const rdl_grid from = rdl_input_of(c->graph, node, 0)->grid;
    uint8_t *table = rdl_heap_take(c->heap, 256, 1);
    if (!table) return RDL_OUT_OF_MEMORY;
    float arguments[256], values[256];
    for (int byte = 0; byte < 256; byte++) {
        /* The function need not be defined for bytes that are not on the grid. */
        const int code = from.min < 0 && byte > INT8_MAX ? byte - 256 : byte;
        const int held = code < from.min ? from.min : code > from.max ? from.max : code;
        arguments[byte] = values[byte] = (float)(held - from.zero_point) * from.scale;
    }
    const rdl_status status = evaluate(c, node, values);
    if (status != RDL_OK) return status;
    const rdl_grid to = node->grid;
    for (int byte = 0; byte < 256; byte++) {
        if (isnan(values[byte]))
            return RDL_FAIL(RDL_UNREPRESENTABLE,
                            "its function gives NaN for %g, which its input may hold",
                            (double)arguments[byte]);
        const double code = (double)rintf(values[byte] / to.scale) + to.zero_point;
        table[byte] = (uint8_t)(int)fmax(to.min, fmin(code, to.max));
    }
    node->table = table;
    node->evaluate = NULL;
    node->user = NULL;
    node->instructions = NULL;
    node->instruction_count = 0;
    return RDL_OK;
}

static rdl_status convert(const rdl_node_conversion *c, rdl_node *node) {
    if (rdl_makes_codes(node)) return fill_table(c, node);
    if (node->evaluate) return RDL_INVALID("to run on floats it needs instructions, not evaluate");
    return RDL_OK;
}

static void transfer(rdl_stream *s, const rdl_graph *graph, rdl_node *node) {
    (void)graph;
    if (rdl_makes_codes(node)) {
        node->table = rdl_stream_array(s, node->table, 256, 1);
        return;
    }
    enum { WORDS = sizeof(rdl_instruction) / 4 };
    _Static_assert(WORDS == 4, "an instruction is four numbers of 32 bits");
    RDL_STREAM_NUMBER(s, node->instruction_count);
    node->instructions = rdl_stream_array(s, node->instructions,
                                          (size_t)(uint32_t)node->instruction_count * WORDS, 4);
}

static rdl_status complete(const rdl_graph *graph, rdl_node *node, rdl_heap *heap) {
    (void)graph;
    (void)heap;
    if (!node->table) return rdl_formula_check(node->instructions, node->instruction_count);
    for (int i = 0; i < 256; i++) {
        const int code = node->table[i] - (node->grid.min < 0 && node->table[i] > 127 ? 256 : 0);
        if (code < node->grid.min || code > node->grid.max)
            return RDL_INVALID("table[%d] is %d, which is not on its grid", i, code);
    }
    return RDL_OK;
}

static void look_up(const rdl_step_task *task) {
    const uint8_t *restrict table = task->step->parameters, *restrict source = task->inputs[0];
    uint8_t *restrict target = task->output;
    const rdl_task_share share = rdl_share_of_values(task);
    for (int64_t i = share.begin; i < share.end; i++)
        target[i] = table[source[i]];
}

static rdl_status schedule_table(rdl_scheduler *s) {
    rdl_step *step = rdl_add_dense_step(s, look_up, rdl_cheapest_order(s));
    const rdl_status status = rdl_step_allocate(step, 256);
    uint8_t *table = step->parameters;
    for (int code = 0; status == RDL_OK && code < 256; code++) {
        table[(uint8_t)rdl_unsigned_code(step->inputs[0].grid, code)] =
            (uint8_t)rdl_unsigned_code(s->node->grid, s->node->table[code]);
    }
    return status;
}

typedef struct formula {
    int32_t count;
    rdl_instruction instructions[];
} formula;

static void run_formula(const rdl_step_task *task) {
    const formula *own = task->step->parameters;
    const rdl_task_share share = rdl_share_of_values(task);
    rdl_formula_evaluate(own->instructions, own->count, rdl_float_input(task, 0) + share.begin,
                         share.end - share.begin, (float *)(void *)task->workspace,
                         rdl_float_output(task) + share.begin);
}

static rdl_status schedule_formula(rdl_scheduler *s) {
    const int32_t count = s->node->instruction_count;
    const size_t size = (size_t)count * sizeof(rdl_instruction);
    rdl_step *step = rdl_add_dense_step(s, run_formula, rdl_cheapest_order(s));
    step->workspace_size = count * (int64_t)sizeof(float[RDL_FORMULA_LANES]);
    step->work *= 4 * (int64_t)count;
    const rdl_status status = rdl_step_allocate(step, (int64_t)(sizeof(formula) + size));
    if (status != RDL_OK) return status;
    formula *own = step->parameters;
    own->count = count;
    memcpy(own->instructions, s->node->instructions, size);
    return RDL_OK;
}

static rdl_status schedule(rdl_scheduler *s) {
    return rdl_makes_codes(s->node) ? schedule_table(s) : schedule_formula(s);
}

const rdl_operator_info rdl_op_table = {
    .name = "table",
    .least_inputs = 1,
    .most_inputs = 1,
    .take_parameters = take_parameters,
    .convert = convert,
    .transfer = transfer,
    .complete = complete,
    .schedule = schedule,
};

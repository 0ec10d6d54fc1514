/* Add, multiply, scale, ReLU, ReLU6 and requantize. Each is one or two inputs times multipliers,
 * then a clamp, so they share a kernel. */
#include "graph/converted.h"
#include "graph/infer.h"
#include "graph/run/elementwise.h"
#include "graph/run/schedule.h"

static rdl_status infer_broadcast(const rdl_graph *graph, rdl_node *node) {
    const rdl_node *a = rdl_input_of(graph, node, 0), *b = rdl_input_of(graph, node, 1);
    bool fits = a->rank == b->rank;
    for (int axis = 1; fits && axis < a->rank; axis++) {
        if (a->shape[axis] == 1) node->shape[axis] = b->shape[axis];
        fits = b->shape[axis] == 1 || b->shape[axis] == node->shape[axis];
    }
    if (fits) return RDL_OK;
    return RDL_INVALID("the inputs are %s and %s, but must have one rank, and sizes that are equal "
                       "or 1",
                       rdl_print_node_shape(a).text, rdl_print_node_shape(b).text);
}

static rdl_status infer_scale(const rdl_graph *graph, rdl_node *node) {
    (void)graph;
    if (isfinite(node->factor)) return RDL_OK;
    return RDL_INVALID("factor is %g, but must be finite", (double)node->factor);
}

/* `step` is what one code of that input adds to the result, which is then divided by its scale. */
static void set_multiplier(rdl_node *node, int input, double step) {
    if (rdl_makes_codes(node))
        node->input_multipliers[input] = rdl_multiplier(step / node->grid.scale);
}

static rdl_status complete_sum(const rdl_graph *graph, rdl_node *node, rdl_heap *heap) {
    (void)heap;
    for (int i = 0; i < node->input_count; i++)
        set_multiplier(node, i, rdl_input_scale(graph, node, i));
    return RDL_OK;
}

static rdl_status complete_multiply(const rdl_graph *graph, rdl_node *node, rdl_heap *heap) {
    (void)heap;
    set_multiplier(node, 0, rdl_input_scale(graph, node, 0) * rdl_input_scale(graph, node, 1));
    return RDL_OK;
}

static rdl_status complete_scale(const rdl_graph *graph, rdl_node *node, rdl_heap *heap) {
    (void)heap;
    set_multiplier(node, 0, node->factor * rdl_input_scale(graph, node, 0));
    return RDL_OK;
}

typedef struct arithmetic {
    rdl_combination combination;
    float factor; /* Of a single input, on floats. */
} arithmetic;

static void combine_codes(const rdl_step_task *task, const int64_t offsets[RDL_STEP_ARRAYS],
                          const int64_t strides[RDL_STEP_ARRAYS], int64_t count) {
    const rdl_step *step = task->step;
    const arithmetic *own = step->parameters;
    rdl_term terms[2] = {0};
    for (int i = 0; i < step->input_count; i++) {
        terms[i] = (rdl_term){task->inputs[i] + offsets[i], strides[i] == 0,
                              rdl_unsigned_zero(step->inputs[i].grid), step->multipliers[i]};
    }
    task->kernels->layers.combine(own->combination, terms, count, step->clamp,
                                  task->output + offsets[RDL_OUTPUT]);
}

static void combine_floats(const rdl_step_task *task, const int64_t offsets[RDL_STEP_ARRAYS],
                           const int64_t strides[RDL_STEP_ARRAYS], int64_t count) {
    const rdl_step *step = task->step;
    const arithmetic *own = step->parameters;
    const float *a = rdl_float_input(task, 0) + offsets[0];
    const float *b = step->input_count > 1 ? rdl_float_input(task, 1) + offsets[1] : &own->factor;
    float *restrict target = rdl_float_output(task) + offsets[RDL_OUTPUT];
    for (int64_t i = 0; i < count; i++) {
        const float x = a[i * strides[0]], y = b[i * strides[1]];
        target[i] = own->combination == RDL_COMBINE_ADD ? x + y : x * y;
    }
    rdl_apply_function(step->function, target, count);
}

static void combine(const rdl_step_task *task) {
    rdl_for_each_line(task, rdl_holds_floats(&task->step->output) ? combine_floats : combine_codes);
}

static rdl_status schedule(rdl_scheduler *s, rdl_combination combination, float factor) {
    rdl_step *step = rdl_add_dense_step(s, combine, rdl_cheapest_order(s));
    const rdl_status status = rdl_step_allocate(step, sizeof(arithmetic));
    if (status == RDL_OK) *(arithmetic *)step->parameters = (arithmetic){combination, factor};
    return status;
}

static rdl_status schedule_add(rdl_scheduler *s) { return schedule(s, RDL_COMBINE_ADD, 1); }

static rdl_status schedule_multiply(rdl_scheduler *s) {
    return schedule(s, RDL_COMBINE_MULTIPLY, 1);
}

static rdl_status schedule_scale(rdl_scheduler *s) {
    return schedule(s, RDL_COMBINE_FIRST, s->node->factor);
}

static rdl_status schedule_clamp(rdl_scheduler *s) { return schedule(s, RDL_COMBINE_FIRST, 1); }

const rdl_operator_info rdl_op_add = {
    .name = "add",
    .least_inputs = 2,
    .most_inputs = 2,
    .traits = RDL_TAKES_FUNCTION | RDL_KEEPS_SIGN,
    .infer = infer_broadcast,
    .complete = complete_sum,
    .schedule = schedule_add,
};

const rdl_operator_info rdl_op_multiply = {
    .name = "multiply",
    .least_inputs = 2,
    .most_inputs = 2,
    .traits = RDL_TAKES_FUNCTION | RDL_KEEPS_SIGN,
    .infer = infer_broadcast,
    .complete = complete_multiply,
    .schedule = schedule_multiply,
};

const rdl_operator_info rdl_op_scale = {
    .name = "scale",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_KEEPS_SIGN,
    .reads = RDL_READS_FACTOR,
    .infer = infer_scale,
    .complete = complete_scale,
    .schedule = schedule_scale,
};

const rdl_operator_info rdl_op_relu = {
    .name = "relu",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_BOUNDED | RDL_KEEPS_SIGN,
    .function = RDL_FUNCTION_RELU,
    .complete = complete_sum,
    .schedule = schedule_clamp,
};

const rdl_operator_info rdl_op_relu6 = {
    .name = "relu6",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_BOUNDED | RDL_KEEPS_SIGN,
    .function = RDL_FUNCTION_RELU6,
    .complete = complete_sum,
    .schedule = schedule_clamp,
};

const rdl_operator_info rdl_op_requantize = {
    .name = "requantize",
    .least_inputs = 1,
    .most_inputs = 1,
    .traits = RDL_QUANTIZES | RDL_KEEPS_SIGN | RDL_INTERNAL,
    .complete = complete_sum,
    .schedule = schedule_clamp,
};

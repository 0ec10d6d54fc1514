/* The steps that take one value at a time. */
#include <math.h>
#include <string.h>

#include "graph/formula.h"
#include "graph/run/steps.h"

enum { OUTPUT = 2, ARRAYS = 3 };

/* The axes of a step's output, innermost first, joined where all its arrays allow. An input's
 * stride is 0 along an axis on which it is repeated. */
typedef struct walk {
    int rank;
    int64_t sizes[RDL_AXES], strides[RDL_AXES][ARRAYS];
} walk;

static void walk_add(walk *w, int64_t size, const int64_t strides[ARRAYS]) {
    bool joins = w->rank > 0;
    for (int i = 0; joins && i < ARRAYS; i++)
        joins = strides[i] == w->strides[w->rank - 1][i] * w->sizes[w->rank - 1];
    if (joins) {
        w->sizes[w->rank - 1] *= size;
        return;
    }
    w->sizes[w->rank] = size;
    memcpy(w->strides[w->rank++], strides, sizeof w->strides[0]);
}

static walk walk_of(const rdl_step_task *task) {
    const rdl_step *step = task->step;
    const rdl_array *output = &step->output;
    walk w = {0};
    bool taken[RDL_AXES] = {false};
    for (int round = 0; round < output->rank; round++) {
        int axis = 0;
        for (int i = 1; i < output->rank; i++) {
            if (!taken[i] && (axis == 0 || output->strides[i] < output->strides[axis])) axis = i;
        }
        taken[axis] = true;
        int64_t strides[ARRAYS] = {[OUTPUT] = output->strides[axis]};
        for (int i = 0; i < step->input_count; i++) {
            if (axis == 0 || step->inputs[i].sizes[axis] > 1)
                strides[i] = step->inputs[i].strides[axis];
        }
        const int64_t size = axis == 0 ? task->samples : output->sizes[axis];
        if (size > 1 || (axis == 0 && w.rank == 0)) walk_add(&w, size, strides);
    }
    return w;
}

typedef void line_function(const rdl_step_task *task, const int64_t places[ARRAYS],
                           const int64_t strides[ARRAYS], int64_t count);

/* Calls `line` on the worker's share, along the innermost axis. */
static void walk_share(const rdl_step_task *task, const walk *w, line_function *line) {
    const int64_t total = task->samples * task->step->output.count;
    const int64_t end = rdl_share_start(total, 64, task->worker + 1, task->workers);
    int64_t index = rdl_share_start(total, 64, task->worker, task->workers);
    int64_t position[RDL_AXES] = {0};
    for (int64_t axis = 0, rest = index; axis < w->rank; rest /= w->sizes[axis++])
        position[axis] = rest % w->sizes[axis];
    while (index < end) {
        int64_t places[ARRAYS] = {0};
        for (int axis = 0; axis < w->rank; axis++) {
            for (int i = 0; i < ARRAYS; i++)
                places[i] += position[axis] * w->strides[axis][i];
        }
        const int64_t count = rdl_min(end - index, w->sizes[0] - position[0]);
        line(task, places, w->strides[0], count);
        index += count;
        position[0] = 0;
        for (int axis = 1; axis < w->rank && ++position[axis] == w->sizes[axis]; axis++)
            position[axis] = 0;
    }
}

static void copy_line(const rdl_step_task *task, const int64_t places[ARRAYS],
                      const int64_t strides[ARRAYS], int64_t count) {
    const uint8_t *source = task->inputs[0] + places[0], flip = task->step->flip;
    uint8_t *target = task->output + places[OUTPUT];
    const int64_t from = strides[0], to = strides[OUTPUT];
    if (from == 1 && to == 1 && flip == 0) {
        memcpy(target, source, (size_t)count);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        target[i * to] = source[i * from] ^ flip;
}

static void copy_floats(const rdl_step_task *task, const int64_t places[ARRAYS],
                        const int64_t strides[ARRAYS], int64_t count) {
    const float *source = rdl_float_input(task, 0) + places[0];
    float *restrict target = rdl_float_output(task) + places[OUTPUT];
    for (int64_t i = 0; i < count; i++)
        target[i * strides[OUTPUT]] = source[i * strides[0]];
}

void rdl_run_copy(const rdl_step_task *task) {
    enum { SHORT_LINE = 16 };
    walk w = walk_of(task);
    if (w.rank > 1 && w.sizes[0] < SHORT_LINE && w.sizes[1] > w.sizes[0]) {
        const walk before = w;
        for (int axis = 0; axis < 2; axis++) {
            w.sizes[axis] = before.sizes[1 - axis];
            memcpy(w.strides[axis], before.strides[1 - axis], sizeof w.strides[axis]);
        }
    }
    walk_share(task, &w, rdl_holds_floats(&task->step->output) ? copy_floats : copy_line);
}

static void combine_line(const rdl_step_task *task, const int64_t places[ARRAYS],
                         const int64_t strides[ARRAYS], int64_t count) {
    const rdl_step *step = task->step;
    rdl_term terms[2] = {0};
    for (int i = 0; i < step->input_count; i++) {
        terms[i] = (rdl_term){task->inputs[i] + places[i], strides[i] == 0,
                              rdl_unsigned_zero(step->inputs[i].grid), step->multipliers[i]};
    }
    task->kernels->layers.combine(step->combination, terms, count, step->clamp,
                                  task->output + places[OUTPUT]);
}

void rdl_apply_function(rdl_activation_function function, float *values, int64_t count) {
    if (function == RDL_FUNCTION_NONE) return;
    const float high = function == RDL_FUNCTION_RELU6 ? 6 : INFINITY;
    for (int64_t i = 0; i < count; i++) {
        const float value = values[i] < 0 ? 0 : values[i];
        values[i] = value > high ? high : value;
    }
}

static void combine_floats(const rdl_step_task *task, const int64_t places[ARRAYS],
                           const int64_t strides[ARRAYS], int64_t count) {
    const rdl_step *step = task->step;
    const float *a = rdl_float_input(task, 0) + places[0];
    const float *b =
        step->input_count > 1 ? rdl_float_input(task, 1) + places[1] : step->multipliers;
    float *restrict target = rdl_float_output(task) + places[OUTPUT];
    for (int64_t i = 0; i < count; i++) {
        const float x = a[i * strides[0]], y = b[i * strides[1]];
        target[i] = step->combination == RDL_COMBINE_ADD ? x + y : x * y;
    }
    rdl_apply_function(step->function, target, count);
}

void rdl_run_combine(const rdl_step_task *task) {
    const walk w = walk_of(task);
    walk_share(task, &w, rdl_holds_floats(&task->step->output) ? combine_floats : combine_line);
}

static int64_t share_of_values(const rdl_step_task *task, int next) {
    return rdl_share_start(task->samples * task->step->output.count, 64, task->worker + next,
                           task->workers);
}

static void run_table(const rdl_step_task *task) {
    const uint8_t *restrict table = task->step->memory, *restrict source = task->inputs[0];
    uint8_t *restrict target = task->output;
    for (int64_t i = share_of_values(task, 0), end = share_of_values(task, 1); i < end; i++)
        target[i] = table[source[i]];
}

static void run_formula(const rdl_step_task *task) {
    const int64_t begin = share_of_values(task, 0);
    rdl_formula_evaluate(task->step->memory, task->step->instruction_count,
                         rdl_float_input(task, 0) + begin, share_of_values(task, 1) - begin,
                         (float *)(void *)task->room, rdl_float_output(task) + begin);
}

static rdl_status step_formula(const rdl_node *node, rdl_step *step) {
    const int64_t size = node->instruction_count * (int64_t)sizeof *node->instructions;
    const rdl_status status = rdl_allocate(size, 1, &step->memory);
    if (status == RDL_OK) memcpy(step->memory, node->instructions, (size_t)size);
    step->run = run_formula;
    step->instruction_count = node->instruction_count;
    step->room = node->instruction_count * (int64_t)sizeof(float[RDL_FORMULA_LANES]);
    step->work *= 4 * (int64_t)node->instruction_count;
    return status;
}

rdl_status rdl_step_table(const rdl_node *node, rdl_step *step) {
    if (node->instructions) return step_formula(node, step);
    const rdl_status status = rdl_allocate(256, 1, &step->memory);
    uint8_t *table = step->memory;
    for (int code = 0; status == RDL_OK && code < 256; code++) {
        table[(uint8_t)rdl_unsigned_code(step->inputs[0].grid, code)] =
            (uint8_t)rdl_unsigned_code(node->grid, node->table[code]);
    }
    step->run = run_table;
    return status;
}

void rdl_run_quantize(const rdl_step_task *task) {
    const int64_t begin = share_of_values(task, 0);
    const float *values = task->floats ? task->floats : rdl_float_input(task, 0);
    task->kernels->layers.quantize(values + begin, share_of_values(task, 1) - begin,
                                   task->step->output.grid.scale, task->step->clamp,
                                   task->output + begin);
}

void rdl_run_dequantize(const rdl_step_task *task) {
    const rdl_grid grid = task->step->inputs[0].grid;
    const int32_t zero = rdl_unsigned_zero(grid);
    const uint8_t *restrict source = task->inputs[0];
    float *restrict target = task->floats ? task->floats : rdl_float_output(task);
    for (int64_t i = share_of_values(task, 0), end = share_of_values(task, 1); i < end; i++)
        target[i] = (float)(source[i] - zero) * grid.scale;
}

void rdl_run_load(const rdl_step_task *task) {
    const int64_t begin = share_of_values(task, 0);
    memcpy(rdl_float_output(task) + begin, task->floats + begin,
           (size_t)(share_of_values(task, 1) - begin) * sizeof(float));
}

/* Processors differ in the NaNs that they make. */
void rdl_run_store(const rdl_step_task *task) {
    const float *source = rdl_float_input(task, 0);
    float *restrict target = task->floats;
    for (int64_t i = share_of_values(task, 0), end = share_of_values(task, 1); i < end; i++)
        target[i] = isnan(source[i]) ? NAN : source[i];
}

void rdl_run_resize(const rdl_step_task *task) {
    const rdl_array *input = &task->step->inputs[0], *output = &task->step->output;
    const int64_t channels = output->sizes[1], pixels = task->samples * output->count / channels;
    const int64_t end = rdl_share_start(pixels, 1, task->worker + 1, task->workers);
    for (int64_t pixel = rdl_share_start(pixels, 1, task->worker, task->workers); pixel < end;
         pixel++) {
        int64_t rest = pixel, place = 0;
        for (int axis = output->rank - 1; axis >= 2; rest /= output->sizes[axis--]) {
            place += rest % output->sizes[axis] * input->sizes[axis] / output->sizes[axis] *
                     input->strides[axis];
        }
        const int64_t size = rdl_value_size(output);
        memcpy(task->output + pixel * channels * size,
               task->inputs[0] + (rest * input->count + place) * size, (size_t)(channels * size));
    }
}

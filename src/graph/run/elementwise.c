#include "graph/run/elementwise.h"

#include <math.h>
#include <string.h>

/* The axes of a step's output, innermost first, joined where all its arrays allow. An input's
 * stride is 0 along an axis on which it is repeated. */
typedef struct walk {
    int rank;
    int64_t sizes[RDL_AXES], strides[RDL_AXES][RDL_STEP_ARRAYS];
} walk;

static void walk_add(walk *w, int64_t size, const int64_t strides[RDL_STEP_ARRAYS]) {
    bool joins = w->rank > 0;
    for (int i = 0; joins && i < RDL_STEP_ARRAYS; i++)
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
        int64_t strides[RDL_STEP_ARRAYS] = {[RDL_OUTPUT] = output->strides[axis]};
        for (int i = 0; i < step->input_count; i++) {
            if (axis == 0 || step->inputs[i].sizes[axis] > 1)
                strides[i] = step->inputs[i].strides[axis];
        }
        const int64_t size = axis == 0 ? task->samples : output->sizes[axis];
        if (size > 1 || (axis == 0 && w.rank == 0)) walk_add(&w, size, strides);
    }
    return w;
}

static void walk_share(const rdl_step_task *task, const walk *w, rdl_line_function *line) {
    const rdl_task_share share = rdl_share_of_values(task);
    int64_t index = share.begin;
    int64_t position[RDL_AXES] = {0};
    for (int64_t axis = 0, rest = index; axis < w->rank; rest /= w->sizes[axis++])
        position[axis] = rest % w->sizes[axis];
    while (index < share.end) {
        int64_t offsets[RDL_STEP_ARRAYS] = {0};
        for (int axis = 0; axis < w->rank; axis++) {
            for (int i = 0; i < RDL_STEP_ARRAYS; i++)
                offsets[i] += position[axis] * w->strides[axis][i];
        }
        const int64_t count = rdl_min(share.end - index, w->sizes[0] - position[0]);
        line(task, offsets, w->strides[0], count);
        index += count;
        position[0] = 0;
        for (int axis = 1; axis < w->rank && ++position[axis] == w->sizes[axis]; axis++)
            position[axis] = 0;
    }
}

void rdl_for_each_line(const rdl_step_task *task, rdl_line_function *line) {
    const walk w = walk_of(task);
    walk_share(task, &w, line);
}

static inline void copy_bytes(const rdl_step_task *task, const int64_t offsets[RDL_STEP_ARRAYS],
                              const int64_t strides[RDL_STEP_ARRAYS], int64_t count, uint8_t flip) {
    const uint8_t *source = task->inputs[0] + offsets[0];
    uint8_t *target = task->output + offsets[RDL_OUTPUT];
    const int64_t from = strides[0], to = strides[RDL_OUTPUT];
    if (from == 1 && to == 1 && flip == 0) {
        memcpy(target, source, (size_t)count);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        target[i * to] = source[i * from] ^ flip;
}

static void copy_unsigned(const rdl_step_task *task, const int64_t offsets[RDL_STEP_ARRAYS],
                          const int64_t strides[RDL_STEP_ARRAYS], int64_t count) {
    copy_bytes(task, offsets, strides, count, 0);
}

static void copy_as_codes(const rdl_step_task *task, const int64_t offsets[RDL_STEP_ARRAYS],
                          const int64_t strides[RDL_STEP_ARRAYS], int64_t count) {
    copy_bytes(task, offsets, strides, count,
               (uint8_t)rdl_unsigned_code(task->step->output.grid, 0));
}

static void copy_floats(const rdl_step_task *task, const int64_t offsets[RDL_STEP_ARRAYS],
                        const int64_t strides[RDL_STEP_ARRAYS], int64_t count) {
    const float *source = rdl_float_input(task, 0) + offsets[0];
    float *restrict target = rdl_float_output(task) + offsets[RDL_OUTPUT];
    for (int64_t i = 0; i < count; i++)
        target[i * strides[RDL_OUTPUT]] = source[i * strides[0]];
}

/* A copy may go along any axis, so it avoids a short one. */
static void copy(const rdl_step_task *task, rdl_line_function *line) {
    enum { SHORT_LINE = 16 };
    walk w = walk_of(task);
    if (w.rank > 1 && w.sizes[0] < SHORT_LINE && w.sizes[1] > w.sizes[0]) {
        const walk before = w;
        for (int axis = 0; axis < 2; axis++) {
            w.sizes[axis] = before.sizes[1 - axis];
            memcpy(w.strides[axis], before.strides[1 - axis], sizeof w.strides[axis]);
        }
    }
    walk_share(task, &w, line);
}

void rdl_run_copy(const rdl_step_task *task) {
    copy(task, rdl_holds_floats(&task->step->output) ? copy_floats : copy_unsigned);
}

void rdl_run_copy_as_codes(const rdl_step_task *task) { copy(task, copy_as_codes); }

void rdl_apply_function(rdl_activation_function function, float *values, int64_t count) {
    if (function == RDL_FUNCTION_NONE) return;
    const float high = function == RDL_FUNCTION_RELU6 ? 6 : INFINITY;
    for (int64_t i = 0; i < count; i++) {
        const float value = values[i] < 0 ? 0 : values[i];
        values[i] = value > high ? high : value;
    }
}

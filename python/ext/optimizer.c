/* Optimizer steps on torch's tensors. roundel/torch/optim/_engine.py describes the tuples. */
#include <string.h>

#include "cuda.h"
#include "functions.h"
#include "torch.h"

enum { STATES = 3, PARTS = 3, NUMBERS = 13, FLAGS = 4 };

/* What one rdl_parameter points to. */
typedef struct parameter_parts {
    rdl_quantized states[STATES];
    int64_t count;
    int64_t axes[]; /* The shape and strides of the weight, then those of the gradient. */
} parameter_parts;

typedef struct parameter_group {
    rdl_optimizer optimizer;
    PyObject *held; /* A tuple, which keeps each tensor and scheme alive while the lock is free. */
    size_t count;
    rdl_parameter *parameters;
    parameter_parts **parts;
} parameter_group;

typedef struct step_call {
    parameter_group *groups;
    Py_ssize_t count, bytes;
    rdl_context *context;
    int device; /* Whose memory every tensor must be in. */
    bool dense; /* Whether weights and gradients must be. */
} step_call;

/* The items are borrowed from the tuple. */
static bool read_tuple(PyObject *tuple, const char *name, Py_ssize_t count, PyObject **items) {
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != count) {
        PyErr_Format(PyExc_TypeError, "%s must be a tuple of %zd, not %.60R", name, count, tuple);
        return false;
    }
    for (Py_ssize_t index = 0; index < count; index++)
        items[index] = PyTuple_GetItem(tuple, index);
    return true;
}

static bool read_rule(PyObject *object, rdl_update_rule *rule) {
    const char *name = NULL;
    if (!read_text(object, "an update rule", &name)) return false;
    for (*rule = 0; rdl_update_rule_name(*rule); (*rule)++) {
        if (PyOS_stricmp(name, rdl_update_rule_name(*rule)) == 0) return true;
    }
    PyErr_Format(PyExc_ValueError, "%.60R is not an update rule", object);
    return false;
}

static bool read_settings(PyObject *tuple, rdl_optimizer *o) {
    enum { SEED = 1 + NUMBERS, FIELDS = SEED + 1 + FLAGS };
    PyObject *fields[FIELDS];
    *o = (rdl_optimizer){.struct_size = sizeof *o};
    if (!read_tuple(tuple, "the settings", FIELDS, fields) || !read_rule(fields[0], &o->rule))
        return false;
    double *const numbers[NUMBERS] = {
        &o->learning_rate,   &o->beta1,        &o->beta2,        &o->beta3,
        &o->epsilon,         &o->weight_decay, &o->dampening,    &o->learning_rate_decay,
        &o->alpha,           &o->alpha_warmup, &o->beta3_warmup, &o->trust_coefficient,
        &o->max_update_ratio};
    for (int index = 0; index < NUMBERS; index++) {
        *numbers[index] = PyFloat_AsDouble(fields[1 + index]);
        if (PyErr_Occurred()) return false;
    }
    bool *const flags[FLAGS] = {&o->decoupled_decay, &o->nesterov, &o->maximize,
                                &o->stochastic_weights};
    for (int index = 0; index < FLAGS; index++) {
        const int truth = PyObject_IsTrue(fields[SEED + 1 + index]);
        if (truth < 0) return false;
        *flags[index] = truth;
    }
    return read_integer(fields[SEED], "seed", 0, UINT64_MAX, &o->seed);
}

static bool read_state(PyObject *tuple, int device, const int64_t *count, rdl_quantized *state) {
    PyObject *fields[1 + PARTS];
    if (!read_tuple(tuple, "a state", 1 + PARTS, fields)) return false;
    *state = (rdl_quantized){.struct_size = sizeof *state, .rank = 1, .shape = count};
    rdl_buffer *const parts[PARTS] = {&state->codes, &state->scales, &state->zero_points};
    for (int index = 0; index < PARTS; index++) {
        if (fields[1 + index] != Py_None &&
            !view_torch_buffer(fields[1 + index], device, parts[index]))
            return false;
    }
    return read_scheme_of(fields[0], &state->scheme);
}

/* Torch's tensors need no release. */
static bool view_floats(PyObject *object, const step_call *call, borrowed_tensor *tensor) {
    if (!is_torch_tensor(object)) {
        PyErr_Format(PyExc_TypeError, "a weight or gradient must be a tensor, not %.60R", object);
        return false;
    }
    if (!view_torch_tensor(object, call->device, tensor)) return false;
    const rdl_tensor *view = &tensor->view;
    const Py_ssize_t item_size = view->dtype == RDL_FLOAT32 ? 4 : 2;
    /* The library would refuse these too, but the caller names the one and copies the other. */
    if (view->dtype == RDL_FLOAT64 || (call->dense && view->data && !is_dense(view, item_size)))
        return decline("is float64, or is not contiguous");
    return check_holds_values(object, view, item_size);
}

static rdl_tensor keep_axes(rdl_tensor view, int64_t *axes) {
    const size_t size = (size_t)view.rank * sizeof *axes;
    view.shape = memcpy(axes, view.shape, size);
    view.strides = memcpy(axes + view.rank, view.strides, size);
    return view;
}

static bool read_tensors(PyObject *const *objects, step_call *call, rdl_parameter *parameter,
                         parameter_parts **made) {
    borrowed_tensor weight, gradient;
    if (!view_floats(objects[0], call, &weight) || !view_floats(objects[1], call, &gradient))
        return false;
    const size_t axes = 2 * (size_t)weight.view.rank, more = 2 * (size_t)gradient.view.rank;
    parameter_parts *parts = PyMem_Malloc(sizeof *parts + (axes + more) * sizeof *parts->axes);
    if (!parts) return PyErr_NoMemory();
    *made = parts;
    parameter->weight = keep_axes(weight.view, parts->axes);
    parameter->gradient = keep_axes(gradient.view, parts->axes + axes);
    uint64_t count = 1;
    for (int axis = 0; axis < weight.view.rank; axis++)
        count *= (uint64_t)weight.shape[axis];
    parts->count = (int64_t)count;
    call->bytes = (Py_ssize_t)((size_t)call->bytes + (size_t)weight.bytes);
    if (!call->context) call->context = torch_context();
    return true;
}

static bool read_squares(PyObject *tensor, size_t count, double **squares) {
    rdl_buffer buffer;
    if (!view_torch_buffer(tensor, ON_HOST, &buffer)) return false;
    *squares = buffer.data;
    if (buffer.size == 2 * count * sizeof **squares) return true;
    PyErr_SetString(PyExc_ValueError, "squares must hold two float64 values for each parameter");
    return false;
}

static bool read_parameter(PyObject *tuple, step_call *call, rdl_parameter *parameter,
                           parameter_parts **parts) {
    enum { STEP = 2, KEY, FIRST_STATE, OFFSET = FIRST_STATE + STATES, SQUARES, FIELDS };
    PyObject *fields[FIELDS] = {[SQUARES] = Py_None};
    const bool is_short = PyTuple_Check(tuple) && PyTuple_Size(tuple) == SQUARES;
    uint64_t step = 0, key = 0;
    double *squares = NULL;
    if (!read_tuple(tuple, "a parameter", is_short ? SQUARES : FIELDS, fields) ||
        (fields[SQUARES] != Py_None && !read_squares(fields[SQUARES], 1, &squares)) ||
        !read_integer(fields[STEP], "step", 1, INT64_MAX, &step) ||
        !read_integer(fields[KEY], "key", 0, UINT32_MAX, &key) ||
        !read_integer(fields[OFFSET], "offset", 0, UINT64_MAX, &parameter->offset) ||
        !read_tensors(fields, call, parameter, parts))
        return false;
    parameter->struct_size = sizeof *parameter;
    parameter->step = (int64_t)step;
    parameter->key = (uint32_t)key;
    parameter->squares = squares;
    const rdl_quantized **const states[STATES] = {&parameter->momentum, &parameter->second_moment,
                                                  &parameter->slow_momentum};
    for (int index = 0; index < STATES; index++) {
        if (fields[FIRST_STATE + index] == Py_None) continue;
        *states[index] = &(*parts)->states[index];
        if (!read_state(fields[FIRST_STATE + index], call->device, &(*parts)->count,
                        &(*parts)->states[index]))
            return false;
    }
    return true;
}

static bool read_group(PyObject *tuple, step_call *call, parameter_group *group) {
    PyObject *fields[2];
    if (!read_tuple(tuple, "a group", 2, fields) || !read_settings(fields[0], &group->optimizer))
        return false;
    group->held = PySequence_Tuple(fields[1]);
    if (!group->held) return false;
    const size_t count = (size_t)PyTuple_Size(group->held);
    group->parameters = PyMem_Calloc(count, sizeof *group->parameters);
    group->parts = PyMem_Calloc(count, sizeof(parameter_parts *));
    if (!group->parameters || !group->parts) return PyErr_NoMemory();
    group->count = count;
    for (size_t index = 0; index < count; index++) {
        if (!read_parameter(PyTuple_GetItem(group->held, (Py_ssize_t)index), call,
                            &group->parameters[index], &group->parts[index]))
            return false;
    }
    return true;
}

static void free_group(parameter_group *group) {
    for (size_t index = 0; index < group->count; index++)
        PyMem_Free(group->parts[index]);
    PyMem_Free(group->parts);
    PyMem_Free(group->parameters);
    Py_XDECREF(group->held);
}

static PyObject *step_groups(const step_call *call) {
    int64_t total = 0;
    rdl_status status = RDL_OK;
    PyThreadState *state = release_interpreter(call->bytes);
    /* No group moves until all have passed. The first is checked by its own step. */
    for (Py_ssize_t index = 1; status == RDL_OK && index < call->count; index++) {
        const parameter_group *group = &call->groups[index];
        status =
            rdl_optimizer_check(call->context, &group->optimizer, group->parameters, group->count);
    }
    for (Py_ssize_t index = 0; status == RDL_OK && index < call->count; index++) {
        const parameter_group *group = &call->groups[index];
        int64_t skipped = 0;
        status = rdl_optimizer_step(call->context, &group->optimizer, group->parameters,
                                    group->count, &skipped);
        total += skipped;
    }
    resume_interpreter(state);
    return succeeded(status) ? PyLong_FromLongLong(total) : NULL;
}

/* Follow it with free_call(), whatever it returns. */
static bool read_call(PyObject *groups, step_call *call) {
    PyObject *tuples = PySequence_Tuple(groups);
    if (!tuples) return false;
    call->count = PyTuple_Size(tuples);
    call->groups = PyMem_Calloc((size_t)call->count, sizeof *call->groups);
    bool read = call->groups != NULL;
    if (!read) PyErr_NoMemory();
    for (Py_ssize_t index = 0; read && index < call->count; index++)
        read = read_group(PyTuple_GetItem(tuples, index), call, &call->groups[index]);
    Py_DECREF(tuples);
    return read;
}

static void free_call(step_call *call) {
    for (Py_ssize_t index = 0; call->groups && index < call->count; index++)
        free_group(&call->groups[index]);
    PyMem_Free(call->groups);
}

/* Returns how many values were skipped, or None if it declines a tensor and has moved nothing. */
PyObject *core_optimizer_step(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    step_call call = {.device = ON_HOST};
    PyObject *result = expect_count(count, 1) && read_call(arguments[0], &call)
                           ? step_groups(&call)
                           : none_if_declined();
    free_call(&call);
    return result;
}

/* Takes a group, and the tensor to fill. */
PyObject *core_optimizer_measure(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                 Py_ssize_t count) {
    parameter_group group = {0};
    step_call call = {.device = ON_HOST};
    double *squares = NULL;
    bool done = (expect_count(count, 2) && read_group(arguments[0], &call, &group) &&
                 read_squares(arguments[1], group.count, &squares)) ||
                raise_if_declined();
    if (done) {
        PyThreadState *state = release_interpreter(call.bytes);
        const rdl_status status = rdl_optimizer_measure(call.context, &group.optimizer,
                                                        group.parameters, group.count, squares);
        resume_interpreter(state);
        done = succeeded(status);
    }
    free_group(&group);
    return done ? Py_NewRef(Py_None) : NULL;
}

/* Checks every group. They run one after another, so the largest workspace serves them all. */
static bool plan_on_gpu(const step_call *call, size_t *workspace) {
    for (Py_ssize_t index = 0; index < call->count; index++) {
        const parameter_group *group = &call->groups[index];
        size_t size = 0;
        if (!succeeded(rdl_cuda_optimizer_workspace_size(&group->optimizer, group->parameters,
                                                         group->count, &size)))
            return false;
        if (size > *workspace) *workspace = size;
    }
    return true;
}

/* `new_call` takes a size, and gives what read_cuda_call() reads and the owner of its workspace. */
static bool step_on_gpu(const step_call *call, PyObject *new_call, size_t workspace,
                        int64_t *skipped) {
    PyObject *made = PyObject_CallFunction(new_call, "n", (Py_ssize_t)workspace);
    PyObject *fields[2];
    rdl_cuda_call cuda;
    bool done = made && read_tuple(made, "a call", 2, fields) && read_cuda_call(fields[0], &cuda);
    if (done) {
        rdl_status status = RDL_OK;
        PyThreadState *state = PyEval_SaveThread();
        for (Py_ssize_t index = 0; status == RDL_OK && index < call->count; index++) {
            const parameter_group *group = &call->groups[index];
            status = rdl_cuda_optimizer_step(&cuda, &group->optimizer, group->parameters,
                                             group->count, skipped);
        }
        resume_interpreter(state);
        done = succeeded(status);
    }
    Py_XDECREF(made);
    return done;
}

/* Takes the groups, their device, `new_call` (None only checks), and the address of the count.
 * Returns True, or None if it declines a tensor and has queued nothing. */
PyObject *core_cuda_optimizer_step(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                   Py_ssize_t count) {
    step_call call = {.dense = true};
    int64_t *skipped = NULL;
    size_t workspace = 0;
    const bool done =
        expect_count(count, 4) && PyArg_Parse(arguments[1], "i", &call.device) &&
        read_address(arguments[3], (void *)&skipped) && read_call(arguments[0], &call) &&
        plan_on_gpu(&call, &workspace) &&
        (arguments[2] == Py_None || step_on_gpu(&call, arguments[2], workspace, skipped));
    free_call(&call);
    return done ? Py_NewRef(Py_True) : none_if_declined();
}

/* Running converted graphs. */
#include "functions.h"
#include "node.h"
#include "torch.h"

static const char RUNNER_HANDLE[] = "roundel.runner";

static void free_runner_handle(PyObject *handle) {
    rdl_runner_free(PyCapsule_GetPointer(handle, RUNNER_HANDLE));
}

static rdl_context *context_for(PyObject *on_torch) {
    return on_torch == Py_True ? torch_context() : NULL;
}

PyObject *core_runner_threads(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    int threads = 0;
    if (!expect_count(count, 1) ||
        !succeeded(rdl_get_num_threads(context_for(arguments[0]), &threads)))
        return NULL;
    return PyLong_FromLong(threads);
}

PyObject *core_runner_create(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    rdl_graph *graph = NULL;
    if (!expect_count(count, 2) || !read_graph(arguments[0], &graph)) return NULL;
    rdl_context *context = context_for(arguments[1]);
    rdl_runner *runner = NULL;
    PyThreadState *state = PyEval_SaveThread();
    const rdl_status status = rdl_runner_create(context, graph, &runner);
    resume_interpreter(state);
    if (!succeeded(status)) return NULL;
    PyObject *handle = PyCapsule_New(runner, RUNNER_HANDLE, free_runner_handle);
    if (!handle) rdl_runner_free(runner);
    return handle;
}

/* The addresses of a tuple's dense arrays, with NULL for None. It starts zeroed. */
typedef struct borrowed_arrays {
    Py_ssize_t count;
    Py_buffer *buffers;
    void **addresses; /* NULL for an empty tuple. */
} borrowed_arrays;

static bool borrow_arrays(PyObject *tuple, int flags, borrowed_arrays *arrays) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    if (count <= 0) return count == 0;
    arrays->buffers = PyMem_Calloc((size_t)count, sizeof *arrays->buffers);
    arrays->addresses = (void **)PyMem_Calloc((size_t)count, sizeof *arrays->addresses);
    if (!arrays->buffers || !arrays->addresses) return PyErr_NoMemory() != NULL;
    arrays->count = count;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *array = PyTuple_GetItem(tuple, i);
        if (array != Py_None && PyObject_GetBuffer(array, &arrays->buffers[i], flags)) return false;
        arrays->addresses[i] = arrays->buffers[i].buf;
    }
    return true;
}

static void release_arrays(borrowed_arrays *arrays) {
    for (Py_ssize_t i = 0; i < arrays->count; i++)
        PyBuffer_Release(&arrays->buffers[i]);
    PyMem_Free(arrays->buffers);
    PyMem_Free((void *)arrays->addresses);
}

PyObject *core_runner_run(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    enum { INPUTS, OUTPUTS, CODES, SECONDS, TUPLES };
    uint64_t batch = 0;
    if (!expect_count(count, 2 + TUPLES) ||
        !read_integer(arguments[1], "the batch size", 0, INT64_MAX, &batch))
        return NULL;
    rdl_runner *runner = PyCapsule_GetPointer(arguments[0], RUNNER_HANDLE);
    borrowed_arrays arrays[TUPLES] = {{0}};
    bool held = runner != NULL;
    for (int i = 0; held && i < TUPLES; i++)
        held = borrow_arrays(arguments[2 + i], i == INPUTS ? PyBUF_SIMPLE : PyBUF_WRITABLE,
                             &arrays[i]);
    PyObject *result = NULL;
    if (held) {
        const rdl_run run = {.struct_size = sizeof run,
                             .batch = (int64_t)batch,
                             .inputs = (const float *const *)arrays[INPUTS].addresses,
                             .outputs = (float *const *)arrays[OUTPUTS].addresses,
                             .codes = arrays[CODES].addresses,
                             .seconds =
                                 arrays[SECONDS].count ? arrays[SECONDS].addresses[0] : NULL};
        PyThreadState *state = PyEval_SaveThread();
        const rdl_status status = rdl_runner_run(runner, &run);
        resume_interpreter(state);
        result = none_or_raise(status);
    }
    for (int i = 0; i < TUPLES; i++)
        release_arrays(&arrays[i]);
    return result;
}

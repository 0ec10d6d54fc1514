/* Observers. Their Python owner lets one thread at a time use each. */
#include "functions.h"
#include "tensor.h"

static const char OBSERVER_HANDLE[] = "roundel.observer";

static void free_observer_handle(PyObject *handle) {
    rdl_observer_free(PyCapsule_GetPointer(handle, OBSERVER_HANDLE));
}

static PyObject *new_observer_handle(rdl_observer *observer) {
    PyObject *handle = PyCapsule_New(observer, OBSERVER_HANDLE, free_observer_handle);
    if (!handle) rdl_observer_free(observer);
    return handle;
}

static bool read_observer(PyObject *handle, rdl_observer **observer) {
    *observer = PyCapsule_GetPointer(handle, OBSERVER_HANDLE);
    return *observer != NULL;
}

static const char *method_at(size_t index) {
    return rdl_observer_method_name((rdl_observer_method)index);
}

PyObject *core_observer_methods(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(arguments),
                                Py_ssize_t count) {
    return expect_count(count, 0) ? list_names(method_at) : NULL;
}

PyObject *core_observer_create(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                               Py_ssize_t count) {
    rdl_observer_options options = {.struct_size = sizeof options};
    uint64_t method = 0;
    if (!expect_count(count, 3) ||
        !read_integer(arguments[0], "a method code", 0, INT32_MAX, &method) ||
        !PyArg_Parse(arguments[1], "d", &options.momentum) ||
        !PyArg_Parse(arguments[2], "d", &options.percentile))
        return NULL;
    options.method = (rdl_observer_method)method;
    rdl_observer *observer = NULL;
    if (!succeeded(rdl_observer_create(&options, &observer))) return NULL;
    return new_observer_handle(observer);
}

PyObject *core_observer_observe(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                Py_ssize_t count) {
    rdl_observer *observer = NULL;
    borrowed_tensor x;
    if (!expect_count(count, 3) || !read_observer(arguments[0], &observer) ||
        !borrow_tensor(arguments[1], arguments[2], READ_ONLY, &x))
        return NULL;
    PyThreadState *state = release_interpreter(x.bytes);
    const rdl_status status = rdl_observer_observe(x.context, observer, &x.view);
    resume_interpreter(state);
    release_tensor(&x);
    return none_or_raise(status);
}

PyObject *core_observer_range(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    rdl_observer *observer = NULL;
    int is_unsigned = 0;
    if (!expect_count(count, 2) || !read_observer(arguments[0], &observer) ||
        !PyArg_Parse(arguments[1], "p", &is_unsigned))
        return NULL;
    rdl_range range;
    PyThreadState *state = PyEval_SaveThread();
    const rdl_status status = rdl_observer_range(observer, is_unsigned, &range);
    resume_interpreter(state);
    return succeeded(status) ? Py_BuildValue("dd", (double)range.min, (double)range.max) : NULL;
}

PyObject *core_observer_merge(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    rdl_observer *observer = NULL, *other = NULL;
    if (!expect_count(count, 2) || !read_observer(arguments[0], &observer) ||
        !read_observer(arguments[1], &other))
        return NULL;
    return none_or_raise(rdl_observer_merge(observer, other));
}

PyObject *core_observer_save(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    rdl_observer *observer = NULL;
    size_t size = 0;
    if (!expect_count(count, 1) || !read_observer(arguments[0], &observer) ||
        !succeeded(rdl_observer_save(observer, NULL, 0, &size)))
        return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (bytes && !succeeded(rdl_observer_save(observer, PyBytes_AsString(bytes), size, &size)))
        Py_CLEAR(bytes);
    return bytes;
}

PyObject *core_observer_load(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    char *data = NULL;
    Py_ssize_t size = 0;
    rdl_observer *observer = NULL;
    if (!expect_count(count, 1) || PyBytes_AsStringAndSize(arguments[0], &data, &size) ||
        !succeeded(rdl_observer_load(data, (size_t)size, &observer)))
        return NULL;
    return new_observer_handle(observer);
}

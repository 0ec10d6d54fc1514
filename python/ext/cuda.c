/* Calls on a GPU's memory. Each lets other threads run, since a launch waits when the device's
 * queue is full. */
#include "cuda.h"

#include <string.h>

#include "functions.h"
#include "packed.h"

/* Like borrowed_tensor, it points into itself. */
typedef struct dense_tensor {
    rdl_tensor view;
    int64_t shape[RDL_MAX_RANK];
} dense_tensor;

int read_address(PyObject *object, void *target) {
    void *address = PyLong_AsVoidPtr(object);
    memcpy(target, (const void *)&address, sizeof address);
    return address || !PyErr_Occurred();
}

bool read_cuda_call(PyObject *tuple, rdl_cuda_call *call) {
    Py_ssize_t size = 0;
    *call = (rdl_cuda_call){.struct_size = sizeof *call};
    if (!PyArg_ParseTuple(tuple, "iO&O&nO&", &call->device, read_address, &call->stream,
                          read_address, &call->workspace, &size, read_address, &call->seed))
        return false;
    call->workspace_size = (size_t)size;
    return true;
}

/* A tuple: address, dtype code and shape. */
static bool read_dense(PyObject *tuple, dense_tensor *tensor) {
    int dtype = 0;
    PyObject *shape = NULL;
    rdl_tensor *view = &tensor->view;
    *view = (rdl_tensor){.shape = tensor->shape};
    if (!PyArg_ParseTuple(tuple, "O&iO", read_address, &view->data, &dtype, &shape)) return false;
    view->dtype = (rdl_dtype)dtype;
    return read_shape(shape, &view->rank, tensor->shape);
}

/* As borrow_packed reads it, but each buffer is an address and a size. Nothing is held. */
static bool read_stored(PyObject *tuple, borrowed_packed *packed) {
    PyObject *spans[PART_COUNT];
    if (!read_packed(tuple, packed, spans)) return false;
    for (int part = 0; part < PART_COUNT; part++) {
        rdl_buffer *buffer = part_of(&packed->view, part);
        Py_ssize_t size = 0;
        if (spans[part] != Py_None &&
            !PyArg_ParseTuple(spans[part], "O&n", read_address, &buffer->data, &size))
            return false;
        buffer->size = (size_t)size;
    }
    return true;
}

PyObject *core_cuda_device_count(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(arguments),
                                 Py_ssize_t count) {
    return expect_count(count, 0) ? PyLong_FromLong(rdl_cuda_device_count()) : NULL;
}

PyObject *core_cuda_prepare(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    uint64_t device = 0;
    if (!expect_count(count, 1) || !read_integer(arguments[0], "device", 0, INT_MAX, &device))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    const rdl_status status = rdl_cuda_prepare((int)device);
    resume_interpreter(state);
    if (status == RDL_DEVICE_UNSUPPORTED) Py_RETURN_FALSE;
    return succeeded(status) ? Py_NewRef(Py_True) : NULL;
}

PyObject *core_cuda_workspace_size(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                   Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    int rank = 0;
    int64_t shape[RDL_MAX_RANK];
    size_t size = 0;
    if (!expect_count(count, 2) || !read_scheme(arguments[0], &scheme) ||
        !read_shape(arguments[1], &rank, shape) ||
        !succeeded(rdl_cuda_workspace_size(scheme, rank, shape, &size)))
        return NULL;
    return PyLong_FromSize_t(size);
}

PyObject *core_can_refuse(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    if (!expect_count(count, 1) || !read_scheme(arguments[0], &scheme)) return NULL;
    return PyBool_FromLong(rdl_scheme_can_refuse(scheme));
}

PyObject *core_cuda_round(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    rdl_cuda_call call;
    const rdl_scheme *scheme = NULL;
    dense_tensor x;
    dense_tensor out;
    rdl_round_options options;
    if (!expect_count(count, 8) || !read_cuda_call(arguments[0], &call) ||
        !read_scheme(arguments[1], &scheme) || !read_dense(arguments[2], &x) ||
        !read_dense(arguments[3], &out) || !read_round_options(arguments + 4, &options) ||
        !read_address(arguments[7], (void *)&options.clipped))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    const rdl_status status = rdl_cuda_round(&call, scheme, &x.view, &out.view, &options);
    resume_interpreter(state);
    return none_or_raise(status);
}

PyObject *core_cuda_quantize(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    rdl_cuda_call call;
    borrowed_packed packed;
    dense_tensor x;
    rdl_round_options options;
    int64_t *refused = NULL;
    if (!expect_count(count, 7) || !read_cuda_call(arguments[0], &call) ||
        !read_stored(arguments[1], &packed) || !read_dense(arguments[2], &x) ||
        !read_round_options(arguments + 3, &options) ||
        !read_address(arguments[6], (void *)&refused))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    const rdl_status status = rdl_cuda_quantize(&call, &x.view, &packed.view, &options, refused);
    resume_interpreter(state);
    return none_or_raise(status);
}

PyObject *core_cuda_dequantize(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                               Py_ssize_t count) {
    rdl_cuda_call call;
    borrowed_packed packed;
    dense_tensor out;
    if (!expect_count(count, 3) || !read_cuda_call(arguments[0], &call) ||
        !read_stored(arguments[1], &packed) || !read_dense(arguments[2], &out))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    const rdl_status status = rdl_cuda_dequantize(&call, &packed.view, &out.view);
    resume_interpreter(state);
    return none_or_raise(status);
}

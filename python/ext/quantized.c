/* Calls on packed tensors. Each arrives as a tuple: scheme, layout, shape and the four buffers,
 * with None for a buffer that is absent. */
#include "functions.h"
#include "tensor.h"

enum { BUFFER_COUNT = 4 };

/* Like borrowed_tensor, it points into itself. */
typedef struct borrowed_packed {
    rdl_quantized view;
    int64_t shape[RDL_MAX_RANK];
    Py_buffer buffers[BUFFER_COUNT];
} borrowed_packed;

/* Fills in all but the buffers, from the three objects: scheme, layout and shape. */
static bool read_description(PyObject *const *objects, borrowed_packed *packed) {
    uint64_t layout = 0;
    rdl_quantized *view = &packed->view;
    *view = (rdl_quantized){.struct_size = sizeof *view, .shape = packed->shape};
    if (!read_scheme(objects[0], &view->scheme) ||
        !read_integer(objects[1], "a layout code", 0, RDL_LAYOUT_BITSANDBYTES, &layout))
        return false;
    view->layout = (rdl_layout)layout;
    return read_shape(objects[2], &view->rank, packed->shape);
}

static void release_packed(borrowed_packed *packed) {
    for (int index = 0; index < BUFFER_COUNT; index++)
        PyBuffer_Release(&packed->buffers[index]);
}

static bool borrow_packed(PyObject *tuple, access_mode access, borrowed_packed *packed) {
    PyObject *description[3];
    PyObject *objects[BUFFER_COUNT];
    if (!PyArg_ParseTuple(tuple, "OOOOOOO", &description[0], &description[1], &description[2],
                          &objects[0], &objects[1], &objects[2], &objects[3]) ||
        !read_description(description, packed))
        return false;

    rdl_buffer *const targets[BUFFER_COUNT] = {&packed->view.codes, &packed->view.scales,
                                               &packed->view.zero_points,
                                               &packed->view.outer_scales};
    for (int index = 0; index < BUFFER_COUNT; index++)
        packed->buffers[index].obj = NULL;
    for (int index = 0; index < BUFFER_COUNT; index++) {
        if (objects[index] == Py_None) continue;
        Py_buffer *buffer = &packed->buffers[index];
        if (PyObject_GetBuffer(objects[index], buffer,
                               access == WRITABLE ? PyBUF_WRITABLE : PyBUF_SIMPLE)) {
            release_packed(packed);
            return false;
        }
        *targets[index] = (rdl_buffer){.data = buffer->buf, .size = (size_t)buffer->len};
    }
    return true;
}

PyObject *core_buffer_sizes(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    borrowed_packed packed;
    rdl_quantized *view = &packed.view;
    if (!expect_count(count, 3) || !read_description(arguments, &packed) ||
        !succeeded(rdl_quantized_sizes(view)))
        return NULL;
    return Py_BuildValue("nnnn", (Py_ssize_t)view->codes.size, (Py_ssize_t)view->scales.size,
                         (Py_ssize_t)view->zero_points.size, (Py_ssize_t)view->outer_scales.size);
}

PyObject *core_quantize(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    rdl_round_options options;
    borrowed_packed packed;
    borrowed_tensor x;
    if (!expect_count(count, 6) || !read_round_options(arguments + 3, &options) ||
        !borrow_packed(arguments[0], WRITABLE, &packed))
        return NULL;
    PyObject *result = NULL;
    if (borrow_tensor(arguments[1], arguments[2], READ_ONLY, &x)) {
        PyThreadState *state = release_interpreter(x.bytes);
        const rdl_status status = rdl_quantize(x.context, &x.view, &packed.view, &options);
        resume_interpreter(state);
        result = none_or_raise(status);
        release_tensor(&x);
    }
    release_packed(&packed);
    return result;
}

PyObject *core_dequantize(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    borrowed_packed packed;
    borrowed_tensor out;
    if (!expect_count(count, 3) || !borrow_packed(arguments[0], READ_ONLY, &packed)) return NULL;
    PyObject *result = NULL;
    if (borrow_tensor(arguments[1], arguments[2], WRITABLE, &out)) {
        PyThreadState *state = release_interpreter(out.bytes);
        const rdl_status status = rdl_dequantize(out.context, &packed.view, &out.view);
        resume_interpreter(state);
        result = none_or_raise(status);
        release_tensor(&out);
    }
    release_packed(&packed);
    return result;
}

PyObject *core_convert_layout(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    borrowed_packed from;
    borrowed_packed to;
    if (!expect_count(count, 2) || !borrow_packed(arguments[0], READ_ONLY, &from)) return NULL;
    PyObject *result = NULL;
    if (borrow_packed(arguments[1], WRITABLE, &to)) {
        PyThreadState *state = release_interpreter((Py_ssize_t)from.view.codes.size);
        const rdl_status status = rdl_convert_layout(NULL, &from.view, &to.view);
        resume_interpreter(state);
        result = none_or_raise(status);
        release_packed(&to);
    }
    release_packed(&from);
    return result;
}

/* Moves one part between a packed tensor and a dense array; `access` is that of the packed one. */
static PyObject *move_part(PyObject *const *arguments, Py_ssize_t count, access_mode access) {
    uint64_t part = 0;
    borrowed_packed packed;
    Py_buffer array;
    if (!expect_count(count, 3) ||
        !read_integer(arguments[1], "a part code", 0, RDL_PART_OUTER_SCALES, &part) ||
        !borrow_packed(arguments[0], access, &packed))
        return NULL;
    PyObject *result = NULL;
    const bool packing = access == WRITABLE;
    if (!PyObject_GetBuffer(arguments[2], &array, packing ? PyBUF_SIMPLE : PyBUF_WRITABLE)) {
        const size_t size = (size_t)array.len;
        PyThreadState *state = release_interpreter(array.len);
        const rdl_status status =
            packing ? rdl_pack(NULL, &packed.view, (rdl_part)part, array.buf, size)
                    : rdl_unpack(NULL, &packed.view, (rdl_part)part, array.buf, size);
        resume_interpreter(state);
        result = none_or_raise(status);
        PyBuffer_Release(&array);
    }
    release_packed(&packed);
    return result;
}

PyObject *core_unpack(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    return move_part(arguments, count, READ_ONLY);
}

PyObject *core_pack(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    return move_part(arguments, count, WRITABLE);
}

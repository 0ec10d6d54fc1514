/* Calls on packed tensors. */
#include "functions.h"
#include "packed.h"

PyObject *core_buffer_sizes(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    borrowed_packed packed;
    rdl_quantized *view = &packed.view;
    if (!expect_count(count, DESCRIPTION_COUNT) || !read_description(arguments, &packed) ||
        !succeeded(rdl_quantized_sizes(view)))
        return NULL;
    PyObject *sizes = PyTuple_New(PART_COUNT);
    for (int part = 0; sizes && part < PART_COUNT; part++) {
        PyObject *size = PyLong_FromSize_t(part_of(view, part)->size);
        if (!size || PyTuple_SetItem(sizes, part, size)) Py_CLEAR(sizes);
    }
    return sizes;
}

/* Takes a Packed, `x`, its dtype code, the three keys, and optionally `keep_scales`. */
PyObject *core_quantize(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    rdl_round_options options;
    borrowed_packed packed;
    borrowed_tensor x;
    if (!(count == 7 || expect_count(count, 6)) || !read_round_options(arguments + 3, &options) ||
        !borrow_packed(arguments[0], WRITABLE, &packed))
        return NULL;
    options.keep_scales = count == 7 && arguments[6] == Py_True;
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

/* The last argument, whether `out` is fresh, may be left out. */
PyObject *core_dequantize(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    borrowed_packed packed;
    borrowed_tensor out;
    if (!(count == 4 || expect_count(count, 3)) || !borrow_packed(arguments[0], READ_ONLY, &packed))
        return NULL;
    const bool fresh = count == 4 && arguments[3] == Py_True;
    PyObject *result = NULL;
    if (borrow_tensor(arguments[1], arguments[2], fresh ? FRESH : WRITABLE, &out)) {
        PyThreadState *state = release_interpreter(out.bytes);
        const rdl_status status = rdl_dequantize(out.context, &packed.view, &out.view);
        resume_interpreter(state);
        result = none_or_raise(status);
        release_tensor(&out);
    }
    release_packed(&packed);
    return result;
}

PyObject *core_dequantize_add(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    borrowed_packed packed;
    borrowed_tensor total;
    float alpha = 0, beta = 0;
    if (!expect_count(count, 5) || !PyArg_Parse(arguments[1], "f", &alpha) ||
        !PyArg_Parse(arguments[2], "f", &beta) || !borrow_packed(arguments[0], READ_ONLY, &packed))
        return NULL;
    PyObject *result = NULL;
    if (borrow_tensor(arguments[3], arguments[4], WRITABLE, &total)) {
        PyThreadState *state = release_interpreter(total.bytes);
        const rdl_status status =
            rdl_dequantize_add(total.context, &packed.view, alpha, beta, &total.view);
        resume_interpreter(state);
        result = none_or_raise(status);
        release_tensor(&total);
    }
    release_packed(&packed);
    return result;
}

static PyObject *dequantize_rows(const rdl_quantized *packed, rdl_buffer rows,
                                 const borrowed_tensor *out) {
    if (out->view.rank != 2 || rows.size != (size_t)out->shape[0] * sizeof(int64_t) ||
        (uintptr_t)rows.data % sizeof(int64_t))
        return PyErr_Format(PyExc_ValueError, "expected an aligned int64 for each row of out");
    PyThreadState *state = release_interpreter(out->bytes);
    const rdl_status status = rdl_dequantize_rows(out->context, packed, rows.data, &out->view);
    resume_interpreter(state);
    return none_or_raise(status);
}

PyObject *core_dequantize_rows(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                               Py_ssize_t count) {
    borrowed_packed packed;
    borrowed_tensor out;
    Py_buffer held = {0};
    rdl_buffer rows;
    if (!expect_count(count, 4) || !borrow_packed(arguments[0], READ_ONLY, &packed)) return NULL;
    PyObject *result = NULL;
    if (borrow_bytes(arguments[1], READ_ONLY, &held, &rows) &&
        borrow_tensor(arguments[2], arguments[3], WRITABLE, &out)) {
        result = dequantize_rows(&packed.view, rows, &out);
        release_tensor(&out);
    }
    PyBuffer_Release(&held);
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

/* Takes a scheme, a layout, a shape and the activations' scheme or None. */
PyObject *core_is_worth_preparing(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                  Py_ssize_t count) {
    borrowed_packed weights;
    const rdl_scheme *activations = NULL;
    if (!expect_count(count, 4) || !read_description(arguments, &weights) ||
        (arguments[3] != Py_None && !read_scheme_of(arguments[3], &activations)))
        return NULL;
    return PyBool_FromLong(rdl_is_worth_preparing(&weights.view, activations));
}

/* Moves one part between a packed tensor and a dense array; `access` is that of the packed one. */
static PyObject *move_part(PyObject *const *arguments, Py_ssize_t count, access_mode access) {
    uint64_t part = 0;
    borrowed_packed packed;
    Py_buffer array;
    if (!expect_count(count, 3) ||
        !read_integer(arguments[1], "a part code", 0, PART_COUNT - 1, &part) ||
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

/* Quantizing under an importance or a Hessian. */
#include "functions.h"
#include "packed.h"

enum { ARRAYS = 3 };

/* `object` is None, or dense and aligned with `count` items of `size` bytes. */
static bool borrow_items(PyObject *object, size_t count, size_t size, Py_buffer *held,
                         const void **items) {
    rdl_buffer bytes = {0};
    if (object == Py_None) return true;
    if (!borrow_bytes(object, READ_ONLY, held, &bytes)) return false;
    *items = bytes.data;
    if (bytes.size == count * size && (uintptr_t)bytes.data % size == 0) return true;
    PyErr_Format(PyExc_ValueError, "expected %zu aligned items of %zu bytes", count, size);
    return false;
}

static PyObject *fit(const borrowed_packed *packed, const borrowed_tensor *x,
                     PyObject *const *options) {
    const size_t width = x->view.rank > 0 ? (size_t)x->shape[x->view.rank - 1] : 1;
    Py_buffer held[ARRAYS] = {{0}};
    const void *items[ARRAYS] = {0};
    PyObject *result = NULL;
    if (borrow_items(options[0], width, sizeof(float), &held[0], &items[0]) &&
        borrow_items(options[1], width * width, sizeof(float), &held[1], &items[1]) &&
        borrow_items(options[2], width, sizeof(int64_t), &held[2], &items[2])) {
        const rdl_fit_options given = {sizeof given, items[0], items[1], items[2],
                                       options[3] == Py_True};
        PyThreadState *state = release_interpreter(PY_SSIZE_T_MAX);
        const rdl_status status = rdl_fit(x->context, &x->view, &packed->view, &given);
        resume_interpreter(state);
        result = none_or_raise(status);
    }
    for (int i = 0; i < ARRAYS; i++)
        PyBuffer_Release(&held[i]);
    return result;
}

/* Takes a Packed, `x`, its dtype code, and the fields of rdl_fit_options. */
PyObject *core_fit(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    borrowed_packed packed;
    borrowed_tensor x;
    if (!expect_count(count, 7) || !borrow_packed(arguments[0], WRITABLE, &packed)) return NULL;
    PyObject *result = NULL;
    if (borrow_tensor(arguments[1], arguments[2], READ_ONLY, &x)) {
        result = fit(&packed, &x, arguments + 3);
        release_tensor(&x);
    }
    release_packed(&packed);
    return result;
}

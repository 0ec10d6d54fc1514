/* Calls on unpacked tensors. */
#include "functions.h"
#include "tensor.h"
#include "torch.h"

/* `mask` is None, or a torch tensor with a byte for each value of `x`. */
static bool read_mask(PyObject *mask, const borrowed_tensor *x, rdl_round_options *options) {
    if (mask == Py_None || x->bytes == 0) return true;
    Py_ssize_t values = 1;
    for (int axis = 0; axis < x->view.rank; axis++)
        values *= (Py_ssize_t)x->shape[axis];
    options->clipped = view_torch_bytes(mask, values);
    return options->clipped != NULL;
}

/* The last two arguments, the clip mask and whether `out` is fresh, may be left out together. */
PyObject *core_round(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    const bool extended = count == 9;
    const bool fresh = extended && arguments[8] == Py_True;
    const rdl_scheme *scheme = NULL;
    rdl_round_options options;
    borrowed_tensor x;
    borrowed_tensor out;
    if (!(extended || expect_count(count, 7)) || !read_scheme(arguments[0], &scheme) ||
        !borrow_tensor(arguments[1], arguments[3], READ_ONLY, &x))
        return NULL;
    PyObject *result = NULL;
    /* Only now, since to read a seed that is on a GPU would wait for it. */
    if (read_round_options(arguments + 4, &options) &&
        read_mask(extended ? arguments[7] : Py_None, &x, &options) &&
        borrow_tensor(arguments[2], arguments[3], fresh ? FRESH : WRITABLE, &out)) {
        PyThreadState *state = release_interpreter(x.bytes);
        const rdl_status status = rdl_round(x.context, scheme, &x.view, &out.view, &options);
        resume_interpreter(state);
        result = none_or_raise(status);
        release_tensor(&out);
    }
    release_tensor(&x);
    return result;
}

PyObject *core_compare(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    borrowed_tensor reference;
    borrowed_tensor other;
    if (!expect_count(count, 4) ||
        !borrow_tensor(arguments[0], arguments[1], READ_ONLY, &reference))
        return NULL;
    PyObject *result = NULL;
    if (borrow_tensor(arguments[2], arguments[3], READ_ONLY, &other)) {
        rdl_difference difference = {.struct_size = sizeof difference};
        PyThreadState *state = release_interpreter(reference.bytes);
        const rdl_status status =
            rdl_compare(reference.context, &reference.view, &other.view, &difference);
        resume_interpreter(state);
        if (succeeded(status))
            result =
                Py_BuildValue("dddLL", difference.signal, difference.noise, difference.max_error,
                              (long long)difference.not_finite, (long long)difference.flushed);
        release_tensor(&other);
    }
    release_tensor(&reference);
    return result;
}

PyObject *core_mean(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    borrowed_tensor x;
    if (!expect_count(count, 2) || !borrow_tensor(arguments[0], arguments[1], READ_ONLY, &x))
        return NULL;
    double mean = 0;
    PyThreadState *state = release_interpreter(x.bytes);
    const rdl_status status = rdl_mean(x.context, &x.view, &mean);
    resume_interpreter(state);
    PyObject *result = succeeded(status) ? PyFloat_FromDouble(mean) : NULL;
    release_tensor(&x);
    return result;
}

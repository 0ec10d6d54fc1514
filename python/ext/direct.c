/* Small calls on torch tensors as they come, with nothing checked in Python first. Each declines,
 * by returning None with nothing written, whatever needs a copy, another device or a better message
 * than the library's. */
#include <string.h>

#include "functions.h"
#include "packed.h"
#include "torch.h"

static bool have_shape(const rdl_tensor *view, int rank, const int64_t *shape) {
    const bool same =
        view->rank == rank && !memcmp(view->shape, shape, (size_t)rank * sizeof *shape);
    return same || decline("has another shape");
}

/* Takes the reference to `out`. */
static PyObject *out_or_none(PyObject *out, bool done) {
    if (done) return out;
    Py_XDECREF(out);
    return none_if_declined();
}

/* Takes a scheme, `x`, `out` or None for a new tensor, and the three keys. A seed of None is drawn
 * once nothing else can be declined. Returns `out`. */
PyObject *core_try_round(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                         Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    rdl_round_options options = {.struct_size = sizeof options};
    borrowed_tensor x, out;
    /* The keys come last, since to read a seed that is on a GPU would wait for it. */
    if (!expect_count(count, 6) || !read_scheme(arguments[0], &scheme) ||
        !try_borrow_torch(arguments[1], READ_ONLY, &x) ||
        (arguments[3] != Py_None && !read_key(arguments[3], "seed", &options.seed)) ||
        !read_key(arguments[4], "stream", &options.stream) ||
        !read_key(arguments[5], "offset", &options.offset))
        return none_if_declined();
    const bool fresh = arguments[2] == Py_None;
    PyObject *result = fresh ? torch_empty_like(arguments[1], &x.view) : Py_NewRef(arguments[2]);
    if (!result || !try_borrow_torch(result, fresh ? FRESH : WRITABLE, &out) ||
        !have_shape(&out.view, x.view.rank, x.shape) || out.view.dtype != x.view.dtype ||
        (arguments[3] == Py_None && !torch_draw_seed(&options.seed)))
        return out_or_none(result, false);
    rdl_context *context = torch_context();
    PyThreadState *state = release_interpreter(x.bytes);
    const rdl_status status = rdl_round(context, scheme, &x.view, &out.view, &options);
    resume_interpreter(state);
    return out_or_none(result, succeeded(status));
}

/* Takes a Packed, `x` and the three keys. Returns the dtype code of `x`. */
PyObject *core_try_quantize(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    rdl_round_options options;
    borrowed_packed packed;
    borrowed_tensor x;
    if (!expect_count(count, 5) || !try_borrow_torch(arguments[1], READ_ONLY, &x) ||
        !read_round_options(arguments + 2, &options) ||
        !try_borrow_packed(arguments[0], WRITABLE, &packed))
        return none_if_declined();
    bool done = have_shape(&x.view, packed.view.rank, packed.shape);
    if (done) {
        rdl_context *context = torch_context();
        PyThreadState *state = release_interpreter(x.bytes);
        const rdl_status status = rdl_quantize(context, &x.view, &packed.view, &options);
        resume_interpreter(state);
        done = succeeded(status);
    }
    release_packed(&packed);
    return done ? PyLong_FromLong(x.view.dtype) : none_if_declined();
}

/* Takes a Packed and `out`, which it returns. */
PyObject *core_try_dequantize(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    borrowed_packed packed;
    borrowed_tensor out;
    if (!expect_count(count, 2) || !try_borrow_torch(arguments[1], WRITABLE, &out) ||
        !try_borrow_packed(arguments[0], READ_ONLY, &packed))
        return none_if_declined();
    bool done = have_shape(&out.view, packed.view.rank, packed.shape);
    if (done) {
        rdl_context *context = torch_context();
        PyThreadState *state = release_interpreter(out.bytes);
        const rdl_status status = rdl_dequantize(context, &packed.view, &out.view);
        resume_interpreter(state);
        done = succeeded(status);
    }
    release_packed(&packed);
    return out_or_none(Py_NewRef(arguments[1]), done);
}

/* `like` is the torch tensor that `x` views. */
static PyObject *linear(const rdl_product *matmul, const borrowed_tensor *x, PyObject *like,
                        PyObject *dtype) {
    const int rank = x->view.rank;
    if (rank == 0 || matmul->weights->rank != 2) return Py_NewRef(Py_None);
    int64_t shape[RDL_MAX_RANK];
    memcpy(shape, x->shape, (size_t)rank * sizeof *shape);
    shape[rank - 1] = matmul->weights->shape[0];
    borrowed_tensor out;
    PyObject *result = torch_new_empty(like, rank, shape, dtype);
    if (!result || !try_borrow_torch(result, FRESH, &out)) return out_or_none(result, false);
    rdl_product whole = *matmul;
    whole.out = &out.view;
    rdl_context *context = torch_context();
    PyThreadState *state = release_interpreter((Py_ssize_t)whole.weights->codes.size + x->bytes);
    const rdl_status status = rdl_matmul(context, &whole);
    resume_interpreter(state);
    return out_or_none(result, succeeded(status));
}

/* Takes the weights, `x`, and then the activations' scheme, the bias and the result's dtype, each
 * of which may be None. Returns a new tensor. */
PyObject *core_try_linear(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    borrowed_packed weights;
    borrowed_tensor x, bias;
    rdl_product matmul = {.struct_size = sizeof matmul, .weights = &weights.view, .x = &x.view};
    if (!expect_count(count, 5) || !try_borrow_torch(arguments[1], READ_ONLY, &x) ||
        (arguments[2] != Py_None && !read_scheme_of(arguments[2], &matmul.activations)) ||
        (arguments[3] != Py_None && !try_borrow_torch(arguments[3], READ_ONLY, &bias)) ||
        !try_borrow_packed(arguments[0], READ_ONLY, &weights))
        return none_if_declined();
    if (arguments[3] != Py_None) matmul.bias = &bias.view;
    PyObject *result = linear(&matmul, &x, arguments[1], arguments[4]);
    release_packed(&weights);
    return result;
}

/* Matmuls. */
#include "functions.h"
#include "packed.h"

static bool read_optional_scheme(PyObject *handle, const rdl_scheme **scheme) {
    return handle == Py_None || read_scheme(handle, scheme);
}

/* After those of rdl_dtype. */
enum { CODE_INT32 = RDL_BFLOAT16 + 1, CODE_INT64 };

/* All that a matmul borrows. It starts zeroed, so that any of it can be released. */
typedef struct borrowed_matmul {
    rdl_product view;
    borrowed_packed weights, quantized_x, quantized_out;
    borrowed_tensor x, bias, out;
    Py_buffer sums;
} borrowed_matmul;

static bool borrow_x(PyObject *x, PyObject *dtype, borrowed_matmul *matmul) {
    if (PyTuple_Check(x)) {
        matmul->view.quantized_x = &matmul->quantized_x.view;
        return borrow_packed(x, READ_ONLY, &matmul->quantized_x);
    }
    matmul->view.x = &matmul->x.view;
    return borrow_tensor(x, dtype, READ_ONLY, &matmul->x);
}

static bool borrow_bias(PyObject *bias, PyObject *dtype, borrowed_matmul *matmul) {
    if (bias == Py_None) return true;
    matmul->view.bias = &matmul->bias.view;
    return borrow_tensor(bias, dtype, READ_ONLY, &matmul->bias);
}

/* The library cannot check the size of these, for it is given only their address. */
static bool borrow_sums(PyObject *out, bool wide, borrowed_matmul *matmul) {
    static int64_t nothing; /* An empty tensor may have no address. */
    rdl_buffer bytes;
    if (!borrow_bytes(out, WRITABLE, &matmul->sums, &bytes)) return false;
    const rdl_product *view = &matmul->view;
    const int rank = view->x ? view->x->rank : view->quantized_x->rank;
    const int64_t *shape = view->x ? view->x->shape : view->quantized_x->shape;
    const size_t item_size = wide ? sizeof(int64_t) : sizeof(int32_t);
    double size = (double)item_size * (double)matmul->weights.shape[0];
    for (int axis = 0; axis < rank - 1; axis++)
        size *= (double)shape[axis];
    if (size != (double)bytes.size || (uintptr_t)bytes.data % item_size) {
        PyErr_SetString(PyExc_ValueError, "out must be aligned, with one integer for each sum");
        return false;
    }
    void *data = bytes.size ? bytes.data : &nothing;
    matmul->view.sums32 = wide ? NULL : data;
    matmul->view.sums64 = wide ? data : NULL;
    return true;
}

static bool borrow_out(PyObject *out, PyObject *dtype, borrowed_matmul *matmul) {
    if (PyTuple_Check(out)) {
        matmul->view.quantized_out = &matmul->quantized_out.view;
        return borrow_packed(out, WRITABLE, &matmul->quantized_out);
    }
    uint64_t code = 0;
    if (dtype != Py_None && !read_integer(dtype, "a dtype code", 0, CODE_INT64, &code))
        return false;
    if (code >= CODE_INT32) return borrow_sums(out, code == CODE_INT64, matmul);
    matmul->view.out = &matmul->out.view;
    /* A torch tensor that comes without a dtype code has just been allocated. */
    return borrow_tensor(out, dtype, dtype == Py_None ? FRESH : WRITABLE, &matmul->out);
}

static void release_matmul(borrowed_matmul *matmul) {
    release_packed(&matmul->weights);
    release_packed(&matmul->quantized_x);
    release_packed(&matmul->quantized_out);
    release_tensor(&matmul->x);
    release_tensor(&matmul->bias);
    release_tensor(&matmul->out);
    PyBuffer_Release(&matmul->sums);
}

PyObject *core_matmul(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    borrowed_matmul matmul = {.view = {.struct_size = sizeof matmul.view}};
    rdl_product *view = &matmul.view;
    view->weights = &matmul.weights.view;
    uint64_t function = 0;
    PyObject *result = NULL;
    if (expect_count(count, 9) && borrow_packed(arguments[0], READ_ONLY, &matmul.weights) &&
        borrow_x(arguments[1], arguments[2], &matmul) &&
        read_optional_scheme(arguments[3], &view->activations) &&
        borrow_bias(arguments[4], arguments[5], &matmul) &&
        read_integer(arguments[6], "a function code", 0, RDL_FUNCTION_RELU6, &function) &&
        borrow_out(arguments[7], arguments[8], &matmul)) {
        view->function = (rdl_activation_function)function;
        rdl_context *context = view->x ? matmul.x.context : matmul.out.context;
        const size_t packed_bytes = view->weights->codes.size + matmul.quantized_x.view.codes.size;
        PyThreadState *state = release_interpreter((Py_ssize_t)packed_bytes + matmul.x.bytes);
        const rdl_status status = rdl_matmul(context, view);
        resume_interpreter(state);
        result = none_or_raise(status);
    }
    release_matmul(&matmul);
    return result;
}

/* Four consecutive arguments: accumulator, product, chunk and total. */
static bool read_accumulation(PyObject *const *arguments, rdl_accumulation *accumulation) {
    *accumulation = (rdl_accumulation){.struct_size = sizeof *accumulation};
    uint64_t chunk = 0;
    if (arguments[2] != Py_None && !read_integer(arguments[2], "chunk", 1, INT64_MAX, &chunk))
        return false;
    accumulation->chunk = (int64_t)chunk;
    return read_scheme(arguments[0], &accumulation->accumulator) &&
           read_optional_scheme(arguments[1], &accumulation->product) &&
           read_optional_scheme(arguments[3], &accumulation->total);
}

PyObject *core_rounded_matmul(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                              Py_ssize_t count) {
    enum { A, B, OUT, TENSORS };
    rdl_accumulation accumulation;
    rdl_round_options options;
    if (!expect_count(count, 10) || !read_accumulation(arguments + 3, &accumulation) ||
        !read_round_options(arguments + 7, &options))
        return NULL;
    borrowed_tensor tensors[TENSORS];
    int held = 0;
    while (held < TENSORS && borrow_tensor(arguments[held], Py_None,
                                           held == OUT ? WRITABLE : READ_ONLY, &tensors[held]))
        held++;
    PyObject *result = NULL;
    if (held == TENSORS) {
        /* Each value is used many times, so even small operands can be long work. */
        PyThreadState *state = PyEval_SaveThread();
        const rdl_status status =
            rdl_rounded_matmul(tensors[OUT].context, &accumulation, &tensors[A].view,
                               &tensors[B].view, &tensors[OUT].view, &options);
        resume_interpreter(state);
        result = none_or_raise(status);
    }
    while (held > 0)
        release_tensor(&tensors[--held]);
    return result;
}

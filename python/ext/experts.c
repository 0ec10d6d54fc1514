/* Each expert of a stack by its own tokens. Like direct.c, it declines by returning None. */
#include "functions.h"
#include "packed.h"
#include "torch.h"

typedef struct expert {
    rdl_product product;
    rdl_quantized weights;
    rdl_tensor x, out;
    int64_t weight_shape[2], x_shape[2], out_shape[2];
} expert;

typedef struct stack {
    borrowed_packed weights;
    borrowed_tensor x, out;
    const rdl_scheme *activations;
    int64_t sizes[RDL_MAX_RANK]; /* Of an expert's share of each part, or 0 if all share it. */
    Py_ssize_t count;
} stack;

static rdl_tensor rows_of(const borrowed_tensor *matrix, int64_t first, int64_t count,
                          int64_t shape[2]) {
    rdl_tensor rows = matrix->view;
    shape[0] = count;
    shape[1] = matrix->shape[1];
    rows.shape = shape;
    if (rows.data) rows.data = (char *)rows.data + first * matrix->strides[0];
    return rows;
}

static bool cut(const stack *all, Py_ssize_t number, int64_t first, int64_t last, expert *own) {
    own->weights = all->weights.view;
    own->weights.shape = own->weight_shape;
    own->weight_shape[0] = all->out.shape[1];
    own->weight_shape[1] = all->weights.shape[1];
    for (int part = 0; part < PART_COUNT; part++) {
        rdl_buffer *buffer = part_of(&own->weights, part);
        const size_t size = (size_t)all->sizes[part];
        if (size > buffer->size / (size_t)all->count) return decline("has too few bytes");
        if (size > 0) *buffer = (rdl_buffer){(char *)buffer->data + (size_t)number * size, size};
    }
    own->x = rows_of(&all->x, first, last - first, own->x_shape);
    own->out = rows_of(&all->out, first, last - first, own->out_shape);
    own->product = (rdl_product){sizeof own->product, &own->weights, &own->x,
                                 .activations = all->activations, .out = &own->out};
    return true;
}

static bool multiply(const stack *all, PyObject *ends) {
    int64_t first = 0;
    for (Py_ssize_t number = 0; number < all->count;) {
        expert experts[RDL_MAX_GROUPED];
        const rdl_product *products[RDL_MAX_GROUPED];
        size_t busy = 0;
        for (; number < all->count && busy < RDL_MAX_GROUPED; number++) {
            uint64_t last = 0;
            if (!read_integer(PyList_GetItem(ends, number), "the end of an expert's tokens",
                              (uint64_t)first, (uint64_t)all->x.shape[0], &last))
                return false;
            if ((int64_t)last == first) continue;
            if (!cut(all, number, first, (int64_t)last, &experts[busy])) return false;
            products[busy] = &experts[busy].product;
            busy++;
            first = (int64_t)last;
        }
        rdl_context *context = torch_context();
        PyThreadState *state = PyEval_SaveThread();
        const rdl_status status = rdl_grouped_matmul(context, products, busy);
        resume_interpreter(state);
        if (!succeeded(status)) return false;
    }
    return true;
}

/* Takes the weights, an expert's bytes in each part, `x`, a list of where each expert's rows of `x`
 * end, the activations' scheme or None, and `out`, which it returns. */
PyObject *core_try_grouped_linear(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                  Py_ssize_t count) {
    stack all = {0};
    int parts = 0;
    if (!expect_count(count, 6) || !read_shape(arguments[1], &parts, all.sizes) ||
        !try_borrow_torch(arguments[2], READ_ONLY, &all.x) ||
        (all.count = PyList_Size(arguments[3])) < 0 ||
        (arguments[4] != Py_None && !read_scheme_of(arguments[4], &all.activations)) ||
        !try_borrow_torch(arguments[5], WRITABLE, &all.out) ||
        !try_borrow_packed(arguments[0], READ_ONLY, &all.weights))
        return none_if_declined();
    const bool fits = all.weights.view.rank == 2 && all.x.view.rank == 2 &&
                      all.out.view.rank == 2 && all.x.shape[0] == all.out.shape[0];
    const bool done = fits ? multiply(&all, arguments[3]) : decline("has another shape");
    release_packed(&all.weights);
    return done ? Py_NewRef(arguments[5]) : none_if_declined();
}

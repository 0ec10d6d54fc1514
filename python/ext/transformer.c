/* A transformer layer on torch tensors as they come. Like direct.c, it declines by returning None.
 */
#include "functions.h"
#include "packed.h"
#include "torch.h"

enum { LINEARS = 7, NORMS = 4 };
enum { X, COS, SIN, KEYS, VALUES, INPUTS };

typedef struct borrowed_layer {
    rdl_transformer_layer view;
    int held; /* Of the weights. */
    borrowed_packed weights[LINEARS];
    borrowed_tensor biases[LINEARS], norms[NORMS];
} borrowed_layer;

static bool borrow_optional(PyObject *object, borrowed_tensor *tensor, const rdl_tensor **view) {
    if (object == Py_None) return true;
    *view = &tensor->view;
    return try_borrow_torch(object, READ_ONLY, tensor);
}

static bool read_float(PyObject *object, float *value) {
    *value = (float)PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

/* The items of a tuple or a list that has `count`, as borrowed references. */
static bool unpack(PyObject *sequence, Py_ssize_t count, PyObject **items) {
    const bool is_list = PyList_Check(sequence);
    const Py_ssize_t size = is_list ? PyList_Size(sequence) : PyTuple_Size(sequence);
    if (size < 0 || !expect_count(size, count)) return false;
    for (Py_ssize_t i = 0; i < count; i++)
        items[i] = is_list ? PyList_GetItem(sequence, i) : PyTuple_GetItem(sequence, i);
    return true;
}

/* `given` has the weights, their activations' schemes, the biases, the norms' weights, their
 * epsilons and the scale. */
static bool borrow_layer(PyObject *given, borrowed_layer *layer) {
    rdl_transformer_layer *view = &layer->view;
    rdl_linear *const linears[LINEARS] = {&view->query, &view->key, &view->value, &view->output,
                                          &view->gate,  &view->up,  &view->down};
    rdl_rms_norm *const norms[NORMS] = {&view->attention_norm, &view->mlp_norm, &view->query_norm,
                                        &view->key_norm};
    PyObject *fields[6], *weights[LINEARS], *schemes[LINEARS], *biases[LINEARS];
    PyObject *factors[NORMS], *epsilons[NORMS];
    if (!unpack(given, 6, fields) || !unpack(fields[0], LINEARS, weights) ||
        !unpack(fields[1], LINEARS, schemes) || !unpack(fields[2], LINEARS, biases) ||
        !unpack(fields[3], NORMS, factors) || !unpack(fields[4], NORMS, epsilons))
        return false;
    for (int i = 0; i < LINEARS; i++, layer->held++) {
        linears[i]->weights = &layer->weights[i].view;
        if ((schemes[i] != Py_None && !read_scheme_of(schemes[i], &linears[i]->activations)) ||
            !borrow_optional(biases[i], &layer->biases[i], &linears[i]->bias) ||
            !try_borrow_packed(weights[i], READ_ONLY, &layer->weights[i]))
            return false;
    }
    for (int i = 0; i < NORMS; i++) {
        if (!borrow_optional(factors[i], &layer->norms[i], &norms[i]->weight) ||
            !read_float(epsilons[i], &norms[i]->epsilon))
            return false;
    }
    return read_float(fields[5], &view->scale);
}

typedef struct borrowed_cache {
    rdl_packed_cache view;
    int held; /* Of the keys and the values. */
    borrowed_packed packed[2];
    borrowed_tensor rows[4];
} borrowed_cache;

/* `given` has the fields of rdl_packed_cache, in order. */
static bool borrow_cache(PyObject *given, borrowed_cache *cache) {
    borrowed_tensor *rows = cache->rows;
    cache->view = (rdl_packed_cache){
        sizeof cache->view, &cache->packed[0].view, &cache->packed[1].view,      &rows[0].view,
        &rows[1].view,      &rows[2].view,          .sink_values = &rows[3].view};
    PyObject *fields[7];
    if (!unpack(given, 7, fields)) return false;
    for (; cache->held < 2; cache->held++) {
        if (!try_borrow_packed(fields[cache->held], READ_ONLY, &cache->packed[cache->held]))
            return false;
    }
    for (int i = 0; i < 4; i++) {
        if (!try_borrow_torch(fields[2 + i], READ_ONLY, &rows[i])) return false;
    }
    return view_torch_buffer(fields[6], ON_HOST, &cache->view.sinks);
}

static void release_cache(borrowed_cache *cache) {
    while (cache->held > 0)
        release_packed(&cache->packed[--cache->held]);
}

/* Takes what borrow_cache() does, and the keys and the values to fill. Returns True. */
PyObject *core_try_decode_cache(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                Py_ssize_t count) {
    borrowed_cache cache;
    borrowed_tensor keys, values;
    cache.held = 0;
    bool done = expect_count(count, 3) && borrow_cache(arguments[0], &cache) &&
                try_borrow_torch(arguments[1], WRITABLE, &keys) &&
                try_borrow_torch(arguments[2], WRITABLE, &values);
    if (done) {
        rdl_context *context = torch_context();
        PyThreadState *state = release_interpreter(keys.bytes);
        const rdl_status status =
            rdl_packed_cache_decode(context, &cache.view, &keys.view, &values.view);
        resume_interpreter(state);
        done = succeeded(status);
    }
    release_cache(&cache);
    return done ? Py_NewRef(Py_True) : none_if_declined();
}

/* Takes the INPUTS, the position and the mask or None. */
static PyObject *run(const rdl_transformer_layer *layer, const rdl_packed_cache *packed,
                     PyObject *const *arguments) {
    borrowed_tensor inputs[INPUTS], out;
    for (int i = 0; i < INPUTS; i++) {
        if (!try_borrow_torch(arguments[i], i < KEYS ? READ_ONLY : WRITABLE, &inputs[i]))
            return NULL;
    }
    rdl_transformer_step step = {sizeof step,       &inputs[X].view,    &inputs[COS].view,
                                 &inputs[SIN].view, &inputs[KEYS].view, &inputs[VALUES].view,
                                 .out = &out.view,  .packed = packed};
    step.position = PyLong_AsLongLong(arguments[INPUTS]);
    PyObject *mask = arguments[INPUTS + 1];
    if (PyErr_Occurred() || (mask != Py_None && !view_torch_buffer(mask, ON_HOST, &step.mask)))
        return NULL;
    PyObject *result = torch_new_empty(arguments[X], step.x->rank, step.x->shape, Py_None);
    if (result && try_borrow_torch(result, FRESH, &out)) {
        rdl_context *context = torch_context();
        PyThreadState *state = PyEval_SaveThread();
        const rdl_status status = rdl_transformer_layer_run(context, layer, &step);
        resume_interpreter(state);
        if (succeeded(status)) return result;
    }
    Py_XDECREF(result);
    return NULL;
}

/* Takes what borrow_layer() and run() take, and what borrow_cache() does or None. Returns a new
 * tensor. */
PyObject *core_try_transformer_layer(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                     Py_ssize_t count) {
    borrowed_layer layer;
    layer.view = (rdl_transformer_layer){.struct_size = sizeof layer.view};
    borrowed_cache cache;
    layer.held = cache.held = 0;
    PyObject *result = NULL, *step[INPUTS + 2];
    if (expect_count(count, 3) && borrow_layer(arguments[0], &layer) &&
        unpack(arguments[1], INPUTS + 2, step) &&
        (arguments[2] == Py_None || borrow_cache(arguments[2], &cache)))
        result = run(&layer.view, cache.held ? &cache.view : NULL, step);
    release_cache(&cache);
    while (layer.held > 0)
        release_packed(&layer.weights[--layer.held]);
    return result ? result : none_if_declined();
}

/* Building, converting and storing int8 graphs. */
#include "functions.h"
#include "node.h"

#include <string.h>

static const char GRAPH_HANDLE[] = "roundel.graph";

static void free_graph_handle(PyObject *handle) {
    rdl_graph_free(PyCapsule_GetPointer(handle, GRAPH_HANDLE));
}

/* A handle that owns what a call with this status made. A callback's exception comes first. */
static PyObject *new_graph_handle(rdl_status status, rdl_graph *graph) {
    if (status != RDL_OK) return PyErr_Occurred() ? NULL : none_or_raise(status);
    PyObject *handle = PyCapsule_New(graph, GRAPH_HANDLE, free_graph_handle);
    if (!handle) rdl_graph_free(graph);
    return handle;
}

bool read_graph(PyObject *handle, rdl_graph **graph) {
    *graph = PyCapsule_GetPointer(handle, GRAPH_HANDLE);
    return *graph != NULL;
}

/* Two consecutive arguments: a graph and a node's number. */
static bool read_node(PyObject *const *arguments, rdl_node *node) {
    rdl_graph *graph = NULL;
    uint64_t index = 0;
    *node = (rdl_node){.struct_size = sizeof *node};
    return read_graph(arguments[0], &graph) &&
           read_integer(arguments[1], "a node's number", 0, INT32_MAX, &index) &&
           succeeded(rdl_graph_outline(graph, (int32_t)index, node));
}

static const char *operator_at(size_t index) { return rdl_operator_name((rdl_operator)index); }

PyObject *core_operator_names(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(arguments),
                              Py_ssize_t count) {
    return expect_count(count, 0) ? list_names(operator_at) : NULL;
}

static const char *primitive_at(size_t index) { return rdl_primitive_name((rdl_primitive)index); }

PyObject *core_primitive_names(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(arguments),
                               Py_ssize_t count) {
    return expect_count(count, 0) ? list_names(primitive_at) : NULL;
}

PyObject *core_graph_create(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(arguments),
                            Py_ssize_t count) {
    if (!expect_count(count, 0)) return NULL;
    rdl_graph *graph = NULL;
    const rdl_status status = rdl_graph_create(&graph);
    return new_graph_handle(status, graph);
}

PyObject *core_graph_add(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                         Py_ssize_t count) {
    rdl_graph *graph = NULL;
    borrowed_node node = {0};
    int32_t index = 0;
    const bool added = expect_count(count, 2) && read_graph(arguments[0], &graph) &&
                       borrow_node(arguments[1], &node) &&
                       succeeded(rdl_graph_add(graph, &node.view, &index));
    release_node(&node);
    return added ? PyLong_FromLong(index) : NULL;
}

PyObject *core_graph_size(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    rdl_graph *graph = NULL;
    int32_t size = 0;
    if (!expect_count(count, 1) || !read_graph(arguments[0], &graph) ||
        !succeeded(rdl_graph_node_count(graph, &size)))
        return NULL;
    return PyLong_FromLong(size);
}

PyObject *core_graph_node(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    rdl_node node;
    return expect_count(count, 2) && read_node(arguments, &node) ? describe_node(&node) : NULL;
}

/* Of a graph and a node's number, which have been checked. */
static PyObject *copy_weight_codes(PyObject *const *arguments, Py_ssize_t size) {
    const rdl_graph *graph = PyCapsule_GetPointer(arguments[0], GRAPH_HANDLE);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (bytes &&
        !succeeded(rdl_graph_weight_codes(graph, (int32_t)PyLong_AsLong(arguments[1]),
                                          (int8_t *)PyBytes_AsString(bytes), (size_t)size)))
        Py_CLEAR(bytes);
    return bytes;
}

PyObject *core_graph_array(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                           Py_ssize_t count) {
    rdl_node node;
    const char *name = NULL;
    uint64_t size = 0;
    if (!expect_count(count, 4) || !read_node(arguments, &node) ||
        !read_text(arguments[2], "a field's name", &name) ||
        !read_integer(arguments[3], "a size", 0, PY_SSIZE_T_MAX, &size))
        return NULL;
    if (node.bias_codes && strcmp(name, "weight_codes") == 0)
        return copy_weight_codes(arguments, (Py_ssize_t)size);
    return copy_node_array(&node, name, (Py_ssize_t)size);
}

PyObject *core_graph_prepare(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    rdl_graph *graph = NULL, *prepared = NULL;
    if (!expect_count(count, 2) || !read_graph(arguments[0], &graph)) return NULL;
    const int keep_grids = PyObject_IsTrue(arguments[1]);
    if (keep_grids < 0) return NULL;
    const rdl_graph_options options = {.struct_size = sizeof options, .keep_grids = keep_grids};
    PyThreadState *state = PyEval_SaveThread();
    const rdl_status status = rdl_graph_prepare(graph, &options, &prepared);
    resume_interpreter(state);
    return new_graph_handle(status, prepared);
}

/* An item of a tuple that has None or bytes for each node. */
static bool read_means(const rdl_graph *prepared, PyObject *all, int32_t index,
                       const float **means) {
    PyObject *item = PyTuple_GetItem(all, index);
    if (!item || item == Py_None) return item != NULL;
    rdl_node node = {.struct_size = sizeof node}, input = node;
    char *bytes = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(item, &bytes, &size) ||
        !succeeded(rdl_graph_node(prepared, index, &node)) ||
        !succeeded(rdl_graph_node(prepared, node.input_count ? node.inputs[0] : index, &input)))
        return false;
    const int64_t count = node.op == RDL_OP_CONVOLUTION ? input.shape[1] * node.window[0] *
                                                              (input.rank == 4 ? node.window[1] : 1)
                                                        : input.shape[input.rank - 1];
    *means = (const void *)bytes;
    if (size == count * (int64_t)sizeof **means) return true;
    PyErr_Format(PyExc_ValueError, "expected %lld means for node %d", (long long)count, index);
    return false;
}

PyObject *core_graph_convert(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    rdl_graph *prepared = NULL, *converted = NULL;
    int32_t nodes = 0;
    char *ranges = NULL, *precisions = NULL;
    Py_ssize_t size = 0, precisions_size = 0;
    if (!expect_count(count, 5) || !read_graph(arguments[0], &prepared) ||
        !succeeded(rdl_graph_node_count(prepared, &nodes)) ||
        PyBytes_AsStringAndSize(arguments[1], &ranges, &size) ||
        PyBytes_AsStringAndSize(arguments[2], &precisions, &precisions_size))
        return NULL;
    if ((size_t)size != (size_t)nodes * sizeof(rdl_range) ||
        (size_t)precisions_size != (size_t)nodes * sizeof(rdl_precision))
        return PyErr_Format(PyExc_ValueError,
                            "expected a range and a precision for each of %d nodes", nodes);
    const int zero_points = PyObject_IsTrue(arguments[4]);
    if (zero_points < 0) return NULL;
    const float **means = (const float **)PyMem_Calloc((size_t)nodes, sizeof *means);
    if (!means) return PyErr_NoMemory();
    int32_t read = 0;
    while (read < nodes && read_means(prepared, arguments[3], read, &means[read]))
        read++;
    rdl_status status = RDL_INVALID_ARGUMENT;
    if (read == nodes) {
        const rdl_conversion conversion = {sizeof conversion, (const void *)precisions, means,
                                           zero_points};
        PyThreadState *state = PyEval_SaveThread();
        status = rdl_graph_convert_mixed(prepared, (const void *)ranges, &conversion, &converted);
        resume_interpreter(state);
    }
    PyMem_Free((void *)means);
    return new_graph_handle(status, converted);
}

PyObject *core_graph_save(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    rdl_graph *graph = NULL;
    size_t size = 0;
    if (!expect_count(count, 1) || !read_graph(arguments[0], &graph) ||
        !succeeded(rdl_graph_save(graph, NULL, 0, &size)))
        return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!bytes) return NULL;
    char *data = PyBytes_AsString(bytes);
    PyThreadState *state = release_interpreter((Py_ssize_t)size);
    const rdl_status status = rdl_graph_save(graph, data, size, &size);
    resume_interpreter(state);
    if (!succeeded(status)) Py_CLEAR(bytes);
    return bytes;
}

PyObject *core_graph_load(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                          Py_ssize_t count) {
    char *data = NULL;
    Py_ssize_t size = 0;
    if (!expect_count(count, 1) || PyBytes_AsStringAndSize(arguments[0], &data, &size)) return NULL;
    rdl_graph *graph = NULL;
    PyThreadState *state = release_interpreter(size);
    const rdl_status status = rdl_graph_load(data, (size_t)size, &graph);
    resume_interpreter(state);
    return new_graph_handle(status, graph);
}

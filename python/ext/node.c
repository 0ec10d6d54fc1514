#include "node.h"

#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* A field of rdl_node that is one whole number, or up to `count` of them. */
typedef struct integer_field {
    const char *name;
    size_t offset, item_size;
    int count;
} integer_field;

#define ONE(field)                                                                                 \
    { #field, offsetof(rdl_node, field), sizeof((rdl_node){0}.field), 0 }
#define MANY(field, count)                                                                         \
    { #field, offsetof(rdl_node, field), sizeof *(rdl_node){0 }.field, count }

static const integer_field GIVEN[] = {
    ONE(op),
    MANY(shape, RDL_GRAPH_MAX_RANK),
    MANY(window, 2),
    MANY(stride, 2),
    MANY(dilation, 2),
    MANY(pad_before, 2),
    MANY(pad_after, 2),
    ONE(channels),
    ONE(groups),
    ONE(axis),
    ONE(start),
    ONE(stop),
    ONE(step),
    MANY(order, RDL_GRAPH_MAX_RANK),
};

static const integer_field DERIVED[] = {ONE(function), ONE(origin), ONE(leader), ONE(low),
                                        ONE(high)};

#define ARRAY(field)                                                                               \
    { #field, offsetof(rdl_node, field) }

/* The first FLOAT_ARRAY_COUNT may be given. */
static const struct {
    const char *name;
    size_t offset;
} ARRAYS[] = {ARRAY(weights),       ARRAY(bias),       ARRAY(mean),        ARRAY(variance),
              ARRAY(weight_scales), ARRAY(bias_codes), ARRAY(multipliers), ARRAY(table)};

/* Borrowed from the dict. */
static PyObject *item(PyObject *fields, const char *name) {
    PyObject *value = PyDict_GetItemString(fields, name);
    if (!value) PyErr_SetString(PyExc_KeyError, name);
    return value;
}

static bool store_integer(PyObject *object, const char *name, size_t size, char *place) {
    uint64_t value = 0;
    const bool wide = size == sizeof value;
    if (!read_integer(object, name, 0, wide ? INT64_MAX : INT32_MAX, &value)) return false;
    const uint32_t narrow = (uint32_t)value;
    memcpy(place, wide ? (const void *)&value : &narrow, size);
    return true;
}

static bool store_integers(PyObject *sequence, const integer_field *field, char *place) {
    PyObject *tuple = PySequence_Tuple(sequence);
    if (!tuple) return false;
    const Py_ssize_t count = PyTuple_Size(tuple);
    bool stored = count <= field->count;
    if (!stored)
        PyErr_Format(PyExc_ValueError, "%s has at most %d entries, not %zd", field->name,
                     field->count, count);
    for (Py_ssize_t i = 0; stored && i < count; i++, place += field->item_size)
        stored = store_integer(PyTuple_GetItem(tuple, i), field->name, field->item_size, place);
    Py_DECREF(tuple);
    return stored;
}

static bool read_integers(PyObject *fields, rdl_node *node) {
    for (const integer_field *field = GIVEN; field < GIVEN + COUNT(GIVEN); field++) {
        PyObject *value = item(fields, field->name);
        char *place = (char *)node + field->offset;
        if (!value || !(field->count ? store_integers(value, field, place)
                                     : store_integer(value, field->name, field->item_size, place)))
            return false;
    }
    node->rank = (int32_t)PySequence_Size(item(fields, "shape"));
    return node->rank >= 0;
}

static bool read_inputs(PyObject *fields, borrowed_node *node) {
    PyObject *inputs = item(fields, "inputs");
    const Py_ssize_t count = inputs ? PyTuple_Size(inputs) : -1;
    if (count < 0) return false;
    node->view.inputs = node->inputs = PyMem_Calloc((size_t)count, sizeof *node->inputs);
    if (!node->inputs) return PyErr_NoMemory() != NULL;
    node->view.input_count = (int32_t)count;
    const integer_field field = {"inputs", 0, sizeof *node->inputs, INT32_MAX};
    return store_integers(inputs, &field, (char *)node->inputs);
}

static bool read_arrays(PyObject *fields, borrowed_node *node) {
    for (int i = 0; i < FLOAT_ARRAY_COUNT; i++) {
        PyObject *array = item(fields, ARRAYS[i].name);
        if (array == Py_None) continue;
        if (!array || PyObject_GetBuffer(array, &node->arrays[i], PyBUF_SIMPLE)) return false;
        memcpy((char *)&node->view + ARRAYS[i].offset, &node->arrays[i].buf, sizeof(void *));
    }
    return true;
}

/* `user` maps the bytes of the values to those of the results. Its exception outlives the call. */
static bool call_python(void *user, float *values, size_t count) {
    const PyGILState_STATE state = PyGILState_Ensure();
    const Py_ssize_t size = (Py_ssize_t)(count * sizeof *values);
    PyObject *given = PyBytes_FromStringAndSize((const char *)values, size);
    PyObject *result = given ? PyObject_CallFunctionObjArgs(user, given, NULL) : NULL;
    const Py_ssize_t result_size = result ? PyBytes_Size(result) : -1;
    if (result_size == size) {
        memcpy(values, PyBytes_AsString(result), (size_t)size);
    } else if (result_size >= 0) {
        PyErr_Format(PyExc_ValueError, "a table's function made %zu values out of %zu",
                     (size_t)result_size / sizeof *values, count);
    }
    Py_XDECREF(result);
    Py_XDECREF(given);
    PyGILState_Release(state);
    return result_size == size;
}

static bool parse(PyObject *fields, const char *name, const char *format, void *place) {
    PyObject *value = item(fields, name);
    return value && PyArg_Parse(value, format, place);
}

static bool read_the_rest(PyObject *fields, rdl_node *node) {
    int count_padding = 0, non_negative = 0;
    PyObject *name = NULL, *grid = NULL, *evaluate = NULL;
    if (!parse(fields, "count_padding", "p", &count_padding) ||
        !parse(fields, "non_negative", "p", &non_negative) ||
        !parse(fields, "factor", "f", &node->factor) ||
        !parse(fields, "epsilon", "d", &node->epsilon) ||
        !parse(fields, "name", "U", (void *)&name) || !parse(fields, "grid", "O", (void *)&grid) ||
        !parse(fields, "evaluate", "O", (void *)&evaluate))
        return false;
    node->count_padding = count_padding;
    node->non_negative = non_negative;
    if (evaluate != Py_None) {
        node->evaluate = call_python;
        node->user = evaluate;
    }
    return (PyUnicode_GetLength(name) == 0 || read_text(name, "a node's name", &node->name)) &&
           PyArg_Parse(grid, "(fiii)", &node->grid.scale, &node->grid.zero_point, &node->grid.min,
                       &node->grid.max);
}

static bool read_formula(PyObject *fields, rdl_node *node) {
    PyObject *formula = item(fields, "formula");
    char *bytes = NULL;
    Py_ssize_t size = 0;
    if (!formula || PyBytes_AsStringAndSize(formula, &bytes, &size)) return false;
    const size_t count = (size_t)size / sizeof *node->instructions;
    node->instruction_count = count < INT32_MAX ? (int32_t)count : INT32_MAX;
    node->instructions = count ? (const void *)bytes : NULL;
    return true;
}

bool borrow_node(PyObject *fields, borrowed_node *node) {
    node->view.struct_size = sizeof node->view;
    return read_integers(fields, &node->view) && read_inputs(fields, node) &&
           read_arrays(fields, node) && read_formula(fields, &node->view) &&
           read_the_rest(fields, &node->view);
}

void release_node(borrowed_node *node) {
    PyMem_Free(node->inputs);
    for (int i = 0; i < FLOAT_ARRAY_COUNT; i++)
        PyBuffer_Release(&node->arrays[i]);
}

static PyObject *load_integer(const char *place, size_t size) {
    int64_t wide = 0;
    int32_t narrow = 0;
    memcpy(size == sizeof wide ? (void *)&wide : &narrow, place, size);
    return PyLong_FromLongLong(size == sizeof wide ? wide : narrow);
}

static PyObject *load_integers(const void *place, size_t size, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *value = load_integer((const char *)place + (size_t)i * size, size);
        if (!value || PyTuple_SetItem(tuple, i, value)) Py_CLEAR(tuple);
    }
    return tuple;
}

static bool add_integers(const rdl_node *node, const integer_field *field, size_t count,
                         PyObject *fields) {
    for (const integer_field *end = field + count; field < end; field++) {
        const char *place = (const char *)node + field->offset;
        const int length = field->count == RDL_GRAPH_MAX_RANK ? node->rank : field->count;
        PyObject *value = field->count ? load_integers(place, field->item_size, length)
                                       : load_integer(place, field->item_size);
        const bool added = value && PyDict_SetItemString(fields, field->name, value) == 0;
        Py_XDECREF(value);
        if (!added) return false;
    }
    return true;
}

PyObject *describe_node(const rdl_node *node) {
    const char *name = node->name ? node->name : "";
    const rdl_grid grid = node->grid;
    /* clang-format off */
    PyObject *fields = Py_BuildValue(
        "{sN sN sN sN sN sN sd sd s(diii) s(dd) sO}",
        "name", PyUnicode_DecodeUTF8(name, (Py_ssize_t)strlen(name), "replace"),
        "inputs", load_integers(node->inputs, sizeof *node->inputs, node->input_count),
        "fused", load_integers(node->fused, sizeof *node->fused, node->fused_count),
        "formula", PyBytes_FromStringAndSize((const char *)node->instructions,
            node->instruction_count * (Py_ssize_t)sizeof *node->instructions),
        "count_padding", PyBool_FromLong(node->count_padding),
        "non_negative", PyBool_FromLong(node->non_negative),
        "factor", (double)node->factor,
        "epsilon", node->epsilon,
        "grid", (double)grid.scale, grid.zero_point, grid.min, grid.max,
        "input_multipliers", (double)node->input_multipliers[0], (double)node->input_multipliers[1],
        "evaluate", node->evaluate == call_python ? (PyObject *)node->user : Py_None);
    /* clang-format on */
    if (fields && !(add_integers(node, GIVEN, COUNT(GIVEN), fields) &&
                    add_integers(node, DERIVED, COUNT(DERIVED), fields)))
        Py_CLEAR(fields);
    return fields;
}

PyObject *copy_node_array(const rdl_node *node, const char *name, Py_ssize_t size) {
    const char *data = NULL;
    for (size_t i = 0; i < COUNT(ARRAYS); i++) {
        if (strcmp(name, ARRAYS[i].name) == 0)
            memcpy((void *)&data, (const char *)node + ARRAYS[i].offset, sizeof data);
    }
    return data ? PyBytes_FromStringAndSize(data, size) : Py_NewRef(Py_None);
}

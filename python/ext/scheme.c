/* Parsing and describing schemes. */
#include "arguments.h"
#include "functions.h"

PyObject *core_parse_scheme(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    const char *text = NULL, *changes = NULL;
    rdl_scheme *scheme = NULL;
    if (!expect_count(count, 2) || !read_text(arguments[0], "a scheme", &text) ||
        !read_text(arguments[1], "a scheme's fields", &changes) ||
        !succeeded(rdl_scheme_parse_with(text, changes, &scheme)))
        return NULL;
    return new_scheme_handle(scheme);
}

PyObject *core_text_sets(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                         Py_ssize_t count) {
    const char *text = NULL, *key = NULL;
    bool sets = false;
    if (!expect_count(count, 2) || !read_text(arguments[0], "a scheme", &text) ||
        !read_text(arguments[1], "a key", &key) ||
        !succeeded(rdl_scheme_text_sets(text, key, &sets)))
        return NULL;
    return PyBool_FromLong(sets);
}

PyObject *core_with_rounding(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    const char *rounding = NULL;
    rdl_scheme *result = NULL;
    if (!expect_count(count, 2) || !read_scheme(arguments[0], &scheme) ||
        !read_text(arguments[1], "rounding", &rounding) ||
        !succeeded(rdl_scheme_with_rounding(scheme, rounding, &result)))
        return NULL;
    return new_scheme_handle(result);
}

static PyObject *from_text(const char *text) { return Py_BuildValue("z", text); }

static PyObject *from_scheme(const rdl_scheme *scheme) {
    return from_text(rdl_scheme_expansion(scheme));
}

static PyObject *table_of(const rdl_scheme *scheme) {
    size_t entries = 0;
    const float *table = rdl_scheme_table(scheme, &entries);
    return PyBytes_FromStringAndSize((const char *)table, (Py_ssize_t)(entries * sizeof *table));
}

/* Takes the reference to `value`, which is NULL if it could not be made. */
static bool put(PyObject *fields, const char *name, PyObject *value) {
    const bool stored = value && PyDict_SetItemString(fields, name, value) == 0;
    Py_XDECREF(value);
    return stored;
}

/* clang-format off */
#define PUT(field)                                                                                 \
    put(fields, #field, _Generic(info->field,                                                      \
        const char *: from_text,                                                                   \
        const rdl_scheme *: from_scheme,                                                           \
        bool: PyBool_FromLong,                                                                     \
        double: PyFloat_FromDouble,                                                                \
        int: PyLong_FromLong,                                                                      \
        int64_t: PyLong_FromLongLong)(info->field))
/* clang-format on */

/* Each has the same name in Fields, in roundel/_scheme.py. */
static bool put_info(PyObject *fields, const rdl_scheme_info *info) {
    return PUT(kind) && PUT(rounding) && PUT(overflow) && PUT(group) && PUT(scale) &&
           PUT(scale_format) && PUT(bits) && PUT(precision) && PUT(random_bits) &&
           PUT(bits_per_value) && PUT(max) && PUT(min) && PUT(min_positive) && PUT(min_normal) &&
           PUT(nan_code) && PUT(inf_code) && PUT(has_negative_zero) && PUT(has_zero_point) &&
           PUT(signed_codes) && PUT(group_kind) && PUT(group_axis) && PUT(group_rows) &&
           PUT(group_length) && PUT(scale_rule) && PUT(fixed_scale) && PUT(fixed_zero_point) &&
           PUT(scale_min) && PUT(reciprocal) && PUT(exact_scale) && PUT(subnormals) &&
           PUT(symmetric) && PUT(exp) && PUT(man) && PUT(bias) && PUT(fraction_bits) &&
           PUT(specials) && PUT(offset_format) && PUT(gguf_type);
}

PyObject *core_describe_scheme(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                               Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    rdl_scheme_info info = {.struct_size = sizeof info};
    if (!expect_count(count, 1) || !read_scheme(arguments[0], &scheme) ||
        !succeeded(rdl_scheme_describe(scheme, &info)))
        return NULL;
    PyObject *fields = PyDict_New();
    if (fields && !(put(fields, "text", from_text(rdl_scheme_text(scheme))) &&
                    put(fields, "expansion", from_scheme(scheme)) &&
                    put(fields, "table", table_of(scheme)) && put_info(fields, &info)))
        Py_CLEAR(fields);
    return fields;
}

PyObject *core_scheme_names(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(arguments),
                            Py_ssize_t count) {
    return expect_count(count, 0) ? list_names(rdl_scheme_name) : NULL;
}

PyObject *core_count_values(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    size_t values = 0;
    if (!expect_count(count, 1) || !read_scheme(arguments[0], &scheme) ||
        !succeeded(rdl_scheme_values(scheme, NULL, 0, &values)))
        return NULL;
    return PyLong_FromSize_t(values);
}

PyObject *core_list_values(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                           Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    Py_buffer out;
    if (!expect_count(count, 2) || !read_scheme(arguments[0], &scheme) ||
        PyObject_GetBuffer(arguments[1], &out, PyBUF_WRITABLE))
        return NULL;
    size_t values = 0;
    PyThreadState *state = release_interpreter(out.len);
    const rdl_status status =
        rdl_scheme_values(scheme, out.buf, (size_t)out.len / sizeof(double), &values);
    resume_interpreter(state);
    PyBuffer_Release(&out);
    return none_or_raise(status);
}

PyObject *core_scale_shape(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                           Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    int rank = 0;
    int scale_rank = 0;
    int64_t shape[RDL_MAX_RANK];
    int64_t scale_shape[RDL_MAX_RANK];
    if (!expect_count(count, 2) || !read_scheme(arguments[0], &scheme) ||
        !read_shape(arguments[1], &rank, shape) ||
        !succeeded(rdl_scale_shape(scheme, rank, shape, &scale_rank, scale_shape)))
        return NULL;
    return new_shape(scale_rank, scale_shape);
}

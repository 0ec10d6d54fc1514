/* Parsing and describing schemes. */
#include "arguments.h"
#include "functions.h"

PyObject *core_parse_scheme(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    const char *text = NULL;
    rdl_scheme *scheme = NULL;
    if (!expect_count(count, 1) || !read_text(arguments[0], "a scheme", &text) ||
        !succeeded(rdl_scheme_parse(text, &scheme)))
        return NULL;
    return new_scheme_handle(scheme);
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

static PyObject *as_bool(bool value) { return value ? Py_True : Py_False; }

PyObject *core_describe_scheme(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                               Py_ssize_t count) {
    const rdl_scheme *scheme = NULL;
    rdl_scheme_info info = {.struct_size = sizeof info};
    if (!expect_count(count, 1) || !read_scheme(arguments[0], &scheme) ||
        !succeeded(rdl_scheme_describe(scheme, &info)))
        return NULL;
    size_t entries = 0;
    const float *table = rdl_scheme_table(scheme, &entries);
    /* clang-format off */
    return Py_BuildValue(
        "{ss ss ss ss ss sz sz sz si si si sd sd sd sd sd sL sL sO sO sO sN}",
        "text", rdl_scheme_text(scheme),
        "expansion", rdl_scheme_expansion(scheme),
        "kind", info.kind,
        "rounding", info.rounding,
        "overflow", info.overflow,
        "group", info.group,
        "scale", info.scale,
        "scale_format", info.scale_format ? rdl_scheme_expansion(info.scale_format) : NULL,
        "bits", info.bits,
        "precision", info.precision,
        "random_bits", info.random_bits,
        "bits_per_value", info.bits_per_value,
        "max", info.max,
        "min", info.min,
        "min_positive", info.min_positive,
        "min_normal", info.min_normal,
        "nan_code", (long long)info.nan_code,
        "inf_code", (long long)info.inf_code,
        "has_negative_zero", as_bool(info.has_negative_zero),
        "has_zero_point", as_bool(info.has_zero_point),
        "signed_codes", as_bool(info.signed_codes),
        "table", PyBytes_FromStringAndSize((const char *)table, (Py_ssize_t)(entries * sizeof *table)));
    /* clang-format on */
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
    PyObject *sizes = PyTuple_New(scale_rank);
    for (int axis = 0; sizes && axis < scale_rank; axis++) {
        PyObject *size = PyLong_FromLongLong(scale_shape[axis]);
        if (!size || PyTuple_SetItem(sizes, axis, size)) Py_CLEAR(sizes);
    }
    return sizes;
}

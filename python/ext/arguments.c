#include "arguments.h"

#include <string.h>

static const char SCHEME_HANDLE[] = "roundel.scheme";

/* Work on less than this takes microseconds, while getting the lock back can take milliseconds. */
enum { LEAST_BYTES_TO_RELEASE = 16384 };

bool expect_count(Py_ssize_t given, Py_ssize_t expected) {
    if (given == expected) return true;
    PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
    return false;
}

bool read_integer(PyObject *object, const char *name, uint64_t low, uint64_t high,
                  uint64_t *value) {
    PyObject *integer = PyBool_Check(object) ? NULL : PyNumber_Index(object);
    if (!integer) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError)) return false;
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "%s must be an integer, not %.60R", name, object);
        return false;
    }
    *value = PyLong_AsUnsignedLongLong(integer);
    const bool fits = *value != UINT64_MAX || !PyErr_Occurred();
    const bool valid = fits && low <= *value && *value <= high;
    if (!valid) {
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError, "%s must be in %llu..%llu, not %.60R", name,
                     (unsigned long long)low, (unsigned long long)high, integer);
    }
    Py_DECREF(integer);
    return valid;
}

bool read_text(PyObject *object, const char *name, const char **text) {
    Py_ssize_t length = 0;
    *text = PyUnicode_AsUTF8AndSize(object, &length);
    if (!*text) return false;
    if (strlen(*text) == (size_t)length) return true;
    PyErr_Format(PyExc_ValueError, "%s must not hold a NUL character, as %.60R does", name, object);
    return false;
}

bool read_scheme(PyObject *handle, const rdl_scheme **scheme) {
    *scheme = PyCapsule_GetPointer(handle, SCHEME_HANDLE);
    return *scheme != NULL;
}

bool read_scheme_of(PyObject *object, const rdl_scheme **scheme) {
    static PyObject *name; /* Kept for the life of the process. */
    if (!name) name = PyUnicode_InternFromString("_handle");
    PyObject *handle = name ? PyObject_GetAttr(object, name) : NULL;
    const bool read = handle && read_scheme(handle, scheme);
    Py_XDECREF(handle);
    return read;
}

static void free_scheme_handle(PyObject *handle) {
    rdl_scheme_free(PyCapsule_GetPointer(handle, SCHEME_HANDLE));
}

PyObject *new_scheme_handle(rdl_scheme *scheme) {
    PyObject *handle = PyCapsule_New(scheme, SCHEME_HANDLE, free_scheme_handle);
    if (!handle) rdl_scheme_free(scheme);
    return handle;
}

bool read_shape(PyObject *sizes, int *rank, int64_t *shape) {
    const Py_ssize_t count = PyTuple_Size(sizes);
    if (count < 0) return false;
    if (count > RDL_MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "a shape has at most %d axes, not %zd", RDL_MAX_RANK, count);
        return false;
    }
    for (Py_ssize_t axis = 0; axis < count; axis++) {
        uint64_t size = 0;
        if (!read_integer(PyTuple_GetItem(sizes, axis), "a size in a shape", 0, INT64_MAX, &size))
            return false;
        shape[axis] = (int64_t)size;
    }
    *rank = (int)count;
    return true;
}

PyObject *new_shape(int rank, const int64_t *shape) {
    PyObject *sizes = PyTuple_New(rank);
    for (int axis = 0; sizes && axis < rank; axis++) {
        PyObject *size = PyLong_FromLongLong(shape[axis]);
        if (!size || PyTuple_SetItem(sizes, axis, size)) Py_CLEAR(sizes);
    }
    return sizes;
}

bool read_key(PyObject *object, const char *name, uint64_t *key) {
    return read_integer(object, name, 0, UINT64_MAX, key);
}

bool read_round_options(PyObject *const *arguments, rdl_round_options *options) {
    *options = (rdl_round_options){.struct_size = sizeof *options};
    return read_key(arguments[0], "seed", &options->seed) &&
           read_key(arguments[1], "stream", &options->stream) &&
           read_key(arguments[2], "offset", &options->offset);
}

/* Written and read with the interpreter's lock held. */
static const char *declined_because = "";

void note_decline(const char *reason) { declined_because = reason; }

bool raise_if_declined(void) {
    if (!PyErr_Occurred()) PyErr_Format(PyExc_BufferError, "this tensor %s", declined_because);
    return false;
}

PyObject *none_if_declined(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

bool succeeded(rdl_status status) {
    if (status == RDL_OK) return true;
    if (status == RDL_INTERRUPTED) return false; /* A signal's handler has raised. */
    PyObject *kind = status == RDL_OUT_OF_MEMORY ? PyExc_MemoryError
                     : status == RDL_DEVICE_ERROR || status == RDL_DEVICE_UNSUPPORTED
                         ? PyExc_RuntimeError
                         : PyExc_ValueError;
    /* Through %s, a quotation that was cut inside a UTF-8 sequence still decodes. */
    PyErr_Format(kind, "%s", rdl_last_error());
    return false;
}

PyObject *none_or_raise(rdl_status status) { return succeeded(status) ? Py_NewRef(Py_None) : NULL; }

PyObject *list_names(const char *(*name_at)(size_t)) {
    PyObject *names = PyList_New(0);
    for (size_t index = 0; names && name_at(index); index++) {
        PyObject *name = PyUnicode_FromString(name_at(index));
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

PyThreadState *release_interpreter(Py_ssize_t bytes) {
    return bytes < LEAST_BYTES_TO_RELEASE ? NULL : PyEval_SaveThread();
}

void resume_interpreter(PyThreadState *state) {
    if (state) PyEval_RestoreThread(state);
}

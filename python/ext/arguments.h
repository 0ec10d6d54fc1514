/* Turning Python arguments into the library's, and its statuses into exceptions. Every function
 * here that returns bool has set an exception when it returns false, except for decline(). */
#ifndef RDL_PYTHON_ARGUMENTS_H
#define RDL_PYTHON_ARGUMENTS_H

#include <Python.h>
#include <roundel/roundel.h>

bool expect_count(Py_ssize_t given, Py_ssize_t expected);

/* An integer in low..high; `name` is for the message. */
bool read_integer(PyObject *object, const char *name, uint64_t low, uint64_t high, uint64_t *value);

/* The UTF-8 text of a str, valid while the str lives. */
bool read_text(PyObject *object, const char *name, const char **text);

/* The scheme inside a handle, valid while the handle lives. */
bool read_scheme(PyObject *handle, const rdl_scheme **scheme);

/* The same for a roundel.Scheme. */
bool read_scheme_of(PyObject *object, const rdl_scheme **scheme);

/* A tuple of sizes. `shape` has room for RDL_MAX_RANK. */
bool read_shape(PyObject *sizes, int *rank, int64_t *shape);
PyObject *new_shape(int rank, const int64_t *shape);
bool read_key(PyObject *object, const char *name, uint64_t *key); /* A seed, stream or offset. */

/* Three consecutive arguments: seed, stream and offset. */
bool read_round_options(PyObject *const *arguments, rdl_round_options *options);

void note_decline(const char *reason);

/* A function that cannot take a tensor as it is returns this false, with no exception set. Its
 * caller ends with one of the next two. `reason` is a literal that follows "this tensor". */
static inline bool decline(const char *reason) {
    note_decline(reason);
    return false;
}

/* After a failure: false, with a BufferError if the failure was a decline(). */
bool raise_if_declined(void);

/* After a failure: None if it was a decline(), and else NULL. */
PyObject *none_if_declined(void);

bool succeeded(rdl_status status);

/* None, or NULL with the exception that `status` stands for. */
PyObject *none_or_raise(rdl_status status);

/* A handle that owns `scheme`, which is freed if there is no memory for the handle. */
PyObject *new_scheme_handle(rdl_scheme *scheme);

/* A list of name_at(0), name_at(1) and so on, up to the first NULL. */
PyObject *list_names(const char *(*name_at)(size_t));

/* Lets other Python threads run, unless `bytes` of work is too little to pay for the handover. */
PyThreadState *release_interpreter(Py_ssize_t bytes);
void resume_interpreter(PyThreadState *state);

#endif

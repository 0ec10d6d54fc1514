/* The one place where a Python object becomes an rdl_tensor. */
#ifndef RDL_PYTHON_TENSOR_H
#define RDL_PYTHON_TENSOR_H

#include "arguments.h"

/* FRESH is for writing a dense tensor that has just been allocated. A large one gets huge pages. */
typedef enum access_mode { READ_ONLY, WRITABLE, FRESH } access_mode;

/* Keeps an array's memory in place until it is released; as in torch's own operators, nothing keeps
 * another thread from resizing a torch tensor. It points into itself: do not copy. */
typedef struct borrowed_tensor {
    rdl_tensor view;
    rdl_context *context; /* Where work on it runs: on torch's threads for a torch tensor. */
    Py_ssize_t bytes;
    Py_buffer buffer;
    int64_t shape[RDL_MAX_RANK];
    int64_t strides[RDL_MAX_RANK];
} borrowed_tensor;

/* `dtype` is an rdl_dtype, passed beside the object because a buffer's format cannot say bfloat16.
 * A torch tensor knows its own, so None will do. On failure an exception is set and there is
 * nothing to release. */
bool borrow_tensor(PyObject *object, PyObject *dtype, access_mode access, borrowed_tensor *tensor);

/* The same for a torch tensor, which needs no release, and leaves `context` unset. It declines what
 * cannot be used as it is. */
bool try_borrow_torch(PyObject *object, access_mode access, borrowed_tensor *tensor);

void release_tensor(borrowed_tensor *tensor);

Py_ssize_t item_size_of(rdl_dtype dtype);

#endif

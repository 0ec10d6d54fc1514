/* The one place where a Python object becomes an rdl_quantized. Each arrives as a tuple: scheme,
 * layout, shape and the four buffers, which are arrays, dense torch tensors or None. */
#ifndef RDL_PYTHON_PACKED_H
#define RDL_PYTHON_PACKED_H

#include "tensor.h"

enum { BUFFER_COUNT = 4 };

/* Like borrowed_tensor, it points into itself. */
typedef struct borrowed_packed {
    rdl_quantized view;
    int64_t shape[RDL_MAX_RANK];
    Py_buffer buffers[BUFFER_COUNT];
} borrowed_packed;

/* Fills in all but the buffers, from the three objects: scheme, layout and shape. */
bool read_description(PyObject *const *objects, borrowed_packed *packed);

/* The bytes of an array or a dense torch tensor. `held` is zeroed, and is to be released. */
bool borrow_bytes(PyObject *object, access_mode access, Py_buffer *held, rdl_buffer *bytes);

/* On failure an exception is set and there is nothing to release. */
bool borrow_packed(PyObject *tuple, access_mode access, borrowed_packed *packed);

void release_packed(borrowed_packed *packed);

#endif

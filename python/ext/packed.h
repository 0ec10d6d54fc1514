/* The one place where a Python object becomes an rdl_quantized. Each arrives as a Packed
 * (roundel/_storage.py): scheme, layout, shape, and for each part an array, a dense torch tensor or
 * None. */
#ifndef RDL_PYTHON_PACKED_H
#define RDL_PYTHON_PACKED_H

#include "tensor.h"

/* Packed has its parts in the order of rdl_part. */
enum { DESCRIPTION_COUNT = 3, PART_COUNT = RDL_PART_OUTER_OFFSETS + 1 };

static inline rdl_buffer *part_of(rdl_quantized *view, int part) {
    return rdl_quantized_buffer(view, (rdl_part)part);
}

/* Like borrowed_tensor, it points into itself. */
typedef struct borrowed_packed {
    rdl_quantized view;
    int64_t shape[RDL_MAX_RANK];
    Py_buffer buffers[PART_COUNT];
} borrowed_packed;

/* Fills in all but the buffers, from the three objects: scheme, layout and shape. */
bool read_description(PyObject *const *objects, borrowed_packed *packed);

/* The same from a Packed. `parts` gets its PART_COUNT other fields, as borrowed references. */
bool read_packed(PyObject *tuple, borrowed_packed *packed, PyObject **parts);

/* The bytes of an array or a dense torch tensor. `held` is zeroed, and is to be released. */
bool borrow_bytes(PyObject *object, access_mode access, Py_buffer *held, rdl_buffer *bytes);

/* On failure an exception is set and there is nothing to release. */
bool borrow_packed(PyObject *tuple, access_mode access, borrowed_packed *packed);

/* The same, but it declines buffers that cannot be used as they are. */
bool try_borrow_packed(PyObject *tuple, access_mode access, borrowed_packed *packed);

void release_packed(borrowed_packed *packed);

#endif

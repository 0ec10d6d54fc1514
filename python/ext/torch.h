/* Torch's tensors and threads, found at run time: the extension is not linked to torch. */
#ifndef RDL_PYTHON_TORCH_H
#define RDL_PYTHON_TORCH_H

#include "tensor.h"

/* A device is this or the index of a CUDA device, as Tensor.get_device() gives it. */
enum { ON_HOST = -1 };

/* False for everything until attach_torch has been called. */
bool is_torch_tensor(PyObject *object);

/* Runs work on as many of torch's threads as it uses now. NULL if torch does not lend them. */
rdl_context *torch_context(void);

/* What torch.randint(2**62, ()) gives, for an eager call. It may decline. */
bool torch_draw_seed(uint64_t *seed);

/* torch.empty_like(like) of the tensor that `view` views, and like.new_empty(*shape, dtype=dtype)
 * for a rank of 1 or more. */
PyObject *torch_empty_like(PyObject *like, const rdl_tensor *view);
PyObject *torch_new_empty(PyObject *like, int rank, const int64_t *shape, PyObject *dtype);

/* DLPack cannot say that a tensor is lazily negated, or is a view of a storage that is lazily zero
 * or was freed, and torch describes one without complaint. Declines those. */
bool check_holds_values(PyObject *object, const rdl_tensor *view, Py_ssize_t item_size);

/* Fills in `tensor`, all but its buffer and context. Declines unless the object is strided floats
 * in that device's memory. */
bool view_torch_tensor(PyObject *object, int device, borrowed_tensor *tensor);

/* Whether a view with some values is row-major, with `step` as its least stride. */
bool is_dense(const rdl_tensor *view, int64_t step);

/* The memory of a dense torch tensor of `size` one-byte values on the host, or NULL and an
 * exception. `size` is not 0. */
uint8_t *view_torch_bytes(PyObject *object, Py_ssize_t size);

/* The memory of a dense torch tensor of any dtype on that device, or else it declines. */
bool view_torch_buffer(PyObject *object, int device, rdl_buffer *buffer);

#endif

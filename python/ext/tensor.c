#include "tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include "functions.h"
#include "torch.h"

/* Fresh memory costs a fault for each page; from here on, huge pages save most of them. */
enum { LEAST_BYTES_FOR_HUGE_PAGES = 4 << 20 };

static const Py_ssize_t ITEM_SIZES[] = {
    [RDL_FLOAT32] = 4, [RDL_FLOAT64] = 8, [RDL_FLOAT16] = 2, [RDL_BFLOAT16] = 2};

Py_ssize_t item_size_of(rdl_dtype dtype) { return ITEM_SIZES[dtype]; }

/* A refusal only costs speed, so it is not reported. */
static void advise_huge_pages(const borrowed_tensor *tensor) {
    if (tensor->bytes < LEAST_BYTES_FOR_HUGE_PAGES) return;
#ifdef MADV_HUGEPAGE
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t skipped = (page - (uintptr_t)tensor->view.data % page) % page;
    const size_t whole_pages = ((size_t)tensor->bytes - skipped) / page;
    madvise((char *)tensor->view.data + skipped, whole_pages * page, MADV_HUGEPAGE);
#endif
}

bool try_borrow_torch(PyObject *object, access_mode access, borrowed_tensor *tensor) {
    tensor->buffer.obj = NULL;
    if (!is_torch_tensor(object)) return decline("is not torch's");
    if (!view_torch_tensor(object, ON_HOST, tensor)) return false;
    if (access != FRESH)
        return check_holds_values(object, &tensor->view, ITEM_SIZES[tensor->view.dtype]);
    advise_huge_pages(tensor);
    return true;
}

static bool borrow_from_torch(PyObject *object, PyObject *dtype, access_mode access,
                              borrowed_tensor *tensor) {
    uint64_t code = 0;
    if (!try_borrow_torch(object, access, tensor)) return raise_if_declined();
    tensor->context = torch_context();
    if (dtype == Py_None) return true;
    if (!read_integer(dtype, "a dtype code", 0, RDL_BFLOAT16, &code)) return false;
    if (code == tensor->view.dtype) return true;
    PyErr_Format(PyExc_TypeError, "expected dtype code %d, got %d", (int)code,
                 (int)tensor->view.dtype);
    return false;
}

bool borrow_tensor(PyObject *object, PyObject *dtype, access_mode access, borrowed_tensor *tensor) {
    if (is_torch_tensor(object)) return borrow_from_torch(object, dtype, access, tensor);
    uint64_t code = 0;
    if (!read_integer(dtype, "a dtype code", 0, RDL_BFLOAT16, &code)) return false;

    /* NumPy exports any dtype, bfloat16 included, as long as nobody asks for the format. */
    Py_buffer *buffer = &tensor->buffer;
    if (PyObject_GetBuffer(object, buffer, access == READ_ONLY ? PyBUF_STRIDED_RO : PyBUF_STRIDED))
        return false;
    if (buffer->itemsize != ITEM_SIZES[code] || buffer->ndim > RDL_MAX_RANK) {
        PyErr_Format(PyExc_ValueError,
                     "expected %zd-byte values on at most %d axes, got %zd-byte values on %d",
                     ITEM_SIZES[code], RDL_MAX_RANK, buffer->itemsize, buffer->ndim);
        PyBuffer_Release(buffer);
        return false;
    }
    for (int axis = 0; axis < buffer->ndim; axis++) {
        tensor->shape[axis] = buffer->shape[axis];
        if (buffer->strides) tensor->strides[axis] = buffer->strides[axis];
    }
    tensor->context = NULL;
    tensor->bytes = buffer->len;
    tensor->view = (rdl_tensor){.data = buffer->buf,
                                .dtype = (rdl_dtype)code,
                                .rank = buffer->ndim,
                                .shape = tensor->shape,
                                .strides = buffer->strides ? tensor->strides : NULL};
    return true;
}

void release_tensor(borrowed_tensor *tensor) { PyBuffer_Release(&tensor->buffer); }

/* The shape and dtype code of a torch tensor that can be read as it is, and else None. */
PyObject *core_describe_tensor(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                               Py_ssize_t count) {
    borrowed_tensor tensor;
    if (!expect_count(count, 1)) return NULL;
    if (!try_borrow_torch(arguments[0], READ_ONLY, &tensor)) return none_if_declined();
    PyObject *shape = new_shape(tensor.view.rank, tensor.shape);
    return shape ? Py_BuildValue("Ni", shape, (int)tensor.view.dtype) : NULL;
}

#include "packed.h"

#include "torch.h"

bool read_description(PyObject *const *objects, borrowed_packed *packed) {
    uint64_t layout = 0;
    rdl_quantized *view = &packed->view;
    *view = (rdl_quantized){.struct_size = sizeof *view, .shape = packed->shape};
    if (!read_scheme(objects[0], &view->scheme) ||
        !read_integer(objects[1], "a layout code", 0, RDL_LAYOUT_BITSANDBYTES, &layout))
        return false;
    view->layout = (rdl_layout)layout;
    return read_shape(objects[2], &view->rank, packed->shape);
}

void release_packed(borrowed_packed *packed) {
    for (int index = 0; index < BUFFER_COUNT; index++)
        PyBuffer_Release(&packed->buffers[index]);
}

bool borrow_bytes(PyObject *object, access_mode access, Py_buffer *held, rdl_buffer *bytes) {
    if (is_torch_tensor(object)) return view_torch_buffer(object, ON_HOST, bytes);
    if (PyObject_GetBuffer(object, held, access == READ_ONLY ? PyBUF_SIMPLE : PyBUF_WRITABLE))
        return false;
    *bytes = (rdl_buffer){.data = held->buf, .size = (size_t)held->len};
    return true;
}

bool borrow_packed(PyObject *tuple, access_mode access, borrowed_packed *packed) {
    PyObject *description[3];
    PyObject *objects[BUFFER_COUNT];
    if (!PyArg_ParseTuple(tuple, "OOOOOOO", &description[0], &description[1], &description[2],
                          &objects[0], &objects[1], &objects[2], &objects[3]) ||
        !read_description(description, packed))
        return false;

    rdl_buffer *const targets[BUFFER_COUNT] = {&packed->view.codes, &packed->view.scales,
                                               &packed->view.zero_points,
                                               &packed->view.outer_scales};
    for (int index = 0; index < BUFFER_COUNT; index++)
        packed->buffers[index].obj = NULL;
    for (int index = 0; index < BUFFER_COUNT; index++) {
        if (objects[index] != Py_None &&
            !borrow_bytes(objects[index], access, &packed->buffers[index], targets[index])) {
            release_packed(packed);
            return false;
        }
    }
    return true;
}

#include "packed.h"

#include "torch.h"

static bool read_layout(PyObject *name, rdl_layout *layout) {
    static const char *const names[] = {[RDL_LAYOUT_NATIVE] = "native",
                                        [RDL_LAYOUT_GGUF] = "gguf",
                                        [RDL_LAYOUT_BITSANDBYTES] = "bitsandbytes",
                                        [RDL_LAYOUT_PREPARED] = "prepared"};
    for (size_t index = 0; PyUnicode_Check(name) && index < sizeof names / sizeof *names; index++) {
        *layout = (rdl_layout)index;
        if (PyUnicode_CompareWithASCIIString(name, names[index]) == 0) return true;
    }
    PyErr_Format(PyExc_ValueError,
                 "layout must be 'native', 'gguf', 'bitsandbytes' or 'prepared', not %.60R", name);
    return false;
}

bool read_description(PyObject *const *objects, borrowed_packed *packed) {
    rdl_quantized *view = &packed->view;
    *view = (rdl_quantized){.struct_size = sizeof *view, .shape = packed->shape};
    return read_scheme_of(objects[0], &view->scheme) && read_layout(objects[1], &view->layout) &&
           read_shape(objects[2], &view->rank, packed->shape);
}

bool read_packed(PyObject *tuple, borrowed_packed *packed, PyObject **parts) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0 || !expect_count(count, DESCRIPTION_COUNT + PART_COUNT)) return false;
    PyObject *description[DESCRIPTION_COUNT];
    for (int index = 0; index < DESCRIPTION_COUNT; index++)
        description[index] = PyTuple_GetItem(tuple, index);
    for (int part = 0; part < PART_COUNT; part++)
        parts[part] = PyTuple_GetItem(tuple, DESCRIPTION_COUNT + part);
    return read_description(description, packed);
}

void release_packed(borrowed_packed *packed) {
    for (int index = 0; index < PART_COUNT; index++)
        PyBuffer_Release(&packed->buffers[index]);
}

static bool try_borrow_bytes(PyObject *object, access_mode access, Py_buffer *held,
                             rdl_buffer *bytes) {
    if (is_torch_tensor(object)) return view_torch_buffer(object, ON_HOST, bytes);
    if (PyObject_GetBuffer(object, held, PyBUF_SIMPLE)) return false;
    if (access != READ_ONLY && held->readonly) return decline("is read-only");
    *bytes = (rdl_buffer){.data = held->buf, .size = (size_t)held->len};
    return true;
}

bool borrow_bytes(PyObject *object, access_mode access, Py_buffer *held, rdl_buffer *bytes) {
    return try_borrow_bytes(object, access, held, bytes) || raise_if_declined();
}

bool try_borrow_packed(PyObject *tuple, access_mode access, borrowed_packed *packed) {
    PyObject *objects[PART_COUNT];
    if (!read_packed(tuple, packed, objects)) return false;
    for (int index = 0; index < PART_COUNT; index++)
        packed->buffers[index].obj = NULL;
    for (int index = 0; index < PART_COUNT; index++) {
        if (objects[index] != Py_None &&
            !try_borrow_bytes(objects[index], access, &packed->buffers[index],
                              part_of(&packed->view, index))) {
            release_packed(packed);
            return false;
        }
    }
    return true;
}

bool borrow_packed(PyObject *tuple, access_mode access, borrowed_packed *packed) {
    return try_borrow_packed(tuple, access, packed) || raise_if_declined();
}

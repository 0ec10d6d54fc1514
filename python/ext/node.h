/* The one place where a dict of fields becomes an rdl_node, and back. */
#ifndef RDL_PYTHON_NODE_H
#define RDL_PYTHON_NODE_H

#include "arguments.h"

enum { FLOAT_ARRAY_COUNT = 5 };

/* Starts zeroed, and is to be released even if borrowing fails. */
typedef struct borrowed_node {
    rdl_node view;
    int32_t *inputs;
    Py_buffer arrays[FLOAT_ARRAY_COUNT];
} borrowed_node;

/* The caller vouches for the sizes of the arrays, and keeps `evaluate` alive. */
bool borrow_node(PyObject *fields, borrowed_node *node);
void release_node(borrowed_node *node);

/* A dict of all but the arrays. */
PyObject *describe_node(const rdl_node *node);

/* A copy of the first `size` bytes of the array of this name, or None if the node has none. */
PyObject *copy_node_array(const rdl_node *node, const char *name, Py_ssize_t size);

/* The graph inside a handle, valid while the handle lives. */
bool read_graph(PyObject *handle, rdl_graph **graph);

#endif

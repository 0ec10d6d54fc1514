/* Python's side of rdl_cuda_call. Device memory arrives as addresses, which roundel._bridge.cuda
 * vouches for. */
#ifndef RDL_PYTHON_CUDA_H
#define RDL_PYTHON_CUDA_H

#include "arguments.h"

/* A converter for PyArg_ParseTuple's O&, from an int to the pointer at `target`. */
int read_address(PyObject *object, void *target);

/* A tuple: the device's index, the stream, the workspace and its size, and the seed's address. */
bool read_cuda_call(PyObject *tuple, rdl_cuda_call *call);

#endif

/* The functions of roundel._core. roundel/_core.pyi gives their Python signatures. */
#ifndef RDL_PYTHON_FUNCTIONS_H
#define RDL_PYTHON_FUNCTIONS_H

#include <Python.h>

typedef PyObject *core_function(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* context.c */
core_function core_version, core_backend, core_backends, core_set_num_threads, core_get_num_threads;

/* scheme.c */
core_function core_parse_scheme, core_with_rounding, core_describe_scheme, core_scheme_names,
    core_count_values, core_list_values, core_scale_shape;

/* torch.c */
core_function core_attach_torch;

/* round.c */
core_function core_round, core_advise_huge_pages, core_compare, core_mean;

/* quantized.c */
core_function core_buffer_sizes, core_quantize, core_dequantize, core_dequantize_rows,
    core_convert_layout, core_unpack, core_pack;

/* matmul.c */
core_function core_matmul, core_rounded_matmul;

/* optimizer.c */
core_function core_optimizer_step;

#endif

/* The functions of roundel._core. roundel/_core.pyi gives their Python signatures. */
#ifndef RDL_PYTHON_FUNCTIONS_H
#define RDL_PYTHON_FUNCTIONS_H

#include <Python.h>

typedef PyObject *core_function(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* context.c */
core_function core_version, core_backend, core_backends, core_set_num_threads, core_get_num_threads;

/* selftest.c */
core_function core_selftest;

/* scheme.c */
core_function core_parse_scheme, core_text_sets, core_with_rounding, core_describe_scheme,
    core_scheme_names, core_count_values, core_list_values, core_scale_shape;

/* tensor.c */
core_function core_describe_tensor;

/* torch.c */
core_function core_attach_torch;
core_function core_try_draw;

/* round.c */
core_function core_round, core_compare, core_mean;

/* quantized.c */
core_function core_buffer_sizes, core_quantize, core_dequantize, core_dequantize_add,
    core_dequantize_rows, core_convert_layout, core_is_worth_preparing, core_unpack, core_pack;

/* direct.c */
core_function core_try_round, core_try_quantize, core_try_dequantize, core_try_linear;

/* experts.c */
core_function core_try_grouped_linear;

/* fit.c */
core_function core_fit;

/* transformer.c */
core_function core_try_transformer_layer, core_try_decode_cache;

/* cuda.c */
core_function core_cuda_device_count, core_cuda_prepare, core_cuda_workspace_size, core_can_refuse,
    core_cuda_round, core_cuda_quantize, core_cuda_dequantize;

/* matmul.c */
core_function core_matmul, core_rounded_matmul;

/* optimizer.c */
core_function core_optimizer_step, core_optimizer_measure, core_cuda_optimizer_step;

/* graph.c */
core_function core_operator_names, core_primitive_names, core_graph_create, core_graph_add,
    core_graph_size, core_graph_node, core_graph_array, core_graph_prepare, core_graph_convert,
    core_graph_save, core_graph_load;

/* runner.c */
core_function core_runner_threads, core_runner_create, core_runner_run;

/* observer.c */
core_function core_observer_methods, core_observer_create, core_observer_observe,
    core_observer_range, core_observer_merge, core_observer_save, core_observer_load;

#endif

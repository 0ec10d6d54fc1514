#include "functions.h"
#include "signals.h"

/* The cast through void (*)(void) is how C says that the change of signature is meant. */
#define FUNCTION(name)                                                                             \
    { #name, (PyCFunction)(void (*)(void))core_##name, METH_FASTCALL, NULL }

static PyMethodDef functions[] = {
    FUNCTION(version),
    FUNCTION(backend),
    FUNCTION(backends),
    FUNCTION(selftest),
    FUNCTION(set_num_threads),
    FUNCTION(get_num_threads),
    FUNCTION(parse_scheme),
    FUNCTION(text_sets),
    FUNCTION(with_rounding),
    FUNCTION(describe_scheme),
    FUNCTION(scheme_names),
    FUNCTION(count_values),
    FUNCTION(list_values),
    FUNCTION(scale_shape),
    FUNCTION(round),
    FUNCTION(compare),
    FUNCTION(buffer_sizes),
    FUNCTION(quantize),
    FUNCTION(fit),
    FUNCTION(dequantize),
    FUNCTION(dequantize_add),
    FUNCTION(dequantize_rows),
    FUNCTION(convert_layout),
    FUNCTION(is_worth_preparing),
    FUNCTION(unpack),
    FUNCTION(pack),
    FUNCTION(attach_torch),
    FUNCTION(describe_tensor),
    FUNCTION(try_draw),
    FUNCTION(try_round),
    FUNCTION(try_quantize),
    FUNCTION(try_dequantize),
    FUNCTION(try_linear),
    FUNCTION(try_grouped_linear),
    FUNCTION(try_transformer_layer),
    FUNCTION(try_decode_cache),
    FUNCTION(cuda_device_count),
    FUNCTION(cuda_prepare),
    FUNCTION(cuda_workspace_size),
    FUNCTION(can_refuse),
    FUNCTION(cuda_round),
    FUNCTION(cuda_quantize),
    FUNCTION(cuda_dequantize),
    FUNCTION(matmul),
    FUNCTION(rounded_matmul),
    FUNCTION(optimizer_step),
    FUNCTION(optimizer_measure),
    FUNCTION(cuda_optimizer_step),
    FUNCTION(mean),
    FUNCTION(operator_names),
    FUNCTION(primitive_names),
    FUNCTION(graph_create),
    FUNCTION(graph_add),
    FUNCTION(graph_size),
    FUNCTION(graph_node),
    FUNCTION(graph_array),
    FUNCTION(graph_prepare),
    FUNCTION(graph_convert),
    FUNCTION(graph_save),
    FUNCTION(graph_load),
    FUNCTION(runner_threads),
    FUNCTION(runner_create),
    FUNCTION(runner_run),
    FUNCTION(observer_methods),
    FUNCTION(observer_create),
    FUNCTION(observer_observe),
    FUNCTION(observer_range),
    FUNCTION(observer_merge),
    FUNCTION(observer_save),
    FUNCTION(observer_load),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, __extension__(void *) watch_signals}, {0, NULL}};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "roundel._core",
    .m_doc = "The C library, call for call. Private to the roundel package.",
    .m_methods = functions,
    .m_slots = slots,
};

/* NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): Python's choice. */
PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }

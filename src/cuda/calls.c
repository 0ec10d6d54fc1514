/* rdl_cuda_round, rdl_cuda_quantize and rdl_cuda_dequantize: their checks. */
#include "cuda/calls.h"

#include "core/float_env.h"
#include "core/status.h"
#include "cuda/transform.h"

rdl_status rdl_cuda_check_tensor(const char *name, const rdl_view *view) {
    if (view->dtype == RDL_FLOAT64)
        return RDL_INVALID("%s is float64; on a GPU it must be float32, float16 or bfloat16", name);
    if (view->count == 0 || (view->dense && (uintptr_t)view->data % (uintptr_t)view->size == 0))
        return RDL_OK;
    return RDL_INVALID("%s is strided or misaligned; on a GPU it must be dense, row-major and "
                       "aligned to its values",
                       name);
}

rdl_status rdl_cuda_read_call(const rdl_cuda_call *given, size_t needed, rdl_cuda_call *call) {
    const rdl_status status = rdl_read_struct("rdl_cuda_call", given, call, sizeof *call);
    if (status != RDL_OK) return status;
    if ((uintptr_t)call->seed % sizeof *call->seed != 0)
        return RDL_INVALID("seed must be aligned to 8 bytes");
    if (needed == 0 ||
        (call->workspace && call->workspace_size >= needed && (uintptr_t)call->workspace % 64 == 0))
        return RDL_OK;
    return RDL_INVALID("the workspace has %zu bytes at %p; it needs %zu, aligned to 64",
                       call->workspace_size, call->workspace, needed);
}

rdl_status rdl_cuda_workspace_size(const rdl_scheme *scheme, int rank, const int64_t *shape,
                                   size_t *size) {
    if (!scheme || !size) return RDL_INVALID("scheme and size must not be NULL");
    rdl_cuda_transform transform = {scheme, .shape = {rank, shape}};
    const rdl_status status = rdl_shape_count("the tensor", transform.shape, &transform.count);
    return status == RDL_OK ? rdl_cuda_transform_size(&transform, size) : status;
}

bool rdl_scheme_can_refuse(const rdl_scheme *scheme) {
    bool nan = false, infinity = false;
    if (scheme) rdl_scheme_refusals(scheme, &nan, &infinity);
    return nan || infinity;
}

/* `x` or `out` is NULL where the other side is the storage. */
static rdl_status run(const rdl_cuda_call *call, const rdl_round_call *checked, const rdl_view *x,
                      const rdl_view *out, int64_t *refused) {
    const rdl_view *tensor = x ? x : out;
    const rdl_storage *storage = x && out ? NULL : &checked->storage;
    const rdl_cuda_transform transform = {checked->scheme,
                                          tensor->dtype,
                                          tensor->shape,
                                          tensor->count,
                                          x ? x->data : NULL,
                                          out ? out->data : NULL,
                                          !out,
                                          !x,
                                          storage,
                                          checked->options,
                                          refused};
    if (storage && storage->planes[RDL_PART_CODES].kind == RDL_PLANE_BLOCKS)
        return RDL_INVALID(
            "the gguf layout is not implemented on a GPU; convert it to the native one");
    if (storage && storage->planes[RDL_PART_CODES].kind == RDL_PLANE_PANELS)
        return RDL_INVALID(
            "the prepared layout is for the processor; convert it to the native one");
    if (checked->options.keep_scales) return RDL_INVALID("keep_scales is not implemented on a GPU");
    if (!out && rdl_scheme_can_refuse(checked->scheme) &&
        (!refused || (uintptr_t)refused % sizeof *refused != 0)) {
        return RDL_INVALID(
            "%.200s cannot store every value, so refused must point to 8 aligned bytes",
            checked->scheme->text);
    }
    size_t needed = 0;
    rdl_cuda_queue queue = {0};
    rdl_status status = x ? rdl_cuda_check_tensor("x", x) : RDL_OK;
    if (status == RDL_OK && out) status = rdl_cuda_check_tensor("out", out);
    if (status == RDL_OK) status = rdl_cuda_transform_size(&transform, &needed);
    if (status == RDL_OK) status = rdl_cuda_read_call(call, needed, &queue.call);
    if (status != RDL_OK || (out && out->count == 0)) return status;
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    status = rdl_cuda_open(&queue);
    if (status == RDL_OK) {
        rdl_cuda_transform_run(&queue, &transform);
        status = rdl_cuda_close(&queue);
    }
    rdl_float_env_leave(&saved);
    return status;
}

rdl_status rdl_cuda_round(const rdl_cuda_call *call, const rdl_scheme *scheme, const rdl_tensor *x,
                          const rdl_tensor *out, const rdl_round_options *options) {
    rdl_round_call checked;
    const rdl_status status = rdl_check_round(scheme, x, out, options, &checked);
    return status == RDL_OK ? run(call, &checked, &checked.x, &checked.out, NULL) : status;
}

rdl_status rdl_cuda_quantize(const rdl_cuda_call *call, const rdl_tensor *x,
                             const rdl_quantized *quantized, const rdl_round_options *options,
                             int64_t *refused) {
    rdl_round_call checked;
    const rdl_status status = rdl_check_quantize(x, quantized, options, &checked);
    return status == RDL_OK ? run(call, &checked, &checked.x, NULL, refused) : status;
}

rdl_status rdl_cuda_dequantize(const rdl_cuda_call *call, const rdl_quantized *quantized,
                               const rdl_tensor *out) {
    rdl_round_call checked;
    const rdl_status status = rdl_check_dequantize(quantized, out, &checked);
    return status == RDL_OK ? run(call, &checked, NULL, &checked.out, NULL) : status;
}

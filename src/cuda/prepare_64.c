#define LANE_BITS 64
#include "lanes/scalar.h"

#include "cuda/prepare.h"
#include "kernels/scale/scale.h"

unsigned rdl_cuda_prepare_span64(const rdl_span *span, bool decoding, rdl_cuda_constants *out) {
    return prepare_span(span, decoding, out);
}

void rdl_cuda_prepare_scales(const rdl_scheme *scheme, rdl_dtype dtype, rdl_cuda_constants *out) {
    scale_state state = {0};
    _Static_assert(sizeof state <= sizeof *out, "rdl_cuda_constants is too small");
    scale_state_prepare(&state, &(rdl_scale_batch){.scheme = scheme, .dtype = dtype});
    memcpy(out, &state, sizeof state);
}

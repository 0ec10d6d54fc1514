/* The host works out a span's constants, so that a kernel finds them in its arguments. */
#ifndef RDL_CUDA_PREPARE_H
#define RDL_CUDA_PREPARE_H

#include "cuda/jobs.h"
#include "kernels/cast/span.h"

static unsigned prepare_span(const rdl_span *span, bool decoding, rdl_cuda_constants *out) {
    span_constants constants = {0};
    _Static_assert(sizeof constants <= sizeof *out, "rdl_cuda_constants is too small");
    const unsigned flags =
        span_prepare(&constants, span, decoding ? SPAN_DECODE : SPAN_ROUND).flags;
    memcpy(out, &constants, sizeof constants);
    return flags & ~(unsigned)FINE_SCALES;
}

#endif

#define LANE_BITS 32
#include "lanes/scalar.h"

#include "cuda/prepare.h"

unsigned rdl_cuda_prepare_span32(const rdl_span *span, bool decoding, rdl_cuda_constants *out) {
    return prepare_span(span, decoding, out);
}

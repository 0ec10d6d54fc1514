/* The launches behind round, quantize and dequantize on a device. */
#ifndef RDL_CUDA_TRANSFORM_H
#define RDL_CUDA_TRANSFORM_H

#include "cuda/driver.h"
#include "quantize/fill_scales.h"
#include "quantize/round.h"
#include "tensor/arena.h"

/* A checked call. `source` or `target` is NULL where that side is `storage`. */
typedef struct rdl_cuda_transform {
    const rdl_scheme *scheme;
    rdl_dtype dtype;
    rdl_shape shape;
    int64_t count;
    const void *source;
    void *target;
    bool encoding, decoding;
    const rdl_storage *storage; /* NULL for round. */
    rdl_round_options options;
    int64_t *refused;
} rdl_cuda_transform;

/* Checks that the scheme suits the shape, and gives the workspace that the call needs. */
rdl_status rdl_cuda_transform_size(const rdl_cuda_transform *transform, size_t *size);

void rdl_cuda_transform_run(rdl_cuda_queue *queue, const rdl_cuda_transform *transform);

/* The constants of a scheme on a tensor of `dtype`, for 32-bit lanes if `narrow`, and of its level
 * of scales if it has one. Codebooks stay the host's. */
void rdl_cuda_describe(const rdl_scheme *scheme, rdl_dtype dtype, bool narrow, bool decoding,
                       rdl_cuda_job *job);

/* Without its index, which a device can spare. */
void rdl_cuda_send_codebook(rdl_cuda_queue *queue, const rdl_codebook *book, bool narrow,
                            rdl_codebook *target);

#endif

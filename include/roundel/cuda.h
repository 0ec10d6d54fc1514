/* The same operations on an NVIDIA GPU, with the same bits. docs/reference/backends.md says how to
 * build them.
 *
 * Every tensor and buffer is in the device's memory; descriptions and schemes are the host's.
 * Tensors are dense, aligned to their values, and float32, float16 or bfloat16. The GGUF layout is
 * refused, as are schemes with outer offsets or a signed_max outer scale. Once a device is
 * prepared, a call only puts work on the stream: it never waits or allocates there, so it can be
 * captured in a CUDA graph. A failure of the driver is RDL_DEVICE_ERROR or RDL_DEVICE_UNSUPPORTED.
 */
#ifndef ROUNDEL_CUDA_H
#define ROUNDEL_CUDA_H

#include <roundel/optimizer.h>

typedef struct rdl_cuda_call {
    size_t struct_size;
    int device;
    void *stream; /* A CUstream or cudaStream_t of the device's primary context; NULL for its
                     default. */
    /* Device memory, aligned to 64 bytes, that no other work uses until the call's has finished. */
    void *workspace;
    size_t workspace_size;
    /* Unless NULL, replaces the options' seed. It is read on the device, when the work runs. */
    const uint64_t *seed;
} rdl_cuda_call;

/* 0 if the library was built without CUDA, or there is no driver or device. */
RDL_API int rdl_cuda_device_count(void);

/* Loads the kernels and checks some known answers, which waits for the device. The first call for a
 * device does this by itself. A device that fails the check is refused from then on. */
RDL_API rdl_status rdl_cuda_prepare(int device);

/* The workspace that is enough to round, quantize or dequantize a tensor of this shape. */
RDL_API rdl_status rdl_cuda_workspace_size(const rdl_scheme *scheme, int rank, const int64_t *shape,
                                           size_t *size);

RDL_API rdl_status rdl_cuda_round(const rdl_cuda_call *call, const rdl_scheme *scheme,
                                  const rdl_tensor *x, const rdl_tensor *out,
                                  const rdl_round_options *options);

/* Whether rdl_quantize() could find a NaN or an infinity that the scheme cannot store. */
RDL_API bool rdl_scheme_can_refuse(const rdl_scheme *scheme);

/* Under such a scheme, `refused` points to device memory. It becomes -1, or else the row-major
 * index of the first such value, and then no buffer is written. Otherwise it is ignored. */
RDL_API rdl_status rdl_cuda_quantize(const rdl_cuda_call *call, const rdl_tensor *x,
                                     const rdl_quantized *quantized,
                                     const rdl_round_options *options, int64_t *refused);

RDL_API rdl_status rdl_cuda_dequantize(const rdl_cuda_call *call, const rdl_quantized *quantized,
                                       const rdl_tensor *out);

/* Refuses the settings and parameters that a step would refuse, and reads no tensor or buffer. The
 * size holds for every step of these parameters. Float32 state must be aligned to its values. */
RDL_API rdl_status rdl_cuda_optimizer_workspace_size(const rdl_optimizer *optimizer,
                                                     const rdl_parameter *parameters, size_t count,
                                                     size_t *size);

/* As rdl_optimizer_step(), but unless `skipped` is NULL it points to device memory, and the count
 * is added to it. A captured graph keeps the settings and the number of the step. */
RDL_API rdl_status rdl_cuda_optimizer_step(const rdl_cuda_call *call,
                                           const rdl_optimizer *optimizer,
                                           const rdl_parameter *parameters, size_t count,
                                           int64_t *skipped);

#endif

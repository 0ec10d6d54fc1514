/* NVIDIA's driver, found at run time, and the kernels loaded into a device. */
#ifndef RDL_CUDA_DRIVER_H
#define RDL_CUDA_DRIVER_H

#include <roundel/cuda.h>

#include "cuda/jobs.h"

#define RDL_CUDA_KERNEL_NUMBER(name, type) RDL_KERNEL_##name,
typedef enum rdl_cuda_kernel {
    RDL_CUDA_KERNELS(RDL_CUDA_KERNEL_NUMBER) RDL_KERNEL_COUNT
} rdl_cuda_kernel;

typedef struct rdl_cuda_device rdl_cuda_device;

/* Work for one stream. After a failure the rest is dropped, and `status` keeps the first. */
typedef struct rdl_cuda_queue {
    rdl_cuda_call call;
    const rdl_cuda_device *device;
    rdl_status status;
} rdl_cuda_queue;

/* Prepares the device of `queue->call` if need be, and makes its context the thread's. Follow a
 * success with rdl_cuda_close(), which gives the thread back its own and returns `status`. */
rdl_status rdl_cuda_open(rdl_cuda_queue *queue);
rdl_status rdl_cuda_close(rdl_cuda_queue *queue);

/* Kernels loop over their work, so fewer blocks may run. */
void rdl_cuda_launch(rdl_cuda_queue *queue, rdl_cuda_kernel kernel, int64_t blocks,
                     const void *job);
void rdl_cuda_fill(rdl_cuda_queue *queue, void *target, uint8_t byte, size_t size);

/* Copies words from the host through kernels' arguments. */
void rdl_cuda_send(rdl_cuda_queue *queue, void *target, const void *source, size_t size);

/* For checks alone, as these allocate and wait. */
void *rdl_cuda_allocate(rdl_cuda_queue *queue, size_t size);
void rdl_cuda_fetch(rdl_cuda_queue *queue, void *target, const void *source, size_t size);
void rdl_cuda_release(rdl_cuda_queue *queue, void *memory);

/* Compares a few results with the processor's, on an open queue. False if they differ. */
bool rdl_cuda_check_answers(rdl_cuda_queue *queue);

/* NULL in a build without CUDA. */
const void *rdl_cuda_fatbin(void);

#endif

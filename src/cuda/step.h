/* An optimizer step on a device that is open already. */
#ifndef RDL_CUDA_STEP_H
#define RDL_CUDA_STEP_H

#include "cuda/driver.h"

/* As rdl_cuda_optimizer_step(), with a workspace that is known to be enough. */
void rdl_cuda_step_run(rdl_cuda_queue *queue, const rdl_optimizer *optimizer,
                       const rdl_parameter *parameters, size_t count, int64_t *skipped);

#endif

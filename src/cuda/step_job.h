/* What the host hands to the kernels of an optimizer step. */
#ifndef RDL_CUDA_STEP_JOB_H
#define RDL_CUDA_STEP_JOB_H

#include "cuda/jobs.h"
#include "optimizer/trust.h"

enum {
    RDL_CUDA_BATCH = 10,      /* The parameters that one launch's arguments hold. */
    RDL_CUDA_STATE_PARTS = 3, /* Codes, scales and zero points, by rdl_part. */
    /* After the moments' coders come those of weights that round stochastically. */
    RDL_CUDA_FLOAT16_CODER = RDL_MOMENTS,
    RDL_CUDA_BFLOAT16_CODER,
    RDL_CUDA_CODERS
};

/* A scheme made ready, as in rdl_cuda_job. A step's do not fit a kernel's arguments, so they are in
 * the workspace. */
typedef struct rdl_cuda_coder {
    rdl_cuda_level level;
    rdl_cuda_constants constants;
    unsigned flags;
    bool keep_positive;
    double fixed[3];
} rdl_cuda_coder;

typedef struct rdl_cuda_moment {
    bool kept;
    bool in_place; /* The codes are float32 numbers, and there is no coder. */
    bool grouped;
    int shift;                      /* A group has 2^shift units. */
    rdl_cuda_constants scale_state; /* As in the coder's level; see scale_group(). */
} rdl_cuda_moment;

typedef struct rdl_cuda_parameter {
    char *weight;
    const char *gradient;
    uint8_t *states[RDL_MOMENTS][RDL_CUDA_STATE_PARTS];
    rdl_norms *norms;    /* One a tile; NULL if the rule takes none. */
    rdl_update *trusted; /* The update under those norms. */
    int64_t count;
    int32_t first_tile, end_tile; /* Among those of the launch. No device holds 2^31. */
    uint64_t stream, offset;
    rdl_dtype weight_dtype, gradient_dtype;
} rdl_cuda_parameter;

/* Parameters with the same schemes, at the same step. */
typedef struct rdl_cuda_step_job {
    rdl_optimizer optimizer;
    rdl_update update;
    rdl_cuda_moment moments[RDL_MOMENTS];
    const rdl_cuda_coder *coders;
    const uint64_t *seed_source;
    unsigned long long *skipped;
    bool measuring; /* Write the norms of each tile, and nothing else. */
    int count;
    rdl_cuda_parameter parameters[RDL_CUDA_BATCH];
} rdl_cuda_step_job;

#endif

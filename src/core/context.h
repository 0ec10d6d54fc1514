/* What one call needs from its context. */
#ifndef RDL_CORE_CONTEXT_H
#define RDL_CORE_CONTEXT_H

#include <roundel/context.h>
#include <stdbool.h>

typedef enum rdl_backend {
    RDL_BACKEND_SCALAR,
    RDL_BACKEND_AVX2,
    RDL_BACKEND_AVX512,
    RDL_BACKEND_NEON
} rdl_backend;

/* Instructions beyond those that every processor of a backend has. */
typedef enum rdl_feature {
    RDL_FEATURE_DOT = 1 << 0,  /* VNNI, or Arm's dot products. */
    RDL_FEATURE_I8MM = 1 << 1, /* Arm's products of 8-bit matrices. */
    RDL_FEATURE_BF16 = 1 << 2, /* AVX512-BF16, where it is faster than float32. */
} rdl_feature;

typedef unsigned rdl_features; /* A mask of them. */

/* A snapshot, so that a call sees one thread count from start to end. */
typedef struct rdl_executor {
    rdl_backend backend;
    rdl_features features;
    int num_threads;
    rdl_parallel_for parallel_for;
    void *parallel_for_user;
    rdl_interrupt_check interrupt_check;
    void *interrupt_user;
} rdl_executor;

/* Overrides the options and the environment, before the context is used. The backend must be
 * supported. Features that the processor lacks are left out. */
void rdl_context_choose(rdl_context *context, rdl_backend backend, rdl_features features);

/* NULL is the default context. */
rdl_status rdl_executor_get(const rdl_context *context, rdl_executor *executor);

/* Runs task(argument, i) for i in [0, count), each under the default floating-point environment,
 * which it then restores. A single task runs on the calling thread. Cannot fail. */
void rdl_executor_run(const rdl_executor *executor, int count, rdl_task task, void *argument);

#endif

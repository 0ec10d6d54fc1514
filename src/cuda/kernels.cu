/* Every CUDA kernel, by the names in RDL_CUDA_KERNELS. */
#include "cuda/step.cuh"
#include "cuda/tables.cuh"

#define TRANSFORMS(name, action)                                                                   \
    DEVICE void name##_fused(const rdl_cuda_job &job) { transform_fused(job, action); }            \
    DEVICE void name##_units(const rdl_cuda_job &job) {                                            \
        transform_by_table<narrow_lanes, false>(job, action);                                      \
    }                                                                                              \
    DEVICE void name##_values(const rdl_cuda_job &job) {                                           \
        transform_by_table<narrow_lanes, true>(job, action);                                       \
    }                                                                                              \
    DEVICE void name##_wide(const rdl_cuda_job &job) {                                             \
        transform_by_table<wide_lanes, true>(job, action);                                         \
    }

TRANSFORMS(round, ROUND)
TRANSFORMS(encode, ENCODE)
TRANSFORMS(decode, DECODE)

DEVICE void errors(const rdl_cuda_job &job) { measure_errors<narrow_lanes>(job); }
DEVICE void errors_wide(const rdl_cuda_job &job) { measure_errors<wide_lanes>(job); }

/* The blocks that a multiprocessor must have registers for. Left alone, one block of a step would
 * take most of them. */
#define KERNEL_NUMBER(name, type) NUMBER_##name,
enum { RDL_CUDA_KERNELS(KERNEL_NUMBER) };
#define LEAST_BLOCKS(name) (NUMBER_##name == NUMBER_step ? 2 : 1)

#define KERNEL(name, type)                                                                         \
    static_assert(sizeof(type) <= 4096, "a kernel's arguments are limited");                       \
    extern "C" __global__ void __launch_bounds__(RDL_CUDA_THREADS, LEAST_BLOCKS(name))             \
        rdl_kernel_##name(const __grid_constant__ type job) {                                      \
        name(job);                                                                                 \
    }

RDL_CUDA_KERNELS(KERNEL)

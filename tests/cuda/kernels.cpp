/* The CUDA source itself, compiled for the host. */
#include "device.hpp"

#include "cuda/kernels.cu"

#define ENTRY(name, type)                                                                          \
    {"rdl_kernel_" #name, [](const void *job) { rdl_kernel_##name(*(const type *)job); }},

const emulated_kernel emulated_kernels[] = {RDL_CUDA_KERNELS(ENTRY){nullptr, nullptr}};

#define LANE_BITS 32
#include "lanes/dot_avx512.h"

#include "kernels/isa/matmul_kernels.h"

const rdl_matmul_kernels rdl_matmul_avx512 = MATMUL_KERNELS;

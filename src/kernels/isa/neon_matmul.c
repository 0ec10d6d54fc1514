#define LANE_BITS 32
#include "lanes/dot_neon.h"

#include "kernels/isa/matmul_kernels.h"

const rdl_matmul_kernels rdl_matmul_neon = MATMUL_KERNELS;

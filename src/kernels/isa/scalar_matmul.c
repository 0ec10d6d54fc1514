#define LANE_BITS 32
#include "lanes/dot_scalar.h"

#include "kernels/isa/matmul_kernels.h"

const rdl_matmul_kernels rdl_matmul_scalar = MATMUL_KERNELS;

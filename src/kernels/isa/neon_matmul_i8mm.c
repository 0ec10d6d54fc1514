#define LANE_BITS 32
#define LANES_DOT_SQUARES
#include "lanes/dot_neon.h"

#include "kernels/isa/matmul_kernels.h"

const rdl_matmul_kernels rdl_matmul_neon_i8mm = MATMUL_KERNELS;

#define LANE_BITS 32
#define LANES_DOT
#include "lanes/dot_avx512.h"

#include "kernels/isa/matmul_kernels.h"

const rdl_matmul_kernels rdl_matmul_avx512_dot = MATMUL_KERNELS;

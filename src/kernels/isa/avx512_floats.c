#define LANE_BITS 32
#include "lanes/dot_avx512.h"

#include "kernels/matmul/strip_loops.h"

const rdl_strip_kernels rdl_floats_avx512 = STRIP_KERNELS(kernel_fused);

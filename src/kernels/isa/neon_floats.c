#define LANE_BITS 32
#include "lanes/dot_neon.h"

#include "kernels/matmul/strip_loops.h"

const rdl_strip_kernels rdl_floats_neon = STRIP_KERNELS(kernel_fused);

#define LANE_BITS 32
#include "lanes/dot_scalar.h"

#include "kernels/matmul/strip_loops.h"

const rdl_strip_kernels rdl_floats_scalar = STRIP_KERNELS(kernel_fused);

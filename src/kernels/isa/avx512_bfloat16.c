#define LANE_BITS 32
#define LANES_DOT_BFLOAT16
#include "lanes/dot_avx512.h"

#include "kernels/matmul/strip_loops.h"

const rdl_strip_kernels rdl_bfloat16_avx512 = STRIP_KERNELS(NULL);

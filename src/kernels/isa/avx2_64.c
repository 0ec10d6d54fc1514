#define LANE_BITS 64
#include "lanes/avx2.h"

#include "kernels/isa/value_kernels.h"

const rdl_kernels64 rdl_kernels64_avx2 = ALL_KERNELS;

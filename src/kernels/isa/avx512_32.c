#define LANE_BITS 32
#include "lanes/avx512.h"

#include "kernels/isa/value_kernels.h"

const rdl_kernels32 rdl_kernels32_avx512 = ALL_KERNELS;

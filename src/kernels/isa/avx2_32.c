#define LANE_BITS 32
#include "lanes/avx2.h"
#include "lanes/nibbles_avx2.h"

#include "kernels/isa/value_kernels.h"

const rdl_kernels32 rdl_kernels32_avx2 = ALL_KERNELS;

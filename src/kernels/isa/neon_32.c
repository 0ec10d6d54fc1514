#define LANE_BITS 32
#include "lanes/neon.h"

#include "kernels/isa/value_kernels.h"

const rdl_kernels32 rdl_kernels32_neon = ALL_KERNELS;

#define LANE_BITS 64
#include "lanes/neon.h"

#include "kernels/isa/value_kernels.h"

const rdl_kernels64 rdl_kernels64_neon = ALL_KERNELS;

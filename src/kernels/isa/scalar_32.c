#define LANE_BITS 32
#include "lanes/scalar.h"

#include "kernels/isa/value_kernels.h"

const rdl_kernels32 rdl_kernels32_scalar = ALL_KERNELS;

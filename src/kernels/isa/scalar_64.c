#define LANE_BITS 64
#include "lanes/scalar.h"

#include "kernels/isa/table.h"

const rdl_kernels64 rdl_kernels64_scalar = KERNEL_TABLE;

#define LANE_BITS 32
#include "lanes/dot_neon.h"

#include "kernels/fit/loops.h"

const rdl_fit_kernels rdl_fit_neon = FIT_KERNELS;

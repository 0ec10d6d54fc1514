#define LANE_BITS 32
#include "lanes/dot_avx512.h"

#include "kernels/fit/loops.h"

const rdl_fit_kernels rdl_fit_avx512 = FIT_KERNELS;

#define LANE_BITS 32
#include "lanes/dot_avx512.h"

#include "kernels/transformer/loops.h"

const rdl_transformer_kernels rdl_transformer_avx512 = TRANSFORMER_KERNELS;

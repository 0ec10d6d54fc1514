#define LANE_BITS 32
#include "lanes/dot_avx2.h"

#include "kernels/transformer/loops.h"

const rdl_transformer_kernels rdl_transformer_avx2 = TRANSFORMER_KERNELS;

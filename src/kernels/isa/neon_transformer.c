#define LANE_BITS 32
#include "lanes/dot_neon.h"

#include "kernels/transformer/loops.h"

const rdl_transformer_kernels rdl_transformer_neon = TRANSFORMER_KERNELS;

#define LANE_BITS 32
#include "lanes/dot_scalar.h"

#include "kernels/transformer/loops.h"

const rdl_transformer_kernels rdl_transformer_scalar = TRANSFORMER_KERNELS;

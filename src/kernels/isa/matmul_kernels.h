/* Every matmul and layer kernel for the lanes in use. A translation unit includes this once. */
#ifndef RDL_KERNELS_ISA_MATMUL_KERNELS_H
#define RDL_KERNELS_ISA_MATMUL_KERNELS_H

#include "kernels/layers/loops.h"
#include "kernels/matmul/block_loops.h"
#include "kernels/matmul/gemm.h"
#include "kernels/matmul/gemv.h"
#include "kernels/matmul/split_loops.h"

#define MATMUL_KERNELS                                                                             \
    {                                                                                              \
        .lanes = LANES, .bias = DOT_BIAS, .integer_size = DOT_SIZE, .widen = kernel_widen,         \
        .narrow = kernel_narrow, .transpose = kernel_transpose, .pack_floats = kernel_pack_floats, \
        .pack_integers = kernel_pack_integers, .pack_scales = kernel_pack_scales,                  \
        .sum_segments = kernel_sum_segments, .gemm = kernel_gemm, .arrange = kernel_arrange,       \
        .gemv = kernel_gemv, .prepared = kernel_prepared, .token_layout = kernel_token_layout,     \
        SPLIT_KERNELS, .blocks = kernel_blocks, .expand_blocks = kernel_expand_blocks,             \
        .finish = kernel_finish, .layers = LAYER_KERNELS                                           \
    }

#endif

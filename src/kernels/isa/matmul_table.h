/* Every product kernel for the lanes in use. A translation unit includes this once. */
#ifndef RDL_KERNELS_ISA_MATMUL_TABLE_H
#define RDL_KERNELS_ISA_MATMUL_TABLE_H

#include "kernels/layers/loops.h"
#include "kernels/matmul/gemm.h"
#include "kernels/matmul/gemv.h"

#define PRODUCT_TABLE                                                                              \
    {                                                                                              \
        .lanes = LANES, .bias = DOT_BIAS, .level_size = DOT_SIZE, .widen = kernel_widen,           \
        .narrow = kernel_narrow, .transpose = kernel_transpose,                                    \
        .stage_floats = kernel_stage_floats, .stage_levels = kernel_stage_levels,                  \
        .stage_segments = kernel_stage_segments, .sum_segments = kernel_sum_segments,              \
        .multiply_tile = kernel_multiply_tile, .arrange = kernel_arrange,                          \
        .multiply_row = kernel_multiply_row, .finish = kernel_finish, .layers = {                  \
            kernel_requantize,                                                                     \
            kernel_window,                                                                         \
            kernel_combine,                                                                        \
            kernel_quantize                                                                        \
        }                                                                                          \
    }

#endif

/* What the two forms of the rounded product share: the walk over chunks, and the two ends. */
#ifndef RDL_KERNELS_ACCUMULATE_ACCUMULATE_H
#define RDL_KERNELS_ACCUMULATE_ACCUMULATE_H

#include "kernels/kernels.h"
#include "math/cast.h"

enum { STRIP_VECTORS = RDL_STRIP / LANES };

/* Steps of a block, counted from its first, that lie in one chunk. */
typedef struct sum_stage {
    int64_t begin, end;
    int64_t chunk_end;
} sum_stage;

LANE_INLINE sum_stage first_stage(const rdl_sum_block *block) {
    const int64_t chunk_end = block->chunk - block->first % block->chunk;
    return (sum_stage){0, rdl_min(chunk_end, block->steps), chunk_end};
}

LANE_INLINE sum_stage next_stage(const rdl_sum_block *block, sum_stage stage) {
    const int64_t chunk_end = stage.chunk_end + block->chunk;
    return (sum_stage){stage.end, rdl_min(chunk_end, block->steps), chunk_end};
}

LANE_INLINE bool ends_chunk(const rdl_sum_block *block, sum_stage stage) {
    return stage.end == stage.chunk_end || block->first + stage.end == block->depth;
}

/* Rows past the last repeat it. */
LANE_INLINE const char *operand_row(const rdl_sum_block *block, int64_t row) {
    return block->a + rdl_min(row, block->rows - 1) * block->row_stride;
}

LANE_INLINE vreal splat_operand(const char *address) {
    float x;
    memcpy(&x, address, sizeof x);
    return v_splat(x);
}

LANE_INLINE void sums_begin(const rdl_sum_block *block) {
    if (block->first > 0) return;
    const int64_t rows = (block->rows + RDL_STRIP_ROWS - 1) / RDL_STRIP_ROWS * RDL_STRIP_ROWS;
    memset(block->partial, 0, (size_t)rows * RDL_STRIP * sizeof(real));
    memset(block->total, 0, (size_t)rows * RDL_STRIP * sizeof(real));
}

LANE_INLINE void sums_end(const rdl_sum_block *block) {
    if (block->first + block->steps < block->depth) return;
    for (int64_t i = 0; i < block->rows * RDL_STRIP; i += LANES) {
        const vreal total = v_working(v_load((const real *)block->total + i), true);
        const vreal result = v_canonical(total + 0); /* The sum turns -0 into +0. */
#if LANE_BITS == 32
        v_store(block->out + i, result);
#else
        v_store_single(block->out + i, result);
#endif
    }
}

#endif

/* What the two kernels of low-precision accumulation share: the walk over chunks, clearing the
 * sums, and writing the results. */
#ifndef RDL_KERNELS_ACCUMULATE_ACCUMULATE_H
#define RDL_KERNELS_ACCUMULATE_ACCUMULATE_H

#include "kernels/kernels.h"
#include "math/cast.h"

enum { PANEL_VECTORS = RDL_SUM_COLUMNS / LANES };

/* Steps of a block, counted from its first, that lie in one chunk. */
typedef struct step_range {
    int64_t begin, end;
    int64_t chunk_end;
} step_range;

LANE_INLINE step_range first_range(const rdl_sum_block *block) {
    const int64_t chunk_end = block->chunk - block->first % block->chunk;
    return (step_range){0, rdl_min(chunk_end, block->steps), chunk_end};
}

LANE_INLINE step_range next_range(const rdl_sum_block *block, step_range range) {
    const int64_t chunk_end = range.chunk_end + block->chunk;
    return (step_range){range.end, rdl_min(chunk_end, block->steps), chunk_end};
}

LANE_INLINE bool ends_chunk(const rdl_sum_block *block, step_range range) {
    return range.end == range.chunk_end || block->first + range.end == block->depth;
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
    const int64_t rows = (block->rows + RDL_SUM_ROWS - 1) / RDL_SUM_ROWS * RDL_SUM_ROWS;
    memset(block->partial, 0, (size_t)rows * RDL_SUM_COLUMNS * sizeof(real));
    memset(block->total, 0, (size_t)rows * RDL_SUM_COLUMNS * sizeof(real));
}

LANE_INLINE void sums_end(const rdl_sum_block *block) {
    if (block->first + block->steps < block->depth) return;
    for (int64_t i = 0; i < block->rows * RDL_SUM_COLUMNS; i += LANES) {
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

/* The kernels of float matmuls. Each lane is a row of weights and each value of a token is
 * broadcast, so a sum takes one fused multiply-add for each column in order on every backend.
 *
 * A *strip* is the panels of weights (storage/panels.h) that fill four vectors, or else one panel.
 */
#ifndef RDL_KERNELS_MATMUL_STRIPS_H
#define RDL_KERNELS_MATMUL_STRIPS_H

#include "kernels/matmul/matmul.h"

enum {
    RDL_PANEL_LINE = 4 * RDL_PANEL_ROWS, /* The bytes of one word of each row. */
    RDL_FUSED_TOKENS = 2,
    RDL_TOKEN_GAP = 64, /* Bytes after each token, which spread them over the sets of the cache. */
};

/* Bytes that may lie outside any buffer. The address moves on by `step` after each fetch. */
typedef struct rdl_prefetch {
    uintptr_t address, step;
} rdl_prefetch;

/* Some columns of a strip. A weight is fl((element - zero point) * scale). */
typedef struct rdl_strip {
    const rdl_row_format *format; /* Not FLOATS. */
    /* A cell of nibbles is in the prepared order, or else as in a row of the format. */
    bool prepared;
    const uint8_t *cells;
    int64_t depth; /* Columns. The last cell is read whole. */
    /* A line for each group of columns. `zeros` is NULL if every zero point is 0. */
    const float *scales, *zeros;
    int64_t cells_apart, scales_apart; /* From one panel to the next: bytes, and floats. */
    /* The columns of a group, and those left of the first. Either is a multiple of 16, or reaches
     * `depth`. */
    int64_t length, left;
    /* For each cell of a row, the first is fetched once for each panel and the second once. */
    rdl_prefetch next_cells, next_scales;
} rdl_strip;

/* The tokens that a strip's columns are multiplied by. */
typedef struct rdl_strip_tokens {
    const char *values; /* The tokens are the bytes of the kernels' depth and a gap apart. */
    int64_t count;
    float *sums; /* Added to: one for each row of the strip, for each token. */
    int64_t sum_stride;
} rdl_strip_tokens;

struct rdl_strip_kernels {
    int rows;  /* Of a strip. */
    int depth; /* The most columns that are decoded at once. */
    /* Of a token's value and of a decoded weight: 4 for float32. bfloat16 has 2. Its weights are
     * left unscaled, and each group's sum is scaled; the depth must be a multiple of 16. */
    int value_size;
    int tile; /* The most tokens that are multiplied at once. */

    /* For each panel, `depth` lines of float32, or half as many of pairs of bfloat16. */
    void (*decode)(const rdl_strip *strip, char *decoded);
    void (*multiply)(const rdl_strip *strip, const char *decoded, const rdl_strip_tokens *tokens);
    /* Both in registers, for up to RDL_FUSED_TOKENS tokens that are `stride` bytes apart, and any
     * number of whole cells. NULL for bfloat16. */
    void (*fused)(const rdl_strip *strip, const rdl_strip_tokens *tokens, int64_t stride);
};

#endif

/* What the kernel for prepared weights is given. storage/panels.h describes their layout. Each lane
 * is a row of weights and each word of a token is broadcast, so no sum crosses lanes. */
#ifndef RDL_KERNELS_MATMUL_PREPARED_H
#define RDL_KERNELS_MATMUL_PREPARED_H

#include "kernels/kernels.h"

enum {
    RDL_PANEL_ROWS = 16,
    RDL_SEGMENT_SHIFT = 5,
    /* Where scales change along a row, each *segment* of this many values has its own integer sum.
     */
    RDL_SEGMENT = 1 << RDL_SEGMENT_SHIFT,
    /* A tile may have any number of tokens up to this, or else the most that the kernel takes. */
    RDL_SMALL_TILE = 4,
    /* No unsigned 4-bit code is further than this from the one that stands for 0. */
    RDL_NIBBLE_REACH = 15,
};

typedef enum rdl_prepared_form {
    RDL_PREPARED_BYTES,
    RDL_PREPARED_NIBBLES,
    RDL_PREPARED_TABLE, /* Nibbles that are looked up. */
    RDL_PREPARED_FORMS
} rdl_prepared_form;

/* How a kernel wants the tokens for one form. */
typedef struct rdl_token_layout {
    int most;   /* In a tile. */
    int bias;   /* What it subtracts from each unsigned code. */
    bool pairs; /* Products are summed in 16 bits, apart for the first and last two of each four. */
    bool shorts; /* Values have 16 bits: first those at even places, then those at odd ones. */
} rdl_token_layout;

/* A tile holds one of these for each of its tokens, for each segment in turn. */
typedef struct rdl_token_segment {
    /* What a sum starts from, so that it ends without the weights' origin. With `pairs` it is two
     * 16-bit sums. */
    uint32_t start;
    float sum, scale;
    char values[]; /* RDL_SEGMENT signed integers. */
} rdl_token_segment;

RDL_INLINE int64_t rdl_token_segment_size(bool shorts) {
    return (int64_t)sizeof(rdl_token_segment) + (RDL_SEGMENT << shorts);
}

/* One tile of tokens by some panels of weights. */
typedef struct rdl_prepared_tile {
    rdl_prepared_form form;
    /* Each segment's sum is scaled, and those are added as floats. Otherwise a result is the
     * integer sum of the whole row, modulo 2^32 and with any zero point still in it. */
    bool scaled;
    const uint8_t *codes;
    int64_t panels, segments;
    const uint8_t *table; /* The unsigned code of each nibble. */

    /* If `scaled`. A group has `repeat` segments, and a scale is multiplied by `unit`. */
    const char *scales;
    const uint8_t *zeros; /* Unsigned codes, of which `origin` stands for 0. May be NULL. */
    int scale_type, scale_size, origin;
    int64_t groups, repeat;
    float unit;

    const char *tokens;
    int count;
    uint32_t *results; /* A padded row for each token. */
    int64_t result_stride;
    /* Bytes to prefetch, which may lie outside any buffer. The address moves on by `step` for each
     * line of codes. */
    uintptr_t ahead, step;
} rdl_prepared_tile;

#endif

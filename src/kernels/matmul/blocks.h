/* What the kernels for prepared blocks are given: GGUF's types with offsets, two levels of scales,
 * a table of whole numbers, or codes of neither 4 nor 8 bits.
 *
 * A panel (storage/panels.h) holds its blocks in turn, so that it is read as one stream. A block
 * has:
 * - a float16 for each row, which is its scale or its outer scale, and likewise for any offsets;
 * - under an outer scale, a byte for each row for each group's scale, and likewise for the offsets,
 *   which take the high halves of the same bytes if both fit;
 * - for each segment, `bits` lines of codes. Byte j of a row's cells, read across the lines as one
 *   number, holds codes j, j + 4 and so on, from its lowest bits.
 * A signed integer there has half its range added. A row is whole segments, and a last block that
 * is short has only their lines of codes. */
#ifndef RDL_KERNELS_MATMUL_BLOCKS_H
#define RDL_KERNELS_MATMUL_BLOCKS_H

#include "kernels/matmul/prepared.h"

/* Codes and inner scales are unsigned exactly if there are offsets. */
typedef struct rdl_block_shape {
    int bits, group;
    int inner_bits; /* Of a group's scale under an outer one; else 0. */
    bool offsets, table;
} rdl_block_shape;

/* Those that have kernels. */
#define RDL_BLOCK_SHAPES(X)                                                                        \
    X(2, 16, 4, true, false)                                                                       \
    X(3, 16, 6, false, false)                                                                      \
    X(4, 32, 0, true, false)                                                                       \
    X(4, 32, 6, true, false)                                                                       \
    X(4, 32, 0, false, true)                                                                       \
    X(4, 32, 6, false, true)                                                                       \
    X(5, 32, 0, false, false)                                                                      \
    X(5, 32, 0, true, false)                                                                       \
    X(5, 32, 6, true, false)                                                                       \
    X(6, 16, 8, false, false)

RDL_INLINE bool rdl_block_shapes_equal(rdl_block_shape a, rdl_block_shape b) {
    return a.bits == b.bits && a.group == b.group && a.inner_bits == b.inner_bits &&
           a.offsets == b.offsets && a.table == b.table;
}

/* The unsigned code that stands for 0. */
RDL_INLINE int rdl_block_origin(rdl_block_shape shape) {
    return shape.table ? 128 : shape.offsets ? 0 : 1 << (shape.bits - 1);
}

enum { RDL_BLOCK_HEAD = 2 * RDL_PANEL_ROWS }; /* The bytes of a float16 for each row. */

/* The columns of a block, and where its parts start in its `size` bytes. */
typedef struct rdl_block_map {
    int64_t columns;
    int64_t scales, offsets, codes, size;
} rdl_block_map;

RDL_INLINE rdl_block_map rdl_block_map_of(rdl_block_shape shape) {
    rdl_block_map map = {.columns = shape.inner_bits ? 256 : RDL_SEGMENT,
                         .scales = RDL_BLOCK_HEAD << shape.offsets};
    const int64_t inner = shape.inner_bits ? map.columns / shape.group * RDL_PANEL_ROWS : 0;
    map.offsets = map.scales + (shape.offsets && shape.inner_bits > 4 ? inner : 0);
    map.codes = map.offsets + inner;
    map.size = map.codes + map.columns * shape.bits / 8 * RDL_PANEL_ROWS;
    return map;
}

/* The bytes of a panel's first `columns`. */
RDL_INLINE int64_t rdl_block_bytes(rdl_block_shape shape, int64_t columns) {
    const rdl_block_map map = rdl_block_map_of(shape);
    return (columns + map.columns - 1) / map.columns * map.codes +
           columns * shape.bits / 8 * RDL_PANEL_ROWS;
}

typedef struct rdl_block_format {
    rdl_block_shape shape;
    uint8_t table[16]; /* The unsigned code of each nibble. */
} rdl_block_format;

/* A tile holds one of these for each of its tokens, for each segment in turn. */
typedef struct rdl_block_token {
    /* For each group of weights in the segment, from the sum of the values beside it: with offsets
     * that sum negated, and else what takes the origin out of a sum of products. */
    union {
        float negated_sums[2];
        int32_t starts[2];
    };
    float scale;
    int8_t values[RDL_SEGMENT];
} rdl_block_token;

/* Consecutive panels, or part of one from the start of a block. */
typedef struct rdl_block_panels {
    const rdl_block_format *format;
    const uint8_t *bytes;
    int64_t count, columns;
} rdl_block_panels;

enum { RDL_BLOCK_TOKENS = 32 }; /* The most in a tile. */

typedef struct rdl_block_tile {
    const rdl_block_token *tokens;
    int64_t count;
    float *results; /* A row for each token, with room for whole panels. */
    int64_t result_stride;
} rdl_block_tile;

/* One panel as a line of unsigned bytes for each four columns, and a line of scales and one of
 * addends for each group. A weight is its byte times the scale plus the addend, rounded once. */
typedef struct rdl_expanded_panel {
    uint8_t *cells;
    float *scales, *addends;
} rdl_expanded_panel;

#endif

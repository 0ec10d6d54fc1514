/* Rounding to, encoding and decoding a codebook; format/codebook.h has the terms. A search gives a
 * rank within the tables for any input, NaN included. `small` is the codebook's own, as a constant.
 */
#ifndef RDL_MATH_CODEBOOK_ELEMENT_H
#define RDL_MATH_CODEBOOK_ELEMENT_H

#include "format/codebook.h"
#include "math/rounding.h"

LANE_INLINE const word *codebook_row(const rdl_codebook *book, rdl_codebook_row row) {
#if LANE_BITS == 32
    return book->narrow[row];
#else
    return book->wide[row];
#endif
}

LANE_INLINE vbits codebook_item(const word *row, vbits index, bool small) {
    return small ? v_lookup(row, index, 1 << RDL_SMALL_DEPTH) : v_lookup(row, index, RDL_MAX_TABLE);
}

LANE_INLINE vreal codebook_value(const rdl_codebook *book, vbits rank, bool small) {
    return v_real(codebook_item(codebook_row(book, RDL_ROW_VALUES), rank, small));
}

LANE_INLINE vreal codebook_decode(const rdl_codebook *book, vbits code, bool small) {
    return v_real(codebook_item(codebook_row(book, RDL_ROW_ENTRIES), code, small));
}

/* The code of the value that `x` was rounded to. */
LANE_INLINE vbits codebook_code(const rdl_codebook *book, vbits rank, vreal x, bool small) {
    const vbits both = codebook_item(codebook_row(book, RDL_ROW_CODES), rank, small);
    return (both >> (V_MASK(x > codebook_value(book, rank, small)) & 8)) & 255;
}

/* One level down the tree. `path` holds a bit for each turn so far. */
LANE_INLINE vbits codebook_turn(const word *tree, int level, vbits path, vreal x) {
    const vreal cut = v_real(level == 0 ? v_splat_bits(tree[1])
                                        : v_lookup(tree + (1 << level), path, 1 << level));
    return path + path - V_MASK(x > cut);
}

/* Takes `count` vectors down together, since each turn waits for the one before. */
LANE_INLINE void codebook_search_tree(const word *tree, const vreal *x, vbits *ranks, int count,
                                      bool small) {
    const int depth = small ? RDL_SMALL_DEPTH : RDL_FULL_DEPTH;
    UNROLLED for (int k = 0; k < count; k++) ranks[k] = v_splat_bits(0);
    UNROLLED for (int level = 0; level < depth; level++) {
        UNROLLED for (int k = 0; k < count; k++) ranks[k] =
            codebook_turn(tree, level, ranks[k], x[k]);
    }
}

/* The steps of a search by rdl_codebook_index, which is right only on 32-bit lanes. */
typedef struct codebook_keys {
    vbits floor, ceiling, shift;
    const void *buckets;
} codebook_keys;

LANE_INLINE codebook_keys codebook_keys_of(const rdl_codebook_index *index) {
    return (codebook_keys){v_splat_bits((word)index->floor), v_splat_bits((word)index->ceiling),
                           v_splat_bits((word)index->shift), index->buckets + RDL_BUCKETS / 2};
}

LANE_INLINE vbits codebook_key(const codebook_keys *c, vreal x) {
    const vbits magnitude = v_bits(v_abs(x));
    const vbits raised = v_max_bits(magnitude - c->floor, v_splat_bits(1));
    return v_min_bits(raised, v_min_bits(magnitude, c->ceiling)) ^
           (vbits)((vsigned)v_bits(x) >> 31);
}

LANE_INLINE vbits codebook_bucket(const codebook_keys *c, vbits key) {
    return (vbits)((vsigned)key >> (vsigned)c->shift);
}

LANE_INLINE vbits codebook_rank(const codebook_keys *c, vbits key, vbits item) {
    return (key + item) >> c->shift;
}

/* Stochastic rounding: `rank` is that of the lower neighbour, and may rise by one. */
LANE_INLINE vbits codebook_draw(const rdl_codebook *book, const rounding_constants *c, vbits rank,
                                vreal x, vbits random, bool small) {
    const word *values = codebook_row(book, RDL_ROW_VALUES);
    const vreal low = v_real(codebook_item(values, rank, small));
    const vreal high = v_real(codebook_item(values + 1, rank, small));
    x = v_clamp(x, low, high);
    const vbits negative = V_MASK(x < 0);
    const vreal passed = v_working(v_select(negative, high - x, x - low), c->single);
    const vreal share = v_working(passed / v_working(high - low, c->single), c->single);
    const vbits crosses = v_less_bits(c->random_max - random, v_to_int(share * c->random_range));
    return rank - (crosses ^ negative);
}

#endif

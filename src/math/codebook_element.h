/* Rounding to, encoding and decoding a codebook; format/codebook.h has the terms. A search gives a
 * rank within the tables for any input, NaN included. `small` says that the depth is
 * RDL_SMALL_DEPTH, and so that the rows fit registers. */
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
    return small ? v_lookup16(row, index) : v_lookup(row, index);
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
LANE_INLINE vbits codebook_turn(vbits path, vreal x, vbits cut) {
    return path + path - V_MASK(x > v_real(cut));
}

/* All of a small tree, and the top of any other. */
LANE_INLINE vbits codebook_search_top(const word *tree, vreal x) {
    vbits path = codebook_turn(v_splat_bits(0), x, v_splat_bits(tree[1]));
    UNROLLED for (int level = 1; level < RDL_SMALL_DEPTH; level++) {
        path = codebook_turn(path, x, v_lookup8(tree + (1 << level), path));
    }
    return path;
}

LANE_INLINE vbits codebook_search_tree(const rdl_codebook *book, rdl_codebook_row row, vreal x) {
    const word *tree = codebook_row(book, row);
    vbits path = codebook_search_top(tree, x);
    for (int level = RDL_SMALL_DEPTH; level < book->depth; level++)
        path = codebook_turn(path, x, v_lookup(tree + (1 << level), path));
    return path;
}

#if LANE_BITS == 32

LANE_INLINE vbits codebook_search_index(const rdl_codebook_index *index, vreal x) {
    const vbits magnitude = v_bits(v_abs(x));
    const vbits raised = v_max_bits(magnitude - (word)index->floor, v_splat_bits(1));
    const vbits most = v_min_bits(magnitude, v_splat_bits((word)index->ceiling));
    const vbits key = v_min_bits(raised, most) ^ (vbits)((vsigned)v_bits(x) >> 31);
    const vbits bucket = (vbits)((vsigned)key >> index->shift);
    return (key + v_lookup(index->buckets + RDL_BUCKETS / 2, bucket)) >> index->shift;
}

#endif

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

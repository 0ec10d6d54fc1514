/* The operations of matmuls, on 32-bit lanes. A dot_ISA.h header includes this after it
 * has supplied:
 *
 *   v_fma(a, b, c)             a * b + c, rounded once
 *   v_even(a, b), v_odd        every other lane of a, then of b
 *   v_sum_fours(v[4])          the sum of each four neighbouring lanes, in order
 *   v_permute(x, index)        x[index] in each lane
 *   v_nibble_value(table, x)   table[x % 16] in each lane. A header may instead define
 *                              LANES_OWN_SHUFFLES, and its own form of what that guards
 *   v_nibble_bytes(table, x)  table[x] in each byte, which is below 16
 *   v_split_halves(x)          the low 16 bits of each lane, then the high ones
 *   v_store_bytes(p, x)        each lane, which is below 256, as a byte
 *   v_dot(sum, w, x)      adds the products of the integers in each lane, which have DOT_SIZE
 *                              bytes. `x` is signed; `w` is unsigned if DOT_BIAS is 0, and
 *                              signed if it is 128
 *
 * Where DOT_SIZE is 2 (LANES_SUM_PAIRS), v_pair_products adds the products of two bytes into 16
 * bits with saturation, and v_add_halves adds 16-bit numbers. v_top_bits has a bit for
 * each lane.
 *
 * With LANES_DOT_SQUARES, v_dot_square(sum, w, x) adds to lane 2i + j the products of the eight
 * bytes in half i of `w` by those in half j of `x`. v_load_two reads such halves, and v_zip_low and
 * v_zip_high undo v_even and v_odd.
 *
 * With LANES_DOT_BFLOAT16, v_dot_bfloat16(sum, w, x) adds the two products of bfloat16 in each
 * lane, rounding after each. It takes subnormals for zeros, and gives none. */
#ifndef RDL_LANES_DOT_H
#define RDL_LANES_DOT_H

#include "lanes/nibbles.h"

/* v_dot on bytes, whatever DOT_SIZE is. */
LANE_INLINE vbits v_dot_bytes(vbits sum, vbits w, vbits x) {
#ifdef LANES_SUM_PAIRS
    /* A product alone in its pair cannot saturate. */
    const vbits ones = v_splat_bits(0x00010001);
    return v_dot(sum, v_pair_products(w, x & 0x00FF00FF), ones) +
           v_dot(v_splat_bits(0), v_pair_products(w, x & 0xFF00FF00), ones);
#else
    return v_dot(sum, w, x);
#endif
}

/* The same for two vectors, whose `w` are below 64 before the bias. */
LANE_INLINE vbits v_dot_small(vbits sum, const vbits w[2], const vbits x[2]) {
#ifdef LANES_SUM_PAIRS
    const vbits pairs = v_add_halves(v_pair_products(w[0], x[0]), v_pair_products(w[1], x[1]));
    return v_dot(sum, pairs, v_splat_bits(0x00010001));
#else
    return v_dot(v_dot(sum, w[0], x[0]), w[1], x[1]);
#endif
}

#ifndef LANES_OWN_SHUFFLES

/* Whether a table has a faster way to be looked up. */
LANE_INLINE bool v_is_short_table(const nibble_table *table) { return (void)table, false; }

/* Half a vector of bytes, each in 16 bits. */
LANE_INLINE vbits v_load_shorts(const uint8_t *bytes) {
    const vbits pairs = v_load_narrow(bytes, 2);
    return (pairs | pairs << 8) & 0x00FF00FFU;
}

/* out[i] has the value of nibble i of each lane. */
LANE_INLINE void v_nibbles_of_lanes(const nibble_table *table, vbits codes, vreal out[8]) {
    UNROLLED for (int i = 0; i < 8; i++) out[i] = v_nibble_value(table->items, codes >> (4 * i));
}

/* After v_arrange_nibbles(), v_nibble_of_four() gives the value of one nibble of each lane of each
 * vector. */
LANE_INLINE void v_arrange_nibbles(const nibble_table *table, vbits v[4]) { (void)table, (void)v; }

LANE_INLINE void v_nibble_of_four(const nibble_table *table, const vbits v[4], int nibble,
                                  vreal out[4]) {
    UNROLLED for (int i = 0; i < 4; i++) out[i] =
        v_nibble_value(table->items, v[i] >> (4 * nibble));
}

/* The values of the chunk at `column` in a row of codes. It may read the chunk beside it too. */
LANE_INLINE void v_nibbles_in_order(const nibble_table *table, const uint8_t *codes, int64_t column,
                                    bool high_first, vreal out[UNROLL]) {
    const word half = (word)column & CHUNK; /* A vector of codes holds two chunks. */
    const vbits words = v_load_bits(codes + (column - half) / 2);
    UNROLLED for (int k = 0; k < UNROLL; k++) {
        const vbits place = (v_lane_index() + (word)(k * LANES)) ^ (word)high_first;
        const vbits own = v_permute(words, place / 8 + half / 8);
        out[k] = v_nibble_value(table->items, own >> (4 * ((place + half % 8) % 8)));
    }
}

LANE_INLINE vbits v_byte_of(vbits x, int byte) { return x >> 8 * byte & 255; }

/* Whether any byte has its top bit set. */
LANE_INLINE bool v_any_byte(vbits x) { return v_any(V_MASK((x & 0x80808080U) != 0)); }

LANE_INLINE void v_transpose(vbits v[LANES]) {
    UNROLLED for (int width = 1; width < LANES; width *= 2) {
        vbits next[LANES];
        UNROLLED for (int64_t i = 0; i < LANES / 2; i++) {
            next[i] = v_even(v[2 * i], v[2 * i + 1]);
            next[i + LANES / 2] = v_odd(v[2 * i], v[2 * i + 1]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
}

#endif

/* Lane i is the sum of the lanes of v[i], as reals or as integers. Overwrites `v`. */
LANE_INLINE vbits v_sum_across(vbits v[LANES], bool reals) {
    UNROLLED for (int count = LANES / 2; count > 0; count /= 2) {
        UNROLLED for (int64_t i = 0; i < count; i++) {
            const vbits a = v_even(v[2 * i], v[2 * i + 1]), b = v_odd(v[2 * i], v[2 * i + 1]);
            v[i] = reals ? v_bits(v_real(a) + v_real(b)) : a + b;
        }
    }
    return v[0];
}

#endif

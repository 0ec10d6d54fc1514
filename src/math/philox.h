/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), one counter a lane. Needs 32-bit lanes. */
#ifndef RDL_MATH_PHILOX_H
#define RDL_MATH_PHILOX_H

#include "math/common.h"

/* A *block* of 128 or 64 values draws on 16 counters; see docs/reference/schemes.md. */
enum { PHILOX_ROUNDS = 10, PHILOX_COUNTERS = 16 };

typedef struct philox_key {
    vbits low[PHILOX_ROUNDS], high[PHILOX_ROUNDS];
} philox_key;

typedef struct philox_state {
    vbits words[4];
} philox_state;

LANE_INLINE void philox_prepare(philox_key *key, uint64_t seed) {
    UNROLLED for (uint32_t round = 0; round < PHILOX_ROUNDS; round++) {
        key->low[round] = v_splat_bits((uint32_t)seed + round * 0x9E3779B9U);
        key->high[round] = v_splat_bits((uint32_t)(seed >> 32) + round * 0xBB67AE85U);
    }
}

/* `halves`: each R has 16 bits or fewer, and takes half a word. */
LANE_INLINE int philox_block_shift(bool halves) { return halves ? 7 : 6; }

/* The lanes take the counters from `first` + `lane`, within a block. */
LANE_INLINE philox_state philox_start(uint64_t first, uint32_t lane, uint64_t stream) {
    return (philox_state){{v_lane_index() + ((uint32_t)first + lane),
                           v_splat_bits((uint32_t)(first >> 32)), v_splat_bits((uint32_t)stream),
                           v_splat_bits((uint32_t)(stream >> 32))}};
}

/* R for the value that is `field` times PHILOX_COUNTERS after each lane's first. */
LANE_INLINE vbits philox_field(philox_state state, int field, int bits, bool halves) {
    if (!halves) return state.words[field] >> (32 - bits);
    const vbits both = state.words[field / 2];
    return field % 2 ? both >> (32 - bits) : (both & 0xFFFF) >> (16 - bits);
}

/* Where v_mul_high() swaps lanes, a low half stays as it is: the next round's high half, which it
 * meets, has been swapped twice. The first round's are the same in every lane. */
LANE_INLINE philox_state philox_round(const philox_key *key, int round, philox_state state) {
    const vbits first = v_splat_bits(0xD2511F53U);
    const vbits second = v_splat_bits(0xCD9E8D57U);
    const vbits *words = state.words;
    return (philox_state){
        {v_mul_high(words[2], second) ^ (words[1] ^ key->low[round]), words[2] * second,
         v_mul_high(words[0], first) ^ (words[3] ^ key->high[round]), words[0] * first}};
}

/* After the last round, puts every word's lanes in order. */
LANE_INLINE philox_state philox_finish(philox_state state) {
#ifdef LANES_REORDER_PRODUCTS
    state.words[1] = v_product_order(state.words[1]);
    state.words[3] = v_product_order(state.words[3]);
#endif
    return state;
}

#endif

/* The random bits of stochastic rounding, in the order of docs/reference/schemes.md. */
#ifndef RDL_KERNELS_CAST_RANDOM_H
#define RDL_KERNELS_CAST_RANDOM_H

#include "kernels/kernels.h"
#include "math/dtype.h"
#include "math/philox.h"

/* Two vectors of counters at once hide the multiplier's latency. */
enum { RANDOM_CHAINS = (int)LANES < (int)PHILOX_COUNTERS ? 2 : 1 };

LANE_INLINE void random_store(philox_state state, int bits, bool halves, uint32_t *out) {
    UNROLLED for (int field = 0; field < 8; field++) {
        if (!halves && field >= 4) return;
        v_store_bits(out + (int64_t)field * PHILOX_COUNTERS,
                     philox_field(state, field, bits, halves));
    }
}

LANE_INLINE void random_block(const philox_key *key, uint64_t counter, uint64_t stream, int bits,
                              bool halves, uint32_t *restrict out) {
    for (uint32_t lane = 0; lane < PHILOX_COUNTERS; lane += RANDOM_CHAINS * LANES) {
        philox_state state[RANDOM_CHAINS];
        UNROLLED for (uint32_t i = 0; i < RANDOM_CHAINS; i++) {
            state[i] = philox_start(counter, lane + i * LANES, stream);
        }
        UNROLLED for (int round = 0; round < PHILOX_ROUNDS; round++) {
            UNROLLED for (int i = 0; i < RANDOM_CHAINS; i++) {
                state[i] = philox_round(key, round, state[i]);
            }
        }
        UNROLLED for (int64_t i = 0; i < RANDOM_CHAINS; i++) {
            random_store(philox_finish(state[i]), bits, halves, out + lane + i * LANES);
        }
    }
}

static const uint32_t *kernel_random(uint64_t seed, uint64_t stream, uint64_t index, int64_t count,
                                     int bits, uint32_t *buffer, const void *fetch) {
    const bool halves = bits <= 16;
    const int block_shift = philox_block_shift(halves);
    const uint64_t block = (uint64_t)1 << block_shift;
    const uint64_t skipped = index & (block - 1);
    philox_key key;
    philox_prepare(&key, seed);
    for (uint64_t done = 0; done < skipped + (uint64_t)count; done += block) {
        const uint64_t counter = ((index + done) >> block_shift) * PHILOX_COUNTERS;
        if (fetch) prefetch(fetch, 2 * (int64_t)done, 2 * RDL_RANDOM_BLOCK);
        random_block(&key, counter, stream, bits, halves, buffer + done);
    }
    return buffer + skipped;
}

static void kernel_shift_random(const uint32_t *random, int64_t count, uint32_t shift, int bits,
                                uint32_t *out) {
    const word mask = UINT32_MAX >> (32 - bits);
    for (int64_t i = 0; i < count; i += CHUNK) {
        UNROLLED for (int64_t k = i; k < i + CHUNK; k += LANES) {
            v_store_bits(out + k, (v_load_bits(random + k) + shift) & mask);
        }
    }
}

#endif

/* The random bits of a tile. A counter serves values that lie 16 apart, so the threads draw into
 * shared memory. */
#ifndef RDL_CUDA_RANDOM_CUH
#define RDL_CUDA_RANDOM_CUH

#include "cuda/lanes.cuh"

struct tile_random {
    alignas(16) uint32_t draws[RDL_CUDA_TILE + RDL_RANDOM_BLOCK + RDL_CUDA_UNIT];
};

/* R for at most a tile of values from `index`. The whole block calls it, and gets the first's. */
DEVICE const uint32_t *draw_tile(tile_random &tile, uint64_t seed, uint64_t stream, uint64_t index,
                                 int count, int bits) {
    using namespace narrow;
    const bool halves = bits <= 16;
    const int shift = philox_block_shift(halves), skipped = (int)(index & ((1U << shift) - 1));
    __syncthreads();
    for (int i = (int)threadIdx.x; i / PHILOX_COUNTERS << shift < skipped + count;
         i += RDL_CUDA_THREADS) {
        const int done = i / PHILOX_COUNTERS << shift, lane = i % PHILOX_COUNTERS;
        philox_key key;
        philox_prepare(&key, seed);
        philox_state state = philox_start(((index + (uint64_t)done) >> shift) * PHILOX_COUNTERS,
                                          (uint32_t)lane, stream);
        UNROLLED for (int round = 0; round < PHILOX_ROUNDS; round++) state =
            philox_round(&key, round, state);
        uint32_t *out = tile.draws + done + lane;
        if (halves) {
            UNROLLED for (int k = 0; k < 8; k++) out[k * PHILOX_COUNTERS] =
                philox_field(state, k, bits, true);
        } else {
            UNROLLED for (int k = 0; k < 4; k++) out[k * PHILOX_COUNTERS] =
                philox_field(state, k, bits, false);
        }
    }
    __syncthreads();
    return tile.draws + skipped;
}

/* R for one index, for a thread by itself. */
DEVICE uint32_t draw_one(uint64_t seed, uint64_t stream, uint64_t index, int bits) {
    using namespace narrow;
    const bool halves = bits <= 16;
    const int shift = philox_block_shift(halves), inside = (int)(index & ((1U << shift) - 1));
    philox_key key;
    philox_prepare(&key, seed);
    philox_state state = philox_start((index >> shift) * PHILOX_COUNTERS,
                                      (uint32_t)inside % PHILOX_COUNTERS, stream);
    UNROLLED for (int round = 0; round < PHILOX_ROUNDS; round++) {
        state = philox_round(&key, round, state);
    }
    /* The word moves to the front, as an index that varies would take the state out of registers.
     */
    const int field = inside / PHILOX_COUNTERS, place = halves ? field / 2 : field;
    UNROLLED for (int k = 1; k < 4; k++) state.words[0] =
        k == place ? state.words[k] : state.words[0];
    return halves && field % 2 ? philox_field(state, 1, bits, true)
                               : philox_field(state, 0, bits, halves);
}

DEVICE void take_draws(const uint32_t *draws, uint32_t random[RDL_CUDA_UNIT]) {
    if ((uintptr_t)draws % 16 == 0) {
        const uint4 low = *(const uint4 *)draws, high = *(const uint4 *)(draws + 4);
        const uint32_t all[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) random[i] = all[i];
    } else {
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) random[i] = draws[i];
    }
}

#endif

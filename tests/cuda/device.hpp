/* As much of CUDA's language as the kernels use, for a host compiler. */
#ifndef RDL_TESTS_DEVICE_HPP
#define RDL_TESTS_DEVICE_HPP

#include <cstdint>
#include <cstring>

#define __device__
#define __global__
#define __forceinline__ inline __attribute__((unused))
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static /* One block runs at a time. */

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct launch_index {
    unsigned x;
};

extern launch_index threadIdx, blockIdx, gridDim;

/* `place` is the barrier's file and line. */
void wait_for_block(const char *place);
#define EMULATOR_TEXT(line) #line
#define EMULATOR_PLACE(line) __FILE__ ":" EMULATOR_TEXT(line)
#define __syncthreads() wait_for_block(EMULATOR_PLACE(__LINE__))

/* Waits for the whole warp, and gives what each of its threads passed. */
const uint64_t *exchange_in_warp(unsigned mask, uint64_t value);

template <typename T> T __shfl_sync(unsigned mask, T value, int lane) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    memcpy(&value, exchange_in_warp(mask, bits) + lane, sizeof value);
    return value;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int step) {
    return __shfl_sync(mask, value, (int)(threadIdx.x % 32) ^ step);
}

inline bool __all_sync(unsigned mask, bool holds) {
    const uint64_t *all = exchange_in_warp(mask, holds);
    for (int lane = 0; lane < 32; lane++)
        holds &= all[lane] != 0;
    return holds;
}

/* Threads change only at barriers, so any operation is atomic. */
template <typename T> void atomicMax(T *place, T value) {
    *place = value > *place ? value : *place;
}
template <typename T> void atomicMin(T *place, T value) {
    *place = value < *place ? value : *place;
}
template <typename T> void atomicAdd(T *place, T value) { *place += value; }

struct emulated_kernel {
    const char *name;
    void (*run)(const void *job);
};

/* Ends with a NULL name. */
extern const emulated_kernel emulated_kernels[];

/* Runs every thread of every block, in the order that $EMULATOR_ORDER names. Returns why it could
 * not, or NULL. */
const char *run_grid(const emulated_kernel &kernel, unsigned blocks, unsigned threads,
                     const void *job);

#endif

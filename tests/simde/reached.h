/* Which emulated instruction sets a program has used. */
#ifndef RDL_TESTS_REACHED_H
#define RDL_TESTS_REACHED_H

#include <stdatomic.h>

enum {
    REACHED_AVX512,
    REACHED_AVX512BW,
    REACHED_AVX512_VNNI,
    REACHED_AVX_VNNI,
    REACHED_AVX512_BF16,
    REACHED_COUNT
};

extern atomic_bool reached[REACHED_COUNT];

#define REACH(set) atomic_store_explicit(&reached[REACHED_##set], 1, memory_order_relaxed)

#endif

/* Cuts one allocation into arrays. A first pass, without memory, only adds up their sizes. */
#ifndef RDL_TENSOR_ARENA_H
#define RDL_TENSOR_ARENA_H

#include "tensor/shape.h"

typedef struct rdl_arena {
    char *memory;
    int64_t used; /* INT64_MAX after an overflow, which no allocation then satisfies. */
} rdl_arena;

static inline int64_t rdl_round_up(int64_t x, int64_t unit) { return rdl_ceil_div(x, unit) * unit; }

/* `count` items of `size` bytes, aligned to a cache line. */
static inline void *rdl_arena_take(rdl_arena *arena, int64_t count, int64_t size) {
    void *taken = arena->memory ? arena->memory + arena->used : NULL;
    int64_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > INT64_MAX / 2 ||
        __builtin_add_overflow(arena->used, rdl_round_up(bytes, 64), &arena->used)) {
        arena->used = INT64_MAX;
    }
    return taken;
}

#endif

/* The random bits of a parameter at one step: each is the sum of a draw for the value's place in
 * its row of 2048 and a draw for the row. A draw for every value would cost a quarter of a step. */
#ifndef RDL_OPTIMIZER_STEP_RANDOM_H
#define RDL_OPTIMIZER_STEP_RANDOM_H

#include "storage/plane.h"

typedef struct rdl_step_random {
    _Alignas(64) uint32_t sums[RDL_SPAN + RDL_PADDING];
    uint32_t places[RDL_SPAN + 2 * RDL_RANDOM_BLOCK], rows[3 * RDL_RANDOM_BLOCK];
    const rdl_narrow_kernels *kernels;
    uint64_t seed, stream, offset;
    int64_t place_count;
    /* What the arrays hold. */
    int bits;
    int64_t begin;
    uint64_t row_block;
} rdl_step_random;

static inline uint64_t rdl_step_stream(const rdl_parameter *parameter) {
    return ((uint64_t)parameter->step << 32) + parameter->key;
}

/* For a parameter of `count` values. */
void rdl_step_random_start(rdl_step_random *random, const rdl_narrow_kernels *kernels,
                           uint64_t seed, const rdl_parameter *parameter, int64_t count);

/* R of `bits` bits for at most RDL_SPAN values from `begin`, as a padded array. NULL for 0 bits. */
const uint32_t *rdl_step_random_at(rdl_step_random *random, int bits, int64_t begin, int64_t count);

#endif

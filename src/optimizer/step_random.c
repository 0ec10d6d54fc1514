#include "optimizer/step_random.h"

#define NO_BLOCK UINT64_MAX

void rdl_step_random_start(rdl_step_random *random, const rdl_narrow_kernels *kernels,
                           uint64_t seed, const rdl_parameter *parameter, int64_t count) {
    random->kernels = kernels;
    random->seed = seed;
    random->stream = rdl_step_stream(parameter);
    random->offset = parameter->offset;
    random->place_count = rdl_min(RDL_SPAN, (int64_t)(parameter->offset % RDL_SPAN) + count);
    random->bits = 0;
}

static uint32_t draw_for_row(rdl_step_random *random, uint64_t row) {
    const uint64_t index = RDL_SPAN + row, block = index / RDL_RANDOM_BLOCK;
    if (block != random->row_block) {
        random->kernels->random(random->seed, random->stream, block * RDL_RANDOM_BLOCK,
                                RDL_RANDOM_BLOCK, random->bits, random->rows, NULL);
        random->row_block = block;
    }
    return random->rows[index % RDL_RANDOM_BLOCK];
}

const uint32_t *rdl_step_random_at(rdl_step_random *random, int bits, int64_t begin,
                                   int64_t count) {
    if (bits == 0) return NULL;
    if (bits != random->bits) {
        random->kernels->random(random->seed, random->stream, 0, random->place_count, bits,
                                random->places, NULL);
        random->bits = bits;
        random->row_block = NO_BLOCK;
    } else if (begin == random->begin) {
        return random->sums;
    }
    random->begin = begin;
    for (int64_t done = 0; done < count;) {
        const uint64_t index = random->offset + (uint64_t)(begin + done);
        const int64_t place = (int64_t)(index % RDL_SPAN);
        const int64_t length = rdl_min(count - done, RDL_SPAN - place);
        random->kernels->shift_random(random->places + place, length,
                                      draw_for_row(random, index / RDL_SPAN), bits,
                                      random->sums + done);
        done += length;
    }
    return random->sums;
}

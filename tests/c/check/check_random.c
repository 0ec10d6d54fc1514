#include <inttypes.h>

#include "harness.h"

/* Often just before a carry: into the counter's high word, or out of the index altogether. */
static uint64_t draw_index(void) {
    const uint64_t carries[] = {0, UINT64_C(1) << 32, UINT64_C(1) << 34, UINT64_C(1) << 35};
    if (draw_one_in(2)) return draw_bits(draw_between(1, 64));
    const uint64_t carry = carries[draw_between(0, 3)];
    return carry - (uint64_t)draw_between(0, 100);
}

static void trial_random(const check_target *target, int64_t count) {
    const uint64_t seed = draw_bits(64);
    const uint64_t stream = draw_bits(64);
    const uint64_t index = draw_index();
    const int bits = draw_between(1, 32);
    const int64_t room = count + INT64_C(2) * RDL_RANDOM_BLOCK;
    uint32_t *buffer = buffer_new("buffer", BUFFER_ALIGNED, NULL, room, sizeof *buffer);
    report_describe(", seed 0x%" PRIx64 ", stream 0x%" PRIx64 ", index 0x%" PRIx64 ", %d bits",
                    seed, stream, index, bits);

    const uint32_t *first = target->kernels.narrow->only.random(
        seed, stream, index, count, bits, buffer, draw_one_in(2) ? buffer : NULL);
    /* A span reads it as a padded array. */
    if (first < buffer || first + count + RDL_PADDING > buffer + room) {
        report_failure("the result and its padding are not within the buffer");
    }
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        expect_bits("R", i, first[i], reference_random(seed, stream, index + (uint64_t)i, bits));
    }
}

static void bench_random(const check_target *target) {
    const int64_t room = MAX_COUNT + 2 * RDL_RANDOM_BLOCK;
    uint32_t *buffer = buffer_new("buffer", BUFFER_ALIGNED, NULL, room, sizeof *buffer);
    for (int bits = 16; bits <= 32; bits += 16) {
        for (timer t = timer_start(bits == 16 ? "16 bits" : "32 bits"); timer_continues(&t);) {
            target->kernels.narrow->only.random(1, 0, 0, MAX_COUNT, bits, buffer, NULL);
        }
    }
}

static void trial_shift(const check_target *target, int64_t count) {
    static uint64_t draws[MAX_COUNT];
    const int bits = draw_between(1, 32);
    const uint64_t shift = draw_bits(bits);
    for (int64_t i = 0; i < count; i++)
        draws[i] = draw_bits(bits);
    const uint32_t *random = buffer_freeze(buffer_new("random", BUFFER_PADDED, draws, count, 4));
    uint32_t *out = buffer_new("out", BUFFER_PADDED, NULL, count, 4);
    report_describe(", shift %" PRIu64 ", %d bits", shift, bits);

    target->kernels.narrow->only.shift_random(random, count, (uint32_t)shift, bits, out);
    for (int64_t i = 0; i < count && !report_failed(); i++)
        expect_bits("R", i, out[i], (draws[i] + shift) % (UINT64_C(1) << bits));
}

static void bench_shift(const check_target *target) {
    uint32_t *random = buffer_new("random", BUFFER_PADDED, NULL, MAX_COUNT, 4);
    uint32_t *out = buffer_new("out", BUFFER_PADDED, NULL, MAX_COUNT, 4);
    for (timer t = timer_start("16 bits"); timer_continues(&t);)
        target->kernels.narrow->only.shift_random(random, MAX_COUNT, 1, 16, out);
}

const check_kernel check_random[] = {
    {"random.random", NARROW, 2000, trial_random, bench_random},
    {"random.shift", NARROW, 255, trial_shift, bench_shift},
    {0},
};

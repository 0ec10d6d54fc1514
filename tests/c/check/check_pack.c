#include "harness.h"

enum { MAX_POSITION = 40, MAX_BYTES = 4 * MAX_COUNT + MAX_POSITION };

static uint64_t codes[MAX_COUNT], bytes[MAX_BYTES];

typedef struct layout {
    int bits;
    int64_t position, size;
} layout;

/* Also fills `bytes` with garbage. */
static layout draw_layout(int64_t count) {
    layout drawn = {.bits = draw_between(1, draw_one_in(2) ? 8 : 31)};
    drawn.position = draw_between(0, MAX_POSITION);
    if (count == 0 || draw_one_in(2)) drawn.position -= drawn.position % 8;
    drawn.size = (drawn.position + count * drawn.bits + 7) / 8;
    for (int64_t i = 0; i < drawn.size; i++)
        bytes[i] = draw_bits(8);
    report_describe(", %d bits from bit %d", drawn.bits, (int)drawn.position);
    return drawn;
}

static void trial_pack(const check_target *target, int64_t count) {
    const layout drawn = draw_layout(count);
    for (int64_t i = 0; i < count; i++)
        codes[i] = draw_bits(drawn.bits);
    void *source = buffer_new("codes", BUFFER_PADDED, codes, count, rdl_code_size(drawn.bits));
    uint8_t *packed = buffer_new("bytes", BUFFER_UNALIGNED, bytes, drawn.size, 1);

    target->kernels.wide->only.pack(source, drawn.bits, count, packed, drawn.position);
    reference_pack(codes, drawn.bits, count, bytes, drawn.position);
    for (int64_t i = 0; i < drawn.size && !report_failed(); i++) {
        expect_bits("bytes", i, packed[i], bytes[i]);
    }
}

static void trial_unpack(const check_target *target, int64_t count) {
    const layout drawn = draw_layout(count);
    const int code_size = rdl_code_size(drawn.bits);
    const uint8_t *packed =
        buffer_freeze(buffer_new("bytes", BUFFER_UNALIGNED, bytes, drawn.size, 1));
    void *out = buffer_new("codes", BUFFER_PADDED, NULL, count, code_size);

    target->kernels.wide->only.unpack(packed, drawn.position, drawn.bits, count, out);
    reference_unpack(bytes, drawn.position, drawn.bits, count, codes);
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        expect_bits("codes", i, buffer_entry(out, i, code_size), codes[i]);
    }
}

static void trial_high_first(const check_target *target, int64_t count) {
    const int64_t pairs = count / 2;
    for (int64_t i = 0; i < pairs; i++) {
        bytes[i] = draw_bits(8);
        codes[2 * i] = bytes[i] / 16;
        codes[2 * i + 1] = bytes[i] % 16;
    }
    const uint8_t *given =
        buffer_freeze(buffer_new("given", BUFFER_UNALIGNED, codes, 2 * pairs, 1));
    uint8_t *packed = buffer_new("bytes", BUFFER_UNALIGNED, NULL, pairs, 1);
    uint8_t *unpacked = buffer_new("codes", BUFFER_UNALIGNED, NULL, 2 * pairs, 1);

    target->kernels.wide->only.pack_high_first(given, pairs, packed);
    target->kernels.wide->only.unpack_high_first(packed, pairs, unpacked);
    for (int64_t i = 0; i < 2 * pairs && !report_failed(); i++) {
        expect_bits("bytes", i / 2, packed[i / 2], bytes[i / 2]);
        expect_bits("codes", i, unpacked[i], codes[i]);
    }
}

static void bench_high_first(const check_target *target) {
    static const uint64_t zeros[MAX_COUNT];
    uint8_t *unpacked = buffer_new("codes", BUFFER_PADDED, zeros, MAX_COUNT, 1);
    uint8_t *packed = buffer_new("bytes", BUFFER_UNALIGNED, zeros, MAX_COUNT, 1);
    for (timer t = timer_start("pack"); timer_continues(&t);)
        target->kernels.wide->only.pack_high_first(unpacked, MAX_COUNT / 2, packed);
    for (timer t = timer_start("unpack"); timer_continues(&t);)
        target->kernels.wide->only.unpack_high_first(packed, MAX_COUNT / 2, unpacked);
}

static void bench(const check_target *target, bool pack) {
    static const struct {
        const char *label;
        int bits;
    } cases[] = {{"2 bits", 2}, {"4 bits", 4}, {"6 bits", 6}, {"12 bits", 12}};
    const rdl_wide_kernels *kernels = &target->kernels.wide->only;
    /* Zeros are still valid codes after packing has overwritten them. */
    static const uint64_t zeros[MAX_COUNT];
    void *unpacked = buffer_new("codes", BUFFER_PADDED, zeros, MAX_COUNT, 2);
    uint8_t *packed = buffer_new("bytes", BUFFER_UNALIGNED, zeros, MAX_COUNT, 2);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        for (timer t = timer_start(cases[i].label); timer_continues(&t);) {
            if (pack) kernels->pack(unpacked, cases[i].bits, MAX_COUNT, packed, 0);
            if (!pack) kernels->unpack(packed, 0, cases[i].bits, MAX_COUNT, unpacked);
        }
    }
}

static void bench_pack(const check_target *target) { bench(target, true); }
static void bench_unpack(const check_target *target) { bench(target, false); }

const check_kernel check_pack[] = {
    {"pack.pack", WIDE, 5000, trial_pack, bench_pack},
    {"pack.unpack", WIDE, 5000, trial_unpack, bench_unpack},
    {"pack.high_first", WIDE, 1000, trial_high_first, bench_high_first},
    {0},
};

#include "fuzz.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "kernels/matmul/matmul.h"
#include "packed.h"

enum { MOST_BLOCKS = 4096, MOST_CONTEXTS = 8 };

static const uint8_t *next, *end;
static void *blocks[MOST_BLOCKS];
static size_t block_count;
static rdl_context *contexts[MOST_CONTEXTS + 1];
static long inputs, accepted;

size_t bytes_left(void) { return (size_t)(end - next); }

uint64_t take_bits(int bytes) {
    uint64_t bits = 0;
    for (int i = 0; i < bytes && next < end; i++)
        bits |= (uint64_t)*next++ << 8 * i;
    return bits;
}

int64_t take(int64_t low, int64_t high) {
    const uint64_t count = (uint64_t)(high - low) + 1;
    return low + (int64_t)(take_bits(count <= 256 ? 1 : count <= 65536 ? 2 : 4) % count);
}

/* Not on the last value, since the fuzzer likes bytes of all ones. */
bool one_in(int count) { return take(0, count - 1) == count / 2; }

static int64_t wild(void) {
    if (one_in(8)) return (int64_t)take_bits(8);
    const uint64_t near = (UINT64_C(1) << take(0, 63)) + (uint64_t)take(-2, 1);
    return (int64_t)(one_in(4) ? 0 - near : near);
}

int64_t rarely_wild(int64_t usual) { return one_in(64) ? wild() : usual; }

float rarely_wild_float(float usual) {
    static const float edges[] = {0, FLT_TRUE_MIN, FLT_MIN, 1e-20F, 1e20F, FLT_MAX, INFINITY, NAN};
    if (!one_in(16)) return usual;
    float value = TAKE_FROM(edges);
    if (one_in(2)) memcpy(&value, &(uint32_t){(uint32_t)take_bits(4)}, sizeof value);
    return one_in(4) ? -value : value;
}

void *block(size_t size) {
    /* ASan lets a program use the first byte of an empty block, so this gives the end of one. */
    uint8_t *memory = malloc(size ? size : 1);
    EXPECT(memory && block_count < MOST_BLOCKS);
    blocks[block_count++] = memory;
    return size ? memset(memory, UNTOUCHED, size) : memory + 1;
}

void fill_bytes(void *bytes, size_t size) {
    const int64_t kind = take(0, 3);
    uint64_t seed = take_bits(kind == 2 ? 4 : 1);
    for (size_t i = 0; i < size; i++) {
        ((uint8_t *)bytes)[i] = (uint8_t)(kind == 2             ? seed >> i % 4 * 8
                                          : kind == 3 && i < 32 ? take_bits(1)
                                                                : next_random(&seed));
    }
}

uint8_t *damage(const uint8_t *bytes, size_t *size) {
    const size_t whole = *size;
    if (one_in(32)) *size = (size_t)take(0, (int64_t)whole + 64);
    uint8_t *copy = block(*size);
    memcpy(copy, bytes, *size < whole ? *size : whole);
    for (int64_t edits = one_in(4) ? take(2, 4) : 1; edits > 0 && *size >= 8; edits--) {
        /* The start of a file decides the most. */
        const int64_t last = (int64_t)*size - 8, reach = one_in(4) && last > 255 ? 255 : last;
        uint8_t *at = copy + take(0, reach);
        switch (take(0, 3)) {
        case 0: *at = (uint8_t)(*at + take(0, 4) - 2); break;
        case 1: *at = (uint8_t)take_bits(1); break;
        case 2: memcpy(at, &(int64_t){wild()}, 4); break;
        default: memcpy(at, &(int64_t){wild()}, 8);
        }
    }
    return copy;
}

rdl_context *context_at(size_t index) { return contexts[index]; }

void forget_error(void) { rdl_set_error("%s", ""); }

bool is_accepted(const char *file, int line, rdl_status status) {
    const bool known = status == RDL_UNREPRESENTABLE || status == RDL_OUT_OF_MEMORY;
    if (status != RDL_OK)
        expect_status(file, line, status, known ? status : RDL_INVALID_ARGUMENT, "");
    return status == RDL_OK;
}

static void report(void) {
    fprintf(stderr, "past validation: %ld%% of %ld inputs\n", inputs ? 100 * accepted / inputs : 0,
            inputs);
}

static void start(void) {
    static int tasks;
    for (size_t i = 0; rdl_kernel_set_at(i) && i < MOST_CONTEXTS; i++) {
        contexts[i] = create_context_for(
            i, (rdl_context_options){0, NULL, (int)i + 1, run_in_reverse, &tasks});
    }
    EXPECT(atexit(report) == 0);
}

/* A size that no machine has must be refused as it would be there. */
const char *__asan_default_options(void) { /* NOLINT(bugprone-reserved-identifier) */
    return "allocator_may_return_null=1:max_allocation_size_mb=64:quarantine_size_mb=32";
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (inputs++ == 0) start();
    next = data;
    end = data + size;
    accepted += try_input();
    while (block_count > 0)
        free(blocks[--block_count]);
    return 0;
}

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "harness.h"

/* A slot's memory is a whole number of pages, whichever size they have. */
enum { SLOTS = 16, CAPACITY = 65536, GUARD = 128 };

typedef struct slot {
    const char *name;
    uint8_t *memory; /* Between two regions that cannot be accessed. */
    int64_t start, end;
    int64_t width, stride; /* Of its rows, in bytes; 0 if it has no gaps. */
    bool frozen;
    uint8_t original[CAPACITY];
} slot;

static slot slots[SLOTS];
static int slots_used;
static bool aligned;

static void give_up(const char *reason) {
    printf("cannot make a buffer: %s\n", reason);
    exit(2);
}

static uint8_t *map_memory(void) {
    uint8_t *region =
        mmap(NULL, (size_t)3 * CAPACITY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) give_up("mmap failed");
    if (mprotect(region + CAPACITY, CAPACITY, PROT_READ | PROT_WRITE) != 0)
        give_up("mprotect failed");
    return region + CAPACITY;
}

static int64_t draw_start(int64_t size, int64_t alignment) {
    const int place = draw_between(0, 3);
    if (aligned || place == 0) return 0;
    const int64_t start = place == 1 ? GUARD + draw_between(0, 63) : CAPACITY - size;
    return start - start % alignment;
}

static int64_t guard_start(const slot *buffer) { return rdl_max(buffer->start - GUARD, 0); }
static int64_t guard_end(const slot *buffer) { return rdl_min(buffer->end + GUARD, CAPACITY); }

static void remember(slot *buffer, int64_t start, int64_t end) {
    memcpy(buffer->original + start, buffer->memory + start, (size_t)(end - start));
}

/* All ones is a NaN in every dtype, and so spoils any result that it leaks into. */
static void fill_with_garbage(slot *buffer) {
    const bool ones = draw_one_in(2);
    for (int64_t at = guard_start(buffer) / 8 * 8; at < guard_end(buffer); at += 8) {
        const uint64_t word = ones ? UINT64_MAX : draw_bits(64);
        memcpy(buffer->memory + at, &word, sizeof word);
    }
}

void *buffer_new(const char *name, buffer_kind kind, const uint64_t *entries, int64_t count,
                 int64_t entry_size) {
    const int64_t size = (count + (kind == BUFFER_PADDED ? RDL_PADDING : 0)) * entry_size;
    if (slots_used == SLOTS || size > CAPACITY - 2 * GUARD) give_up("too many, or too large");
    slot *buffer = &slots[slots_used++];
    if (!buffer->memory) buffer->memory = map_memory();

    const int64_t alignment = kind == BUFFER_UNALIGNED ? 1 : entry_size;
    buffer->name = name;
    buffer->frozen = false;
    buffer->width = buffer->stride = 0;
    buffer->start = draw_start(size, kind == BUFFER_STREAMED ? 16 : alignment);
    buffer->end = buffer->start + size;
    fill_with_garbage(buffer);
    remember(buffer, guard_start(buffer), guard_end(buffer));

    uint8_t *bytes = buffer->memory + buffer->start;
    for (int64_t i = 0; entries && i < count; i++) {
        memcpy(bytes + i * entry_size, &entries[i], (size_t)entry_size); /* Little-endian. */
    }
    return bytes;
}

void *buffer_of_rows(const char *name, int64_t rows, int64_t width, int64_t stride,
                     int64_t entry_size) {
    void *bytes = buffer_new(name, BUFFER_ALIGNED, NULL, (rows - 1) * stride + width, entry_size);
    slots[slots_used - 1].width = width * entry_size;
    slots[slots_used - 1].stride = stride * entry_size;
    return bytes;
}

void *buffer_freeze(void *buffer) {
    for (slot *each = slots; each < slots + slots_used; each++) {
        if (each->memory + each->start != buffer) continue;
        each->frozen = true;
        remember(each, each->start, each->end);
    }
    return buffer;
}

void *buffer_of_reals(const char *name, buffer_kind kind, const double *reals, int64_t count,
                      rdl_dtype real) {
    static uint64_t entries[MAX_COUNT];
    for (int64_t i = 0; i < count; i++)
        entries[i] = reference_bits(real, reals[i]);
    return buffer_new(name, kind, entries, count, rdl_dtype_size(real));
}

rdl_extremes buffer_of_extremes(buffer_kind kind, rdl_scale_rule rule,
                                const reference_extremes *extremes, int64_t count, rdl_dtype real) {
    static double above[MAX_COUNT], below[MAX_COUNT];
    for (int64_t i = 0; i < count; i++) {
        above[i] = extremes[i].above;
        below[i] = extremes[i].below;
    }
    rdl_extremes buffers = {buffer_of_reals("above", kind, above, count, real), NULL};
    if (rdl_rule_measures_below(rule))
        buffers.below = buffer_of_reals("below", kind, below, count, real);
    return buffers;
}

uint64_t buffer_entry(const void *buffer, int64_t index, int64_t entry_size) {
    uint64_t entry = 0;
    memcpy(&entry, (const uint8_t *)buffer + index * entry_size, (size_t)entry_size);
    return entry;
}

double buffer_real(const void *buffer, int64_t index, rdl_dtype real) {
    return reference_value(real, buffer_entry(buffer, index, rdl_dtype_size(real)));
}

static void expect_unchanged(const slot *buffer, int64_t start, int64_t end) {
    if (memcmp(buffer->memory + start, buffer->original + start, (size_t)(end - start)) == 0)
        return;
    while (buffer->memory[start] == buffer->original[start])
        start++;
    report_failure("byte %d of `%s`, which has %d, was overwritten", (int)(start - buffer->start),
                   buffer->name, (int)(buffer->end - buffer->start));
}

void buffers_release(void) {
    for (const slot *each = slots; each < slots + slots_used; each++) {
        expect_unchanged(each, guard_start(each), each->frozen ? each->end : each->start);
        expect_unchanged(each, each->end, guard_end(each));
        for (int64_t row = each->start; each->stride && row + each->stride < each->end;
             row += each->stride)
            expect_unchanged(each, row + each->width, row + each->stride);
    }
    slots_used = 0;
}

void buffers_align(void) { aligned = true; }

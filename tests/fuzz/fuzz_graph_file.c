/* The reader of converted graphs, on damaged files whose length and checksum are made right. */
#include <string.h>

#include "converted.h"
#include "random_graph.h"

enum { SIZE_PLACE = 16, HEADER_SIZE = 24, CHECKSUM_SIZE = 4 };

static uint8_t *take_file(size_t *size) {
    builder b = start_graph(take_bits(2), one_in(2));
    rdl_node input = {
        .op = RDL_OP_INPUT, .name = "x", .rank = (int32_t)draw(&b, 2, 4), .shape = {1}};
    for (int axis = 1; axis < input.rank; axis++)
        input.shape[axis] = draw(&b, 1, 5);
    int32_t x = add_node(&b, input, -1, -1);
    for (int64_t nodes = take(1, 3); nodes > 0; nodes--)
        x = add_random(&b, x);
    add_node(&b, (rdl_node){.op = RDL_OP_OUTPUT}, x, -1);
    rdl_graph *converted = finish_graph(&b);
    uint8_t *bytes = save_graph(converted, size);
    rdl_graph_free(converted);
    return bytes;
}

static void seal(uint8_t *bytes, size_t size) {
    memcpy(bytes + SIZE_PLACE, &(uint64_t){size}, sizeof(uint64_t));
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size - CHECKSUM_SIZE; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1) * 0xEDB88320U;
    }
    memcpy(bytes + size - CHECKSUM_SIZE, &(uint32_t){~crc}, CHECKSUM_SIZE);
}

bool try_input(void) {
    size_t size;
    uint8_t *bytes = take_file(&size);
    bytes = damage(bytes, &size);
    if (size >= HEADER_SIZE + CHECKSUM_SIZE && !one_in(64)) seal(bytes, size);
    rdl_graph *loaded = NULL;
    const bool accepted = ACCEPTED(rdl_graph_load(bytes, size, &loaded));
    EXPECT(accepted == (loaded != NULL));
    if (accepted) check_converted(loaded);
    rdl_graph_free(loaded);
    return accepted;
}

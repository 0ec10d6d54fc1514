/* Tables of 16 floats, on 32-bit lanes. An ISA header may define LANES_NIBBLE_TABLES, and its own
 * form of each thing here. */
#ifndef RDL_LANES_NIBBLES_H
#define RDL_LANES_NIBBLES_H

#include "lanes/lanes.h"

#if LANE_BITS == 32 && !defined(LANES_NIBBLE_TABLES)

typedef struct nibble_table {
    word items[16];
} nibble_table;

LANE_INLINE nibble_table v_nibble_table(const float values[16]) {
    nibble_table table;
    memcpy(table.items, values, sizeof table.items);
    return table;
}

/* The values of a chunk of codes, each in a byte of its own and below 16. */
LANE_INLINE void v_nibbles_of_bytes(const nibble_table *table, const char *codes,
                                    vreal out[UNROLL]) {
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        out[k] = v_real(v_lookup(table->items, v_load_narrow(codes + k * LANES, 1), 16));
    }
}

#endif

#endif

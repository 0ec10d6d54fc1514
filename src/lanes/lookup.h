/* Table lookups one lane at a time, for the lanes that have no better way. */
#ifndef RDL_LANES_LOOKUP_H
#define RDL_LANES_LOOKUP_H

#include "lanes/lanes.h"

LANE_INLINE vbits v_gather(const word *table, vbits index) {
    signed_word places[LANES];
    word items[LANES];
    v_store_bits(places, index);
    UNROLLED for (int i = 0; i < LANES; i++) items[i] = table[places[i]];
    return v_load_bits(items);
}

LANE_INLINE vbits v_lookup_bytes(const word *table, const uint8_t *places) {
    word items[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) items[i] = table[places[i]];
    return v_load_bits(items);
}

#ifndef LANES_SHUFFLE_TABLES
LANE_INLINE vbits v_lookup(const word *table, vbits index, int size) {
    (void)size;
    return v_gather(table, index);
}
#endif

#endif

/* Packing codes of any width. Within each 64-bit word of unpacked codes, neighbours close up in
 * pairs, then pairs of pairs, leaving one field; the fields then follow each other in the bytes. */
#ifndef RDL_KERNELS_CAST_PACK_H
#define RDL_KERNELS_CAST_PACK_H

#include "kernels/kernels.h"
#include "math/dtype.h"

enum { PACK_LOOKAHEAD = 1024 }; /* Bytes */

/* In each slot of 2 * `slot` bits, the lowest `bits`. */
LANE_INLINE uint64_t low_of_pairs(int slot, int bits) {
    const uint64_t ones = slot == 32 ? 1 : UINT64_MAX / ((UINT64_C(1) << 2 * slot) - 1);
    return ones * ((UINT64_C(1) << bits) - 1);
}

LANE_INLINE vbits close_up(vbits x, int code_bits, int bits) {
    UNROLLED for (int slot = code_bits, used = bits; slot < 64; slot *= 2, used *= 2) {
        const uint64_t low = low_of_pairs(slot, used);
        x = (x & low) | ((x & ~low) >> (slot - used));
    }
    return x;
}

/* Bits above a field are dropped. */
LANE_INLINE vbits spread_out(vbits x, int code_bits, int bits) {
    UNROLLED for (int slot = 32; slot >= code_bits; slot /= 2) {
        const int used = bits * (slot / code_bits);
        const uint64_t low = low_of_pairs(slot, used);
        x = (x & low) | ((x << (slot - used)) & (low << slot));
    }
    return x;
}

LANE_INLINE void close_up_all(char *words, int64_t count, int code_bits, int bits) {
    for (int64_t i = 0; i < count; i += LANES) {
        v_store_bits(words + 8 * i, close_up(v_load_bits(words + 8 * i), code_bits, bits));
    }
}

LANE_INLINE void spread_out_all(char *words, int64_t count, int code_bits, int bits) {
    for (int64_t i = 0; i < count; i += LANES) {
        v_store_bits(words + 8 * i, spread_out(v_load_bits(words + 8 * i), code_bits, bits));
    }
}

#ifndef LANES_STORE_LOW_BYTES
LANE_INLINE void v_store_low_bytes(char *target, const vbits v[UNROLL]) {
    vbits x[UNROLL];
    UNROLLED for (int k = 0; k < UNROLL; k++) {
        x[k] = (v[k] | v[k] >> 8) & low_of_pairs(16, 16);
        x[k] = (x[k] | x[k] >> 16) & low_of_pairs(32, 32);
    }
    v_store_narrow(target, x, 4, false);
}
#endif

/* A field of 4-bit codes is half a word, which lanes can store themselves. These two do whole
 * chunks, and return how many codes that was. */
LANE_INLINE int64_t pack_nibbles(const char *codes, int64_t count, uint8_t *bytes,
                                 bool high_first) {
    int64_t i = 0;
    for (; i + 8 * (int64_t)CHUNK <= count; i += 8 * (int64_t)CHUNK) {
        vbits x[UNROLL];
        prefetch((const char *)bytes + (i >> 1), PACK_LOOKAHEAD, sizeof x / 2);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            x[k] = v_load_bits(codes + i + 8 * k * LANES);
            x[k] = (high_first ? x[k] << 4 | x[k] >> 8 : x[k] | x[k] >> 4) & low_of_pairs(8, 8);
        }
        v_store_low_bytes((char *)bytes + (i >> 1), x);
    }
    return i;
}

LANE_INLINE int64_t unpack_nibbles(const uint8_t *bytes, int64_t count, char *codes,
                                   bool high_first) {
    int64_t i = 0;
    for (; i + 8 * (int64_t)LANES <= count; i += 8 * (int64_t)LANES) {
        vbits x = v_load_narrow(bytes + (i >> 1), 4);
        x = (x | x << 16) & low_of_pairs(16, 16);
        x = (x | x << 8) & low_of_pairs(8, 8);
        v_store_bits(codes + i, (high_first ? x >> 4 | x << 8 : x | x << 4) & low_of_pairs(4, 4));
    }
    return i;
}

/* Appends `total` bits from fields of `field` bits to the `fill` bits that `bytes` holds. */
static void append_fields(const char *words, int field, int64_t total, uint8_t *bytes, int fill) {
    if (fill == 0 && field % 8 == 0) {
        for (; total >= 64; total -= field, words += 8, bytes += field / 8)
            memcpy(bytes, words, 8);
    }
    uint64_t pending = fill == 0 ? 0 : *bytes & ((1U << fill) - 1);
    for (; total > 0; total -= field, words += 8) {
        const int length = (int)rdl_min(field, total);
        uint64_t next;
        memcpy(&next, words, 8);
        pending |= next << fill;
        fill += length;
        if (fill >= 64) {
            memcpy(bytes, &pending, 8);
            bytes += 8;
            fill -= 64;
            pending = next >> (length - fill);
        }
    }
    for (; fill > 0; fill -= 8, pending >>= 8)
        *bytes++ = (uint8_t)pending;
}

static void gather_fields(const uint8_t *bytes, int skip, int field, int64_t total, char *words) {
    const int64_t size = (skip + total + 7) / 8;
    int64_t position = skip;
    if (skip == 0 && field % 8 == 0) {
        for (; position + 64 <= total; position += field, words += 8) {
            memcpy(words, bytes + (position >> 3), 8);
        }
    }
    for (; position < skip + total; position += field, words += 8) {
        const int64_t first = position >> 3;
        uint64_t window[2] = {0};
        if (first + 16 <= size) {
            memcpy(window, bytes + first, 16);
        } else {
            memcpy(window, bytes + first, (size_t)(size - first));
        }
        const int shift = (int)(position & 7);
        const uint64_t next = (window[0] >> shift) | (window[1] << 1 << (63 - shift));
        memcpy(words, &next, 8);
    }
}

static void kernel_pack(void *codes, int bits, int64_t count, uint8_t *bytes, int64_t position) {
    if (bits == 4 && position % 8 == 0) {
        const int64_t done = pack_nibbles(codes, count, bytes + position / 8, false);
        if (done == count) return;
        codes = (char *)codes + done;
        count -= done;
        position += 4 * done;
    }
    const int size = rdl_code_size(bits);
    const int64_t words = (count * size + 7) / 8;
    memset((char *)codes + count * size, 0, 8);
    if (size == 1) close_up_all(codes, words, 8, bits);
    if (size == 2) close_up_all(codes, words, 16, bits);
    if (size == 4) close_up_all(codes, words, 32, bits);
    append_fields(codes, 8 / size * bits, count * bits, bytes + position / 8, (int)(position % 8));
}

static void kernel_unpack(const uint8_t *bytes, int64_t position, int bits, int64_t count,
                          void *codes) {
    if (bits == 4 && position % 8 == 0) {
        const int64_t done = unpack_nibbles(bytes + position / 8, count, codes, false);
        if (done == count) return;
        codes = (char *)codes + done;
        count -= done;
        position += 4 * done;
    }
    const int size = rdl_code_size(bits);
    const int64_t words = (count * size + 7) / 8;
    gather_fields(bytes + position / 8, (int)(position % 8), 8 / size * bits, count * bits, codes);
    if (size == 1) spread_out_all(codes, words, 8, bits);
    if (size == 2) spread_out_all(codes, words, 16, bits);
    if (size == 4) spread_out_all(codes, words, 32, bits);
}

static void kernel_pack_high_first(const uint8_t *codes, int64_t pairs, uint8_t *bytes) {
    for (int64_t i = pack_nibbles((const char *)codes, 2 * pairs, bytes, true) / 2; i < pairs; i++)
        bytes[i] = (uint8_t)(codes[2 * i] << 4 | codes[2 * i + 1]);
}

static void kernel_unpack_high_first(const uint8_t *bytes, int64_t pairs, uint8_t *codes) {
    for (int64_t i = unpack_nibbles(bytes, 2 * pairs, (char *)codes, true) / 2; i < pairs; i++) {
        codes[2 * i] = bytes[i] >> 4;
        codes[2 * i + 1] = bytes[i] & 15;
    }
}

#endif

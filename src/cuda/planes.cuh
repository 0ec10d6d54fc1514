/* Packed codes, a unit or one at a time. */
#ifndef RDL_CUDA_PLANES_CUH
#define RDL_CUDA_PLANES_CUH

#include "cuda/lanes.cuh"

/* Values [index, index + count), which are `unit` units into their row. */
struct unit_place {
    int64_t index, row, unit;
    int count;
};

DEVICE uint32_t swap_nibbles(uint32_t x) { return (x & 0x0F0F0F0FU) << 4 | (x >> 4 & 0x0F0F0F0FU); }

DEVICE uint8_t *unit_bytes(const rdl_plane &plane, unit_place at) {
    return plane.bytes + at.row * plane.row_size + at.unit * plane.bits;
}

DEVICE uint32_t read_bits(const uint8_t *bytes, int64_t position, int bits) {
    const int skipped = (int)(position % 8);
    uint64_t gathered = 0;
    for (int i = 0; 8 * i < skipped + bits; i++)
        gathered |= (uint64_t)bytes[position / 8 + i] << (8 * i);
    return (uint32_t)(gathered >> skipped) & (UINT32_MAX >> (32 - bits));
}

/* Of a plane without padding. */
DEVICE uint32_t read_code(const rdl_plane &plane, int64_t index) {
    if (plane.bits == 32 && (uintptr_t)plane.bytes % 4 == 0)
        return ((const uint32_t *)plane.bytes)[index];
    return read_bits(plane.bytes, index * plane.bits, plane.bits);
}

/* The codes fill whole bytes. */
DEVICE void write_code(const rdl_plane &plane, int64_t index, uint32_t code) {
    const int size = plane.bits / 8;
    if (size == 4 && (uintptr_t)plane.bytes % 4 == 0) {
        ((uint32_t *)plane.bytes)[index] = code;
        return;
    }
    for (int i = 0; i < size; i++)
        plane.bytes[index * size + i] = (uint8_t)(code >> (8 * i));
}

DEVICE void read_unit(const rdl_plane &plane, unit_place at, uint32_t codes[RDL_CUDA_UNIT]) {
    const uint8_t *bytes = unit_bytes(plane, at);
    const int high_first = plane.kind == RDL_PLANE_HIGH_FIRST;
    const bool whole = at.count == RDL_CUDA_UNIT;
    if (whole && plane.bits == 8 && (uintptr_t)bytes % 8 == 0) {
        const uint64_t all = *(const uint64_t *)bytes;
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) codes[i] = (uint8_t)(all >> (8 * i));
    } else if (whole && plane.bits == 4 && (uintptr_t)bytes % 4 == 0) {
        const uint32_t given = *(const uint32_t *)bytes,
                       all = high_first ? swap_nibbles(given) : given;
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) codes[i] = all >> (4 * i) & 15;
    } else if (whole && plane.bits == 16 && (uintptr_t)bytes % 16 == 0) {
        const uint4 all = *(const uint4 *)bytes;
        const uint32_t words[] = {all.x, all.y, all.z, all.w};
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) codes[i] =
            (uint16_t)(words[i / 2] >> (i % 2 * 16));
    } else {
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            codes[i] =
                i < at.count ? read_bits(bytes, (i ^ high_first) * plane.bits, plane.bits) : 0;
        }
    }
}

DEVICE void write_unit(const rdl_plane &plane, unit_place at, const uint32_t codes[RDL_CUDA_UNIT]) {
    uint8_t *bytes = unit_bytes(plane, at);
    const bool whole = at.count == RDL_CUDA_UNIT;
    if (plane.bits == 4) {
        uint32_t all = 0;
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) all |=
            (i < at.count ? codes[i] : plane.filler) << (4 * i);
        if (plane.kind == RDL_PLANE_HIGH_FIRST) all = swap_nibbles(all);
        if (whole && (uintptr_t)bytes % 4 == 0) {
            *(uint32_t *)bytes = all;
        } else {
            for (int i = 0; 2 * i < at.count; i++)
                bytes[i] = (uint8_t)(all >> (8 * i));
        }
    } else if (whole && plane.bits == 8 && (uintptr_t)bytes % 8 == 0) {
        uint64_t all = 0;
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) all |= (uint64_t)codes[i] << (8 * i);
        *(uint64_t *)bytes = all;
    } else if (whole && plane.bits == 16 && (uintptr_t)bytes % 16 == 0) {
        *(uint4 *)bytes = uint4{codes[0] | codes[1] << 16, codes[2] | codes[3] << 16,
                                codes[4] | codes[5] << 16, codes[6] | codes[7] << 16};
    } else {
        uint64_t pending = 0;
        int held = 0;
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            if (i >= at.count) continue;
            pending |= (uint64_t)codes[i] << held;
            for (held += plane.bits; held >= 8; held -= 8, pending >>= 8)
                *bytes++ = (uint8_t)pending;
        }
        if (held > 0) *bytes = (uint8_t)pending;
    }
}

#endif

/* What matmuls need beyond lanes/neon.h; see lanes/dot.h. LANES_DOT asks for the
 * dot-product instructions, and LANES_DOT_SQUARES for i8mm. */
#ifndef RDL_LANES_DOT_NEON_H
#define RDL_LANES_DOT_NEON_H

#include "lanes/neon.h"

enum { LANE_REGISTERS = 32, DOT_SIZE = 1 };

#ifdef LANES_DOT_SQUARES

enum { DOT_BIAS = 0 }; /* Only i8mm multiplies unsigned bytes by signed ones. */

LANE_INLINE vbits v_zip_low(vbits a, vbits b) { return vzip1q_u32(a, b); }
LANE_INLINE vbits v_zip_high(vbits a, vbits b) { return vzip2q_u32(a, b); }

LANE_INLINE vbits v_load_two(const char *low, const char *high) {
    return (vbits)vcombine_u8(vld1_u8((const uint8_t *)low), vld1_u8((const uint8_t *)high));
}

LANE_INLINE vbits v_dot_square(vbits sum, vbits w, vbits x) {
    return (vbits)vusmmlaq_s32((int32x4_t)sum, (uint8x16_t)w, (int8x16_t)x);
}

#else

enum { DOT_BIAS = 128 };

#endif

LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) { return vfmaq_f32(c, a, b); }
LANE_INLINE vbits v_even(vbits a, vbits b) { return vuzp1q_u32(a, b); }
LANE_INLINE vbits v_odd(vbits a, vbits b) { return vuzp2q_u32(a, b); }

LANE_INLINE vbits v_sum_fours(const vbits v[4]) {
    return vpaddq_u32(vpaddq_u32(v[0], v[1]), vpaddq_u32(v[2], v[3]));
}

/* The four bytes of each item. */
LANE_INLINE uint8x16_t neon_bytes_of(vbits index) {
    return (uint8x16_t)(index * 0x04040404 + 0x03020100);
}

LANE_INLINE vbits v_split_halves(vbits x) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (vbits)vqtbl1q_u8((uint8x16_t)x, order);
}

LANE_INLINE void v_store_bytes(uint8_t *target, vbits x) {
    const uint8x8_t bytes = vmovn_u16(neon_low_halves(x, x));
    memcpy(target, &bytes, LANES);
}

LANE_INLINE vbits v_permute(vbits x, vbits index) {
    return (vbits)vqtbl1q_u8((uint8x16_t)x, neon_bytes_of(index));
}

LANE_INLINE vreal v_nibble_value(const word *table, vbits x) {
    return (vreal)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), neon_bytes_of(x & 15));
}

LANE_INLINE vbits v_nibble_bytes(const uint8_t *table, vbits nibbles) {
    return (vbits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}

LANE_INLINE vbits v_dot(vbits sum, vbits w, vbits x) {
    const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#if defined(LANES_DOT_SQUARES)
    return (vbits)vusdotq_s32((int32x4_t)sum, (uint8x16_t)a, b);
#elif defined(LANES_DOT)
    return (vbits)vdotq_s32((int32x4_t)sum, a, b);
#else
    const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
    return sum + (vbits)vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(a, b)));
#endif
}

#include "lanes/dot.h"

#endif

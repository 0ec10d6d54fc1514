/* 128-bit lanes for AArch64. It has no streaming store worth using: cores detect the pattern. */
#ifndef RDL_LANES_NEON_H
#define RDL_LANES_NEON_H

#include <arm_neon.h>

#define LANE_BYTES 16
#if LANE_BITS == 32
#define LANES_SHUFFLE_TABLES
#endif
#include "lanes/lanes.h"
#include "lanes/lookup.h"

LANE_INLINE vreal v_select(vbits mask, vreal a, vreal b) {
    return (vreal)vbslq_u8((uint8x16_t)mask, (uint8x16_t)a, (uint8x16_t)b);
}

LANE_INLINE bool v_any(vbits mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }

LANE_INLINE void v_put(void *target, vbits x, bool stream) {
    (void)stream;
    v_store_bits(target, x);
}

LANE_INLINE void v_fence(void) {}

LANE_INLINE uint8x8_t neon_load_low(const void *source, size_t size) {
    uint64_t bytes = 0;
    memcpy(&bytes, source, size);
    return vcreate_u8(bytes);
}

/* Four unsigned integers of 1 or 2 bytes, from the low end. */
LANE_INLINE uint32x4_t neon_widen(uint8x8_t x, int size) {
    return vmovl_u16(size == 1 ? vget_low_u16(vmovl_u8(x)) : vreinterpret_u16_u8(x));
}

LANE_INLINE uint16x8_t neon_low_halves(vbits a, vbits b) {
    return vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b);
}

#if LANE_BITS == 32

LANE_INLINE vreal v_min(vreal limit, vreal x) { return vminq_f32(limit, x); }
LANE_INLINE vreal v_max(vreal limit, vreal x) { return vmaxq_f32(limit, x); }
LANE_INLINE vreal v_rint(vreal x) { return vrndnq_f32(x); }
LANE_INLINE vreal v_floor(vreal x) { return vrndmq_f32(x); }
LANE_INLINE vreal v_exact_mul_add(vreal a, vreal b, vreal c) { return vfmaq_f32(c, a, b); }
LANE_INLINE vreal v_ceil(vreal x) { return vrndpq_f32(x); }
LANE_INLINE vreal v_trunc(vreal x) { return vrndq_f32(x); }
LANE_INLINE vbits v_to_int(vreal x) { return (vbits)vcvtnq_s32_f32(x); }
LANE_INLINE vreal v_from_int(vbits x) { return vcvtq_f32_s32((int32x4_t)x); }

LANE_INLINE vbits v_min_bits(vbits a, vbits b) {
    return (vbits)vminq_s32((int32x4_t)a, (int32x4_t)b);
}

LANE_INLINE vbits v_max_bits(vbits a, vbits b) {
    return (vbits)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

LANE_INLINE vbits v_max_across(const vbits v[LANES]) {
    return (vbits)vpmaxq_s32(vpmaxq_s32((int32x4_t)v[0], (int32x4_t)v[1]),
                             vpmaxq_s32((int32x4_t)v[2], (int32x4_t)v[3]));
}

LANE_INLINE vbits v_load_narrow(const void *source, int size) {
    if (size == 1) return neon_widen(neon_load_low(source, 4), 1);
    if (size == 2) return neon_widen(neon_load_low(source, 8), 2);
    return v_load_bits(source);
}

LANE_INLINE void v_store_narrow(char *target, const vbits v[UNROLL], int size, bool stream) {
    if (size == 4) {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) v_put(target + 16 * k, v[k], stream);
        return;
    }
    const uint16x8_t low = neon_low_halves(v[0], v[1]);
    const uint16x8_t high = neon_low_halves(v[2], v[3]);
    if (size == 2) {
        v_put(target, (vbits)low, stream);
        v_put(target + 16, (vbits)high, stream);
    } else {
        v_put(target, (vbits)vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high), stream);
    }
}

LANE_INLINE vbits v_mul_high(vbits a, vbits b) {
    const uint64x2_t low = vmull_u32(vget_low_u32(a), vget_low_u32(b));
    return vuzp2q_u32((uint32x4_t)low, (uint32x4_t)vmull_high_u32(a, b));
}

LANE_INLINE vreal v_sqrt(vreal x) { return vsqrtq_f32(x); }

LANE_INLINE vbits v_lookup(const word *table, vbits index, int size) {
    const uint8_t *items = (const uint8_t *)table;
    const uint8x16_t bytes = (uint8x16_t)(index * 0x04040404 + 0x03020100);
    if (size <= 4) return (vbits)vqtbl1q_u8(vld1q_u8(items), bytes);
    if (size <= 8) return (vbits)vqtbl2q_u8(vld1q_u8_x2(items), bytes);
    return size <= 16 ? (vbits)vqtbl4q_u8(vld1q_u8_x4(items), bytes) : v_gather(table, index);
}

#define LANES_CONVERT_HALF

LANE_INLINE vreal v_load_half(const void *source) {
    return vcvt_f32_f16(vreinterpret_f16_u8(neon_load_low(source, 8)));
}

LANE_INLINE void v_store_half(char *target, const vreal v[UNROLL], bool stream) {
    v_put(target, (vbits)vcvt_high_f16_f32(vcvt_f16_f32(v[0]), v[1]), stream);
    v_put(target + 16, (vbits)vcvt_high_f16_f32(vcvt_f16_f32(v[2]), v[3]), stream);
}

#else

LANE_INLINE vreal v_min(vreal limit, vreal x) { return vminq_f64(limit, x); }
LANE_INLINE vreal v_max(vreal limit, vreal x) { return vmaxq_f64(limit, x); }
LANE_INLINE vreal v_rint(vreal x) { return vrndnq_f64(x); }
LANE_INLINE vreal v_floor(vreal x) { return vrndmq_f64(x); }
LANE_INLINE vreal v_exact_mul_add(vreal a, vreal b, vreal c) { return vfmaq_f64(c, a, b); }
LANE_INLINE vreal v_ceil(vreal x) { return vrndpq_f64(x); }
LANE_INLINE vreal v_trunc(vreal x) { return vrndq_f64(x); }
LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) { return vfmaq_f64(c, a, b); }
LANE_INLINE vbits v_to_int(vreal x) { return (vbits)vcvtnq_s64_f64(x); }
LANE_INLINE vreal v_from_int(vbits x) { return vcvtq_f64_s64((int64x2_t)x); }

LANE_INLINE vbits v_min_bits(vbits a, vbits b) { return vbslq_u64(v_less_bits(a, b), a, b); }

LANE_INLINE vbits v_max_bits(vbits a, vbits b) { return vbslq_u64(v_less_bits(a, b), b, a); }

LANE_INLINE vbits v_max_across(const vbits v[LANES]) {
    return v_max_bits(vzip1q_u64(v[0], v[1]), vzip2q_u64(v[0], v[1]));
}

LANE_INLINE vbits v_load_narrow(const void *source, int size) {
    if (size == 1) return vmovl_u32(vget_low_u32(neon_widen(neon_load_low(source, 2), 1)));
    if (size == 2) return vmovl_u32(vget_low_u32(neon_widen(neon_load_low(source, 4), 2)));
    return vmovl_u32(vreinterpret_u32_u8(neon_load_low(source, 8)));
}

LANE_INLINE void v_store_narrow(char *target, const vbits v[UNROLL], int size, bool stream) {
    const vbits low = (vbits)vuzp1q_u32((uint32x4_t)v[0], (uint32x4_t)v[1]);
    const vbits high = (vbits)vuzp1q_u32((uint32x4_t)v[2], (uint32x4_t)v[3]);
    if (size == 4) {
        v_put(target, low, stream);
        v_put(target + 16, high, stream);
    } else if (size == 2) {
        v_put(target, (vbits)neon_low_halves(low, high), stream);
    } else {
        vst1_u8((uint8_t *)target, vmovn_u16(neon_low_halves(low, high)));
    }
}

LANE_INLINE vreal v_round_single(vreal x) { return vcvt_f64_f32(vcvt_f32_f64(x)); }

LANE_INLINE vreal v_load_single(const void *source) {
    return vcvt_f64_f32(vreinterpret_f32_u8(neon_load_low(source, 8)));
}

LANE_INLINE void v_store_single(void *target, vreal x) {
    vst1_u8(target, vreinterpret_u8_f32(vcvt_f32_f64(x)));
}

#endif
#endif

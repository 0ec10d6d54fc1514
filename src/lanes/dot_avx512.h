/* What matmuls need beyond lanes/avx512.h; see lanes/dot.h. LANES_DOT asks for VNNI, and
 * LANES_DOT_BFLOAT16 for AVX512-BF16. */
#ifndef RDL_LANES_DOT_AVX512_H
#define RDL_LANES_DOT_AVX512_H

#include "lanes/avx512.h"

enum { LANE_REGISTERS = 32, DOT_BIAS = 0 };

LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) { return _mm512_fmadd_ps(a, b, c); }

LANE_INLINE vbits v_even(vbits a, vbits b) {
    return (vbits)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(2 * v_lane_index()), (__m512i)b);
}

LANE_INLINE vbits v_odd(vbits a, vbits b) {
    const vbits order = 2 * v_lane_index() + 1;
    return (vbits)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
}

LANE_INLINE vbits v_sum_fours(const vbits v[4]) {
    const vbits a = v_even(v[0], v[1]) + v_odd(v[0], v[1]);
    const vbits b = v_even(v[2], v[3]) + v_odd(v[2], v[3]);
    return v_even(a, b) + v_odd(a, b);
}

LANE_INLINE vbits v_split_halves(vbits x) {
    const vbits lane = v_lane_index(), order = (lane % 8 * 4 + lane / 8) * 0x00010001 + 0x00020000;
    return (vbits)_mm512_permutexvar_epi16((__m512i)order, (__m512i)x);
}

LANE_INLINE void v_store_bytes(uint8_t *target, vbits x) {
    _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)x));
}

LANE_INLINE vbits v_permute(vbits x, vbits index) {
    return (vbits)_mm512_permutexvar_epi32((__m512i)index, (__m512i)x);
}

LANE_INLINE vreal v_nibble_value(const word *table, vbits x) {
    return v_real(v_permute(v_load_bits(table), x));
}

LANE_INLINE vbits v_nibble_bytes(const uint8_t *table, vbits nibbles) {
    const __m512i items = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vbits)_mm512_shuffle_epi8(items, (__m512i)nibbles);
}

#ifdef LANES_DOT_BFLOAT16
LANE_INLINE vreal v_dot_bfloat16(vreal sum, vbits w, vbits x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
}
#endif

#ifdef LANES_DOT

enum { DOT_SIZE = 1 };

LANE_INLINE vbits v_dot(vbits sum, vbits w, vbits x) {
    return (vbits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}

#else

enum { DOT_SIZE = 2 };

LANE_INLINE vbits v_dot(vbits sum, vbits w, vbits x) {
    return sum + (vbits)_mm512_madd_epi16((__m512i)w, (__m512i)x);
}

#define LANES_SUM_PAIRS

LANE_INLINE vbits v_pair_products(vbits w, vbits x) {
    return (vbits)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
}

LANE_INLINE unsigned v_top_bits(vbits x) { return _mm512_movepi32_mask((__m512i)x); }

LANE_INLINE vbits v_add_halves(vbits a, vbits b) {
    return (vbits)_mm512_add_epi16((__m512i)a, (__m512i)b);
}

#endif

#include "lanes/dot.h"

#endif

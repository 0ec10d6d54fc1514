/* What matrix products need beyond lanes/avx2.h; see lanes/dot.h. LANES_DOT asks for AVX-VNNI. */
#ifndef RDL_LANES_DOT_AVX2_H
#define RDL_LANES_DOT_AVX2_H

#include "lanes/avx2.h"

enum { LANE_REGISTERS = 16, DOT_BIAS = 0 };

LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) { return _mm256_fmadd_ps(a, b, c); }

LANE_INLINE vbits v_even(vbits a, vbits b) {
    return (vbits)avx2_join_halves((__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88));
}

LANE_INLINE vbits v_odd(vbits a, vbits b) {
    return (vbits)avx2_join_halves((__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xDD));
}

LANE_INLINE vbits v_sum_fours(const vbits v[4]) {
    const __m256i sums = _mm256_hadd_epi32(_mm256_hadd_epi32((__m256i)v[0], (__m256i)v[1]),
                                           _mm256_hadd_epi32((__m256i)v[2], (__m256i)v[3]));
    return (vbits)_mm256_permutevar8x32_epi32(sums, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

LANE_INLINE void v_store_bytes(uint8_t *target, vbits x) {
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                            _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((void *)target, _mm_packus_epi16(halves, halves));
}

LANE_INLINE vbits v_permute(vbits x, vbits index) {
    return (vbits)_mm256_permutevar8x32_epi32((__m256i)x, (__m256i)index);
}

LANE_INLINE vreal v_nibble_value(const float *table, vbits x) {
    const vreal low = v_real(v_permute(v_load_bits(table), x));
    return v_select(x << 28, v_real(v_permute(v_load_bits(table + 8), x)), low);
}

LANE_INLINE vbits v_nibble_levels(const uint8_t *table, vbits nibbles) {
    const __m256i items = _mm256_broadcastsi128_si256(avx2_load_low(table, 16));
    return (vbits)_mm256_shuffle_epi8(items, (__m256i)nibbles);
}

#ifdef LANES_DOT

enum { DOT_SIZE = 1 };

LANE_INLINE vbits v_dot(vbits sum, vbits levels, vbits x) {
    return (vbits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)levels, (__m256i)x);
}

#else

enum { DOT_SIZE = 2 };

LANE_INLINE vbits v_dot(vbits sum, vbits levels, vbits x) {
    return sum + (vbits)_mm256_madd_epi16((__m256i)levels, (__m256i)x);
}

#define LANES_SUM_PAIRS

LANE_INLINE vbits v_pair_products(vbits levels, vbits x) {
    return (vbits)_mm256_maddubs_epi16((__m256i)levels, (__m256i)x);
}

LANE_INLINE vbits v_add_halves(vbits a, vbits b) {
    return (vbits)_mm256_add_epi16((__m256i)a, (__m256i)b);
}

#endif

#include "lanes/dot.h"

#endif

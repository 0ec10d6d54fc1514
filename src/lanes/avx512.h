/* 512-bit lanes for x86-64 with AVX-512 F, BW, DQ and VL. There are 32-bit lanes only: the backend
 * takes its 64-bit kernels, which see little of the time, from AVX2. */
#ifndef RDL_LANES_AVX512_H
#define RDL_LANES_AVX512_H

#include <immintrin.h>

#define LANE_BYTES 64
#include "lanes/lanes.h"

/* Streaming in quarters asks only for the 16-byte alignment that malloc gives. */
LANE_INLINE void v_put(void *target, vbits x, bool stream) {
    __m128i *quarters = target;
    if (!stream) {
        v_store_bits(target, x);
    } else if ((uintptr_t)target % LANE_BYTES == 0) {
        _mm512_stream_si512(target, (__m512i)x);
    } else {
        _mm_stream_si128(quarters, _mm512_castsi512_si128((__m512i)x));
        _mm_stream_si128(quarters + 1, _mm512_extracti32x4_epi32((__m512i)x, 1));
        _mm_stream_si128(quarters + 2, _mm512_extracti32x4_epi32((__m512i)x, 2));
        _mm_stream_si128(quarters + 3, _mm512_extracti32x4_epi32((__m512i)x, 3));
    }
}

LANE_INLINE void v_fence(void) { _mm_sfence(); }

LANE_INLINE vreal v_select(vbits mask, vreal a, vreal b) {
    return (vreal)_mm512_ternarylogic_epi32((__m512i)mask, (__m512i)a, (__m512i)b, 0xCA);
}

LANE_INLINE bool v_any(vbits mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
LANE_INLINE vreal v_min(vreal limit, vreal x) { return _mm512_min_ps(limit, x); }
LANE_INLINE vreal v_max(vreal limit, vreal x) { return _mm512_max_ps(limit, x); }
LANE_INLINE vreal v_rint(vreal x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
LANE_INLINE vreal v_floor(vreal x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF); }
LANE_INLINE vreal v_ceil(vreal x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_POS_INF); }
LANE_INLINE vreal v_trunc(vreal x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_ZERO); }
LANE_INLINE vreal v_exact_mul_add(vreal a, vreal b, vreal c) { return _mm512_fmadd_ps(a, b, c); }
LANE_INLINE vreal v_sqrt(vreal x) { return _mm512_sqrt_ps(x); }
LANE_INLINE vbits v_to_int(vreal x) { return (vbits)_mm512_cvtps_epi32(x); }
LANE_INLINE vreal v_from_int(vbits x) { return _mm512_cvtepi32_ps((__m512i)x); }

LANE_INLINE vbits v_min_bits(vbits a, vbits b) {
    return (vbits)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

LANE_INLINE vbits v_max_bits(vbits a, vbits b) {
    return (vbits)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

/* The larger of each neighbouring pair of a, then of b: of lanes within a quarter, or of quarters.
 */
LANE_INLINE vbits avx512_max_pairs(vbits a, vbits b) {
    return v_max_bits((vbits)_mm512_shuffle_ps((__m512)a, (__m512)b, 0x88),
                      (vbits)_mm512_shuffle_ps((__m512)a, (__m512)b, 0xDD));
}

LANE_INLINE vbits avx512_max_quarters(vbits a, vbits b) {
    return v_max_bits((vbits)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0x88),
                      (vbits)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0xDD));
}

LANE_INLINE vbits v_max_across(const vbits v[LANES]) {
    vbits fours[4];
    UNROLLED for (int64_t i = 0; i < 4; i++) {
        fours[i] = avx512_max_pairs(avx512_max_pairs(v[4 * i], v[4 * i + 1]),
                                    avx512_max_pairs(v[4 * i + 2], v[4 * i + 3]));
    }
    return avx512_max_quarters(avx512_max_quarters(fours[0], fours[1]),
                               avx512_max_quarters(fours[2], fours[3]));
}

LANE_INLINE vbits v_load_narrow(const void *source, int size) {
    if (size == 1) return (vbits)_mm512_cvtepu8_epi32(_mm_loadu_si128(source));
    if (size == 2) return (vbits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source));
    return v_load_bits(source);
}

/* The packing instructions work within quarters, so a permutation restores the order. */
LANE_INLINE void v_store_narrow(char *target, const vbits v[UNROLL], int size, bool stream) {
    if (size == 4) {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) v_put(target + 64 * k, v[k], stream);
        return;
    }
    const __m512i low = _mm512_packus_epi32((__m512i)v[0], (__m512i)v[1]);
    const __m512i high = _mm512_packus_epi32((__m512i)v[2], (__m512i)v[3]);
    if (size == 2) {
        const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
        v_put(target, (vbits)_mm512_permutexvar_epi64(order, low), stream);
        v_put(target + 64, (vbits)_mm512_permutexvar_epi64(order, high), stream);
    } else {
        const vbits order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
        const __m512i bytes = _mm512_packus_epi16(low, high);
        v_put(target, (vbits)_mm512_permutexvar_epi32((__m512i)order, bytes), stream);
    }
}

/* `b` holds one value in every lane. */
LANE_INLINE vbits v_mul_high(vbits a, vbits b) {
    const vbits order = {1, 17, 3, 19, 5, 21, 7, 23, 9, 25, 11, 27, 13, 29, 15, 31};
    const __m512i even = _mm512_mul_epu32((__m512i)a, (__m512i)b);
    const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64((__m512i)a, 32), (__m512i)b);
    return (vbits)_mm512_permutex2var_epi32(even, (__m512i)order, odd);
}

/* Permutations of 32 items each, and a choice among them by the upper bits. */
LANE_INLINE vbits v_lookup(const word *table, vbits index, int size) {
    const __m512i places = (__m512i)index;
    if (size <= 16) return (vbits)_mm512_permutexvar_epi32(places, (__m512i)v_load_bits(table));
    __m512i parts[8];
    UNROLLED for (int64_t i = 0; i < size / 32; i++) {
        parts[i] = _mm512_permutex2var_epi32((__m512i)v_load_bits(table + 32 * i), places,
                                             (__m512i)v_load_bits(table + 32 * i + 16));
    }
    UNROLLED for (int bit = 5; bit < 8; bit++) {
        const __mmask16 later = _mm512_test_epi32_mask(places, _mm512_set1_epi32(1 << bit));
        UNROLLED for (int64_t i = 0; i < 4; i++) {
            if (i < size >> (bit + 1))
                parts[i] = _mm512_mask_blend_epi32(later, parts[2 * i], parts[2 * i + 1]);
        }
    }
    return (vbits)parts[0];
}

LANE_INLINE vbits v_lookup_bytes(const word *table, const uint8_t *bytes) {
    return v_lookup(table, v_load_narrow(bytes, 1), 256);
}

LANE_INLINE vbits v_gather(const word *table, vbits index) {
    return (vbits)_mm512_i32gather_epi32((__m512i)index, table, 4);
}

#define LANES_CONVERT_HALF

LANE_INLINE vreal v_load_half(const void *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(source));
}

LANE_INLINE void v_store_half(char *target, const vreal v[UNROLL], bool stream) {
    UNROLLED for (int64_t k = 0; k < UNROLL; k += 2) {
        const __m256i low = _mm512_cvtps_ph(v[k], _MM_FROUND_TO_NEAREST_INT);
        const __m256i high = _mm512_cvtps_ph(v[k + 1], _MM_FROUND_TO_NEAREST_INT);
        v_put(target + 32 * k, (vbits)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1),
              stream);
    }
}

#endif

/* 256-bit lanes for x86-64 with AVX2, FMA and F16C. */
#ifndef RDL_LANES_AVX2_H
#define RDL_LANES_AVX2_H

#include <immintrin.h>

#define LANE_BYTES 32
#include "lanes/lanes.h"

/* Streaming in halves asks only for the 16-byte alignment that malloc gives. */
LANE_INLINE void avx2_put_half(void *target, __m128i x, bool stream) {
    if (stream) {
        _mm_stream_si128((__m128i *)target, x);
    } else {
        memcpy(target, &x, sizeof x);
    }
}

LANE_INLINE __m128i avx2_load_low(const void *source, size_t size) {
    int32_t four;
    if (size == 16) return _mm_loadu_si128((const __m128i_u *)source);
    if (size == 8) return _mm_loadu_si64(source);
    memcpy(&four, source, sizeof four);
    return _mm_cvtsi32_si128(four);
}

LANE_INLINE void v_put(void *target, vbits x, bool stream) {
    if (stream) {
        avx2_put_half(target, _mm256_castsi256_si128((__m256i)x), true);
        avx2_put_half((char *)target + 16, _mm256_extracti128_si256((__m256i)x, 1), true);
    } else {
        v_store_bits(target, x);
    }
}

LANE_INLINE void v_fence(void) { _mm_sfence(); }

/* The packing instructions work within 128-bit halves; this restores the order. */
LANE_INLINE __m256i avx2_join_halves(__m256i x) { return _mm256_permute4x64_epi64(x, 0xD8); }

#if LANE_BITS == 32

LANE_INLINE vreal v_select(vbits mask, vreal a, vreal b) {
    return _mm256_blendv_ps(b, a, (__m256)mask);
}

LANE_INLINE bool v_any(vbits mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
LANE_INLINE vreal v_min(vreal limit, vreal x) { return _mm256_min_ps(limit, x); }
LANE_INLINE vreal v_max(vreal limit, vreal x) { return _mm256_max_ps(limit, x); }
LANE_INLINE vreal v_rint(vreal x) { return _mm256_round_ps(x, _MM_FROUND_NINT); }
LANE_INLINE vreal v_floor(vreal x) { return _mm256_floor_ps(x); }
LANE_INLINE vreal v_exact_mul_add(vreal a, vreal b, vreal c) { return _mm256_fmadd_ps(a, b, c); }
LANE_INLINE vreal v_ceil(vreal x) { return _mm256_ceil_ps(x); }
LANE_INLINE vreal v_trunc(vreal x) { return _mm256_round_ps(x, _MM_FROUND_TRUNC); }
LANE_INLINE vbits v_to_int(vreal x) { return (vbits)_mm256_cvtps_epi32(x); }
LANE_INLINE vreal v_from_int(vbits x) { return _mm256_cvtepi32_ps((__m256i)x); }

LANE_INLINE vbits v_min_bits(vbits a, vbits b) {
    return (vbits)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

LANE_INLINE vbits v_max_bits(vbits a, vbits b) {
    return (vbits)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

/* In each half: the larger of each neighbouring pair of a, then of b. */
LANE_INLINE vbits avx2_max_pairs(vbits a, vbits b) {
    return v_max_bits((vbits)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88),
                      (vbits)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xDD));
}

LANE_INLINE vbits v_max_across(const vbits v[LANES]) {
    const __m256i a =
        (__m256i)avx2_max_pairs(avx2_max_pairs(v[0], v[1]), avx2_max_pairs(v[2], v[3]));
    const __m256i b =
        (__m256i)avx2_max_pairs(avx2_max_pairs(v[4], v[5]), avx2_max_pairs(v[6], v[7]));
    return v_max_bits((vbits)_mm256_blend_epi32(a, b, 0xF0),
                      (vbits)_mm256_permute2x128_si256(a, b, 0x21));
}

LANE_INLINE vbits v_load_narrow(const void *source, int size) {
    if (size == 1) return (vbits)_mm256_cvtepu8_epi32(avx2_load_low(source, 8));
    if (size == 2) return (vbits)_mm256_cvtepu16_epi32(avx2_load_low(source, 16));
    return v_load_bits(source);
}

LANE_INLINE void v_store_narrow(char *target, const vbits v[UNROLL], int size, bool stream) {
    if (size == 4) {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) v_put(target + 32 * k, v[k], stream);
        return;
    }
    const __m256i low = _mm256_packus_epi32((__m256i)v[0], (__m256i)v[1]);
    const __m256i high = _mm256_packus_epi32((__m256i)v[2], (__m256i)v[3]);
    if (size == 2) {
        v_put(target, (vbits)avx2_join_halves(low), stream);
        v_put(target + 32, (vbits)avx2_join_halves(high), stream);
    } else {
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        const __m256i bytes = _mm256_packus_epi16(low, high);
        v_put(target, (vbits)_mm256_permutevar8x32_epi32(bytes, order), stream);
    }
}

#define LANES_REORDER_PRODUCTS

LANE_INLINE vbits v_product_order(vbits x) { return (vbits)_mm256_shuffle_epi32((__m256i)x, 0xD8); }

/* `b` holds one value in every lane. */
LANE_INLINE vbits v_mul_high(vbits a, vbits b) {
    const __m256i even = _mm256_mul_epu32((__m256i)a, (__m256i)b);
    const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32((__m256i)a, 0xF5), (__m256i)b);
    return (vbits)_mm256_shuffle_ps((__m256)even, (__m256)odd, 0xDD);
}

LANE_INLINE vreal v_sqrt(vreal x) { return _mm256_sqrt_ps(x); }

/* Broadcasts and blends, which on many processors take half the time of a gather instruction. */
LANE_INLINE vbits avx2_gather(const word *table, const int64_t places[LANES]) {
    __m256i x[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = (__m256i)v_splat_bits(table[places[i]]);
    UNROLLED for (int i = 0; i < LANES; i += 2) x[i] = _mm256_blend_epi32(x[i], x[i + 1], 0xAA);
    return (vbits)_mm256_blend_epi32(_mm256_blend_epi32(x[0], x[2], 0xCC),
                                     _mm256_blend_epi32(x[4], x[6], 0xCC), 0xF0);
}

#define LANES_GATHER_STORED

/* Loads set the pace, so each fetches two indices. */
LANE_INLINE vbits v_gather_stored(const word *table, const vbits *index) {
    int64_t places[LANES];
    UNROLLED for (int64_t i = 0; i < LANES; i += 2) {
        int64_t pair;
        memcpy(&pair, (const char *)index + 4 * i, sizeof pair);
        places[i] = (int32_t)pair;
        places[i + 1] = pair >> 32;
    }
    return avx2_gather(table, places);
}

LANE_INLINE vbits v_gather(const word *table, vbits index) {
    __asm__("" : "+m"(index)); /* Loading the lanes again is cheaper than extracting them. */
    return v_gather_stored(table, &index);
}

LANE_INLINE vbits v_lookup(const word *table, vbits index, int size) {
    if (size > 16) return v_gather(table, index);
    if (size <= 4) { /* On Zen, a permute within the halves takes a third of the time. */
        const __m256i items = _mm256_broadcastsi128_si256(avx2_load_low(table, 16));
        return v_bits(_mm256_permutevar_ps((__m256)items, (__m256i)index));
    }
    const vreal low = _mm256_permutevar8x32_ps(v_load(table), (__m256i)index);
    if (size <= 8) return v_bits(low);
    const vreal high = _mm256_permutevar8x32_ps(v_load(table + 8), (__m256i)index);
    return v_bits(v_select(index << 28, high, low));
}

LANE_INLINE vbits v_lookup_bytes(const word *table, const uint8_t *bytes) {
    int64_t places[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) places[i] = bytes[i];
    return avx2_gather(table, places);
}

#define LANES_CONVERT_HALF

LANE_INLINE vreal v_load_half(const void *source) {
    return _mm256_cvtph_ps(avx2_load_low(source, 16));
}

LANE_INLINE void v_store_half(char *target, const vreal v[UNROLL], bool stream) {
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        avx2_put_half(target + 16 * k, _mm256_cvtps_ph(v[k], _MM_FROUND_TO_NEAREST_INT), stream);
    }
}

#else

#include "lanes/lookup.h"

LANE_INLINE vreal v_select(vbits mask, vreal a, vreal b) {
    return _mm256_blendv_pd(b, a, (__m256d)mask);
}

LANE_INLINE bool v_any(vbits mask) { return _mm256_movemask_pd((__m256d)mask) != 0; }
LANE_INLINE vreal v_min(vreal limit, vreal x) { return _mm256_min_pd(limit, x); }
LANE_INLINE vreal v_max(vreal limit, vreal x) { return _mm256_max_pd(limit, x); }
LANE_INLINE vreal v_rint(vreal x) { return _mm256_round_pd(x, _MM_FROUND_NINT); }
LANE_INLINE vreal v_floor(vreal x) { return _mm256_floor_pd(x); }
LANE_INLINE vreal v_exact_mul_add(vreal a, vreal b, vreal c) { return _mm256_fmadd_pd(a, b, c); }
LANE_INLINE vreal v_ceil(vreal x) { return _mm256_ceil_pd(x); }
LANE_INLINE vreal v_trunc(vreal x) { return _mm256_round_pd(x, _MM_FROUND_TRUNC); }
LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) { return _mm256_fmadd_pd(a, b, c); }

/* Near 1.5 * 2^52, neighbouring doubles differ by one in value and in bits. */
LANE_INLINE vbits v_to_int(vreal x) { return v_bits(x + 0x1.8p52) - v_bits(v_splat(0x1.8p52)); }
LANE_INLINE vreal v_from_int(vbits x) { return v_real(x + v_bits(v_splat(0x1.8p52))) - 0x1.8p52; }

LANE_INLINE vbits v_min_bits(vbits a, vbits b) {
    return v_bits(v_select(v_less_bits(a, b), v_real(a), v_real(b)));
}

LANE_INLINE vbits v_max_bits(vbits a, vbits b) {
    return v_bits(v_select(v_less_bits(a, b), v_real(b), v_real(a)));
}

LANE_INLINE __m256i avx2_max_pairs(vbits a, vbits b) {
    return (__m256i)v_max_bits((vbits)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b),
                               (vbits)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b));
}

LANE_INLINE vbits v_max_across(const vbits v[LANES]) {
    const __m256i a = avx2_max_pairs(v[0], v[1]);
    const __m256i b = avx2_max_pairs(v[2], v[3]);
    return v_max_bits((vbits)_mm256_blend_epi32(a, b, 0xF0),
                      (vbits)_mm256_permute2x128_si256(a, b, 0x21));
}

LANE_INLINE vbits v_load_narrow(const void *source, int size) {
    if (size == 1) return (vbits)_mm256_cvtepu8_epi64(avx2_load_low(source, 4));
    if (size == 2) return (vbits)_mm256_cvtepu16_epi64(avx2_load_low(source, 8));
    return (vbits)_mm256_cvtepu32_epi64(avx2_load_low(source, 16));
}

LANE_INLINE __m256i avx2_low_words(vbits a, vbits b) {
    return avx2_join_halves((__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88));
}

LANE_INLINE void v_store_narrow(char *target, const vbits v[UNROLL], int size, bool stream) {
    const __m256i low = avx2_low_words(v[0], v[1]);
    const __m256i high = avx2_low_words(v[2], v[3]);
    if (size == 4) {
        v_put(target, (vbits)low, stream);
        v_put(target + 32, (vbits)high, stream);
        return;
    }
    const __m256i pairs = avx2_join_halves(_mm256_packus_epi32(low, high));
    if (size == 2) {
        v_put(target, (vbits)pairs, stream);
    } else {
        const __m128i upper = _mm256_extracti128_si256(pairs, 1);
        avx2_put_half(target, _mm_packus_epi16(_mm256_castsi256_si128(pairs), upper), stream);
    }
}

#define LANES_STORE_LOW_BYTES

LANE_INLINE void v_store_low_bytes(char *target, const vbits v[UNROLL]) {
    UNROLLED for (int64_t k = 0; k < UNROLL; k += 2) {
        const __m256i bytes = _mm256_packus_epi16((__m256i)v[k], (__m256i)v[k + 1]);
        v_store_bits(target + 16 * k, (vbits)avx2_join_halves(bytes));
    }
}

LANE_INLINE vreal v_round_single(vreal x) { return _mm256_cvtps_pd(_mm256_cvtpd_ps(x)); }

LANE_INLINE vreal v_load_single(const void *source) {
    return _mm256_cvtps_pd((__m128)avx2_load_low(source, 16));
}

LANE_INLINE void v_store_single(void *target, vreal x) {
    avx2_put_half(target, (__m128i)_mm256_cvtpd_ps(x), false);
}

#endif
#endif

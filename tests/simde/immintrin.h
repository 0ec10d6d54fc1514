/* Takes the place of the compiler's header: SIMDe, and plain loops for what version 0.7.4 lacks or
 * does not compute as the processor does. */
#ifndef RDL_TESTS_IMMINTRIN_H
#define RDL_TESTS_IMMINTRIN_H

#pragma GCC system_header

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include "reached.h"

#define __mmask16 simde__mmask16
typedef __m128i __m128i_u __attribute__((aligned(1)));

#define VECTOR(name, type, bytes) typedef type name __attribute__((vector_size(bytes)))
VECTOR(bytes16, uint8_t, 16);
VECTOR(halves16, uint16_t, 32);
VECTOR(words16, int32_t, 64);

/* Defines a function whose result has `value` in each lane i. */
#define LANEWISE(name, parameters, result, lanes, value)                                           \
    static inline result name parameters {                                                         \
        lanes out;                                                                                 \
        for (size_t i = 0; i < sizeof out / sizeof out[0]; i++)                                    \
            out[i] = value;                                                                        \
        return (result)out;                                                                        \
    }

static inline int32_t plain_nearest_int(float x) {
    return fabsf(x) < 0x1p31F ? (int32_t)rintf(x) : INT32_MIN;
}

static inline float plain_half_value(uint16_t bits) {
    _Float16 half;
    memcpy(&half, &bits, sizeof half);
    return (float)half;
}

static inline uint16_t plain_half_bits(float x) {
    const _Float16 half = (_Float16)x;
    uint16_t bits;
    memcpy(&bits, &half, sizeof bits);
    return bits;
}

LANEWISE(plain_low_bytes, (__m512i x), __m128i, bytes16, (uint8_t)((words16)x)[i])
LANEWISE(plain_from_bytes, (__m128i x), __m512i, words16, ((bytes16)x)[i])
LANEWISE(plain_from_shorts, (__m256i x), __m512i, words16, ((halves16)x)[i])
LANEWISE(plain_from_ints, (__m512i x), __m512, __m512, (float)((words16)x)[i])
LANEWISE(plain_to_ints, (__m512 x), __m512i, words16, plain_nearest_int(x[i]))
LANEWISE(plain_from_halves, (__m256i x), __m512, __m512, plain_half_value(((halves16)x)[i]))
LANEWISE(plain_to_halves, (__m512 x, int mode), __m256i, halves16,
         mode == _MM_FROUND_TO_NEAREST_INT ? plain_half_bits(x[i]) : (abort(), 0))
LANEWISE(plain_gather, (__m512i index, const void *table, int scale), __m512i, words16,
         *(const int32_t *)((const char *)table + (int64_t)((words16)index)[i] * scale))
/* SIMDe rounds the product too. */
LANEWISE(plain_fused16, (__m512 a, __m512 b, __m512 c), __m512, __m512, fmaf(a[i], b[i], c[i]))
LANEWISE(plain_fused8, (__m256 a, __m256 b, __m256 c), __m256, __m256, fmaf(a[i], b[i], c[i]))

static inline float plain_flushed(float x) {
    return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x;
}

static inline float plain_brain_value(uint32_t high_bits) {
    float x;
    memcpy(&x, &high_bits, sizeof x);
    return plain_flushed(x);
}

/* As Intel's manual defines vdpbf16ps: the high pair, then the low one, with no subnormals. */
static inline float plain_pair_sum(float sum, uint32_t a, uint32_t b) {
    sum = fmaf(plain_brain_value(a & 0xFFFF0000), plain_brain_value(b & 0xFFFF0000),
               plain_flushed(sum));
    return plain_flushed(
        fmaf(plain_brain_value(a << 16), plain_brain_value(b << 16), plain_flushed(sum)));
}

LANEWISE(plain_dot_pairs, (__m512 sum, words16 a, words16 b), __m512, __m512,
         plain_pair_sum(sum[i], a[i], b[i]))

static inline void emulated_stream(void *target, __m512i x) {
    if ((uintptr_t)target % sizeof x != 0) abort();
    memcpy(target, &x, sizeof x);
}

#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_i32gather_epi32
#undef _mm512_stream_si512
#undef _mm512_fmadd_ps
#undef _mm256_fmadd_ps
#define _mm512_cvtepi32_epi8 plain_low_bytes
#define _mm512_cvtepu8_epi32 plain_from_bytes
#define _mm512_cvtepu16_epi32 plain_from_shorts
#define _mm512_cvtepi32_ps plain_from_ints
#define _mm512_cvtps_epi32 plain_to_ints
#define _mm512_cvtph_ps plain_from_halves
#define _mm512_cvtps_ph plain_to_halves
#define _mm512_i32gather_epi32 plain_gather
#define _mm512_stream_si512 emulated_stream
#define _mm512_fmadd_ps plain_fused16
#define _mm256_fmadd_ps plain_fused8

/* One instruction of each set leaves a trace. */
#undef _mm512_max_epi32
#undef _mm512_madd_epi16
#undef _mm512_dpbusd_epi32
#undef _mm256_dpbusd_avx_epi32
#define _mm512_max_epi32(...) (REACH(AVX512), simde_mm512_max_epi32(__VA_ARGS__))
#define _mm512_madd_epi16(...) (REACH(AVX512BW), simde_mm512_madd_epi16(__VA_ARGS__))
#define _mm512_dpbusd_epi32(...) (REACH(AVX512_VNNI), simde_mm512_dpbusd_epi32(__VA_ARGS__))
#define _mm256_dpbusd_avx_epi32(...) (REACH(AVX_VNNI), simde_mm256_dpbusd_epi32(__VA_ARGS__))
#define __m512bh words16
#define _mm512_dpbf16_ps(...) (REACH(AVX512_BF16), plain_dot_pairs(__VA_ARGS__))

#endif

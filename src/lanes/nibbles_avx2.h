/* lanes/nibbles.h for AVX2. Four byte shuffles look up a whole chunk, where a permute across the
 * two halves of a vector would be slow on Zen. */
#ifndef RDL_LANES_NIBBLES_AVX2_H
#define RDL_LANES_NIBBLES_AVX2_H

#include "lanes/avx2.h"

#define LANES_NIBBLE_TABLES

/* Plane i holds byte i of each value. */
typedef struct nibble_table {
    __m256i planes[4];
    bool two_planes; /* The first two are zeros. */
} nibble_table;

LANE_INLINE nibble_table v_nibble_table(const float values[16]) {
    nibble_table table;
    const vbits low = v_load_bits(values), high = v_load_bits(values + 8);
    UNROLLED for (int i = 0; i < 4; i++) {
        const __m256i pairs = avx2_join_halves(
            _mm256_packus_epi32((__m256i)(low >> 8 * i & 255), (__m256i)(high >> 8 * i & 255)));
        table.planes[i] = _mm256_permute4x64_epi64(_mm256_packus_epi16(pairs, pairs), 0x88);
    }
    table.two_planes = !v_any(V_MASK((low | high) << 16 != 0));
    return table;
}

/* In each half, out[k] has the values of bytes 4k to 4k + 3, of which the high nibbles are ignored.
 */
LANE_INLINE void avx2_look_up_planes(const nibble_table *table, vbits nibbles, vreal *out,
                                     int64_t step) {
    const __m256i index = (__m256i)(nibbles & 0x0F0F0F0F);
    __m256i low[2] = {_mm256_setzero_si256(), _mm256_setzero_si256()};
    if (!table->two_planes) {
        const __m256i a = _mm256_shuffle_epi8(table->planes[0], index);
        const __m256i b = _mm256_shuffle_epi8(table->planes[1], index);
        low[0] = _mm256_unpacklo_epi8(a, b);
        low[1] = _mm256_unpackhi_epi8(a, b);
    }
    const __m256i c = _mm256_shuffle_epi8(table->planes[2], index);
    const __m256i d = _mm256_shuffle_epi8(table->planes[3], index);
    const __m256i high[2] = {_mm256_unpacklo_epi8(c, d), _mm256_unpackhi_epi8(c, d)};
    UNROLLED for (int64_t i = 0; i < 2; i++) {
        out[2 * i * step] = (vreal)_mm256_unpacklo_epi16(low[i], high[i]);
        out[(2 * i + 1) * step] = (vreal)_mm256_unpackhi_epi16(low[i], high[i]);
    }
}

LANE_INLINE void v_nibbles_of_bytes(const nibble_table *table, const char *codes,
                                    vreal out[UNROLL]) {
    const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    avx2_look_up_planes(
        table, (vbits)_mm256_permutevar8x32_epi32((__m256i)v_load_bits(codes), order), out, 1);
}

#endif

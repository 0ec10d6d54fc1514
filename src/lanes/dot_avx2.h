/* What matmuls need beyond lanes/avx2.h; see lanes/dot.h. LANES_DOT asks for AVX-VNNI. */
#ifndef RDL_LANES_DOT_AVX2_H
#define RDL_LANES_DOT_AVX2_H

#include "lanes/nibbles_avx2.h"

enum { LANE_REGISTERS = 16, DOT_BIAS = 0 };

LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) { return _mm256_fmadd_ps(a, b, c); }

LANE_INLINE vbits v_even(vbits a, vbits b) {
    return (vbits)avx2_join_halves((__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88));
}

LANE_INLINE vbits v_odd(vbits a, vbits b) {
    return (vbits)avx2_join_halves((__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xDD));
}

/* What vphaddd gives, which is microcode on Zen. */
LANE_INLINE vbits avx2_sum_pairs(vbits a, vbits b) {
    return (vbits)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88) +
           (vbits)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xDD);
}

LANE_INLINE vbits v_sum_fours(const vbits v[4]) {
    const __m256i sums =
        (__m256i)avx2_sum_pairs(avx2_sum_pairs(v[0], v[1]), avx2_sum_pairs(v[2], v[3]));
    return (vbits)_mm256_permutevar8x32_epi32(sums, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* In each half: the low 16 bits of its lanes, then the high ones. */
LANE_INLINE vbits avx2_halves_order(void) {
    const vbits lane = v_lane_index();
    return (lane % 2 * 8 + (lane & 2)) * 0x01010101 + 0x05040100;
}

LANE_INLINE vbits v_split_halves(vbits x) {
    return (vbits)avx2_join_halves(_mm256_shuffle_epi8((__m256i)x, (__m256i)avx2_halves_order()));
}

LANE_INLINE void v_store_bytes(uint8_t *target, vbits x) {
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                            _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((void *)target, _mm_packus_epi16(halves, halves));
}

LANE_INLINE vbits v_permute(vbits x, vbits index) {
    return (vbits)_mm256_permutevar8x32_epi32((__m256i)x, (__m256i)index);
}

/* Permutes across the two halves are slow on Zen, so these work within each half while they can. */
#define LANES_OWN_SHUFFLES

LANE_INLINE void v_transpose(vbits v[LANES]) {
    __m256i quads[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 4) {
        const __m256i a = _mm256_unpacklo_epi32((__m256i)v[i], (__m256i)v[i + 1]);
        const __m256i b = _mm256_unpackhi_epi32((__m256i)v[i], (__m256i)v[i + 1]);
        const __m256i c = _mm256_unpacklo_epi32((__m256i)v[i + 2], (__m256i)v[i + 3]);
        const __m256i d = _mm256_unpackhi_epi32((__m256i)v[i + 2], (__m256i)v[i + 3]);
        quads[i] = _mm256_unpacklo_epi64(a, c);
        quads[i + 1] = _mm256_unpackhi_epi64(a, c);
        quads[i + 2] = _mm256_unpacklo_epi64(b, d);
        quads[i + 3] = _mm256_unpackhi_epi64(b, d);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        v[i] = (vbits)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
        v[i + 4] = (vbits)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
    }
}

LANE_INLINE vbits v_byte_of(vbits x, int byte) {
    if (byte == 0 || byte == 3) return x >> 8 * byte & 255;
    const vbits order = v_lane_index() % 4 * 4 + (0x80808000U + (word)byte);
    return (vbits)_mm256_shuffle_epi8((__m256i)x, (__m256i)order);
}

LANE_INLINE bool v_any_byte(vbits x) { return _mm256_movemask_epi8((__m256i)x) != 0; }

LANE_INLINE vbits v_load_shorts(const uint8_t *bytes) {
    return (vbits)_mm256_cvtepu8_epi16(avx2_load_low(bytes, 16));
}

LANE_INLINE bool v_is_short_table(const nibble_table *table) { return table->two_planes; }

/* Two planes give bfloat16, and of two such values in a lane one needs no shuffle. In each half,
 * out[k] has the values of every other byte from 8 (k / 2) + k % 2. */
LANE_INLINE void avx2_look_up_pairs(const nibble_table *table, vbits nibbles, vreal *out,
                                    int64_t step) {
    const __m256i index = (__m256i)(nibbles & 0x0F0F0F0F);
    const __m256i c = _mm256_shuffle_epi8(table->planes[2], index);
    const __m256i d = _mm256_shuffle_epi8(table->planes[3], index);
    const vbits pairs[2] = {(vbits)_mm256_unpacklo_epi8(c, d), (vbits)_mm256_unpackhi_epi8(c, d)};
    UNROLLED for (int64_t k = 0; k < 4; k++) out[k * step] =
        v_real(k % 2 ? pairs[k / 2] & 0xFFFF0000U : pairs[k / 2] << 16);
}

LANE_INLINE void avx2_look_up(const nibble_table *table, vbits nibbles, vreal *out, int64_t step) {
    if (table->two_planes) avx2_look_up_pairs(table, nibbles, out, step);
    if (!table->two_planes) avx2_look_up_planes(table, nibbles, out, step);
}

/* Orders bytes so that avx2_look_up() gives the values of byte k ^ turn of each lane in out[k]. */
LANE_INLINE __m256i avx2_order_bytes(const nibble_table *table, vbits codes, word turn) {
    const vbits order =
        table->two_planes ? avx2_halves_order() : v_lane_index() % 4 * 0x01010101 + 0x0C080400;
    return _mm256_shuffle_epi8((__m256i)codes, (__m256i)(order ^ turn * 0x01010101));
}

LANE_INLINE void v_nibbles_of_lanes(const nibble_table *table, vbits codes, vreal out[8]) {
    const vbits bytes = (vbits)avx2_order_bytes(table, codes, 0);
    avx2_look_up(table, bytes, out, 2);
    avx2_look_up(table, bytes >> 4, out + 1, 2);
}

/* Vector j gets byte j of every lane of all four, so that one look-up serves them all. Those of
 * vector i come out in place i ^ j, which needs only blends. */
LANE_INLINE void v_arrange_nibbles(const nibble_table *table, vbits v[4]) {
    __m256i x[4];
    UNROLLED for (word i = 0; i < 4; i++) x[i] = avx2_order_bytes(table, v[i], i);
    UNROLLED for (int i = 0; i < 4; i += 2) {
        const __m256i a = x[i], b = x[i + 1], odd = (a ^ b) & (__m256i)v_splat_bits(0xFF00FF00U);
        x[i] = table->two_planes ? _mm256_xor_si256(a, odd) : _mm256_blend_epi32(a, b, 0xAA);
        x[i + 1] = table->two_planes ? _mm256_xor_si256(b, odd) : _mm256_blend_epi32(b, a, 0xAA);
    }
    UNROLLED for (int j = 0; j < 4; j++) v[j] = (vbits)_mm256_blend_epi32(x[j], x[j ^ 2], 0xCC);
}

LANE_INLINE void v_nibble_of_four(const nibble_table *table, const vbits v[4], int nibble,
                                  vreal out[4]) {
    vreal values[4];
    avx2_look_up(table, v[nibble / 2] >> nibble % 2 * 4, values, 1);
    UNROLLED for (int i = 0; i < 4; i++) out[i] = values[i ^ nibble / 2];
}

LANE_INLINE void v_nibbles_in_order(const nibble_table *table, const uint8_t *codes, int64_t column,
                                    bool high_first, vreal out[UNROLL]) {
    const vbits lane = v_lane_index();
    const __m256i given = _mm256_broadcastsi128_si256(avx2_load_low(codes + column / 2, 16));
    /* Each byte of codes goes to the low half of 16 bits of its own. */
    const vbits order = (lane % 4 * 4 + lane / 4 * 2) * 0x00010001 + 0x80018000;
    const vbits x = (vbits)_mm256_shuffle_epi8(given, (__m256i)order);
    avx2_look_up_planes(table, high_first ? x >> 4 | x << 8 : x | x << 4, out, 1);
}

LANE_INLINE vbits v_nibble_bytes(const uint8_t *table, vbits nibbles) {
    const __m256i items = _mm256_broadcastsi128_si256(avx2_load_low(table, 16));
    return (vbits)_mm256_shuffle_epi8(items, (__m256i)nibbles);
}

#ifdef LANES_DOT

enum { DOT_SIZE = 1 };

LANE_INLINE vbits v_dot(vbits sum, vbits w, vbits x) {
    return (vbits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)x);
}

#else

enum { DOT_SIZE = 2 };

LANE_INLINE vbits v_dot(vbits sum, vbits w, vbits x) {
    return sum + (vbits)_mm256_madd_epi16((__m256i)w, (__m256i)x);
}

#define LANES_SUM_PAIRS

LANE_INLINE vbits v_pair_products(vbits w, vbits x) {
    return (vbits)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
}

LANE_INLINE unsigned v_top_bits(vbits x) { return (unsigned)_mm256_movemask_ps((__m256)x); }

LANE_INLINE vbits v_add_halves(vbits a, vbits b) {
    return (vbits)_mm256_add_epi16((__m256i)a, (__m256i)b);
}

#endif

#include "lanes/dot.h"

#endif

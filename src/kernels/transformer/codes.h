/* The kernel `gemm_codes`, which decodes in registers: a few queries read a block only once. */
#ifndef RDL_KERNELS_TRANSFORMER_CODES_H
#define RDL_KERNELS_TRANSFORMER_CODES_H

#include "kernels/transformer/transformer.h"
#include "math/dtype.h"

enum { CODE_ROWS = 4, CODE_VECTORS = LANES == 16 ? 2 : 4 };

LANE_INLINE vbits splat_word(const char *bytes) {
    word x;
    memcpy(&x, bytes, sizeof x);
    return v_splat_bits(x);
}

/* LANES codes from code `index`. Each word that holds one lies within the row. */
LANE_INLINE vreal load_codes(const char *codes, int64_t index, int bits) {
    if (bits == 8) {
        /* As the last bits of 2^23, an unsigned code needs no conversion. */
        return v_real(v_load_narrow(codes + index, 1) ^ 0x4B000080U) - (0x1p23F + 128);
    }
    const vbits nibble = v_lane_index() + (word)(index % 8);
    vbits x = splat_word(codes + index / 8 * 4);
    if (LANES == 16) {
        const vbits second = splat_word(codes + index / 8 * 4 + 4);
        x = v_bits(v_select(V_MASK(nibble < 8), v_real(x), v_real(second)));
    }
    return v_from_int((vbits)((vsigned)(x << (28 - nibble % 8 * 4)) >> 28));
}

/* The tile lies within a group, and within a word or from the start of one. */
LANE_INLINE void multiply_code_tile(const rdl_small_gemm *gemm, const rdl_scaled_codes *codes,
                                    int64_t row, int64_t column, const float *scales,
                                    int64_t scale_stride, int rows, int vectors, int bits) {
    const int64_t skipped = vectors * LANES < 8 ? column % 8 : 0;
    const float *a = gemm->a + row * gemm->a_stride;
    const char *b = gemm->b + (column - skipped) * bits / 8;
    float *c = gemm->c + row * gemm->c_stride + column;
    vreal sums[CODE_ROWS][CODE_VECTORS];
    UNROLLED for (int64_t r = 0; r < rows; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            sums[r][v] = gemm->first ? v_splat(0) : v_load(c + r * gemm->c_stride + v * LANES);
        }
    }
    for (int64_t k = 0; k < gemm->depth; k++, b += gemm->b_stride, scales += scale_stride) {
        prefetch(b, codes->lookahead, 1);
        vreal values[CODE_VECTORS];
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            values[v] = load_codes(b, skipped + v * LANES, bits) * *scales;
        }
        UNROLLED for (int64_t r = 0; r < rows; r++) {
            const vreal factor = v_splat(a[r * gemm->a_stride + k]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[r][v] = v_fma(factor, values[v], sums[r][v]);
            }
        }
    }
    UNROLLED for (int64_t r = 0; r < rows; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            v_store(c + r * gemm->c_stride + v * LANES, sums[r][v]);
        }
    }
}

LANE_INLINE void multiply_code_rows(const rdl_small_gemm *gemm, const rdl_scaled_codes *codes,
                                    int64_t row, int rows, int bits) {
    const int vectors = rows <= 2 || LANE_REGISTERS > 16 ? CODE_VECTORS : 2;
    const int64_t groups = gemm->columns / codes->group;
    for (int64_t group = 0, column = 0; group < groups; group++) {
        for (; column < (group + 1) * codes->group; column += (int64_t)vectors * LANES)
            multiply_code_tile(gemm, codes, row, column, codes->scales + group, groups, rows,
                               vectors, bits);
    }
}

LANE_INLINE void multiply_codes(rdl_small_gemm gemm, rdl_scaled_codes codes, int bits) {
    int64_t row = 0;
    for (; row + CODE_ROWS <= gemm.rows; row += CODE_ROWS)
        multiply_code_rows(&gemm, &codes, row, CODE_ROWS, bits);
    if (gemm.rows - row == 3) multiply_code_rows(&gemm, &codes, row, 3, bits);
    if (gemm.rows - row == 2) multiply_code_rows(&gemm, &codes, row, 2, bits);
    if (gemm.rows - row == 1) multiply_code_rows(&gemm, &codes, row, 1, bits);
}

static void kernel_gemm_codes(const rdl_small_gemm *gemm, const rdl_scaled_codes *codes) {
    if (codes->bits == 4) multiply_codes(*gemm, *codes, 4);
    if (codes->bits == 8) multiply_codes(*gemm, *codes, 8);
}

#endif

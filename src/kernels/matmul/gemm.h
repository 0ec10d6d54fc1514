/* The GEMM microkernel for integers, and the epilogue. The rows of a panel lie across the lanes,
 * and each word of the block is broadcast, so the block is never transposed and every sum runs in
 * order. */
#ifndef RDL_KERNELS_MATMUL_GEMM_H
#define RDL_KERNELS_MATMUL_GEMM_H

#include "kernels/matmul/weights.h"
#include "math/matmul.h"

/* A tile is the sums that the registers hold: RDL_TILE_ROWS / 2 rows by WIDE panels, or
 * RDL_TILE_ROWS rows by one. */
enum { WIDE = LANE_REGISTERS / 8, HELD = RDL_TILE_ROWS / 2 * WIDE };

typedef struct tile_part {
    rdl_matmul_kind kind;
    int rows, panels;
    const rdl_gemm_row *block;
    int64_t panel_offset;
    uint32_t *sums;
} tile_part;

typedef struct tile_prefetch {
    uintptr_t address, step;
} tile_prefetch;

typedef struct tile_cursor {
    const char *words, *panels;
} tile_cursor;

LANE_INLINE tile_cursor tile_start(const rdl_gemm *gemm, tile_part part) {
    return (tile_cursor){(const char *)part.block, gemm->panels + part.panel_offset};
}

LANE_INLINE void tile_step(const rdl_gemm *gemm, tile_part part, tile_cursor *at,
                           tile_prefetch *ahead, vbits *sums) {
    /* Left to itself, gcc gives each row a pointer of its own and runs out of registers. */
    __asm__("" : "+r"(at->words), "+r"(at->panels));
    vbits x[WIDE];
    UNROLLED for (int64_t s = 0; s < part.panels; s++) {
        x[s] = v_load_bits(at->panels + s * gemm->panel_stride);
    }
    __builtin_prefetch((void *)ahead->address, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    ahead->address += ahead->step;
    UNROLLED for (int64_t r = 0; r < part.rows; r++) {
        word given;
        memcpy(&given, at->words + r * (int64_t)sizeof *part.block, sizeof given);
        const vbits w = v_splat_bits(given);
        UNROLLED for (int s = 0; s < part.panels; s++) {
            const int64_t i = r * part.panels + s;
            sums[i] = v_dot(sums[i], w, x[s]);
        }
    }
    at->words += sizeof(word);
    at->panels += VECTOR;
}

LANE_INLINE uint32_t *tile_sum(const rdl_gemm *gemm, tile_part part, int64_t i) {
    return part.sums + i / part.panels * gemm->sum_stride + i % part.panels * LANES;
}

/* The totals stay in memory, as the integer sums fill the registers. */
LANE_INLINE void tile_segments(const rdl_gemm *gemm, tile_part part, tile_prefetch *ahead,
                               vbits *sums) {
    enum { STEPS = RDL_SEGMENT * DOT_SIZE / 4 };
    _Alignas(64) float totals[HELD * LANES];
    UNROLLED for (int64_t i = 0; i < part.rows * part.panels; i++) {
        v_store(totals + i * LANES, gemm->first ? v_splat(0) : v_load(tile_sum(gemm, part, i)));
    }
    tile_cursor cursor = tile_start(gemm, part);
    for (int64_t segment = 0; segment * STEPS < gemm->steps; segment++) {
        UNROLLED for (int i = 0; i < HELD; i++) sums[i] = v_splat_bits(0);
        _Pragma("GCC unroll 1") for (int64_t step = 0; step < STEPS; step++) {
            tile_step(gemm, part, &cursor, ahead, sums);
        }
        UNROLLED for (int64_t r = 0; r < part.rows; r++) {
            const vreal zero = v_splat(part.block[r].zeros[segment]);
            const vreal scale = v_splat(part.block[r].scales[segment]);
            UNROLLED for (int64_t s = 0; s < part.panels; s++) {
                const int64_t i = r * part.panels + s;
                const int64_t at = part.panel_offset + s * gemm->panel_stride + segment * VECTOR;
                const vreal term = matmul_term(sums[i], zero, v_load(gemm->segment_sums + at),
                                               scale, v_load(gemm->segment_scales + at));
                v_store(totals + i * LANES, v_load(totals + i * LANES) + term);
            }
        }
    }
    UNROLLED for (int64_t i = 0; i < part.rows * part.panels; i++) {
        v_store(tile_sum(gemm, part, i), v_load(totals + i * LANES));
    }
}

LANE_INLINE void tile_multiply(const rdl_gemm *gemm, tile_part part, tile_prefetch *ahead) {
    vbits sums[HELD];
    if (part.kind == RDL_MATMUL_SEGMENTS) {
        tile_segments(gemm, part, ahead, sums);
        return;
    }
    UNROLLED for (int i = 0; i < part.rows * part.panels; i++) sums[i] =
        gemm->first ? v_splat_bits(0) : v_load_bits(tile_sum(gemm, part, i));
    tile_cursor cursor = tile_start(gemm, part);
    for (int64_t left = gemm->steps; left > 0; left--)
        tile_step(gemm, part, &cursor, ahead, sums);
    UNROLLED for (int i = 0; i < part.rows * part.panels; i++)
        v_store_bits(tile_sum(gemm, part, i), sums[i]);
}

LANE_INLINE void tile_column(const rdl_gemm *gemm, tile_part part, int64_t panel,
                             tile_prefetch *ahead) {
    part.panel_offset = panel * gemm->panel_stride;
    for (int64_t row = 0; row < gemm->rows; row += part.rows) {
        part.block = gemm->block + row;
        part.sums = gemm->sums + row * gemm->sum_stride + panel * LANES;
        tile_multiply(gemm, part, ahead);
    }
}

LANE_INLINE void gemm_by(rdl_gemm gemm, rdl_matmul_kind kind) {
    const int64_t wide = gemm.panel_count - gemm.panel_count % WIDE;
    const int64_t passes = 2 * wide / WIDE + gemm.panel_count - wide;
    const int64_t steps = passes * ((gemm.rows + RDL_TILE_ROWS - 1) / RDL_TILE_ROWS) * gemm.steps;
    tile_prefetch ahead = {(uintptr_t)gemm.ahead + (uintptr_t)gemm.ahead_start,
                           (uintptr_t)((gemm.ahead_size + steps - 1) / steps)};
    for (int64_t panel = 0; panel < wide; panel += WIDE) {
        tile_column(&gemm, (tile_part){.kind = kind, .rows = RDL_TILE_ROWS / 2, .panels = WIDE},
                    panel, &ahead);
    }
    for (int64_t panel = wide; panel < gemm.panel_count; panel++) {
        tile_column(&gemm, (tile_part){.kind = kind, .rows = RDL_TILE_ROWS, .panels = 1}, panel,
                    &ahead);
    }
}

static void kernel_gemm(const rdl_gemm *gemm) {
    if (gemm->kind == RDL_MATMUL_INTEGERS) gemm_by(*gemm, RDL_MATMUL_INTEGERS);
    if (gemm->kind == RDL_MATMUL_SEGMENTS) gemm_by(*gemm, RDL_MATMUL_SEGMENTS);
}

static void kernel_finish(const rdl_epilogue *given) {
    const rdl_epilogue e = *given;
    for (int64_t row = 0; row < e.rows; row++) {
        uint32_t *sums = e.sums + row * e.stride;
        const rdl_row_terms terms = e.row_terms ? e.row_terms[row] : (rdl_row_terms){0};
        for (int64_t i = 0; i < e.columns; i += LANES) {
            vbits x = v_load_bits(sums + i);
            if (e.row_terms) {
                x -= v_load_bits(e.zeros + i) * (word)terms.sum;
                if (e.centered_sums) x -= v_load_bits(e.centered_sums + i) * (word)terms.zero;
                if (!e.scales) {
                    v_store_bits(sums + i, x);
                    continue;
                }
                x = v_bits(
                    matmul_scaled(v_from_int(x), v_load(e.scales + i), v_splat(terms.scale)));
            }
            const vreal y = e.bias ? v_real(x) + v_load(e.bias + i) : v_real(x);
            v_store(sums + i, matmul_activate(e.function, y));
        }
    }
}

#endif

/* The microkernel for many rows of activations. Those lie across the lanes, and each word of the
 * weights is broadcast, so the weights are never transposed and every sum runs in order. */
#ifndef RDL_KERNELS_MATMUL_GEMM_H
#define RDL_KERNELS_MATMUL_GEMM_H

#include "kernels/matmul/weights.h"
#include "math/matmul.h"

/* The registers hold the sums of half a group of rows by WIDE strips, or of a group by one. */
enum { WIDE = LANE_REGISTERS / 8, HELD = RDL_TILE_GROUP / 2 * WIDE };

typedef struct tile_part {
    rdl_product_kind kind;
    int rows, strips;
    const rdl_tile_row *tile;
    int64_t strip_offset;
    uint32_t *sums;
} tile_part;

/* Two arrays, as gcc spills a sum that changes its type in each step. */
typedef struct tile_sums {
    vbits integers[HELD];
    vreal reals[HELD];
} tile_sums;

typedef struct tile_prefetch {
    uintptr_t address, step;
} tile_prefetch;

typedef struct tile_cursor {
    const char *words, *strips;
} tile_cursor;

LANE_INLINE tile_cursor tile_start(const rdl_tile_product *product, tile_part part) {
    return (tile_cursor){(const char *)part.tile, product->strips + part.strip_offset};
}

LANE_INLINE void tile_step(const rdl_tile_product *product, tile_part part, tile_cursor *at,
                           tile_prefetch *ahead, tile_sums *sums) {
    /* Left to itself, gcc gives each row a pointer of its own and runs out of registers. */
    __asm__("" : "+r"(at->words), "+r"(at->strips));
    vbits x[WIDE];
    UNROLLED for (int64_t s = 0; s < part.strips; s++) {
        x[s] = v_load_bits(at->strips + s * product->strip_stride);
    }
    __builtin_prefetch((void *)ahead->address, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    ahead->address += ahead->step;
    UNROLLED for (int64_t r = 0; r < part.rows; r++) {
        word given;
        memcpy(&given, at->words + r * (int64_t)sizeof *part.tile, sizeof given);
        const vbits w = v_splat_bits(given);
        UNROLLED for (int s = 0; s < part.strips; s++) {
            const int64_t i = r * part.strips + s;
            if (part.kind == RDL_PRODUCT_FLOATS) {
                sums->reals[i] = v_fma(v_real(w), v_real(x[s]), sums->reals[i]);
            } else {
                sums->integers[i] = v_dot(sums->integers[i], w, x[s]);
            }
        }
    }
    at->words += sizeof(word);
    at->strips += VECTOR;
}

LANE_INLINE uint32_t *tile_sum(const rdl_tile_product *product, tile_part part, int64_t i) {
    return part.sums + i / part.strips * product->sum_stride + i % part.strips * LANES;
}

/* The totals stay in memory, as the integer sums fill the registers. */
LANE_INLINE void tile_blocks(const rdl_tile_product *product, tile_part part, tile_prefetch *ahead,
                             tile_sums *sums) {
    enum { STEPS = RDL_SEGMENT * DOT_SIZE / 4 };
    _Alignas(64) float totals[HELD * LANES];
    UNROLLED for (int64_t i = 0; i < part.rows * part.strips; i++) {
        v_store(totals + i * LANES,
                product->first ? v_splat(0) : v_load(tile_sum(product, part, i)));
    }
    tile_cursor cursor = tile_start(product, part);
    for (int64_t segment = 0; segment * STEPS < product->steps; segment++) {
        UNROLLED for (int i = 0; i < HELD; i++) sums->integers[i] = v_splat_bits(0);
        _Pragma("GCC unroll 1") for (int64_t step = 0; step < STEPS; step++) {
            tile_step(product, part, &cursor, ahead, sums);
        }
        UNROLLED for (int64_t r = 0; r < part.rows; r++) {
            const vreal zero = v_splat(part.tile[r].zeros[segment]);
            const vreal scale = v_splat(part.tile[r].scales[segment]);
            UNROLLED for (int64_t s = 0; s < part.strips; s++) {
                const int64_t i = r * part.strips + s;
                const int64_t at = part.strip_offset + s * product->strip_stride + segment * VECTOR;
                const vreal term =
                    product_term(sums->integers[i], zero, v_load(product->segment_sums + at), scale,
                                 v_load(product->segment_scales + at));
                v_store(totals + i * LANES, v_load(totals + i * LANES) + term);
            }
        }
    }
    UNROLLED for (int64_t i = 0; i < part.rows * part.strips; i++) {
        v_store(tile_sum(product, part, i), v_load(totals + i * LANES));
    }
}

LANE_INLINE void tile_multiply(const rdl_tile_product *product, tile_part part,
                               tile_prefetch *ahead) {
    const bool integers = part.kind == RDL_PRODUCT_INTEGERS;
    tile_sums sums;
    if (part.kind == RDL_PRODUCT_BLOCKS) {
        tile_blocks(product, part, ahead, &sums);
        return;
    }
    UNROLLED for (int i = 0; i < part.rows * part.strips; i++) {
        const uint32_t *sum = tile_sum(product, part, i);
        if (integers) sums.integers[i] = product->first ? v_splat_bits(0) : v_load_bits(sum);
        if (!integers) sums.reals[i] = product->first ? v_splat(0) : v_load(sum);
    }
    tile_cursor cursor = tile_start(product, part);
    for (int64_t left = product->steps; left > 0; left--)
        tile_step(product, part, &cursor, ahead, &sums);
    UNROLLED for (int i = 0; i < part.rows * part.strips; i++) {
        if (integers) v_store_bits(tile_sum(product, part, i), sums.integers[i]);
        if (!integers) v_store(tile_sum(product, part, i), sums.reals[i]);
    }
}

LANE_INLINE void tile_column(const rdl_tile_product *product, tile_part part, int64_t strip,
                             tile_prefetch *ahead) {
    part.strip_offset = strip * product->strip_stride;
    for (int64_t row = 0; row < product->rows; row += part.rows) {
        part.tile = product->tile + row;
        part.sums = product->sums + row * product->sum_stride + strip * LANES;
        tile_multiply(product, part, ahead);
    }
}

LANE_INLINE void multiply_tile_by(rdl_tile_product product, rdl_product_kind kind) {
    const int64_t wide = product.strip_count - product.strip_count % WIDE;
    const int64_t passes = 2 * wide / WIDE + product.strip_count - wide;
    const int64_t steps =
        passes * ((product.rows + RDL_TILE_GROUP - 1) / RDL_TILE_GROUP) * product.steps;
    tile_prefetch ahead = {(uintptr_t)product.ahead + (uintptr_t)product.ahead_start,
                           (uintptr_t)((product.ahead_size + steps - 1) / steps)};
    for (int64_t strip = 0; strip < wide; strip += WIDE) {
        tile_column(&product, (tile_part){.kind = kind, .rows = RDL_TILE_GROUP / 2, .strips = WIDE},
                    strip, &ahead);
    }
    for (int64_t strip = wide; strip < product.strip_count; strip++) {
        tile_column(&product, (tile_part){.kind = kind, .rows = RDL_TILE_GROUP, .strips = 1}, strip,
                    &ahead);
    }
}

static void kernel_multiply_tile(const rdl_tile_product *product) {
    if (product->kind == RDL_PRODUCT_FLOATS) multiply_tile_by(*product, RDL_PRODUCT_FLOATS);
    if (product->kind == RDL_PRODUCT_INTEGERS) multiply_tile_by(*product, RDL_PRODUCT_INTEGERS);
    if (product->kind == RDL_PRODUCT_BLOCKS) multiply_tile_by(*product, RDL_PRODUCT_BLOCKS);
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
                    product_scaled(v_from_int(x), v_load(e.scales + i), v_splat(terms.scale)));
            }
            const vreal y = e.bias ? v_real(x) + v_load(e.bias + i) : v_real(x);
            v_store(sums + i, product_activate(e.function, y));
        }
    }
}

#endif

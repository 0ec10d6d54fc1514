/* The microkernel for many rows of activations. Those lie across the lanes, and each word of the
 * weights is broadcast, so the weights are never transposed and every sum runs in order. */
#ifndef RDL_KERNELS_PRODUCT_TILE_H
#define RDL_KERNELS_PRODUCT_TILE_H

#include "kernels/product_stage.h"
#include "math/product.h"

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
    const char *base;
    int64_t offset, step; /* In sixteenths of a byte. */
} tile_prefetch;

LANE_INLINE void tile_step(const rdl_tile_product *product, tile_part part, int64_t step,
                           tile_prefetch *ahead, tile_sums *sums) {
    const char *strips = product->strips + part.strip_offset + step * VECTOR;
    vbits x[WIDE];
    UNROLLED for (int64_t s = 0; s < part.strips; s++) {
        x[s] = v_load_bits(strips + s * product->strip_stride);
    }
    if (part.strips == 1) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        __builtin_prefetch((void *)((uintptr_t)ahead->base + (uintptr_t)(ahead->offset >> 4)), 0,
                           2);
        ahead->offset += ahead->step;
    }
    UNROLLED for (int r = 0; r < part.rows; r++) {
        word given;
        memcpy(&given, part.tile[r].bytes + 4 * step, sizeof given);
        const vbits w = v_splat_bits(given);
        UNROLLED for (int s = 0; s < part.strips; s++) {
            const int i = r * part.strips + s;
            if (part.kind == RDL_PRODUCT_FLOATS) {
                sums->reals[i] = v_fma(v_real(w), v_real(x[s]), sums->reals[i]);
            } else {
                sums->integers[i] = v_dot(sums->integers[i], w, x[s]);
            }
        }
    }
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
    for (int64_t segment = 0; segment * STEPS < product->steps; segment++) {
        UNROLLED for (int i = 0; i < HELD; i++) sums->integers[i] = v_splat_bits(0);
        _Pragma("GCC unroll 1") for (int64_t step = 0; step < STEPS; step++) {
            tile_step(product, part, segment * STEPS + step, ahead, sums);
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
    for (int64_t step = 0; step < product->steps; step++)
        tile_step(product, part, step, ahead, &sums);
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
    const int64_t steps =
        (product.strip_count - wide) * product.rows / RDL_TILE_GROUP * product.steps;
    tile_prefetch ahead = {product.ahead, 16 * product.ahead_start,
                           steps > 0 ? 16 * product.ahead_size / steps : 0};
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

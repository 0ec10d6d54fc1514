/* From sums to the outputs of a layer. */
#ifndef RDL_KERNELS_LAYERS_FINISH_H
#define RDL_KERNELS_LAYERS_FINISH_H

#include "kernels/layers/layers.h"
#include "math/requantize.h"

typedef struct clamp_constants {
    vreal low, high;
    vbits zero;
} clamp_constants;

LANE_INLINE clamp_constants clamp_prepare(rdl_clamp clamp) {
    return (clamp_constants){v_splat((float)(clamp.low - clamp.zero)),
                             v_splat((float)(clamp.high - clamp.zero)),
                             v_splat_bits((word)clamp.zero)};
}

/* Writes nothing from `limit` on. */
LANE_INLINE void store_codes(const clamp_constants *c, vreal steps, uint8_t *target,
                             const uint8_t *limit) {
    const vbits codes = requantize(steps, c->low, c->high, c->zero);
    if (__builtin_expect(limit - target >= LANES, 1)) {
        v_store_bytes(target, codes);
        return;
    }
    uint8_t all[LANES];
    v_store_bytes(all, codes);
    for (int64_t i = 0; i < limit - target; i++)
        target[i] = all[i];
}

/* Loops take the last vector of channels first. Where rows adjoin, what it writes into the next row
 * is then overwritten. */
LANE_INLINE int64_t last_vector(const rdl_requantizer *out) {
    return (out->channels - 1) / LANES * LANES;
}

LANE_INLINE vreal residual_steps(const rdl_requantizer *out, int64_t place) {
    return rescale(v_load_narrow(out->residual + place, 1) - (word)out->residual_zero,
                   v_splat(out->residual_multiplier));
}

/* `steps` are sums that have their offsets and multipliers. */
LANE_INLINE void finish_vector(const rdl_requantizer *out, const clamp_constants *c, int64_t row,
                               int64_t channel, vreal steps) {
    const int64_t place = row * out->stride + channel, left = out->channels - channel;
    if (__builtin_expect(out->floats != NULL, 0)) {
        float all[LANES];
        v_store(left >= LANES ? out->floats + place : all, steps);
        if (left < LANES) memcpy(out->floats + place, all, (size_t)left * sizeof *all);
        return;
    }
    if (out->residual) steps += residual_steps(out, place);
    const int64_t last = out->stride == out->channels ? out->rows - 1 : row;
    store_codes(c, steps, out->target + place, out->target + last * out->stride + out->channels);
}

/* The sums that the registers hold: `rows` of `vectors` each. */
typedef struct layer_tile {
    int rows, vectors;
} layer_tile;

enum { MOST_SUMS = 24 };

static __attribute__((noinline)) void finish_vectors(const rdl_requantizer *given, int64_t row,
                                                     int64_t channel, layer_tile tile,
                                                     const vreal *steps) {
    const rdl_requantizer out = *given;
    const clamp_constants c = clamp_prepare(out.clamp);
    for (int r = 0; r < tile.rows; r++) {
        for (int64_t v = 0; v < tile.vectors; v++)
            finish_vector(&out, &c, row + r, channel + v * LANES, *steps++);
    }
}

/* Only the first `rows` rows count. The sums have their offsets. */
LANE_INLINE void finish_tile(const rdl_requantizer *out, const clamp_constants *c, int64_t row,
                             int64_t rows, int64_t channel, layer_tile tile, const vbits *sums) {
    const int count = tile.rows * tile.vectors;
    const int64_t stride = out->stride, first = row * stride + channel;
    const int64_t width = (int64_t)tile.vectors * LANES;
    vreal steps[MOST_SUMS];
    UNROLLED for (int v = 0; v < tile.vectors; v++) {
        const vreal multiplier = v_load(out->multipliers + channel + (int64_t)v * LANES);
        UNROLLED for (int i = v; i < count; i += tile.vectors) {
            steps[i] = rescale(sums[i], multiplier);
        }
    }
    if (__builtin_expect(out->floats || channel + width > out->channels, 0)) {
        vreal stored[MOST_SUMS];
        UNROLLED for (int r = 0; r < count; r += tile.vectors) {
            UNROLLED for (int v = 0; v < tile.vectors; v++) stored[r + v] = steps[r + v];
        }
        finish_vectors(out, row, channel, (layer_tile){(int)rows, tile.vectors}, stored);
        return;
    }
    if (out->residual) {
        UNROLLED for (int64_t r = 0; r < tile.rows; r++) {
            const int64_t place = first + (r < rows ? r : 0) * stride;
            UNROLLED for (int64_t v = 0; v < tile.vectors; v++) {
                steps[r * tile.vectors + v] += residual_steps(out, place + v * LANES);
            }
        }
    }
    uint8_t *target = out->target + first;
    UNROLLED for (int i = 0; i < count; i += UNROLL) {
        vbits codes[UNROLL];
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            codes[k] = requantize(steps[i + k < count ? i + k : i], c->low, c->high, c->zero);
        }
        char bytes[CHUNK];
        v_store_narrow(bytes, codes, 1, false);
        UNROLLED for (int64_t k = 0; k < UNROLL; k += tile.vectors) {
            const int64_t r = (i + k) / tile.vectors;
            if (r < tile.rows && __builtin_expect(r < rows, 1))
                memcpy(target + r * stride, bytes + k * LANES, (size_t)width);
        }
    }
}

#endif

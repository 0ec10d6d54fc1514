/* The kernels of a converted graph. */
#ifndef RDL_KERNELS_LAYERS_LOOPS_H
#define RDL_KERNELS_LAYERS_LOOPS_H

#include "kernels/layers/depthwise.h"
#include "kernels/layers/multiply.h"

/* What stays the same down the rows, for a vector of channels. */
typedef struct channel_vector {
    clamp_constants clamp;
    vbits offset;
    vreal multiplier;
    int64_t channel;
} channel_vector;

/* Spares a loop the tests for what it has not got. */
LANE_INLINE rdl_requantizer only_codes(rdl_requantizer out) {
    out.residual = NULL;
    out.floats = NULL;
    return out;
}

LANE_INLINE void finish_row(const rdl_requantizer *out, const channel_vector *c, int64_t row,
                            vbits sum) {
    finish_vector(out, &c->clamp, row, c->channel, rescale(sum + c->offset, c->multiplier));
}

LANE_INLINE channel_vector channels_at(const rdl_requantizer *out, int64_t channel) {
    return (channel_vector){clamp_prepare(out->clamp), v_load_bits(out->offsets + channel),
                            v_load(out->multipliers + channel), channel};
}

enum { USUAL_TAPS = 9 };

/* Each code and each weight is alone in its word, so the dot product is one multiplication. */
LANE_INLINE vbits weigh_tap(vbits sum, const uint8_t *codes, vbits weights) {
    return v_dot(sum, v_load_narrow(codes, 1) ^ DOT_BIAS, weights);
}

LANE_INLINE void window_of_usual_taps(rdl_window window, rdl_requantizer out) {
    const uint8_t *taps[USUAL_TAPS];
    memcpy((void *)taps, (const void *)window.taps, sizeof taps);
    for (int64_t channel = last_vector(&out); channel >= 0; channel -= LANES) {
        const channel_vector c = channels_at(&out, channel);
        vbits weights[USUAL_TAPS];
        UNROLLED for (int64_t t = 0; t < USUAL_TAPS; t++) {
            weights[t] = v_load_bits(window.weights + t * window.weight_stride + channel);
        }
        for (int64_t row = 0, place = channel; row < out.rows; row++, place += window.step) {
            vbits sum = v_splat_bits(0);
            UNROLLED for (int t = 0; t < USUAL_TAPS; t++) sum =
                weigh_tap(sum, taps[t] + place, weights[t]);
            finish_row(&out, &c, row, sum);
        }
    }
}

LANE_INLINE void window_rows(const rdl_window *window, rdl_window_kind kind,
                             const rdl_requantizer *out, const channel_vector *c, int64_t row,
                             int rows) {
    vbits sums[UNROLL];
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = v_splat_bits(0);
    for (int64_t t = 0; t < window->tap_count; t++) {
        UNROLLED for (int r = 0; r < rows; r++) {
            const uint8_t *codes = window->taps[t] + (row + r) * window->step + c->channel;
            if (kind == RDL_WINDOW_MAX) sums[r] = v_max_bits(sums[r], v_load_narrow(codes, 1));
            if (kind == RDL_WINDOW_SUM) sums[r] += v_load_narrow(codes, 1);
            if (kind != RDL_WINDOW_WEIGHTS) continue;
            const uint32_t *weights = window->weights + t * window->weight_stride + c->channel;
            sums[r] = weigh_tap(sums[r], codes, v_load_bits(weights));
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) finish_row(out, c, row + r, sums[r]);
}

LANE_INLINE void window_by(rdl_window window, rdl_window_kind kind, rdl_requantizer out) {
    for (int64_t channel = last_vector(&out); channel >= 0; channel -= LANES) {
        const channel_vector c =
            kind == RDL_WINDOW_WEIGHTS
                ? channels_at(&out, channel)
                : (channel_vector){clamp_prepare(out.clamp), v_splat_bits((word)window.offset),
                                   v_splat(window.multiplier), channel};
        int64_t row = 0;
        for (; row + UNROLL <= out.rows; row += UNROLL)
            window_rows(&window, kind, &out, &c, row, UNROLL);
        for (; row < out.rows; row++)
            window_rows(&window, kind, &out, &c, row, 1);
    }
}

static void kernel_window(const rdl_window *window, const rdl_requantizer *out) {
    if (window->kind == RDL_WINDOW_MAX) {
        window_by(*window, RDL_WINDOW_MAX, only_codes(*out));
    } else if (window->kind == RDL_WINDOW_SUM) {
        window_by(*window, RDL_WINDOW_SUM, only_codes(*out));
    } else if (window->tap_count == USUAL_TAPS && !out->residual && !out->floats) {
        window_of_usual_taps(*window, only_codes(*out));
    } else {
        window_by(*window, RDL_WINDOW_WEIGHTS, *out);
    }
}

LANE_INLINE vbits load_term(const rdl_term *term, int64_t index) {
    return (term->repeated ? v_splat_bits(term->codes[0]) : v_load_narrow(term->codes + index, 1)) -
           (word)term->zero;
}

static void kernel_combine(rdl_combination combination, const rdl_term terms[2], int64_t count,
                           rdl_clamp clamp, uint8_t *target) {
    const clamp_constants c = clamp_prepare(clamp);
    const rdl_term a = terms[0], b = terms[1];
    for (int64_t i = 0; i < count; i += LANES) {
        vbits first = load_term(&a, i);
        if (combination == RDL_COMBINE_MULTIPLY) first *= load_term(&b, i);
        vreal steps = rescale(first, v_splat(a.multiplier));
        if (combination == RDL_COMBINE_ADD)
            steps += rescale(load_term(&b, i), v_splat(b.multiplier));
        store_codes(&c, steps, target + i, target + count);
    }
}

static void kernel_quantize(const float *values, int64_t count, float scale, rdl_clamp clamp,
                            uint8_t *target) {
    const clamp_constants c = clamp_prepare(clamp);
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store_codes(&c, v_load(values + i) / scale, target + i, target + count);
    if (i >= count) return;
    vreal rest = v_splat(0);
    memcpy(&rest, values + i, (size_t)(count - i) * sizeof *values);
    store_codes(&c, rest / scale, target + i, target + count);
}

#define LAYER_KERNELS                                                                              \
    {                                                                                              \
        .patch_origin = kernel_patch_origin, .gather = kernel_gather, .survey = kernel_survey,     \
        .multiply = kernel_multiply, .spread = kernel_spread, .slide = kernel_slide,               \
        .window = kernel_window, .combine = kernel_combine, .quantize = kernel_quantize            \
    }

#endif

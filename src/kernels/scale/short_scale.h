/* Shortcuts for the usual scales: float32 under absmax, powers of two with float32's exponent, and
 * float16 under absmax, range or signed_max, and short floats under absmax and one outer scale.
 * With groups of a few values the general chain is most of a call. Each gives up on a batch with a
 * scale that is zero or anywhere near a limit. */
#ifndef RDL_KERNELS_SCALE_SHORT_SCALE_H
#define RDL_KERNELS_SCALE_SHORT_SCALE_H

#include "kernels/kernels.h"
#include "math/dtype.h"
#include "math/short_float.h"

/* A code is a float16, or the bits of a float32 without the lowest `shift`. */
typedef struct short_scale {
    bool half;
    int shift, size;
    vreal least, most;
} short_scale;

LANE_INLINE bool short_scale_prepare(const rdl_scale_batch *batch, short_scale *c) {
    const rdl_scheme *scheme = batch->scheme;
    const rdl_element *format = &scheme->scale_format->cast.element;
    const double reach = scheme->cast.element.reach;
    const bool like_float32 = format->exp == 8 && format->bias == 127 && format->man <= REAL_MAN;
    const bool half = format->type == RDL_TYPE_FLOAT16;
    if (batch->real_size != sizeof(real) || !(like_float32 || half) ||
        rdl_scale_is_nested(scheme) || rdl_scheme_stores_zero_points(scheme) ||
        scheme->scale_min > 0 || reach < 0x1p-20 || reach > 0x1p20) {
        return false;
    }
    const double most = rdl_dtype_max(batch->dtype) / reach / 4, top = half ? format->max : 0x1p100;
    *c = (short_scale){half, REAL_MAN - format->man, rdl_code_size(format->bits),
                       v_splat(half ? 0x1p-24F : 0x1p-100F),
                       v_splat((real)(most < top ? most : top))};
    return true;
}

/* The lanes of a vector that are groups, with `left` of them still to come. */
LANE_INLINE vbits short_scale_inside(int64_t left) {
    return v_less_bits(v_lane_index(), v_splat_bits((word)left));
}

LANE_INLINE vbits short_scale_fits(const short_scale *c, vreal scale) {
    return V_MASK(v_abs(scale) >= c->least) & V_MASK(v_abs(scale) <= c->most);
}

/* From codes to scales, and to `divisors` unless it is NULL. */
LANE_INLINE bool short_scale_save(const rdl_scale_batch *batch, const short_scale *c,
                                  real *divisors) {
    const char *codes = batch->codes;
    const int64_t count = batch->count;
    real *scales = batch->scaling.scale;
    vbits misses = v_splat_bits(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const vreal scale = c->half
                                ? load_float16(codes + 2 * i)
                                : v_real(v_load_narrow(codes + i * c->size, c->size) << c->shift);
        misses |= short_scale_inside(count - i) & ~short_scale_fits(c, scale);
        if (scales) v_store(scales + i, scale);
        if (divisors) v_store(divisors + i, scale);
    }
    return !v_any(misses);
}

static bool kernel_short_decode(const rdl_scale_batch *batch) {
    short_scale c;
    return short_scale_prepare(batch, &c) && short_scale_save(batch, &c, NULL);
}

/* The raw scales of the vector of groups at `index`, and zeros past the end. */
LANE_INLINE vreal half_scale_raw(const rdl_scale_batch *batch, vreal span, int64_t index) {
    if (index >= batch->count) return v_splat(0);
    vreal extreme = v_load((const real *)batch->extremes.above + index);
    if (batch->scheme->scale == RDL_SCALE_SIGNED_MAX) {
        const vreal below = v_load((const real *)batch->extremes.below + index);
        extreme = v_select(v_less_bits(v_bits(extreme), v_bits(below)), -below, extreme);
    }
    return v_keep(short_scale_inside(batch->count - index), extreme) / span;
}

/* The results may take the place of the extremes, so nothing is saved until all of them fit. */
LANE_INLINE bool half_scale_compute(const rdl_scale_batch *given, const short_scale *c) {
    const rdl_scale_batch batch = *given;
    const rdl_scheme *scheme = batch.scheme;
    const bool is_signed = scheme->scale == RDL_SCALE_SIGNED_MAX;
    const double wide_span = is_signed ? scheme->cast.element.min : scheme->cast.element.reach;
    const bool by_magnitude = scheme->scale == RDL_SCALE_ABSMAX || scheme->scale == RDL_SCALE_RANGE;
    if (!(is_signed || by_magnitude) || (real)wide_span != wide_span ||
        scheme->scale_format->cast.rounding != RDL_ROUND_NEAREST)
        return false;
    const vreal span = v_constant(wide_span);
    char *codes = batch.codes;
    for (int64_t first = 0; first < batch.count; first += CHUNK) {
        vreal raw[UNROLL];
        vbits misses = v_splat_bits(0);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            const int64_t i = first + k * LANES;
            raw[k] = half_scale_raw(&batch, span, i);
            misses |= short_scale_inside(batch.count - i) & ~short_scale_fits(c, raw[k]);
        }
        if (v_any(misses)) return false;
        store_float16(codes + 2 * first, raw, false);
    }
    for (int64_t i = 0; i < batch.count; i += LANES) {
        const vreal stored = load_float16(codes + 2 * i);
        const vreal used = scheme->exact_scale ? half_scale_raw(&batch, span, i) : stored;
        if (batch.scaling.scale) v_store((real *)batch.scaling.scale + i, stored);
        if (batch.scaling.divisor)
            v_store((real *)batch.scaling.divisor + i, scheme->reciprocal ? 1 / used : used);
    }
    return true;
}

/* Within these bounds no product or quotient of the scales is near a limit of float32. */
LANE_INLINE bool nested_scale_suits(const rdl_scale_batch *batch) {
    const rdl_scheme *scheme = batch->scheme;
    const rdl_cast *format = &scheme->scale_format->cast;
    const double reach = scheme->cast.element.reach;
    if (batch->real_size != sizeof(real) || batch->outer.shift != RDL_ONE_SCALE ||
        scheme->scale != RDL_SCALE_ABSMAX || scheme->exact_scale || (real)reach != reach ||
        reach < 0x1p-20 || reach > 0x1p20 || format->rounding != RDL_ROUND_NEAREST ||
        short_shape_of(&format->element) != SHORT_SIGNED ||
        format->element.min_positive < 0x1p-30 || format->element.max > 0x1p30)
        return false;
    const double outer = *(const double *)batch->outer.scale;
    return outer >= 0x1p-60 && outer <= 0x1p60 && (real)outer == outer;
}

LANE_INLINE bool nested_scale_compute(const rdl_scale_batch *given) {
    const rdl_scale_batch batch = *given;
    const rdl_scheme *scheme = batch.scheme;
    const rdl_element *format = &scheme->scale_format->cast.element;
    const short_constants c = short_prepare(format, 0);
    const vreal reach = v_constant(scheme->cast.element.reach);
    const vreal outer = v_constant(*(const double *)batch.outer.scale), inverse = 1 / outer;
    const vreal least = v_max(v_constant(format->min_positive), v_splat(scheme->scale_min));
    /* Rounding at most doubles a scale, and `least` raises one no further than this. */
    const vreal most = v_constant(rdl_dtype_max(batch.dtype) / 4);
    if (v_any(V_MASK(least * outer * reach > most))) return false;
    const real *magnitudes = batch.extremes.above;
    char *codes = batch.codes;
    for (int64_t first = 0; first < batch.count; first += CHUNK) {
        vbits chunk[UNROLL], misses = v_splat_bits(0);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            const int64_t i = first + k * LANES;
            const vreal magnitude = i < batch.count ? v_select(short_scale_inside(batch.count - i),
                                                               v_load(magnitudes + i), reach)
                                                    : reach;
            misses |= ~(V_MASK(magnitude > 0) & V_MASK(magnitude <= most));
            chunk[k] = short_encode(&c, SHORT_SIGNED, 0, v_max(least, magnitude / reach / outer),
                                    v_splat_bits(0));
        }
        if (v_any(misses)) return false;
        v_store_narrow(codes + first, chunk, 1, false);
    }
    const bool reciprocal = scheme->reciprocal;
    for (int64_t i = 0; i < batch.count; i += LANES) {
        const vreal inner = short_decode(&c, SHORT_SIGNED, v_load_narrow(codes + i, 1));
        if (batch.scaling.scale) v_store((real *)batch.scaling.scale + i, inner * outer);
        if (batch.scaling.divisor)
            v_store((real *)batch.scaling.divisor + i,
                    reciprocal ? inverse / inner : inner * outer);
    }
    return true;
}

/* One float32 division rounds as the general chain's two steps do, since 53 >= 2 * 24 + 2. */
static bool kernel_short_compute(const rdl_scale_batch *batch) {
    const rdl_scheme *scheme = batch->scheme;
    const double reach = scheme->cast.element.reach;
    const bool pow2 = scheme->scale == RDL_SCALE_POW2;
    if (rdl_scale_is_nested(scheme))
        return nested_scale_suits(batch) && nested_scale_compute(batch);
    short_scale c;
    if (!short_scale_prepare(batch, &c)) return false;
    if (c.half) return half_scale_compute(batch, &c);
    if (scheme->reciprocal) return false;
    if (!pow2 && (scheme->scale != RDL_SCALE_ABSMAX || c.shift > 0 || (real)reach != reach)) {
        return false;
    }
    const vreal span = v_constant(pow2 ? power_of_two(-exponent_of(reach)) : reach);
    const real *magnitudes = batch->extremes.above;
    char *codes = batch->codes;
    const int64_t count = batch->count;
    for (int64_t first = 0; first < count; first += CHUNK) {
        vbits chunk[UNROLL], misses = v_splat_bits(0);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            const int64_t i = first + k * LANES;
            const vbits inside = short_scale_inside(count - i);
            const vreal magnitude = i < count ? v_keep(inside, v_load(magnitudes + i)) : v_splat(0);
            const vreal scale =
                pow2 ? v_real(v_bits(magnitude) & EXPONENT_BITS) * span : magnitude / span;
            misses |= inside & ~short_scale_fits(&c, scale);
            chunk[k] = v_bits(scale) >> c.shift;
        }
        if (v_any(misses)) return false;
        v_store_narrow(codes + first * c.size, chunk, c.size, false);
    }
    return short_scale_save(batch, &c, batch->scaling.divisor);
}

#endif

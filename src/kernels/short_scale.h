/* Shortcuts for scales that are stored as they are computed: float32 under absmax, or powers of two
 * with float32's exponent. With groups of a few values the general chain is most of a call. Each
 * gives up on a batch with a scale that is zero or anywhere near a limit. */
#ifndef RDL_KERNELS_SHORT_SCALE_H
#define RDL_KERNELS_SHORT_SCALE_H

#include "kernels/kernels.h"
#include "math/dtype.h"

/* A code is the bits of a float32 without the lowest `shift`. */
typedef struct short_scale {
    int shift, size;
    vreal least, most;
} short_scale;

LANE_INLINE bool short_scale_prepare(const rdl_scale_batch *batch, short_scale *c) {
    const rdl_scheme *scheme = batch->scheme;
    const rdl_element *format = &scheme->scale_format->cast.element;
    const double reach = scheme->cast.element.reach;
    const bool like_float32 = format->exp == 8 && format->bias == 127 && format->man <= REAL_MAN;
    if (batch->real_size != sizeof(real) || !like_float32 || rdl_scale_is_nested(scheme) ||
        scheme->scale == RDL_SCALE_MINMAX || scheme->scale_min > 0 || reach < 0x1p-20 ||
        reach > 0x1p20) {
        return false;
    }
    const double most = rdl_dtype_max(batch->dtype) / reach / 4;
    *c = (short_scale){REAL_MAN - format->man, rdl_code_size(format->bits), v_splat(0x1p-100F),
                       v_splat(most < 0x1p100 ? (real)most : 0x1p100F)};
    return true;
}

/* The lanes of a vector that are groups, with `left` of them still to come. */
LANE_INLINE vbits short_scale_inside(int64_t left) {
    return v_less_bits(v_lane_index(), v_splat_bits((word)left));
}

LANE_INLINE vbits short_scale_fits(const short_scale *c, vreal scale) {
    return V_MASK(scale >= c->least) & V_MASK(scale <= c->most);
}

/* From codes to scales, and to `divisors` unless it is NULL. */
LANE_INLINE bool short_scale_save(const rdl_scale_batch *batch, const short_scale *c,
                                  real *divisors) {
    const char *codes = batch->codes;
    const int64_t count = batch->count;
    real *scales = batch->scaling.scale;
    vbits misses = v_splat_bits(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const vreal scale = v_real(v_load_narrow(codes + i * c->size, c->size) << c->shift);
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

/* One float32 division rounds as the general chain's two steps do, since 53 >= 2 * 24 + 2. */
static bool kernel_short_compute(const rdl_scale_batch *batch) {
    const rdl_scheme *scheme = batch->scheme;
    const double reach = scheme->cast.element.reach;
    const bool pow2 = scheme->scale == RDL_SCALE_POW2;
    short_scale c;
    if (!short_scale_prepare(batch, &c) || scheme->reciprocal) return false;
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

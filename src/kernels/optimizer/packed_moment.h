/* The stages of a span of one moment that is stored as 8-bit floats. */
#ifndef RDL_KERNELS_OPTIMIZER_PACKED_MOMENT_H
#define RDL_KERNELS_OPTIMIZER_PACKED_MOMENT_H

#include "kernels/cast/short_float.h"

enum { MOST_GROUPS = RDL_MAX_STATE_GROUP / CHUNK };

typedef struct packed_moment {
    const rdl_scheme *scheme;
    short_shape shape;
    int shift; /* Of the groups' length. */
    uint8_t *codes, *scales;
    float *values;
    const uint32_t *random;
    int64_t count;
    short_constants format;
    /* Of the new values: magnitudes, spread over lanes. */
    vbits smallest, largest[MOST_GROUPS];
    float divisors[MOST_GROUPS];
    bool on_bits; /* short_encode_scaled() serves every value. */
} packed_moment;

/* Later weights and gradients. Each of several loops fetches a share of both. */
typedef struct step_fetch {
    const char *starts[2];
    int64_t ahead, step; /* Bytes */
} step_fetch;

LANE_INLINE void step_prefetch(step_fetch *fetch) {
    UNROLLED for (int i = 0; i < 2; i++)
        prefetch(fetch->starts[i], fetch->ahead, sizeof(vreal[UNROLL / 2]));
    fetch->ahead += fetch->step;
}

LANE_INLINE short_shape moment_shape(int moment) {
    return moment == RDL_SECOND_MOMENT ? SHORT_UNSIGNED : SHORT_SIGNED;
}

LANE_INLINE float stored_scale(const uint8_t *scales, int64_t group) {
    float scale;
    memcpy(&scale, scales + 4 * group, sizeof scale);
    return scale;
}

typedef enum moment_decoding {
    DECODING_NONE, /* A code is special, or a scale is negative, NaN or large enough to overflow. */
    DECODING_SHORT, /* By short_decode(). */
    DECODING_RAW,   /* Also by short_decode_raw(), with nothing subnormal, if it is signed. */
} moment_decoding;

static moment_decoding moment_survey(const rdl_fused_moment *stored, int64_t count,
                                     int64_t groups) {
    const rdl_element *element = &stored->scheme->cast.element;
    const uint8_t mask = element->is_signed ? 0x7F : 0xFF;
    uint8_t largest = 0, below_least = UINT8_MAX; /* Zero wraps around. */
    for (int64_t i = 0; i < count; i++) {
        const uint8_t magnitude = stored->codes[i] & mask, below = (uint8_t)(magnitude - 1);
        largest = magnitude > largest ? magnitude : largest;
        below_least = below < below_least ? below : below_least;
    }
    word bits = 0; /* A sign or a NaN puts them above those of any scale that will do. */
    prefetch((const char *)stored->scales, 16 * groups, 1);
    for (int64_t group = 0; group < groups; group++) {
        word next;
        memcpy(&next, stored->scales + 4 * group, sizeof next);
        bits = next > bits ? next : bits;
    }
    const float scale = stored_scale((const uint8_t *)&bits, 0);
    if (largest > element->max_code || signbit(scale) || !(scale * (float)element->max <= FLT_MAX))
        return DECODING_NONE;
    const double factor = short_raw_factor(element);
    const bool raw =
        below_least + 1 >= 1 << element->man && factor <= FLT_MAX && scale * factor <= FLT_MAX;
    return raw || !element->is_signed ? DECODING_RAW : DECODING_SHORT;
}

LANE_INLINE void decode_codes(vreal x[UNROLL], const short_constants *c, short_shape shape,
                              bool raw, const uint8_t *source, vreal scale) {
    vbits codes[UNROLL];
    prefetch((const char *)source, 2 * (int64_t)RDL_MAX_STATE_GROUP, CHUNK);
    load_codes(codes, (const char *)source, 1);
    UNROLLED for (int k = 0; k < UNROLL; k++) {
        x[k] = (raw ? short_decode_raw(c, codes[k]) : short_decode(c, shape, codes[k])) * scale;
    }
}

LANE_INLINE void moment_decode_as(const packed_moment *moment, short_shape shape, int64_t begin,
                                  int64_t end, step_fetch *shared) {
    const short_constants c = moment->format;
    const uint8_t *codes = moment->codes, *scales = moment->scales;
    float *values = moment->values;
    const int shift = moment->shift;
    step_fetch fetch = *shared;
    for (int64_t i = begin; i < end; i += CHUNK) {
        vreal x[UNROLL];
        step_prefetch(&fetch);
        decode_codes(x, &c, shape, false, codes + i, v_splat(stored_scale(scales, i >> shift)));
        store_reals((char *)(values + i), x, false);
    }
    *shared = fetch;
}

static __attribute__((noinline)) void moment_decode(const packed_moment *moment, int64_t begin,
                                                    int64_t end, step_fetch *fetch) {
    if (moment->shape == SHORT_SIGNED) {
        moment_decode_as(moment, SHORT_SIGNED, begin, end, fetch);
    } else {
        moment_decode_as(moment, SHORT_UNSIGNED, begin, end, fetch);
    }
}

/* Only a signed moment has subnormals, and so a use for `smallest`. */
LANE_INLINE void measure_moments(const vreal x[UNROLL], short_shape shape, vbits *smallest,
                                 vbits *largest) {
    vbits m[UNROLL];
    UNROLLED for (int k = 0; k < UNROLL; k++) {
        m[k] = v_bits(shape == SHORT_SIGNED ? v_abs(x[k]) : x[k]);
    }
    *largest = v_max_bits(*largest, v_max_bits(v_max_bits(m[0], m[1]), v_max_bits(m[2], m[3])));
    if (shape != SHORT_SIGNED) return;
    *smallest = v_min_bits(*smallest, v_min_bits(v_min_bits(m[0], m[1]), v_min_bits(m[2], m[3])));
}

LANE_INLINE void moment_measure_as(packed_moment *moment, short_shape shape) {
    vbits smallest = v_splat_bits(EXPONENT_BITS);
    for (int64_t group = 0, i = 0; i < moment->count; group++) {
        vbits largest = v_splat_bits(0);
        for (; i < (group + 1) << moment->shift; i += CHUNK) {
            vreal x[UNROLL];
            load_chunk_of(x, (const char *)moment->values, i, RDL_FLOAT32);
            measure_moments(x, shape, &smallest, &largest);
        }
        moment->largest[group] = largest;
    }
    moment->smallest = smallest;
}

static void moment_measure(packed_moment *moment) {
    if (moment->shape == SHORT_SIGNED) {
        moment_measure_as(moment, SHORT_SIGNED);
    } else {
        moment_measure_as(moment, SHORT_UNSIGNED);
    }
}

/* Stores the scales of a moment that has been measured. */
static void moment_rescale(packed_moment *moment) {
    const rdl_scheme *scheme = moment->scheme;
    const rdl_element *element = &scheme->cast.element;
    const bool powers = scheme->scale == RDL_SCALE_POW2_CEIL;
    const vreal least = v_splat(scheme->scale_min > 0 ? scheme->scale_min : FLT_TRUE_MIN);
    const vbits top = v_bits(v_constant(element->top_binade)) - v_bits(v_splat(1));
    const int64_t groups = moment->count >> moment->shift;
    for (int64_t i = groups; i % LANES != 0; i++)
        moment->largest[i] = v_splat_bits(0);
    float scales[MOST_GROUPS], highest = 0;
    for (int64_t i = 0; i < groups; i += LANES) {
        const vreal largest = v_real(v_max_across(moment->largest + i));
        const vbits ceiling = (v_bits(largest) + (EXPONENT_ONE - 1)) & EXPONENT_BITS;
        const vbits raw = powers ? ceiling - top : v_bits(largest / moment->format.max);
        const vreal divisor = v_real(v_max_bits(v_bits(least), raw));
        v_store(moment->divisors + i, divisor);
        v_store(scales + i, v_select(V_MASK(largest == 0), v_splat(scheme->scale_min), divisor));
    }
    for (int64_t i = 0; i < groups; i++) {
        memcpy(moment->scales + 4 * i, scales + i, sizeof *scales);
        highest = scales[i] > highest ? scales[i] : highest;
    }
    moment->on_bits =
        powers && moment->random && scheme->scale_min * element->min_normal >= FLT_MIN &&
        !v_any(V_MASK(v_real(moment->smallest) < moment->format.min_normal * highest));
}

LANE_INLINE void moment_encode_by(const packed_moment *moment, short_shape shape, int kept,
                                  bool on_bits, step_fetch *shared) {
    const short_constants c = moment->format;
    const bool powers = moment->scheme->scale == RDL_SCALE_POW2_CEIL;
    const char *values = (const char *)moment->values;
    const uint32_t *draws = moment->random;
    char *target = (char *)moment->codes;
    step_fetch fetch = *shared;
    for (int64_t group = 0, i = 0; i < moment->count; group++) {
        const vreal divisor = v_splat(moment->divisors[group]), inverse = 1 / divisor;
        const vbits offset = short_scaled_offset(&c, c.min_normal * divisor);
        for (const int64_t end = (group + 1) << moment->shift; i < end; i += CHUNK) {
            vreal x[UNROLL];
            vbits codes[UNROLL];
            step_prefetch(&fetch);
            load_chunk_of(x, values, i, RDL_FLOAT32);
            if (!on_bits && powers) {
                UNROLLED for (int k = 0; k < UNROLL; k++) x[k] *= inverse;
            } else if (!on_bits) {
                UNROLLED for (int k = 0; k < UNROLL; k++) x[k] /= divisor;
            }
            UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
                const vbits random = short_random(draws, kept, i + k * LANES);
                codes[k] = on_bits ? short_encode_scaled(&c, shape, offset, x[k], random)
                                   : short_encode(&c, shape, kept, x[k], random);
            }
            v_store_narrow(target + i, codes, 1, false);
        }
    }
    *shared = fetch;
}

LANE_INLINE void moment_encode_as(const packed_moment *moment, short_shape shape,
                                  step_fetch *fetch) {
    if (moment->on_bits) {
        moment_encode_by(moment, shape, SHORT_RANDOM_BITS, true, fetch);
    } else if (moment->random) {
        moment_encode_by(moment, shape, SHORT_RANDOM_BITS, false, fetch);
    } else {
        moment_encode_by(moment, shape, 0, false, fetch);
    }
}

static __attribute__((noinline)) void moment_encode(const packed_moment *moment,
                                                    step_fetch *fetch) {
    if (moment->shape == SHORT_SIGNED) {
        moment_encode_as(moment, SHORT_SIGNED, fetch);
    } else {
        moment_encode_as(moment, SHORT_UNSIGNED, fetch);
    }
}

#endif

/* Adam on a pair of 8-bit float moments, with every stage in one loop: each chunk is decoded and
 * updated while the chunk one group before it, whose scale is known by then, is encoded. Memory
 * then streams evenly beside the arithmetic, which it does not when the stages take turns. */
#ifndef RDL_KERNELS_OPTIMIZER_FUSED_ADAM_H
#define RDL_KERNELS_OPTIMIZER_FUSED_ADAM_H

#include "kernels/cast/short_float.h"
#include "kernels/optimizer/update.h"

enum { FUSED_LOOKAHEAD = 512 }; /* Values */

typedef struct fused_state {
    float pending[RDL_FUSED_MOMENTS]
                 [RDL_MAX_STATE_GROUP]; /* The group that is yet to be encoded. */
    update_constants update;
    short_constants formats[RDL_FUSED_MOMENTS];
} fused_state;

LANE_INLINE short_shape fused_shape(int moment) {
    return moment == RDL_MOMENTUM ? SHORT_SIGNED : SHORT_UNSIGNED;
}

LANE_INLINE float fused_scale(const rdl_fused_moment *moment, int64_t group) {
    float scale;
    memcpy(&scale, moment->scales + 4 * group, sizeof scale);
    return scale;
}

/* Whether no code is special and no scale is negative, NaN or large enough to overflow. */
static bool fused_can_decode(const rdl_fused_moment *moment, int64_t count, int64_t groups) {
    const rdl_element *element = &moment->scheme->cast.element;
    const uint8_t mask = element->is_signed ? 0x7F : 0xFF;
    uint8_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint8_t magnitude = moment->codes[i] & mask;
        largest = magnitude > largest ? magnitude : largest;
    }
    bool ordinary = largest <= element->max_code;
    for (int64_t group = 0; group < groups; group++) {
        const float scale = fused_scale(moment, group);
        ordinary &= !signbit(scale) && scale * (float)element->max <= FLT_MAX;
    }
    return ordinary;
}

LANE_INLINE float largest_lane(vbits magnitudes) {
    signed_word lanes[LANES], largest = 0;
    v_store_bits(lanes, magnitudes);
    for (int lane = 0; lane < LANES; lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    float x;
    memcpy(&x, &largest, sizeof x);
    return x;
}

/* The pow2_ceil scale, or a number that is below every normal one. */
LANE_INLINE float fused_power(float largest, const rdl_element *element) {
    const float ends[2] = {largest, (float)element->top_binade};
    word bits[2];
    memcpy(bits, ends, sizeof bits);
    const word ceiling = (bits[0] + (EXPONENT_ONE - 1)) & EXPONENT_BITS;
    const word shift = bits[1] - (FLT_MAX_EXP - 1) * EXPONENT_ONE;
    const word power = ceiling > shift ? ceiling - shift : 0;
    float scale;
    memcpy(&scale, &power, sizeof scale);
    return scale;
}

/* Stores a group's scale, and returns its divisor, or for `powers` the exact reciprocal. */
LANE_INLINE vreal fused_rescale(const rdl_fused_moment *moment, bool powers, int64_t group,
                                vbits magnitudes) {
    const rdl_scheme *scheme = moment->scheme;
    const float largest = largest_lane(magnitudes);
    const float least = scheme->scale_min > 0 ? scheme->scale_min : FLT_TRUE_MIN;
    const rdl_element *element = &scheme->cast.element;
    const float raw = powers ? fused_power(largest, element) : largest / (float)element->max;
    const float divisor = raw > least ? raw : least;
    const float scale = largest == 0 ? scheme->scale_min : divisor;
    memcpy(moment->scales + 4 * group, &scale, sizeof scale);
    return v_splat(powers ? 1 / divisor : divisor);
}

/* Redoes a chunk that is not all finite, from its old moments in `pending`. */
static __attribute__((noinline)) int64_t
fused_carefully(const rdl_update_span *values, fused_state *state, int64_t index, int64_t place) {
    rdl_update_span span = *values;
    span.weight = (const char *)span.weight + index * rdl_dtype_size(span.weight_dtype);
    span.gradient = (const char *)span.gradient + index * rdl_dtype_size(span.gradient_dtype);
    span.target = (char *)span.target + index * rdl_dtype_size(span.target_dtype);
    for (int i = 0; i < RDL_FUSED_MOMENTS; i++)
        span.moments[i] = state->pending[i] + place;
    return update_carefully(&span, &state->update, 0, CHUNK);
}

LANE_INLINE void fused_encode(const rdl_fused_span *span, const fused_state *state, int kept,
                              bool powers, const vreal divisors[RDL_FUSED_MOMENTS], int64_t index,
                              int64_t place) {
    UNROLLED for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
        vbits codes[UNROLL];
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            const vreal value = v_load(state->pending[i] + place + k * LANES);
            const vreal x = powers ? value * divisors[i] : value / divisors[i];
            const vbits random = short_random(span->random, kept, index + k * LANES);
            codes[k] = short_encode(&state->formats[i], fused_shape(i), kept, x, random);
        }
        v_store_narrow((char *)span->moments[i].codes + index, codes, 1, false);
    }
}

LANE_INLINE vreal fused_decode(const rdl_fused_span *span, const fused_state *state, int moment,
                               int64_t index) {
    const vbits codes = v_load_narrow(span->moments[moment].codes + index, 1);
    return short_decode(&state->formats[moment], fused_shape(moment), codes);
}

/* Leaves the chunk's new moments in `pending`, and returns how many values it skipped. */
LANE_INLINE int64_t fused_update(const rdl_fused_span *span, const rdl_update_span *shared,
                                 fused_state *state, update_recipe recipe,
                                 const vreal scales[RDL_FUSED_MOMENTS], int64_t index,
                                 int64_t place) {
    const rdl_update_span *values = &span->values;
    vreal weight[UNROLL], gradient[UNROLL], probe[UNROLL];
    load_chunk(weight, values->weight, index, values->weight_dtype);
    load_chunk(gradient, values->gradient, index, values->gradient_dtype);
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        update_values old = {.weight = weight[k]};
        UNROLLED for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
            old.moments[i] = fused_decode(span, state, i, index + k * LANES) * scales[i];
        }
        const update_values next = update_step(&state->update, recipe, &old, gradient[k]);
        UNROLLED for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
            v_store(state->pending[i] + place + k * LANES, next.moments[i]);
        }
        weight[k] = next.weight;
        probe[k] = update_probe(recipe, &next);
    }
    if (!RARELY(may_hold_special(probe))) {
        char *target = (char *)values->target + index * rdl_dtype_size(values->target_dtype);
        store_chunk(target, weight, values->target_dtype, false);
        return 0;
    }
    for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
        for (int64_t k = 0; k < CHUNK; k += LANES) {
            v_store(state->pending[i] + place + k,
                    fused_decode(span, state, i, index + k) * scales[i]);
        }
    }
    return fused_carefully(shared, state, index, place);
}

LANE_INLINE void fused_prefetch(const rdl_fused_span *span, int64_t index) {
    const rdl_update_span *values = &span->values;
    const int64_t ahead = index + FUSED_LOOKAHEAD;
    prefetch(values->weight, ahead * rdl_dtype_size(values->weight_dtype), sizeof(float[CHUNK]));
    prefetch(values->gradient, ahead * rdl_dtype_size(values->gradient_dtype),
             sizeof(float[CHUNK]));
    UNROLLED for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
        prefetch((const char *)span->moments[i].codes, index + 2 * values->count, CHUNK);
    }
}

LANE_INLINE int64_t fused_loop(const rdl_fused_span *shared, fused_state *state,
                               update_recipe recipe, bool single, int kept, bool powers) {
    rdl_fused_span span = *shared;
    rdl_update_span *values = &span.values;
    if (single) values->weight_dtype = values->gradient_dtype = values->target_dtype = RDL_FLOAT32;
    const int64_t length = span.moments[0].scheme->group.length;
    int64_t skipped = 0, first = 0;
    vreal divisors[RDL_FUSED_MOMENTS] = {0};
    for (int64_t group = 0; first < values->count; group++, first += length) {
        vreal scales[RDL_FUSED_MOMENTS];
        vbits largest[RDL_FUSED_MOMENTS] = {0};
        UNROLLED for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
            scales[i] = v_splat(fused_scale(&span.moments[i], group));
        }
        for (int64_t place = 0; place < length; place += CHUNK) {
            fused_prefetch(&span, first + place);
            if (group > 0)
                fused_encode(&span, state, kept, powers, divisors, first + place - length, place);
            skipped +=
                fused_update(&span, &shared->values, state, recipe, scales, first + place, place);
            UNROLLED for (int64_t k = 0; k < CHUNK; k += LANES) {
                UNROLLED for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
                    const vreal x = v_load(state->pending[i] + place + k);
                    largest[i] = v_max_bits(largest[i], v_bits(i == RDL_MOMENTUM ? v_abs(x) : x));
                }
            }
        }
        UNROLLED for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
            divisors[i] = fused_rescale(&span.moments[i], powers, group, largest[i]);
        }
    }
    for (int64_t place = 0; place < length; place += CHUNK)
        fused_encode(&span, state, kept, powers, divisors, first + place - length, place);
    return skipped;
}

static int64_t kernel_update_fused(const rdl_fused_span *span) {
    const rdl_update_span *values = &span->values;
    const int64_t length = span->moments[0].scheme->group.length;
    const int kept = span->moments[0].scheme->cast.random_bits;
    if (length < CHUNK || (values->count & (length - 1)) != 0) return -1;
    _Alignas(64) fused_state state;
    for (int i = 0; i < RDL_FUSED_MOMENTS; i++) {
        const rdl_fused_moment *moment = &span->moments[i];
        const rdl_element *element = &moment->scheme->cast.element;
        if (short_shape_of(element) != fused_shape(i) ||
            !fused_can_decode(moment, values->count, values->count / length))
            return -1;
        state.formats[i] = short_prepare(element, kept);
    }
    update_prepare(&state.update, values->update);
    update_recipe recipe = update_recipe_of(values->update);
    recipe.rule = RDL_UPDATE_ADAM;
    const bool single =
        values->weight_dtype == RDL_FLOAT32 && values->gradient_dtype == RDL_FLOAT32;
    const bool powers = span->moments[0].scheme->scale == RDL_SCALE_POW2_CEIL;
    if (!kept || recipe.coupled || recipe.maximize || (!single && !powers))
        return fused_loop(span, &state, recipe, false, kept, powers);
    recipe = (update_recipe){.rule = RDL_UPDATE_ADAM};
    if (!single) return fused_loop(span, &state, recipe, false, SHORT_RANDOM_BITS, true);
    if (powers) return fused_loop(span, &state, recipe, true, SHORT_RANDOM_BITS, true);
    return fused_loop(span, &state, recipe, true, SHORT_RANDOM_BITS, false);
}

#endif

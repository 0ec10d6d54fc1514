/* A span made ready for a loop, and the stages that scale a chunk on its way in and out. */
#ifndef RDL_KERNELS_CAST_SPAN_H
#define RDL_KERNELS_CAST_SPAN_H

#include "kernels/kernels.h"
#include "math/cast.h"
#include "math/dtype.h"
#include "math/subnormal.h"

typedef enum span_action { SPAN_ROUND, SPAN_ENCODE, SPAN_DECODE, SPAN_CLIPS } span_action;

/* What a loop tests once a chunk. As bits of one register, each test is a single operation. */
enum {
    SCALED = 1,
    RECIPROCAL = 2,
    ZERO_POINTS = 4,
    FINE_SCALES = 8,    /* A chunk has more than one scale. */
    GUARD_GROUPS = 16,  /* Computed scales that may be NaN or overflow a product. */
    GUARD_VALUES = 32,  /* A result may be NaN or infinite. */
    SINGLE = 64,        /* The working precision is float32. */
    LONG_PRODUCT = 128, /* An element times a scale can exceed a double's precision. */
    STREAM = 256,
    POWER_OF_TWO = 512, /* A chunk's one divisor is a normal power of two. */
    BACKWARD = 1024,
    KEEP_POSITIVE = 2048,
    SUBNORMALS = 4096,
    OFFSETS = 8192,
    ASCENDING = 16384, /* A loop knows this of the codebook, and need not ask. */
};

typedef struct span_constants {
    cast_constants cast;
    vreal limit; /* The dtype's largest value. */
    vreal min_positive, negligible;
} span_constants;

/* Loops copy this, so that no store to the output can seem to change it. */
typedef struct span_state {
    const span_constants *constants;
    const rdl_scheme *scheme;
    const rdl_codebook *codebook;
    unsigned flags;
    rdl_dtype dtype;
    rdl_scaling scaling;
    const uint32_t *random;
    int64_t source_size, target_size, lookahead;
} span_state;

/* One or more whole chunks that stand at `first` in the span. */
typedef struct span_part {
    const char *source;
    char *target;
    int64_t first, count;
} span_part;

LANE_INLINE unsigned span_flags(const rdl_span *span, span_action action) {
    const rdl_scheme *scheme = span->scheme;
    const rdl_cast *cast = &scheme->cast;
    const rdl_element *element = &cast->element;
    unsigned flags = span->stream ? STREAM : 0;
    if (span->backward) flags |= BACKWARD;
    if (span->keep_positive) flags |= KEEP_POSITIVE;
    if (LANES_AVOID_SUBNORMALS && span->subnormals) flags |= SUBNORMALS;
    if (span->dtype != RDL_FLOAT64) flags |= element->bits > 29 ? SINGLE | LONG_PRODUCT : SINGLE;
    if (scheme->scale == RDL_SCALE_NONE) return flags | GUARD_VALUES;

    flags |= scheme->reciprocal ? SCALED | RECIPROCAL : SCALED;
    if (span->scaling.zero_point) flags |= ZERO_POINTS;
    if (scheme->offset_format) flags |= OFFSETS;
    if (INT64_C(1) << span->scaling.shift < CHUNK) flags |= FINE_SCALES;
    if (scheme->scale == RDL_SCALE_FIXED) return flags | GUARD_VALUES;
    if (!span->scaling.ordinary) return flags | GUARD_GROUPS | GUARD_VALUES;
    if (rdl_scale_is_power_of_two(scheme) && !(flags & (FINE_SCALES | RECIPROCAL)))
        flags |= POWER_OF_TWO;
    const bool specials = action == SPAN_DECODE ? element->nan_code >= 0 || element->inf_code >= 0
                                                : cast->overflow != RDL_OVERFLOW_SATURATE ||
                                                      element->specials == RDL_SPECIALS_FNU;
    return specials ? flags | GUARD_VALUES : flags;
}

LANE_INLINE span_state span_prepare(span_constants *constants, const rdl_span *span,
                                    span_action action) {
    const rdl_cast *cast = &span->scheme->cast;
    const int64_t value_size = rdl_dtype_size(span->dtype);
    const int64_t code_size = action == SPAN_CLIPS ? 1 : rdl_code_size(cast->element.bits);
    constants->limit = v_constant(rdl_dtype_max(span->dtype));
    constants->min_positive = v_constant(cast->element.min_positive);
    constants->negligible = v_constant(negligible_beside(cast->element.min_positive));
    cast_prepare(&constants->cast, cast, span->dtype != RDL_FLOAT64);
    return (span_state){.constants = constants,
                        .scheme = span->scheme,
                        .codebook = cast->element.codebook,
                        .flags = span_flags(span, action),
                        .dtype = span->dtype,
                        .scaling = span->scaling,
                        .random = span->random,
                        .source_size = action == SPAN_DECODE ? code_size : value_size,
                        .target_size =
                            action == SPAN_ENCODE || action == SPAN_CLIPS ? code_size : value_size,
                        .lookahead = span->lookahead};
}

#define RARELY(condition) __builtin_expect((condition) != 0, 0)

LANE_INLINE bool avoids_subnormals(const span_state *state) {
    return LANES_AVOID_SUBNORMALS && RARELY(state->flags & SUBNORMALS);
}

LANE_INLINE void prefetch_chunk(const span_state *state, const char *source) {
    prefetch(source, state->lookahead, sizeof(vreal[UNROLL]));
}

/* The entries of a scaling array for the chunk at `index`. */
LANE_INLINE void load_scaling(vreal out[UNROLL], const span_state *state, const void *array,
                              int64_t index) {
    const int shift = state->scaling.shift;
    const real *reals = (const real *)array + (index >> shift);
    if (!RARELY(state->flags & FINE_SCALES)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) out[k] = v_splat(reals[0]);
    } else if (1 << shift == 2 * LANES) {
        UNROLLED for (int k = 0; k < UNROLL; k++) out[k] = v_splat(reals[k / 2]);
    } else if (1 << shift == LANES) {
        UNROLLED for (int k = 0; k < UNROLL; k++) out[k] = v_splat(reals[k]);
    } else {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) out[k] = v_load(reals + k * LANES);
    }
}

LANE_INLINE void load_zero_points(vreal out[UNROLL], const span_state *state, cast_recipe recipe,
                                  int64_t index) {
    if (recipe.kind == RDL_ELEMENT_INTEGER && recipe.shifted && (state->flags & ZERO_POINTS)) {
        load_scaling(out, state, state->scaling.zero_point, index);
    } else {
        UNROLLED for (int k = 0; k < UNROLL; k++) out[k] = v_splat(0);
    }
}

LANE_INLINE bool has_offsets(const span_state *state, cast_recipe recipe) {
    return recipe.kind == RDL_ELEMENT_INTEGER && recipe.shifted && RARELY(state->flags & OFFSETS);
}

LANE_INLINE void add_offsets(vreal x[UNROLL], const span_state *state, int64_t index) {
    vreal addend[UNROLL];
    load_scaling(addend, state, state->scaling.addend, index);
    UNROLLED for (int k = 0; k < UNROLL; k++) x[k] =
        v_working(x[k] + addend[k], state->flags & SINGLE);
}

LANE_INLINE void multiply_chunk(vreal x[UNROLL], const vreal by[UNROLL], const span_state *state) {
    if (avoids_subnormals(state)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = v_through_doubles(x[k], by[k], false);
    } else {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] *= by[k];
    }
}

LANE_INLINE void take_quotients(vreal x[UNROLL], const span_state *state, int64_t index) {
    vreal divisor[UNROLL];
    load_scaling(divisor, state, state->scaling.divisor, index);
    if (state->flags & POWER_OF_TWO) {
        const vreal inverse = v_twice_inverse(divisor[0]) * (real)0.5;
        UNROLLED for (int k = 0; k < UNROLL; k++) divisor[k] = inverse;
        multiply_chunk(x, divisor, state);
    } else if (state->flags & RECIPROCAL) {
        multiply_chunk(x, divisor, state);
    } else if (avoids_subnormals(state)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = v_through_doubles(x[k], divisor[k], true);
    } else {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] /= divisor[k];
    }
    UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = v_working(x[k], state->flags & SINGLE);
}

LANE_INLINE vreal take_product(const span_state *state, vreal element, vreal scale) {
    if (avoids_subnormals(state)) return v_through_doubles(element, scale, false);
    vreal product = element * scale;
#if LANE_BITS == 64
    if (RARELY(state->flags & LONG_PRODUCT)) {
        /* Rounding to odd here leaves the rounding to float32 the only one that shows. */
        product = v_to_odd(product, v_fma(element, scale, -product));
    }
#endif
    return v_working(product, state->flags & SINGLE);
}

/* One comparison for the chunk: false means that all of it is finite. */
LANE_INLINE bool may_hold_special(const vreal x[UNROLL]) {
    return v_any(v_is_special((x[0] + x[1]) + (x[2] + x[3])));
}

/* Scales the elements in `x` and writes them. */
LANE_INLINE void store_products(vreal x[UNROLL], const span_state *state, char *target,
                                int64_t place) {
    if (state->flags & SCALED) {
        vreal scale[UNROLL];
        load_scaling(scale, state, state->scaling.scale, place);
        if (RARELY(state->flags & GUARD_GROUPS)) {
            UNROLLED for (int k = 0; k < UNROLL; k++) {
                const vreal limit =
                    v_max(state->constants->limit, v_keep(v_is_infinite(x[k]), v_abs(x[k])));
                x[k] = v_clamp(take_product(state, x[k], scale[k]), -limit, limit);
            }
        } else if (avoids_subnormals(state)) {
            multiply_chunk(x, scale, state);
        } else {
            UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = take_product(state, x[k], scale[k]);
        }
    }
    if ((state->flags & GUARD_VALUES) && RARELY(may_hold_special(x))) {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = v_canonical(x[k]);
    }
    store_chunk(target, x, state->dtype, state->flags & STREAM);
}

/* The same for any integer or float element, whose scheme may have offsets. */
LANE_INLINE void store_results(vreal x[UNROLL], const span_state *state, cast_recipe recipe,
                               char *target, int64_t place) {
    if (!has_offsets(state, recipe)) {
        store_products(x, state, target, place);
        return;
    }
    vreal scale[UNROLL], offset[UNROLL];
    load_scaling(scale, state, state->scaling.scale, place);
    load_scaling(offset, state, state->scaling.offset, place);
    const vreal limit = state->constants->limit;
    UNROLLED for (int k = 0; k < UNROLL; k++) {
        x[k] = v_working(take_product(state, x[k], scale[k]) - offset[k], state->flags & SINGLE);
        if (RARELY(state->flags & GUARD_GROUPS)) x[k] = v_canonical(v_clamp(x[k], -limit, limit));
    }
    store_chunk(target, x, state->dtype, state->flags & STREAM);
}

#endif

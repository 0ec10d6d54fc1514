/* round, encode, decode and the clip mask. Each loop passes a chunk through a few stages. The dtype
 * and the scaling are tested once a chunk, and the common recipes get a loop of their own. */
#ifndef RDL_KERNELS_CAST_H
#define RDL_KERNELS_CAST_H

#include "kernels/codebook.h"
#include "kernels/span.h"

/* Rounds and writes the quotients `x` of `input`. */
LANE_INLINE void finish_chunk(vreal x[UNROLL], const vreal input[UNROLL], const span_state *state,
                              span_action action, cast_recipe recipe, char *target, int64_t place) {
    vreal zero_point[UNROLL];
    vbits codes[UNROLL];
    load_zero_points(zero_point, state, recipe, place);

    cast_result results[UNROLL];
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        vbits random = v_splat_bits(0);
        if (recipe.rounding == RDL_ROUND_STOCHASTIC) {
            random = v_load_narrow(state->random + place + k * LANES, 4);
        }
        const cast_constants *cast = &state->constants->cast;
        results[k] = cast_round(cast, recipe, x[k], input[k], zero_point[k], random);
        codes[k] = action == SPAN_CLIPS
                       ? cast_clips(cast, recipe, x[k], input[k], zero_point[k], random) & 1
                       : results[k].finite_code;
        x[k] = results[k].value;
    }

    if (action == SPAN_ROUND) {
        store_products(x, state, target, place);
        return;
    }
    UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = results[k].point.steps;
    if (action == SPAN_ENCODE && recipe.kind == RDL_ELEMENT_FLOAT &&
        (state->flags & GUARD_VALUES) && RARELY(may_hold_special(x))) {
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            codes[k] = cast_code(&state->constants->cast, recipe.kind, results[k]);
        }
    }
    if (RARELY(state->target_size != 1)) {
        v_store_narrow(target, codes, (int)state->target_size, state->flags & STREAM);
    } else {
        v_store_narrow(target, codes, 1, state->flags & STREAM);
    }
}

LANE_INLINE bool all_within(const vreal x[UNROLL], vreal limit) {
    vbits largest = v_bits(v_abs(x[0]));
    UNROLLED for (int k = 1; k < UNROLL; k++) largest = v_max_bits(largest, v_bits(v_abs(x[k])));
    return !v_any(v_less_bits(v_bits(limit), largest));
}

/* One chunk, which stands at `place` in the span. */
LANE_INLINE void cast_chunk(const span_state *state, span_action action, cast_recipe recipe,
                            const char *source, char *target, int64_t place) {
    vreal input[UNROLL], x[UNROLL];
    load_chunk(input, source, 0, state->dtype);
    UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = input[k];
    if (state->flags & SCALED) take_quotients(x, state, place);
    if (action == SPAN_ENCODE && RARELY(state->flags & KEEP_POSITIVE)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            const vreal raised = v_max(state->constants->min_positive, x[k]);
            x[k] = v_select(V_MASK(input[k] > 0), raised, x[k]);
        }
    }
    if (recipe.kind == RDL_ELEMENT_CODEBOOK) {
        finish_codebook_chunk(x, state, action, recipe, target, place);
        return;
    }
    if (action == SPAN_ENCODE && RARELY(state->flags & GUARD_GROUPS)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = v_keep(~v_is_nan(x[k]), x[k]);
    }
    /* Where overflow is not a clamp, one look at the chunk spares most of them the rule. */
    if (recipe.kind == RDL_ELEMENT_FLOAT && recipe.plain && recipe.overflow == RDL_OVERFLOW_INF &&
        !RARELY(!all_within(x, state->constants->cast.floats.max))) {
        span_state finite = *state;
        if (!(state->flags & SCALED)) finite.flags &= ~(unsigned)GUARD_VALUES;
        recipe.overflow = RDL_OVERFLOW_UNBOUNDED;
        finish_chunk(x, input, &finite, action, recipe, target, place);
    } else {
        finish_chunk(x, input, state, action, recipe, target, place);
    }
}

LANE_INLINE void load_codes(vbits codes[UNROLL], const char *source, int size) {
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        codes[k] = v_load_narrow(source + k * LANES * size, size);
    }
}

LANE_INLINE bool has_special_code(const span_state *state, const vbits codes[UNROLL]) {
    if (!(state->flags & GUARD_VALUES)) return false;
    vbits special = v_splat_bits(0);
    UNROLLED for (int k = 0; k < UNROLL; k++) {
        special |= float_is_special_code(&state->constants->cast.floats, codes[k]);
    }
    return v_any(special);
}

LANE_INLINE void decode_chunk(const span_state *state, cast_recipe recipe, const char *source,
                              char *target, int64_t place) {
    vreal x[UNROLL], zero_point[UNROLL];
    vbits codes[UNROLL];
    if (state->source_size == 1) {
        load_codes(codes, source, 1);
    } else {
        load_codes(codes, source, (int)state->source_size);
    }
    load_zero_points(zero_point, state, recipe, place);
    const cast_constants *cast = &state->constants->cast;
    if (recipe.kind == RDL_ELEMENT_FLOAT && recipe.plain &&
        !RARELY(has_special_code(state, codes))) {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] =
            float_decode_finite(&cast->floats, codes[k], true);
    } else {
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] =
            cast_decode(cast, recipe.kind, codes[k], zero_point[k]);
    }
    store_products(x, state, target, place);
}

/* One or more whole chunks that stand at `first` in the span. */
typedef struct span_part {
    const char *source;
    char *target;
    int64_t first, count;
} span_part;

LANE_INLINE void span_loop(const span_state *shared, span_action action, cast_recipe recipe,
                           span_part part) {
    const span_state state = *shared;
    const int64_t step = state.flags & BACKWARD ? -CHUNK : CHUNK;
    const int64_t source_step = step * state.source_size, target_step = step * state.target_size;
    const int64_t start = step < 0 ? part.count - CHUNK : 0;
    part.source += start * state.source_size;
    part.target += start * state.target_size;
    const int64_t last = part.first + part.count - CHUNK - start;
    for (int64_t place = part.first + start;; place += step) {
        prefetch(part.source, state.lookahead, UNROLL * sizeof(vreal));
        if (action == SPAN_DECODE && recipe.kind == RDL_ELEMENT_CODEBOOK) {
            decode_codebook_chunk(&state, recipe, part.source, part.target, place);
        } else if (action == SPAN_DECODE) {
            decode_chunk(&state, recipe, part.source, part.target, place);
        } else {
            cast_chunk(&state, action, recipe, part.source, part.target, place);
        }
        if (place == last) return;
        part.source += source_step;
        part.target += target_step;
    }
}

/* With a normal scale of fl32(a / 127), no quotient reaches 127.5. The tests try every significand
 * of a. */
LANE_INLINE bool clamp_is_idle(const span_state *state) {
    const rdl_scheme *scheme = state->scheme;
    if (scheme->scale != RDL_SCALE_ABSMAX || (state->flags & (GUARD_GROUPS | SINGLE)) != SINGLE)
        return false;
    const rdl_element *element = &scheme->cast.element;
    const rdl_element *format = &scheme->scale_format->cast.element;
    return element->symmetric && element->bits == 8 && element->fraction_bits == 0 &&
           !scheme->reciprocal && !rdl_scale_is_nested(scheme) && format->man == 23 &&
           format->min_normal == FLT_MIN && format->max == FLT_MAX;
}

LANE_INLINE void span_loop_plain(const span_state *state, span_action action, cast_recipe recipe,
                                 rdl_rounding mode, span_part part) {
    const rdl_element_kind floats = RDL_ELEMENT_FLOAT, integers = RDL_ELEMENT_INTEGER;
    const rdl_overflow saturate = RDL_OVERFLOW_SATURATE;
    const bool clips = action == SPAN_CLIPS; /* Needs no more than one loop for each kind. */
    if (recipe.kind == floats && (clips || recipe.overflow == saturate)) {
        span_loop(state, action, cast_plain_recipe(floats, mode, saturate, false), part);
    } else if (recipe.kind == floats) {
        span_loop(state, action, cast_plain_recipe(floats, mode, RDL_OVERFLOW_INF, false), part);
    } else if (clips || (state->flags & ZERO_POINTS)) {
        span_loop(state, action, cast_plain_recipe(integers, mode, saturate, true), part);
    } else if (mode == RDL_ROUND_NEAREST && clamp_is_idle(state)) {
        span_loop(state, action, cast_plain_recipe(integers, mode, RDL_OVERFLOW_UNBOUNDED, false),
                  part);
    } else {
        span_loop(state, action, cast_plain_recipe(integers, mode, saturate, false), part);
    }
}

LANE_INLINE void span_dispatch(const span_state *state, span_action action, span_part part) {
    const rdl_cast *cast = &state->scheme->cast;
    cast_recipe recipe = cast_recipe_of(cast);
    const bool plain =
        action != SPAN_DECODE && cast_is_plain(cast) &&
        (recipe.kind == RDL_ELEMENT_FLOAT || cast->overflow == RDL_OVERFLOW_SATURATE);
    if (plain && cast->rounding == RDL_ROUND_NEAREST) {
        span_loop_plain(state, action, recipe, RDL_ROUND_NEAREST, part);
    } else if (plain && cast->rounding == RDL_ROUND_STOCHASTIC) {
        span_loop_plain(state, action, recipe, RDL_ROUND_STOCHASTIC, part);
    } else if (recipe.kind == RDL_ELEMENT_FLOAT) {
        recipe.kind = RDL_ELEMENT_FLOAT; /* Now a constant to the compiler. */
        recipe.plain = action == SPAN_DECODE && float_is_plain(&cast->element);
        span_loop(state, action, recipe, part);
    } else {
        recipe.kind = RDL_ELEMENT_INTEGER;
        span_loop(state, action, recipe, part);
    }
}

/* Every mode but the stochastic one is settled by the cuts. */
LANE_INLINE void span_dispatch_codebook(const span_state *state, span_action action,
                                        span_part part) {
    cast_recipe recipe = {.kind = RDL_ELEMENT_CODEBOOK, .rounding = state->scheme->cast.rounding};
    if (action != SPAN_CLIPS && state->codebook->small) {
        recipe.plain = true;
        span_loop(state, action, recipe, part);
    } else {
        span_loop(state, action, recipe, part);
    }
}

#define SPAN_LOOPS static __attribute__((noinline)) void

SPAN_LOOPS round_part(const span_state *state, const span_part *part) {
    span_dispatch(state, SPAN_ROUND, *part);
}

SPAN_LOOPS encode_part(const span_state *state, const span_part *part) {
    span_dispatch(state, SPAN_ENCODE, *part);
}

SPAN_LOOPS decode_part(const span_state *state, const span_part *part) {
    span_dispatch(state, SPAN_DECODE, *part);
}

SPAN_LOOPS clips_part(const span_state *state, const span_part *part) {
    span_dispatch(state, SPAN_CLIPS, *part);
}

SPAN_LOOPS codebook_part(const span_state *state, span_action action, const span_part *part) {
    switch (action) {
    case SPAN_ROUND: span_dispatch_codebook(state, SPAN_ROUND, *part); break;
    case SPAN_ENCODE: span_dispatch_codebook(state, SPAN_ENCODE, *part); break;
    case SPAN_DECODE: span_dispatch_codebook(state, SPAN_DECODE, *part); break;
    case SPAN_CLIPS: span_dispatch_codebook(state, SPAN_CLIPS, *part); break;
    }
}

LANE_INLINE void run_part(const span_state *state, span_action action, const span_part *part) {
    if (state->codebook) {
        codebook_part(state, action, part);
        return;
    }
    switch (action) {
    case SPAN_ROUND: round_part(state, part); break;
    case SPAN_ENCODE: encode_part(state, part); break;
    case SPAN_DECODE: decode_part(state, part); break;
    case SPAN_CLIPS: clips_part(state, part); break;
    }
}

/* The values after the last whole chunk go through a zero-filled one. */
static void span_run(const rdl_span *span, span_action action) {
    span_constants constants;
    span_state state = span_prepare(&constants, span, action);
    const int64_t rest = span->count % CHUNK;
    const int64_t whole = span->count - rest;
    if (whole > 0) run_part(&state, action, &(span_part){span->source, span->target, 0, whole});
    if (rest == 0) return;

    vreal source[UNROLL] = {0}, target[UNROLL];
    memcpy(source, (const char *)span->source + whole * state.source_size,
           (size_t)(rest * state.source_size));
    state.flags &= ~(unsigned)STREAM;
    run_part(&state, action, &(span_part){(const char *)source, (char *)target, whole, CHUNK});
    memcpy((char *)span->target + whole * state.target_size, target,
           (size_t)(rest * state.target_size));
}

static void kernel_round(const rdl_span *span) { span_run(span, SPAN_ROUND); }
static void kernel_encode(const rdl_span *span) { span_run(span, SPAN_ENCODE); }
static void kernel_decode(const rdl_span *span) { span_run(span, SPAN_DECODE); }
static void kernel_clips(const rdl_span *span) { span_run(span, SPAN_CLIPS); }
static void kernel_fence(void) { v_fence(); }

#endif

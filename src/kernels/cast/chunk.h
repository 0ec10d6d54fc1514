/* One chunk of values on its way to values, codes or a clip mask, and one of codes on its way back.
 */
#ifndef RDL_KERNELS_CAST_CHUNK_H
#define RDL_KERNELS_CAST_CHUNK_H

#include "kernels/cast/codebook.h"
#include "kernels/cast/span.h"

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
        store_results(x, state, recipe, target, place);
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

/* Reads the chunk that stands at `place` in the span, and takes its quotients `x`. */
LANE_INLINE void start_chunk(vreal x[UNROLL], vreal input[UNROLL], const span_state *state,
                             span_action action, cast_recipe recipe, const char *source,
                             int64_t place) {
    load_chunk(input, source, 0, state->dtype);
    UNROLLED for (int k = 0; k < UNROLL; k++) x[k] = input[k];
    if (has_offsets(state, recipe)) add_offsets(x, state, place);
    if (state->flags & SCALED) take_quotients(x, state, place);
    if (action == SPAN_ENCODE && RARELY(state->flags & KEEP_POSITIVE)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            const vreal raised = v_max(state->constants->min_positive, x[k]);
            x[k] = v_select(V_MASK(input[k] > 0), raised, x[k]);
        }
    }
}

LANE_INLINE void cast_chunk(const span_state *state, span_action action, cast_recipe recipe,
                            const char *source, char *target, int64_t place) {
    vreal input[UNROLL], x[UNROLL];
    start_chunk(x, input, state, action, recipe, source, place);
    if (recipe.kind == RDL_ELEMENT_CODEBOOK) {
        finish_codebook_chunk(x, state, action, recipe, target, place);
        return;
    }
    if (avoids_subnormals(state)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            x[k] = v_at_least(x[k], state->constants->negligible);
        }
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
    store_results(x, state, recipe, target, place);
}

#endif

/* round, encode, decode and the clip mask. Each loop passes a chunk through a few stages. The dtype
 * and the scaling are tested once a chunk, and the common recipes get a loop of their own. */
#ifndef RDL_KERNELS_CAST_CAST_H
#define RDL_KERNELS_CAST_CAST_H

#include "kernels/cast/chunk.h"
#include "kernels/cast/search.h"
#include "lanes/nibbles.h"
#if LANE_BITS == 32
#include "math/short_float.h"
#endif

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
        prefetch_chunk(&state, part.source);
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
           !scheme->reciprocal && !rdl_scale_is_nested(scheme) && format->type == RDL_TYPE_FLOAT32;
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
    } else if (clips || (state->flags & (ZERO_POINTS | OFFSETS))) {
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
    const rdl_rounding nearest = RDL_ROUND_NEAREST;
    const rdl_overflow saturate = RDL_OVERFLOW_SATURATE;
    cast_recipe recipe = cast_recipe_of(cast);
    /* On one lane of doubles, loops of their own would be a quarter of the library's build. */
    const bool specialised = LANES > 1 || LANE_BITS == 32;
    const bool plain = specialised && action != SPAN_DECODE && cast_is_plain(cast) &&
                       (recipe.kind == RDL_ELEMENT_FLOAT || cast->overflow == saturate);
    const bool common = plain && !avoids_subnormals(state);
    const bool subnormal = plain && !common && action != SPAN_CLIPS && cast->rounding == nearest &&
                           recipe.overflow == saturate;
    const bool like_gguf = common && action == SPAN_ENCODE && LANE_BITS == 32 &&
                           recipe.kind == RDL_ELEMENT_INTEGER &&
                           !(state->flags & (ZERO_POINTS | OFFSETS));
    span_state normal = *state; /* Its loops carry no code for subnormals. */
    normal.flags &= ~(unsigned)SUBNORMALS;
    if (common && cast->rounding == nearest) {
        span_loop_plain(&normal, action, recipe, nearest, part);
    } else if (common && cast->rounding == RDL_ROUND_STOCHASTIC) {
        span_loop_plain(&normal, action, recipe, RDL_ROUND_STOCHASTIC, part);
    } else if (like_gguf && cast->rounding == RDL_ROUND_NEAREST_AWAY) {
        span_loop(&normal, action,
                  cast_plain_recipe(RDL_ELEMENT_INTEGER, RDL_ROUND_NEAREST_AWAY, saturate, false),
                  part);
    } else if (like_gguf && cast->rounding == RDL_ROUND_OFFSET_HALF_UP) {
        span_loop(&normal, action,
                  cast_plain_recipe(RDL_ELEMENT_INTEGER, RDL_ROUND_OFFSET_HALF_UP, saturate, false),
                  part);
    } else if (subnormal && recipe.kind == RDL_ELEMENT_FLOAT) {
        span_loop(state, action, cast_plain_recipe(RDL_ELEMENT_FLOAT, nearest, saturate, false),
                  part);
    } else if (subnormal) {
        span_loop(state, action, cast_plain_recipe(RDL_ELEMENT_INTEGER, nearest, saturate, true),
                  part);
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
    if (action == SPAN_ROUND || action == SPAN_ENCODE) {
        search_dispatch(state, action, recipe, part);
    } else if (action == SPAN_DECODE && state->codebook->small) {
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
    if (action == SPAN_ENCODE && search_is_usual(state)) {
        search_usual(state, part);
        return;
    }
    switch (action) {
    case SPAN_ROUND: span_dispatch_codebook(state, SPAN_ROUND, *part); break;
    case SPAN_ENCODE: span_dispatch_codebook(state, SPAN_ENCODE, *part); break;
    case SPAN_DECODE: span_dispatch_codebook(state, SPAN_DECODE, *part); break;
    case SPAN_CLIPS: span_dispatch_codebook(state, SPAN_CLIPS, *part); break;
    }
}

#if LANE_BITS == 32
/* With no more than 16 codes, looking each up is quicker than any formula. */
SPAN_LOOPS decode_nibbles_part(const span_state *shared, const span_part *given) {
    const span_state state = *shared;
    const span_part part = *given;
    const rdl_element_kind kind = state.scheme->cast.element.kind;
    float values[16];
    for (int64_t i = 0; i < 16; i += LANES) {
        const vbits codes = v_lane_index() + (word)i;
        v_store(values + i, state.codebook
                                ? codebook_decode(state.codebook, codes, true)
                                : cast_decode(&state.constants->cast, kind, codes, v_splat(0)));
    }
    const nibble_table table = v_nibble_table(values);
    for (int64_t i = 0; i < part.count; i += CHUNK) {
        vreal x[UNROLL];
        v_nibbles_of_bytes(&table, part.source + i, x);
        store_products(x, &state, part.target + i * state.target_size, part.first + i);
    }
}

/* A chunk that holds a NaN, or a value that overflows to more than a clamp, takes the general loop.
 */
SPAN_LOOPS round_short_part(const span_state *shared, const span_part *given) {
    span_state state = *shared;
    state.flags &= ~(unsigned)(state.flags & SCALED ? SUBNORMALS : SUBNORMALS | GUARD_VALUES);
    const span_part part = *given;
    const rdl_cast *cast = &state.scheme->cast;
    const short_constants c = short_prepare(&cast->element, SHORT_RANDOM_BITS);
    const vreal limit = cast->overflow == RDL_OVERFLOW_SATURATE ? v_splat(INFINITY) : c.max;
    for (int64_t i = 0; i < part.count; i += CHUNK) {
        const span_part chunk = {part.source + i * state.source_size,
                                 part.target + i * state.target_size, part.first + i, CHUNK};
        vreal x[UNROLL];
        prefetch_chunk(&state, chunk.source);
        load_chunk(x, chunk.source, 0, state.dtype);
        if (state.flags & SCALED) take_quotients(x, &state, chunk.first);
        if (RARELY(!all_within(x, limit))) {
            round_part(shared, &(span_part){chunk.source, chunk.target, chunk.first, CHUNK});
            continue;
        }
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            x[k] = short_round(&c, x[k], v_load_bits(state.random + chunk.first + k * LANES));
        }
        store_products(x, &state, chunk.target, chunk.first);
    }
}
#endif

LANE_INLINE void run_part(const span_state *state, span_action action, const span_part *part) {
#if LANE_BITS == 32
    const rdl_cast *cast = &state->scheme->cast;
    if (action == SPAN_ROUND && cast->random_bits == SHORT_RANDOM_BITS &&
        short_shape_of(&cast->element) == SHORT_SIGNED && !avoids_subnormals(state)) {
        round_short_part(state, part);
        return;
    }
    if (action == SPAN_DECODE && cast->element.bits <= 4 &&
        !(state->flags & (ZERO_POINTS | OFFSETS))) {
        decode_nibbles_part(state, part);
        return;
    }
#endif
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

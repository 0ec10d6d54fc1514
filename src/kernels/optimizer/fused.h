/* A step on 8-bit float moments. Each stage is a short loop of its own, whose rounds the processor
 * overlaps; one loop over all stages would wait for its longest chain. Each also fetches a share of
 * the next span, so that memory is seldom idle. */
#ifndef RDL_KERNELS_OPTIMIZER_FUSED_H
#define RDL_KERNELS_OPTIMIZER_FUSED_H

#include "kernels/optimizer/packed_moment.h"
#include "kernels/optimizer/update.h"

typedef struct fused_state {
    packed_moment moments[RDL_MOMENTS]; /* Those that are kept, in order. */
    int kept;
    step_fetch fetch;
    update_constants update;
    rdl_update_span values;
} fused_state;

/* Leaves the new moments in their workspace, measured, and returns how many values it skipped. */
static int64_t fused_any_rule(fused_state *state) {
    for (int i = 0; i < state->kept; i++)
        moment_decode(&state->moments[i], 0, state->values.count, &state->fetch);
    const int64_t skipped = update_chunks(&state->values, &state->update, state->values.count);
    for (int i = 0; i < state->kept; i++)
        moment_measure(&state->moments[i]);
    return skipped;
}

/* Where the direction needs only the new moments, they join the loop that decodes. Roots and
 * quotients then get a loop that is short enough to keep the divider busy. Such a rule keeps a
 * momentum, so each moment has its own place in `moments`. */
LANE_INLINE void fused_moments(fused_state *restrict state, update_recipe recipe) {
    const rdl_update_span span = state->values;
    const update_recipe given = update_recipe_of(span.update);
    packed_moment *moments = state->moments;
    const float factor = (float)short_raw_factor(&moments->scheme->cast.element);
    step_fetch fetch = state->fetch;
    vbits smallest = v_splat_bits(EXPONENT_BITS);
    for (int64_t group = 0, index = 0; index < span.count; group++) {
        vreal scales[RDL_MOMENTS];
        vbits largest[RDL_MOMENTS] = {0};
        UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
            if (!update_keeps(recipe, i)) continue;
            scales[i] =
                v_splat(stored_scale(moments[i].scales, group) * (i == RDL_MOMENTUM ? factor : 1));
        }
        for (const int64_t end = (group + 1) << moments->shift; index < end; index += CHUNK) {
            vreal gradient[UNROLL], x[UNROLL];
            step_prefetch(&fetch);
            load_chunk(gradient, span.gradient, index, span.gradient_dtype);
            if (RARELY(given.maximize | given.coupled)) {
                load_chunk(x, span.weight, index, span.weight_dtype);
                UNROLLED for (int k = 0; k < UNROLL; k++) {
                    gradient[k] = update_gradient(&state->update, given, x[k], gradient[k]);
                }
            }
            UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
                if (!update_keeps(recipe, i)) continue;
                decode_codes(x, &moments[i].format, moment_shape(i), i == RDL_MOMENTUM,
                             moments[i].codes + index, scales[i]);
                UNROLLED for (int k = 0; k < UNROLL; k++) {
                    x[k] = update_average(&state->update, i, x[k], gradient[k]);
                }
                store_reals((char *)span.moments[i] + 4 * index, x, false);
                measure_moments(x, moment_shape(i), &smallest, &largest[i]);
            }
        }
        UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
            if (update_keeps(recipe, i)) moments[i].largest[group] = largest[i];
        }
    }
    moments[RDL_MOMENTUM].smallest = smallest;
    moments[RDL_SECOND_MOMENT].smallest = v_splat_bits(EXPONENT_BITS);
    state->fetch = fetch;
}

/* From `index` on, up to a chunk that is not all finite. Returns where it stopped. */
LANE_INLINE int64_t fused_weights(fused_state *restrict state, update_recipe recipe,
                                  int64_t index) {
    const rdl_update_span span = state->values;
    const int64_t target_size = rdl_dtype_size(span.target_dtype);
    step_fetch fetch = state->fetch;
    for (; index < span.count; index += CHUNK) {
        vreal weight[UNROLL], probe[UNROLL];
        step_prefetch(&fetch);
        load_chunk(weight, span.weight, index, span.weight_dtype);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            update_values next = {.weight = weight[k]};
            UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
                if (!update_keeps(recipe, i)) continue;
                next.moments[i] = load_values(span.moments[i], index + k * LANES, RDL_FLOAT32);
            }
            const vreal direction =
                update_direction(&state->update, recipe, &next, v_splat(0), &next);
            weight[k] = next.weight = update_weight(&state->update, weight[k], direction);
            probe[k] = update_probe(recipe, &next);
        }
        if (RARELY(may_hold_special(probe))) break;
        store_chunk((char *)span.target + index * target_size, weight, span.target_dtype, false);
    }
    state->fetch = fetch;
    return index;
}

LANE_INLINE int64_t fused_split(fused_state *restrict state, rdl_update_rule rule) {
    const update_recipe recipe = {.rule = rule, .momentum = true};
    fused_moments(state, recipe);
    int64_t skipped = 0;
    bool redone = false;
    for (int64_t index = 0; (index = fused_weights(state, recipe, index)) < state->values.count;
         index += CHUNK) {
        for (int i = 0; i < state->kept; i++)
            moment_decode(&state->moments[i], index, index + CHUNK, &(step_fetch){0});
        skipped += update_carefully(&state->values, &state->update, index, CHUNK);
        redone = true;
    }
    for (int i = 0; redone && i < state->kept; i++)
        moment_measure(&state->moments[i]);
    return skipped;
}

static __attribute__((noinline)) int64_t fused_adam(fused_state *restrict state) {
    return fused_split(state, RDL_UPDATE_ADAM);
}

static __attribute__((noinline)) int64_t fused_sgd(fused_state *restrict state) {
    return fused_split(state, RDL_UPDATE_SGD);
}

static int64_t fused_step(fused_state *state, bool raw) {
    const rdl_update_span *values = &state->values;
    const rdl_update *update = values->update;
    const bool adam = raw && update->rule == RDL_UPDATE_ADAM;
    const bool sgd = raw && update->rule == RDL_UPDATE_SGD && !update->nesterov;
    const int64_t size = rdl_dtype_size(values->weight_dtype);
    const int loops = state->kept + (adam || sgd ? 2 : state->kept);
    state->fetch = (step_fetch){{values->weight, values->gradient},
                                values->count * size,
                                (CHUNK * size + loops - 1) / loops};
    const int64_t skipped = adam  ? fused_adam(state)
                            : sgd ? fused_sgd(state)
                                  : fused_any_rule(state);
    for (int i = 0; i < state->kept; i++)
        moment_rescale(&state->moments[i]);
    for (int i = 0; i < state->kept; i++)
        moment_encode(&state->moments[i], &state->fetch);
    return skipped;
}

static int64_t kernel_update_fused(const rdl_fused_span *span) {
    const int64_t count = span->values.count;
    fused_state state;
    state.kept = 0;
    bool raw = true;
    for (int i = 0; i < RDL_MOMENTS; i++) {
        const rdl_fused_moment *stored = &span->moments[i];
        if (!stored->scheme) continue;
        const rdl_cast *cast = &stored->scheme->cast;
        const int64_t length = stored->scheme->group.length;
        packed_moment *moment = &state.moments[state.kept++];
        moment->shape = moment_shape(i);
        moment->shift = __builtin_ctzll((uint64_t)length);
        if (length < CHUNK || (count & (length - 1)) != 0 ||
            short_shape_of(&cast->element) != moment->shape)
            return -1;
        const moment_decoding decoding = moment_survey(stored, count, count >> moment->shift);
        if (decoding == DECODING_NONE) return -1;
        raw &= decoding == DECODING_RAW;
        moment->scheme = stored->scheme;
        moment->count = count;
        moment->codes = stored->codes;
        moment->scales = stored->scales;
        moment->values = span->values.moments[i];
        moment->random = span->random;
        moment->format = short_prepare(&cast->element, cast->random_bits);
    }
    if (state.kept == 0) return -1;
    state.values = span->values;
    update_prepare(&state.update, span->values.update);
    return fused_step(&state, raw);
}

#endif

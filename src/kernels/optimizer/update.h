/* An optimizer step on values whose moments are float32. The common case has a loop for each rule;
 * a chunk that is not all finite, the last short one, and a pass for norms take the careful one. */
#ifndef RDL_KERNELS_OPTIMIZER_UPDATE_H
#define RDL_KERNELS_OPTIMIZER_UPDATE_H

#include "kernels/cast/span.h"
#include "math/update.h"

LANE_INLINE void update_load(const rdl_update_span *span, update_recipe recipe, int64_t index,
                             update_values old[UNROLL], vreal gradient[UNROLL]) {
    vreal weight[UNROLL];
    load_chunk(weight, span->weight, index, span->weight_dtype);
    load_chunk(gradient, span->gradient, index, span->gradient_dtype);
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        old[k].weight = weight[k];
        UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
            old[k].moments[i] = update_keeps(recipe, i)
                                    ? load_values(span->moments[i], index + k * LANES, RDL_FLOAT32)
                                    : v_splat(0);
        }
    }
}

LANE_INLINE void update_store(const rdl_update_span *span, update_recipe recipe, int64_t index,
                              const update_values next[UNROLL]) {
    vreal weight[UNROLL];
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        weight[k] = next[k].weight;
        UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
            if (!update_keeps(recipe, i)) continue;
            v_store((char *)span->moments[i] + 4 * (index + k * LANES), next[k].moments[i]);
        }
    }
    char *target = (char *)span->target + index * rdl_dtype_size(span->target_dtype);
    store_chunk(target, weight, span->target_dtype, false);
}

/* Returns how many of the first `count` values of the chunk it skipped. */
static __attribute__((noinline)) int64_t update_carefully(const rdl_update_span *span,
                                                          const update_constants *constants,
                                                          int64_t index, int64_t count) {
    const update_recipe recipe = update_recipe_of(span->update);
    update_values old[UNROLL], next[UNROLL];
    vreal gradient[UNROLL];
    word skipped[CHUNK];
    update_load(span, recipe, index, old, gradient);
    for (int64_t k = 0; k < UNROLL; k++) {
        next[k] = update_step(constants, recipe, &old[k], gradient[k]);
        if (span->directions) {
            v_store((char *)span->target + 4 * (index + k * LANES), next[k].direction);
        } else {
            v_store_bits(skipped + k * LANES, update_skip(&old[k], &next[k]) & 1);
        }
    }
    if (span->directions) return 0;
    update_store(span, recipe, index, next);
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++)
        total += skipped[i];
    return total;
}

LANE_INLINE int64_t update_loop(const rdl_update_span *shared, const update_constants *constants,
                                update_recipe recipe, rdl_dtype dtype, int64_t count) {
    rdl_update_span span = *shared;
    if (dtype == RDL_FLOAT32) span.weight_dtype = span.gradient_dtype = span.target_dtype = dtype;
    update_recipe rest = recipe; /* After update_gradient(), which is tested for once a chunk. */
    rest.maximize = rest.coupled = false;
    int64_t skipped = 0;
    for (int64_t index = 0; index < count; index += CHUNK) {
        update_values old[UNROLL], next[UNROLL];
        vreal gradient[UNROLL], probe[UNROLL];
        update_load(&span, recipe, index, old, gradient);
        if (RARELY(recipe.maximize | recipe.coupled)) {
            UNROLLED for (int k = 0; k < UNROLL; k++) {
                gradient[k] = update_gradient(constants, recipe, old[k].weight, gradient[k]);
            }
        }
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            next[k] = update_step(constants, rest, &old[k], gradient[k]);
            probe[k] = update_probe(recipe, &next[k]);
        }
        if (RARELY(may_hold_special(probe))) {
            skipped += update_carefully(shared, constants, index, CHUNK);
        } else {
            update_store(&span, recipe, index, next);
        }
    }
    return skipped;
}

LANE_INLINE int64_t update_by(const rdl_update_span *span, const update_constants *constants,
                              rdl_update_rule rule, int64_t count) {
    update_recipe recipe = update_recipe_of(span->update);
    recipe.rule = rule;
    const bool single = span->weight_dtype == RDL_FLOAT32 && span->gradient_dtype == RDL_FLOAT32;
    const bool usual_momentum = rule != RDL_UPDATE_RMSPROP;
    if (single && !recipe.nesterov && update_keeps(recipe, RDL_MOMENTUM) == usual_momentum) {
        recipe.momentum = usual_momentum; /* Now constants to the compiler. */
        recipe.nesterov = false;
        return update_loop(span, constants, recipe, RDL_FLOAT32, count);
    }
    return update_loop(span, constants, recipe, RDL_BFLOAT16, count);
}

static int64_t update_chunks(const rdl_update_span *span, const update_constants *c,
                             int64_t count) {
    if (span->directions) {
        for (int64_t index = 0; index < count; index += CHUNK)
            update_carefully(span, c, index, CHUNK);
        return 0;
    }
    switch (span->update->rule) {
    case RDL_UPDATE_ADAM: return update_by(span, c, RDL_UPDATE_ADAM, count);
    case RDL_UPDATE_LION: return update_by(span, c, RDL_UPDATE_LION, count);
    case RDL_UPDATE_ADEMAMIX: return update_by(span, c, RDL_UPDATE_ADEMAMIX, count);
    case RDL_UPDATE_LAMB: return update_by(span, c, RDL_UPDATE_LAMB, count);
    case RDL_UPDATE_LARS: return update_by(span, c, RDL_UPDATE_LARS, count);
    case RDL_UPDATE_RMSPROP:
    case RDL_UPDATE_ADAGRAD: return update_by(span, c, RDL_UPDATE_RMSPROP, count);
    case RDL_UPDATE_SGD: break;
    }
    return update_by(span, c, RDL_UPDATE_SGD, count);
}

/* Copies `count` values from `index` into a zeroed chunk. */
static void *update_stage(vreal chunk[UNROLL], const void *values, rdl_dtype dtype, int64_t index,
                          int64_t count) {
    const int64_t size = rdl_dtype_size(dtype);
    memset(chunk, 0, UNROLL * sizeof(vreal));
    if (values) memcpy(chunk, (const char *)values + index * size, (size_t)(count * size));
    return chunk;
}

static int64_t kernel_update(const rdl_update_span *span) {
    update_constants constants;
    update_prepare(&constants, span->update);
    const int64_t rest = span->count % CHUNK, whole = span->count - rest;
    int64_t skipped = update_chunks(span, &constants, whole);
    if (rest == 0) return skipped;

    vreal weight[UNROLL], gradient[UNROLL], target[UNROLL], moments[RDL_MOMENTS][UNROLL];
    rdl_update_span last = *span;
    last.weight = update_stage(weight, span->weight, span->weight_dtype, whole, rest);
    last.gradient = update_stage(gradient, span->gradient, span->gradient_dtype, whole, rest);
    last.target = target;
    for (int i = 0; i < RDL_MOMENTS; i++) {
        last.moments[i] = update_stage(moments[i], span->moments[i], RDL_FLOAT32, whole, rest);
    }
    skipped += update_carefully(&last, &constants, 0, rest);
    const int64_t size = rdl_dtype_size(span->target_dtype);
    memcpy((char *)span->target + whole * size, target, (size_t)(rest * size));
    for (int i = 0; i < RDL_MOMENTS && !span->directions; i++) {
        if (span->moments[i])
            memcpy((char *)span->moments[i] + 4 * whole, moments[i], (size_t)(4 * rest));
    }
    return skipped;
}

#endif

/* The update rules: from a weight, its gradient and its moments to new ones. Needs 32-bit lanes. */
#ifndef RDL_MATH_UPDATE_H
#define RDL_MATH_UPDATE_H

#include "format/update.h"
#include "math/common.h"

typedef struct update_constants {
    vreal keep[RDL_MOMENTS], take[RDL_MOMENTS];
    vreal blend_keep, blend_take;
    vreal first_correction, second_correction, epsilon, alpha;
    vreal weight_decay, gradient_scale, look_ahead, decay, rate;
} update_constants;

/* The choices that shape the arithmetic, which a loop passes as constants where it can. */
typedef struct update_recipe {
    rdl_update_rule rule;
    bool momentum, coupled, nesterov, maximize;
} update_recipe;

typedef struct update_values {
    vreal weight, direction;
    vreal moments[RDL_MOMENTS];
} update_values;

LANE_INLINE update_recipe update_recipe_of(const rdl_update *update) {
    return (update_recipe){update->rule, update->momentum, update->coupled, update->nesterov,
                           update->maximize};
}

LANE_INLINE void update_prepare(update_constants *c, const rdl_update *update) {
    for (int i = 0; i < RDL_MOMENTS; i++) {
        c->keep[i] = v_splat(update->keep[i]);
        c->take[i] = v_splat(update->take[i]);
    }
    c->blend_keep = v_splat(update->blend_keep);
    c->blend_take = v_splat(update->blend_take);
    c->first_correction = v_splat(update->first_correction);
    c->second_correction = v_splat(update->second_correction);
    c->epsilon = v_splat(update->epsilon);
    c->alpha = v_splat(update->alpha);
    c->weight_decay = v_splat(update->weight_decay);
    c->gradient_scale = v_splat(update->gradient_scale);
    c->look_ahead = v_splat(update->look_ahead);
    c->decay = v_splat(update->decay);
    c->rate = v_splat(update->rate);
}

LANE_INLINE bool update_keeps(update_recipe recipe, int moment) {
    return rdl_rule_keeps(recipe.rule, recipe.momentum, moment);
}

LANE_INLINE vreal update_average(const update_constants *c, int moment, vreal old, vreal g) {
    const vreal taken = c->take[moment] * g;
    return c->keep[moment] * old + (moment == RDL_SECOND_MOMENT ? taken * g : taken);
}

LANE_INLINE vreal update_sign(vreal x) {
    return v_keep(V_MASK(x != 0), v_with_sign(v_splat(1), x));
}

/* `next` holds the moments' plain averages, which a rule may replace. */
LANE_INLINE vreal update_direction(const update_constants *c, update_recipe recipe,
                                   const update_values *old, vreal g, update_values *next) {
    const vreal m = next->moments[RDL_MOMENTUM];
    const vreal root = v_sqrt(next->moments[RDL_SECOND_MOMENT]);
    const vreal corrected = root * c->second_correction + c->epsilon;
    switch (recipe.rule) {
    case RDL_UPDATE_ADAM: return m / corrected;
    case RDL_UPDATE_LAMB:
        return c->first_correction * m / corrected + c->weight_decay * old->weight;
    case RDL_UPDATE_ADEMAMIX:
        return (c->first_correction * m + c->alpha * next->moments[RDL_SLOW_MOMENTUM]) / corrected;
    case RDL_UPDATE_LION:
        return update_sign(c->blend_keep * old->moments[RDL_MOMENTUM] + c->blend_take * g);
    case RDL_UPDATE_RMSPROP:
    case RDL_UPDATE_ADAGRAD:
        g /= root + c->epsilon;
        if (!recipe.momentum) return g;
        return next->moments[RDL_MOMENTUM] = c->keep[RDL_MOMENTUM] * old->moments[RDL_MOMENTUM] + g;
    case RDL_UPDATE_SGD:
    case RDL_UPDATE_LARS: break;
    }
    if (!recipe.momentum) return g;
    return recipe.nesterov ? g + c->look_ahead * m : m;
}

LANE_INLINE vreal update_gradient(const update_constants *c, update_recipe recipe, vreal weight,
                                  vreal g) {
    if (recipe.maximize) g = -g;
    return recipe.coupled ? g + c->weight_decay * weight : g;
}

LANE_INLINE vreal update_weight(const update_constants *c, vreal weight, vreal direction) {
    return weight * c->decay - c->rate * direction;
}

LANE_INLINE update_values update_step(const update_constants *c, update_recipe recipe,
                                      const update_values *old, vreal g) {
    g = update_gradient(c, recipe, old->weight, g);
    if (recipe.rule == RDL_UPDATE_LARS) g *= c->gradient_scale;
    update_values next;
    UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
        next.moments[i] =
            update_keeps(recipe, i) ? update_average(c, i, old->moments[i], g) : v_splat(0);
    }
    next.direction = update_direction(c, recipe, old, g, &next);
    next.weight = update_weight(c, old->weight, next.direction);
    return next;
}

/* Finite only if all of `next` is, though not always then. Under every rule but Lion's, a momentum
 * that is not finite shows in the weight. */
LANE_INLINE vreal update_probe(update_recipe recipe, const update_values *next) {
    if (recipe.rule == RDL_UPDATE_LION) return next->weight + next->moments[RDL_MOMENTUM];
    if (!update_keeps(recipe, RDL_SECOND_MOMENT)) return next->weight;
    return next->weight + next->moments[RDL_SECOND_MOMENT];
}

/* Puts the old moments back in the lanes where a result is not finite, and returns those lanes: a
 * stored one would spoil the scale of its group. The weight shows the fault, even under Lion. */
LANE_INLINE vbits update_skip(const update_values *old, update_values *next) {
    vbits skipped = v_is_special(next->weight);
    const vbits hidden = v_is_special(next->moments[RDL_MOMENTUM]) & ~skipped;
    next->weight = v_select(hidden, v_nan(), v_canonical(next->weight));
    UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) skipped |= v_is_special(next->moments[i]);
    UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
        next->moments[i] = v_select(skipped, old->moments[i], next->moments[i]);
    }
    return skipped;
}

#endif

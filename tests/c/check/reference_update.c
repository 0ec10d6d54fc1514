/* One step of docs/reference/update-rules.md, from the constants on. */
#include <math.h>

#include "reference.h"

bool reference_keeps(const rdl_update *update, rdl_moment moment) {
    switch (update->rule) {
    case RDL_UPDATE_ADEMAMIX: return true;
    case RDL_UPDATE_ADAM:
    case RDL_UPDATE_LAMB: return moment != RDL_SLOW_MOMENTUM;
    case RDL_UPDATE_LION: return moment == RDL_MOMENTUM;
    case RDL_UPDATE_RMSPROP:
    case RDL_UPDATE_ADAGRAD:
        return moment == RDL_SECOND_MOMENT || (moment == RDL_MOMENTUM && update->momentum);
    default: return moment == RDL_MOMENTUM && update->momentum;
    }
}

/* Also puts the new moments in `next`. */
static float direction_of(const rdl_update *c, const reference_state *old, float g, float *next) {
    const float *keep = c->keep, *take = c->take, *moments = old->moments;
    const float m = next[0] = keep[0] * moments[0] + take[0] * g;
    const float v = next[1] = keep[1] * moments[1] + take[1] * g * g;
    const float n = next[2] = keep[2] * moments[2] + take[2] * g;
    const float d = sqrtf(v) * c->second_correction + c->epsilon;
    const float q = g / (sqrtf(v) + c->epsilon);
    const float blend = c->blend_keep * moments[0] + c->blend_take * g;
    switch (c->rule) {
    case RDL_UPDATE_ADAM: return m / d;
    case RDL_UPDATE_LAMB: return c->first_correction * m / d + c->weight_decay * old->weight;
    case RDL_UPDATE_ADEMAMIX: return (c->first_correction * m + c->alpha * n) / d;
    case RDL_UPDATE_LION: return blend == 0 ? 0 : copysignf(1, blend);
    case RDL_UPDATE_RMSPROP:
    case RDL_UPDATE_ADAGRAD: next[0] = keep[0] * moments[0] + q; return c->momentum ? next[0] : q;
    default:
        if (!c->momentum) return g;
        return c->nesterov ? g + c->look_ahead * m : m;
    }
}

reference_step_result reference_update(const rdl_update *update, reference_state old,
                                       float gradient) {
    float g = update->maximize ? -gradient : gradient;
    if (update->coupled) g = g + update->weight_decay * old.weight;
    if (update->rule == RDL_UPDATE_LARS) g = update->gradient_scale * g;

    reference_step_result result;
    result.direction = direction_of(update, &old, g, result.state.moments);
    result.state.weight = old.weight * update->decay - update->rate * result.direction;
    result.skipped = !isfinite(result.state.weight);
    if (update->rule == RDL_UPDATE_LION && !result.skipped && !isfinite(result.state.moments[0]))
        result.state.weight = NAN;
    for (rdl_moment moment = 0; moment < RDL_MOMENTS; moment++) {
        result.skipped |=
            reference_keeps(update, moment) && !isfinite(result.state.moments[moment]);
    }
    old.weight = result.state.weight;
    if (result.skipped) result.state = old;
    return result;
}

double reference_squares(const uint64_t *values, rdl_dtype dtype, int64_t count) {
    double partial[16] = {0}, total = 0;
    for (int64_t i = 0; i < count; i++) {
        const double x = reference_value(dtype, values[i]);
        if (isfinite(x)) partial[i % 16] += x * x;
    }
    for (int i = 0; i < 16; i++)
        total += partial[i];
    return total;
}

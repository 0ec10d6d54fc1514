/* An update rule at one step, as the float32 constants of docs/reference/update-rules.md. */
#ifndef RDL_FORMAT_UPDATE_H
#define RDL_FORMAT_UPDATE_H

#include <roundel/optimizer.h>

#include "core/inline.h"

typedef enum rdl_moment {
    RDL_MOMENTUM,
    RDL_SECOND_MOMENT,
    RDL_SLOW_MOMENTUM,
    RDL_MOMENTS
} rdl_moment;

/* Whether the rule has this state. `momentum` decides for the rules that can do without one. */
RDL_INLINE bool rdl_rule_keeps(rdl_update_rule rule, bool momentum, int moment) {
    const bool adam =
        rule == RDL_UPDATE_ADAM || rule == RDL_UPDATE_LAMB || rule == RDL_UPDATE_ADEMAMIX;
    if (moment == RDL_SLOW_MOMENTUM) return rule == RDL_UPDATE_ADEMAMIX;
    if (moment == RDL_MOMENTUM) return adam || rule == RDL_UPDATE_LION || momentum;
    return adam || rule == RDL_UPDATE_RMSPROP || rule == RDL_UPDATE_ADAGRAD;
}

typedef struct rdl_update {
    rdl_update_rule rule;
    /* A moment becomes `keep` times itself plus `take` times the gradient, or its square. */
    float keep[RDL_MOMENTS], take[RDL_MOMENTS];
    float blend_keep, blend_take; /* Lion's direction. */
    float first_correction, second_correction, epsilon, alpha;
    float weight_decay;   /* Of the gradient if `coupled`, or of LAMB's direction. */
    float gradient_scale; /* LARS */
    float look_ahead;     /* Nesterov's factor on the momentum. */
    float decay, rate;    /* The rate includes the trust. */
    double exact_rate;    /* Before the trust, and before rounding. */
    bool momentum, coupled, nesterov, maximize;
} rdl_update;

#endif

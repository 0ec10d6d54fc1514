/* What the norms of LAMB, LARS and max_update_ratio do to a step. A GPU works this out itself. */
#ifndef RDL_OPTIMIZER_TRUST_H
#define RDL_OPTIMIZER_TRUST_H

#include <math.h>

#include "core/inline.h"
#include "format/update.h"

/* Norms are summed by spans, and those by units of this many. */
enum { RDL_NORM_SPANS = 8 };

/* Sums of squares. `other` is of LARS's gradient, or else of the direction. */
typedef struct rdl_norms {
    double weight, other;
} rdl_norms;

RDL_INLINE double rdl_trust_of(const rdl_optimizer *o, const rdl_norms *norms) {
    const double weight = sqrt(norms->weight), other = sqrt(norms->other);
    if (other == 0) return 1;
    if (o->max_update_ratio > 0) return fmin(1.0, o->max_update_ratio * weight / other);
    if (weight == 0) return 1;
    if (o->rule == RDL_UPDATE_LAMB) return weight / other;
    return o->trust_coefficient * weight / (other + o->weight_decay * weight + o->epsilon);
}

RDL_INLINE void rdl_update_trust(rdl_update *update, double trust) {
    const double rate = update->exact_rate;
    update->gradient_scale = (float)trust;
    update->rate = (float)(update->rule == RDL_UPDATE_LARS ? rate : rate * trust);
}

#endif

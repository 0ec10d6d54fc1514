/* An optimizer's settings: their checks, and the constants that they give at one step. */
#ifndef RDL_OPTIMIZER_UPDATE_RULE_H
#define RDL_OPTIMIZER_UPDATE_RULE_H

#include "optimizer/trust.h"

/* Reads the caller's struct into `ours`. */
rdl_status rdl_optimizer_read(const rdl_optimizer *theirs, rdl_optimizer *ours);

bool rdl_optimizer_keeps(const rdl_optimizer *optimizer, rdl_moment moment);
bool rdl_optimizer_needs_norms(const rdl_optimizer *optimizer);

/* Parses the schemes of float16 and bfloat16 weights, if they round stochastically. */
rdl_status rdl_weight_schemes(const rdl_optimizer *optimizer, rdl_scheme *schemes[2]);

/* `norms` is NULL if they are not needed, or not known yet. */
rdl_update rdl_update_at(const rdl_optimizer *optimizer, int64_t step, const rdl_norms *norms);

#endif

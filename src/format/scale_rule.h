/* The rules that give a group its scale, and what the rest of the library must know of each. The
 * formulas are in math/scale.h. */
#ifndef RDL_FORMAT_SCALE_RULE_H
#define RDL_FORMAT_SCALE_RULE_H

#include <stdbool.h>

#include "core/inline.h"

typedef enum rdl_scale_rule {
    RDL_SCALE_NONE,
    RDL_SCALE_FIXED,
    RDL_SCALE_ABSMAX,
    RDL_SCALE_MINMAX,
    RDL_SCALE_SIGNED_MAX,
    RDL_SCALE_MSE,
    RDL_SCALE_POW2,
    RDL_SCALE_POW2_CEIL,
    RDL_SCALE_POW2_EVEN,
    RDL_SCALE_POW2_RCEIL,
    RDL_SCALE_RANGE
} rdl_scale_rule;

typedef enum rdl_rule_trait {
    /* Each group has a scale of its own, which is stored. */
    RDL_RULE_COMPUTED = 1,
    /* The formula reads the largest magnitude of each sign, and uses the whole range of codes. */
    RDL_RULE_SIGNS = 2,
    /* Of two equal magnitudes only the first counts, so values are measured in order. */
    RDL_RULE_FIRST_LARGEST = 4,
    RDL_RULE_POWER_OF_TWO = 8,
    RDL_RULE_ZERO_POINTS = 16,
    /* An offset moves the group's lowest value to zero, and the formula reads the moved highest. */
    RDL_RULE_OFFSETS = 32,
    /* A search replaces the largest magnitude before the formula reads it. */
    RDL_RULE_SEARCH = 64,
} rdl_rule_trait;

RDL_INLINE unsigned rdl_rule_traits(rdl_scale_rule rule) {
    switch (rule) {
    case RDL_SCALE_NONE:
    case RDL_SCALE_FIXED: break;
    case RDL_SCALE_ABSMAX: return RDL_RULE_COMPUTED;
    case RDL_SCALE_MINMAX: return RDL_RULE_COMPUTED | RDL_RULE_SIGNS | RDL_RULE_ZERO_POINTS;
    case RDL_SCALE_SIGNED_MAX: return RDL_RULE_COMPUTED | RDL_RULE_SIGNS | RDL_RULE_FIRST_LARGEST;
    case RDL_SCALE_MSE: return RDL_RULE_COMPUTED | RDL_RULE_SEARCH;
    case RDL_SCALE_RANGE: return RDL_RULE_COMPUTED | RDL_RULE_OFFSETS;
    case RDL_SCALE_POW2:
    case RDL_SCALE_POW2_CEIL:
    case RDL_SCALE_POW2_EVEN:
    case RDL_SCALE_POW2_RCEIL: return RDL_RULE_COMPUTED | RDL_RULE_POWER_OF_TWO;
    }
    return 0;
}

/* Whether the rule has any of these traits. */
RDL_INLINE bool rdl_rule_has(rdl_scale_rule rule, unsigned traits) {
    return (rdl_rule_traits(rule) & traits) != 0;
}

#endif

/* A parsed scheme, with every default resolved and every rule of the text form checked. */
#ifndef RDL_FORMAT_SCHEME_H
#define RDL_FORMAT_SCHEME_H

#include <roundel/scheme.h>

#include "format/element.h"

typedef enum rdl_group_kind {
    RDL_GROUP_TENSOR, /* Also when unscaled. */
    RDL_GROUP_ROW,
    RDL_GROUP_AXIS,
    RDL_GROUP_RUN,
    RDL_GROUP_FLAT,
    RDL_GROUP_TILE
} rdl_group_kind;

typedef struct rdl_group {
    rdl_group_kind kind;
    int axis;       /* AXIS; may be negative. */
    int64_t rows;   /* TILE */
    int64_t length; /* RUN, FLAT, and the columns of a TILE. */
} rdl_group;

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
    RDL_SCALE_POW2_RCEIL
} rdl_scale_rule;

struct rdl_scheme {
    rdl_cast cast;
    rdl_group group;
    rdl_scale_rule scale;
    float fixed_scale;        /* FIXED */
    int64_t fixed_zero_point; /* FIXED */
    bool reciprocal;          /* quotient=reciprocal */
    bool exact_scale;         /* scale_use=exact */
    float scale_min;
    const rdl_scheme *scale_format; /* Set exactly when the scale is computed. */
    const char *text;
    const char *expansion;
    const char *group_text; /* The values of these two keys; NULL if unscaled. */
    const char *scale_text;
};

/* A scheme, the scheme of its scales, and that of their outer scales. */
enum { RDL_MAX_SCHEME_LEVELS = 3 };

RDL_INLINE bool rdl_scale_is_computed(const rdl_scheme *scheme) {
    return scheme->scale > RDL_SCALE_FIXED;
}

RDL_INLINE bool rdl_scale_is_nested(const rdl_scheme *scheme) {
    return rdl_scale_is_computed(scheme) && scheme->scale_format->scale != RDL_SCALE_NONE;
}

/* Whether every computed scale is a power of two, or zero or NaN. */
RDL_INLINE bool rdl_scale_is_power_of_two(const rdl_scheme *scheme) {
    return scheme->scale >= RDL_SCALE_POW2 && !rdl_scale_is_nested(scheme) &&
           scheme->scale_min == 0 &&
           scheme->scale_format->cast.element.kind != RDL_ELEMENT_CODEBOOK;
}

#endif

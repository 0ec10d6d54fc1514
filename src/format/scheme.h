/* A parsed scheme, with every default resolved and every rule of the text form checked. */
#ifndef RDL_FORMAT_SCHEME_H
#define RDL_FORMAT_SCHEME_H

#include <roundel/scheme.h>

#include "format/element.h"
#include "format/scale_rule.h"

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

RDL_INLINE bool rdl_groups_equal(rdl_group a, rdl_group b) {
    return a.kind == b.kind && a.axis == b.axis && a.rows == b.rows && a.length == b.length;
}

typedef struct rdl_block_layout rdl_block_layout;

struct rdl_scheme {
    rdl_cast cast;
    rdl_group group;
    rdl_scale_rule scale;
    float fixed_scale;        /* FIXED */
    int64_t fixed_zero_point; /* FIXED */
    bool reciprocal;          /* quotient=reciprocal */
    bool exact_scale;         /* scale_use=exact */
    float scale_min;
    const rdl_scheme *scale_format;  /* Set exactly when the scale is computed. */
    const rdl_scheme *offset_format; /* Set exactly when the rule has offsets. */
    const rdl_block_layout *blocks;  /* The gguf layout; NULL if it has none. */
    const char *text;
    const char *expansion;
    const char *group_text; /* The values of these two keys; NULL if unscaled. */
    const char *scale_text;
};

/* A scheme, the scheme of its scales, that of their outer scales, and the same two for offsets. */
enum { RDL_OUTER_LEVEL = 2, RDL_OFFSET_LEVEL, RDL_OUTER_OFFSET_LEVEL, RDL_MAX_SCHEME_LEVELS };

RDL_INLINE bool rdl_scale_is_computed(const rdl_scheme *scheme) {
    return rdl_rule_has(scheme->scale, RDL_RULE_COMPUTED);
}

RDL_INLINE bool rdl_scheme_stores_zero_points(const rdl_scheme *scheme) {
    return rdl_rule_has(scheme->scale, RDL_RULE_ZERO_POINTS);
}

RDL_INLINE bool rdl_scheme_has_zero_point(const rdl_scheme *scheme) {
    return rdl_scheme_stores_zero_points(scheme) || scheme->fixed_zero_point != 0;
}

RDL_INLINE bool rdl_scale_is_nested(const rdl_scheme *scheme) {
    return rdl_scale_is_computed(scheme) && scheme->scale_format->scale != RDL_SCALE_NONE;
}

RDL_INLINE bool rdl_offset_is_nested(const rdl_scheme *scheme) {
    return scheme->offset_format && scheme->offset_format->scale != RDL_SCALE_NONE;
}

RDL_INLINE bool rdl_scheme_has_outer_level(const rdl_scheme *scheme) {
    return rdl_scale_is_nested(scheme) || rdl_offset_is_nested(scheme);
}

/* Whether the outer scales follow the signs of the inner ones, and so may be negative. */
RDL_INLINE bool rdl_outer_scale_is_signed(const rdl_scheme *scheme) {
    return rdl_scale_is_computed(scheme) &&
           rdl_rule_has(scheme->scale_format->scale, RDL_RULE_SIGNS);
}

/* Whether every computed scale is a power of two, or zero or NaN. */
RDL_INLINE bool rdl_scale_is_power_of_two(const rdl_scheme *scheme) {
    return rdl_rule_has(scheme->scale, RDL_RULE_POWER_OF_TWO) && !rdl_scale_is_nested(scheme) &&
           scheme->scale_min == 0 &&
           scheme->scale_format->cast.element.kind != RDL_ELEMENT_CODEBOOK;
}

#endif

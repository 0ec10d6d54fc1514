/* The meaning of the text form: its defaults and its rules. */
#ifndef RDL_FORMAT_RESOLVE_H
#define RDL_FORMAT_RESOLVE_H

#include "format/scheme.h"
#include "format/settings.h"

typedef struct rdl_resolved {
    rdl_scheme levels[RDL_MAX_SCHEME_LEVELS];
    rdl_entries entries[RDL_MAX_SCHEME_LEVELS]; /* Of the levels that are codebooks. */
} rdl_resolved;

/* Fills in all but the texts and the codebooks' tables. The scheme is levels[0], and a level's
 * scale_format is the next. Needs the default floating-point environment. */
rdl_status rdl_resolve(const rdl_settings *settings, rdl_resolved *resolved);

/* Whether the element can be written as intN or uintN. */
static inline bool rdl_element_is_whole(const rdl_element *element) {
    return element->kind == RDL_ELEMENT_INTEGER && element->fraction_bits == 0 && element->bits > 1;
}

#endif

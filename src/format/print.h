/* A scheme's canonical text and its expansion. */
#ifndef RDL_FORMAT_PRINT_H
#define RDL_FORMAT_PRINT_H

#include "format/entries.h"
#include "format/names.h"
#include "format/number.h"
#include "format/scheme.h"

/* No level of an expansion takes more than this and a table, and a canonical text is shorter. The
 * offsets' levels have no table. */
enum {
    RDL_PRINTED_LEVEL_SIZE = 300,
    RDL_PRINTED_SIZE = RDL_PRINTED_LEVEL_SIZE * RDL_MAX_SCHEME_LEVELS +
                       RDL_ENTRIES_TEXT_SIZE * (RDL_OUTER_LEVEL + 1)
};

typedef struct rdl_scheme_texts {
    char canonical[RDL_PRINTED_SIZE];
    char expansion[RDL_PRINTED_SIZE];
    char group[RDL_NUMBER_TEXT_SIZE];
    char scale[RDL_NUMBER_TEXT_SIZE];
} rdl_scheme_texts;

/* The family that the expansion uses: never bfp, and for a signed integer `int` only if scaled. */
rdl_family rdl_scheme_family(const rdl_scheme *scheme);

/* Fills `texts` and points the scheme at them. Its formats must have been printed. Needs the
 * default floating-point environment. */
void rdl_scheme_print(rdl_scheme *scheme, rdl_scheme_texts *texts);

#endif

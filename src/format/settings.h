/* The syntax of the text form: a text split into a family and the values of its keys. */
#ifndef RDL_FORMAT_SETTINGS_H
#define RDL_FORMAT_SETTINGS_H

#include <roundel/scheme.h>

#include "format/names.h"

/* The spans point into the text, or into the definition of the name that it uses. */
typedef struct rdl_settings {
    rdl_text name;
    rdl_family family;
    int width; /* The N of intN and uintN. */
    int block; /* The default group of a named codebook, as in flatN; otherwise 0. */
    rdl_text values[RDL_KEY_COUNT];
    bool inherited[RDL_KEY_COUNT]; /* The value comes from the name. */
} rdl_settings;

/* Copies a caller's text in lower case and without white space. `what` names it in messages. */
rdl_status rdl_clean_text(const char *what, const char *text, char clean[RDL_MAX_SCHEME_TEXT + 1]);

/* Splits a clean text. The values are not looked at. */
rdl_status rdl_settings_parse(rdl_text text, rdl_settings *settings);

/* Puts the pairs of a clean "key=value,..." in place of those that `settings` has. */
rdl_status rdl_settings_change(rdl_text pairs, rdl_settings *settings);

#endif

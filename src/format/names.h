/* The vocabulary of the text form. Every list ends with NULL. */
#ifndef RDL_FORMAT_NAMES_H
#define RDL_FORMAT_NAMES_H

#include "format/text.h"

/* In the order in which they are printed. */
typedef enum rdl_key {
    RDL_KEY_EXP,
    RDL_KEY_MAN,
    RDL_KEY_BIAS,
    RDL_KEY_SUBNORMALS,
    RDL_KEY_SPECIALS,
    RDL_KEY_WL,
    RDL_KEY_FL,
    RDL_KEY_SYMMETRIC,
    RDL_KEY_CLAMP,
    RDL_KEY_TABLE,
    RDL_KEY_GROUP,
    RDL_KEY_SCALE,
    RDL_KEY_ZERO_POINT,
    RDL_KEY_SCALE_FORMAT,
    RDL_KEY_OFFSET_FORMAT,
    RDL_KEY_SCALE_MIN,
    RDL_KEY_SCALE_USE,
    RDL_KEY_QUOTIENT,
    RDL_KEY_ROUNDING,
    RDL_KEY_RANDOM_BITS,
    RDL_KEY_OVERFLOW,
    RDL_KEY_COUNT
} rdl_key;

/* The names that are not defined by another. A family sets which element keys apply, and some
 * defaults. */
typedef enum rdl_family {
    RDL_FAMILY_FLOAT,
    RDL_FAMILY_FIXED,
    RDL_FAMILY_BFP,
    RDL_FAMILY_CODEBOOK,
    RDL_FAMILY_INT,
    RDL_FAMILY_UINT
} rdl_family;

/* Each is a value of the key `table`, and the name of that table under absmax in flat blocks. */
typedef enum rdl_named_table {
    RDL_TABLE_DYNAMIC8,
    RDL_TABLE_UDYNAMIC8,
    RDL_TABLE_NF4,
    RDL_TABLE_BNB_FP4
} rdl_named_table;

/* Each is indexed by the enum, or the boolean, that it spells. */
extern const char *const rdl_key_words[];
extern const char *const rdl_family_words[];
extern const char *const rdl_table_words[];
extern const char *const rdl_boolean_words[];
extern const char *const rdl_specials_words[];
extern const char *const rdl_rounding_words[];
extern const char *const rdl_overflow_words[];
extern const char *const rdl_scale_words[]; /* RDL_SCALE_FIXED has the placeholder "NUMBER". */
extern const char *const rdl_scale_use_words[];
extern const char *const rdl_quotient_words[];

typedef struct rdl_name {
    const char *name;
    const char *definition; /* NULL if `name` is only a common use of a family. */
} rdl_name;

/* The names that canonical texts use, the preferred ones first. */
extern const rdl_name rdl_names[];

/* The text that a name or an alias stands for, or NULL. */
const char *rdl_name_definition(rdl_text name);

/* What to write for a name such as fp8, which is no one format; or NULL. */
const char *rdl_names_meant(rdl_text typed);

/* NULL unless the text could be a slip for one. */
const char *rdl_nearest_name(rdl_text typed);

#endif

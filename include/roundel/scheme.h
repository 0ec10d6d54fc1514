/* Schemes: an element format, a grouping, a scale rule and a rounding mode.
 * docs/reference/schemes.md has the text form and the formulas. */
#ifndef ROUNDEL_SCHEME_H
#define ROUNDEL_SCHEME_H

#include <roundel/status.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RDL_MAX_SCHEME_TEXT 32768
#define RDL_MAX_TABLE 256 /* Entries of a codebook. */

/* Immutable, so any number of threads may share one. */
typedef struct rdl_scheme rdl_scheme;

/* Parses `name[:key=value,...]`. Free the result with rdl_scheme_free(). */
RDL_API rdl_status rdl_scheme_parse(const char *text, rdl_scheme **scheme);

/* Parses `text` with the pairs of `changes`, "key=value,...", in place of its own. A key that
 * neither gives takes its default in the changed scheme. To derive one scheme from another, pass
 * its rdl_scheme_text(). Free the result with rdl_scheme_free(). */
RDL_API rdl_status rdl_scheme_parse_with(const char *text, const char *changes,
                                         rdl_scheme **scheme);

/* Whether `text`, or the name that it begins with, gives `key` a value. "q4_0" and
 * "int4:group=tensor" both set "group"; "int4" leaves it to the default. */
RDL_API rdl_status rdl_scheme_text_sets(const char *text, const char *key, bool *sets);

/* A new scheme like `scheme` with another rounding mode, such as "stochastic". */
RDL_API rdl_status rdl_scheme_with_rounding(const rdl_scheme *scheme, const char *rounding,
                                            rdl_scheme **result);

/* NULL is ignored. */
RDL_API void rdl_scheme_free(rdl_scheme *scheme);

/* The canonical text: two schemes are equal exactly when theirs are. Owned by the scheme. */
RDL_API const char *rdl_scheme_text(const rdl_scheme *scheme);

/* The text with no preset and every default written out: the form to store. Owned by the scheme. */
RDL_API const char *rdl_scheme_expansion(const rdl_scheme *scheme);

/* The named formats and presets, each a text that parses; NULL past the end. */
RDL_API const char *rdl_scheme_name(size_t index);

/* Strings and `scale_format` are owned by the scheme. Ranges are the element's, before scaling. */
typedef struct rdl_scheme_info {
    size_t struct_size;
    const char *kind;               /* "float", "int", "uint", "fixed" or "codebook" */
    const char *rounding;           /* As in the text form, like the next three. */
    const char *overflow;           /* "none" under clamp=false. */
    const char *group;              /* NULL if unscaled. */
    const char *scale;              /* NULL if unscaled. */
    const rdl_scheme *scale_format; /* NULL unless the scale is computed. */
    int bits;                       /* Of one code. */
    int precision;                  /* Significant bits in the top binade. */
    int random_bits;                /* 0 unless the rounding is stochastic. */
    double bits_per_value; /* With the scales and zero points of full groups of a fixed size. */
    double max;            /* Largest finite value; infinity under clamp=false. */
    double min;            /* Lowest finite value; minus infinity under clamp=false. */
    double min_positive;   /* 0 if no value is positive. */
    double min_normal;     /* For an integer or a codebook, the same as min_positive. */
    int64_t nan_code;      /* The code written for NaN, or -1. */
    int64_t inf_code;      /* The code of positive infinity, or -1. */
    bool has_negative_zero;
    bool has_zero_point; /* Under minmax, or a fixed scale whose zero point is not 0. */
    bool signed_codes;   /* Unpacked codes are signed integers rather than bit patterns. */

    /* `group`, in fields. A size that the kind does not have is 0. */
    const char *group_kind; /* "tensor" (also if unscaled), "row", "axis", "run", "flat", "tile" */
    int group_axis;         /* The K of axisK; may be negative. */
    int64_t group_rows;     /* The R of RxC. */
    int64_t group_length;   /* The N of N (a run) and of flatN, and the C of RxC. */

    /* `scale` and the keys that go with it, in fields. */
    const char *scale_rule;   /* "none", "fixed", or the name of a rule that computes scales. */
    double fixed_scale;       /* 0 unless the rule is "fixed". */
    int64_t fixed_zero_point; /* Likewise. */
    double scale_min;
    bool reciprocal;  /* quotient=reciprocal */
    bool exact_scale; /* scale_use=exact */

    /* The element's keys. Those that its kind does not have are 0, false or NULL. */
    bool subnormals;
    bool symmetric;
    int exp, man, bias;
    int fraction_bits; /* fl */
    const char *specials;

    const rdl_scheme *offset_format; /* NULL unless the scale rule has offsets. */
    const char *gguf_type; /* The preset whose blocks RDL_LAYOUT_GGUF would hold, or NULL. */
} rdl_scheme_info;

RDL_API rdl_status rdl_scheme_describe(const rdl_scheme *scheme, rdl_scheme_info *info);

/* The element's distinct finite values in ascending order, before scaling, for elements of at most
 * 24 bits with a bounded range. Sets `*count`; unless `values` is NULL, also fills it, which takes
 * a `capacity` of at least that count. */
RDL_API rdl_status rdl_scheme_values(const rdl_scheme *scheme, double *values, size_t capacity,
                                     size_t *count);

/* A codebook's entries in the order of their codes, owned by the scheme; NULL for other kinds.
 * Sets `*count`, unless `count` is NULL, to how many there are. */
RDL_API const float *rdl_scheme_table(const rdl_scheme *scheme, size_t *count);

#endif

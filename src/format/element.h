/* An element format and the way values are rounded into it. */
#ifndef RDL_FORMAT_ELEMENT_H
#define RDL_FORMAT_ELEMENT_H

#include <roundel/scheme.h>
#include <stdbool.h>
#include <stdint.h>

#include "core/inline.h"

/* Fixed point is an integer with fraction bits. */
typedef enum rdl_element_kind {
    RDL_ELEMENT_FLOAT,
    RDL_ELEMENT_INTEGER,
    RDL_ELEMENT_CODEBOOK
} rdl_element_kind;

/* A codebook's finite entries in the order of their codes. None is -0. */
typedef struct rdl_entries {
    int count;
    float values[RDL_MAX_TABLE];
} rdl_entries;

typedef struct rdl_codebook rdl_codebook;

typedef enum rdl_specials {
    RDL_SPECIALS_IEEE,
    RDL_SPECIALS_FN,
    RDL_SPECIALS_FNUZ,
    RDL_SPECIALS_P3109,
    RDL_SPECIALS_NONE,
    RDL_SPECIALS_FNU
} rdl_specials;

typedef enum rdl_rounding {
    RDL_ROUND_NEAREST,
    RDL_ROUND_NEAREST_AWAY,
    RDL_ROUND_TOWARD_ZERO,
    RDL_ROUND_UP,
    RDL_ROUND_DOWN,
    RDL_ROUND_ODD,
    RDL_ROUND_STOCHASTIC,
    RDL_ROUND_OFFSET_HALF_UP
} rdl_rounding;

typedef enum rdl_overflow {
    RDL_OVERFLOW_SATURATE,
    RDL_OVERFLOW_SATURATE_FINITE,
    RDL_OVERFLOW_INF,
    RDL_OVERFLOW_NAN,
    RDL_OVERFLOW_WRAP,
    RDL_OVERFLOW_UNBOUNDED /* clamp=false */
} rdl_overflow;

/* The elements that processors have instructions for, or that kernels have shortcuts for. */
typedef enum rdl_standard_type {
    RDL_TYPE_OTHER,
    RDL_TYPE_FLOAT32,
    RDL_TYPE_BFLOAT16,
    RDL_TYPE_FLOAT16,
    RDL_TYPE_E8M0
} rdl_standard_type;

typedef struct rdl_element {
    rdl_element_kind kind;
    int bits;
    bool is_signed;

    /* Floats; zero otherwise. `subnormals` is false under fnu. */
    int exp, man, bias;
    bool subnormals;
    rdl_specials specials;

    /* Integers; zero otherwise. */
    int fraction_bits;
    bool symmetric;

    /* Codebooks; NULL otherwise. The scheme owns both, and builds the second last of all. */
    const rdl_entries *entries;
    const rdl_codebook *codebook;

    /* Derived from the above. The range is that of the codes, whatever the overflow rule. */
    rdl_standard_type type;
    double max, min;
    double reach; /* What scale rules take for `max`: a codebook's largest magnitude. */
    double min_positive;
    double min_normal; /* 2^(1 - bias), or 2^-bias under fnu; an integer's step. */
    double top_binade; /* 2^floor(log2 max), or 0 if max is not positive. */
    int precision;     /* Significant bits in that binade. */
    uint32_t max_code; /* The code of `max`. */
    int64_t nan_code;  /* -1 if there is none. */
    int64_t inf_code;  /* -1 if there is none. */
    bool has_zero, has_negative_zero;
    bool fits_float32; /* Every finite value is a float32 number. */
} rdl_element;

/* All that decides how one value, already scaled, becomes a code. */
typedef struct rdl_cast {
    rdl_element element;
    rdl_rounding rounding;
    int random_bits; /* 0 unless stochastic. */
    rdl_overflow overflow;
} rdl_cast;

/* Fills in the derived fields, and but for an integer `bits` and `is_signed`. A float that has no
 * positive finite value gets a `max` of 0. */
void rdl_element_derive(rdl_element *element);

/* How many distinct finite values there are, and the one at `index` in ascending order. */
int64_t rdl_element_value_count(const rdl_element *element);
double rdl_element_value_at(const rdl_element *element, int64_t index);

bool rdl_entries_equal(const rdl_entries *a, const rdl_entries *b);

/* Whether each code means the same value in both. They may differ in `symmetric`. */
bool rdl_elements_decode_alike(const rdl_element *a, const rdl_element *b);

/* Bytes that one unpacked code takes. */
RDL_INLINE int rdl_code_size(int bits) {
    if (bits <= 8) return 1;
    return bits <= 16 ? 2 : 4;
}

#endif

/* What the kernels must compute, transcribed from docs/reference/schemes.md one value at a time.
 * Numbers are doubles whatever their dtype. Nothing here is shared with the library but the parsed
 * scheme. */
#ifndef CHECK_REFERENCE_H
#define CHECK_REFERENCE_H

#include "kernels/kernels.h"

/* reference_dtype.c */

double reference_value(rdl_dtype dtype, uint64_t bits);
/* Rounds to nearest. Every NaN becomes the positive quiet one. */
uint64_t reference_bits(rdl_dtype dtype, double value);
/* Rounds to the working precision of a tensor of this dtype. */
double reference_fl(rdl_dtype dtype, double value);
/* fl(a * b) with a single rounding, however many bits the factors have. */
double reference_product(rdl_dtype dtype, double a, double b);

/* reference_cast.c */

typedef struct reference_scaling {
    double divisor, scale, zero_point;
    bool keep_positive; /* As in rdl_span. */
    double addend, offset;
} reference_scaling;

/* The distance between the neighbours of `magnitude` on the element's grid. */
double reference_step(const rdl_element *element, double magnitude);
/* The least R with which stochastic rounding takes `t` away from zero; 2^n if none does. */
double reference_threshold(const rdl_cast *cast, double t);
double reference_round(const rdl_cast *cast, double t, uint32_t random);
/* The three steps from x to t, from x to q, and from q to y. */
double reference_quotient(const rdl_scheme *scheme, rdl_dtype dtype, double x,
                          reference_scaling scaling);
double reference_element(const rdl_scheme *scheme, rdl_dtype dtype, double x,
                         reference_scaling scaling, uint32_t random);
double reference_result(const rdl_scheme *scheme, rdl_dtype dtype, double q,
                        reference_scaling scaling);
bool reference_clips(const rdl_scheme *scheme, rdl_dtype dtype, double x, reference_scaling scaling,
                     uint32_t random);
/* -1 for a NaN or an infinity that has no code. `t` is what was rounded to `q`. */
int64_t reference_encode(const rdl_element *element, double q, double t);
double reference_decode(const rdl_element *element, uint64_t code);

/* reference_codebook.c. `dtype` sets the working precision of stochastic rounding. */

double reference_codebook_threshold(const rdl_cast *cast, rdl_dtype dtype, double t);
double reference_codebook_round(const rdl_cast *cast, rdl_dtype dtype, double t, uint32_t random);
double reference_codebook_near_zero(const rdl_element *element);
/* The code of the entry `q` that `t` was rounded to, or -1. */
int64_t reference_codebook_code(const rdl_entries *entries, double q, double t);
/* The next larger entry; the largest has itself. */
double reference_codebook_next(const rdl_entries *entries, double entry);

/* reference_measure.c */

typedef struct reference_extremes {
    double above, below;
} reference_extremes;

double reference_largest(reference_extremes extremes);
reference_extremes reference_merge(rdl_scale_rule rule, reference_extremes earlier,
                                   reference_extremes later);
reference_extremes reference_measure(rdl_scale_rule rule, rdl_dtype dtype, const uint64_t *values,
                                     int64_t count);
int64_t reference_find(rdl_dtype dtype, const uint64_t *values, int64_t count, bool nan,
                       bool infinity);

/* reference_scale.c. `outer` is g, and is ignored unless the scheme has two levels. */

typedef struct reference_group {
    reference_scaling scaling;
    double element; /* Of the scale format: the stored scale, or b. */
    double held;    /* What was rounded to that. */
} reference_group;

/* A group under scale=range. The scale follows from `extremes`, as under absmax. */
typedef struct reference_moved {
    reference_extremes extremes;
    double addend, offset;
    double element; /* Of the offset's code. */
} reference_moved;

double reference_wanted_offset(const rdl_scheme *scheme, reference_extremes extremes);
double reference_stored_offset(const rdl_scheme *scheme, double element, double outer);
double reference_outer_offset(const rdl_scheme *scheme, const reference_extremes *extremes,
                              int64_t count);
reference_moved reference_move_under(const rdl_scheme *scheme, rdl_dtype dtype,
                                     reference_extremes extremes, double outer);

/* Under other rules the extremes stay as they are. */
reference_moved reference_move(const rdl_scheme *scheme, rdl_dtype dtype,
                               reference_extremes extremes);
/* The divisor that goes with a scale that is given. */
double reference_given_divisor(const rdl_scheme *scheme, rdl_dtype dtype, double element,
                               double outer);
reference_scaling reference_fixed_scaling(const rdl_scheme *scheme, rdl_dtype dtype);
double reference_held_raw(const rdl_scheme *scheme, reference_extremes extremes);
/* The g of these groups together. */
double reference_outer(const rdl_scheme *scheme, const reference_extremes *extremes, int64_t count);
double reference_stored_scale(const rdl_scheme *scheme, double element, double outer);
reference_group reference_scale(const rdl_scheme *scheme, rdl_dtype dtype,
                                reference_extremes extremes, double outer);
bool reference_is_ordinary(const rdl_scheme *scheme, rdl_dtype dtype, reference_extremes extremes,
                           reference_scaling scaling);

/* reference_pack.c */

void reference_pack(const uint64_t *codes, int bits, int64_t count, uint64_t *bytes,
                    int64_t position);
void reference_unpack(const uint64_t *bytes, int64_t position, int bits, int64_t count,
                      uint64_t *codes);

/* reference_random.c */

uint32_t reference_random(uint64_t seed, uint64_t stream, uint64_t index, int bits);

/* reference_accumulate.c */

/* One output of low-precision accumulation. `random[role]` has an entry for each step, or each
 * chunk. */
double reference_sum(const rdl_scheme *const schemes[RDL_ROLES], int64_t chunk, const double *a,
                     const double *b, int64_t depth, const uint32_t *const random[RDL_ROLES]);
rdl_digits reference_digits(const uint64_t *values, int64_t count);

/* reference_update.c */

typedef struct reference_state {
    float weight, moments[RDL_MOMENTS];
} reference_state;

typedef struct reference_step_result {
    reference_state state;
    float direction;
    bool skipped;
} reference_step_result;

bool reference_keeps(const rdl_update *update, rdl_moment moment);
reference_step_result reference_update(const rdl_update *update, reference_state old,
                                       float gradient);
double reference_squares(const uint64_t *values, rdl_dtype dtype, int64_t count);

/* reference_compare.c */

rdl_sums reference_compare(const uint64_t *reference, rdl_dtype reference_dtype,
                           const uint64_t *other, rdl_dtype other_dtype, int64_t count);

#endif

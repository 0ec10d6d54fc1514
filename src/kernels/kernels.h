/* The kernels of a backend. They take valid arguments, run under the default floating-point
 * environment, and touch nothing outside their buffers. Tensor values and packed bytes need no
 * alignment. Arrays marked "padded" have RDL_PADDING spare entries after the last, which a kernel
 * may read, or write if it writes the array. */
#ifndef RDL_KERNELS_KERNELS_H
#define RDL_KERNELS_KERNELS_H

#include "core/context.h"
#include "format/dtype.h"
#include "format/scheme.h"
#include "format/update.h"
#include "kernels/runs.h"

enum { RDL_PADDING = 64, RDL_ONE_SCALE = 62, RDL_RANDOM_BLOCK = 128 };

/* Padded arrays of reals, with one entry for each 2^shift values. `shift` is 0, or 2^shift is at
 * least the kernels' lane count; with RDL_ONE_SCALE the arrays have a single entry, unpadded. */
typedef struct rdl_scaling {
    /* Or its reciprocal. For a group of zeros it is 1, but NaN if the element is a codebook without
     * a zero, and then the scaling is not ordinary. Unused in decoding. */
    void *divisor;
    void *scale;      /* Unused in encoding. */
    void *zero_point; /* NULL if there is none, as are the next two. */
    void *addend;     /* The offset added to a value before it is divided. Unused in decoding. */
    void *offset;     /* The stored one, subtracted from code * scale. Unused in encoding. */
    int shift;
    /* Under a computed scale: no scale or offset is NaN, no result leaves the dtype and, but in
     * decoding, no scale other than a zero group's is subnormal. False is always safe. */
    bool ordinary;
} rdl_scaling;

/* Consecutive values, and their codes, zero-extended to rdl_code_size() bytes. */
typedef struct rdl_span {
    const rdl_scheme *scheme;
    rdl_dtype dtype;
    const void *source;
    void *target; /* May equal `source` in round. */
    int64_t count;
    rdl_scaling scaling;    /* Unused if the scheme is unscaled. */
    const uint32_t *random; /* Padded. Used by stochastic rounding alone. */
    bool stream;            /* Bypass the cache; `target` is aligned to 16 bytes. */
    bool backward;          /* Take the whole chunks from last to first. */
    bool keep_positive;     /* Encoding: raise a positive value's quotient to `min_positive`. */
    bool subnormals;        /* A hint that values or scales are subnormal. It changes no result. */
    int64_t lookahead;      /* Bytes from `source` to prefetch. */
} rdl_span;

/* Padded arrays of reals, one entry a group: magnitudes, ordered by their bits so that NaN wins.
 * `above` covers the values with a clear sign bit and `below` the others, each 0 if there are none;
 * under signed_max, the one that does not hold the first largest magnitude is 0. Under rules that
 * ignore signs, `above` covers all values and `below` is unused. Under a rule with offsets they
 * have signs: `above` is the highest value and `below` the lowest one negated, with -0 below +0 and
 * a NaN beyond the infinity of its sign. */
typedef struct rdl_extremes {
    void *above, *below;
} rdl_extremes;

RDL_INLINE bool rdl_rule_measures_below(rdl_scale_rule rule) {
    return rdl_rule_has(rule, RDL_RULE_SIGNS | RDL_RULE_OFFSETS);
}

/* Low-precision accumulation works on panels of this many columns, so many rows at a time. */
enum { RDL_SUM_COLUMNS = 16, RDL_SUM_ROWS = 4 };

typedef enum rdl_sum_role {
    RDL_ROLE_ACCUMULATOR,
    RDL_ROLE_PRODUCT,
    RDL_ROLE_TOTAL,
    RDL_ROLES
} rdl_sum_role;

typedef struct rdl_sum_method {
    bool narrow;               /* float32 holds the products, and will do for the sums... */
    bool odd_sums, odd_totals; /* ...if these are rounded to odd before their scheme rounds them. */
} rdl_sum_method;

/* Steps [first, first + steps) of `depth`, for some rows of one panel. */
typedef struct rdl_sum_block {
    const rdl_scheme *schemes[RDL_ROLES]; /* The product's may be NULL. */
    rdl_sum_method method;                /* 64-bit lanes ignore it. */
    int64_t chunk, depth;
    int64_t rows, first, steps;
    const char *a; /* float32, at the first row and step. */
    int64_t row_stride, step_stride;
    const float *b; /* [steps][RDL_SUM_COLUMNS] */
    /* For a stochastic role, with at most RDL_SUM_ROWS rows: each row's [steps][RDL_SUM_COLUMNS].
     * The total's is [chunks][RDL_SUM_COLUMNS], from the chunk that holds `first`. */
    const uint32_t *random[RDL_ROLES][RDL_SUM_ROWS];
    /* [rows][RDL_SUM_COLUMNS], with the rows rounded up to RDL_SUM_ROWS. The first two are reals
     * that carry over from block to block; the first block sets them, and the last one `out`. */
    void *partial, *total;
    float *out;
} rdl_sum_block;

/* Of float32 values: the OR of their bits, and the bits of their least magnitude other than 0. */
typedef struct rdl_digits {
    uint32_t any_bits, least;
} rdl_digits;

#define RDL_NO_DIGITS ((rdl_digits){0, UINT32_C(1) << 31}) /* Of zeros, or of nothing. */

static inline rdl_digits rdl_digits_merge(rdl_digits a, rdl_digits b) {
    return (rdl_digits){a.any_bits | b.any_bits, a.least < b.least ? a.least : b.least};
}

/* Built twice. With 64-bit lanes a real is a double, and anything goes. With 32-bit lanes it is a
 * float, the dtype is not float64, and rdl_fits_narrow_lanes() holds. */
typedef struct rdl_value_kernels {
    int lanes;
    int64_t real_size;

    void (*round)(const rdl_span *span);
    /* The values hold nothing that the storage has no code for. */
    void (*encode)(const rdl_span *span);
    void (*decode)(const rdl_span *span);
    /* Writes a byte for each value: 1 if it is clipped, else 0. */
    void (*clips)(const rdl_span *span);
    /* Ends a series of streaming spans. */
    void (*fence)(void);

    /* The extremes of each run. `from_memory` is a hint that the values are part of a long read. */
    void (*measure)(rdl_scale_rule rule, const void *values, rdl_dtype dtype, rdl_runs runs,
                    bool from_memory, rdl_extremes out);
    /* Folds in extremes of later values. Neither side needs padding. */
    void (*merge)(rdl_scale_rule rule, rdl_extremes into, rdl_extremes from, int64_t count);
    /* Repeats each run's real once for every 2^shift of its values, into a padded array. All runs
     * but the last are multiples of that. */
    void (*spread)(const void *reals, rdl_runs runs, int shift, void *out);
    /* The index of the first NaN or infinity, of the kinds asked for, or -1. */
    int64_t (*find)(const void *values, rdl_dtype dtype, int64_t count, bool nan, bool infinity);

    /* With 32-bit lanes, the method is narrow, and false says that a value came near
     * overflow: the sums are then to be started again on 64-bit lanes. */
    bool (*accumulate)(const rdl_sum_block *block);
} rdl_value_kernels;

/* The scales of consecutive groups. All arrays are padded. */
typedef struct rdl_scale_batch {
    const rdl_scheme *scheme;
    rdl_dtype dtype;   /* Of the tensor. */
    int64_t real_size; /* Of `extremes` and `scaling`. */
    int64_t count;
    rdl_extremes extremes;
    rdl_scaling scaling; /* Shift 0. A NULL array is not written. May overlay `extremes`. */
    rdl_scaling outer;   /* With two levels: `scale` holds doubles. */
    void *codes, *zero_codes, *offset_codes;
    rdl_scaling outer_offsets; /* Like `outer`, if the offsets have a scale. */
} rdl_scale_batch;

typedef struct rdl_sums {
    double signal, noise, max_error;
    int64_t not_finite, flushed;
} rdl_sums;

/* Always on 64-bit lanes. */
typedef struct rdl_wide_kernels {
    /* Extremes to scaling and codes. Returns whether the scaling is ordinary. */
    bool (*compute_scales)(const rdl_scale_batch *batch);
    /* Extremes to what an outer level measures: held raw scales, 0 in place of NaN. */
    void (*raw_scales)(const rdl_scale_batch *batch, double *out);
    /* Codes to `scale` and `zero_point`. Returns the same. */
    bool (*decode_scales)(const rdl_scale_batch *batch);
    /* `scale` to the nearest codes. With two levels, the largest float32 takes the last code. */
    void (*encode_scales)(const rdl_scale_batch *batch);
    /* Codes to `divisor` too, for quantizing with scales that are given. That is never ordinary. */
    void (*given_scales)(const rdl_scale_batch *batch);

    /* Extremes to `addend`, `offset` and `offset_codes`, and to the magnitude in `above` that the
     * scale is then computed from. Returns whether the offsets leave the scaling ordinary. */
    bool (*compute_offsets)(const rdl_scale_batch *batch);
    /* Extremes to what the offsets' outer level measures. */
    void (*raw_offsets)(const rdl_scale_batch *batch, double *out);
    /* Codes to `addend` and `offset`. Returns the same. */
    bool (*decode_offsets)(const rdl_scale_batch *batch);
    /* `offset` to the nearest codes. */
    void (*encode_offsets)(const rdl_scale_batch *batch);

    /* Writes `count` codes of 1..31 bits from bit `position` of `bytes`. The bits below it in the
     * first byte stay, and those after the last code in its byte become zero. `codes` is padded,
     * and is overwritten. */
    void (*pack)(void *codes, int bits, int64_t count, uint8_t *bytes, int64_t position);
    /* The reverse, into a padded array. */
    void (*unpack)(const uint8_t *bytes, int64_t position, int bits, int64_t count, void *codes);
    /* The same for `pairs` bytes of two 4-bit codes, the first in the high half. Nothing is padded.
     */
    void (*pack_high_first)(const uint8_t *codes, int64_t pairs, uint8_t *bytes);
    void (*unpack_high_first)(const uint8_t *bytes, int64_t pairs, uint8_t *codes);

    /* Value i goes into partial sum i % 16, and those are added in order. */
    rdl_sums (*compare)(const void *reference, rdl_dtype reference_dtype, const void *other,
                        rdl_dtype other_dtype, int64_t count);
    /* Of the finite values, in the same order. */
    double (*squares)(const void *values, rdl_dtype dtype, int64_t count);
    /* Of all the values, in the same order. */
    double (*sum)(const void *values, rdl_dtype dtype, int64_t count);
    /* Adds each run's sum of (x - y)^2 to its entry of `errors`, which needs no padding. Value i of
     * a run goes into partial sum i % 8, and those are added in order. */
    void (*run_errors)(const void *x, const void *y, rdl_dtype dtype, rdl_runs runs,
                       double *errors);
} rdl_wide_kernels;

/* Consecutive values of a parameter. No dtype is float64. */
typedef struct rdl_update_span {
    const rdl_update *update;
    int64_t count;
    const void *weight, *gradient;
    void *moments[RDL_MOMENTS]; /* float32, updated in place; NULL if the rule keeps none. */
    void *target;               /* For the new weights. May equal `weight`. */
    rdl_dtype weight_dtype, gradient_dtype, target_dtype; /* The last is the first, or float32. */
    bool directions; /* Write nothing but the directions, to a float32 `target`. */
} rdl_update_span;

/* A saturating 8-bit element with a float32 scale. Either that is absmax and divides, and the
 * element reaches 1; or it is pow2_ceil, the element reaches 4, and scale_min is a normal power of
 * two up to 1. */
typedef struct rdl_fused_moment {
    const rdl_scheme *scheme;
    uint8_t *codes, *scales;
} rdl_fused_moment;

/* A step on packed moments, of at most RDL_MAX_STATE_GROUP values from the start of a group. Their
 * schemes have the same groups, and all round to nearest or all stochastically with 16 bits. */
typedef struct rdl_fused_span {
    rdl_update_span values;                /* Its `moments` are workspace for `count` values. */
    rdl_fused_moment moments[RDL_MOMENTS]; /* With a NULL scheme where the rule keeps none. */
    const uint32_t *random;                /* NULL to round to nearest. */
} rdl_fused_span;

/* Always on 32-bit lanes. */
typedef struct rdl_narrow_kernels {
    /* R for `count` values from `index`. Writes whole blocks to `buffer`, which has room for
     * count + 2 * RDL_RANDOM_BLOCK entries, and returns where in it the first value's R is.
     * Meanwhile it prefetches two bytes for each value from `fetch`, unless that is NULL. */
    const uint32_t *(*random)(uint64_t seed, uint64_t stream, uint64_t index, int64_t count,
                              int bits, uint32_t *buffer, const void *fetch);
    /* Adds `shift` to each R, modulo 2^bits. Both arrays are padded. */
    void (*shift_random)(const uint32_t *random, int64_t count, uint32_t shift, int bits,
                         uint32_t *out);
    rdl_digits (*digits)(const void *values, int64_t count);
    /* Returns how many values it skipped. */
    int64_t (*update)(const rdl_update_span *span);
    /* The same, or -1 with nothing written if the span needs the general kernels. */
    int64_t (*update_fused)(const rdl_fused_span *span);
    /* compute_scales and decode_scales for the usual schemes, whose scaling is then ordinary. False
     * says that the batch needs those kernels, and leaves what they read as it was. */
    bool (*short_compute)(const rdl_scale_batch *batch);
    bool (*short_decode)(const rdl_scale_batch *batch);
} rdl_narrow_kernels;

/* What the two translation units of a backend export. */
typedef struct rdl_kernels32 {
    rdl_value_kernels values;
    rdl_narrow_kernels only;
} rdl_kernels32;

typedef struct rdl_kernels64 {
    rdl_value_kernels values;
    rdl_wide_kernels only;
} rdl_kernels64;

typedef struct rdl_kernels {
    const rdl_kernels32 *narrow;
    const rdl_kernels64 *wide;
} rdl_kernels;

/* `backend` is usable on this machine. */
rdl_kernels rdl_kernels_for(rdl_backend backend);

/* Whether float32 lanes compute the scheme exactly. `codes` is false for round alone, without
 * a clip mask. */
bool rdl_fits_narrow_lanes(const rdl_scheme *scheme, bool codes);

/* The cheapest method that is exact for operands with these digits. */
rdl_sum_method rdl_sum_method_for(const rdl_scheme *const schemes[RDL_ROLES], rdl_digits a,
                                  rdl_digits b);

#endif

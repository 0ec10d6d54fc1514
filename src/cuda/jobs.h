/* What the host hands to the CUDA kernels. Each takes one of these structs by value. */
#ifndef RDL_CUDA_JOBS_H
#define RDL_CUDA_JOBS_H

#include "storage/plane.h"

/* A thread takes a *unit* of 8 consecutive values, whose codes fill whole bytes, and a block a
 * *tile* of units. */
enum {
    RDL_CUDA_THREADS = 256,
    RDL_CUDA_UNIT = 8,
    RDL_CUDA_TILE = RDL_CUDA_THREADS * RDL_CUDA_UNIT
};

/* In a search, a larger group takes a block, and a smaller one a thread. */
enum { RDL_CUDA_SMALL_GROUP = 4096 };

/* Every kernel, as X(name, the struct it takes). */
/* clang-format off */
#define RDL_CUDA_KERNELS(X) \
    X(step, rdl_cuda_step_job) \
    X(step_wide, rdl_cuda_step_job) \
    X(trust, rdl_cuda_step_job) \
    X(upload, rdl_cuda_upload) \
    X(find, rdl_cuda_job) \
    X(measure, rdl_cuda_job) \
    X(scales, rdl_cuda_scales) \
    X(offsets, rdl_cuda_offsets) \
    X(pack, rdl_cuda_pack) \
    X(errors, rdl_cuda_job) \
    X(errors_wide, rdl_cuda_job) \
    X(round_fused, rdl_cuda_job) \
    X(encode_fused, rdl_cuda_job) \
    X(decode_fused, rdl_cuda_job) \
    X(round_units, rdl_cuda_job) \
    X(encode_units, rdl_cuda_job) \
    X(decode_units, rdl_cuda_job) \
    X(round_values, rdl_cuda_job) \
    X(encode_values, rdl_cuda_job) \
    X(decode_values, rdl_cuda_job) \
    X(round_wide, rdl_cuda_job) \
    X(encode_wide, rdl_cuda_job) \
    X(decode_wide, rdl_cuda_job)
/* clang-format on */

/* As rdl_grouping. */
typedef struct rdl_cuda_groups {
    int64_t groups, width, length, runs_per_row, height, band, bands_per_matrix;
} rdl_cuda_groups;

/* A group's extremes: the bits of a magnitude over the complement of its place in the group, so
 * that the largest key is the first largest value. Under a rule with offsets they first have signs,
 * in the order of unsigned keys. Its scaling then takes the same memory. */
typedef union rdl_cuda_entry {
    struct {
        unsigned long long above, below;
    } keys;
    struct {
        double divisor, scale;
    } scaling;
} rdl_cuda_entry;

/* Room for a struct of src/kernels that the host has prepared, and that C cannot name here, as it
 * depends on the lanes. The kernel sets its pointers again. */
typedef struct rdl_cuda_constants {
    uint64_t words[98];
} rdl_cuda_constants;

/* A group under scale=mse: magnitudes, and the errors of two of them. */
typedef struct rdl_cuda_search {
    double centre, best, tried;
    double least, error;
} rdl_cuda_search;

typedef struct rdl_cuda_offset {
    double addend, offset;
} rdl_cuda_offset;

/* One level of scales. Codebooks are in the device's memory. */
typedef struct rdl_cuda_level {
    rdl_scheme scheme, format;
    rdl_cuda_groups grouping;
    rdl_cuda_constants state;      /* scale_state */
    rdl_plane scales, zero_points; /* To write, their codes fill whole bytes. */
    rdl_cuda_entry *entries;       /* The table, which fused kernels do without. */
    double *zeros;                 /* NULL if there are none, as are the next two. */
    rdl_cuda_offset *offsets;
    rdl_cuda_search *searches;
} rdl_cuda_level;

typedef struct rdl_cuda_job {
    rdl_cuda_level level;
    rdl_cuda_constants constants; /* span_constants */
    unsigned flags;               /* Of span_state. */
    double fixed[3];              /* A fixed scale's divisor, scale and zero point. */
    rdl_dtype dtype;
    int64_t count;
    int64_t width, units_per_row, units; /* Each row of this width starts a unit. */
    bool narrow, units_share_groups;
    int64_t block_groups; /* Fused: how many a block takes at once. */
    const char *source;
    char *target;
    rdl_plane codes;
    uint8_t *clipped;
    uint64_t seed, stream, offset;
    const uint64_t *seed_source;
    unsigned long long *refused; /* NULL, or all ones unless nothing is to be written. */
    bool refuse_nan, refuse_infinity;
} rdl_cuda_job;

typedef enum rdl_cuda_step {
    RDL_CUDA_RAW,
    RDL_CUDA_TRY,
    RDL_CUDA_COMPUTE,
    RDL_CUDA_DECODE
} rdl_cuda_step;

typedef struct rdl_cuda_scales {
    rdl_cuda_level level;
    rdl_cuda_step step;
    double factor; /* Of a trial; the first one's is 1. */
    bool begins_stage;
    bool is_outer; /* Its keys are the bits of doubles. */
    rdl_cuda_groups outer_grouping;
    rdl_cuda_entry *outer; /* NULL unless the level is the inner of two. */
    const unsigned long long *refused;
} rdl_cuda_scales;

/* Decodes the offsets, or computes them and leaves in `entries` what the scales are computed from.
 */
typedef struct rdl_cuda_offsets {
    rdl_scheme scheme, format;
    rdl_dtype dtype;
    bool decoding;
    int64_t groups;
    rdl_plane plane;
    rdl_cuda_entry *entries;
    rdl_cuda_offset *offsets;
    const unsigned long long *refused;
} rdl_cuda_offsets;

typedef struct rdl_cuda_pack {
    const uint32_t *codes;
    rdl_plane plane;
    const unsigned long long *refused;
} rdl_cuda_pack;

/* Small tables travel as arguments, which a captured graph keeps. */
typedef struct rdl_cuda_upload {
    uint32_t *target;
    int64_t count;
    uint32_t words[1000];
} rdl_cuda_upload;

/* prepare_32.c and prepare_64.c. `span` has its scheme, dtype and scaling; returns the flags. */
unsigned rdl_cuda_prepare_span32(const rdl_span *span, bool decoding, rdl_cuda_constants *out);
unsigned rdl_cuda_prepare_span64(const rdl_span *span, bool decoding, rdl_cuda_constants *out);
void rdl_cuda_prepare_scales(const rdl_scheme *scheme, rdl_dtype dtype, rdl_cuda_constants *out);

#endif

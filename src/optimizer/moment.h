/* One stored moment of a parameter, read and written back a span at a time. */
#ifndef RDL_OPTIMIZER_MOMENT_H
#define RDL_OPTIMIZER_MOMENT_H

#include "format/update.h"
#include "quantize/scale_table.h"

/* Points into itself, so it is never copied. */
typedef struct rdl_stored_moment {
    rdl_scheme scheme; /* The caller's, made to saturate. */
    rdl_storage storage;
    rdl_setup setup;
    bool in_place; /* The codes are float32 numbers. */
    bool keep_positive;
} rdl_stored_moment;

/* A worker's workspace for one span. */
typedef struct rdl_moment_workspace {
    _Alignas(64) double arrays[3][RDL_BATCH + RDL_PADDING];
    rdl_code_buffer codes;
    rdl_spread_buffer spread;
} rdl_moment_workspace;

const char *rdl_moment_name(rdl_moment moment);

/* Checks the storage of a moment of `count` values. */
rdl_status rdl_moment_open(const rdl_team *team, rdl_moment moment, const rdl_quantized *quantized,
                           int64_t count, rdl_stored_moment *stored);

/* Whether the scheme can hold the moment; see docs/reference/update-rules.md. */
rdl_status rdl_moment_check_scheme(rdl_moment moment, const rdl_scheme *scheme);

/* Whether the moments that are kept are as rdl_fused_span asks. */
bool rdl_moments_fuse(const rdl_stored_moment moments[RDL_MOMENTS], const bool kept[RDL_MOMENTS]);
rdl_fused_moment rdl_moment_fused_at(const rdl_stored_moment *stored, int64_t begin);

/* Values [begin, begin + count), where `begin` is a multiple of RDL_SPAN and `count` at most that.
 * Returns where they are as float32: in place, or in `buffer`. */
void *rdl_moment_read(const rdl_stored_moment *stored, int64_t begin, int64_t count, float *buffer,
                      rdl_moment_workspace *workspace);

/* Stores what rdl_moment_read() returned, prefetching as many bytes from `next`. */
void rdl_moment_write(const rdl_stored_moment *stored, int64_t begin, int64_t count,
                      const void *values, const uint32_t *random, const void *next,
                      rdl_moment_workspace *workspace);

#endif

/* Takes a worker's share of a tensor through its staging buffer, in an order that suits the
 * strides. */
#ifndef RDL_QUANTIZE_WALK_H
#define RDL_QUANTIZE_WALK_H

#include "quantize/setup.h"

/* Values [begin, end) in dense memory. A side that the walk lacks is NULL. */
typedef struct rdl_slice {
    int64_t begin, end;
    const char *source;
    char *target;
    const uint32_t *random; /* Padded; NULL if the visit is to draw its own. */
    int64_t lookahead;      /* Bytes to a later slice's source; 0 if that follows this one's. */
} rdl_slice;

typedef struct rdl_walk {
    const rdl_setup *setup;
    const rdl_view *x, *out; /* Either may be NULL. */
    bool whole_groups; /* Groups are runs that fit a staging buffer, and no slice may cut one. */
    bool in_order;     /* Slices must come in row-major order. */
    void (*visit)(const void *job, const rdl_slice *slice);
    const void *job;
} rdl_walk;

/* Visits each of values [begin, end) once. Slices out of order share no byte of a plane. */
void rdl_walk_range(const rdl_walk *walk, int worker, int64_t begin, int64_t end);

#endif

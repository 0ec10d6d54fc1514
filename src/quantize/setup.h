/* A scheme applied to one tensor: its groups, its kernels, and where its scales are stored. */
#ifndef RDL_QUANTIZE_SETUP_H
#define RDL_QUANTIZE_SETUP_H

#include "storage/storage.h"
#include "tensor/grouping.h"
#include "tensor/team.h"

typedef struct rdl_setup {
    const rdl_team *team;
    const rdl_scheme *scheme;
    rdl_dtype dtype;
    const rdl_value_kernels *values;
    const rdl_wide_kernels *wide;
    const rdl_plane *codes, *scales, *zero_points, *offsets,
        *outer_scales; /* NULL if not stored. */
    bool given_scales; /* Quantizing reads those planes, and writes only the codes. */
    rdl_grouping grouping;
} rdl_setup;

/* `storage` is NULL for round. */
rdl_status rdl_setup_make(const rdl_team *team, const rdl_scheme *scheme, rdl_dtype dtype,
                          rdl_shape shape, int64_t count, const rdl_storage *storage,
                          rdl_setup *setup);

/* Sets `values`; `codes` is as for rdl_fits_narrow_lanes(). */
void rdl_setup_choose_lanes(rdl_setup *setup, bool codes);

/* The second level: the scale_format, applied to the raw scales as a float64 tensor. */
rdl_status rdl_setup_outer(const rdl_setup *setup, rdl_setup *outer);

#endif

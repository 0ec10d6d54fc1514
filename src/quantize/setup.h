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
    /* Each is NULL if it is not stored. */
    const rdl_plane *codes, *scales, *zero_points, *offsets, *outer_scales, *outer_offsets;
    bool given_scales; /* Quantizing reads those planes, and writes only the codes. */
    rdl_grouping grouping;
} rdl_setup;

/* `storage` is NULL for round. */
rdl_status rdl_setup_make(const rdl_team *team, const rdl_scheme *scheme, rdl_dtype dtype,
                          rdl_shape shape, int64_t count, const rdl_storage *storage,
                          rdl_setup *setup);

/* Sets `values`; `codes` is as for rdl_fits_narrow_lanes(). */
void rdl_setup_choose_lanes(rdl_setup *setup, bool codes);

/* Whether the codes before and from value `index` can be stored in any order, or at once. */
bool rdl_setup_splits_at_value(const rdl_setup *setup, int64_t index);

/* The same for everything that is stored of the groups before and from `group`, which are runs. */
bool rdl_setup_splits_at_group(const rdl_setup *setup, int64_t group);

/* The level of an outer `part`: the scale_format applied to the raw scales as a float64 tensor, or
 * the offset_format to the offsets. */
rdl_status rdl_setup_outer(const rdl_setup *setup, rdl_part part, rdl_setup *outer);

#endif

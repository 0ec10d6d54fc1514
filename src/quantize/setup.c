#include "quantize/setup.h"

static const rdl_plane *stored(const rdl_storage *storage, rdl_part part) {
    return storage && storage->planes[part].bits > 0 ? &storage->planes[part] : NULL;
}

void rdl_setup_choose_lanes(rdl_setup *setup, bool codes) {
    const rdl_kernels *kernels = &setup->team->kernels;
    const bool narrow = setup->dtype != RDL_FLOAT64 && rdl_fits_narrow_lanes(setup->scheme, codes);
    setup->values = narrow ? &kernels->narrow->values : &kernels->wide->values;
}

rdl_status rdl_setup_make(const rdl_team *team, const rdl_scheme *scheme, rdl_dtype dtype,
                          rdl_shape shape, int64_t count, const rdl_storage *storage,
                          rdl_setup *setup) {
    setup->team = team;
    setup->scheme = scheme;
    setup->dtype = dtype;
    rdl_setup_choose_lanes(setup, storage != NULL);
    setup->wide = &team->kernels.wide->only;
    setup->codes = stored(storage, RDL_PART_CODES);
    setup->scales = stored(storage, RDL_PART_SCALES);
    setup->zero_points = stored(storage, RDL_PART_ZERO_POINTS);
    setup->offsets = stored(storage, RDL_PART_OFFSETS);
    setup->outer_scales = stored(storage, RDL_PART_OUTER_SCALES);
    setup->outer_offsets = stored(storage, RDL_PART_OUTER_OFFSETS);
    setup->given_scales = false;
    return rdl_grouping_make(scheme, shape, count, &setup->grouping);
}

/* Readers could share a byte, but not a block; one rule serves both. */
static bool splits(const rdl_plane *plane, int64_t index) {
    return !plane || index == plane->count || rdl_plane_can_split(plane, index);
}

bool rdl_setup_splits_at_value(const rdl_setup *setup, int64_t index) {
    return splits(setup->codes, index);
}

bool rdl_setup_splits_at_group(const rdl_setup *setup, int64_t group) {
    return splits(setup->scales, group) && splits(setup->zero_points, group) &&
           splits(setup->offsets, group) &&
           splits(setup->codes, rdl_group_start(&setup->grouping, group));
}

rdl_status rdl_setup_outer(const rdl_setup *setup, rdl_part part, rdl_setup *outer) {
    const bool offsets = part == RDL_PART_OUTER_OFFSETS;
    const rdl_status status = rdl_setup_make(
        setup->team, offsets ? setup->scheme->offset_format : setup->scheme->scale_format,
        RDL_FLOAT64, rdl_grouping_scale_shape(&setup->grouping), setup->grouping.groups, NULL,
        outer);
    outer->scales = offsets ? setup->outer_offsets : setup->outer_scales;
    return status;
}

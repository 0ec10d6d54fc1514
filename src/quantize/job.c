#include "quantize/job.h"

static const rdl_plane *stored(const rdl_storage *storage, rdl_part part) {
    return storage && storage->planes[part].bits > 0 ? &storage->planes[part] : NULL;
}

void rdl_plan_choose_lanes(rdl_plan *plan, bool codes) {
    const rdl_kernels *kernels = &plan->team->kernels;
    const bool narrow = plan->dtype != RDL_FLOAT64 && rdl_fits_narrow_lanes(plan->scheme, codes);
    plan->values = narrow ? &kernels->narrow->values : &kernels->wide->values;
}

rdl_status rdl_plan_make(const rdl_team *team, const rdl_scheme *scheme, rdl_dtype dtype,
                         rdl_shape shape, int64_t count, const rdl_storage *storage,
                         rdl_plan *plan) {
    plan->team = team;
    plan->scheme = scheme;
    plan->dtype = dtype;
    rdl_plan_choose_lanes(plan, storage != NULL);
    plan->wide = &team->kernels.wide->only;
    plan->codes = stored(storage, RDL_PART_CODES);
    plan->scales = stored(storage, RDL_PART_SCALES);
    plan->zero_points = stored(storage, RDL_PART_ZERO_POINTS);
    plan->offsets = stored(storage, RDL_PART_OFFSETS);
    plan->given_scales = false;
    plan->outer_scales = stored(storage, RDL_PART_OUTER_SCALES);
    return rdl_grouping_make(scheme, shape, count, &plan->grouping);
}

rdl_status rdl_plan_outer(const rdl_plan *plan, rdl_plan *outer) {
    const rdl_status status = rdl_plan_make(plan->team, plan->scheme->scale_format, RDL_FLOAT64,
                                            rdl_grouping_scale_shape(&plan->grouping),
                                            plan->grouping.groups, NULL, outer);
    outer->scales = plan->outer_scales;
    return status;
}

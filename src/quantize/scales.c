/* A nested scheme fills its outer table by the same functions, so they recurse once. */
#include "quantize/scales.h"

#include <stdlib.h>
#include <string.h>

#include "quantize/extremes.h"
#include "quantize/search.h"

rdl_scale_batch rdl_scale_batch_of(const rdl_plan *plan, const rdl_table *table, int64_t first,
                                   int64_t count, const rdl_outer_level *outer,
                                   rdl_spread_buffer *buffer) {
    rdl_scale_batch batch = {.scheme = plan->scheme,
                             .dtype = plan->dtype,
                             .real_size = plan->values->real_size,
                             .count = count,
                             .scaling = rdl_table_from(plan, table, first)};
    if (outer) {
        batch.outer = rdl_scaling_for(&outer->plan, &outer->table, first, first + count, buffer);
    }
    return batch;
}

static bool compute_offsets(const rdl_plan *plan, rdl_scale_batch batch, int64_t first) {
    rdl_code_buffer codes;
    batch.offset_codes = codes.codes;
    const bool ordinary = plan->wide->compute_offsets(&batch);
    if (plan->offsets) rdl_plane_write(plan->wide, plan->offsets, first, batch.count, &codes);
    return ordinary;
}

static bool compute_scales(const rdl_plan *plan, rdl_scale_batch batch, int64_t first) {
    rdl_code_buffer codes, zero_codes;
    batch.codes = codes.codes;
    batch.zero_codes = zero_codes.codes;
    const bool ordinary = plan->team->kernels.narrow->only.short_compute(&batch) ||
                          plan->wide->compute_scales(&batch);
    if (plan->scales) rdl_plane_write(plan->wide, plan->scales, first, batch.count, &codes);
    if (plan->zero_points) {
        rdl_plane_write(plan->wide, plan->zero_points, first, batch.count, &zero_codes);
    }
    return ordinary;
}

bool rdl_scales_compute(const rdl_plan *plan, rdl_scale_batch batch, int64_t first) {
    const bool offsets = !plan->scheme->offset_format || compute_offsets(plan, batch, first);
    return compute_scales(plan, batch, first) && offsets;
}

bool rdl_scales_decode(const rdl_plan *plan, rdl_scale_batch batch, int64_t first) {
    rdl_code_buffer codes, zero_codes;
    batch.codes = batch.offset_codes = codes.codes;
    batch.zero_codes = zero_codes.codes;
    bool ordinary = true;
    if (plan->offsets) {
        rdl_plane_read(plan->wide, plan->offsets, first, batch.count, &codes);
        ordinary = plan->wide->decode_offsets(&batch);
    }
    rdl_plane_read(plan->wide, plan->scales, first, batch.count, &codes);
    if (plan->zero_points) {
        rdl_plane_read(plan->wide, plan->zero_points, first, batch.count, &zero_codes);
    }
    if (batch.scaling.divisor) {
        plan->wide->given_scales(&batch);
        return false;
    }
    return (plan->team->kernels.narrow->only.short_decode(&batch) ||
            plan->wide->decode_scales(&batch)) &&
           ordinary;
}

static void set_real(const rdl_plan *plan, double *slot, double value) {
    const float single = (float)value;
    *slot = value;
    if (plan->values->real_size == sizeof single) memcpy(slot, &single, sizeof single);
}

void rdl_table_fix(const rdl_plan *plan, double entries[3], rdl_table *table) {
    const rdl_scheme *scheme = plan->scheme;
    double divisor = scheme->fixed_scale;
    if (scheme->reciprocal) {
        divisor = 1 / divisor;
        if (plan->dtype != RDL_FLOAT64) divisor = divisor < FLT_MAX ? (float)divisor : FLT_MAX;
    }
    set_real(plan, &entries[0], divisor);
    set_real(plan, &entries[1], scheme->fixed_scale);
    set_real(plan, &entries[2], (double)scheme->fixed_zero_point);
    table->scaling = (rdl_scaling){.divisor = &entries[0],
                                   .scale = &entries[1],
                                   .zero_point = scheme->fixed_zero_point ? &entries[2] : NULL};
}

/* Folding long rows would lose the order that signed_max needs. */
static int64_t repeats_of(const rdl_plan *plan) {
    return rdl_rule_has(plan->scheme->scale, RDL_RULE_FIRST_LARGEST)
               ? 1
               : rdl_grouping_repeats(&plan->grouping);
}

static const rdl_plan *widen(const rdl_plan *plan, rdl_plan *wide) {
    const int64_t repeats = repeats_of(plan);
    if (repeats == 1) return plan;
    *wide = *plan;
    rdl_grouping_widen(&wide->grouping, repeats);
    return wide;
}

const rdl_plan *rdl_table_widen(const rdl_plan *plan, const rdl_table *table, rdl_plan *wide) {
    if (!table->memory || widen(plan, wide) == plan) return plan;
    const int64_t groups = plan->grouping.groups;
    rdl_scaling scaling = table->scaling;
    for (int i = 0; i < RDL_SCALING_ARRAYS; i++) {
        void *array = *rdl_scaling_array(&scaling, i);
        for (int64_t first = groups; array && first < wide->grouping.groups; first += groups) {
            memcpy(rdl_reals_from(plan, array, first), array,
                   (size_t)(groups * plan->values->real_size));
        }
    }
    return wide;
}

/* `out` has room for the groups of the widened plan. */
static rdl_status measure_widened(const rdl_plan *plan, const rdl_view *x, rdl_extremes out) {
    rdl_plan room;
    const rdl_plan *wide = widen(plan, &room);
    const rdl_status status = rdl_extremes_measure(wide, x, out);
    const int64_t groups = plan->grouping.groups;
    for (int64_t first = groups; first < wide->grouping.groups; first += groups)
        plan->values->merge(plan->scheme->scale, out, rdl_extremes_from(plan, out, first), groups);
    return status;
}

static rdl_status allocate_table(const rdl_plan *plan, bool quotients, bool products,
                                 rdl_table *table) {
    const rdl_scheme *scheme = plan->scheme;
    const int arrays = (quotients + products) * (scheme->offset_format ? 2 : 1) +
                       rdl_scheme_stores_zero_points(scheme);
    const int64_t groups = plan->grouping.groups * repeats_of(plan);
    const int64_t entries = rdl_ceil_div(groups, RDL_PADDING) * RDL_PADDING;
    const int64_t size = plan->values->real_size;
    const rdl_status status = rdl_allocate(arrays * entries + RDL_PADDING, size, &table->memory);
    if (status == RDL_OK)
        table->scaling = rdl_scaling_in(scheme, quotients, products, table->memory, entries * size);
    return status;
}

typedef enum table_step { STEP_OFFSETS, STEP_RAW, STEP_COMPUTE, STEP_DECODE } table_step;

/* One pass over all groups. */
typedef struct table_job {
    const rdl_plan *plan;
    const rdl_table *table;
    const rdl_outer_level *outer;
    rdl_extremes extremes;
    double *raw;
    table_step step;
    int workers;
    _Atomic bool unusual;
} table_job;

static void table_worker(void *argument, int worker) {
    table_job *job = argument;
    const rdl_plan *plan = job->plan;
    const int64_t groups = plan->grouping.groups;
    const int64_t end = rdl_share_start(groups, RDL_BATCH, worker + 1, job->workers);
    rdl_spread_buffer buffer;
    for (int64_t first = rdl_share_start(groups, RDL_BATCH, worker, job->workers); first < end;
         first += RDL_BATCH) {
        rdl_scale_batch batch = rdl_scale_batch_of(
            plan, job->table, first, rdl_min(RDL_BATCH, end - first), job->outer, &buffer);
        batch.extremes = rdl_extremes_from(plan, job->extremes, first);
        if (job->step == STEP_RAW) {
            plan->wide->raw_scales(&batch, job->raw + first);
            continue;
        }
        const bool ordinary = job->step == STEP_DECODE    ? rdl_scales_decode(plan, batch, first)
                              : job->step == STEP_OFFSETS ? compute_offsets(plan, batch, first)
                                                          : compute_scales(plan, batch, first);
        if (!ordinary) job->unusual = true;
    }
}

static void run_step(table_job *job, table_step step) {
    enum { GRAIN = 16 * RDL_BATCH };
    const rdl_team *team = job->plan->team;
    job->step = step;
    job->workers = (int)rdl_min(team->workers, 1 + job->plan->grouping.groups / GRAIN);
    rdl_executor_run(&team->executor, job->workers, table_worker, job);
}

static rdl_status compute_from_raw(const rdl_plan *plan, double *raw, rdl_table *table) {
    const rdl_tensor tensor = {raw, RDL_FLOAT64, 1, &plan->grouping.count, NULL};
    rdl_view view;
    const rdl_status status = rdl_view_input("the scales", &tensor, &view);
    return status == RDL_OK ? rdl_table_compute(plan, &view, table) : status;
}

/* A raw scale grows with its group's magnitude, so a single outer scale needs only the largest.
 * Gives 0 if that does not settle it, as when a group is not finite. */
static double largest_raw(const table_job *job) {
    const rdl_plan *plan = job->plan;
    const int64_t groups = plan->grouping.groups;
    if (rdl_rule_has(plan->scheme->scale, RDL_RULE_SIGNS) || groups == 0) return 0;
    double largest[1 + RDL_PADDING], raw[1 + RDL_PADDING];
    rdl_scale_batch batch = rdl_scale_batch_of(plan, job->table, 0, 1, NULL, NULL);
    batch.extremes.above = largest;
    plan->values->measure(RDL_SCALE_ABSMAX, job->extremes.above,
                          batch.real_size == 4 ? RDL_FLOAT32 : RDL_FLOAT64,
                          (rdl_runs){groups, groups, groups, groups, groups}, batch.extremes);
    plan->wide->raw_scales(&batch, raw);
    return raw[0];
}

static rdl_status compute_outer_level(table_job *job, rdl_outer_level *outer) {
    rdl_status status = rdl_plan_outer(job->plan, &outer->plan);
    if (status != RDL_OK) return status;
    double largest = outer->plan.grouping.groups == 1 ? largest_raw(job) : 0;
    if (largest > 0) {
        rdl_plan of_one = outer->plan;
        of_one.grouping.count = 1;
        return compute_from_raw(&of_one, &largest, &outer->table);
    }
    void *raw = NULL;
    status = rdl_allocate(job->plan->grouping.groups + RDL_PADDING, sizeof(double), &raw);
    if (status != RDL_OK) return status;
    job->raw = raw;
    run_step(job, STEP_RAW);
    status = compute_from_raw(&outer->plan, raw, &outer->table);
    free(raw);
    return status;
}

rdl_status rdl_table_compute(const rdl_plan *plan, const rdl_view *x, rdl_table *table) {
    *table = (rdl_table){0};
    if (plan->scheme->scale == RDL_SCALE_FIXED) rdl_table_fix(plan, table->fixed, table);
    if (!rdl_scale_is_computed(plan->scheme)) return RDL_OK;

    const rdl_scale_rule rule = plan->scheme->scale;
    rdl_status status =
        allocate_table(plan, true, !plan->codes || rdl_rule_has(rule, RDL_RULE_SIGNS), table);
    if (status != RDL_OK) return status;
    table_job job = {.plan = plan, .table = table, .extremes = rdl_extremes_over(table->scaling)};
    if (!rdl_rule_measures_below(rule)) job.extremes.below = NULL;
    status = measure_widened(plan, x, job.extremes);

    rdl_outer_level outer;
    outer.table.memory = NULL;
    if (status == RDL_OK && plan->scheme->offset_format) run_step(&job, STEP_OFFSETS);
    if (status == RDL_OK && rdl_scale_is_nested(plan->scheme)) {
        status = compute_outer_level(&job, &outer);
        job.outer = &outer;
    }
    if (status == RDL_OK && rdl_rule_has(plan->scheme->scale, RDL_RULE_SEARCH)) {
        rdl_search_scales(plan, x, job.outer, job.extremes.above);
    }
    if (status == RDL_OK) run_step(&job, STEP_COMPUTE);
    table->scaling.ordinary = !job.unusual;
    free(outer.table.memory);
    return status;
}

rdl_status rdl_outer_level_decode(const rdl_plan *plan, rdl_outer_level *outer) {
    outer->table.memory = NULL;
    const rdl_status status = rdl_plan_outer(plan, &outer->plan);
    return status == RDL_OK ? rdl_table_decode(&outer->plan, &outer->table) : status;
}

rdl_status rdl_table_decode(const rdl_plan *plan, rdl_table *table) {
    *table = (rdl_table){0};
    if (plan->scheme->scale == RDL_SCALE_FIXED) rdl_table_fix(plan, table->fixed, table);
    if (!rdl_scale_is_computed(plan->scheme)) return RDL_OK;

    table_job job = {.plan = plan, .table = table};
    rdl_outer_level outer;
    outer.table.memory = NULL;
    rdl_status status = allocate_table(plan, plan->given_scales, !plan->given_scales, table);
    if (status == RDL_OK && rdl_scale_is_nested(plan->scheme)) {
        status = rdl_outer_level_decode(plan, &outer);
        job.outer = &outer;
    }
    if (status == RDL_OK) run_step(&job, STEP_DECODE);
    table->scaling.ordinary = !job.unusual;
    free(outer.table.memory);
    return status;
}

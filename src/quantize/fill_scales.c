/* A nested scheme fills its outer table by the same functions, so they recurse once. */
#include "quantize/fill_scales.h"

#include <stdlib.h>
#include <string.h>

#include "quantize/extremes.h"
#include "quantize/search.h"

rdl_scale_batch rdl_scale_batch_of(const rdl_setup *setup, const rdl_scale_table *table,
                                   int64_t first, int64_t count, const rdl_outer_level *outer,
                                   rdl_spread_buffer *buffer) {
    rdl_scale_batch batch = {.scheme = setup->scheme,
                             .dtype = setup->dtype,
                             .real_size = setup->values->real_size,
                             .count = count,
                             .scaling = rdl_scale_table_from(setup, table, first)};
    if (outer) {
        batch.outer = rdl_scaling_for(&outer->setup, &outer->table, first, first + count, buffer);
    }
    return batch;
}

/* Stores their codes unless `plane` is NULL. */
static bool compute_offsets(const rdl_setup *setup, rdl_scale_batch batch, const rdl_plane *plane,
                            int64_t first) {
    rdl_code_buffer codes;
    batch.offset_codes = codes.codes;
    const bool ordinary = setup->wide->compute_offsets(&batch);
    if (plane) rdl_plane_write(setup->wide, plane, first, batch.count, &codes);
    return ordinary;
}

static void store_offsets(const rdl_setup *setup, rdl_scale_batch batch, int64_t first) {
    rdl_code_buffer codes;
    batch.offset_codes = codes.codes;
    setup->wide->encode_offsets(&batch);
    rdl_plane_write(setup->wide, setup->offsets, first, batch.count, &codes);
}

static bool compute_scales(const rdl_setup *setup, rdl_scale_batch batch, int64_t first) {
    rdl_code_buffer codes, zero_codes;
    batch.codes = codes.codes;
    batch.zero_codes = zero_codes.codes;
    const bool ordinary = setup->team->kernels.narrow->only.short_compute(&batch) ||
                          setup->wide->compute_scales(&batch);
    if (setup->scales) rdl_plane_write(setup->wide, setup->scales, first, batch.count, &codes);
    if (setup->zero_points) {
        rdl_plane_write(setup->wide, setup->zero_points, first, batch.count, &zero_codes);
    }
    return ordinary;
}

bool rdl_scales_compute(const rdl_setup *setup, rdl_scale_batch batch, int64_t first) {
    const bool offsets =
        !setup->scheme->offset_format || compute_offsets(setup, batch, setup->offsets, first);
    return compute_scales(setup, batch, first) && offsets;
}

bool rdl_scales_decode(const rdl_setup *setup, rdl_scale_batch batch, int64_t first) {
    rdl_code_buffer codes, zero_codes;
    batch.codes = batch.offset_codes = codes.codes;
    batch.zero_codes = zero_codes.codes;
    bool ordinary = true;
    if (setup->offsets) {
        rdl_plane_read(setup->wide, setup->offsets, first, batch.count, &codes);
        ordinary = setup->wide->decode_offsets(&batch);
    }
    rdl_plane_read(setup->wide, setup->scales, first, batch.count, &codes);
    if (setup->zero_points) {
        rdl_plane_read(setup->wide, setup->zero_points, first, batch.count, &zero_codes);
    }
    if (batch.scaling.divisor) {
        setup->wide->given_scales(&batch);
        return false;
    }
    return (setup->team->kernels.narrow->only.short_decode(&batch) ||
            setup->wide->decode_scales(&batch)) &&
           ordinary;
}

static void set_real(const rdl_setup *setup, double *slot, double value) {
    const float single = (float)value;
    *slot = value;
    if (setup->values->real_size == sizeof single) memcpy(slot, &single, sizeof single);
}

void rdl_scale_table_fix(const rdl_setup *setup, double entries[3], rdl_scale_table *table) {
    const rdl_scheme *scheme = setup->scheme;
    double divisor = scheme->fixed_scale;
    if (scheme->reciprocal) {
        divisor = 1 / divisor;
        if (setup->dtype != RDL_FLOAT64) divisor = divisor < FLT_MAX ? (float)divisor : FLT_MAX;
    }
    set_real(setup, &entries[0], divisor);
    set_real(setup, &entries[1], scheme->fixed_scale);
    set_real(setup, &entries[2], (double)scheme->fixed_zero_point);
    table->scaling = (rdl_scaling){.divisor = &entries[0],
                                   .scale = &entries[1],
                                   .zero_point = scheme->fixed_zero_point ? &entries[2] : NULL};
}

/* Folding long rows would lose the order that signed_max needs. */
static int64_t repeats_of(const rdl_setup *setup) {
    return rdl_rule_has(setup->scheme->scale, RDL_RULE_FIRST_LARGEST)
               ? 1
               : rdl_grouping_repeats(&setup->grouping);
}

static const rdl_setup *widen(const rdl_setup *setup, rdl_setup *wide) {
    const int64_t repeats = repeats_of(setup);
    if (repeats == 1) return setup;
    *wide = *setup;
    rdl_grouping_widen(&wide->grouping, repeats);
    return wide;
}

const rdl_setup *rdl_scale_table_widen(const rdl_setup *setup, const rdl_scale_table *table,
                                       rdl_setup *wide) {
    if (!table->memory || widen(setup, wide) == setup) return setup;
    const int64_t groups = setup->grouping.groups;
    rdl_scaling scaling = table->scaling;
    for (int i = 0; i < RDL_SCALING_ARRAYS; i++) {
        void *array = *rdl_scaling_array(&scaling, i);
        for (int64_t first = groups; array && first < wide->grouping.groups; first += groups) {
            memcpy(rdl_reals_from(setup, array, first), array,
                   (size_t)(groups * setup->values->real_size));
        }
    }
    return wide;
}

/* `out` has room for the groups of the widened setup. */
static rdl_status measure_widened(const rdl_setup *setup, const rdl_view *x, rdl_extremes out) {
    rdl_setup room;
    const rdl_setup *wide = widen(setup, &room);
    const rdl_status status = rdl_extremes_measure(wide, x, out);
    const int64_t groups = setup->grouping.groups;
    for (int64_t first = groups; first < wide->grouping.groups; first += groups)
        setup->values->merge(setup->scheme->scale, out, rdl_extremes_from(setup, out, first),
                             groups);
    return status;
}

static rdl_status allocate_table(const rdl_setup *setup, bool encodes, bool decodes,
                                 rdl_scale_table *table) {
    const rdl_scheme *scheme = setup->scheme;
    const int arrays = (encodes + decodes) * (scheme->offset_format ? 2 : 1) +
                       rdl_scheme_stores_zero_points(scheme);
    const int64_t groups = setup->grouping.groups * repeats_of(setup);
    const int64_t entries = rdl_ceil_div(groups, RDL_PADDING) * RDL_PADDING;
    const int64_t size = setup->values->real_size;
    const rdl_status status = rdl_allocate(arrays * entries + RDL_PADDING, size, &table->memory);
    if (status == RDL_OK)
        table->scaling = rdl_scaling_in(scheme, encodes, decodes, table->memory, entries * size);
    return status;
}

typedef enum table_step { STEP_OFFSETS, STEP_RAW, STEP_COMPUTE, STEP_DECODE } table_step;

/* One pass over all groups. */
typedef struct table_job {
    const rdl_setup *setup;
    const rdl_scale_table *table;
    const rdl_outer_level *outer;
    rdl_extremes extremes;
    double *raw;
    table_step step;
    int workers;
    _Atomic bool unusual;
} table_job;

/* Returns whether the scaling stays ordinary. An outer level may yet fail to allocate after the
 * offsets are computed, so they are stored only with the scales. */
static bool run_batch(const table_job *job, rdl_scale_batch batch, int64_t first) {
    const rdl_setup *setup = job->setup;
    switch (job->step) {
    case STEP_OFFSETS: return compute_offsets(setup, batch, NULL, first);
    case STEP_RAW: setup->wide->raw_scales(&batch, job->raw + first); break;
    case STEP_COMPUTE:
        if (setup->offsets) store_offsets(setup, batch, first);
        return compute_scales(setup, batch, first);
    case STEP_DECODE: return rdl_scales_decode(setup, batch, first);
    }
    return true;
}

static void table_worker(void *argument, int worker) {
    table_job *job = argument;
    const rdl_setup *setup = job->setup;
    const int64_t groups = setup->grouping.groups;
    const int64_t end = rdl_share_start(groups, RDL_BATCH, worker + 1, job->workers);
    rdl_spread_buffer buffer;
    for (int64_t first = rdl_share_start(groups, RDL_BATCH, worker, job->workers); first < end;
         first += RDL_BATCH) {
        rdl_scale_batch batch = rdl_scale_batch_of(
            setup, job->table, first, rdl_min(RDL_BATCH, end - first), job->outer, &buffer);
        batch.extremes = rdl_extremes_from(setup, job->extremes, first);
        if (!run_batch(job, batch, first)) job->unusual = true;
    }
}

static void run_step(table_job *job, table_step step) {
    enum { GRAIN = 16 * RDL_BATCH };
    const rdl_team *team = job->setup->team;
    job->step = step;
    job->workers = (int)rdl_min(team->workers, 1 + job->setup->grouping.groups / GRAIN);
    rdl_executor_run(&team->executor, job->workers, table_worker, job);
}

static rdl_status compute_from_raw(const rdl_setup *setup, double *raw, rdl_scale_table *table) {
    const rdl_tensor tensor = {raw, RDL_FLOAT64, 1, &setup->grouping.count, NULL};
    rdl_view view;
    const rdl_status status = rdl_view_input("the scales", &tensor, &view);
    return status == RDL_OK ? rdl_scale_table_compute(setup, &view, table) : status;
}

/* A raw scale grows with its group's magnitude, so a single outer scale needs only the largest.
 * Gives 0 if that does not settle it, as when a group is not finite. */
static double largest_raw(const table_job *job) {
    const rdl_setup *setup = job->setup;
    const int64_t groups = setup->grouping.groups;
    if (rdl_rule_has(setup->scheme->scale, RDL_RULE_SIGNS) || groups == 0) return 0;
    double largest[1 + RDL_PADDING], raw[1 + RDL_PADDING];
    rdl_scale_batch batch = rdl_scale_batch_of(setup, job->table, 0, 1, NULL, NULL);
    batch.extremes.above = largest;
    setup->values->measure(
        RDL_SCALE_ABSMAX, job->extremes.above, batch.real_size == 4 ? RDL_FLOAT32 : RDL_FLOAT64,
        (rdl_runs){groups, groups, groups, groups, groups}, false, batch.extremes);
    setup->wide->raw_scales(&batch, raw);
    return raw[0];
}

static rdl_status compute_outer_level(table_job *job, rdl_outer_level *outer) {
    rdl_status status = rdl_setup_outer(job->setup, &outer->setup);
    if (status != RDL_OK) return status;
    double largest = outer->setup.grouping.groups == 1 ? largest_raw(job) : 0;
    if (largest > 0) {
        rdl_setup of_one = outer->setup;
        of_one.grouping.count = 1;
        return compute_from_raw(&of_one, &largest, &outer->table);
    }
    void *raw = NULL;
    status = rdl_allocate(job->setup->grouping.groups + RDL_PADDING, sizeof(double), &raw);
    if (status != RDL_OK) return status;
    job->raw = raw;
    run_step(job, STEP_RAW);
    status = compute_from_raw(&outer->setup, raw, &outer->table);
    free(raw);
    return status;
}

rdl_status rdl_scale_table_compute(const rdl_setup *setup, const rdl_view *x,
                                   rdl_scale_table *table) {
    *table = (rdl_scale_table){0};
    if (setup->scheme->scale == RDL_SCALE_FIXED) rdl_scale_table_fix(setup, table->fixed, table);
    if (!rdl_scale_is_computed(setup->scheme)) return RDL_OK;

    const rdl_scale_rule rule = setup->scheme->scale;
    rdl_status status =
        allocate_table(setup, true, !setup->codes || rdl_rule_measures_below(rule), table);
    if (status != RDL_OK) return status;
    table_job job = {.setup = setup, .table = table, .extremes = rdl_extremes_over(table->scaling)};
    if (!rdl_rule_measures_below(rule)) job.extremes.below = NULL;
    status = measure_widened(setup, x, job.extremes);

    rdl_outer_level outer;
    outer.table.memory = NULL;
    if (status == RDL_OK && setup->scheme->offset_format) run_step(&job, STEP_OFFSETS);
    if (status == RDL_OK && rdl_scale_is_nested(setup->scheme)) {
        status = compute_outer_level(&job, &outer);
        job.outer = &outer;
    }
    if (status == RDL_OK && rdl_rule_has(setup->scheme->scale, RDL_RULE_SEARCH)) {
        rdl_search_scales(setup, x, job.outer, job.extremes.above);
    }
    if (status == RDL_OK) run_step(&job, STEP_COMPUTE);
    table->scaling.ordinary = !job.unusual;
    free(outer.table.memory);
    return status;
}

rdl_status rdl_outer_level_decode(const rdl_setup *setup, rdl_outer_level *outer) {
    outer->table.memory = NULL;
    const rdl_status status = rdl_setup_outer(setup, &outer->setup);
    return status == RDL_OK ? rdl_scale_table_decode(&outer->setup, &outer->table) : status;
}

rdl_status rdl_scale_table_decode(const rdl_setup *setup, rdl_scale_table *table) {
    *table = (rdl_scale_table){0};
    if (setup->scheme->scale == RDL_SCALE_FIXED) rdl_scale_table_fix(setup, table->fixed, table);
    if (!rdl_scale_is_computed(setup->scheme)) return RDL_OK;

    table_job job = {.setup = setup, .table = table};
    rdl_outer_level outer;
    outer.table.memory = NULL;
    rdl_status status = allocate_table(setup, setup->given_scales, !setup->given_scales, table);
    if (status == RDL_OK && rdl_scale_is_nested(setup->scheme)) {
        status = rdl_outer_level_decode(setup, &outer);
        job.outer = &outer;
    }
    if (status == RDL_OK) run_step(&job, STEP_DECODE);
    table->scaling.ordinary = !job.unusual;
    free(outer.table.memory);
    return status;
}

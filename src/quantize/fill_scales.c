/* A nested scheme fills its outer table by the same functions, so they recurse once. */
#include "quantize/fill_scales.h"

#include <stdlib.h>
#include <string.h>

#include "quantize/extremes.h"
#include "quantize/search.h"

/* The outer scales over groups [first, first + count). */
static rdl_scaling outer_scaling(const rdl_outer_level *outer, int64_t first, int64_t count,
                                 struct rdl_outer_arrays *arrays) {
    const rdl_setup *setup = &outer->setup;
    rdl_scale_table table = {.scaling.scale = outer->table.scaling.scale};
    if (outer->on_demand) {
        rdl_cursor cursor = rdl_cursor_at(&setup->grouping, first, first + count);
        const int64_t groups = rdl_cursor_limit(&setup->grouping, first, &cursor, RDL_BATCH);
        table = (rdl_scale_table){.scaling.scale = arrays->decoded, .first = cursor.group};
        (void)rdl_scales_decode(
            setup, rdl_scale_batch_of(setup, &table, table.first, groups, NULL, NULL), table.first);
    }
    return rdl_scaling_into(setup, &table, first, first + count, arrays->spread);
}

rdl_scale_batch rdl_scale_batch_of(const rdl_setup *setup, const rdl_scale_table *table,
                                   int64_t first, int64_t count, const rdl_outer_levels *outer,
                                   rdl_outer_buffer *buffer) {
    rdl_scale_batch batch = {.scheme = setup->scheme,
                             .dtype = setup->dtype,
                             .real_size = setup->values->real_size,
                             .count = count,
                             .scaling = rdl_scale_table_from(setup, table, first)};
    if (outer && outer->scales.setup.scheme)
        batch.outer = outer_scaling(&outer->scales, first, count, &buffer->scales);
    if (outer && outer->offsets.setup.scheme)
        batch.outer_offsets = outer_scaling(&outer->offsets, first, count, &buffer->offsets);
    return batch;
}

static bool compute_offsets(const rdl_setup *setup, rdl_scale_batch batch, int64_t first) {
    rdl_code_buffer codes;
    batch.offset_codes = codes.codes;
    const bool ordinary = setup->wide->compute_offsets(&batch);
    if (setup->offsets) rdl_plane_write(setup->wide, setup->offsets, first, batch.count, &codes);
    return ordinary;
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
    const bool offsets = !setup->scheme->offset_format || compute_offsets(setup, batch, first);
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

typedef enum table_step {
    STEP_RAW_OFFSETS,
    STEP_OFFSETS,
    STEP_RAW,
    STEP_COMPUTE,
    STEP_DECODE
} table_step;

/* One pass over all groups. */
typedef struct table_job {
    const rdl_setup *setup;
    const rdl_scale_table *table;
    rdl_outer_levels outer;
    rdl_extremes extremes;
    double *raw;
    /* An outer level may yet fail to allocate after the offsets are computed, so their codes wait
     * here until the scales are stored. */
    uint32_t *offset_codes;
    table_step step;
    int workers;
    _Atomic bool unusual;
} table_job;

static void store_offsets(const table_job *job, int64_t first, int64_t count) {
    const rdl_setup *setup = job->setup;
    rdl_code_buffer codes;
    memcpy(codes.codes, job->offset_codes + first,
           (size_t)(count * rdl_code_size(setup->offsets->bits)));
    rdl_plane_write(setup->wide, setup->offsets, first, count, &codes);
}

/* Returns whether the scaling stays ordinary. */
static bool run_batch(const table_job *job, rdl_scale_batch batch, int64_t first) {
    const rdl_setup *setup = job->setup;
    switch (job->step) {
    case STEP_RAW_OFFSETS: setup->wide->raw_offsets(&batch, job->raw + first); break;
    case STEP_OFFSETS:
        batch.offset_codes = job->offset_codes + first;
        return setup->wide->compute_offsets(&batch);
    case STEP_RAW: setup->wide->raw_scales(&batch, job->raw + first); break;
    case STEP_COMPUTE:
        if (setup->offsets) store_offsets(job, first, batch.count);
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
    rdl_outer_buffer buffer;
    for (int64_t first = rdl_share_start(groups, RDL_BATCH, worker, job->workers); first < end;
         first += RDL_BATCH) {
        rdl_scale_batch batch = rdl_scale_batch_of(
            setup, job->table, first, rdl_min(RDL_BATCH, end - first), &job->outer, &buffer);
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

/* The outer offsets are left for store_outer_offsets(). */
static rdl_status compute_outer_level(table_job *job, rdl_part part, rdl_outer_level *outer) {
    const bool offsets = part == RDL_PART_OUTER_OFFSETS;
    rdl_setup setup;
    rdl_status status = rdl_setup_outer(job->setup, part, &setup);
    if (status != RDL_OK) return status;
    if (offsets) setup.scales = NULL;
    double largest = setup.grouping.groups == 1 && !offsets ? largest_raw(job) : 0;
    if (largest > 0) {
        rdl_setup of_one = setup;
        of_one.grouping.count = 1;
        status = compute_from_raw(&of_one, &largest, &outer->table);
    } else {
        void *raw = NULL;
        status = rdl_allocate(job->setup->grouping.groups + RDL_PADDING, sizeof(double), &raw);
        if (status != RDL_OK) return status;
        job->raw = raw;
        run_step(job, offsets ? STEP_RAW_OFFSETS : STEP_RAW);
        status = compute_from_raw(&setup, raw, &outer->table);
        free(raw);
    }
    outer->setup = setup;
    return status;
}

static void store_outer_offsets(const rdl_outer_level *outer, const rdl_plane *plane) {
    const rdl_setup *setup = &outer->setup;
    rdl_code_buffer codes;
    for (int64_t first = 0; first < plane->count; first += RDL_BATCH) {
        rdl_scale_batch batch = rdl_scale_batch_of(
            setup, &outer->table, first, rdl_min(RDL_BATCH, plane->count - first), NULL, NULL);
        batch.codes = codes.codes;
        setup->wide->encode_scales(&batch);
        rdl_plane_write(setup->wide, plane, first, batch.count, &codes);
    }
}

static rdl_status choose_offsets(table_job *job) {
    void *codes = NULL;
    rdl_status status =
        rdl_allocate(job->setup->grouping.groups + RDL_PADDING, sizeof(uint32_t), &codes);
    job->offset_codes = codes;
    if (status == RDL_OK && rdl_offset_is_nested(job->setup->scheme))
        status = compute_outer_level(job, RDL_PART_OUTER_OFFSETS, &job->outer.offsets);
    if (status == RDL_OK) run_step(job, STEP_OFFSETS);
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

    if (status == RDL_OK && setup->scheme->offset_format) status = choose_offsets(&job);
    if (status == RDL_OK && rdl_scale_is_nested(setup->scheme))
        status = compute_outer_level(&job, RDL_PART_OUTER_SCALES, &job.outer.scales);
    if (status == RDL_OK && rdl_rule_has(setup->scheme->scale, RDL_RULE_SEARCH)) {
        rdl_search_scales(setup, x, &job.outer, job.extremes.above);
    }
    if (status == RDL_OK && job.outer.offsets.setup.scheme && setup->outer_offsets)
        store_outer_offsets(&job.outer.offsets, setup->outer_offsets);
    if (status == RDL_OK) run_step(&job, STEP_COMPUTE);
    table->scaling.ordinary = !job.unusual;
    rdl_outer_levels_close(&job.outer);
    free(job.offset_codes);
    return status;
}

static rdl_status open_outer_level(const rdl_setup *setup, rdl_part part, rdl_outer_level *outer) {
    const rdl_status status = rdl_setup_outer(setup, part, &outer->setup);
    if (status != RDL_OK) return status;
    const rdl_grouping *grouping = &outer->setup.grouping;
    outer->on_demand = grouping->groups > 1 && rdl_groups_are_runs(grouping);
    return outer->on_demand ? RDL_OK : rdl_scale_table_decode(&outer->setup, &outer->table);
}

rdl_status rdl_outer_levels_open(const rdl_setup *setup, rdl_outer_levels *outer) {
    outer->scales.setup.scheme = outer->offsets.setup.scheme = NULL;
    outer->scales.table = outer->offsets.table = (rdl_scale_table){0};
    rdl_status status = RDL_OK;
    if (rdl_scale_is_nested(setup->scheme))
        status = open_outer_level(setup, RDL_PART_OUTER_SCALES, &outer->scales);
    if (status == RDL_OK && rdl_offset_is_nested(setup->scheme))
        status = open_outer_level(setup, RDL_PART_OUTER_OFFSETS, &outer->offsets);
    return status;
}

void rdl_outer_levels_close(rdl_outer_levels *outer) {
    free(outer->scales.table.memory);
    free(outer->offsets.table.memory);
}

rdl_status rdl_scale_table_decode(const rdl_setup *setup, rdl_scale_table *table) {
    *table = (rdl_scale_table){0};
    if (setup->scheme->scale == RDL_SCALE_FIXED) rdl_scale_table_fix(setup, table->fixed, table);
    if (!rdl_scale_is_computed(setup->scheme)) return RDL_OK;

    table_job job = {.setup = setup, .table = table};
    rdl_status status = allocate_table(setup, setup->given_scales, !setup->given_scales, table);
    if (status == RDL_OK) status = rdl_outer_levels_open(setup, &job.outer);
    if (status == RDL_OK) run_step(&job, STEP_DECODE);
    table->scaling.ordinary = !job.unusual;
    rdl_outer_levels_close(&job.outer);
    return status;
}

#include "quantize/extremes.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "quantize/walk.h"

/* Workers either own whole groups or bands and share `out`, or all but the first fill tables of
 * their own, which are merged in order. */
typedef struct measure_job {
    const rdl_setup *setup;
    const rdl_view *x;
    rdl_extremes out;
    void *own_tables;
    int workers;
} measure_job;

static rdl_extremes table_of(const measure_job *job, int64_t worker) {
    if (worker == 0 || !job->own_tables) return job->out;
    const int64_t groups = job->setup->grouping.groups;
    void *above = rdl_reals_from(job->setup, job->own_tables, 2 * groups * (worker - 1));
    return (rdl_extremes){above, job->out.below ? rdl_reals_from(job->setup, above, groups) : NULL};
}

static void clear(const rdl_setup *setup, rdl_extremes extremes) {
    const size_t size = (size_t)(setup->grouping.groups * setup->values->real_size);
    /* Where extremes have signs, the least is the NaN whose bits are all ones. */
    const int byte = setup->scheme->offset_format && setup->grouping.count > 0 ? 0xFF : 0;
    memset(extremes.above, byte, size);
    if (extremes.below) memset(extremes.below, byte, size);
}

static int64_t measure_start(const measure_job *job, int worker) {
    const rdl_grouping *grouping = &job->setup->grouping;
    if (job->own_tables || job->workers == 1) {
        return rdl_share_start(grouping->count, RDL_SPAN, worker, job->workers);
    }
    if (!rdl_groups_are_runs(grouping)) {
        const int64_t bands = grouping->groups / grouping->runs_per_row;
        return rdl_band_start(grouping, rdl_share_start(bands, 1, worker, job->workers));
    }
    return rdl_group_start(grouping, rdl_share_start(grouping->groups, 1, worker, job->workers));
}

static bool shares_evenly(const rdl_grouping *grouping, int workers) {
    if (rdl_groups_are_runs(grouping)) return grouping->groups >= RDL_BATCH;
    return grouping->groups / grouping->runs_per_row >= 4 * (int64_t)workers;
}

/* `x` as dense memory if it has no gaps, for a pass that may take its values in any order. */
static const rdl_view *in_any_order(const rdl_view *x, rdl_view *dense) {
    if (x->dense || !rdl_view_is_gapless(x)) return x;
    *dense = *x;
    dense->dense = true;
    return dense;
}

typedef struct measure_task {
    const rdl_setup *setup;
    rdl_extremes table;
    bool from_memory;
} measure_task;

static void measure_slice(const void *argument, const rdl_slice *slice) {
    const measure_task *task = argument;
    const rdl_setup *setup = task->setup;
    const char *values = slice->source;
    const rdl_scale_rule rule = setup->scheme->scale;
    rdl_extremes_buffer buffer;
    const rdl_extremes found = {buffer.above, buffer.below};
    for (int64_t begin = slice->begin; begin < slice->end;) {
        rdl_cursor cursor = rdl_cursor_at(&setup->grouping, begin, slice->end);
        const int64_t groups = rdl_cursor_limit(&setup->grouping, begin, &cursor, RDL_BATCH);
        setup->values->measure(rule, values, setup->dtype, cursor.runs, task->from_memory, found);
        setup->values->merge(rule, rdl_extremes_from(setup, task->table, cursor.group), found,
                             groups);
        values += cursor.runs.count * rdl_dtype_size(setup->dtype);
        begin += cursor.runs.count;
    }
}

static void measure_worker(void *argument, int worker) {
    const measure_job *job = argument;
    const measure_task task = {job->setup, table_of(job, worker), rdl_view_is_long(job->x)};
    const rdl_walk walk = {job->setup, job->x,
                           .in_order =
                               rdl_rule_has(job->setup->scheme->scale, RDL_RULE_FIRST_LARGEST),
                           .visit = measure_slice, .job = &task};
    rdl_walk_range(&walk, worker, measure_start(job, worker), measure_start(job, worker + 1));
}

rdl_status rdl_extremes_measure(const rdl_setup *setup, const rdl_view *x, rdl_extremes out) {
    const rdl_grouping *grouping = &setup->grouping;
    measure_job job = {setup, x, out, NULL, setup->team->workers};
    clear(setup, out);
    if (grouping->count == 0) return RDL_OK;
    rdl_view dense;
    if (grouping->groups == 1 && !rdl_rule_has(setup->scheme->scale, RDL_RULE_FIRST_LARGEST)) {
        job.x = in_any_order(x, &dense);
    }
    if (!shares_evenly(grouping, job.workers)) {
        /* Their tables stay small beside the tensor. */
        job.workers = (int)rdl_min(job.workers, 1 + grouping->count / grouping->groups / 16);
        if (job.workers > 1) {
            const rdl_status status = rdl_allocate(
                job.workers - 1, 2 * grouping->groups * setup->values->real_size, &job.own_tables);
            if (status != RDL_OK) return status;
        }
    }
    const int tables = job.own_tables ? job.workers : 1;
    for (int i = 1; i < tables; i++)
        clear(setup, table_of(&job, i));
    rdl_executor_run(&setup->team->executor, job.workers, measure_worker, &job);
    for (int i = 1; i < tables; i++) {
        setup->values->merge(setup->scheme->scale, out, table_of(&job, i), grouping->groups);
    }
    free(job.own_tables);
    return RDL_OK;
}

typedef struct find_job {
    const rdl_setup *setup;
    const rdl_view *x;
    bool nan, infinity;
    _Atomic int64_t first;
} find_job;

static void find_worker(void *argument, int worker) {
    find_job *job = argument;
    const rdl_team *team = job->setup->team;
    const rdl_view *x = job->x;
    const int64_t last = rdl_share_start(x->count, RDL_SPAN, worker + 1, team->workers);
    for (int64_t begin = rdl_share_start(x->count, RDL_SPAN, worker, team->workers);
         begin < rdl_min(last, job->first); begin += RDL_STAGED) {
        const int64_t end = rdl_min(last, begin + RDL_STAGED);
        const char *values = rdl_view_read(x, begin, end, rdl_team_staging(team, worker));
        const int64_t found =
            job->setup->values->find(values, x->dtype, end - begin, job->nan, job->infinity);
        int64_t known = job->first;
        while (found >= 0 && begin + found < known) {
            if (atomic_compare_exchange_weak(&job->first, &known, begin + found)) return;
        }
    }
}

int64_t rdl_find_special(const rdl_setup *setup, const rdl_view *x, bool nan, bool infinity) {
    rdl_view dense;
    const rdl_view *quick = in_any_order(x, &dense);
    if (quick != x && rdl_find_special(setup, quick, nan, infinity) < 0) return -1;
    find_job job = {setup, x, nan, infinity, x->count};
    rdl_executor_run(&setup->team->executor, setup->team->workers, find_worker, &job);
    return job.first < x->count ? job.first : -1;
}

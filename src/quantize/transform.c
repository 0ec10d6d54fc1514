/* A worker's share is cut into slices, and those into spans for the kernels. Where each group is a
 * run that fits a staging buffer, a few groups at a time are measured, scaled and rounded while
 * they are in cache: one pass over memory. Other groupings first fill a table of all scales. */
#include "quantize/transform.h"

#include <stdlib.h>

#include "core/float_env.h"
#include "quantize/extremes.h"
#include "quantize/fill_scales.h"
#include "quantize/reorder.h"

enum {
    FUSED_VALUES = 4096, /* In a batch of short groups. */
    LOOKAHEAD = 4096,    /* Bytes. */
    ALIASING_BYTES = 512,
};

typedef struct transform_job {
    const rdl_setup *setup;
    const rdl_view *x, *out;
    const rdl_round_options *options;
    const rdl_scale_table *table; /* NULL if scales are fused. */
    bool stream;
} transform_job;

static bool draws_by_span(const transform_job *job, const rdl_slice *slice) {
    return job->x && job->setup->scheme->cast.random_bits > 0 && !slice->random;
}

/* `span` has its count, scaling and lookahead. */
static void run_span(const transform_job *job, const rdl_slice *slice, int64_t index,
                     rdl_span span) {
    const rdl_setup *setup = job->setup;
    const rdl_round_options *options = job->options;
    const int64_t offset = (index - slice->begin) * rdl_dtype_size(setup->dtype);
    _Alignas(64) uint32_t random[RDL_SPAN + 2 * RDL_RANDOM_BLOCK + RDL_PADDING];
    if (slice->random) span.random = slice->random + (index - slice->begin);
    if (draws_by_span(job, slice)) {
        /* The last span fetched this one's values as far as its lookahead. */
        const int64_t fetched = rdl_min(span.lookahead, (slice->end - index) * job->x->size);
        span.random = setup->team->kernels.narrow->only.random(
            options->seed, options->stream, options->offset + (uint64_t)index, span.count,
            setup->scheme->cast.random_bits, random, slice->source + offset + fetched);
    }
    if (options->clipped) {
        span.source = slice->source + offset;
        span.target = options->clipped + index;
        setup->values->clips(&span);
    }
    rdl_code_buffer buffer;
    void *direct = setup->codes ? rdl_plane_direct(setup->codes, index) : NULL;
    void *codes = direct ? direct : buffer.codes;
    span.source = job->x ? slice->source + offset : codes;
    span.target = job->out ? slice->target + offset : codes;
    span.stream = job->stream && (uintptr_t)span.target % 16 == 0;

    /* A load waits for recent stores whose address is the same within a page. With the output just
     * ahead of the input that is every load, unless the span runs backward. */
    const bool aliased = ((uintptr_t)span.target - (uintptr_t)span.source) % 4096 < ALIASING_BYTES;
    if (span.stream && job->x && job->out && span.count > RDL_SPAN && job->table && aliased) {
        span.backward = true;
        span.lookahead = -span.lookahead;
    }

    if (!job->x) {
        if (!direct) rdl_plane_read(setup->wide, setup->codes, index, span.count, &buffer);
        setup->values->decode(&span);
    } else if (!job->out) {
        setup->values->encode(&span);
        if (!direct) rdl_plane_write(setup->wide, setup->codes, index, span.count, &buffer);
    } else {
        setup->values->round(&span);
    }
}

static void run_range(const transform_job *job, const rdl_slice *slice,
                      const rdl_scale_table *table, int64_t begin, int64_t end) {
    const rdl_setup *setup = job->setup;
    const bool buffered =
        draws_by_span(job, slice) || (setup->codes && !rdl_plane_is_direct(setup->codes));
    rdl_span span = {.scheme = setup->scheme, .dtype = setup->dtype, .lookahead = LOOKAHEAD};
    /* A fused batch is in cache already: fetch the next one. */
    if (!job->table && job->x) span.lookahead = (end - begin) * job->x->size;
    if (slice->lookahead) span.lookahead = slice->lookahead;
    rdl_spread_buffer buffer;
    for (; begin < end; begin += span.count) {
        int64_t stop = buffered ? rdl_min(end, begin + RDL_SPAN) : end;
        if (setup->scheme->scale != RDL_SCALE_NONE) {
            stop = rdl_scaling_reach(setup, begin, stop);
            span.scaling = rdl_scaling_for(setup, table, begin, stop, &buffer);
        }
        span.count = stop - begin;
        span.subnormals = rdl_float_env_met_subnormal(); /* In the last span, or these scales. */
        run_span(job, slice, begin, span);
    }
}

void rdl_transform_range(const rdl_setup *setup, const rdl_scale_table *table, int64_t begin,
                         int64_t end, void *target) {
    static const rdl_view dense = {.dense = true};
    const transform_job job = {setup, NULL, &dense, &(rdl_round_options){0}, table, false};
    run_range(&job, &(rdl_slice){begin, end, .target = target}, table, begin, end);
}

static int64_t first_value(const transform_job *job, int worker) {
    const rdl_setup *setup = job->setup;
    int64_t index = rdl_share_start(setup->grouping.count, RDL_SPAN, worker, setup->team->workers);
    while (!rdl_setup_splits_at_value(setup, index))
        index++;
    return index;
}

static void run_with_table(const void *argument, const rdl_slice *slice) {
    const transform_job *job = argument;
    run_range(job, slice, job->table, slice->begin, slice->end);
}

static bool draws_by_tile(const rdl_setup *setup, const rdl_view *x) {
    return x && x->reordered && setup->scheme->cast.random_bits > 0;
}

static void table_worker(void *argument, int worker) {
    const transform_job *job = argument;
    const rdl_walk walk = {job->setup, job->x, job->out, .visit = run_with_table, .job = job};
    if (draws_by_tile(job->setup, job->x)) {
        rdl_walk_reordered(&walk, job->options, worker);
    } else {
        rdl_walk_range(&walk, worker, first_value(job, worker), first_value(job, worker + 1));
    }
    if (job->stream) job->setup->values->fence();
}

static int64_t first_group(const transform_job *job, int worker) {
    const rdl_setup *setup = job->setup;
    int64_t group = rdl_share_start(setup->grouping.groups, 1, worker, setup->team->workers);
    while (!rdl_setup_splits_at_group(setup, group))
        group++;
    return group;
}

static void run_fused_batch(const transform_job *job, const rdl_slice *slice, int64_t first,
                            int64_t count) {
    const rdl_setup *setup = job->setup;
    const int64_t begin = rdl_group_start(&setup->grouping, first);
    const int64_t end = rdl_group_start(&setup->grouping, first + count);
    const bool chooses = job->x && !setup->given_scales;
    const bool decodes =
        job->out || (chooses && rdl_rule_has(setup->scheme->scale, RDL_RULE_SIGNS));
    _Alignas(64) double arrays[RDL_ARRAYS_AT_ONCE][RDL_BATCH + RDL_PADDING];
    rdl_scale_table table = {
        .scaling = rdl_scaling_in(setup->scheme, job->x, decodes, arrays, sizeof *arrays),
        .first = first};

    rdl_scale_batch batch = rdl_scale_batch_of(setup, &table, first, count, NULL, NULL);
    if (chooses) {
        const char *values = slice->source + (begin - slice->begin) * job->x->size;
        batch.extremes = rdl_extremes_over(table.scaling);
        setup->values->measure(setup->scheme->scale, values, setup->dtype,
                               rdl_cursor_at(&setup->grouping, begin, end).runs, false,
                               batch.extremes);
        table.scaling.ordinary = rdl_scales_compute(setup, batch, first);
    } else {
        table.scaling.ordinary = rdl_scales_decode(setup, batch, first);
    }
    run_range(job, slice, &table, begin, end);
}

/* Near `groups` of `length`, a number that fills whole vectors with scales and whole chunks with
 * values. The batch then has no tail, and the next one starts on a cache line. */
static int64_t without_tail(int64_t groups, int64_t length) {
    const int64_t unit = 64 >> __builtin_ctzll((uint64_t)length | 4);
    return 2 * groups < unit || length % 64 == 0 ? groups : rdl_max(unit, groups / unit * unit);
}

static void run_fused(const void *argument, const rdl_slice *slice) {
    const transform_job *job = argument;
    const rdl_grouping *grouping = &job->setup->grouping;
    const int64_t length = grouping->length;
    const int64_t fitting =
        job->x ? without_tail(FUSED_VALUES / length, length) : RDL_STAGED / length;
    const int64_t per_batch = rdl_max(1, rdl_min(RDL_BATCH, fitting));
    const int64_t first = rdl_cursor_at(grouping, slice->begin, slice->end).group;
    const int64_t end = rdl_cursor_at(grouping, slice->end - 1, slice->end).group + 1;
    for (int64_t group = first; group < end; group += per_batch)
        run_fused_batch(job, slice, group, rdl_min(per_batch, end - group));
}

static void fused_worker(void *argument, int worker) {
    const transform_job *job = argument;
    const rdl_grouping *grouping = &job->setup->grouping;
    const rdl_walk walk = {job->setup,         job->x,    job->out, .whole_groups = true,
                           .visit = run_fused, .job = job};
    rdl_walk_range(&walk, worker, rdl_group_start(grouping, first_group(job, worker)),
                   rdl_group_start(grouping, first_group(job, worker + 1)));
    if (job->stream) job->setup->values->fence();
}

static bool can_fuse(const rdl_setup *setup) {
    const rdl_grouping *grouping = &setup->grouping;
    return rdl_scale_is_computed(setup->scheme) && !rdl_scheme_has_outer_level(setup->scheme) &&
           grouping->count > 0 && rdl_groups_are_runs(grouping) && grouping->length <= RDL_STAGED &&
           grouping->groups >= setup->team->workers;
}

/* A long output would only flush the cache. */
static bool should_stream(const rdl_setup *setup, const rdl_view *x, const rdl_view *out) {
    if (out) {
        const bool in_place = x && x->data == out->data;
        return !in_place && rdl_view_is_long(out);
    }
    return rdl_plane_size(setup->codes) >= RDL_UNCACHED_BYTES && rdl_plane_is_direct(setup->codes);
}

rdl_status rdl_transform(const rdl_setup *setup, const rdl_view *x, const rdl_view *out,
                         const rdl_round_options *options) {
    const rdl_team *team = setup->team;
    transform_job job = {setup, x, out, options, NULL, should_stream(setup, x, out)};
    if (out && out->count == 0) return RDL_OK;
    const bool chooses = x && !setup->given_scales;
    const bool searches = chooses && rdl_rule_has(setup->scheme->scale, RDL_RULE_SEARCH);
    const bool in_place = x && out && x->data == out->data;
    if (can_fuse(setup) && !searches && !draws_by_tile(setup, x)) {
        if (in_place) (void)rdl_watch_end(team->watch, RDL_OK);
        rdl_executor_run(&team->executor, team->workers, fused_worker, &job);
        return RDL_OK;
    }
    rdl_scale_table table;
    rdl_status status =
        chooses ? rdl_scale_table_compute(setup, x, &table) : rdl_scale_table_decode(setup, &table);
    if (in_place) status = rdl_watch_end(team->watch, status);
    job.table = &table;
    if (status == RDL_OK) {
        rdl_setup wide;
        job.setup = rdl_scale_table_widen(setup, &table, &wide);
        rdl_executor_run(&team->executor, team->workers, table_worker, &job);
    }
    free(table.memory);
    return status;
}

/* A worker takes a few groups through all their trials while the values are in cache. A trial runs
 * the very kernels that will store the scale and round the values, so it judges the real result. */
#include "quantize/search.h"

#include <string.h>

enum { CACHED_VALUES = 16384, SHARED_SPANS = 256 };

/* Each stage multiplies the best magnitude so far. The first trial is absmax, which so wins ties.
 * A 0 ends a stage. */
static const double stages[][13] = {
    {1, 0.875, 1.125, 0.75, 1.25, 0.625, 1.5, 0.5, 1.75, 0.375, 2, 0.25},
    {31 / 32.0, 33 / 32.0, 30 / 32.0, 34 / 32.0, 29 / 32.0, 35 / 32.0},
    {127 / 128.0, 129 / 128.0, 126 / 128.0, 130 / 128.0}};

typedef struct search_job {
    const rdl_setup *setup;
    const rdl_view *x;
    const rdl_outer_levels *outer;
    void *magnitudes;
} search_job;

/* Consecutive groups under trial. Unless groups are runs, they lie in one band. */
typedef struct search_batch {
    const search_job *job;
    int worker;
    int64_t count;
    rdl_scale_table table;
    _Alignas(64) double tried[RDL_BATCH + RDL_PADDING], arrays[2][RDL_BATCH + RDL_PADDING];
    double centres[RDL_BATCH], errors[RDL_BATCH], least[RDL_BATCH];
} search_batch;

static double get_real(const rdl_setup *setup, const void *reals, int64_t index) {
    return setup->values->real_size == 4 ? ((const float *)reals)[index]
                                         : ((const double *)reals)[index];
}

static void put_real(const rdl_setup *setup, void *reals, int64_t index, double value) {
    const float single = (float)value;
    if (setup->values->real_size == 4) {
        memcpy((char *)reals + 4 * index, &single, sizeof single);
    } else {
        memcpy((char *)reals + 8 * index, &value, sizeof value);
    }
}

/* Adds the errors of values [begin, end) to `errors`, which starts with the batch's first group.
 * This and the next are not inlined, so that their buffers share the stack. */
static __attribute__((noinline)) void add_errors(const search_batch *batch, int worker,
                                                 int64_t begin, int64_t end, double *errors) {
    const rdl_setup *setup = batch->job->setup;
    rdl_spread_buffer buffer;
    _Alignas(64) double rounded[RDL_SPAN];
    rdl_span span = {.scheme = setup->scheme, .dtype = setup->dtype, .target = rounded};
    for (; begin < end; begin += span.count) {
        const int64_t stop = rdl_min(end, (begin / RDL_SPAN + 1) * RDL_SPAN);
        const rdl_cursor cursor = rdl_cursor_at(&setup->grouping, begin, stop);
        span.count = stop - begin;
        span.source =
            rdl_view_read(batch->job->x, begin, stop, rdl_team_staging(setup->team, worker));
        span.scaling = rdl_scaling_for(setup, &batch->table, begin, stop, &buffer);
        setup->values->round(&span);
        setup->wide->run_errors(span.source, rounded, setup->dtype, cursor.runs,
                                errors + (cursor.group - batch->table.first));
    }
}

static __attribute__((noinline)) void scale_by_tried(search_batch *batch) {
    const search_job *job = batch->job;
    rdl_outer_buffer buffer;
    uint32_t codes[RDL_BATCH + RDL_PADDING];
    rdl_scale_batch scales = rdl_scale_batch_of(job->setup, &batch->table, batch->table.first,
                                                batch->count, job->outer, &buffer);
    scales.extremes.above = batch->tried;
    scales.codes = codes;
    batch->table.scaling.ordinary = job->setup->wide->compute_scales(&scales);
}

/* Spans of a tensor's only group, which the workers share. */
typedef struct shared_spans {
    const search_batch *batch;
    int64_t begin, end;
    double errors[SHARED_SPANS];
} shared_spans;

static void spans_worker(void *argument, int worker) {
    shared_spans *spans = argument;
    const int workers = spans->batch->job->setup->team->workers;
    const int64_t count = spans->end - spans->begin;
    const int64_t last = rdl_share_start(count, RDL_SPAN, worker + 1, workers);
    for (int64_t i = rdl_share_start(count, RDL_SPAN, worker, workers); i < last; i += RDL_SPAN) {
        add_errors(spans->batch, worker, spans->begin + i,
                   spans->begin + rdl_min(last, i + RDL_SPAN), &spans->errors[i / RDL_SPAN]);
    }
}

static void measure_only_group(search_batch *batch) {
    const rdl_setup *setup = batch->job->setup;
    const int64_t count = setup->grouping.count, step = (int64_t)SHARED_SPANS * RDL_SPAN;
    for (int64_t begin = 0; begin < count && !rdl_should_stop(setup->team->watch); begin += step) {
        shared_spans spans = {batch, begin, rdl_min(count, begin + step), {0}};
        rdl_executor_run(&setup->team->executor, setup->team->workers, spans_worker, &spans);
        for (int i = 0; i < SHARED_SPANS; i++)
            batch->errors[0] += spans.errors[i];
    }
}

static void measure_band(search_batch *batch) {
    const rdl_grouping *grouping = &batch->job->setup->grouping;
    const int64_t band = batch->table.first / grouping->runs_per_row;
    const int64_t left = batch->table.first % grouping->runs_per_row * grouping->length;
    const int64_t right = rdl_min(grouping->width, left + batch->count * grouping->length);
    const int64_t matrix = band / grouping->bands_per_matrix;
    const int64_t top = band % grouping->bands_per_matrix * grouping->band;
    for (int64_t row = top; row < rdl_min(grouping->height, top + grouping->band); row++) {
        const int64_t start = (matrix * grouping->height + row) * grouping->width;
        add_errors(batch, batch->worker, start + left, start + right, batch->errors);
    }
}

static void measure(search_batch *batch) {
    const rdl_grouping *grouping = &batch->job->setup->grouping;
    const int64_t first = batch->table.first;
    memset(batch->errors, 0, (size_t)batch->count * sizeof(double));
    if (grouping->groups == 1) {
        measure_only_group(batch);
    } else if (rdl_groups_are_runs(grouping)) {
        add_errors(batch, batch->worker, rdl_group_start(grouping, first),
                   rdl_group_start(grouping, first + batch->count), batch->errors);
    } else {
        measure_band(batch);
    }
}

static void try_factor(search_batch *batch, double factor) {
    const rdl_setup *setup = batch->job->setup;
    void *best = rdl_reals_from(setup, batch->job->magnitudes, batch->table.first);
    for (int64_t i = 0; i < batch->count; i++) {
        double product = batch->centres[i] * factor;
        if (setup->dtype != RDL_FLOAT64) product = (float)product;
        const bool usable = product != 0 && __builtin_isfinite(product);
        put_real(setup, batch->tried, i, usable ? product : batch->centres[i]);
    }
    scale_by_tried(batch);
    measure(batch);
    const size_t size = (size_t)setup->values->real_size;
    for (int64_t i = 0; i < batch->count; i++) {
        if (factor != 1 && !(batch->errors[i] < batch->least[i])) continue;
        batch->least[i] = batch->errors[i];
        memcpy(rdl_reals_from(setup, best, i), rdl_reals_from(setup, batch->tried, i), size);
    }
}

/* A negative scale lends the extra negative code to a group's positive values. */
static bool tries_negatives(const rdl_scheme *scheme) {
    const rdl_element *element = &scheme->cast.element;
    return element->kind == RDL_ELEMENT_INTEGER && element->is_signed && !element->symmetric &&
           scheme->scale_format->cast.element.is_signed;
}

int rdl_search_trials(const rdl_scheme *scheme, rdl_trial trials[RDL_MOST_TRIALS]) {
    int count = 0;
    for (size_t stage = 0; stage < sizeof stages / sizeof *stages; stage++) {
        for (const double *factor = stages[stage]; *factor != 0; factor++) {
            trials[count++] = (rdl_trial){*factor, factor == stages[stage]};
            if (stage == 0 && tries_negatives(scheme))
                trials[count++] = (rdl_trial){-*factor, false};
        }
    }
    return count;
}

static void search(search_batch *batch) {
    const rdl_setup *setup = batch->job->setup;
    rdl_trial trials[RDL_MOST_TRIALS];
    const int count = rdl_search_trials(setup->scheme, trials);
    for (const rdl_trial *trial = trials; trial < trials + count; trial++) {
        if (rdl_should_stop(setup->team->watch)) return;
        for (int64_t i = 0; trial->begins_stage && i < batch->count; i++)
            batch->centres[i] = get_real(setup, batch->job->magnitudes, batch->table.first + i);
        try_factor(batch, trial->factor);
    }
}

static void search_worker(void *argument, int worker) {
    const search_job *job = argument;
    const rdl_grouping *grouping = &job->setup->grouping;
    const int workers = grouping->groups == 1 ? 1 : job->setup->team->workers;
    const int64_t fitting = rdl_max(1, rdl_min(RDL_BATCH, CACHED_VALUES / grouping->length));
    const int64_t last = rdl_share_start(grouping->groups, 1, worker + 1, workers);
    search_batch batch = {.job = job, .worker = worker};
    batch.table.scaling = (rdl_scaling){.divisor = batch.arrays[0], .scale = batch.arrays[1]};
    for (int64_t first = rdl_share_start(grouping->groups, 1, worker, workers); first < last;
         first += batch.count) {
        batch.table.first = first;
        batch.count = rdl_min(fitting, last - first);
        if (!rdl_groups_are_runs(grouping)) {
            const int64_t in_band = grouping->runs_per_row - first % grouping->runs_per_row;
            batch.count = rdl_min(batch.count, in_band);
        }
        search(&batch);
    }
}

void rdl_search_scales(const rdl_setup *setup, const rdl_view *x, const rdl_outer_levels *outer,
                       void *magnitudes) {
    search_job job = {setup, x, outer, magnitudes};
    if (setup->grouping.count == 0) return;
    if (setup->grouping.groups == 1) {
        search_worker(&job, 0);
    } else {
        rdl_executor_run(&setup->team->executor, setup->team->workers, search_worker, &job);
    }
}

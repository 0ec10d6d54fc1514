/* Observers. Each worker sums up its share of a batch, and those are merged only once all of them
 * have proved finite. */
#include "statistics/observer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "core/float_env.h"
#include "core/status.h"
#include "tensor/team.h"
#include "tensor/view.h"

const char *rdl_observer_method_name(rdl_observer_method method) {
    static const char *const names[] = {"minmax", "moving_average", "percentile", "mse", "kl"};
    return (unsigned)method < sizeof names / sizeof *names ? names[method] : NULL;
}

static rdl_status read_options(const rdl_observer_options *theirs, rdl_observer_options *ours) {
    const rdl_status status = rdl_read_struct("options", theirs, ours, sizeof *ours);
    if (status != RDL_OK) return status;
    if (!rdl_observer_method_name(ours->method)) {
        return RDL_INVALID("method %d is not an rdl_observer_method", (int)ours->method);
    }
    if (ours->momentum == 0) ours->momentum = 0.01;
    if (ours->percentile == 0) ours->percentile = 99.999;
    if (!(ours->momentum > 0 && ours->momentum <= 1)) {
        return RDL_INVALID("momentum is %g; it must be above 0 and at most 1", ours->momentum);
    }
    if (!(ours->percentile > 0 && ours->percentile <= 100)) {
        return RDL_INVALID("percentile is %g; it must be above 0 and at most 100",
                           ours->percentile);
    }
    return RDL_OK;
}

rdl_status rdl_observer_create(const rdl_observer_options *options, rdl_observer **observer) {
    if (!observer) return RDL_INVALID("observer must not be NULL");
    rdl_observer_options ours;
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    const rdl_status status = read_options(options, &ours);
    rdl_float_env_leave(&saved);
    if (status != RDL_OK) return status;
    const bool counts = ours.method >= RDL_OBSERVE_PERCENTILE;
    rdl_observer *made = calloc(1, sizeof *made + (counts ? sizeof(rdl_histogram) : 0));
    if (!made) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for an observer");
    made->options = ours;
    if (counts) made->histogram = (rdl_histogram *)(made + 1);
    *observer = made;
    return RDL_OK;
}

void rdl_observer_free(rdl_observer *observer) { free(observer); }

typedef struct share {
    float below, above;
    bool refused;
} share;

typedef struct observe_job {
    rdl_team team;
    rdl_view x;
    share *shares;
    rdl_histogram *histograms; /* One a worker, or NULL. */
} observe_job;

static share measure(const rdl_kernels *kernels, const char *values, rdl_dtype dtype,
                     int64_t count) {
    union {
        double wide[1 + RDL_PADDING];
        float narrow[1 + RDL_PADDING];
    } above, below;
    const bool wide = dtype == RDL_FLOAT64;
    const rdl_runs run = {
        .count = count, .length = count, .width = count, .run_left = count, .row_left = count};
    (wide ? &kernels->wide->values : &kernels->narrow->values)
        ->measure(RDL_SCALE_MINMAX, values, dtype, run, false, (rdl_extremes){&above, &below});
    share found = {.below = wide ? (float)below.wide[0] : below.narrow[0],
                   .above = wide ? (float)above.wide[0] : above.narrow[0]};
    found.refused = !isfinite(found.below) || !isfinite(found.above);
    return found;
}

static void observe_worker(void *argument, int worker) {
    /* Small enough to stay in the first cache from one loop over it to the next. */
    enum { AT_ONCE = 4096 };
    const observe_job *job = argument;
    const rdl_view *x = &job->x;
    share all = {0};
    rdl_histogram *histogram = job->histograms ? &job->histograms[worker] : NULL;
    if (histogram) memset(histogram, 0, sizeof *histogram);
    const int64_t last = rdl_share_start(x->count, AT_ONCE, worker + 1, job->team.workers);
    for (int64_t begin = rdl_share_start(x->count, AT_ONCE, worker, job->team.workers);
         begin < last && !all.refused; begin += RDL_STAGED) {
        const int64_t end = rdl_min(last, begin + RDL_STAGED);
        const char *staging = rdl_view_read(x, begin, end, rdl_team_staging(&job->team, worker));
        for (int64_t done = 0; done < end - begin && !all.refused; done += AT_ONCE) {
            const char *values = staging + done * x->size;
            const int64_t count = rdl_min(AT_ONCE, end - begin - done);
            const share found = measure(&job->team.kernels, values, x->dtype, count);
            all = (share){fmaxf(all.below, found.below), fmaxf(all.above, found.above),
                          found.refused};
            if (histogram && !all.refused) {
                rdl_histogram_count(histogram, values, x->dtype, count,
                                    fmaxf(all.below, all.above));
            }
        }
    }
    job->shares[worker] = all;
}

/* Names the first value that is not finite as a float32. There is one. */
static rdl_status refuse(const observe_job *job) {
    const rdl_view *x = &job->x;
    const rdl_kernels *kernels = &job->team.kernels;
    char *staging = rdl_team_staging(&job->team, 0);
    int64_t index = 0;
    for (int64_t step = RDL_STAGED; step > 0; step /= 256) {
        for (; index + step < x->count; index += step) {
            const char *values = rdl_view_read(x, index, index + step, staging);
            if (measure(kernels, values, x->dtype, step).refused) break;
        }
    }
    const char *value = rdl_view_read(x, index, index + 1, staging);
    const char *what = "too large for float32";
    if (kernels->wide->values.find(value, x->dtype, 1, true, false) == 0) what = "NaN";
    if (kernels->wide->values.find(value, x->dtype, 1, false, true) == 0) what = "infinite";
    return RDL_FAIL(RDL_UNREPRESENTABLE,
                    "value %" PRId64 " of the batch is %s; an observer takes only finite values",
                    index, what);
}

/* Takes in the extremes of so many `batches`, with at least that `weight` in a moving average. */
static void take_extremes(rdl_observer *observer, double below, double above, uint64_t batches,
                          double weight) {
    const bool averages = observer->options.method == RDL_OBSERVE_MOVING_AVERAGE;
    if (averages && !observer->first_batch_leads) {
        /* Zeros fit every range, so they say nothing about one. */
        if (observer->below + observer->above == 0) observer->batches = 0;
        if (below + above == 0 && observer->batches > 0) return;
        weight = fmax(weight, (double)batches / ((double)observer->batches + (double)batches));
    }
    if (averages && observer->batches > 0) {
        observer->below = fmin(FLT_MAX, observer->below + weight * (below - observer->below));
        observer->above = fmin(FLT_MAX, observer->above + weight * (above - observer->above));
    } else {
        observer->below = fmax(observer->below, below);
        observer->above = fmax(observer->above, above);
    }
    observer->batches += batches;
}

static rdl_status take_batch(rdl_observer *observer, const observe_job *job) {
    float below = 0, above = 0;
    for (int i = 0; i < job->team.workers; i++) {
        if (job->shares[i].refused) return refuse(job);
        below = fmaxf(below, job->shares[i].below);
        above = fmaxf(above, job->shares[i].above);
    }
    for (int i = 0; job->histograms && i < job->team.workers; i++)
        rdl_histogram_merge(observer->histogram, &job->histograms[i]);
    take_extremes(observer, below, above, 1, observer->options.momentum);
    return RDL_OK;
}

rdl_status rdl_observer_observe(rdl_context *context, rdl_observer *observer, const rdl_tensor *x) {
    if (!observer) return RDL_INVALID("observer must not be NULL");
    observe_job job;
    rdl_status status = rdl_view_input("x", x, &job.x);
    if (status != RDL_OK) return status;
    status = rdl_team_make(context, job.x.count, job.x.dense ? 0 : job.x.size, &job.team);
    if (status != RDL_OK) return status;

    void *shares = NULL, *histograms = NULL;
    status = rdl_allocate(job.team.workers, sizeof(share), &shares);
    if (status == RDL_OK && observer->histogram) {
        status = rdl_allocate(job.team.workers, sizeof(rdl_histogram), &histograms);
    }
    if (status == RDL_OK && job.x.count > 0) {
        job.shares = shares;
        job.histograms = histograms;
        rdl_executor_run(&job.team.executor, job.team.workers, observe_worker, &job);
        rdl_float_env saved;
        rdl_float_env_enter(&saved);
        status = take_batch(observer, &job);
        rdl_float_env_leave(&saved);
    }
    free(histograms);
    free(shares);
    rdl_team_free(&job.team);
    return status;
}

static double threshold_of(const rdl_observer *observer, int top_code) {
    switch (observer->options.method) {
    case RDL_OBSERVE_PERCENTILE:
        return rdl_percentile_threshold(observer->histogram, observer->options.percentile);
    case RDL_OBSERVE_MSE: return rdl_mse_threshold(observer->histogram, top_code);
    case RDL_OBSERVE_KL: return rdl_kl_threshold(observer->histogram, top_code);
    case RDL_OBSERVE_MINMAX:
    case RDL_OBSERVE_MOVING_AVERAGE: break;
    }
    return INFINITY;
}

rdl_status rdl_observer_range(const rdl_observer *observer, bool is_unsigned, rdl_range *range) {
    if (!observer || !range) return RDL_INVALID("observer and range must not be NULL");
    if (observer->batches == 0) {
        return RDL_INVALID("the observer has seen no values; a range takes at least one");
    }
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    const double threshold = threshold_of(observer, is_unsigned ? 255 : 127);
    *range = (rdl_range){0 - (float)fmin(observer->below, threshold),
                         (float)fmin(observer->above, threshold)};
    rdl_float_env_leave(&saved);
    return RDL_OK;
}

static rdl_status merge(rdl_observer *observer, const rdl_observer *other) {
    const rdl_observer_options *a = &observer->options, *b = &other->options;
    if (a->method != b->method || a->momentum != b->momentum || a->percentile != b->percentile) {
        return RDL_INVALID("observers must have the same options to merge, but one is %s with "
                           "momentum %g and percentile %g, and the other %s with %g and %g",
                           rdl_observer_method_name(a->method), a->momentum, a->percentile,
                           rdl_observer_method_name(b->method), b->momentum, b->percentile);
    }
    if (other->batches == 0) return RDL_OK;
    if (observer->histogram) rdl_histogram_merge(observer->histogram, other->histogram);
    const double theirs = (double)other->batches;
    take_extremes(observer, other->below, other->above, other->batches,
                  theirs / ((double)observer->batches + theirs));
    return RDL_OK;
}

rdl_status rdl_observer_merge(rdl_observer *observer, const rdl_observer *other) {
    if (!observer || !other) return RDL_INVALID("observer and other must not be NULL");
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    const rdl_status status = merge(observer, other);
    rdl_float_env_leave(&saved);
    return status;
}

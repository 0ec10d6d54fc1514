/* rdl_optimizer_step. The values of all parameters form one run, of which each worker takes a
 * share. A span of it is decoded, updated and encoded again while it is in cache. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "optimizer/parameter.h"
#include "optimizer/step_random.h"
#include "optimizer/update_rule.h"

enum {
    UNIT = RDL_NORM_SPANS * RDL_SPAN, /* Shares begin at whole units of a parameter. */
    WORK = 4,                         /* A value here costs about as much as this many roundings. */
};

typedef struct worker_workspace {
    _Alignas(64) float moments[RDL_MOMENTS][RDL_SPAN];
    float weights[RDL_SPAN];
    rdl_step_random random;
    rdl_moment_workspace moment;
} worker_workspace;

typedef struct step_job {
    rdl_team team;
    rdl_parameter_list list;
    worker_workspace *workspaces;
    rdl_scheme *weight_schemes[2]; /* float16 and bfloat16, if weights round stochastically. */
    rdl_norms *norms;              /* One a unit, at norms_of(); then the first holds their sum. */
    double *squares;               /* Where the norms go, if they are all that is wanted. */
    bool measuring;
    _Atomic int64_t skipped;
} step_job;

/* A worker on one parameter. */
typedef struct step_task {
    const step_job *job;
    worker_workspace *workspace;
    rdl_open_parameter parameter;
    rdl_update update;
    rdl_norms *norms;
    int64_t skipped;
} step_task;

static rdl_norms *norms_of(const step_job *job, size_t index) {
    return job->norms ? job->norms + job->list.starts[index] / UNIT + index : NULL;
}

static const uint32_t *draw(step_task *task, const rdl_scheme *scheme, int64_t begin,
                            int64_t count) {
    return rdl_step_random_at(&task->workspace->random, scheme->cast.random_bits, begin, count);
}

static void read_moments(step_task *task, int64_t begin, rdl_update_span *span) {
    for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!task->parameter.kept[i]) continue;
        span->moments[i] = rdl_moment_read(&task->parameter.moments[i], begin, span->count,
                                           task->workspace->moments[i], &task->workspace->moment);
    }
}

static double sum_of_squares(const step_task *task, const void *values, rdl_dtype dtype,
                             int64_t count) {
    return task->job->team.kernels.wide->only.squares(values, dtype, count);
}

static void measure_span(step_task *task, int64_t begin, rdl_update_span span) {
    rdl_norms *norms = task->norms + begin / UNIT;
    norms->weight += sum_of_squares(task, span.weight, span.weight_dtype, span.count);
    if (task->update.rule == RDL_UPDATE_LARS) {
        norms->other += sum_of_squares(task, span.gradient, span.gradient_dtype, span.count);
        return;
    }
    read_moments(task, begin, &span);
    span.directions = true;
    span.target = task->workspace->weights;
    span.target_dtype = RDL_FLOAT32;
    task->job->team.kernels.narrow->only.update(&span);
    norms->other += sum_of_squares(task, span.target, RDL_FLOAT32, span.count);
}

static bool update_fused(step_task *task, int64_t begin, const rdl_update_span *span) {
    const rdl_open_parameter *parameter = &task->parameter;
    if (!rdl_moments_fuse(parameter->moments, parameter->kept)) return false;
    rdl_fused_span fused = {.values = *span};
    for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!parameter->kept[i]) continue;
        fused.values.moments[i] = task->workspace->moments[i];
        fused.moments[i] = rdl_moment_fused_at(&parameter->moments[i], begin);
        fused.random = draw(task, fused.moments[i].scheme, begin, span->count);
    }
    const int64_t skipped = task->job->team.kernels.narrow->only.update_fused(&fused);
    task->skipped += rdl_max(0, skipped);
    return skipped >= 0;
}

static void update_in_stages(step_task *task, int64_t begin, rdl_update_span span) {
    const rdl_open_parameter *parameter = &task->parameter;
    read_moments(task, begin, &span);
    task->skipped += task->job->team.kernels.narrow->only.update(&span);

    /* Encoding leaves memory idle, so it fetches the next span's weights and gradients. */
    const char *next[2] = {(const char *)span.weight + span.count * parameter->weight.size,
                           (const char *)span.gradient + span.count * parameter->gradient.size};
    for (int i = 0; i < RDL_MOMENTS; i++) {
        const rdl_stored_moment *stored = &parameter->moments[i];
        if (!parameter->kept[i] || stored->in_place) continue;
        rdl_moment_write(stored, begin, span.count, span.moments[i],
                         draw(task, &stored->scheme, begin, span.count), next[i % 2],
                         &task->workspace->moment);
    }
}

static void update_span(step_task *task, int64_t begin, rdl_update_span span) {
    const rdl_kernels32 *kernels = task->job->team.kernels.narrow;
    void *weights = span.target;
    const rdl_scheme *weight_scheme =
        span.weight_dtype == RDL_FLOAT32
            ? NULL
            : task->job->weight_schemes[span.weight_dtype == RDL_BFLOAT16];
    if (weight_scheme) {
        span.target = task->workspace->weights;
        span.target_dtype = RDL_FLOAT32;
    }
    if (!update_fused(task, begin, &span)) update_in_stages(task, begin, span);
    if (weight_scheme) {
        kernels->values.encode(&(rdl_span){.scheme = weight_scheme,
                                           .source = span.target,
                                           .target = weights,
                                           .count = span.count,
                                           .random = draw(task, weight_scheme, begin, span.count)});
    }
}

static void run_staged(step_task *task, char *memory, int64_t begin, int64_t end) {
    const rdl_view *weight = &task->parameter.weight, *gradient = &task->parameter.gradient;
    char *second_half = memory ? memory + task->job->team.staging_size / 2 : NULL;
    const char *gradients = rdl_view_read(gradient, begin, end, second_half);
    rdl_view_read(weight, begin, end, memory);
    char *weights = rdl_view_target(weight, begin, memory);
    for (int64_t index = begin; index < end; index += RDL_SPAN) {
        char *place = weights + (index - begin) * weight->size;
        const rdl_update_span span = {.update = &task->update,
                                      .count = rdl_min(RDL_SPAN, end - index),
                                      .weight = place,
                                      .gradient = gradients + (index - begin) * gradient->size,
                                      .target = place,
                                      .weight_dtype = weight->dtype,
                                      .gradient_dtype = gradient->dtype,
                                      .target_dtype = weight->dtype};
        (task->job->measuring ? measure_span : update_span)(task, index, span);
    }
    if (!task->job->measuring) rdl_view_write(weight, begin, end, weights);
}

/* Where in a parameter the share of `worker` begins. */
static int64_t share_in(const step_job *job, size_t index, int worker) {
    const int64_t *starts = job->list.starts;
    const int64_t place = rdl_share_start(starts[job->list.count], 1, worker, job->team.workers);
    const int64_t inside = rdl_max(0, place - starts[index]);
    return rdl_min(rdl_ceil_div(inside, UNIT) * UNIT, starts[index + 1] - starts[index]);
}

static void step_worker(void *argument, int worker) {
    step_job *job = argument;
    step_task task = {.job = job, .workspace = job->workspaces + worker};
    for (size_t index = 0; index < job->list.count; index++) {
        const int64_t first = share_in(job, index, worker), last = share_in(job, index, worker + 1);
        if (first == last) continue;
        (void)rdl_parameter_open(&job->team, &job->list, index, &task.parameter);
        const double *squares = task.parameter.given.squares;
        if (squares && job->measuring && !job->squares) continue;
        rdl_step_random_start(&task.workspace->random, &job->team.kernels.narrow->only,
                              job->list.optimizer->seed, &task.parameter.given,
                              job->list.starts[index + 1] - job->list.starts[index]);
        task.norms = norms_of(job, index);
        const rdl_norms whole = squares ? (rdl_norms){squares[0], squares[1]} : (rdl_norms){0};
        const rdl_norms *norms = squares ? &whole : task.norms;
        task.update = rdl_update_at(job->list.optimizer, task.parameter.given.step,
                                    job->measuring ? NULL : norms);
        for (int64_t begin = first; begin < last; begin += RDL_STAGED) {
            run_staged(&task, rdl_team_staging(&job->team, worker), begin,
                       rdl_min(last, begin + RDL_STAGED));
        }
    }
    job->skipped += task.skipped;
}

static void measure_norms(step_job *job) {
    const size_t units = (size_t)(job->list.starts[job->list.count] / UNIT) + job->list.count;
    memset(job->norms, 0, units * sizeof *job->norms);
    job->measuring = true;
    rdl_executor_run(&job->team.executor, job->team.workers, step_worker, job);
    job->measuring = false;
    for (size_t index = 0; index < job->list.count; index++) {
        rdl_norms *norms = norms_of(job, index);
        const int64_t count = job->list.starts[index + 1] - job->list.starts[index];
        for (int64_t unit = 1; unit * UNIT < count; unit++) {
            norms->weight += norms[unit].weight;
            norms->other += norms[unit].other;
        }
        if (!job->squares) continue;
        job->squares[2 * index] = norms->weight;
        job->squares[2 * index + 1] = norms->other;
    }
}

/* Only a lack of memory can fail here, and nothing after it. */
static rdl_status prepare(const rdl_context *context, step_job *job) {
    const rdl_optimizer *optimizer = job->list.optimizer;
    const int64_t total = job->list.starts[job->list.count];
    rdl_status status =
        rdl_team_make(context, total * WORK, job->list.strided ? 2 * sizeof(float) : 0, &job->team);
    if (job->list.overlapping) job->team.workers = 1;

    void *workspaces = NULL, *norms = NULL;
    if (status == RDL_OK)
        status = rdl_allocate(job->team.workers, sizeof(worker_workspace), &workspaces);
    if (status == RDL_OK && rdl_optimizer_needs_norms(optimizer)) {
        status = rdl_allocate(total / UNIT + (int64_t)job->list.count, sizeof(rdl_norms), &norms);
    }
    job->workspaces = workspaces;
    job->norms = norms;
    return status == RDL_OK ? rdl_weight_schemes(optimizer, job->weight_schemes) : status;
}

/* With `squares`, only measures. */
static rdl_status run(rdl_context *context, const rdl_optimizer *given,
                      const rdl_parameter *parameters, size_t count, int64_t *skipped,
                      double *squares) {
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_optimizer optimizer;
    step_job job = {.list = {.optimizer = &optimizer, .array = parameters, .count = count}};
    rdl_status status = rdl_step_check(context, given, &optimizer, &job.team, &job.list);
    job.squares = squares;
    if (status == RDL_OK && squares && !rdl_optimizer_needs_norms(&optimizer)) {
        status = RDL_INVALID("%s takes no norms; it must have a max_update_ratio to be measured",
                             rdl_update_rule_name(optimizer.rule));
    }
    if (status == RDL_OK) status = prepare(context, &job);
    if (status == RDL_OK) {
        if (job.norms) measure_norms(&job);
        if (!squares) rdl_executor_run(&job.team.executor, job.team.workers, step_worker, &job);
        if (skipped) *skipped = job.skipped;
    }
    rdl_scheme_free(job.weight_schemes[0]);
    rdl_scheme_free(job.weight_schemes[1]);
    free(job.norms);
    free(job.workspaces);
    free(job.list.starts);
    rdl_team_free(&job.team);
    rdl_float_env_leave(&saved);
    return status;
}

rdl_status rdl_optimizer_step(rdl_context *context, const rdl_optimizer *optimizer,
                              const rdl_parameter *parameters, size_t count, int64_t *skipped) {
    return run(context, optimizer, parameters, count, skipped, NULL);
}

rdl_status rdl_optimizer_measure(rdl_context *context, const rdl_optimizer *optimizer,
                                 const rdl_parameter *parameters, size_t count, double *squares) {
    if (count > 0 && !squares) return RDL_INVALID("squares must not be NULL");
    return run(context, optimizer, parameters, count, NULL, squares);
}

rdl_status rdl_optimizer_check(rdl_context *context, const rdl_optimizer *given,
                               const rdl_parameter *parameters, size_t count) {
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_optimizer optimizer;
    step_job job = {.list = {.optimizer = &optimizer, .array = parameters, .count = count}};
    const rdl_status status = rdl_step_check(context, given, &optimizer, &job.team, &job.list);
    free(job.list.starts);
    rdl_team_free(&job.team);
    rdl_float_env_leave(&saved);
    return status;
}

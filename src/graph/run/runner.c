/* A runner takes a few samples at a time through the steps, in memory that it allocated once. */
#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/clock.h"
#include "core/float_env.h"
#include "core/status.h"
#include "graph/run/elementwise.h"
#include "graph/run/schedule.h"

/* Small samples go together as a *microbatch*, as long as their buffers stay in cache. */
enum { MICROBATCH_BYTES = 1 << 19, MOST_SAMPLES = 60 };

/* A microbatch with this much work repays waking the threads, which then also share its small
 * steps. No step counts for more than 1 / SERIES_STEPS of it, since one large step gains nothing.
 */
enum { SERIES_WORK = 1 << 20, SERIES_STEPS = 8 };

struct rdl_runner {
    rdl_context *context;
    const rdl_matmul_kernels *kernels;
    rdl_schedule schedule;
    int64_t samples, workspace_size;
    int64_t series_work; /* Of one sample. */
    int workers;
    uint8_t *memory;
    rdl_progress *progress; /* The workspaces follow in the same allocation. */
    char *workspaces;
};

static rdl_status allocate_cleared(int64_t count, int64_t size, void **memory) {
    const rdl_status status = rdl_allocate(count, size, memory);
    if (status == RDL_OK) memset(*memory, 0, (size_t)(count * size));
    return status;
}

static rdl_status set_up(const rdl_graph *graph, rdl_runner *runner) {
    rdl_executor executor;
    rdl_status status = rdl_executor_get(runner->context, &executor);
    if (status != RDL_OK) return status;
    const rdl_schedule *schedule = &runner->schedule;
    runner->kernels = rdl_matmul_kernels_for(executor.backend, executor.features);
    runner->workers = executor.num_threads;
    status = rdl_schedule_make(graph, runner->kernels, &runner->schedule);
    if (status != RDL_OK) return status;
    runner->samples =
        rdl_max(1, rdl_min(MOST_SAMPLES, MICROBATCH_BYTES / (schedule->memory_size + 1)));
    for (int64_t i = 0; i < schedule->step_count; i++) {
        runner->workspace_size =
            rdl_max(runner->workspace_size, rdl_round_up(schedule->steps[i].workspace_size, 64));
        if (schedule->steps[i].run)
            runner->series_work += rdl_min(schedule->steps[i].work, SERIES_WORK / SERIES_STEPS);
    }
    void *memory = NULL, *workspaces = NULL;
    status = allocate_cleared(runner->samples, schedule->memory_size, &memory);
    if (status == RDL_OK)
        status = allocate_cleared(
            runner->workers, (int64_t)sizeof(rdl_progress) + runner->workspace_size, &workspaces);
    runner->memory = memory;
    runner->progress = workspaces;
    if (workspaces) runner->workspaces = (char *)(runner->progress + runner->workers);
    return status;
}

rdl_status rdl_runner_create(rdl_context *context, const rdl_graph *converted,
                             rdl_runner **runner) {
    if (!converted || !runner) return RDL_INVALID("converted and runner must not be NULL");
    if (converted->stage != RDL_STAGE_CONVERTED)
        return RDL_INVALID("the graph cannot run until rdl_graph_convert() has converted it");
    rdl_runner *created = calloc(1, sizeof *created);
    if (!created) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a runner");
    created->context = context;
    const rdl_status status = set_up(converted, created);
    if (status != RDL_OK) {
        rdl_runner_free(created);
        return status;
    }
    *runner = created;
    return RDL_OK;
}

void rdl_runner_free(rdl_runner *runner) {
    if (!runner) return;
    rdl_schedule_free(&runner->schedule);
    free(runner->memory);
    free(runner->progress);
    free(runner);
}

/* Samples [first, first + samples) of a run. */
typedef struct microbatch {
    const rdl_runner *runner;
    const rdl_run *run;
    int64_t first, samples;
    rdl_step_task task;
    rdl_watch *watch;
} microbatch;

static uint8_t *address_of(const rdl_runner *runner, const rdl_array *array) {
    return runner->memory + runner->schedule.buffers[array->buffer].offset * runner->samples +
           array->offset * rdl_value_size(array);
}

static void step_worker(void *argument, int worker) {
    const microbatch *part = argument;
    rdl_step_task task = part->task;
    task.worker = worker;
    task.workspace = part->runner->workspaces + worker * part->runner->workspace_size;
    task.step->run(&task);
}

static void run_step(microbatch *part, const rdl_step *step) {
    const rdl_runner *runner = part->runner;
    rdl_executor executor;
    (void)rdl_executor_get(runner->context, &executor);
    const bool in_series = runner->series_work * part->samples >= SERIES_WORK;
    const int workers = rdl_workers_for(&executor, step->work * part->samples, in_series);
    part->task = (rdl_step_task){step,
                                 runner->kernels,
                                 part->samples,
                                 .output = address_of(runner, &step->output),
                                 .workers = (int)rdl_min(workers, runner->workers),
                                 .progress = runner->progress};
    for (int i = 0; i < part->task.workers; i++)
        atomic_store_explicit(&runner->progress[i].taken, 0, memory_order_relaxed);
    for (int i = 0; i < step->input_count; i++)
        part->task.inputs[i] = address_of(runner, &step->inputs[i]);
    if (step->port >= 0) {
        float *array = step->input_count == 0 ? (float *)part->run->inputs[step->port]
                                              : part->run->outputs[step->port];
        part->task.floats = array + part->first * step->output.count;
    }
    rdl_executor_run(&executor, part->task.workers, step_worker, part);
}

static void copy_codes(const microbatch *part, const rdl_array *result, uint8_t *codes) {
    const rdl_step copy = {
        .input_count = 1, .inputs = {*result}, .output = rdl_array_dense(*result, RDL_ROW_MAJOR)};
    rdl_run_copy_as_codes(&(rdl_step_task){
        &copy, .samples = part->samples, .inputs = {address_of(part->runner, result)},
        .output = codes + part->first * result->count, .workers = 1});
}

/* Whether the step would quantize a NaN that float nodes have made. */
static bool meets_nan(const microbatch *part, const rdl_step *step) {
    if (!step->refuses_nan) return false;
    rdl_executor executor;
    (void)rdl_executor_get(part->runner->context, &executor);
    return rdl_kernels_for(executor.backend)
               .narrow->values.find(address_of(part->runner, &step->inputs[0]), RDL_FLOAT32,
                                    part->samples * step->output.count, true, false) >= 0;
}

static rdl_status run_microbatch(microbatch *part) {
    const rdl_schedule *schedule = &part->runner->schedule;
    const rdl_run *run = part->run;
    for (const rdl_step *step = schedule->steps; step < schedule->steps + schedule->step_count;
         step++) {
        if (rdl_should_stop(part->watch)) break;
        const int64_t start = run->seconds ? rdl_nanoseconds() : 0;
        if (meets_nan(part, step))
            return RDL_FAIL(
                RDL_UNREPRESENTABLE,
                "on these inputs the model computes a NaN, which node %d cannot quantize",
                step->node);
        if (step->run) run_step(part, step);
        if (run->seconds) run->seconds[step->node] += 1e-9 * (double)(rdl_nanoseconds() - start);
        if (step->completes && run->codes && run->codes[step->node])
            copy_codes(part, &step->result, run->codes[step->node]);
    }
    return RDL_OK;
}

static rdl_status run_batch(const rdl_runner *runner, const rdl_run *run) {
    rdl_executor executor;
    (void)rdl_executor_get(runner->context, &executor);
    int64_t work = 0;
    for (int64_t i = 0; i < runner->schedule.step_count; i++)
        work += rdl_min(runner->schedule.steps[i].work, INT32_MAX);
    work = rdl_min(work, INT32_MAX) * rdl_min(run->batch, INT32_MAX);
    rdl_watch watch;
    microbatch part = {runner, run, .watch = rdl_watch_start(&executor, work, &watch)};
    rdl_status status = RDL_OK;
    for (; status == RDL_OK && part.first < run->batch && !rdl_should_stop(part.watch);
         part.first += part.samples) {
        part.samples = rdl_min(runner->samples, run->batch - part.first);
        status = run_microbatch(&part);
    }
    return rdl_watch_end(part.watch, status);
}

static rdl_status check_port(const rdl_runner *runner, const rdl_run *run, const rdl_step *step) {
    const bool input = step->input_count == 0;
    const float *const *arrays = input ? run->inputs : (const float *const *)run->outputs;
    if (!arrays || !arrays[step->port])
        return RDL_INVALID("%s %d must not be NULL", input ? "input" : "output", step->port);
    int64_t sizes[RDL_AXES], count = 0;
    memcpy(sizes, step->output.sizes, sizeof sizes);
    sizes[0] = run->batch;
    const rdl_shape shape = {step->output.rank, sizes};
    rdl_executor executor;
    rdl_status status = rdl_shape_count("the batch", shape, &count);
    if (status == RDL_OK) status = rdl_executor_get(runner->context, &executor);
    if (status != RDL_OK || !input) return status;
    const int64_t index =
        rdl_kernels_for(executor.backend)
            .narrow->values.find(arrays[step->port], RDL_FLOAT32, count, true, false);
    if (index < 0) return RDL_OK;
    return RDL_FAIL(RDL_UNREPRESENTABLE,
                    "the value at index %s of input %d is NaN, which no code stands for",
                    rdl_shape_print_index(shape, index).text, step->port);
}

rdl_status rdl_runner_run(rdl_runner *runner, const rdl_run *given) {
    if (!runner || !given) return RDL_INVALID("runner and run must not be NULL");
    const rdl_schedule *schedule = &runner->schedule;
    rdl_run run;
    rdl_status status = rdl_read_struct("rdl_run", given, &run, sizeof run);
    if (status == RDL_OK && run.batch < 0)
        return RDL_INVALID("batch is %" PRId64 "; it must not be negative", run.batch);
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    for (int64_t i = 0; status == RDL_OK && run.batch > 0 && i < schedule->step_count; i++) {
        if (schedule->steps[i].port >= 0) status = check_port(runner, &run, &schedule->steps[i]);
    }
    if (status == RDL_OK && run.seconds)
        memset(run.seconds, 0, (size_t)schedule->node_count * sizeof *run.seconds);
    if (status == RDL_OK) status = run_batch(runner, &run);
    rdl_float_env_leave(&saved);
    return status;
}

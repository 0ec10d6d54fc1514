/* A runner takes a few samples at a time through the steps, in memory that it allocated once. */
#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core/float_env.h"
#include "core/status.h"
#include "graph/graph.h"
#include "graph/run/steps.h"

/* Small samples go together, as long as their buffers stay in cache. */
enum { PASS_BYTES = 1 << 19, MOST_SAMPLES = 60 };

/* A pass with this much work repays waking the threads, which then also share its small steps.
 * A sample's work counts only so far as it is spread over several steps. */
enum { SERIES_WORK = 1 << 20, SERIES_STEPS = 8 };

struct rdl_runner {
    rdl_context *context;
    const rdl_matmul_kernels *kernels;
    rdl_schedule schedule;
    int64_t samples, room_size;
    int64_t series_work; /* Of one sample. */
    int workers;
    uint8_t *memory;
    char *rooms;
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
    runner->kernels = rdl_matmul_kernels_for(executor.backend, executor.dot_products);
    runner->workers = executor.num_threads;
    status = rdl_schedule_make(graph, runner->kernels, &runner->schedule);
    if (status != RDL_OK) return status;
    runner->samples = rdl_max(1, rdl_min(MOST_SAMPLES, PASS_BYTES / (schedule->memory_size + 1)));
    for (int64_t i = 0; i < schedule->step_count; i++) {
        runner->room_size = rdl_max(runner->room_size, rdl_round_up(schedule->steps[i].room, 64));
        if (schedule->steps[i].run)
            runner->series_work += rdl_min(schedule->steps[i].work, SERIES_WORK / SERIES_STEPS);
    }
    void *memory = NULL, *rooms = NULL;
    status = allocate_cleared(runner->samples, schedule->memory_size, &memory);
    if (status == RDL_OK) status = allocate_cleared(runner->workers, runner->room_size, &rooms);
    runner->memory = memory;
    runner->rooms = rooms;
    return status;
}

rdl_status rdl_runner_create(rdl_context *context, const rdl_graph *converted,
                             rdl_runner **runner) {
    if (!converted || !runner) return RDL_INVALID("converted and runner must not be NULL");
    if (!rdl_graph_is_converted(converted))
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
    free(runner->rooms);
    free(runner);
}

/* Samples [first, first + samples) of a run. */
typedef struct pass {
    const rdl_runner *runner;
    const rdl_run *run;
    int64_t first, samples;
    rdl_step_task task;
    rdl_watch *watch;
} pass;

static uint8_t *address_of(const rdl_runner *runner, const rdl_array *array) {
    return runner->memory + runner->schedule.buffers[array->buffer].place * runner->samples +
           array->offset * rdl_value_size(array);
}

static void step_worker(void *argument, int worker) {
    const pass *p = argument;
    rdl_step_task task = p->task;
    task.worker = worker;
    task.room = p->runner->rooms + worker * p->runner->room_size;
    task.step->run(&task);
}

static void run_step(pass *p, const rdl_step *step) {
    const rdl_runner *runner = p->runner;
    rdl_executor executor;
    (void)rdl_executor_get(runner->context, &executor);
    const bool in_series = runner->series_work * p->samples >= SERIES_WORK;
    const int workers = rdl_workers_for(&executor, step->work * p->samples, in_series);
    p->task = (rdl_step_task){step, runner->kernels, p->samples,
                              .output = address_of(runner, &step->output),
                              .workers = (int)rdl_min(workers, runner->workers)};
    for (int i = 0; i < step->input_count; i++)
        p->task.inputs[i] = address_of(runner, &step->inputs[i]);
    if (step->port >= 0) {
        float *array = step->input_count == 0 ? (float *)p->run->inputs[step->port]
                                              : p->run->outputs[step->port];
        p->task.floats = array + p->first * step->output.count;
    }
    rdl_executor_run(&executor, p->task.workers, step_worker, p);
}

static void copy_codes(const pass *p, const rdl_array *result, uint8_t *codes) {
    const rdl_step copy = {.input_count = 1,
                           .inputs = {*result},
                           .output = rdl_array_dense(*result, false),
                           .flip = (uint8_t)rdl_unsigned_code(result->grid, 0)};
    rdl_run_copy(&(rdl_step_task){&copy, .samples = p->samples,
                                  .inputs = {address_of(p->runner, result)},
                                  .output = codes + p->first * result->count, .workers = 1});
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Whether the step would quantize a NaN that float nodes have made. */
static bool meets_nan(const pass *p, const rdl_step *step) {
    if (step->run != rdl_run_quantize || step->input_count == 0) return false;
    rdl_executor executor;
    (void)rdl_executor_get(p->runner->context, &executor);
    return rdl_kernels_for(executor.backend)
               .narrow->values.find(address_of(p->runner, &step->inputs[0]), RDL_FLOAT32,
                                    p->samples * step->output.count, true, false) >= 0;
}

static rdl_status run_pass(pass *p) {
    const rdl_schedule *schedule = &p->runner->schedule;
    const rdl_run *run = p->run;
    for (const rdl_step *step = schedule->steps; step < schedule->steps + schedule->step_count;
         step++) {
        if (rdl_should_stop(p->watch)) break;
        const double start = run->seconds ? seconds_now() : 0;
        if (meets_nan(p, step))
            return RDL_FAIL(
                RDL_UNREPRESENTABLE,
                "on these inputs the model computes a NaN, which node %d cannot quantize",
                step->node);
        if (step->run) run_step(p, step);
        if (run->seconds) run->seconds[step->node] += seconds_now() - start;
        if (step->completes && run->codes && run->codes[step->node])
            copy_codes(p, &step->result, run->codes[step->node]);
    }
    return RDL_OK;
}

static rdl_status run_passes(const rdl_runner *runner, const rdl_run *run) {
    rdl_executor executor;
    (void)rdl_executor_get(runner->context, &executor);
    int64_t work = 0;
    for (int64_t i = 0; i < runner->schedule.step_count; i++)
        work += rdl_min(runner->schedule.steps[i].work, INT32_MAX);
    work = rdl_min(work, INT32_MAX) * rdl_min(run->batch, INT32_MAX);
    rdl_watch watch;
    pass p = {runner, run, .watch = rdl_watch_start(&executor, work, &watch)};
    rdl_status status = RDL_OK;
    for (; status == RDL_OK && p.first < run->batch && !rdl_should_stop(p.watch);
         p.first += p.samples) {
        p.samples = rdl_min(runner->samples, run->batch - p.first);
        status = run_pass(&p);
    }
    return rdl_watch_end(p.watch, status);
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
    if (status == RDL_OK) status = run_passes(runner, &run);
    rdl_float_env_leave(&saved);
    return status;
}

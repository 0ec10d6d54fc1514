/* Taking matmuls through their drivers' stages together, so that threads meet once for all of them.
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "matmul/driver.h"

enum { RESULT_STRIDE = RDL_BLOCK_ROWS + RDL_PADDING };

typedef struct job_group {
    rdl_matmul_job **jobs;
    int count;
} job_group;

static void write_empty_sums(rdl_matmul_job *job) {
    uint32_t results[RESULT_STRIDE];
    for (int64_t column = 0; column < job->n; column += RDL_BLOCK_ROWS) {
        const int64_t count = rdl_min(RDL_BLOCK_ROWS, job->n - column);
        memset(results, 0, sizeof results);
        job->kernels->finish(&(rdl_epilogue){.sums = results,
                                             .rows = 1,
                                             .columns = count,
                                             .bias = job->bias ? job->bias + column : NULL,
                                             .function = job->given.function});
        for (int64_t row = 0; row < job->m; row++)
            rdl_matmul_write(job, row, column, count, results);
    }
}

static bool packs_alike(const rdl_matmul_job *a, const rdl_matmul_job *b) {
    return a->given.x == b->given.x && a->given.quantized_x == b->given.quantized_x &&
           a->given.activations == b->given.activations && a->driver == b->driver &&
           !memcmp(&a->packing, &b->packing, sizeof a->packing);
}

static void take_memory(const job_group *group, rdl_arena *arena) {
    for (int i = 0; i < group->count; i++) {
        rdl_matmul_job *job = group->jobs[i];
        job->count = rdl_min(job->m, job->packing.most);
        const int64_t rows = rdl_round_up(job->count, job->packing.grain);
        job->shares_packed = i > 0 && packs_alike(job, group->jobs[i - 1]);
        if (job->shares_packed) {
            job->packed = group->jobs[i - 1]->packed;
            job->row_terms = group->jobs[i - 1]->row_terms;
        } else {
            job->packed = rdl_arena_take(arena, rows, job->packing.row_size);
            job->row_terms = rdl_arena_take(arena, rows, sizeof *job->row_terms);
        }
        job->progress = rdl_arena_take(arena, job->team.workers, sizeof *job->progress);
        job->workspaces = rdl_arena_take(arena, job->team.workers, sizeof *job->workspaces);
        for (int worker = 0; worker < job->team.workers; worker++) {
            rdl_matmul_workspace unplaced;
            rdl_matmul_workspace *workspace =
                job->workspaces ? &job->workspaces[worker] : &unplaced;
            *workspace = (rdl_matmul_workspace){0};
            job->driver->take_workspace(job, arena, workspace);
        }
    }
}

static int packers_of(const rdl_matmul_job *job) {
    const int64_t tiles = job->shares_packed ? 0 : rdl_ceil_div(job->count, job->packing.tile);
    return (int)rdl_min(job->team.workers, tiles);
}

static void pack_worker(void *argument, int worker) {
    const job_group *group = argument;
    for (int i = 0; i < group->count; i++) {
        const rdl_matmul_job *job = group->jobs[i];
        const int packers = packers_of(job);
        if (worker >= packers) continue;
        job->driver->pack(job, worker,
                          rdl_share_start(job->count, job->packing.tile, worker, packers),
                          rdl_share_start(job->count, job->packing.tile, worker + 1, packers));
    }
}

static void multiply_worker(void *argument, int worker) {
    const job_group *group = argument;
    for (int i = 0; i < group->count; i++) {
        if (group->jobs[i]->count > 0) group->jobs[i]->driver->multiply(group->jobs[i], worker);
    }
}

int64_t rdl_matmul_claim(const rdl_matmul_job *job, int worker, int64_t total, int64_t step,
                         int *turn, int64_t *first) {
    if (rdl_should_stop(job->team.watch)) return 0;
    return rdl_take_items(job->progress, worker, job->team.workers, total, step, turn, first);
}

/* Moves each matmul on to its next rows. Returns how many workers can pack them: 0 at the end. */
static int advance(const job_group *group, int64_t round) {
    int packers = 0;
    for (int i = 0; i < group->count; i++) {
        rdl_matmul_job *job = group->jobs[i];
        job->first = rdl_min(job->m, round * job->packing.most);
        job->count = rdl_min(job->packing.most, job->m - job->first);
        packers = (int)rdl_max(packers, packers_of(job));
        for (int worker = 0; worker < job->team.workers; worker++)
            atomic_init(&job->progress[worker].taken, 0);
    }
    return packers;
}

rdl_status rdl_matmul_run(rdl_matmul_job **jobs, int count) {
    job_group group = {jobs, 0};
    for (int i = 0; i < count; i++) {
        if (jobs[i]->k == 0) {
            write_empty_sums(jobs[i]);
        } else {
            rdl_matmul_plan(jobs[i]);
            jobs[group.count++] = jobs[i];
        }
    }
    if (group.count == 0) return RDL_OK;
    const rdl_team *team = &jobs[0]->team;
    rdl_arena arena = {0};
    take_memory(&group, &arena);
    void *memory;
    const rdl_status status = rdl_allocate(arena.used, 1, &memory);
    if (status != RDL_OK) return status;
    take_memory(&group, &(rdl_arena){memory, 0});
    for (int64_t round = 0; !rdl_should_stop(team->watch); round++) {
        const int packers = advance(&group, round);
        if (packers == 0) break;
        rdl_executor_run(&team->executor, packers, pack_worker, &group);
        rdl_executor_run(&team->executor, team->workers, multiply_worker, &group);
    }
    free(memory);
    return RDL_OK;
}

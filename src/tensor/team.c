#include "tensor/team.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core/pool.h"
#include "core/status.h"
#include "tensor/view.h"

enum { CACHE_LINE = 64 };

/* The fewest values worth a thread. The library's pool has to wake one; a framework's is usually
 * awake already. */
enum { ASLEEP_GRAIN = 131072, AWAKE_GRAIN = 16384 };

int rdl_workers_for(const rdl_executor *executor, int64_t count, bool in_series) {
    const bool awake = in_series || executor->parallel_for != rdl_pool_run;
    const int64_t worthwhile = awake ? count / AWAKE_GRAIN : count / ASLEEP_GRAIN;
    return (int)rdl_max(1, rdl_min(worthwhile, executor->num_threads));
}

rdl_status rdl_team_make(const rdl_context *context, int64_t count, int64_t staged_bytes,
                         rdl_team *team) {
    rdl_status status = rdl_executor_get(context, &team->executor);
    if (status != RDL_OK) return status;
    team->watch = NULL;
    team->kernels = rdl_kernels_for(team->executor.backend);
    team->workers = rdl_workers_for(&team->executor, count, false);
    const int awake = rdl_workers_for(&team->executor, count, true);
    if (awake > team->workers && rdl_pool_note_call()) team->workers = awake;
    team->staging_size = rdl_min(count, RDL_STAGED) * staged_bytes;
    void *staging = NULL;
    if (team->staging_size > 0) status = rdl_allocate(team->workers, team->staging_size, &staging);
    team->staging = staging;
    return status;
}

void rdl_team_free(rdl_team *team) { free(team->staging); }

int64_t rdl_share_start(int64_t count, int64_t unit, int worker, int workers) {
    if (worker == 0) return 0;
    if (worker == workers) return count;
    const int64_t units = rdl_ceil_div(count, unit);
    return rdl_min(count, (units / workers * worker + rdl_min(worker, units % workers)) * unit);
}

int64_t rdl_take_items(rdl_progress *progress, int worker, int workers, int64_t count, int64_t step,
                       int *turn, int64_t *first) {
    for (; *turn < workers; ++*turn) {
        const int owner = (worker + *turn) % workers;
        const int64_t last = rdl_share_start(count, 1, owner + 1, workers);
        *first = rdl_share_start(count, 1, owner, workers) +
                 atomic_fetch_add(&progress[owner].taken, step);
        if (*first < last) return rdl_min(step, last - *first);
    }
    return 0;
}

rdl_status rdl_allocate(int64_t count, int64_t size, void **memory) {
    size_t bytes;
    *memory = NULL;
    if (!__builtin_mul_overflow(count, size, &bytes) && bytes <= PTRDIFF_MAX) {
        *memory = aligned_alloc(CACHE_LINE, (bytes / CACHE_LINE + 1) * CACHE_LINE);
    }
    if (*memory) return RDL_OK;
    return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for %" PRId64 " times %" PRId64 " bytes",
                    count, size);
}

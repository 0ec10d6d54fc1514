/* The workers of one call, each with a fixed share of the work and room for its staging buffers. */
#ifndef RDL_TENSOR_TEAM_H
#define RDL_TENSOR_TEAM_H

#include "core/watch.h"
#include "kernels/kernels.h"

typedef struct rdl_team {
    rdl_executor executor;
    rdl_kernels kernels;
    int workers;
    char *staging;
    int64_t staging_size;
    rdl_watch *watch; /* NULL unless the call sets one. */
} rdl_team;

/* How many threads `count` values are worth. A series of jobs keeps the pool's threads awake. */
int rdl_workers_for(const rdl_executor *executor, int64_t count, bool in_series);

/* For work on `count` values, of which a staging buffer takes `staged_bytes` each; 0 if none is
 * strided. Follow a success with rdl_team_free(). */
rdl_status rdl_team_make(const rdl_context *context, int64_t count, int64_t staged_bytes,
                         rdl_team *team);
void rdl_team_free(rdl_team *team);

static inline char *rdl_team_staging(const rdl_team *team, int worker) {
    return team->staging ? team->staging + worker * team->staging_size : NULL;
}

/* Where share `worker` of `workers` begins in [0, count): a multiple of `unit`, or `count`. */
int64_t rdl_share_start(int64_t count, int64_t unit, int worker, int workers);

/* How many items of one worker's share have been taken, by any worker. It starts at 0. */
typedef struct rdl_progress {
    _Alignas(64) _Atomic int64_t taken;
} rdl_progress;

/* Gives a worker up to `step` of `count` items at a time, as [first, first + result), and at last
 * 0: those of its own share, which is one stream of memory, and then what slower workers have left
 * of theirs. `progress` has an entry for each worker, and `*turn` starts at 0. */
int64_t rdl_take_items(rdl_progress *progress, int worker, int workers, int64_t count, int64_t step,
                       int *turn, int64_t *first);

/* `count` items of `size` bytes, aligned to a cache line. Release them with free(). */
rdl_status rdl_allocate(int64_t count, int64_t size, void **memory);

#endif

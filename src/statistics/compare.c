/* rdl_compare. Each slice of RDL_STAGED values has its own sums, and those are added in order. */
#include <stdlib.h>

#include "core/float_env.h"
#include "core/status.h"
#include "tensor/team.h"
#include "tensor/view.h"

typedef struct compare_job {
    rdl_team team;
    rdl_view reference, other;
    rdl_sums *sums;
} compare_job;

static void compare_worker(void *argument, int worker) {
    const compare_job *job = argument;
    const rdl_view *a = &job->reference, *b = &job->other;
    char *first = rdl_team_staging(&job->team, worker);
    char *second = first ? first + rdl_min(a->count, RDL_STAGED) * a->size : NULL;
    const int64_t last = rdl_share_start(a->count, RDL_STAGED, worker + 1, job->team.workers);
    for (int64_t begin = rdl_share_start(a->count, RDL_STAGED, worker, job->team.workers);
         begin < last; begin += RDL_STAGED) {
        const int64_t end = rdl_min(last, begin + RDL_STAGED);
        job->sums[begin / RDL_STAGED] = job->team.kernels.wide->only.compare(
            rdl_view_read(a, begin, end, first), a->dtype, rdl_view_read(b, begin, end, second),
            b->dtype, end - begin);
    }
}

static void add_up(const rdl_sums *sums, int64_t count, rdl_difference *total) {
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    for (int64_t i = 0; i < count; i++) {
        total->signal += sums[i].signal;
        total->noise += sums[i].noise;
        total->flushed += sums[i].flushed;
        total->not_finite += sums[i].not_finite;
        if (sums[i].max_error > total->max_error) total->max_error = sums[i].max_error;
    }
    rdl_float_env_leave(&saved);
}

rdl_status rdl_compare(rdl_context *context, const rdl_tensor *reference, const rdl_tensor *other,
                       rdl_difference *difference) {
    if (!difference) return RDL_INVALID("difference must not be NULL");
    compare_job job;
    const rdl_view *a = &job.reference, *b = &job.other;
    rdl_status status = rdl_view_input("reference", reference, &job.reference);
    if (status == RDL_OK) status = rdl_view_input("other", other, &job.other);
    if (status == RDL_OK) status = rdl_shape_match("other", b->shape, "reference", a->shape);
    if (status != RDL_OK) return status;
    const int64_t staged_bytes = a->dense && b->dense ? 0 : a->size + b->size;
    status = rdl_team_make(context, a->count, staged_bytes, &job.team);
    if (status != RDL_OK) return status;

    const int64_t slices = rdl_ceil_div(a->count, RDL_STAGED);
    void *sums;
    status = rdl_allocate(slices, sizeof(rdl_sums), &sums);
    if (status == RDL_OK) {
        job.sums = sums;
        rdl_executor_run(&job.team.executor, job.team.workers, compare_worker, &job);
        rdl_difference total = {0};
        add_up(job.sums, slices, &total);
        status = rdl_write_struct("rdl_difference", difference, &total, sizeof total);
    }
    free(sums);
    rdl_team_free(&job.team);
    return status;
}

/* rdl_mean. Each slice of RDL_STAGED values has its own sum, and those are added in order. */
#include <math.h>
#include <stdlib.h>

#include "core/float_env.h"
#include "core/status.h"
#include "tensor/team.h"
#include "tensor/view.h"

typedef struct mean_job {
    rdl_team team;
    rdl_view x;
    double *sums;
} mean_job;

static void mean_worker(void *argument, int worker) {
    const mean_job *job = argument;
    const rdl_view *x = &job->x;
    char *slice = rdl_team_staging(&job->team, worker);
    const int64_t last = rdl_share_start(x->count, RDL_STAGED, worker + 1, job->team.workers);
    for (int64_t begin = rdl_share_start(x->count, RDL_STAGED, worker, job->team.workers);
         begin < last; begin += RDL_STAGED) {
        const int64_t end = rdl_min(last, begin + RDL_STAGED);
        job->sums[begin / RDL_STAGED] = job->team.kernels.wide->only.sum(
            rdl_view_read(x, begin, end, slice), x->dtype, end - begin);
    }
}

static void finish(const mean_job *job, int64_t slices, double *mean) {
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    double total = 0;
    for (int64_t i = 0; i < slices; i++)
        total += job->sums[i];
    *mean = slices == 0 || isnan(total) ? (double)NAN : total / (double)job->x.count;
    rdl_float_env_leave(&saved);
}

rdl_status rdl_mean(rdl_context *context, const rdl_tensor *x, double *mean) {
    if (!mean) return RDL_INVALID("mean must not be NULL");
    mean_job job;
    rdl_status status = rdl_view_input("x", x, &job.x);
    if (status != RDL_OK) return status;
    status = rdl_team_make(context, job.x.count, job.x.dense ? 0 : job.x.size, &job.team);
    if (status != RDL_OK) return status;

    const int64_t slices = rdl_ceil_div(job.x.count, RDL_STAGED);
    void *sums;
    status = rdl_allocate(slices, sizeof(double), &sums);
    if (status == RDL_OK) {
        job.sums = sums;
        rdl_executor_run(&job.team.executor, job.team.workers, mean_worker, &job);
        finish(&job, slices, mean);
    }
    free(sums);
    rdl_team_free(&job.team);
    return status;
}

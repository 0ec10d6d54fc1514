/* rdl_dequantize_add. Values are decoded a few at a time, and added while they are in cache. */
#include <math.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "quantize/decoder.h"

enum { AT_ONCE = 1024 };

typedef struct add_job {
    rdl_team team;
    rdl_decoder decoder;
    rdl_view total;
    float alpha, beta;
} add_job;

static void add_decoded(const float *restrict values, int64_t count, float alpha, float beta,
                        char *restrict total) {
    for (int64_t i = 0; i < count; i++) {
        float sum;
        memcpy(&sum, total + i * (int64_t)sizeof sum, sizeof sum);
        sum = alpha * values[i] + beta * sum;
        sum = isnan(sum) ? NAN : sum;
        memcpy(total + i * (int64_t)sizeof sum, &sum, sizeof sum);
    }
}

static void add_worker(void *argument, int worker) {
    const add_job *job = argument;
    const rdl_view *total = &job->total;
    _Alignas(64) char staging[AT_ONCE * sizeof(float)];
    _Alignas(64) float values[AT_ONCE];
    const int64_t last = rdl_share_start(total->count, AT_ONCE, worker + 1, job->team.workers);
    for (int64_t begin = rdl_share_start(total->count, AT_ONCE, worker, job->team.workers);
         begin < last; begin += AT_ONCE) {
        const int64_t end = rdl_min(last, begin + AT_ONCE);
        rdl_decoder_values(&job->decoder, begin, end, values);
        rdl_view_read(total, begin, end, staging);
        char *target = rdl_view_target(total, begin, staging);
        add_decoded(values, end - begin, job->alpha, job->beta, target);
        rdl_view_write(total, begin, end, target);
    }
}

static rdl_status check_total(const add_job *job) {
    const rdl_storage *storage = &job->decoder.storage;
    const rdl_view *total = &job->total;
    if (total->dtype != RDL_FLOAT32) {
        return RDL_INVALID("total has dtype %s; it must be float32", rdl_dtype_name(total->dtype));
    }
    const rdl_status status =
        rdl_shape_match("total", total->shape, "the quantized tensor", storage->shape);
    return status == RDL_OK ? rdl_storage_check_apart(storage, "total", total->extent) : status;
}

rdl_status rdl_dequantize_add(rdl_context *context, const rdl_quantized *quantized, float alpha,
                              float beta, const rdl_tensor *total) {
    add_job job;
    job.alpha = alpha;
    job.beta = beta;
    rdl_status status = rdl_view_output("total", total, &job.total);
    if (status == RDL_OK) status = rdl_storage_open("quantized", quantized, &job.decoder.storage);
    if (status == RDL_OK) status = check_total(&job);
    if (status != RDL_OK || job.total.count == 0) return status;
    status = rdl_team_make(context, job.total.count, 0, &job.team);
    if (status != RDL_OK) return status;

    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    status = rdl_decoder_open(&job.team, RDL_FLOAT32, &job.decoder);
    if (status == RDL_OK) rdl_executor_run(&job.team.executor, job.team.workers, add_worker, &job);
    rdl_decoder_close(&job.decoder);
    rdl_float_env_leave(&saved);
    rdl_team_free(&job.team);
    return status;
}

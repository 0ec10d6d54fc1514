/* rdl_dequantize_rows */
#include <inttypes.h>

#include "core/float_env.h"
#include "core/status.h"
#include "quantize/decoder.h"

typedef struct rows_job {
    rdl_team team;
    rdl_decoder decoder;
    rdl_view out;
    const int64_t *rows;
} rows_job;

static void rows_worker(void *argument, int worker) {
    const rows_job *job = argument;
    const int64_t count = job->out.shape.sizes[0], width = job->out.shape.sizes[1];
    const int64_t last = rdl_share_start(count, 1, worker + 1, job->team.workers);
    for (int64_t i = rdl_share_start(count, 1, worker, job->team.workers); i < last; i++) {
        for (int64_t column = 0; column < width; column += RDL_STAGED) {
            const int64_t length = rdl_min(RDL_STAGED, width - column);
            const int64_t from = job->rows[i] * width + column, to = i * width + column;
            char *target = rdl_view_target(&job->out, to, rdl_team_staging(&job->team, worker));
            rdl_decoder_values(&job->decoder, from, from + length, target);
            rdl_view_write(&job->out, to, to + length, target);
        }
    }
}

static rdl_status check_rows(const rows_job *job) {
    const rdl_shape shape = job->decoder.storage.shape, out = job->out.shape;
    if (shape.rank != 2 || out.rank != 2 || out.sizes[1] != shape.sizes[1]) {
        return RDL_INVALID("quantized has shape %s and out %s; they must be matrices of one width",
                           rdl_shape_print(shape).text, rdl_shape_print(out).text);
    }
    if (out.sizes[0] > 0 && !job->rows) return RDL_INVALID("rows must not be NULL");
    const rdl_extent rows = rdl_extent_of(job->rows, (size_t)out.sizes[0] * sizeof *job->rows);
    if (rdl_extents_overlap(rows, job->out.extent)) {
        return RDL_INVALID("out overlaps rows; they must not share memory");
    }
    for (int64_t i = 0; i < out.sizes[0]; i++) {
        if (job->rows[i] >= 0 && job->rows[i] < shape.sizes[0]) continue;
        return RDL_INVALID("row %" PRId64 ", at index %" PRId64 ", is not one of the %" PRId64
                           " rows",
                           job->rows[i], i, shape.sizes[0]);
    }
    return rdl_storage_check_apart(&job->decoder.storage, "out", job->out.extent);
}

rdl_status rdl_dequantize_rows(rdl_context *context, const rdl_quantized *quantized,
                               const int64_t *rows, const rdl_tensor *out) {
    rows_job job;
    job.rows = rows;
    rdl_status status = rdl_view_output("out", out, &job.out);
    if (status == RDL_OK) status = rdl_storage_open("quantized", quantized, &job.decoder.storage);
    if (status == RDL_OK) status = check_rows(&job);
    if (status != RDL_OK || job.out.count == 0) return status;
    status = rdl_team_make(context, job.out.count, job.out.dense ? 0 : job.out.size, &job.team);
    if (status != RDL_OK) return status;

    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    status = rdl_decoder_open(&job.team, job.out.dtype, &job.decoder);
    if (status == RDL_OK) rdl_executor_run(&job.team.executor, job.team.workers, rows_worker, &job);
    rdl_decoder_close(&job.decoder);
    rdl_float_env_leave(&saved);
    rdl_team_free(&job.team);
    return status;
}

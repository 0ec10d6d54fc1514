/* rdl_packed_cache_decode: each block goes from codes to its place while it is in the cache. */
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "transformer/call.h"

typedef struct decoding {
    rdl_layer_call call;
    int64_t matrices, padded; /* The second is the floats in a padded matrix. */
    float *workspaces;        /* Two such matrices for each worker. */
    int workers;
} decoding;

typedef struct place {
    int64_t block, sequence, head;
} place;

static void read_row(const rdl_layer_call *call, const rdl_cache *cache, place at, int64_t row,
                     float *out) {
    call->matmul->widen(rdl_cache_row(cache, at.sequence, at.head, row), (int)cache->dtype,
                        call->head_width, 1, out);
}

static void store_block(const rdl_layer_call *call, place at, float *rows, const rdl_cache *sinks,
                        float *spare, const rdl_cache *out) {
    const int64_t width = call->head_width, first = at.block * RDL_CACHE_BLOCK;
    const int64_t sink = rdl_sink_of(&call->packed, at.sequence);
    if (sink >= first && sink < first + RDL_CACHE_BLOCK) {
        read_row(call, sinks, at, 0, spare);
        memcpy(rows + (sink - first) * width, spare, (size_t)width * sizeof *spare);
    }
    const bool dense = out->token_stride == width * rdl_dtype_size(out->dtype);
    const int64_t together = dense ? RDL_CACHE_BLOCK : 1;
    for (int64_t i = 0; i < RDL_CACHE_BLOCK; i += together)
        rdl_store_floats(call, rows + i * width, together * width, out->dtype,
                         rdl_cache_row(out, at.sequence, at.head, first + i));
}

static void scale_and_shift(float *restrict x, const float *restrict scales,
                            const float *restrict means, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        x[i] = means[i] + scales[i] * x[i];
}

static void decode_matrix(const rdl_layer_call *call, int64_t index, float *rows, float *spare) {
    const rdl_packed_tokens *packed = &call->packed;
    const int64_t width = call->head_width, count = width * RDL_CACHE_BLOCK;
    const int64_t heads = index / call->key_heads;
    const place at = {heads / call->batch, heads % call->batch, index % call->key_heads};

    rdl_decoder_values(&packed->keys.decoder, index * count, (index + 1) * count, spare);
    call->kernels->hadamard(spare, count, rdl_hadamard_order(width), RDL_CACHE_BLOCK);
    call->matmul->transpose(spare, sizeof(float[RDL_CACHE_BLOCK]), width, RDL_CACHE_BLOCK, rows,
                            width * (int64_t)sizeof(float));
    read_row(call, &packed->key_scales, at, 0, spare);
    read_row(call, &packed->key_means, at, at.block, spare + width);
    for (int64_t i = 0; i < count; i += width)
        scale_and_shift(rows + i, spare, spare + width, width);
    store_block(call, at, rows, &packed->sink_keys, spare, &call->keys);

    rdl_decoder_values(&packed->values.decoder, index * count, (index + 1) * count, rows);
    call->kernels->hadamard(rows, count, rdl_hadamard_order(width), 1);
    store_block(call, at, rows, &packed->sink_values, spare, &call->values);
}

static void decode_worker(void *argument, int worker) {
    const decoding *job = argument;
    float *workspace = job->workspaces + 2 * job->padded * worker;
    const int64_t last = rdl_share_start(job->matrices, 1, worker + 1, job->workers);
    for (int64_t i = rdl_share_start(job->matrices, 1, worker, job->workers); i < last; i++)
        decode_matrix(&job->call, i, workspace, workspace + job->padded);
}

static rdl_status decode_all(void *argument) {
    decoding *job = argument;
    const rdl_layer_call *call = &job->call;
    const int64_t count = call->head_width * RDL_CACHE_BLOCK;
    job->matrices = call->packed.blocks * call->batch * call->key_heads;
    job->padded = count + RDL_PADDING;
    job->workers =
        (int)rdl_min(job->matrices, rdl_workers_for(&call->executor, job->matrices * count, true));
    void *memory;
    const rdl_status status = rdl_allocate(job->workers, 8 * job->padded, &memory);
    job->workspaces = memory;
    if (status == RDL_OK) rdl_executor_run(&call->executor, job->workers, decode_worker, job);
    free(memory);
    return status;
}

rdl_status rdl_packed_cache_decode(rdl_context *context, const rdl_packed_cache *packed,
                                   const rdl_tensor *keys, const rdl_tensor *values) {
    /* Too large for a stack on which the first worker also runs. */
    decoding *job = calloc(1, sizeof *job);
    if (!job) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for decoding a cache");
    rdl_status status = rdl_decoding_call_open(packed, keys, values, &job->call);
    if (status == RDL_OK) status = rdl_executor_get(context, &job->call.executor);
    if (status == RDL_OK && job->call.packed.blocks > 0)
        status = rdl_layer_call_run(&job->call, decode_all, job);
    free(job);
    return status;
}

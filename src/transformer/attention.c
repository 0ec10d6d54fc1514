/* Attention over the cache. A task takes some queries of one key head through all its keys, then
 * the softmax, then the values. No query's result depends on which others share its task.
 * Packed tokens stay as they were transformed: the queries and the results are transformed instead.
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/arena.h"
#include "transformer/call.h"

enum { TASK_ROWS = 48, KEY_BLOCK = RDL_CACHE_BLOCK };

typedef struct workspace {
    float *rows;       /* The queries, and then the results. */
    float *widened;    /* A block of keys or values. */
    float *transposed; /* A block of keys. */
    float *scores;
    float *block_scores; /* The scores of the packed keys' means, and then of the sink. */
} workspace;

typedef struct attention {
    const rdl_layer_call *call;
    float *queries;
    int64_t group, rows; /* Queries of a key head: for each token, and for all. */
    int64_t tasks, score_stride, block_stride;
    workspace *workspaces;
    rdl_watch *watch;
    _Atomic int64_t taken;
} attention;

typedef struct task {
    int64_t sequence, head, first, rows;
    int64_t keys;           /* None of its queries attends to a later one. */
    int64_t blocks, packed; /* How many of those are packed: in blocks, and in tokens. */
    int64_t sink;           /* -1 if it is none of the packed ones. */
} task;

static float *query_of(const attention *job, const task *own, int64_t row) {
    const rdl_layer_call *call = job->call;
    const int64_t token = own->sequence * call->tokens + (own->first + row) / job->group;
    const int64_t head = own->head * job->group + (own->first + row) % job->group;
    return job->queries + (token * call->heads + head) * call->head_width;
}

static const uint8_t *mask_of(const attention *job, const task *own, int64_t row) {
    const rdl_layer_call *call = job->call;
    const rdl_buffer mask = call->step.mask;
    if (!mask.data) return NULL;
    const int64_t width = rdl_mask_width(call);
    const int64_t sequence = mask.size == (size_t)(call->tokens * width) ? 0 : own->sequence;
    const int64_t token = sequence * call->tokens + (own->first + row) / job->group;
    return (const uint8_t *)mask.data + token * width;
}

static int64_t tokens_before(const rdl_layer_call *call) {
    return call->packed.blocks * KEY_BLOCK + call->step.position;
}

/* One past the last key that a query attends to. Most of a static cache lies beyond it. */
static int64_t length_of(const attention *job, const task *own, int64_t row) {
    static const uint8_t zeros[16] = {0};
    const uint8_t *mask = mask_of(job, own, row);
    if (!mask) return tokens_before(job->call) + (own->first + row) / job->group + 1;
    int64_t length = rdl_mask_width(job->call);
    while (length >= 16 && !memcmp(mask + length - 16, zeros, 16))
        length -= 16;
    while (length > 0 && !mask[length - 1])
        length--;
    return length;
}

/* Rows [first, first + count) as float32, after which `readable` rows in all can be read. */
static const char *read_block(const attention *job, const task *own, const rdl_cache *cache,
                              int64_t first, int64_t count, int64_t readable, float *widened,
                              int64_t *stride) {
    const int64_t width = job->call->head_width;
    const char *rows = rdl_cache_row(cache, own->sequence, own->head, first);
    *stride = cache->token_stride;
    if (cache->dtype == RDL_FLOAT32 && count == readable) return rows;
    const int64_t together = *stride == width * rdl_dtype_size(cache->dtype) ? count : 1;
    for (int64_t i = 0; i < count; i += together)
        job->call->matmul->widen(rows + i * *stride, (int)cache->dtype, together * width, 1,
                                 widened + i * width);
    memset(widened + count * width, 0, (size_t)((readable - count) * width) * sizeof(float));
    *stride = width * (int64_t)sizeof(float);
    return (const char *)widened;
}

/* The queries by the first `keys` rows of `cache`. Writes a multiple of RDL_SUM_LANES scores. */
static void score(const attention *job, const task *own, const workspace *memory,
                  const rdl_cache *cache, int64_t keys, float *scores, int64_t score_stride) {
    const rdl_layer_call *call = job->call;
    rdl_small_gemm gemm = {.a = memory->rows,
                           .a_stride = call->head_width,
                           .b = (const char *)memory->transposed,
                           .b_stride = sizeof(float[KEY_BLOCK]),
                           .c_stride = score_stride,
                           .rows = own->rows,
                           .depth = call->head_width,
                           .first = true};
    for (int64_t first = 0; first < keys; first += KEY_BLOCK) {
        const int64_t count = rdl_min(KEY_BLOCK, keys - first);
        gemm.columns = rdl_round_up(count, RDL_SUM_LANES);
        gemm.c = scores + first;
        int64_t stride;
        const char *rows =
            read_block(job, own, cache, first, count, gemm.columns, memory->widened, &stride);
        call->matmul->transpose(rows, stride, gemm.columns, call->head_width, memory->transposed,
                                gemm.b_stride);
        call->kernels->gemm(&gemm);
    }
}

/* Adds the first `values` rows of `cache`, under these weights, to the results. */
static void gather(const attention *job, const task *own, const workspace *memory,
                   const rdl_cache *cache, int64_t values, const float *weights,
                   int64_t weight_stride) {
    const rdl_layer_call *call = job->call;
    rdl_small_gemm gemm = {.a_stride = weight_stride,
                           .c = memory->rows,
                           .c_stride = call->head_width,
                           .rows = own->rows,
                           .columns = call->head_width};
    for (int64_t first = 0; first < values; first += KEY_BLOCK) {
        gemm.a = weights + first;
        gemm.depth = rdl_min(KEY_BLOCK, values - first);
        gemm.b = read_block(job, own, cache, first, gemm.depth, gemm.depth, memory->widened,
                            &gemm.b_stride);
        call->kernels->gemm(&gemm);
    }
}

static int64_t matrix_of(const rdl_layer_call *call, const task *own, int64_t block) {
    return (block * call->batch + own->sequence) * call->key_heads + own->head;
}

/* Leaves the queries transformed. */
static void score_packed(const attention *job, const task *own, const workspace *memory) {
    const rdl_layer_call *call = job->call;
    const rdl_packed_tokens *packed = &call->packed;
    const int64_t width = call->head_width;
    float *of_means = memory->block_scores, *of_sink = of_means + own->blocks;
    score(job, own, memory, &packed->key_means, own->blocks, of_means, job->block_stride);
    score(job, own, memory, &packed->sink_keys, own->sink >= 0, of_sink, job->block_stride);
    call->matmul->widen(rdl_cache_row(&packed->key_scales, own->sequence, own->head, 0),
                        (int)packed->key_scales.dtype, width, 1, memory->widened);
    for (float *query = memory->rows; query < memory->rows + own->rows * width; query += width) {
        for (int64_t i = 0; i < width; i++)
            query[i] *= memory->widened[i];
    }
    call->kernels->hadamard(memory->rows, own->rows * width, rdl_hadamard_order(width), 1);
    rdl_small_gemm gemm = {.a = memory->rows,
                           .a_stride = width,
                           .c_stride = job->score_stride,
                           .rows = own->rows,
                           .depth = width,
                           .columns = KEY_BLOCK};
    for (int64_t block = 0; block < own->blocks; block++) {
        gemm.c = memory->scores + block * KEY_BLOCK;
        for (int64_t row = 0; row < own->rows; row++) {
            const float of_mean = of_means[row * job->block_stride + block];
            for (int i = 0; i < KEY_BLOCK; i++)
                gemm.c[row * job->score_stride + i] = of_mean;
        }
        rdl_packed_blocks_multiply(&packed->keys, matrix_of(call, own, block), gemm,
                                   memory->widened);
    }
    for (int64_t row = 0; own->sink >= 0 && row < own->rows; row++)
        memory->scores[row * job->score_stride + own->sink] = of_sink[row * job->block_stride];
}

/* The results are zeros. */
static void gather_packed(const attention *job, const task *own, const workspace *memory) {
    const rdl_layer_call *call = job->call;
    const int64_t width = call->head_width;
    for (int64_t row = 0; own->sink >= 0 && row < own->rows; row++) {
        float *weight = memory->scores + row * job->score_stride + own->sink;
        memory->block_scores[row] = *weight;
        *weight = 0;
    }
    rdl_small_gemm gemm = {.a_stride = job->score_stride,
                           .c = memory->rows,
                           .c_stride = width,
                           .rows = own->rows,
                           .depth = KEY_BLOCK,
                           .columns = width};
    for (int64_t block = 0; block < own->blocks; block++) {
        gemm.a = memory->scores + block * KEY_BLOCK;
        rdl_packed_blocks_multiply(&call->packed.values, matrix_of(call, own, block), gemm,
                                   memory->widened);
    }
    call->kernels->hadamard(memory->rows, own->rows * width, rdl_hadamard_order(width), 1);
    gather(job, own, memory, &call->packed.sink_values, own->sink >= 0, memory->block_scores, 1);
}

/* A block is read whole, so `keys` may grow. */
static void find_packed(const rdl_packed_tokens *packed, task *own) {
    own->blocks = rdl_min(packed->blocks, rdl_ceil_div(own->keys, KEY_BLOCK));
    own->packed = own->blocks * KEY_BLOCK;
    own->keys = rdl_max(own->keys, own->packed);
    own->sink = own->blocks > 0 ? rdl_sink_of(packed, own->sequence) : -1;
    if (own->sink < 0 || own->sink >= own->packed) own->sink = -1;
}

static void run_task(const attention *job, task own, const workspace *memory) {
    const rdl_layer_call *call = job->call;
    const int64_t width = call->head_width;
    int64_t lengths[TASK_ROWS];
    float sums[TASK_ROWS];
    for (int64_t row = 0; row < own.rows; row++) {
        memcpy(memory->rows + row * width, query_of(job, &own, row), (size_t)width * sizeof(float));
        lengths[row] = length_of(job, &own, row);
        own.keys = rdl_max(own.keys, lengths[row]);
    }
    find_packed(&call->packed, &own);
    float *float_scores = memory->scores + own.packed;
    score(job, &own, memory, &call->keys, own.keys - own.packed, float_scores, job->score_stride);
    if (own.blocks > 0) score_packed(job, &own, memory);
    for (int64_t row = 0; row < own.rows; row++) {
        sums[row] = call->kernels->exponentiate(memory->scores + row * job->score_stride,
                                                rdl_round_up(own.keys, RDL_SUM_LANES), lengths[row],
                                                mask_of(job, &own, row), call->layer.scale);
    }
    memset(memory->rows, 0, (size_t)(own.rows * width) * sizeof(float));
    if (own.blocks > 0) gather_packed(job, &own, memory);
    gather(job, &own, memory, &call->values, own.keys - own.packed, float_scores,
           job->score_stride);
    for (int64_t row = 0; row < own.rows; row++) {
        float *out = query_of(job, &own, row);
        if (sums[row] == 0) {
            memset(out, 0, (size_t)width * sizeof(float));
        } else {
            call->matmul->widen(memory->rows + row * width, RDL_FLOAT32, width, 1 / sums[row], out);
        }
    }
}

/* A head's last tokens have the most keys, so they go first. */
static void attend_worker(void *argument, int worker) {
    attention *job = argument;
    const int64_t tiles = rdl_ceil_div(job->rows, TASK_ROWS);
    while (!rdl_should_stop(job->watch)) {
        const int64_t number = atomic_fetch_add(&job->taken, 1);
        if (number >= job->tasks) return;
        const int64_t head = number / tiles, first = (tiles - 1 - number % tiles) * TASK_ROWS;
        const task own = {.sequence = head / job->call->key_heads,
                          .head = head % job->call->key_heads,
                          .first = first,
                          .rows = rdl_min(TASK_ROWS, job->rows - first)};
        run_task(job, own, &job->workspaces[worker]);
    }
}

static void take_memory(attention *job, int workers, rdl_arena *arena) {
    const int64_t rows = rdl_min(TASK_ROWS, job->rows), row_size = 4 * job->call->head_width;
    job->workspaces = rdl_arena_take(arena, workers, sizeof *job->workspaces);
    for (int worker = 0; worker < workers; worker++) {
        workspace own;
        own.rows = rdl_arena_take(arena, rows, row_size);
        own.widened = rdl_arena_take(arena, KEY_BLOCK, row_size);
        own.transposed = rdl_arena_take(arena, KEY_BLOCK, row_size);
        own.scores = rdl_arena_take(arena, rows, 4 * job->score_stride);
        own.block_scores = rdl_arena_take(arena, rows, 4 * job->block_stride);
        if (job->workspaces) job->workspaces[worker] = own;
    }
}

rdl_status rdl_attend(const rdl_layer_call *call, float *queries) {
    attention job = {.call = call, .group = call->heads / call->key_heads};
    job.queries = queries;
    job.rows = call->tokens * job.group;
    job.tasks = call->batch * call->key_heads * rdl_ceil_div(job.rows, TASK_ROWS);
    const int64_t used = tokens_before(call) + call->tokens;
    job.block_stride = call->packed.blocks + RDL_SUM_LANES;
    /* An odd number of cache lines spreads the rows over the sets of the cache. */
    job.score_stride = rdl_round_up(call->step.mask.data ? rdl_mask_width(call) : used, 32) + 16;
    const double read = (double)(call->batch * call->key_heads * call->head_width) * (double)used;
    const double cost = read * (1 + (double)job.rows / 8);
    const int64_t work = cost < 0x1p60 ? (int64_t)cost : INT64_C(1) << 60;
    const int workers = (int)rdl_min(job.tasks, rdl_workers_for(&call->executor, work, true));

    rdl_arena arena = {0};
    take_memory(&job, workers, &arena);
    void *memory;
    const rdl_status status = rdl_allocate(arena.used, 1, &memory);
    if (status != RDL_OK) return status;
    take_memory(&job, workers, &(rdl_arena){memory, 0});
    rdl_watch watch;
    job.watch = rdl_watch_start(&call->executor, work, &watch);
    rdl_executor_run(&call->executor, workers, attend_worker, &job);
    free(memory);
    return rdl_watch_end(job.watch, RDL_OK);
}

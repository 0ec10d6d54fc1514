/* Attention over the cache. A task takes some queries of one key head through all its keys, then
 * the softmax, then the values. No query's result depends on which others share its task. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/arena.h"
#include "transformer/call.h"

enum { TASK_ROWS = 48, KEY_BLOCK = 64 };

typedef struct workspace {
    float *rows;       /* The queries, and then the results. */
    float *widened;    /* A block of keys or values. */
    float *transposed; /* A block of keys. */
    float *scores;
} workspace;

typedef struct attention {
    const rdl_layer_call *call;
    float *queries;
    int64_t group, rows; /* Queries of a key head: for each token, and for all. */
    int64_t tasks, score_stride;
    workspace *workspaces;
    rdl_watch *watch;
    _Atomic int64_t taken;
} attention;

typedef struct task {
    int64_t sequence, head, first, rows;
    int64_t keys; /* None of its queries attends to a later one. */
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
    const int64_t sequence = mask.size == (size_t)(call->tokens * call->length) ? 0 : own->sequence;
    const int64_t token = sequence * call->tokens + (own->first + row) / job->group;
    return (const uint8_t *)mask.data + token * call->length;
}

/* One past the last key that a query attends to. Most of a static cache lies beyond it. */
static int64_t length_of(const attention *job, const task *own, int64_t row) {
    static const uint8_t zeros[16] = {0};
    const uint8_t *mask = mask_of(job, own, row);
    if (!mask) return job->call->step.position + (own->first + row) / job->group + 1;
    int64_t length = job->call->length;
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

static void score(const attention *job, const task *own, const workspace *memory) {
    const rdl_layer_call *call = job->call;
    rdl_small_gemm gemm = {.a = memory->rows,
                           .a_stride = call->head_width,
                           .b = (const char *)memory->transposed,
                           .b_stride = sizeof(float[KEY_BLOCK]),
                           .c_stride = job->score_stride,
                           .rows = own->rows,
                           .depth = call->head_width,
                           .first = true};
    for (int64_t first = 0; first < own->keys; first += KEY_BLOCK) {
        const int64_t count = rdl_min(KEY_BLOCK, own->keys - first);
        gemm.columns = rdl_round_up(count, RDL_SUM_LANES);
        gemm.c = memory->scores + first;
        int64_t stride;
        const char *keys =
            read_block(job, own, &call->keys, first, count, gemm.columns, memory->widened, &stride);
        call->matmul->transpose(keys, stride, gemm.columns, call->head_width, memory->transposed,
                                gemm.b_stride);
        call->kernels->gemm(&gemm);
    }
}

static void gather(const attention *job, const task *own, const workspace *memory) {
    const rdl_layer_call *call = job->call;
    rdl_small_gemm gemm = {.a_stride = job->score_stride,
                           .c = memory->rows,
                           .c_stride = call->head_width,
                           .rows = own->rows,
                           .columns = call->head_width};
    for (int64_t first = 0; first < own->keys; first += KEY_BLOCK) {
        gemm.a = memory->scores + first;
        gemm.depth = rdl_min(KEY_BLOCK, own->keys - first);
        gemm.first = first == 0;
        gemm.b = read_block(job, own, &call->values, first, gemm.depth, gemm.depth, memory->widened,
                            &gemm.b_stride);
        call->kernels->gemm(&gemm);
    }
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
    score(job, &own, memory);
    for (int64_t row = 0; row < own.rows; row++) {
        sums[row] = call->kernels->exponentiate(memory->scores + row * job->score_stride,
                                                rdl_round_up(own.keys, RDL_SUM_LANES), lengths[row],
                                                mask_of(job, &own, row), call->layer.scale);
    }
    gather(job, &own, memory);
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
        if (job->workspaces) job->workspaces[worker] = own;
    }
}

rdl_status rdl_attend(const rdl_layer_call *call, float *queries) {
    attention job = {.call = call, .group = call->heads / call->key_heads};
    job.queries = queries;
    job.rows = call->tokens * job.group;
    job.tasks = call->batch * call->key_heads * rdl_ceil_div(job.rows, TASK_ROWS);
    const int64_t used = call->step.position + call->tokens;
    /* An odd number of cache lines spreads the rows over the sets of the cache. */
    job.score_stride = rdl_round_up(call->step.mask.data ? call->length : used, 32) + 16;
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

/* The driver of matrix products. Rows of activations are prepared a block at a time. Each worker
 * then takes blocks of weight rows, which it multiplies in place by each of a few rows, or stages
 * as tiles for strips of many. No sum depends on who computes it. */
#include "matmul/driver.h"

#include <stdlib.h>
#include <string.h>

enum {
    ROWS_IN_HAND = 512,
    WIDE_SPAN = 32768, /* Products of two bytes that int32 can sum. */
    RESULT_STRIDE = RDL_BLOCK_ROWS + RDL_PADDING,
};

static bool has_segments(const rdl_operand_form *form) { return form->shift >= RDL_SEGMENT_SHIFT; }

static bool has_signed_zero(const rdl_operand_form *form) {
    return form->zero_points || rdl_activation_offset(form) != form->format.origin;
}

void rdl_product_classify(rdl_product_job *job) {
    const rdl_operand_form *w = &job->weight_form, *x = &job->x_form;
    job->kind = RDL_PRODUCT_FLOATS;
    if (w->reach == 0 || x->reach == 0) return;
    if (w->per_row == 1 && x->per_row == 1) {
        job->kind = RDL_PRODUCT_INTEGERS;
        job->wide = job->k > INT32_MAX / (w->reach * x->reach);
    } else if (has_segments(w) && has_segments(x) && !has_signed_zero(x)) {
        job->kind = RDL_PRODUCT_BLOCKS;
    }
}

/* Rows [first, first + count) of those in hand, by some rows of weights. */
typedef struct product_block {
    rdl_product_job *job;
    rdl_product_room *room;
    int64_t first, count, column;
    rdl_rows weights;
    rdl_epilogue epilogue;
} product_block;

static void prepare_epilogue(product_block *block) {
    const rdl_product_job *job = block->job;
    const rdl_rows *weights = &block->weights;
    rdl_product_room *room = block->room;
    block->epilogue = (rdl_epilogue){.sums = room->results,
                                     .stride = RESULT_STRIDE,
                                     .columns = weights->count,
                                     .bias = job->bias ? job->bias + block->column : NULL,
                                     .function = job->given.function};
    if (job->kind != RDL_PRODUCT_INTEGERS) return;
    const int origin = weights->format->origin - job->kernels->bias;
    for (int64_t i = 0; i < weights->count; i++) {
        const int64_t entry = i * weights->scale_stride;
        room->scales[i] = weights->scales[entry];
        room->zeros[i] = (uint32_t)(origin + (weights->zeros ? (int)weights->zeros[entry] : 0));
    }
    block->epilogue.zeros = room->zeros;
    block->epilogue.scales = job->given.sums32 || job->given.sums64 ? NULL : room->scales;
    if (!job->ones || job->wide) return;
    job->kernels->multiply_row(job->kind, weights, &(rdl_dot_row){.values = job->ones},
                               room->centered_sums);
    for (int64_t i = 0; i < weights->count; i++)
        room->centered_sums[i] -= (uint32_t)job->k * room->zeros[i];
    block->epilogue.centered_sums = room->centered_sums;
}

/* The room's results hold the sums of `count` rows from `first`. */
static void finish_rows(product_block *block, int64_t first, int64_t count) {
    rdl_product_job *job = block->job;
    block->epilogue.rows = count;
    if (job->kind == RDL_PRODUCT_INTEGERS && !job->wide)
        block->epilogue.row_terms = job->row_terms + first;
    job->kernels->finish(&block->epilogue);
    for (int64_t i = 0; i < count; i++) {
        rdl_product_write(job, job->first + first + i, block->column, block->weights.count,
                          block->room->results + i * RESULT_STRIDE);
    }
}

static void multiply_by_rows(product_block *block) {
    const rdl_product_job *job = block->job;
    for (int64_t row = block->first; row < block->first + block->count; row++) {
        const char *record = job->prepared + row * job->record_size;
        const rdl_dot_row x = {record, (const float *)(record + rdl_record_sums(job)),
                               (const float *)(record + rdl_record_scales(job)),
                               block->room->terms};
        job->kernels->multiply_row(job->kind, &block->weights, &x, block->room->results);
        finish_rows(block, row, 1);
    }
}

static void sum_widely(const product_block *block, const char *values, int64_t *totals) {
    const rdl_product_job *job = block->job;
    const bool nibbles = block->weights.format->form == RDL_FORM_NIBBLES;
    uint32_t *sums = block->room->results;
    memset(totals, 0, sizeof(int64_t[RDL_BLOCK_ROWS]));
    for (int64_t column = 0; column < job->k; column += WIDE_SPAN) {
        rdl_rows span = block->weights;
        span.codes += column >> nibbles;
        span.depth = rdl_min(WIDE_SPAN, job->k - column);
        job->kernels->multiply_row(job->kind, &span, &(rdl_dot_row){.values = values + column},
                                   sums);
        for (int64_t i = 0; i < span.count; i++)
            totals[i] += (int32_t)sums[i];
    }
}

static void multiply_widely(product_block *block) {
    const rdl_product_job *job = block->job;
    const rdl_product_room *room = block->room;
    int64_t weight_sums[RDL_BLOCK_ROWS] = {0}, sums[RDL_BLOCK_ROWS];
    if (job->ones) sum_widely(block, job->ones, weight_sums);
    for (int64_t row = block->first; row < block->first + block->count; row++) {
        const rdl_row_terms terms = job->row_terms[row];
        sum_widely(block, job->prepared + row * job->record_size, sums);
        for (int64_t i = 0; i < block->weights.count; i++) {
            const int64_t zero = (int32_t)room->zeros[i];
            sums[i] -= zero * terms.sum + terms.zero * (weight_sums[i] - job->k * zero);
            const float scaled = (float)sums[i] * room->scales[i] * terms.scale;
            memcpy(room->results + i, &scaled, sizeof scaled);
        }
        if (job->given.sums64) {
            memcpy(job->given.sums64 + (job->first + row) * job->n + block->column, sums,
                   (size_t)block->weights.count * sizeof *sums);
        } else {
            finish_rows(block, row, 1);
        }
    }
}

static void stage_tile(const product_block *block, int64_t column, int64_t count) {
    const rdl_product_job *job = block->job;
    const rdl_product_kernels *kernels = job->kernels;
    const rdl_rows *weights = &block->weights;
    rdl_tile_row *tile = block->room->tile;
    count = rdl_round_up(count, 64);
    if (job->kind == RDL_PRODUCT_FLOATS) {
        kernels->stage_floats(weights, column, count, tile, sizeof *tile);
    } else {
        kernels->stage_levels(weights, column, count, kernels->bias, kernels->level_size, tile,
                              sizeof *tile);
    }
    if (job->kind == RDL_PRODUCT_BLOCKS) kernels->stage_segments(weights, column, count, tile);
}

static void multiply_by_strips(product_block *block) {
    const rdl_product_job *job = block->job;
    const rdl_rows *weights = &block->weights;
    const rdl_product_room *room = block->room;
    const int64_t lanes = job->kernels->lanes, stretch = RDL_TILE_BYTES / job->value_size;
    const int64_t grain = job->kind == RDL_PRODUCT_BLOCKS ? RDL_SEGMENT : 1;
    const char *strips = job->prepared + block->first * job->record_size;
    rdl_tile_product product = {.kind = job->kind,
                                .tile = room->tile,
                                .rows = rdl_round_up(weights->count, RDL_TILE_GROUP),
                                .strip_count = rdl_ceil_div(block->count, lanes),
                                .strip_stride = lanes * job->record_size,
                                .sums = room->sums,
                                .sum_stride = rdl_round_up(block->count, lanes) + RDL_MAX_LANES,
                                .ahead = (const char *)weights->codes +
                                         weights->count * weights->stride};
    memset(room->tile + weights->count, 0,
           (size_t)(product.rows - weights->count) * sizeof *room->tile);
    for (int64_t column = 0; column < job->k; column += stretch) {
        const int64_t count = rdl_min(stretch, job->k - column), segment = column / RDL_SEGMENT;
        stage_tile(block, column, count);
        product.first = column == 0;
        product.steps = rdl_ceil_div(rdl_round_up(count, grain) * job->value_size, 4);
        product.strips = strips + column * job->value_size * lanes;
        product.segment_sums = strips + (rdl_record_sums(job) + 4 * segment) * lanes;
        product.segment_scales = strips + (rdl_record_scales(job) + 4 * segment) * lanes;
        product.ahead_start += product.ahead_size;
        product.ahead_size = weights->count * weights->stride * count / job->k;
        job->kernels->multiply_tile(&product);
    }
    for (int64_t row = 0; row < block->count; row += lanes) {
        job->kernels->transpose(room->sums + row, 4 * product.sum_stride, weights->count, lanes,
                                room->results, sizeof(float[RESULT_STRIDE]));
        finish_rows(block, block->first + row, rdl_min(lanes, block->count - row));
    }
}

/* With few rows of activations, a smaller tile stays in the first cache. */
static int64_t block_rows(const rdl_product_job *job) {
    return job->by_rows || job->count <= 64 ? RDL_BLOCK_ROWS / 2 : RDL_BLOCK_ROWS;
}

static void multiply_worker(void *argument, int worker) {
    rdl_product_job *job = argument;
    product_block block = {.job = job, .room = &job->rooms[worker], .count = job->count};
    const int workers = job->team.workers;
    int64_t last = job->n;
    if (job->n >= 2 * (int64_t)RDL_TILE_GROUP * workers || job->count <= job->kernels->lanes) {
        block.column = rdl_share_start(job->n, RDL_TILE_GROUP, worker, workers);
        last = rdl_share_start(job->n, RDL_TILE_GROUP, worker + 1, workers);
    } else {
        block.first = rdl_share_start(job->count, job->kernels->lanes, worker, workers);
        block.count =
            rdl_share_start(job->count, job->kernels->lanes, worker + 1, workers) - block.first;
    }
    for (; block.count > 0 && block.column < last; block.column += block.weights.count) {
        if (rdl_should_stop(job->team.watch)) return;
        block.weights =
            rdl_operand_rows(&job->weights, block.column,
                             rdl_min(block_rows(job), last - block.column), &block.room->weights);
        prepare_epilogue(&block);
        (job->wide      ? multiply_widely
         : job->by_rows ? multiply_by_rows
                        : multiply_by_strips)(&block);
    }
}

static void take_room(const rdl_product_job *job, rdl_arena *arena, rdl_product_room *room) {
    const int64_t lanes = job->kernels->lanes, strip = rdl_min(lanes, job->m);
    const int64_t rows = rdl_min(block_rows(job), job->n);
    room->weights = rdl_operand_room_take(arena, &job->weight_form, rows);
    if (job->given.quantized_x || job->given.activations)
        room->x = rdl_operand_room_take(arena, &job->x_form, 1);
    if (job->given.x && !job->x.dense)
        room->panel = rdl_arena_take(arena, strip * job->k, job->x.size);
    if (job->given.activations) {
        room->quantized =
            (rdl_quantized){sizeof room->quantized, job->given.activations, .rank = 2};
        room->quantized.codes.data = rdl_arena_take(arena, strip * job->k + RDL_ROW_GRAIN, 1);
        room->quantized.scales.data =
            rdl_arena_take(arena, strip * job->x_form.per_row, sizeof(float));
    }
    room->results = rdl_arena_take(arena, job->by_rows ? 1 : lanes, sizeof(float[RESULT_STRIDE]));
    if (job->by_rows) {
        room->terms =
            rdl_arena_take(arena, job->padded_k / RDL_SEGMENT, sizeof(float[RDL_MAX_LANES]));
        return;
    }
    room->records = rdl_arena_take(arena, lanes, job->record_size);
    room->tile = rdl_arena_take(arena, rdl_round_up(rows, RDL_TILE_GROUP), sizeof *room->tile);
    room->sums = rdl_arena_take(arena, rdl_round_up(rows, RDL_BLOCK_ROWS / 2),
                                4 * (rdl_round_up(job->count, lanes) + RDL_MAX_LANES));
}

static void take_memory(rdl_product_job *job, rdl_arena *arena) {
    const int64_t rows = job->by_rows ? job->count : rdl_round_up(job->count, job->kernels->lanes);
    job->prepared = rdl_arena_take(arena, rows, job->record_size);
    job->row_terms = rdl_arena_take(arena, job->count, sizeof *job->row_terms);
    if (job->kind == RDL_PRODUCT_INTEGERS && has_signed_zero(&job->x_form)) {
        job->ones = rdl_arena_take(arena, job->padded_k, 1);
    }
    job->rooms = rdl_arena_take(arena, job->team.workers, sizeof *job->rooms);
    for (int worker = 0; worker < job->team.workers; worker++) {
        rdl_product_room room = {0};
        take_room(job, arena, &room);
        if (job->rooms) job->rooms[worker] = room;
    }
}

static void fill_ones(const rdl_product_job *job, char *ones) {
    const rdl_row_format *format = &job->weight_form.format;
    memset(ones, 1, (size_t)job->k);
    memset(ones + job->k, 0, (size_t)(job->padded_k - job->k));
    if (format->form == RDL_FORM_NIBBLES)
        job->kernels->arrange(ones, job->k, 1, format->high_first);
}

static void write_empty_sums(rdl_product_job *job) {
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
            rdl_product_write(job, row, column, count, results);
    }
}

rdl_status rdl_product_run(rdl_product_job *job) {
    if (job->k == 0) {
        write_empty_sums(job);
        return RDL_OK;
    }
    const int64_t lanes = job->kernels->lanes;
    /* Only strips sum floats in an order that every backend shares. */
    const bool ordered =
        job->kind == RDL_PRODUCT_FLOATS && (job->given.quantized_x || job->given.activations);
    job->by_rows = job->wide || (!ordered && job->m <= (lanes + 1) / 2);
    job->value_size = job->kind == RDL_PRODUCT_FLOATS ? 4
                      : job->by_rows                  ? 1
                                                      : job->kernels->level_size;
    job->padded_k = rdl_round_up(job->k, RDL_ROW_GRAIN);
    job->record_size = job->padded_k * job->value_size + job->padded_k / RDL_SEGMENT * 8 + 64;
    const int64_t in_hand = job->count = rdl_min(job->m, job->wide ? lanes : ROWS_IN_HAND);

    rdl_arena arena = {0};
    take_memory(job, &arena);
    void *memory;
    const rdl_status status = rdl_allocate(arena.used, 1, &memory);
    if (status != RDL_OK) return status;
    take_memory(job, &(rdl_arena){memory, 0});
    if (job->ones) fill_ones(job, (char *)job->ones);
    for (job->first = 0; job->first < job->m && !rdl_should_stop(job->team.watch);
         job->first += in_hand) {
        job->count = rdl_min(in_hand, job->m - job->first);
        const int preparing = (int)rdl_min(job->team.workers, rdl_ceil_div(job->count, lanes));
        rdl_executor_run(&job->team.executor, preparing, rdl_product_prepare, job);
        rdl_executor_run(&job->team.executor, job->team.workers, multiply_worker, job);
    }
    free(memory);
    return RDL_OK;
}

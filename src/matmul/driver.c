/* The matmul driver. It packs up to MOST_PACKED_ROWS rows of activations, and each worker then
 * takes blocks of weight rows. For a few rows of activations the GEMV kernel reads the weights
 * where they are; for more, they are packed for GEMM. No sum depends on who computes it. Of float
 * matmuls, it takes only those with one row. */
#include "matmul/driver.h"

#include <string.h>

#include "storage/block_panels.h"

enum {
    MOST_PACKED_ROWS = 512,
    WIDE_DEPTH = 32768, /* Products of two bytes that int32 can sum. */
    RESULT_STRIDE = RDL_BLOCK_ROWS + RDL_PADDING,
};

static bool has_integer_segments(const rdl_operand_form *form) {
    return form->reach > 0 && form->shift >= RDL_SEGMENT_SHIFT;
}

void rdl_matmul_classify(rdl_matmul_job *job, const rdl_scheme *weights) {
    const rdl_operand_form *w = &job->weight_form, *x = &job->x_form;
    job->has_blocks = rdl_block_format_of(weights, job->k, &job->blocks);
    job->kind = RDL_MATMUL_FLOATS;
    if (x->reach == 0) return;
    if (w->reach > 0 && w->per_row == 1 && x->per_row == 1) {
        job->kind = RDL_MATMUL_INTEGERS;
        job->wide = job->k > INT32_MAX / (w->reach * x->reach);
    } else if ((job->has_blocks || has_integer_segments(w)) && has_integer_segments(x) &&
               !rdl_has_signed_zero(x)) {
        job->kind = RDL_MATMUL_SEGMENTS;
    }
}

/* Rows [first, first + count) of the packed activations, by a block of weight rows. */
typedef struct matmul_block {
    rdl_matmul_job *job;
    rdl_matmul_workspace *workspace;
    int64_t first, count, column;
    rdl_rows weights;
    rdl_epilogue epilogue;
} matmul_block;

static void prepare_epilogue(matmul_block *block) {
    const rdl_matmul_job *job = block->job;
    const rdl_rows *weights = &block->weights;
    rdl_matmul_workspace *workspace = block->workspace;
    block->epilogue = (rdl_epilogue){.sums = workspace->results,
                                     .stride = RESULT_STRIDE,
                                     .columns = weights->count,
                                     .bias = job->bias ? job->bias + block->column : NULL,
                                     .function = job->given.function};
    if (job->kind != RDL_MATMUL_INTEGERS) return;
    const int origin = weights->format->origin - job->kernels->bias;
    for (int64_t i = 0; i < weights->count; i++) {
        const int64_t entry = i * weights->scale_stride;
        workspace->scales[i] = weights->scales[entry];
        workspace->zeros[i] =
            (uint32_t)(origin + (weights->zeros ? (int)weights->zeros[entry] : 0));
    }
    block->epilogue.zeros = workspace->zeros;
    block->epilogue.scales = job->given.sums32 || job->given.sums64 ? NULL : workspace->scales;
    if (!workspace->ones || job->wide) return;
    job->kernels->gemv(job->kind, weights, &(rdl_gemv_input){.values = workspace->ones},
                       workspace->centered_sums);
    for (int64_t i = 0; i < weights->count; i++)
        workspace->centered_sums[i] -= (uint32_t)job->k * workspace->zeros[i];
    block->epilogue.centered_sums = workspace->centered_sums;
}

/* The workspace's results hold the sums of `count` rows from `first`. */
static void finish_rows(matmul_block *block, int64_t first, int64_t count) {
    rdl_matmul_job *job = block->job;
    block->epilogue.rows = count;
    if (job->kind == RDL_MATMUL_INTEGERS && !job->wide)
        block->epilogue.row_terms = job->row_terms + first;
    job->kernels->finish(&block->epilogue);
    for (int64_t i = 0; i < count; i++) {
        rdl_matmul_write(job, job->first + first + i, block->column, block->weights.count,
                         block->workspace->results + i * RESULT_STRIDE);
    }
}

static void multiply_by_gemv(matmul_block *block) {
    const rdl_matmul_job *job = block->job;
    for (int64_t row = block->first; row < block->first + block->count; row++) {
        const char *record = job->packed + row * job->record_size;
        const rdl_gemv_input x = {record, (const float *)(record + rdl_record_sums(job)),
                                  (const float *)(record + rdl_record_scales(job)),
                                  block->workspace->terms};
        job->kernels->gemv(job->kind, &block->weights, &x, block->workspace->results);
        finish_rows(block, row, 1);
    }
}

static void sum_widely(const matmul_block *block, const char *values, int64_t *totals) {
    const rdl_matmul_job *job = block->job;
    const bool nibbles = block->weights.format->form == RDL_FORM_NIBBLES;
    uint32_t *sums = block->workspace->results;
    memset(totals, 0, sizeof(int64_t[RDL_BLOCK_ROWS]));
    for (int64_t column = 0; column < job->k; column += WIDE_DEPTH) {
        rdl_rows part = block->weights;
        part.codes += column >> nibbles;
        part.depth = rdl_min(WIDE_DEPTH, job->k - column);
        job->kernels->gemv(job->kind, &part, &(rdl_gemv_input){.values = values + column}, sums);
        for (int64_t i = 0; i < part.count; i++)
            totals[i] += (int32_t)sums[i];
    }
}

static void multiply_widely(matmul_block *block) {
    const rdl_matmul_job *job = block->job;
    const rdl_matmul_workspace *workspace = block->workspace;
    int64_t weight_sums[RDL_BLOCK_ROWS] = {0}, sums[RDL_BLOCK_ROWS];
    if (workspace->ones) sum_widely(block, workspace->ones, weight_sums);
    for (int64_t row = block->first; row < block->first + block->count; row++) {
        const rdl_row_terms terms = job->row_terms[row];
        sum_widely(block, job->packed + row * job->record_size, sums);
        for (int64_t i = 0; i < block->weights.count; i++) {
            const int64_t zero = (int32_t)workspace->zeros[i];
            sums[i] -= zero * terms.sum + terms.zero * (weight_sums[i] - job->k * zero);
            const float scaled = (float)sums[i] * workspace->scales[i] * terms.scale;
            memcpy(workspace->results + i, &scaled, sizeof scaled);
        }
        if (job->given.sums64) {
            memcpy(job->given.sums64 + (job->first + row) * job->n + block->column, sums,
                   (size_t)block->weights.count * sizeof *sums);
        } else {
            finish_rows(block, row, 1);
        }
    }
}

static void pack_block(const matmul_block *block, int64_t column, int64_t count) {
    const rdl_matmul_job *job = block->job;
    const rdl_matmul_kernels *kernels = job->kernels;
    const rdl_rows *weights = &block->weights;
    rdl_gemm_row *packed = block->workspace->block;
    count = rdl_round_up(count, 64);
    kernels->pack_integers(weights, column, count, kernels->bias, kernels->integer_size, packed,
                           sizeof *packed);
    if (job->kind == RDL_MATMUL_SEGMENTS) kernels->pack_scales(weights, column, count, packed);
}

static void multiply_by_gemm(matmul_block *block) {
    const rdl_matmul_job *job = block->job;
    const rdl_rows *weights = &block->weights;
    const rdl_matmul_workspace *workspace = block->workspace;
    const int64_t lanes = job->kernels->lanes, block_depth = RDL_GEMM_BYTES / job->value_size;
    const int64_t grain = job->kind == RDL_MATMUL_SEGMENTS ? RDL_SEGMENT : 1;
    const char *panels = job->packed + block->first * job->record_size;
    rdl_gemm gemm = {.kind = job->kind,
                     .block = workspace->block,
                     .rows = rdl_round_up(weights->count, RDL_TILE_ROWS),
                     .panel_count = rdl_ceil_div(block->count, lanes),
                     .panel_stride = lanes * job->record_size,
                     .sums = workspace->sums,
                     .sum_stride = rdl_round_up(block->count, lanes) + RDL_MAX_LANES,
                     .ahead = (const char *)weights->codes + weights->count * weights->stride};
    memset(workspace->block + weights->count, 0,
           (size_t)(gemm.rows - weights->count) * sizeof *workspace->block);
    for (int64_t column = 0; column < job->k; column += block_depth) {
        const int64_t count = rdl_min(block_depth, job->k - column), segment = column / RDL_SEGMENT;
        pack_block(block, column, count);
        gemm.first = column == 0;
        gemm.steps = rdl_ceil_div(rdl_round_up(count, grain) * job->value_size, 4);
        gemm.panels = panels + column * job->value_size * lanes;
        gemm.segment_sums = panels + (rdl_record_sums(job) + 4 * segment) * lanes;
        gemm.segment_scales = panels + (rdl_record_scales(job) + 4 * segment) * lanes;
        gemm.ahead_start += gemm.ahead_size;
        gemm.ahead_size = weights->count * weights->stride * count / job->k;
        job->kernels->gemm(&gemm);
    }
    for (int64_t row = 0; row < block->count; row += lanes) {
        job->kernels->transpose(workspace->sums + row, 4 * gemm.sum_stride, weights->count, lanes,
                                workspace->results, sizeof(float[RESULT_STRIDE]));
        finish_rows(block, block->first + row, rdl_min(lanes, block->count - row));
    }
}

/* With few rows of activations, a smaller weight block stays in the L1 cache. */
static int64_t rows_of_block(const rdl_matmul_job *job) {
    return job->uses_gemv || job->count <= 64 ? RDL_BLOCK_ROWS / 2 : RDL_BLOCK_ROWS;
}

static void multiply(rdl_matmul_job *job, int worker) {
    matmul_block block = {.job = job, .workspace = &job->workspaces[worker], .count = job->count};
    const int workers = job->team.workers;
    int64_t last = job->n;
    if (job->n >= 2 * (int64_t)RDL_TILE_ROWS * workers || job->count <= job->kernels->lanes) {
        block.column = rdl_share_start(job->n, RDL_TILE_ROWS, worker, workers);
        last = rdl_share_start(job->n, RDL_TILE_ROWS, worker + 1, workers);
    } else {
        block.first = rdl_share_start(job->count, job->kernels->lanes, worker, workers);
        block.count =
            rdl_share_start(job->count, job->kernels->lanes, worker + 1, workers) - block.first;
    }
    for (; block.count > 0 && block.column < last; block.column += block.weights.count) {
        if (rdl_should_stop(job->team.watch)) return;
        block.weights = rdl_operand_rows(&job->weights, block.column,
                                         rdl_min(rows_of_block(job), last - block.column),
                                         &block.workspace->weights);
        prepare_epilogue(&block);
        (job->wide        ? multiply_widely
         : job->uses_gemv ? multiply_by_gemv
                          : multiply_by_gemm)(&block);
    }
}

static void fill_ones(const rdl_matmul_job *job, char *ones) {
    const rdl_row_format *format = &job->weight_form.format;
    memset(ones, 1, (size_t)job->k);
    memset(ones + job->k, 0, (size_t)(job->padded_k - job->k));
    if (format->form == RDL_FORM_NIBBLES)
        job->kernels->arrange(ones, job->k, 1, format->high_first);
}

static void take_workspace(const rdl_matmul_job *job, rdl_arena *arena,
                           rdl_matmul_workspace *workspace) {
    const int64_t lanes = job->kernels->lanes, panel = rdl_min(lanes, job->m);
    const int64_t rows = rdl_min(rows_of_block(job), job->n);
    workspace->weights = rdl_operand_workspace_take(arena, &job->weight_form, rows);
    rdl_activation_workspace_take(job, arena, panel, workspace);
    if (job->kind == RDL_MATMUL_INTEGERS && rdl_has_signed_zero(&job->x_form))
        workspace->ones = rdl_arena_take(arena, job->padded_k, 1);
    if (workspace->ones) fill_ones(job, workspace->ones);
    workspace->results =
        rdl_arena_take(arena, job->uses_gemv ? 1 : lanes, sizeof(float[RESULT_STRIDE]));
    if (job->uses_gemv) {
        workspace->terms =
            rdl_arena_take(arena, job->padded_k / RDL_SEGMENT, sizeof(float[RDL_MAX_LANES]));
        return;
    }
    workspace->records = rdl_arena_take(arena, lanes, job->record_size);
    workspace->block =
        rdl_arena_take(arena, rdl_round_up(rows, RDL_TILE_ROWS), sizeof *workspace->block);
    workspace->sums = rdl_arena_take(arena, rdl_round_up(rows, RDL_BLOCK_ROWS / 2),
                                     4 * (rdl_round_up(job->count, lanes) + RDL_MAX_LANES));
}

void rdl_matmul_plan(rdl_matmul_job *job) {
    static const rdl_matmul_driver driver = {take_workspace, rdl_pack_activations, multiply};
    const bool prepared = rdl_weights_are_panels(job);
    if (job->has_blocks && job->kind == RDL_MATMUL_SEGMENTS &&
        (prepared || !has_integer_segments(&job->weight_form))) {
        rdl_matmul_plan_blocks(job);
        return;
    }
    /* GEMV sums floats in an order of its own, which quantized activations do not allow. */
    if (job->kind == RDL_MATMUL_FLOATS &&
        (job->m > 1 ||
         (prepared && (job->has_blocks || job->weight_form.format.form != RDL_FORM_FLOATS)) ||
         job->given.quantized_x || job->given.activations)) {
        rdl_matmul_plan_floats(job);
        return;
    }
    if (prepared && !job->has_blocks && rdl_prepared_kernel_takes(job)) {
        rdl_matmul_plan_prepared(job);
        return;
    }
    const int64_t lanes = job->kernels->lanes;
    job->uses_gemv = job->wide || job->m <= (lanes + 1) / 2;
    job->value_size = job->kind == RDL_MATMUL_FLOATS ? 4
                      : job->uses_gemv               ? 1
                                                     : job->kernels->integer_size;
    job->padded_k = rdl_round_up(job->k, RDL_ROW_GRAIN);
    job->record_size = job->padded_k * job->value_size + job->padded_k / RDL_SEGMENT * 8 + 64;
    const rdl_row_format *format = &job->weight_form.format;
    const int order =
        job->uses_gemv && format->form == RDL_FORM_NIBBLES ? 1 + format->high_first : 0;
    job->driver = &driver;
    job->packing = (rdl_packing){.variant = 4 * (int64_t)job->kind + order,
                                 .most = job->wide ? lanes : MOST_PACKED_ROWS,
                                 .tile = lanes,
                                 .grain = job->uses_gemv ? 1 : lanes,
                                 .row_size = job->record_size};
}

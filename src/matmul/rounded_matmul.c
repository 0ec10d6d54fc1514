/* Low-precision accumulation: rdl_rounded_matmul(). A task is some rows of one panel of the output,
 * which is RDL_SUM_COLUMNS wide. It walks the inner axis in blocks, with its part of `b` copied
 * into cache and `a` read where it is. */
#include <inttypes.h>
#include <roundel/matmul.h>
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "tensor/team.h"
#include "tensor/view.h"

enum {
    BLOCK_ROWS = 64,
    BLOCK_STEPS = 256,
    RANDOM_STEPS = 32, /* A block's, when it needs random bits. */
    RANDOM_ROW = RANDOM_STEPS * RDL_SUM_COLUMNS + 2 * RDL_RANDOM_BLOCK,
};

typedef struct matrix {
    rdl_view view;
    int64_t rows, columns, row_stride, column_stride;
} matrix;

typedef struct accumulation_job {
    rdl_team team;
    matrix a, b, out;
    rdl_round_options options;
    const rdl_scheme *schemes[RDL_ROLES];
    int64_t chunk, block_rows, block_steps;
    rdl_digits (*digits)[2]; /* Of `a` and `b`, from each worker. */
    rdl_sum_method method;
} accumulation_job;

typedef struct workspace {
    _Alignas(64) float b[BLOCK_STEPS][RDL_SUM_COLUMNS];
    double partial[BLOCK_ROWS][RDL_SUM_COLUMNS], total[BLOCK_ROWS][RDL_SUM_COLUMNS];
    float out[BLOCK_ROWS][RDL_SUM_COLUMNS];
    uint32_t random[RDL_ROLES][RDL_SUM_ROWS][RANDOM_ROW];
} workspace;

static char *address(const matrix *m, int64_t row, int64_t column) {
    return m->view.data + row * m->row_stride + column * m->column_stride;
}

/* Between rows [top, top + rows) of a panel and a dense copy, whose columns past the edge are 0. */
static inline void copy_panel(const matrix *m, int64_t panel, int64_t top, int64_t rows,
                              float (*dense)[RDL_SUM_COLUMNS], bool write) {
    const int64_t columns = rdl_min(RDL_SUM_COLUMNS, m->columns - panel * RDL_SUM_COLUMNS);
    const int64_t row_stride = m->row_stride, column_stride = m->column_stride;
    char *corner = address(m, top, panel * RDL_SUM_COLUMNS);
    if (columns == RDL_SUM_COLUMNS && column_stride == sizeof(float)) {
        for (int64_t row = 0; row < rows; row++) {
            void *place = corner + row * row_stride;
            memcpy(write ? place : dense[row], write ? dense[row] : place, sizeof *dense);
        }
        return;
    }
    if (!write && columns < RDL_SUM_COLUMNS) memset(dense, 0, (size_t)rows * sizeof *dense);
    for (int64_t column = 0; column < columns; column++) {
        for (int64_t row = 0; row < rows; row++) {
            void *place = corner + row * row_stride + column * column_stride;
            float *entry = &dense[row][column];
            memcpy(write ? place : entry, write ? entry : place, sizeof *entry);
        }
    }
}

static void draw_random(const accumulation_job *job, int64_t panel, int64_t top,
                        rdl_sum_block *block, workspace *space) {
    for (int role = 0; role < RDL_ROLES; role++) {
        const int bits = job->schemes[role] ? job->schemes[role]->cast.random_bits : 0;
        for (int64_t row = 0; bits > 0 && row < block->rows; row++) {
            const int64_t unit = role == RDL_ROLE_TOTAL ? job->chunk : 1;
            const int64_t first = block->first / unit;
            const int64_t count = (block->first + block->steps - 1) / unit - first + 1;
            const uint64_t line = (uint64_t)(panel * job->a.rows + top + row);
            const uint64_t index =
                job->options.offset + ((uint64_t)role << 62) +
                RDL_SUM_COLUMNS * (line * (uint64_t)block->depth + (uint64_t)first);
            block->random[role][row] = job->team.kernels.narrow->only.random(
                job->options.seed, job->options.stream, index, count * RDL_SUM_COLUMNS, bits,
                space->random[role][row], NULL);
        }
    }
}

static bool run_task(const accumulation_job *job, const rdl_value_kernels *kernels, int64_t panel,
                     int64_t top, workspace *space) {
    rdl_sum_block block = {.method = job->method,
                           .chunk = job->chunk,
                           .depth = job->a.columns,
                           .rows = rdl_min(job->block_rows, job->a.rows - top),
                           .row_stride = job->a.row_stride,
                           .step_stride = job->a.column_stride,
                           .b = space->b[0],
                           .partial = space->partial,
                           .total = space->total,
                           .out = space->out[0]};
    memcpy(block.schemes, job->schemes, sizeof block.schemes);
    if (block.depth == 0) memset(space->out, 0, sizeof space->out);
    for (; block.first < block.depth; block.first += block.steps) {
        if (rdl_should_stop(job->team.watch)) return true;
        block.steps = rdl_min(job->block_steps, block.depth - block.first);
        block.a = address(&job->a, top, block.first);
        copy_panel(&job->b, panel, block.first, block.steps, space->b, false);
        draw_random(job, panel, top, &block, space);
        if (!kernels->accumulate(&block)) return false;
    }
    copy_panel(&job->out, panel, top, block.rows, space->out, true);
    return true;
}

static void accumulate_worker(void *argument, int worker) {
    const accumulation_job *job = argument;
    const rdl_kernels *kernels = &job->team.kernels;
    const int64_t per_panel = rdl_ceil_div(job->out.rows, job->block_rows);
    const int64_t tasks = per_panel * rdl_ceil_div(job->out.columns, RDL_SUM_COLUMNS);
    const int64_t last = rdl_share_start(tasks, 1, worker + 1, job->team.workers);
    workspace space;
    for (int64_t task = rdl_share_start(tasks, 1, worker, job->team.workers); task < last; task++) {
        const int64_t panel = task / per_panel, top = task % per_panel * job->block_rows;
        if (job->method.narrow && run_task(job, &kernels->narrow->values, panel, top, &space))
            continue;
        run_task(job, &kernels->wide->values, panel, top, &space);
    }
}

static void digits_worker(void *argument, int worker) {
    const accumulation_job *job = argument;
    const rdl_team *team = &job->team;
    for (int operand = 0; operand < 2; operand++) {
        const rdl_view *view = operand == 0 ? &job->a.view : &job->b.view;
        const int64_t last =
            rdl_share_start(view->count, RDL_SUM_COLUMNS, worker + 1, team->workers);
        rdl_digits digits = RDL_NO_DIGITS;
        for (int64_t begin = rdl_share_start(view->count, RDL_SUM_COLUMNS, worker, team->workers);
             begin < last; begin += RDL_STAGED) {
            const int64_t end = rdl_min(last, begin + RDL_STAGED);
            const char *values = rdl_view_read(view, begin, end, rdl_team_staging(team, worker));
            digits =
                rdl_digits_merge(digits, team->kernels.narrow->only.digits(values, end - begin));
        }
        job->digits[worker][operand] = digits;
    }
}

/* Looks at the operands, unless the schemes alone rule out float32 arithmetic. */
static rdl_status choose_method(accumulation_job *job) {
    rdl_digits a = RDL_NO_DIGITS, b = RDL_NO_DIGITS;
    job->method = rdl_sum_method_for(job->schemes, a, b);
    if (!job->method.narrow) return RDL_OK;
    void *memory;
    const rdl_status status = rdl_allocate(job->team.workers, sizeof *job->digits, &memory);
    if (status != RDL_OK) return status;
    job->digits = memory;
    rdl_executor_run(&job->team.executor, job->team.workers, digits_worker, job);
    for (int worker = 0; worker < job->team.workers; worker++) {
        a = rdl_digits_merge(a, job->digits[worker][0]);
        b = rdl_digits_merge(b, job->digits[worker][1]);
    }
    free(memory);
    job->method = rdl_sum_method_for(job->schemes, a, b);
    return RDL_OK;
}

static rdl_status open_matrix(const char *name, const rdl_tensor *tensor, bool output, matrix *m) {
    const rdl_status status = (output ? rdl_view_output : rdl_view_input)(name, tensor, &m->view);
    if (status != RDL_OK) return status;
    if (tensor->rank != 2 || tensor->dtype != RDL_FLOAT32) {
        return RDL_INVALID("%s is %s of shape %s; it must be a float32 matrix", name,
                           rdl_dtype_name(tensor->dtype), rdl_shape_print(m->view.shape).text);
    }
    m->rows = tensor->shape[0];
    m->columns = tensor->shape[1];
    m->row_stride = tensor->strides ? tensor->strides[0] : m->columns * m->view.size;
    m->column_stride = tensor->strides ? tensor->strides[1] : m->view.size;
    m->view.dense = rdl_view_is_gapless(&m->view); /* The view serves only to find digits. */
    return RDL_OK;
}

static rdl_status open_matrices(const rdl_tensor *a, const rdl_tensor *b, const rdl_tensor *out,
                                accumulation_job *job) {
    rdl_status status = open_matrix("a", a, false, &job->a);
    if (status == RDL_OK) status = open_matrix("b", b, false, &job->b);
    if (status == RDL_OK) status = open_matrix("out", out, true, &job->out);
    if (status != RDL_OK) return status;
    if (job->a.columns != job->b.rows) {
        return RDL_INVALID(
            "a has shape %s and b has shape %s; a must have a column for each row of b",
            rdl_shape_print(job->a.view.shape).text, rdl_shape_print(job->b.view.shape).text);
    }
    const rdl_extent written = job->out.view.extent;
    if (rdl_extents_overlap(written, job->a.view.extent) ||
        rdl_extents_overlap(written, job->b.view.extent)) {
        return RDL_INVALID("out overlaps a or b; they must not share memory");
    }
    const int64_t sizes[2] = {job->a.rows, job->b.columns};
    return rdl_shape_match("out", job->out.view.shape, "the result", (rdl_shape){2, sizes});
}

static rdl_status read_accumulation(const rdl_accumulation *given, accumulation_job *job) {
    static const char *const names[RDL_ROLES] = {"accumulator", "product", "total"};
    rdl_accumulation ours;
    const rdl_status status = rdl_read_struct("rdl_accumulation", given, &ours, sizeof ours);
    if (status != RDL_OK) return status;
    if (!ours.accumulator) return RDL_INVALID("accumulator must not be NULL");
    if (ours.chunk < 0) return RDL_INVALID("chunk is %" PRId64 "; it must be positive", ours.chunk);
    job->schemes[RDL_ROLE_ACCUMULATOR] = ours.accumulator;
    job->schemes[RDL_ROLE_PRODUCT] = ours.product;
    job->schemes[RDL_ROLE_TOTAL] = ours.total ? ours.total : ours.accumulator;
    job->chunk = ours.chunk > 0 ? rdl_min(ours.chunk, job->a.columns) : job->a.columns;
    job->block_rows = BLOCK_ROWS;
    job->block_steps = BLOCK_STEPS;
    for (int role = 0; role < RDL_ROLES; role++) {
        const rdl_scheme *scheme = job->schemes[role];
        if (scheme && scheme->scale != RDL_SCALE_NONE) {
            return RDL_INVALID("%s is %s, which has a scale; it must be an unscaled float or "
                               "fixed-point format",
                               names[role], scheme->text);
        }
        if (scheme && scheme->cast.element.kind == RDL_ELEMENT_CODEBOOK) {
            return RDL_INVALID(
                "%s is a codebook; it must be an unscaled float or fixed-point format",
                names[role]);
        }
        if (scheme && scheme->cast.random_bits > 0) {
            job->block_rows = RDL_SUM_ROWS;
            job->block_steps = RANDOM_STEPS;
        }
    }
    return RDL_OK;
}

/* A matmul with few panels still gives every worker a task. */
static void share_rows(accumulation_job *job) {
    const int64_t panels = rdl_ceil_div(job->out.columns, RDL_SUM_COLUMNS);
    while (job->block_rows > RDL_SUM_ROWS && job->team.workers > 1 &&
           panels * rdl_ceil_div(job->out.rows, job->block_rows) < 4 * (int64_t)job->team.workers) {
        job->block_rows /= 2;
    }
}

rdl_status rdl_rounded_matmul(rdl_context *context, const rdl_accumulation *accumulation,
                              const rdl_tensor *a, const rdl_tensor *b, const rdl_tensor *out,
                              const rdl_round_options *options) {
    accumulation_job job;
    rdl_status status = open_matrices(a, b, out, &job);
    if (status == RDL_OK) status = read_accumulation(accumulation, &job);
    if (status == RDL_OK) {
        status = rdl_read_struct("rdl_round_options", options, &job.options, sizeof job.options);
    }
    if (status != RDL_OK) return status;
    if (job.options.clipped) return RDL_INVALID("clipped must be NULL: a matmul has no clip mask");
    if (job.out.view.count == 0) return RDL_OK;

    /* Each value of `b` meets every row of `a`, and a few such steps cost what rounding one does.
     */
    int64_t work;
    if (__builtin_mul_overflow(job.b.view.count, 1 + job.a.rows / 4, &work)) work = INT64_MAX;
    const bool strided = !job.a.view.dense || !job.b.view.dense;
    status = rdl_team_make(context, rdl_max(work, job.a.view.count), strided ? 4 : 0, &job.team);
    if (status != RDL_OK) return status;
    rdl_watch watch; /* A stochastic step costs far more than `work` counts. */
    job.team.watch = rdl_watch_start(&job.team.executor, rdl_min(work, INT32_MAX) * 16, &watch);
    status = choose_method(&job);
    share_rows(&job);
    if (status == RDL_OK)
        rdl_executor_run(&job.team.executor, job.team.workers, accumulate_worker, &job);
    rdl_team_free(&job.team);
    return rdl_watch_end(job.team.watch, status);
}

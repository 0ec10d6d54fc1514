/* Positions are taken from the last to the first. A block of them gets the feedback of all later
 * ones in one matmul, and each span of the block that of the block's later spans in another. */
#include "fit/panel.h"

#include <roundel/fit.h>
#include <string.h>

#include "fit/search.h"

enum { BLOCK = RDL_LONGEST_FED_GROUP, PLAIN_SPAN = 32, DEPTH = 256 };

struct rdl_fit_panel {
    rdl_fit_scales scales[PLAIN_SPAN];
    _Alignas(64) rdl_fit_column sums[BLOCK];
    float feedback[BLOCK * BLOCK];
    rdl_code_buffer row_codes;
    rdl_fit_column columns[]; /* By position: the values, the errors, the codes; then one row. */
};

typedef struct panel_job {
    const rdl_fit_pass *pass;
    const rdl_fit_table *table;
    rdl_fit_panel *panel;
    int64_t top, rows;
    rdl_fit_column *values, *errors;
    uint32_t (*codes)[RDL_FIT_ROWS];
    void *row;
    double *losses;
} panel_job;

int64_t rdl_fit_panel_size(int64_t width) {
    const int64_t columns = 3 * width + rdl_ceil_div(width, RDL_FIT_ROWS);
    return (int64_t)sizeof(rdl_fit_panel) + columns * (int64_t)sizeof(rdl_fit_column);
}

static int64_t column_at(const rdl_fit_pass *pass, int64_t position) {
    return pass->order ? pass->order[position] : position;
}

static void load(const panel_job *job) {
    const int64_t width = job->pass->width;
    if (job->rows < RDL_FIT_ROWS) memset(job->values, 0, (size_t)width * sizeof *job->values);
    for (int64_t i = 0; i < job->rows; i++) {
        const int64_t begin = (job->top + i) * width;
        const char *row = rdl_view_read(job->pass->x, begin, begin + width, job->row);
        for (int64_t p = 0; p < width; p++)
            memcpy(&job->values[p][i], row + 4 * column_at(job->pass, p), sizeof(float));
    }
}

static void store(const panel_job *job, const rdl_plane *plane) {
    const int64_t width = job->pass->width, size = rdl_code_size(plane->bits);
    uint32_t *row = job->row;
    for (int64_t i = 0; i < job->rows; i++) {
        for (int64_t p = 0; p < width; p++)
            row[column_at(job->pass, p)] = job->codes[p][i];
        for (int64_t first = 0; first < width; first += RDL_SPAN) {
            const int64_t count = rdl_min(RDL_SPAN, width - first);
            char *narrow = (char *)job->panel->row_codes.codes;
            for (int64_t k = 0; k < count; k++) /* Each overwrites the zeros of the one before. */
                memcpy(narrow + k * size, &row[first + k], sizeof *row);
            rdl_plane_write(&job->pass->team->kernels.wide->only, plane,
                            (job->top + i) * width + first, count, &job->panel->row_codes);
        }
    }
}

/* Lanes past the last row repeat its group. */
static void find_groups(const panel_job *job, int64_t position, rdl_fit_groups *groups) {
    const rdl_fit_pass *pass = job->pass;
    const int64_t column = column_at(pass, position);
    const int64_t per_row = pass->run ? rdl_ceil_div(pass->width, pass->run) : 0;
    const int64_t in_row = pass->run ? column / pass->run : 0;
    for (int64_t i = 0; i < RDL_FIT_ROWS; i++) {
        const int64_t row = job->top + rdl_min(i, job->rows - 1), at = row * pass->width + column;
        groups->index[i] = pass->run ? row * per_row + in_row
                                     : rdl_cursor_at(&job->table->grouping, at, at + 1).group;
    }
}

/* Where the span that ends at `end` begins. */
static int64_t span_before(const rdl_fit_pass *pass, int64_t end) {
    if (!pass->searches) return rdl_max(0, end - PLAIN_SPAN);
    const int64_t first = column_at(pass, end - 1) / pass->run * pass->run;
    return end - rdl_min(pass->run, pass->width - first);
}

/* Adds the errors of positions [from, to), through the factor, to the sums of [begin, end). */
static void propagate(const panel_job *job, int64_t begin, int64_t end, int64_t from, int64_t to,
                      rdl_fit_column *sums) {
    const int64_t width = job->pass->width;
    for (; from < to; from += DEPTH) {
        job->pass->gemm(&(rdl_small_gemm){.a = job->pass->factor + begin * width + from,
                                          .b = (const char *)job->errors[from],
                                          .c = *sums,
                                          .a_stride = width,
                                          .c_stride = RDL_FIT_ROWS,
                                          .b_stride = sizeof(rdl_fit_column),
                                          .rows = end - begin,
                                          .depth = rdl_min(DEPTH, to - from),
                                          .columns = RDL_FIT_ROWS});
    }
}

/* Turns the span's sums into its targets, and gives it the feedback among its own columns. */
static void feed(const panel_job *job, int64_t begin, rdl_fit_column *sums, rdl_fit_span *span) {
    for (int64_t j = 0; j < span->count; j++) {
        const float *row = job->pass->factor + (begin + j) * job->pass->width + begin;
        const float inverse = 1 / row[j];
        for (int i = 0; i < RDL_FIT_ROWS; i++)
            sums[j][i] = span->values[j][i] + sums[j][i] * inverse;
        for (int64_t later = j + 1; later < span->count; later++)
            job->panel->feedback[j * span->count + later] = row[later] * inverse;
    }
    span->targets = (const rdl_fit_column *)sums;
    span->feedback = job->panel->feedback;
}

static void add_losses(const panel_job *job, int64_t position) {
    rdl_fit_groups groups;
    find_groups(job, position, &groups);
    for (int64_t i = 0; i < job->rows; i++) {
        const double error = job->errors[position][i];
        job->losses[groups.index[i]] += job->pass->weights[position] * error * error;
    }
}

static void run_span(const panel_job *job, int64_t begin, int64_t end, rdl_fit_column *sums) {
    const rdl_fit_pass *pass = job->pass;
    const rdl_fit_column *values = (const rdl_fit_column *)job->values + begin;
    rdl_fit_span span = {
        &job->table->scheme->cast, end - begin, values, values, pass->weights + begin, NULL,
        job->errors + begin};
    if (pass->factor) feed(job, begin, sums, &span);
    rdl_fit_scales *scales = job->panel->scales;
    rdl_fit_groups groups;
    for (int64_t j = 0; j < (pass->searches ? 1 : span.count); j++) {
        find_groups(job, begin + j, &groups);
        rdl_fit_get(job->table, &groups, &scales[j]);
    }
    if (pass->searches) {
        rdl_fit_find_outer(job->table, &groups);
        rdl_fit_search(pass->kernels, job->table, &groups, &span, scales);
        rdl_fit_put(job->table, &groups, job->rows, scales);
    }
    pass->kernels->encode(&span, scales, !pass->searches, job->codes + begin);
    for (int64_t p = begin; job->losses && p < end; p++)
        add_losses(job, p);
}

/* Returns where the block that ends at `last` begins. */
static int64_t run_block(const panel_job *job, int64_t last) {
    const rdl_fit_pass *pass = job->pass;
    int64_t first = span_before(pass, last);
    if (!pass->factor) {
        run_span(job, first, last, NULL);
        return first;
    }
    while (first > 0 && last - span_before(pass, first) <= BLOCK)
        first = span_before(pass, first);
    rdl_fit_column *sums = job->panel->sums;
    memset(sums, 0, (size_t)(last - first) * sizeof *sums);
    propagate(job, first, last, last, pass->width, sums);
    for (int64_t end = last; end > first; end = span_before(pass, end)) {
        const int64_t begin = span_before(pass, end);
        propagate(job, begin, end, end, last, sums + (begin - first));
        run_span(job, begin, end, sums + (begin - first));
    }
    return first;
}

void rdl_fit_panel_run(const rdl_fit_pass *pass, const rdl_fit_table *table, int64_t top,
                       rdl_fit_panel *panel, double *losses, const rdl_plane *codes) {
    rdl_fit_column *columns = panel->columns;
    const panel_job job = {.pass = pass,
                           .table = table,
                           .panel = panel,
                           .top = top,
                           .rows = rdl_min(RDL_FIT_ROWS, pass->height - top),
                           .values = columns,
                           .errors = columns + pass->width,
                           .codes = (void *)(columns + 2 * pass->width),
                           .row = columns + 3 * pass->width,
                           .losses = losses};
    load(&job);
    for (int64_t end = pass->width; end > 0; end = run_block(&job, end)) {
        if (rdl_should_stop(pass->team->watch)) return;
    }
    if (codes) store(&job, codes);
}

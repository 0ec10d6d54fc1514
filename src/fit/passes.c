#include "fit/passes.h"

#include <stdlib.h>
#include <string.h>

/* What the scales of groups that span rows are multiplied by. The first wins a tie. */
static const float factors[] = {1,      0.96875F, 0.9375F, 0.875F, 0.8125F, 0.75F,   0.6875F,
                                0.625F, 0.5625F,  0.5F,    0.375F, 0.25F,   1.0625F, 1.5F};

enum { FACTORS = sizeof factors / sizeof *factors };

/* Workers take panels, or whole trials: a group's loss is then summed in one order. */
typedef struct passes_job {
    const rdl_fit_pass *pass;
    const rdl_fit_table *tables;
    const rdl_plane *codes;
    double *losses;
    char *panels;
    int64_t items;
    _Atomic int64_t taken;
} passes_job;

static void worker_of_items(void *argument, int worker) {
    passes_job *job = argument;
    const rdl_fit_pass *pass = job->pass;
    rdl_fit_panel *panel = (void *)(job->panels + worker * rdl_fit_panel_size(pass->width));
    for (int64_t item; (item = job->taken++) < job->items;) {
        if (!job->losses) {
            rdl_fit_panel_run(pass, job->tables, item * RDL_FIT_ROWS, panel, NULL, job->codes);
            continue;
        }
        double *losses = job->losses + item * job->tables->grouping.groups;
        for (int64_t top = 0; top < pass->height; top += RDL_FIT_ROWS)
            rdl_fit_panel_run(pass, &job->tables[item], top, panel, losses, NULL);
    }
}

static rdl_status run(passes_job *job) {
    const rdl_team *team = job->pass->team;
    const int workers = (int)rdl_min(team->workers, job->items);
    void *panels = NULL;
    const rdl_status status = rdl_allocate(workers, rdl_fit_panel_size(job->pass->width), &panels);
    job->panels = panels;
    if (status == RDL_OK) rdl_executor_run(&team->executor, workers, worker_of_items, job);
    free(panels);
    return status;
}

rdl_status rdl_fit_rows(const rdl_fit_pass *pass, const rdl_fit_table *table,
                        const rdl_plane *codes) {
    passes_job job = {pass, table, codes, .items = rdl_ceil_div(pass->height, RDL_FIT_ROWS)};
    return run(&job);
}

static void scale_table(const rdl_fit_table *from, float factor, const rdl_fit_table *to) {
    const int64_t count = from->grouping.groups;
    for (int64_t first = 0; first < count; first += RDL_FIT_ROWS) {
        rdl_fit_groups groups;
        rdl_fit_scales scales;
        rdl_fit_wish wish;
        for (int i = 0; i < RDL_FIT_ROWS; i++)
            groups.index[i] = rdl_min(first + i, count - 1);
        rdl_fit_get(from, &groups, &scales);
        rdl_fit_find_outer(from, &groups);
        for (int i = 0; i < RDL_FIT_ROWS; i++) {
            wish.scale[i] = scales.scale[i] * factor;
            wish.level[i] = scales.zero_point[i];
            wish.value[i] = -scales.offset[i] * factor;
        }
        if (factor != 1) rdl_fit_grant(from, &groups, &wish, &scales);
        rdl_fit_put(to, &groups, RDL_FIT_ROWS, &scales);
    }
}

static void keep_best(const rdl_fit_table trials[FACTORS], const double *losses,
                      const rdl_fit_table *table) {
    const int64_t groups = table->grouping.groups;
    for (int64_t group = 0; group < groups; group++) {
        int64_t best = 0;
        for (int64_t trial = 1; trial < FACTORS; trial++) {
            if (losses[trial * groups + group] < losses[best * groups + group]) best = trial;
        }
        table->scales[group] = trials[best].scales[group];
        table->zero_points[group] = trials[best].zero_points[group];
        table->offsets[group] = trials[best].offsets[group];
    }
}

rdl_status rdl_fit_shared_scales(const rdl_fit_pass *pass, const rdl_fit_table *table) {
    const int64_t groups = table->grouping.groups, entries = FACTORS * groups;
    void *memory = NULL, *tables = NULL;
    rdl_status status = rdl_allocate(entries, sizeof(double) + 3 * sizeof(float), &memory);
    if (status == RDL_OK) status = rdl_allocate(FACTORS, sizeof *table, &tables);
    if (status == RDL_OK) {
        double *losses = memset(memory, 0, (size_t)entries * sizeof(double));
        rdl_fit_table *trials = tables;
        for (int64_t trial = 0; trial < FACTORS; trial++) {
            trials[trial] = *table;
            trials[trial].scales = (float *)(losses + entries) + 3 * trial * groups;
            trials[trial].zero_points = trials[trial].scales + groups;
            trials[trial].offsets = trials[trial].zero_points + groups;
            scale_table(table, factors[trial], &trials[trial]);
        }
        passes_job job = {pass, trials, .losses = losses, .items = FACTORS};
        status = run(&job);
        if (status == RDL_OK) keep_best(trials, losses, table);
    }
    free(tables);
    free(memory);
    return status;
}

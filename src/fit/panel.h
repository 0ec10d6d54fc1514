/* Taking a panel of rows through all the columns. Rows do not depend on each other. */
#ifndef RDL_FIT_PANEL_H
#define RDL_FIT_PANEL_H

#include "fit/table.h"
#include "kernels/transformer/transformer.h"
#include "storage/storage.h"
#include "tensor/team.h"

/* One pass over a matrix. A *position* is a column's place in `order`. */
typedef struct rdl_fit_pass {
    const rdl_team *team;
    const rdl_fit_kernels *kernels;
    void (*gemm)(const rdl_small_gemm *gemm);
    const rdl_view *x;
    int64_t height, width;
    const int64_t *order; /* NULL for the order of the columns. */
    const float *weights; /* By position. */
    const float *factor;  /* NULL without feedback. */
    int64_t run;          /* The length of a group, if groups lie within rows; else 0. */
    bool searches;        /* Then `order` keeps each group together. */
} rdl_fit_pass;

/* A worker's memory. */
typedef struct rdl_fit_panel rdl_fit_panel;

/* A multiple of a cache line. */
int64_t rdl_fit_panel_size(int64_t width);

/* Rounds the rows from `top` under `table`, which a search changes. Each value's weighted squared
 * error is added to its group's entry of `losses`, and its code goes to `codes`; either may be
 * NULL. */
void rdl_fit_panel_run(const rdl_fit_pass *pass, const rdl_fit_table *table, int64_t top,
                       rdl_fit_panel *panel, double *losses, const rdl_plane *codes);

#endif

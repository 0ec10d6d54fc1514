/* scale=mse: the search for each group's scale of least squared error. */
#ifndef RDL_QUANTIZE_SEARCH_H
#define RDL_QUANTIZE_SEARCH_H

#include "quantize/fill_scales.h"

/* Replaces each group's largest magnitude by the number from which absmax's formula makes the best
 * scale. `outer` is NULL unless the scheme is nested. */
void rdl_search_scales(const rdl_setup *setup, const rdl_view *x, const rdl_outer_levels *outer,
                       void *magnitudes);

/* A stage's trials multiply the best magnitude that was known as it began. */
typedef struct rdl_trial {
    double factor;
    bool begins_stage;
} rdl_trial;

enum { RDL_MOST_TRIALS = 34 };

/* Returns how many there are. */
int rdl_search_trials(const rdl_scheme *scheme, rdl_trial trials[RDL_MOST_TRIALS]);

#endif

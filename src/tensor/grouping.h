/* Which group each value of a tensor is in.
 *
 * One model covers every `group=`. The values, in row-major order, form rows of `width`, which are
 * cut into runs of `length`. The rows form matrices of `height`, which are cut into bands of `band`
 * rows. A group is the runs in the same place of the rows of one band. */
#ifndef RDL_TENSOR_GROUPING_H
#define RDL_TENSOR_GROUPING_H

#include "format/scheme.h"
#include "kernels/runs.h"
#include "tensor/shape.h"

typedef struct rdl_grouping {
    int64_t count, groups;
    int64_t width, length, runs_per_row;
    int64_t height, band, bands_per_matrix;
    int scale_rank;
    int64_t scale_sizes[RDL_MAX_RANK];
} rdl_grouping;

/* `shape` is valid and holds `count` values. */
rdl_status rdl_grouping_make(const rdl_scheme *scheme, rdl_shape shape, int64_t count,
                             rdl_grouping *grouping);

static inline rdl_shape rdl_grouping_scale_shape(const rdl_grouping *grouping) {
    return (rdl_shape){grouping->scale_rank, grouping->scale_sizes};
}

/* Whether each group is a single run, so that groups follow each other through the tensor. */
static inline bool rdl_groups_are_runs(const rdl_grouping *grouping) { return grouping->band == 1; }

/* If groups are runs: the index of a group's first value, or the count for one past the last. */
int64_t rdl_group_start(const rdl_grouping *grouping, int64_t group);

/* The same for a band, whatever the groups. */
int64_t rdl_band_start(const rdl_grouping *grouping, int64_t band);

/* Where many short rows all have the same groups, how many had best be taken as one row; else 1. */
int64_t rdl_grouping_repeats(const rdl_grouping *grouping);

/* Joins each `repeats` rows into one. Group g then stands for g modulo the former number of groups.
 */
void rdl_grouping_widen(rdl_grouping *grouping, int64_t repeats);

/* A place in the tensor: its group, and the runs from there on whose groups follow each other. */
typedef struct rdl_cursor {
    int64_t group;
    rdl_runs runs;
} rdl_cursor;

/* At value `begin`, with as many runs as follow it before `end`. */
rdl_cursor rdl_cursor_at(const rdl_grouping *grouping, int64_t begin, int64_t end);

/* Shortens the runs of the cursor at `begin` to at most `most` groups, and returns how many it
 * touches. */
int64_t rdl_cursor_limit(const rdl_grouping *grouping, int64_t begin, rdl_cursor *cursor,
                         int64_t most);

#endif

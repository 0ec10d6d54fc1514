/* A *grid* is a tensor's quantization parameters: its scale, its zero point and the range of its
 * codes. docs/reference/int8-formulas.md has the formulas. */
#ifndef RDL_GRAPH_GRID_H
#define RDL_GRAPH_GRID_H

#include <roundel/graph.h>

#define RDL_LEAST_SCALE 0x1p-60f

static inline bool rdl_grid_is_set(rdl_grid grid) { return grid.scale != 0; }

static inline bool rdl_grid_has_negatives(rdl_grid grid) { return grid.min < grid.zero_point; }

static inline bool rdl_grid_equal(rdl_grid a, rdl_grid b) {
    return a.scale == b.scale && a.zero_point == b.zero_point && a.min == b.min && a.max == b.max;
}

rdl_status rdl_grid_check(rdl_grid grid);

/* The grid whose last code stands for `threshold`. */
rdl_grid rdl_grid_for(float threshold, bool non_negative);

/* The grid from `-low` to `high`, which are not negative. It is uint8 unless they are equal. */
rdl_grid rdl_grid_between(float low, float high);

/* The largest magnitude on the grid. */
float rdl_grid_threshold(rdl_grid grid);

/* Whichever spans the other, or else a new grid that spans both. Either may be unset. */
rdl_grid rdl_grid_cover(rdl_grid a, rdl_grid b);

#endif

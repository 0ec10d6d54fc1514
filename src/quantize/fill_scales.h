/* Filling tables of scales: computed from a tensor, decoded from storage, or fixed. */
#ifndef RDL_QUANTIZE_FILL_SCALES_H
#define RDL_QUANTIZE_FILL_SCALES_H

#include "quantize/scale_table.h"

/* The second level of a scheme's scales, or of its offsets. */
typedef struct rdl_outer_level {
    rdl_setup setup;
    rdl_scale_table table;
    bool on_demand; /* There is no table: each batch decodes what it needs. */
} rdl_outer_level;

/* One that is absent, or still to be computed, has no scheme in its setup. */
typedef struct rdl_outer_levels {
    rdl_outer_level scales, offsets;
} rdl_outer_levels;

/* Room for what one batch takes from them. */
typedef struct rdl_outer_buffer {
    struct rdl_outer_arrays {
        _Alignas(64) double decoded[RDL_BATCH + RDL_PADDING], spread[RDL_BATCH + RDL_PADDING];
    } scales, offsets;
} rdl_outer_buffer;

/* A batch for groups [first, first + count) of `table`, with no codes or extremes yet. `outer` and
 * `buffer` may be NULL unless the scheme has an outer level. */
rdl_scale_batch rdl_scale_batch_of(const rdl_setup *setup, const rdl_scale_table *table,
                                   int64_t first, int64_t count, const rdl_outer_levels *outer,
                                   rdl_outer_buffer *buffer);

/* Extremes lie in the arrays of the scaling that will replace them. So where a rule reads signs,
 * even a scaling that is only for encoding needs the array `scale`; offsets use `addend`. */
static inline rdl_extremes rdl_extremes_over(rdl_scaling scaling) {
    return (rdl_extremes){scaling.divisor, scaling.addend ? scaling.addend : scaling.scale};
}

/* Fills the batch that starts with group `first` from its extremes, and stores its codes if the
 * setup has storage. Returns whether the scaling is ordinary. */
bool rdl_scales_compute(const rdl_setup *setup, rdl_scale_batch batch, int64_t first);

/* Fills it from storage, divisors too if it has them, and returns the same. */
bool rdl_scales_decode(const rdl_setup *setup, rdl_scale_batch batch, int64_t first);

/* Points the table at a fixed scale, which it writes to `entries`. */
void rdl_scale_table_fix(const rdl_setup *setup, double entries[3], rdl_scale_table *table);

/* Tables for the whole tensor, which a fixed scale fills too. Whatever they return, follow them
 * with free(table->memory). They allocate all they need before they write to storage. */
rdl_status rdl_scale_table_compute(const rdl_setup *setup, const rdl_view *x,
                                   rdl_scale_table *table);
rdl_status rdl_scale_table_decode(const rdl_setup *setup, rdl_scale_table *table);

/* Gives the setup on whose rows the values are best scaled, and extends such a table to its groups.
 * It is `setup`, or else `wide`. */
const rdl_setup *rdl_scale_table_widen(const rdl_setup *setup, const rdl_scale_table *table,
                                       rdl_setup *wide);

/* The stored outer levels. Whatever this returns, follow it with rdl_outer_levels_close(). */
rdl_status rdl_outer_levels_open(const rdl_setup *setup, rdl_outer_levels *outer);
void rdl_outer_levels_close(rdl_outer_levels *outer);

#endif

/* Passes that read a whole tensor before anything is written. */
#ifndef RDL_QUANTIZE_EXTREMES_H
#define RDL_QUANTIZE_EXTREMES_H

#include "quantize/scale_table.h"

static inline rdl_extremes rdl_extremes_from(const rdl_setup *setup, rdl_extremes all,
                                             int64_t group) {
    return (rdl_extremes){rdl_reals_from(setup, all.above, group),
                          rdl_reals_from(setup, all.below, group)};
}

/* Room for the extremes of one batch. */
typedef struct rdl_extremes_buffer {
    _Alignas(64) double above[RDL_BATCH + RDL_PADDING], below[RDL_BATCH + RDL_PADDING];
} rdl_extremes_buffer;

/* The extremes of every group. `out.below` is NULL if the rule does not measure it. */
rdl_status rdl_extremes_measure(const rdl_setup *setup, const rdl_view *x, rdl_extremes out);

/* The index of the first NaN or infinity, of the kinds asked for, or -1. */
int64_t rdl_find_special(const rdl_setup *setup, const rdl_view *x, bool nan, bool infinity);

#endif

/* A cursor over consecutive values whose groups follow each other. */
#ifndef RDL_KERNELS_RUNS_H
#define RDL_KERNELS_RUNS_H

#include <stdint.h>

#include "core/inline.h"

/* Rows of `width` values are cut into runs of `length`, the last of each row being short. */
typedef struct rdl_runs {
    int64_t count; /* Values left. */
    int64_t length, width;
    int64_t run_left, row_left; /* Values from here to the end of this run, and of this row. */
} rdl_runs;

RDL_INLINE int64_t rdl_min(int64_t a, int64_t b) { return a < b ? a : b; }
RDL_INLINE int64_t rdl_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* Steps over one run, and returns how many values it had. */
static inline int64_t rdl_runs_next(rdl_runs *runs) {
    const int64_t taken = rdl_min(runs->run_left, runs->count);
    runs->count -= taken;
    runs->row_left -= taken;
    if (runs->row_left == 0) runs->row_left = runs->width;
    runs->run_left = rdl_min(runs->length, runs->row_left);
    return taken;
}

#endif

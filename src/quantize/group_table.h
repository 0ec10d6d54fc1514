/* Tables with an entry for each group, and the form in which a kernel reads them for a span. */
#ifndef RDL_QUANTIZE_GROUP_TABLE_H
#define RDL_QUANTIZE_GROUP_TABLE_H

#include "quantize/job.h"

/* The most groups that one kernel call measures or scales. */
enum { RDL_BATCH = 256 };

/* The arrays of `scaling` are padded, or have a single entry, and start with group `first`. */
typedef struct rdl_table {
    rdl_scaling scaling;
    int64_t first;
    void *memory;    /* For free(), if the arrays are on the heap. */
    double fixed[3]; /* The arrays of a fixed scale. */
} rdl_table;

typedef struct rdl_spread_buffer {
    _Alignas(64) double arrays[3][RDL_SPAN + RDL_PADDING];
} rdl_spread_buffer;

/* `array` from entry `index` on; NULL stays NULL. */
static inline void *rdl_reals_from(const rdl_plan *plan, void *array, int64_t index) {
    return array ? (char *)array + index * plan->values->real_size : NULL;
}

/* The table from `group` on, with a shift of 0. */
rdl_scaling rdl_table_from(const rdl_plan *plan, const rdl_table *table, int64_t group);

/* Where a span from `begin` had best stop, `end` at the latest, so that it needs no copying. */
int64_t rdl_scaling_reach(const rdl_plan *plan, int64_t begin, int64_t end);

/* The scaling of values [begin, end): at most RDL_SPAN, unless rdl_scaling_reach() chose `end`. */
rdl_scaling rdl_scaling_for(const rdl_plan *plan, const rdl_table *table, int64_t begin,
                            int64_t end, rdl_spread_buffer *buffer);

#endif

/* Tables with an entry for each group, and the form in which a kernel reads them for a span. */
#ifndef RDL_QUANTIZE_SCALE_TABLE_H
#define RDL_QUANTIZE_SCALE_TABLE_H

#include "quantize/setup.h"

/* The most groups that one kernel call measures or scales. */
enum { RDL_BATCH = 256 };

/* The arrays of `scaling` are padded, or have a single entry, and start with group `first`. */
typedef struct rdl_scale_table {
    rdl_scaling scaling;
    int64_t first;
    void *memory;    /* For free(), if the arrays are on the heap. */
    double fixed[3]; /* The arrays of a fixed scale. */
} rdl_scale_table;

/* A scaling has at most four arrays at once, and only with offsets more than three. */
enum { RDL_SCALING_ARRAYS = 5, RDL_ARRAYS_AT_ONCE = 4 };

static inline void **rdl_scaling_array(rdl_scaling *scaling, int index) {
    void **const arrays[RDL_SCALING_ARRAYS] = {&scaling->divisor, &scaling->scale,
                                               &scaling->zero_point, &scaling->addend,
                                               &scaling->offset};
    return arrays[index];
}

/* A scaling whose arrays lie one after another in `memory`, each of `size` bytes: those that
 * encoding needs, those that decoding needs, or both. */
rdl_scaling rdl_scaling_in(const rdl_scheme *scheme, bool encodes, bool decodes, void *memory,
                           int64_t size);

/* Three arrays for a span, or four for half a span. */
typedef struct rdl_spread_buffer {
    _Alignas(64) double reals[3 * (RDL_SPAN + RDL_PADDING)];
} rdl_spread_buffer;

/* `array` from entry `index` on; NULL stays NULL. */
static inline void *rdl_reals_from(const rdl_setup *setup, void *array, int64_t index) {
    return array ? (char *)array + index * setup->values->real_size : NULL;
}

/* The table from `group` on, with a shift of 0. */
rdl_scaling rdl_scale_table_from(const rdl_setup *setup, const rdl_scale_table *table,
                                 int64_t group);

/* Where a span from `begin` had best stop, `end` at the latest, so that it needs no copying. */
int64_t rdl_scaling_reach(const rdl_setup *setup, int64_t begin, int64_t end);

/* The scaling of values [begin, end). Either rdl_scaling_reach() chose `end`, or the scheme has no
 * offsets and there are at most RDL_SPAN values. `reals` are those of a spread buffer or, for a
 * table of one array, a padded array with an entry for each value. */
rdl_scaling rdl_scaling_into(const rdl_setup *setup, const rdl_scale_table *table, int64_t begin,
                             int64_t end, double *reals);

static inline rdl_scaling rdl_scaling_for(const rdl_setup *setup, const rdl_scale_table *table,
                                          int64_t begin, int64_t end, rdl_spread_buffer *buffer) {
    return rdl_scaling_into(setup, table, begin, end, buffer->reals);
}

#endif

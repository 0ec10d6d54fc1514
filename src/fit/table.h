/* The scales, zero points and offsets of a tensor as floats, and which ones it can store. */
#ifndef RDL_FIT_TABLE_H
#define RDL_FIT_TABLE_H

#include "kernels/fit/fit.h"
#include "tensor/grouping.h"

/* The outer scales of the scales, or of the offsets. `values` is NULL if there are none. */
typedef struct rdl_fit_outer {
    float *values;
    rdl_grouping grouping;
} rdl_fit_outer;

/* An entry for each group. */
typedef struct rdl_fit_table {
    const rdl_scheme *scheme;
    const rdl_value_kernels *wide;
    rdl_grouping grouping;
    float *scales, *zero_points, *offsets; /* One allocation. */
    rdl_fit_outer outer_scales, outer_offsets;
} rdl_fit_table;

/* Whatever it returns, follow it with rdl_fit_table_free(). */
rdl_status rdl_fit_table_read(rdl_context *context, const rdl_kernels *kernels,
                              const rdl_quantized *from, int64_t count, rdl_fit_table *table);
rdl_status rdl_fit_table_write(rdl_context *context, const rdl_fit_table *table,
                               const rdl_quantized *to);
void rdl_fit_table_free(rdl_fit_table *table);

/* A group in each lane. */
typedef struct rdl_fit_groups {
    int64_t index[RDL_FIT_ROWS];
    rdl_fit_column outer_scale, outer_offset; /* Set by rdl_fit_find_outer(). */
} rdl_fit_groups;

void rdl_fit_get(const rdl_fit_table *table, const rdl_fit_groups *groups, rdl_fit_scales *out);
/* Of the first `lanes`. */
void rdl_fit_put(const rdl_fit_table *table, const rdl_fit_groups *groups, int64_t lanes,
                 const rdl_fit_scales *scales);
void rdl_fit_find_outer(const rdl_fit_table *table, rdl_fit_groups *groups);

/* A scale, and a value that had best lie at a level, which need not be whole. */
typedef struct rdl_fit_wish {
    rdl_fit_column scale, level, value;
} rdl_fit_wish;

/* The nearest that the scheme can store. It has computed scales. */
void rdl_fit_grant(const rdl_fit_table *table, const rdl_fit_groups *groups,
                   const rdl_fit_wish *wish, rdl_fit_scales *out);

#endif

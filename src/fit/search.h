/* Searching the scales of groups that lie within a row. */
#ifndef RDL_FIT_SEARCH_H
#define RDL_FIT_SEARCH_H

#include "fit/table.h"

/* `span` is one group of each row. `best` comes as the table's own, which win a tie. */
void rdl_fit_search(const rdl_fit_kernels *kernels, const rdl_fit_table *table,
                    const rdl_fit_groups *groups, const rdl_fit_span *span, rdl_fit_scales *best);

#endif

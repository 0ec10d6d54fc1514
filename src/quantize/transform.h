/* The one traversal behind round, quantize and dequantize. */
#ifndef RDL_QUANTIZE_TRANSFORM_H
#define RDL_QUANTIZE_TRANSFORM_H

#include "quantize/scale_table.h"

/* Reads `x`, or the setup's storage if that is NULL. Writes `out`, or the storage if that is NULL.
 * The arguments are checked, and the floating-point environment is the default one. */
rdl_status rdl_transform(const rdl_setup *setup, const rdl_view *x, const rdl_view *out,
                         const rdl_round_options *options);

/* Decodes values [begin, end) of the setup's storage, whose groups `table` holds, on this thread.
 */
void rdl_transform_range(const rdl_setup *setup, const rdl_scale_table *table, int64_t begin,
                         int64_t end, void *target);

#endif

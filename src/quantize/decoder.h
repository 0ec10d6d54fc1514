/* Decoding any part of a packed tensor, on the calling thread and without a table of all scales. */
#ifndef RDL_QUANTIZE_DECODER_H
#define RDL_QUANTIZE_DECODER_H

#include "quantize/fill_scales.h"

/* Points into itself, so it is never copied. */
typedef struct rdl_decoder {
    rdl_storage storage;
    rdl_setup setup;
    rdl_outer_levels outer;
    rdl_scale_table fixed;
} rdl_decoder;

/* `storage` is set already. Only two levels of scales allocate, or can fail if the scheme fits the
 * shape. Whatever this returns, follow it with rdl_decoder_close(). */
rdl_status rdl_decoder_open(const rdl_team *team, rdl_dtype dtype, rdl_decoder *decoder);
void rdl_decoder_close(rdl_decoder *decoder);

/* Fills the table's arrays for at most RDL_BATCH groups from its first. The scale is computed. */
void rdl_decoder_scales(const rdl_decoder *decoder, int64_t count, rdl_scale_table *table);

/* Values [begin, end). */
void rdl_decoder_values(const rdl_decoder *decoder, int64_t begin, int64_t end, void *target);

#endif

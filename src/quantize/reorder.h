/* Rounding a transposed or channels-last tensor into one like it, in the order of memory. The
 * values then need no copy: their groups are stated anew, and only random bits are transposed. */
#ifndef RDL_QUANTIZE_REORDER_H
#define RDL_QUANTIZE_REORDER_H

#include "quantize/round.h"
#include "quantize/walk.h"

/* What a staging buffer of random bits takes for each value, with room for padding. */
enum { RDL_REORDER_BYTES = sizeof(uint32_t) + 1 };

/* What a reordered call points to. */
typedef struct rdl_reordering {
    rdl_scheme scheme;
    int64_t sizes[3];
} rdl_reordering;

/* Whether every value is rounded alike wherever it stands in the tensor. */
bool rdl_ignores_order(const rdl_scheme *scheme);

/* Where it pays, turns a checked call of round into one on dense views that gives the same bits.
 * `strides` are those of the caller's x. */
void rdl_reorder(rdl_round_call *call, const int64_t *strides, rdl_reordering *memory);

/* Visits a worker's share of a reordered call, in slices that bring their random bits. */
void rdl_walk_reordered(const rdl_walk *walk, const rdl_round_options *options, int worker);

#endif

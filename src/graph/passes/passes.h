/* The passes that prepare a graph, in their order. Most are rules for rdl_draft_sweep(). A *layer*
 * is a convolution or linear node. */
#ifndef RDL_GRAPH_PASSES_PASSES_H
#define RDL_GRAPH_PASSES_PASSES_H

#include "graph/passes/draft.h"

/* Batch norms and biases go into the layer before them, or into a new one. */
rdl_rule rdl_fold_batch_norm, rdl_fuse_bias;
rdl_rule rdl_fuse_residual;
rdl_rule rdl_infer_sign;

/* Tensors take the grids of the fake-quantize nodes that read them, which become requantize nodes,
 * or quantize nodes where they read an input. Needs signs. */
void rdl_gather_grids(rdl_draft *draft);

/* Removes those that leave a grid as it is. */
rdl_rule rdl_squash;
rdl_rule rdl_fuse_activation;
rdl_rule rdl_propagate_grid;

/* Finds the classes of tensors that share a grid, and gives each one sign. */
void rdl_find_classes(rdl_draft *draft);

/* Signed grids of tensors that cannot be negative come to use all of uint8. Needs classes. */
rdl_rule rdl_make_unsigned;

/* For the first two: the layer that is to absorb `item`, which works along `axis`, with its own
 * bias to edit. Channel c of the layer is index c % size of that axis. NULL means no memory. */
rdl_item *rdl_weighted_before(rdl_draft *draft, rdl_item *item, int axis);

/* Then: removes `item`, whose work the layer now does. Fails if a number has overflowed. */
rdl_status rdl_weighted_absorb(rdl_draft *draft, rdl_item *layer, rdl_item *item);

#endif

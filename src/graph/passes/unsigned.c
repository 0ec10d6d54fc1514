/* A signed grid wastes half its codes on a tensor that cannot be negative. The new grid has the
 * same threshold, and is not signed, so no grid changes twice. */
#include <float.h>
#include <math.h>

#include "graph/passes/passes.h"

rdl_status rdl_make_unsigned(rdl_draft *draft, rdl_item *item) {
    (void)draft;
    rdl_grid *grid = &item->node.grid;
    if (item->node.non_negative && grid->min < 0 && grid->max > 0 && grid->zero_point == 0) {
        const float scale = (float)((double)grid->scale * grid->max / UINT8_MAX);
        *grid = (rdl_grid){fmaxf(scale, FLT_TRUE_MIN), 0, 0, UINT8_MAX};
    }
    return RDL_OK;
}

#include "graph/grid.h"

#include <float.h>
#include <math.h>

#include "core/status.h"

rdl_status rdl_grid_check(rdl_grid grid) {
    if (!(grid.scale > 0) || !isfinite(grid.scale))
        return RDL_INVALID("the grid's scale is %g, but must be positive and finite",
                           (double)grid.scale);
    if (grid.min >= grid.max || grid.min < INT8_MIN ||
        grid.max > (grid.min < 0 ? INT8_MAX : UINT8_MAX))
        return RDL_INVALID("the grid's codes are %d..%d, but must be two or more of int8 or uint8",
                           grid.min, grid.max);
    if (grid.zero_point < grid.min || grid.zero_point > grid.max)
        return RDL_INVALID("the grid's zero point is %d, but must be one of its codes, %d..%d",
                           grid.zero_point, grid.min, grid.max);
    return RDL_OK;
}

rdl_grid rdl_grid_for(float threshold, bool non_negative) {
    const int32_t max = non_negative ? UINT8_MAX : INT8_MAX;
    const float scale = (threshold == 0 ? 1 : threshold) / (float)max;
    return (rdl_grid){fmaxf(scale, RDL_LEAST_SCALE), 0, non_negative ? 0 : -max, max};
}

rdl_grid rdl_grid_between(float low, float high) {
    if (low == high) return rdl_grid_for(high, false);
    const double width = (double)low + high;
    const float scale = fmaxf((float)(width / UINT8_MAX), RDL_LEAST_SCALE);
    return (rdl_grid){scale, (int32_t)rint(UINT8_MAX * (low / width)), 0, UINT8_MAX};
}

static double below(rdl_grid grid) { return (double)grid.scale * (grid.zero_point - grid.min); }
static double above(rdl_grid grid) { return (double)grid.scale * (grid.max - grid.zero_point); }

float rdl_grid_threshold(rdl_grid grid) {
    return (float)fmin(fmax(below(grid), above(grid)), FLT_MAX);
}

rdl_grid rdl_grid_cover(rdl_grid a, rdl_grid b) {
    if (below(a) >= below(b) && above(a) >= above(b)) return a;
    if (below(b) >= below(a) && above(b) >= above(a)) return b;
    return rdl_grid_for(fmaxf(rdl_grid_threshold(a), rdl_grid_threshold(b)), false);
}

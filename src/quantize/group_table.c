#include "quantize/group_table.h"

/* Shorter spans cost more in kernel calls than spreading their scales would. */
enum { SHORTEST_SPAN = 256 };

rdl_scaling rdl_table_from(const rdl_plan *plan, const rdl_table *table, int64_t group) {
    const rdl_scaling *all = &table->scaling;
    const int64_t index = group - table->first;
    return (rdl_scaling){.divisor = rdl_reals_from(plan, all->divisor, index),
                         .scale = rdl_reals_from(plan, all->scale, index),
                         .zero_point = rdl_reals_from(plan, all->zero_point, index),
                         .ordinary = all->ordinary};
}

/* Whether a kernel can find each value's entry in the table by a shift, up to the row's end. */
static bool shift_finds_group(const rdl_plan *plan, const rdl_runs *runs) {
    const int64_t length = runs->length;
    return (length & (length - 1)) == 0 && (length == 1 || length >= plan->values->lanes) &&
           runs->run_left == length;
}

int64_t rdl_scaling_reach(const rdl_plan *plan, int64_t begin, int64_t end) {
    if (plan->grouping.groups == 1) return end;
    const rdl_runs runs = rdl_stretch_at(&plan->grouping, begin, end).runs;
    if (shift_finds_group(plan, &runs) && runs.width >= SHORTEST_SPAN) {
        return rdl_min(end, begin + runs.row_left);
    }
    return rdl_min(end, begin + (runs.length >= SHORTEST_SPAN ? runs.run_left : RDL_SPAN));
}

/* Copies each group's entries once for every 2^shift values, with as large a shift as fits. */
static rdl_scaling spread(const rdl_plan *plan, const rdl_table *table, int64_t begin, int64_t end,
                          rdl_spread_buffer *buffer) {
    const rdl_grouping *grouping = &plan->grouping;
    const rdl_scaling *all = &table->scaling;
    int shift = __builtin_ctzll((uint64_t)(grouping->length | grouping->width | begin));
    if (INT64_C(1) << shift < plan->values->lanes) shift = 0;
    for (int64_t index = begin; index < end;) {
        const rdl_stretch stretch = rdl_stretch_at(grouping, index, end);
        const rdl_scaling from = rdl_table_from(plan, table, stretch.group);
        const void *const arrays[3] = {from.divisor, from.scale, from.zero_point};
        for (int i = 0; i < 3; i++) {
            if (!arrays[i]) continue;
            plan->values->spread(arrays[i], stretch.runs, shift,
                                 rdl_reals_from(plan, buffer->arrays[i], (index - begin) >> shift));
        }
        index += stretch.runs.count;
    }
    return (rdl_scaling){.divisor = all->divisor ? buffer->arrays[0] : NULL,
                         .scale = all->scale ? buffer->arrays[1] : NULL,
                         .zero_point = all->zero_point ? buffer->arrays[2] : NULL,
                         .shift = shift,
                         .ordinary = all->ordinary};
}

rdl_scaling rdl_scaling_for(const rdl_plan *plan, const rdl_table *table, int64_t begin,
                            int64_t end, rdl_spread_buffer *buffer) {
    const rdl_stretch stretch = rdl_stretch_at(&plan->grouping, begin, end);
    rdl_scaling scaling = rdl_table_from(plan, table, stretch.group);
    if (end - begin <= stretch.runs.run_left) {
        scaling.shift = RDL_ONE_SCALE;
    } else if (shift_finds_group(plan, &stretch.runs) && end - begin <= stretch.runs.row_left) {
        scaling.shift = __builtin_ctzll((uint64_t)stretch.runs.length);
    } else {
        scaling = spread(plan, table, begin, end, buffer);
    }
    return scaling;
}

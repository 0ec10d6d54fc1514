#include "quantize/group_table.h"

/* Shorter spans cost more in kernel calls than spreading their scales would. */
enum { SHORTEST_SPAN = 256 };

rdl_scaling rdl_scaling_in(const rdl_scheme *scheme, bool quotients, bool products, void *memory,
                           int64_t size) {
    const bool offsets = scheme->offset_format;
    const bool wanted[RDL_SCALING_ARRAYS] = {quotients, products,
                                             rdl_scheme_stores_zero_points(scheme),
                                             quotients && offsets, products && offsets};
    rdl_scaling scaling = {0};
    for (int i = 0, used = 0; i < RDL_SCALING_ARRAYS; i++) {
        if (wanted[i]) *rdl_scaling_array(&scaling, i) = (char *)memory + size * used++;
    }
    return scaling;
}

rdl_scaling rdl_table_from(const rdl_plan *plan, const rdl_table *table, int64_t group) {
    const rdl_scaling *all = &table->scaling;
    const int64_t index = group - table->first;
    return (rdl_scaling){.divisor = rdl_reals_from(plan, all->divisor, index),
                         .scale = rdl_reals_from(plan, all->scale, index),
                         .zero_point = rdl_reals_from(plan, all->zero_point, index),
                         .addend = rdl_reals_from(plan, all->addend, index),
                         .offset = rdl_reals_from(plan, all->offset, index),
                         .ordinary = all->ordinary};
}

/* Whether a kernel can find each value's entry in the table by a shift, up to the row's end. */
static bool shift_finds_group(const rdl_plan *plan, const rdl_runs *runs) {
    const int64_t length = runs->length;
    return (length & (length - 1)) == 0 && (length == 1 || length >= plan->values->lanes) &&
           runs->run_left == length;
}

static int64_t longest_spread(const rdl_plan *plan) {
    return plan->scheme->offset_format ? RDL_SPAN / 2 : RDL_SPAN;
}

int64_t rdl_scaling_reach(const rdl_plan *plan, int64_t begin, int64_t end) {
    if (plan->grouping.groups == 1) return end;
    const rdl_runs runs = rdl_stretch_at(&plan->grouping, begin, end).runs;
    if (shift_finds_group(plan, &runs) && runs.width >= SHORTEST_SPAN) {
        return rdl_min(end, begin + runs.row_left);
    }
    return rdl_min(end,
                   begin + (runs.length >= SHORTEST_SPAN ? runs.run_left : longest_spread(plan)));
}

/* Copies each group's entries once for every 2^shift values, with as large a shift as fits. */
static rdl_scaling spread(const rdl_plan *plan, const rdl_table *table, int64_t begin, int64_t end,
                          rdl_spread_buffer *buffer) {
    const rdl_grouping *grouping = &plan->grouping;
    rdl_scaling out = table->scaling;
    double *unused = buffer->reals;
    for (int i = 0; i < RDL_SCALING_ARRAYS; i++) {
        if (!*rdl_scaling_array(&out, i)) continue;
        *rdl_scaling_array(&out, i) = unused;
        unused += longest_spread(plan) + RDL_PADDING;
    }
    out.shift = __builtin_ctzll((uint64_t)(grouping->length | grouping->width | begin));
    if (INT64_C(1) << out.shift < plan->values->lanes) out.shift = 0;
    for (int64_t index = begin; index < end;) {
        const rdl_stretch stretch = rdl_stretch_at(grouping, index, end);
        rdl_scaling from = rdl_table_from(plan, table, stretch.group);
        for (int i = 0; i < RDL_SCALING_ARRAYS; i++) {
            void *target =
                rdl_reals_from(plan, *rdl_scaling_array(&out, i), (index - begin) >> out.shift);
            if (target)
                plan->values->spread(*rdl_scaling_array(&from, i), stretch.runs, out.shift, target);
        }
        index += stretch.runs.count;
    }
    return out;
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

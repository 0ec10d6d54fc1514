#include "quantize/scale_table.h"

/* Shorter spans cost more in kernel calls than spreading their scales would. */
enum { SHORTEST_SPAN = 256 };

rdl_scaling rdl_scaling_in(const rdl_scheme *scheme, bool encodes, bool decodes, void *memory,
                           int64_t size) {
    const bool offsets = scheme->offset_format;
    const bool wanted[RDL_SCALING_ARRAYS] = {encodes, decodes,
                                             rdl_scheme_stores_zero_points(scheme),
                                             encodes && offsets, decodes && offsets};
    rdl_scaling scaling = {0};
    for (int i = 0, used = 0; i < RDL_SCALING_ARRAYS; i++) {
        if (wanted[i]) *rdl_scaling_array(&scaling, i) = (char *)memory + size * used++;
    }
    return scaling;
}

rdl_scaling rdl_scale_table_from(const rdl_setup *setup, const rdl_scale_table *table,
                                 int64_t group) {
    const rdl_scaling *all = &table->scaling;
    const int64_t index = group - table->first;
    return (rdl_scaling){.divisor = rdl_reals_from(setup, all->divisor, index),
                         .scale = rdl_reals_from(setup, all->scale, index),
                         .zero_point = rdl_reals_from(setup, all->zero_point, index),
                         .addend = rdl_reals_from(setup, all->addend, index),
                         .offset = rdl_reals_from(setup, all->offset, index),
                         .ordinary = all->ordinary};
}

/* Whether a kernel can find each value's entry in the table by a shift, up to the row's end. */
static bool shift_finds_group(const rdl_setup *setup, const rdl_runs *runs) {
    const int64_t length = runs->length;
    return (length & (length - 1)) == 0 && (length == 1 || length >= setup->values->lanes) &&
           runs->run_left == length;
}

static int64_t longest_spread(const rdl_setup *setup) {
    return setup->scheme->offset_format ? RDL_SPAN / 2 : RDL_SPAN;
}

int64_t rdl_scaling_reach(const rdl_setup *setup, int64_t begin, int64_t end) {
    if (setup->grouping.groups == 1) return end;
    const rdl_runs runs = rdl_cursor_at(&setup->grouping, begin, end).runs;
    if (shift_finds_group(setup, &runs) && runs.width >= SHORTEST_SPAN) {
        return rdl_min(end, begin + runs.row_left);
    }
    return rdl_min(end,
                   begin + (runs.length >= SHORTEST_SPAN ? runs.run_left : longest_spread(setup)));
}

/* Copies each group's entries once for every 2^shift values, with as large a shift as fits. */
static rdl_scaling spread(const rdl_setup *setup, const rdl_scale_table *table, int64_t begin,
                          int64_t end, double *reals) {
    const rdl_grouping *grouping = &setup->grouping;
    rdl_scaling out = table->scaling;
    for (int i = 0, used = 0; i < RDL_SCALING_ARRAYS; i++) {
        if (!*rdl_scaling_array(&out, i)) continue;
        *rdl_scaling_array(&out, i) = reals + used++ * (longest_spread(setup) + RDL_PADDING);
    }
    out.shift = __builtin_ctzll((uint64_t)(grouping->length | grouping->width | begin));
    if (INT64_C(1) << out.shift < setup->values->lanes) out.shift = 0;
    for (int64_t index = begin; index < end;) {
        const rdl_cursor cursor = rdl_cursor_at(grouping, index, end);
        rdl_scaling from = rdl_scale_table_from(setup, table, cursor.group);
        for (int i = 0; i < RDL_SCALING_ARRAYS; i++) {
            void *target =
                rdl_reals_from(setup, *rdl_scaling_array(&out, i), (index - begin) >> out.shift);
            if (target)
                setup->values->spread(*rdl_scaling_array(&from, i), cursor.runs, out.shift, target);
        }
        index += cursor.runs.count;
    }
    return out;
}

rdl_scaling rdl_scaling_into(const rdl_setup *setup, const rdl_scale_table *table, int64_t begin,
                             int64_t end, double *reals) {
    const rdl_cursor cursor = rdl_cursor_at(&setup->grouping, begin, end);
    rdl_scaling scaling = rdl_scale_table_from(setup, table, cursor.group);
    if (end - begin <= cursor.runs.run_left) {
        scaling.shift = RDL_ONE_SCALE;
    } else if (shift_finds_group(setup, &cursor.runs) && end - begin <= cursor.runs.row_left) {
        scaling.shift = __builtin_ctzll((uint64_t)cursor.runs.length);
    } else {
        scaling = spread(setup, table, begin, end, reals);
    }
    return scaling;
}

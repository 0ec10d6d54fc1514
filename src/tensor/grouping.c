#include "tensor/grouping.h"

#include <string.h>

#include "core/status.h"

static void keep_axes(rdl_grouping *grouping, rdl_shape shape, int rank) {
    grouping->scale_rank = rank > 0 ? rank : 0;
    if (rank > 0) memcpy(grouping->scale_sizes, shape.sizes, (size_t)rank * sizeof(int64_t));
}

static void add_axis(rdl_grouping *grouping, int64_t size) {
    grouping->scale_sizes[grouping->scale_rank++] = size;
}

static rdl_status group_by_axis(const rdl_scheme *scheme, rdl_shape shape, rdl_grouping *grouping) {
    const int axis = scheme->group.axis + (scheme->group.axis < 0 ? shape.rank : 0);
    if (axis < 0 || axis >= shape.rank) {
        return RDL_INVALID("%s groups by axis %d, which a tensor of shape %s does not have",
                           scheme->text, scheme->group.axis, rdl_shape_print(shape).text);
    }
    grouping->length = 1;
    for (int i = 0; i < axis; i++)
        grouping->height *= shape.sizes[i];
    for (int i = axis + 1; i < shape.rank; i++)
        grouping->length *= shape.sizes[i];
    grouping->band = grouping->height;
    grouping->width = shape.sizes[axis] * grouping->length;
    add_axis(grouping, shape.sizes[axis]);
    return RDL_OK;
}

static rdl_status group_by_tile(const rdl_scheme *scheme, rdl_shape shape, rdl_grouping *grouping) {
    if (shape.rank < 2) {
        return RDL_INVALID("%s groups tiles of two axes, but the tensor has shape %s", scheme->text,
                           rdl_shape_print(shape).text);
    }
    grouping->height = shape.sizes[shape.rank - 2];
    grouping->band = scheme->group.rows;
    grouping->width = rdl_shape_width(shape);
    grouping->length = scheme->group.length;
    keep_axes(grouping, shape, shape.rank - 2);
    add_axis(grouping, rdl_ceil_div(grouping->height, grouping->band));
    add_axis(grouping, rdl_ceil_div(grouping->width, grouping->length));
    return RDL_OK;
}

static rdl_status describe_groups(const rdl_scheme *scheme, rdl_shape shape,
                                  rdl_grouping *grouping) {
    switch (scheme->group.kind) {
    case RDL_GROUP_TENSOR: break;
    case RDL_GROUP_ROW:
        grouping->width = grouping->length = rdl_shape_width(shape);
        keep_axes(grouping, shape, shape.rank - 1);
        break;
    case RDL_GROUP_RUN:
        grouping->width = rdl_shape_width(shape);
        keep_axes(grouping, shape, shape.rank - 1);
        __attribute__((fallthrough));
    case RDL_GROUP_FLAT:
        grouping->length = scheme->group.length;
        add_axis(grouping, rdl_ceil_div(grouping->width, grouping->length));
        break;
    case RDL_GROUP_AXIS: return group_by_axis(scheme, shape, grouping);
    case RDL_GROUP_TILE: return group_by_tile(scheme, shape, grouping);
    }
    return RDL_OK;
}

rdl_status rdl_grouping_make(const rdl_scheme *scheme, rdl_shape shape, int64_t count,
                             rdl_grouping *grouping) {
    grouping->count = grouping->width = grouping->length = count;
    grouping->groups = grouping->runs_per_row = 1;
    grouping->height = grouping->band = grouping->bands_per_matrix = 1;
    grouping->scale_rank = 0;
    const rdl_status status = describe_groups(scheme, shape, grouping);
    if (status != RDL_OK || grouping->scale_rank == 0) return status;
    for (int i = 0; i < grouping->scale_rank; i++)
        grouping->groups *= grouping->scale_sizes[i];
    if (count == 0) return RDL_OK;
    if (grouping->groups == 1) {
        grouping->width = grouping->length = count;
        grouping->height = grouping->band = 1;
    }

    grouping->length = rdl_min(grouping->length, grouping->width);
    grouping->band = rdl_min(grouping->band, grouping->height);
    /* Rows that end on a whole run need no telling apart. */
    if (grouping->band == 1 && grouping->width % grouping->length == 0) grouping->width = count;
    grouping->runs_per_row = rdl_ceil_div(grouping->width, grouping->length);
    grouping->bands_per_matrix = rdl_ceil_div(grouping->height, grouping->band);
    return RDL_OK;
}

int64_t rdl_group_start(const rdl_grouping *grouping, int64_t group) {
    if (group == grouping->groups) return grouping->count;
    if (group < grouping->runs_per_row) return group * grouping->length;
    return group / grouping->runs_per_row * grouping->width +
           group % grouping->runs_per_row * grouping->length;
}

int64_t rdl_band_start(const rdl_grouping *grouping, int64_t band) {
    const int64_t per_matrix = grouping->bands_per_matrix;
    const int64_t row = band / per_matrix * grouping->height + band % per_matrix * grouping->band;
    return rdl_min(grouping->count, row * grouping->width);
}

int64_t rdl_grouping_repeats(const rdl_grouping *grouping) {
    enum { LONG_ROW = 4096, STEP = 8, FEWEST_ROWS = 16 };
    const bool periodic =
        grouping->count >= FEWEST_ROWS * LONG_ROW && grouping->groups == grouping->runs_per_row &&
        grouping->width <= LONG_ROW / STEP && grouping->width % grouping->length == 0;
    return periodic ? LONG_ROW / grouping->width / STEP * STEP : 1;
}

void rdl_grouping_widen(rdl_grouping *grouping, int64_t repeats) {
    grouping->width *= repeats;
    grouping->groups = grouping->runs_per_row *= repeats;
    grouping->height = grouping->band = rdl_ceil_div(grouping->height, repeats);
}

/* Of numbers that are not negative. Many processors take several times as long over 64 bits. */
static int64_t quotient(int64_t a, int64_t b) {
    if (a < b) return 0;
    return a <= UINT32_MAX ? (uint32_t)a / (uint32_t)b : a / b;
}

rdl_cursor rdl_cursor_at(const rdl_grouping *grouping, int64_t begin, int64_t end) {
    const int64_t length = grouping->length;
    const int64_t row = quotient(begin, grouping->width);
    const int64_t column = begin - row * grouping->width;
    const int64_t run = quotient(column, length);
    rdl_runs runs = {.count = end - begin, .length = length, .width = grouping->width};
    runs.row_left = grouping->width - column;
    runs.run_left = rdl_min((run + 1) * length - column, runs.row_left);
    int64_t band = row;
    if (!rdl_groups_are_runs(grouping)) {
        const int64_t matrix = quotient(row, grouping->height);
        band = matrix * grouping->bands_per_matrix +
               quotient(row - matrix * grouping->height, grouping->band);
        runs.count = rdl_min(runs.count, runs.row_left);
    }
    return (rdl_cursor){band * grouping->runs_per_row + run, runs};
}

int64_t rdl_cursor_limit(const rdl_grouping *grouping, int64_t begin, rdl_cursor *cursor,
                         int64_t most) {
    rdl_runs *runs = &cursor->runs;
    if (runs->count <= runs->run_left) return 1;
    const int64_t last = begin + runs->count - 1;
    const int64_t groups = rdl_cursor_at(grouping, last, last + 1).group - cursor->group + 1;
    if (groups <= most) return groups;
    runs->count = rdl_groups_are_runs(grouping)
                      ? rdl_group_start(grouping, cursor->group + most) - begin
                      : runs->run_left + (most - 1) * runs->length;
    return most;
}

/* A staging buffer usually holds one slice. But a cache line of a transposed tensor holds values of
 * many rows, so where those are long, it holds the same columns of a *band* of rows. */
#include "quantize/walk.h"

enum { BAND = 64 };

typedef struct walker {
    rdl_walk walk;
    char *staging;
    int64_t room; /* In values. */
} walker;

/* Where slice `row` is as dense memory. */
static char *place_of(const walker *w, const rdl_view *view, rdl_slices slices, int64_t row) {
    if (!view) return NULL;
    if (view->dense) return view->data + (slices.begin + row * slices.step) * view->size;
    return w->staging + row * slices.length * view->size;
}

static void walk_staged(const walker *w, rdl_slices slices) {
    const rdl_view *x = w->walk.x, *out = w->walk.out;
    if (rdl_should_stop(w->walk.setup->team->watch)) return;
    if (x && !x->dense) rdl_view_copy(x, slices, w->staging, false);
    for (int64_t row = 0; row < slices.rows; row++) {
        const int64_t begin = slices.begin + row * slices.step;
        const rdl_slice slice = {begin, begin + slices.length,
                                 .source = place_of(w, x, slices, row),
                                 .target = place_of(w, out, slices, row)};
        w->walk.visit(w->walk.job, &slice);
    }
    if (out && !out->dense) rdl_view_copy(out, slices, w->staging, true);
}

static int64_t group_at(const walker *w, int64_t index) {
    return rdl_cursor_at(&w->walk.setup->grouping, index, index + 1).group;
}

/* The last place up to `index` where a slice may end if the next follows it. */
static int64_t last_end(const walker *w, int64_t index) {
    if (!w->walk.whole_groups) return index;
    return rdl_group_start(&w->walk.setup->grouping, group_at(w, index));
}

/* Whether slices that meet at `index` may come in any order. If that holds for a row's width and
 * for a column of the first row, it holds for that column of every row. */
static bool can_cut(const walker *w, int64_t index) {
    const rdl_setup *setup = w->walk.setup;
    if (!w->walk.whole_groups) return rdl_setup_splits_at_value(setup, index);
    const int64_t group = group_at(w, index);
    return rdl_group_start(&setup->grouping, group) == index &&
           rdl_setup_splits_at_group(setup, group);
}

/* Staging buffers end on a multiple of `unit` where they can. */
static void walk_in_order(const walker *w, int64_t begin, int64_t end, int64_t unit) {
    while (begin < end) {
        int64_t stop = end;
        if (end - begin > w->room) {
            stop = last_end(w, (begin + w->room) / unit * unit);
            if (stop <= begin) stop = last_end(w, begin + w->room);
        }
        walk_staged(w, (rdl_slices){begin, stop - begin, 1, 0});
        begin = stop;
    }
}

/* The columns from `left` on, of `rows` rows from `begin`. */
static void walk_band(const walker *w, int64_t begin, int64_t rows, int64_t width, int64_t left) {
    while (rows > 1 && left < width) {
        const int64_t fitting = w->room / rows / BAND * BAND;
        int64_t right = rdl_min(width, left + fitting);
        while (right > left && !can_cut(w, right))
            right = last_end(w, right - 1);
        if (right > left) {
            walk_staged(w, (rdl_slices){begin + left, right - left, rows, width});
            left = right;
            continue;
        }
        const int64_t upper = rdl_ceil_div(rows, 2);
        walk_band(w, begin, upper, width, left);
        begin += upper * width;
        rows -= upper;
    }
    walk_in_order(w, begin + left, begin + width, 1);
}

static void walk_bands(const walker *w, const rdl_view *view, int64_t begin, int64_t end) {
    const int64_t width = view->width, last = end / width;
    int64_t row = rdl_ceil_div(begin, width);
    walk_in_order(w, begin, rdl_min(end, row * width), 1);
    if (row > last) return;
    while (row < last) {
        const int64_t top = row % view->height;
        const int64_t rows = rdl_min(BAND - top % BAND, rdl_min(view->height - top, last - row));
        walk_band(w, row * width, rows, width, 0);
        row += rows;
    }
    walk_in_order(w, last * width, end, 1);
}

void rdl_walk_range(const rdl_walk *walk, int worker, int64_t begin, int64_t end) {
    const rdl_team *team = walk->setup->team;
    walker w = {*walk, rdl_team_staging(team, worker), RDL_STAGED};
    const rdl_view *view = walk->x;
    if (walk->out && !(view && rdl_view_is_transposed(view))) view = walk->out;
    if (!rdl_view_is_transposed(view)) {
        walk_in_order(&w, begin, end, 1);
        return;
    }
    w.room = team->staging_size / view->size;
    const int64_t band = rdl_min(BAND, view->height) * view->width;
    if (band <= w.room) {
        walk_in_order(&w, begin, end, band);
    } else if (walk->in_order || !can_cut(&w, view->width)) {
        walk_in_order(&w, begin, end, 1);
    } else {
        walk_bands(&w, view, begin, end);
    }
}

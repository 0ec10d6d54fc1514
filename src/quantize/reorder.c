#include "quantize/reorder.h"

#include "tensor/strided_copy.h"

enum {
    SHORTEST_ROW = 512,  /* Groups are looked up once for each row in memory. */
    SMALLEST_GROUP = 16, /* The table of scales stays small beside the tensor. */
    TILE_ROWS = 512,
    TILE_COLUMNS = RDL_RANDOM_BLOCK,
    STRIP_ROWS = 16,
};

static bool measures_in_any_order(const rdl_scheme *scheme) {
    return !rdl_rule_has(scheme->scale, RDL_RULE_FIRST_LARGEST | RDL_RULE_SEARCH);
}

bool rdl_ignores_order(const rdl_scheme *scheme) {
    return scheme->group.kind == RDL_GROUP_TENSOR && measures_in_any_order(scheme) &&
           scheme->cast.rounding != RDL_ROUND_STOCHASTIC;
}

/* Sees the memory as three axes, of which the middle one is `axis`, and groups those. */
static bool restate_groups(const rdl_view *x, const int64_t *strides, rdl_group *group,
                           int64_t sizes[3]) {
    const int last = x->shape.rank - 1;
    int axis = group->kind == RDL_GROUP_AXIS ? group->axis : last;
    if (axis < 0) axis += x->shape.rank;
    if (axis < 0 || axis > last || x->shape.sizes[axis] == 1) return false;
    const int64_t size = x->shape.sizes[axis], inner = strides[axis] / x->size;
    sizes[0] = x->count / size / inner;
    sizes[1] = size;
    sizes[2] = inner;

    rdl_group tile = {RDL_GROUP_TILE, .rows = group->length, .length = 1};
    switch (group->kind) {
    case RDL_GROUP_TENSOR: return true;
    case RDL_GROUP_AXIS: group->axis = 1; return x->count / size >= SMALLEST_GROUP;
    case RDL_GROUP_ROW: tile.rows = size; break;
    case RDL_GROUP_RUN: break;
    case RDL_GROUP_FLAT:
        if (size % group->length != 0) return false;
        break;
    case RDL_GROUP_TILE:
        if (strides[last - 1] != x->size || x->shape.sizes[last - 1] != inner) return false;
        tile.length = group->rows;
        break;
    }
    *group = tile;
    return inner >= SHORTEST_ROW &&
           rdl_min(tile.rows, size) * rdl_min(tile.length, inner) >= SMALLEST_GROUP;
}

/* Whether memory holds the view's matrices in turn, each transposed, with rows worth a draw. */
static bool can_transpose_random(const rdl_view *x) {
    return x->rank <= 3 && x->row_stride == x->size && x->width >= RDL_RANDOM_BLOCK &&
           x->sizes[x->rank - 1] == x->width && x->strides[x->rank - 1] == x->height * x->size;
}

void rdl_reorder(rdl_round_call *call, const int64_t *strides, rdl_reordering *memory) {
    const rdl_scheme *scheme = call->scheme;
    rdl_view *x = &call->x, *out = &call->out;
    if (!rdl_view_is_transposed(x) || x->count < RDL_STAGED || call->options.clipped) return;
    if (!rdl_view_same_strides(x, out) || !rdl_view_is_gapless(x)) return;
    if (!measures_in_any_order(scheme)) return;
    if (rdl_scale_is_nested(scheme) && !rdl_ignores_order(scheme->scale_format)) return;
    if (rdl_offset_is_nested(scheme) && !rdl_ignores_order(scheme->offset_format)) return;
    if (scheme->cast.random_bits > 0 && !can_transpose_random(x)) return;

    memory->scheme = *scheme;
    if (!restate_groups(x, strides, &memory->scheme.group, memory->sizes)) return;
    call->scheme = &memory->scheme;
    x->shape = out->shape = (rdl_shape){3, memory->sizes};
    x->dense = out->dense = x->reordered = true;
}

/* Draws for the row-major `tile`, and writes it transposed. Inlined, its buffer would lie on the
 * stack beside those of a visit. */
static __attribute__((noinline)) void draw_tile(const rdl_setup *setup,
                                                const rdl_round_options *options, rdl_slices tile,
                                                uint32_t *staging) {
    /* A draw writes whole blocks around its values. One more line spreads the rows over the cache.
     */
    enum { PITCH = TILE_COLUMNS + 3 * RDL_RANDOM_BLOCK + 16, SIZE = sizeof *staging };
    _Alignas(64) uint32_t strip[STRIP_ROWS][PITCH];
    const int bits = setup->scheme->cast.random_bits;
    const uint64_t block = bits <= 16 ? RDL_RANDOM_BLOCK : RDL_RANDOM_BLOCK / 2;
    for (int64_t left = 0; left < tile.length; left += TILE_COLUMNS) {
        const int64_t columns = rdl_min(TILE_COLUMNS, tile.length - left);
        for (int64_t top = 0; top < tile.rows; top += STRIP_ROWS) {
            const int64_t rows = rdl_min(STRIP_ROWS, tile.rows - top);
            for (int64_t row = 0; row < rows; row++) {
                const uint64_t index =
                    options->offset + (uint64_t)(tile.begin + (top + row) * tile.step + left);
                setup->team->kernels.narrow->only.random(
                    options->seed, options->stream, index, columns, bits,
                    strip[row] + RDL_RANDOM_BLOCK - index % block, NULL);
            }
            const rdl_block copy = {.strided = (char *)(staging + left * tile.rows + top),
                                    .dense = (char *)(strip[0] + RDL_RANDOM_BLOCK),
                                    .rows = rows,
                                    .columns = columns,
                                    .row_stride = SIZE,
                                    .column_stride = tile.rows * SIZE,
                                    .pitch = sizeof *strip};
            rdl_block_copy(&copy, SIZE, true);
        }
    }
}

/* `tile` starts at value `first` in memory. Each of its columns is a slice, unless they touch. */
static void visit_tile(const rdl_walk *walk, rdl_slices tile, int64_t first,
                       const uint32_t *random) {
    const rdl_view *x = walk->x;
    const int64_t joined = tile.rows == x->height ? tile.length : 1;
    for (int64_t column = 0; column < tile.length; column += joined) {
        const int64_t begin = first + column * x->height;
        const rdl_slice slice = {.begin = begin,
                                 .end = begin + joined * tile.rows,
                                 .source = x->data + begin * x->size,
                                 .target = walk->out->data + begin * x->size,
                                 .random = random + column * tile.rows,
                                 .lookahead = joined > 1 ? 0 : 2 * x->height * x->size};
        walk->visit(walk->job, &slice);
    }
}

void rdl_walk_reordered(const rdl_walk *walk, const rdl_round_options *options, int worker) {
    const rdl_team *team = walk->setup->team;
    const int64_t height = walk->x->height, width = walk->x->width;
    const int64_t rows = rdl_min(height, TILE_ROWS);
    const int64_t columns = rdl_max(1, RDL_STAGED / rows / TILE_COLUMNS) * TILE_COLUMNS;
    const int64_t down = rdl_ceil_div(height, rows), across = rdl_ceil_div(width, columns);
    const int64_t tiles = walk->x->count / height / width * down * across;
    uint32_t *staging = (uint32_t *)rdl_team_staging(team, worker);
    const int64_t end = rdl_share_start(tiles, 1, worker + 1, team->workers);
    for (int64_t i = rdl_share_start(tiles, 1, worker, team->workers); i < end; i++) {
        if (rdl_should_stop(team->watch)) return;
        const int64_t top = i % down * rows, left = i / down % across * columns;
        const int64_t matrix = i / down / across * height * width;
        const rdl_slices tile = {matrix + top * width + left, rdl_min(columns, width - left),
                                 rdl_min(rows, height - top), width};
        draw_tile(walk->setup, options, tile, staging);
        visit_tile(walk, tile, matrix + left * height + top, staging);
    }
}

/* The driver for prepared weights and integer activations. Tokens are packed into tiles, and each
 * worker takes its panels a block at a time through all the tiles. A block stays in the L2 cache,
 * while the next one is fetched. */
#include <string.h>

#include "matmul/driver.h"

enum {
    MOST_TOKENS = 480,       /* That are packed at once: whole tiles for every kernel. */
    BLOCK_BYTES = 160 << 10, /* Of codes, unless two panels are more. */
    MOST_PANELS = RDL_BLOCK_ROWS / RDL_PANEL_ROWS,
    RESULT_STRIDE = RDL_BLOCK_ROWS + RDL_PADDING,
    LOOKAHEAD = 2048, /* Bytes, where one tile is all that reads a block. */
};

bool rdl_prepared_kernel_takes(const rdl_matmul_job *job) {
    const rdl_operand_form *w = &job->weight_form;
    const bool fits = w->format.form == RDL_FORM_BYTES || w->reach <= RDL_NIBBLE_REACH;
    return job->kind != RDL_MATMUL_FLOATS && fits && !job->wide;
}

static int tile_size(const rdl_matmul_job *job, int64_t left) {
    return (int)(left >= job->packing.tile ? job->packing.tile : rdl_min(left, RDL_SMALL_TILE));
}

/* The sums of the first two and of the last two of each four values. */
static void sum_pairs(const char *values, int32_t sums[2]) {
    const uint64_t low = UINT64_C(0x00FF00FF00FF00FF);
    uint64_t total = 0;
    for (int i = 0; i < RDL_SEGMENT; i += 8) {
        uint64_t eight;
        memcpy(&eight, values + i, sizeof eight);
        eight ^= UINT64_C(0x8080808080808080);
        total += (eight & low) + (eight >> 8 & low);
    }
    total += total >> 32;
    sums[0] = (int32_t)(total & 0xFFFF) - 128 * RDL_SEGMENT / 2;
    sums[1] = (int32_t)(total >> 16 & 0xFFFF) - 128 * RDL_SEGMENT / 2;
}

static void split_into_shorts(const char *restrict values, char *restrict out) {
    uint16_t pairs[RDL_SEGMENT / 2];
    int16_t shorts[RDL_SEGMENT];
    memcpy(pairs, values, sizeof pairs);
    for (int i = 0; i < RDL_SEGMENT / 2; i++) {
        shorts[i] = (int16_t)((int16_t)(pairs[i] << 8) >> 8);
        shorts[i + RDL_SEGMENT / 2] = (int16_t)((int16_t)pairs[i] >> 8);
    }
    memcpy(out, shorts, sizeof shorts);
}

/* Returns the sum of the values. */
RDL_INLINE int32_t pack_segment(const rdl_matmul_job *job, const char *values, float scale,
                                char *out) {
    const int32_t origin = job->prepared.first.origin - job->prepared.layout.bias;
    rdl_token_segment *segment = (rdl_token_segment *)(void *)out;
    int32_t sums[2];
    sum_pairs(values, sums);
    const int32_t sum = sums[0] + sums[1];
    const uint32_t low = (uint16_t)(-origin * sums[0]), high = (uint16_t)(-origin * sums[1]);
    segment->start = job->prepared.layout.pairs ? low | high << 16 : (uint32_t)(-origin * sum);
    segment->sum = (float)sum;
    segment->scale = scale;
    if (job->prepared.layout.shorts) split_into_shorts(values, segment->values);
    if (!job->prepared.layout.shorts) memcpy(segment->values, values, RDL_SEGMENT);
    return sum;
}

/* The signed bytes of a token, and its terms but for their sum. */
static const char *read_token(const rdl_matmul_job *job, const rdl_rows *row, char *bytes,
                              rdl_row_terms *terms) {
    const int offset = rdl_activation_offset(&job->x_form);
    *terms = (rdl_row_terms){.zero = row->format->origin - offset, .scale = row->scales[0]};
    if (row->zeros) terms->zero += (int64_t)row->zeros[0];
    return rdl_signed_bytes(job, row, bytes);
}

/* Returns false if a token cannot be split as asked. */
static bool pack_tile(const rdl_matmul_job *job, rdl_matmul_workspace *workspace,
                      const rdl_activation_rows *rows, int64_t first, int count, rdl_split split) {
    const int64_t size = rdl_token_segment_size(job->prepared.layout.shorts);
    char *tile = job->packed + first * job->packing.row_size;
    for (int i = 0; i < count; i++) {
        const rdl_rows row = rdl_operand_rows(rows->operand, rows->first + i, 1, &workspace->x);
        rdl_row_terms *terms = &job->row_terms[first + i];
        const char *values = read_token(job, &row, workspace->records, terms);
        if (split != RDL_UNSPLIT) {
            rdl_split_token *token = (void *)(tile + i * job->packing.row_size);
            if (!job->kernels->split(values, job->k, split, token)) return false;
            terms->sum = token->sum;
            terms->split = split;
            continue;
        }
        char *out = tile + i * size;
        for (int64_t column = 0; column < job->k; column += RDL_SEGMENT, out += count * size)
            terms->sum += pack_segment(job, values + column, row.scales[column >> row.shift], out);
    }
    return true;
}

static void pack(const rdl_matmul_job *job, int worker, int64_t first, int64_t last) {
    rdl_matmul_workspace *workspace = &job->workspaces[worker];
    while (first < last) {
        const int count = tile_size(job, last - first);
        rdl_activation_rows rows;
        rdl_activation_rows_open(job, workspace, job->first + first, count, &rows);
        rdl_split split = job->prepared.splits ? RDL_SPLIT_FOURS : RDL_UNSPLIT;
        while (!pack_tile(job, workspace, &rows, first, count, split))
            split = split == RDL_SPLIT_FOURS ? RDL_SPLIT_TWOS : RDL_UNSPLIT;
        first += count;
    }
}

/* For `count` rows from `column` that have one scale each, which are in order in their panels. */
static void describe_whole_rows(const rdl_matmul_job *job, int64_t column, int64_t count,
                                rdl_matmul_workspace *workspace, rdl_epilogue *epilogue) {
    const rdl_prepared_tile *first = &job->prepared.first;
    job->kernels->widen(first->scales + column * first->scale_size, first->scale_type, count,
                        first->unit, workspace->scales);
    /* Sums of pairs have lost the origin already. */
    const int removed = job->prepared.layout.pairs ? first->origin : job->prepared.layout.bias;
    for (int64_t i = 0; i < count; i++) {
        workspace->zeros[i] =
            (uint32_t)((first->zeros ? first->zeros[column + i] : first->origin) - removed);
    }
    epilogue->zeros = workspace->zeros;
    epilogue->scales = job->given.sums32 || job->given.sums64 ? NULL : workspace->scales;
}

/* A token of ones gives each row's sum, by which the activations' zero points are taken out. */
static void sum_weights(const rdl_matmul_job *job, rdl_prepared_tile tile,
                        rdl_matmul_workspace *workspace, rdl_epilogue *epilogue) {
    tile.tokens = workspace->ones;
    tile.count = 1;
    tile.results = workspace->centered_sums;
    tile.ahead = (uintptr_t)tile.codes + LOOKAHEAD;
    tile.step = (uintptr_t)4 * RDL_PANEL_ROWS;
    job->kernels->prepared(&tile);
    for (int64_t i = 0; i < epilogue->columns; i++)
        workspace->centered_sums[i] -= (uint32_t)job->k * workspace->zeros[i];
    epilogue->centered_sums = workspace->centered_sums;
}

static void multiply_block(rdl_matmul_job *job, rdl_matmul_workspace *workspace, int64_t panel,
                           int64_t panels) {
    const int64_t column = panel * RDL_PANEL_ROWS, row_size = job->weights.row_size;
    rdl_epilogue epilogue = {.sums = workspace->results,
                             .stride = RESULT_STRIDE,
                             .columns = rdl_min(panels * RDL_PANEL_ROWS, job->n - column),
                             .bias = job->bias ? job->bias + column : NULL,
                             .function = job->given.function};
    rdl_prepared_tile tile = job->prepared.first;
    if (!tile.scaled) describe_whole_rows(job, column, epilogue.columns, workspace, &epilogue);
    tile.codes += column * row_size;
    tile.scales += column * tile.groups * tile.scale_size;
    if (tile.zeros) tile.zeros += column * tile.groups;
    tile.panels = panels;
    tile.results = workspace->results;
    tile.result_stride = RESULT_STRIDE;
    if (workspace->ones) sum_weights(job, tile, workspace, &epilogue);

    /* The first few tiles each fetch their share of the next block. */
    const int64_t size = panels * RDL_PANEL_ROWS * row_size;
    const int64_t tiles = rdl_ceil_div(job->count, job->packing.tile);
    const int64_t fetchers = tiles >= 8 ? 8 : tiles >= 4 ? 4 : tiles >= 2 ? 2 : 1;
    tile.ahead = (uintptr_t)tile.codes +
                 (uintptr_t)(tiles == 1 && !workspace->ones && job->kernels->lanes < RDL_PANEL_ROWS
                                 ? LOOKAHEAD
                                 : size);
    for (int64_t first = 0, number = 0; first < job->count; first += tile.count, number++) {
        tile.count = tile_size(job, job->count - first);
        tile.tokens = job->packed + first * job->packing.row_size;
        tile.step = number < fetchers ? (uintptr_t)(4 * RDL_PANEL_ROWS / fetchers) : 0;
        /* A smaller output is in the cache already. */
        for (int64_t i = 0; tiles > 8 && i < tile.count; i++)
            rdl_matmul_expect(job, job->first + first + i, column, epilogue.columns);
        if (job->row_terms[first].split != RDL_UNSPLIT) {
            job->kernels->prepared_split(&tile, job->row_terms[first].split, job->packing.row_size);
        } else {
            job->kernels->prepared(&tile);
        }
        if (number < fetchers) tile.ahead += (uintptr_t)(size / fetchers);
        epilogue.rows = tile.count;
        epilogue.row_terms = tile.scaled ? NULL : job->row_terms + first;
        job->kernels->finish(&epilogue);
        for (int64_t i = 0; i < tile.count; i++) {
            rdl_matmul_write(job, job->first + first + i, column, epilogue.columns,
                             workspace->results + i * RESULT_STRIDE);
        }
    }
}

static void multiply(rdl_matmul_job *job, int worker) {
    const int64_t fitting = BLOCK_BYTES / (2 * (int64_t)RDL_PANEL_ROWS * job->weights.row_size);
    const int64_t step = rdl_min(MOST_PANELS, 2 * rdl_max(1, fitting));
    const int64_t total = rdl_ceil_div(job->n, RDL_PANEL_ROWS);
    int turn = 0;
    for (int64_t panel, panels;
         (panels = rdl_matmul_claim(job, worker, total, step, &turn, &panel));)
        multiply_block(job, &job->workspaces[worker], panel, panels);
}

static void take_workspace(const rdl_matmul_job *job, rdl_arena *arena,
                           rdl_matmul_workspace *workspace) {
    const int64_t tile = rdl_min(job->packing.tile, job->count);
    rdl_activation_workspace_take(job, arena, tile, workspace);
    workspace->records = rdl_arena_take(arena, rdl_round_up(job->k, 64), 1);
    workspace->results = rdl_arena_take(arena, tile, sizeof(float[RESULT_STRIDE]));
    if (!rdl_has_signed_zero(&job->x_form)) return;
    workspace->ones = rdl_arena_take(arena, 1, job->packing.row_size);
    char ones[RDL_SEGMENT];
    memset(ones, 1, sizeof ones);
    const int64_t size = rdl_token_segment_size(job->prepared.layout.shorts);
    for (int64_t i = 0; workspace->ones && i < job->packing.row_size; i += size)
        pack_segment(job, ones, 1, workspace->ones + i);
}

void rdl_matmul_plan_prepared(rdl_matmul_job *job) {
    static const rdl_matmul_driver driver = {take_workspace, pack, multiply};
    rdl_prepared_plan *plan = &job->prepared;
    const rdl_operand_form *form = &job->weight_form;
    const rdl_setup *setup = &job->weights.decoder.setup;
    const bool integers = setup->scheme->cast.element.kind == RDL_ELEMENT_INTEGER;
    for (int code = 0; code < 16; code++)
        plan->table[code] = integers ? (uint8_t)code : form->format.unsigned_codes[code];
    plan->first =
        (rdl_prepared_tile){.form = setup->codes->bits == 8 ? RDL_PREPARED_BYTES
                                    : integers              ? RDL_PREPARED_NIBBLES
                                                            : RDL_PREPARED_TABLE,
                            .scaled = job->kind == RDL_MATMUL_SEGMENTS,
                            .codes = setup->codes->bytes,
                            .segments = job->k / RDL_SEGMENT,
                            .table = plan->table,
                            .scales = (const char *)setup->scales->bytes,
                            .zeros = setup->zero_points ? setup->zero_points->bytes : NULL,
                            .scale_type = rdl_widened_type(setup->scheme->scale_format),
                            .scale_size = setup->scales->bits / 8,
                            .origin = form->format.origin,
                            .groups = form->per_row,
                            .repeat = form->length / RDL_SEGMENT,
                            .unit = form->unit};
    const rdl_token_layout layout = plan->layout =
        job->kernels->token_layout(plan->first.form, plan->first.scaled);
    /* A split token is smaller than a widened one. Codes around a zero point are seldom small. */
    plan->splits = job->kernels->split && layout.shorts && !plan->first.scaled &&
                   !rdl_has_signed_zero(&job->x_form);
    job->driver = &driver;
    job->packing =
        (rdl_packing){.variant = 4 * (int64_t)(plan->first.origin - layout.bias) +
                                 2 * (int64_t)plan->splits + layout.pairs,
                      .most = MOST_TOKENS,
                      .tile = plan->splits ? RDL_SMALL_TILE : layout.most,
                      .grain = 1,
                      .row_size = plan->first.segments * rdl_token_segment_size(layout.shorts)};
}

/* The driver for weights in blocks (kernels/matmul/blocks.h) and integer activations. A worker
 * takes a few panels at a time through all the tiles of tokens. Weights in another layout are
 * prepared as they are reached. */
#include <string.h>

#include "matmul/driver.h"
#include "storage/panels.h"

enum {
    MOST_TOKENS = 16 * RDL_BLOCK_TOKENS, /* That are packed at once. */
    CACHED_BYTES = 160 << 10,            /* Of weights, unless one panel is more. */
    RESULT_STRIDE = RDL_BLOCK_ROWS + RDL_PADDING,
};

/* In place, or prepared in the workspace. */
static const uint8_t *panels_at(const rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                                int64_t panel, int64_t count) {
    const rdl_decoder *decoder = &job->weights.decoder;
    if (rdl_weights_are_panels(job))
        return decoder->setup.codes->bytes + panel * rdl_block_panel_size(job);
    const int64_t row = panel * RDL_PANEL_ROWS;
    const int64_t shape[] = {rdl_min(count * RDL_PANEL_ROWS, job->n - row), job->k};
    rdl_plane planes[RDL_PARTS] = {0};
    rdl_panels_lay_out(decoder->storage.scheme, (rdl_shape){2, shape}, planes);
    for (int part = 0; part < RDL_PARTS; part++) {
        planes[part].bytes = workspace->panels;
        rdl_plane_copy(decoder->setup.wide, &decoder->storage.planes[part],
                       row * planes[part].width, &planes[part]);
    }
    return workspace->panels;
}

static void pack_segment(rdl_block_shape shape, const char *values, float scale,
                         rdl_block_token *out) {
    int32_t sums[2] = {0};
    memcpy(out->values, values, RDL_SEGMENT);
    for (int half = 0; half < 2; half++) {
        int16_t sum = 0;
        for (int i = 0; i < RDL_SEGMENT / 2; i++)
            sum = (int16_t)(sum + (int8_t)values[half * RDL_SEGMENT / 2 + i]);
        sums[shape.group < RDL_SEGMENT ? half : 0] += sum;
    }
    for (int g = 0; g < 2; g++) {
        if (shape.offsets) out->negated_sums[g] = (float)-sums[g];
        if (!shape.offsets) out->starts[g] = -rdl_block_origin(shape) * sums[g];
    }
    out->scale = scale;
}

static rdl_block_token *tile_at(const rdl_matmul_job *job, int64_t first) {
    return (rdl_block_token *)(void *)(job->packed + first * job->packing.row_size);
}

static void pack(const rdl_matmul_job *job, int worker, int64_t first, int64_t last) {
    rdl_matmul_workspace *workspace = &job->workspaces[worker];
    for (; first < last; first += RDL_BLOCK_TOKENS) {
        const int64_t count = rdl_min(RDL_BLOCK_TOKENS, last - first);
        rdl_activation_rows rows;
        rdl_activation_rows_open(job, workspace, job->first + first, count, &rows);
        for (int64_t i = 0; i < count; i++) {
            const rdl_rows row = rdl_operand_rows(rows.operand, rows.first + i, 1, &workspace->x);
            const char *values = rdl_signed_bytes(job, &row, workspace->records);
            rdl_block_token *out = tile_at(job, first) + i;
            for (int64_t column = 0; column < job->k; column += RDL_SEGMENT, out += count)
                pack_segment(job->blocks.shape, values + column, row.scales[column >> row.shift],
                             out);
        }
    }
}

static void multiply_panels(rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                            int64_t panel, int64_t count) {
    const int64_t column = panel * RDL_PANEL_ROWS;
    const rdl_block_panels panels = {&job->blocks, panels_at(job, workspace, panel, count), count,
                                     job->k};
    rdl_epilogue epilogue = {.sums = workspace->results,
                             .stride = RESULT_STRIDE,
                             .columns = rdl_min(count * RDL_PANEL_ROWS, job->n - column),
                             .bias = job->bias ? job->bias + column : NULL,
                             .function = job->given.function};
    for (int64_t first = 0; first < job->count; first += RDL_BLOCK_TOKENS) {
        epilogue.rows = rdl_min(RDL_BLOCK_TOKENS, job->count - first);
        job->kernels->blocks(&panels,
                             &(rdl_block_tile){tile_at(job, first), epilogue.rows,
                                               (float *)workspace->results, RESULT_STRIDE});
        job->kernels->finish(&epilogue);
        for (int64_t i = 0; i < epilogue.rows; i++) {
            rdl_matmul_write(job, job->first + first + i, column, epilogue.columns,
                             workspace->results + i * RESULT_STRIDE);
        }
    }
}

static int64_t panels_at_once(const rdl_matmul_job *job) {
    const int64_t fitting = rdl_max(1, CACHED_BYTES / rdl_block_panel_size(job));
    return rdl_min(RDL_BLOCK_ROWS / RDL_PANEL_ROWS, fitting);
}

static void multiply(rdl_matmul_job *job, int worker) {
    const int64_t total = rdl_ceil_div(job->n, RDL_PANEL_ROWS), step = panels_at_once(job);
    int turn = 0;
    for (int64_t panel, count; (count = rdl_matmul_claim(job, worker, total, step, &turn, &panel));)
        multiply_panels(job, &job->workspaces[worker], panel, count);
}

static void take_workspace(const rdl_matmul_job *job, rdl_arena *arena,
                           rdl_matmul_workspace *workspace) {
    const int64_t tile = rdl_min(RDL_BLOCK_TOKENS, job->count);
    rdl_activation_workspace_take(job, arena, tile, workspace);
    if (!rdl_weights_are_panels(job))
        workspace->panels = rdl_arena_take(arena, panels_at_once(job), rdl_block_panel_size(job));
    workspace->records = rdl_arena_take(arena, rdl_round_up(job->k, 64), 1);
    workspace->results = rdl_arena_take(arena, tile, sizeof(float[RESULT_STRIDE]));
}

void rdl_matmul_plan_blocks(rdl_matmul_job *job) {
    static const rdl_matmul_driver driver = {take_workspace, pack, multiply};
    const rdl_block_shape shape = job->blocks.shape;
    job->driver = &driver;
    job->packing =
        (rdl_packing){.variant = 2 * (int64_t)rdl_block_origin(shape) + (shape.group < RDL_SEGMENT),
                      .most = MOST_TOKENS,
                      .tile = RDL_BLOCK_TOKENS,
                      .grain = 1,
                      .row_size = job->k / RDL_SEGMENT * (int64_t)sizeof(rdl_block_token)};
}

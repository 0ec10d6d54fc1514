/* The driver of float matmuls. A worker takes a strip of weights at a time through all the tokens,
 * a few columns at a time, while the next strip is fetched. Prepared weights are strips already,
 * and others are transposed into them. */
#include <math.h>
#include <string.h>

#include "kernels/matmul/strips.h"
#include "matmul/driver.h"

enum {
    MOST_TOKENS = 512,
    ROWS_AHEAD = 4, /* Of the output, that are fetched. */
    RESULT_STRIDE = RDL_BLOCK_ROWS + RDL_PADDING + RDL_MAX_LANES, /* An odd number of lines. */
    FUSED_WORDS = 128, /* Of a row, that are transposed at once. */
};

/* The columns that a word of a row holds. */
static int64_t word_columns(const rdl_matmul_job *job) {
    const rdl_row_form form = job->floats.format.form;
    return form == RDL_FORM_NIBBLES ? 8 : form == RDL_FORM_FLOATS ? 1 : 4;
}

/* The tokens are packed in pieces of the plan's depth: the first piece of each, and so on. */
static char *piece_of(const rdl_matmul_job *job, int64_t token, int64_t column) {
    const rdl_float_plan *plan = &job->floats;
    return job->packed + (column / plan->depth * job->count + token) * plan->token_stride;
}

static void pack(const rdl_matmul_job *job, int worker, int64_t first, int64_t last) {
    rdl_matmul_workspace *workspace = &job->workspaces[worker];
    for (; first < last; first++) {
        rdl_activation_rows opened;
        rdl_activation_rows_open(job, workspace, job->first + first, 1, &opened);
        const rdl_rows row = opened.operand
                                 ? rdl_operand_rows(opened.operand, opened.first, 1, &workspace->x)
                                 : (rdl_rows){0};
        for (int64_t column = 0; column < job->k; column += job->floats.depth) {
            const int64_t count = rdl_min(job->floats.depth, job->k - column),
                          begin = opened.first * job->k + column;
            void *piece = piece_of(job, first, column);
            if (opened.operand) {
                job->kernels->pack_floats(&row, column, rdl_round_up(count, 64), piece, 0);
            } else if (job->floats.kernels->value_size == 2) {
                memcpy(piece, rdl_view_read(&job->x, begin, begin + count, workspace->staging),
                       2 * (size_t)count);
            } else {
                rdl_read_floats(job->kernels, &job->x, begin, count, workspace->staging, piece);
            }
        }
    }
}

/* One strip, with all its columns. */
typedef struct strip_source {
    rdl_strip strip;
    int64_t panels;
    rdl_rows rows; /* Unless it is prepared. */
    rdl_block_panels blocks;
} strip_source;

static void open_prepared(const rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                          int64_t row, strip_source *source) {
    const rdl_setup *setup = &job->weights.decoder.setup;
    const rdl_operand_form *form = &job->weight_form;
    rdl_strip *strip = &source->strip;
    const int64_t size = setup->scales->bits / 8,
                  panel_size = job->weights.row_size * RDL_PANEL_ROWS;
    const int64_t entries = form->per_row * RDL_PANEL_ROWS, count = source->panels * entries;
    const uint8_t *scales = setup->scales->bytes + row * form->per_row * size;
    job->kernels->widen(scales, rdl_widened_type(setup->scheme->scale_format), count, form->unit,
                        workspace->strip.scales);
    if (setup->zero_points) {
        const uint8_t *zeros = setup->zero_points->bytes + row * form->per_row;
        for (int64_t i = 0; i < count; i++)
            workspace->strip.zeros[i] = (float)(zeros[i] - form->format.origin);
    }
    strip->cells = setup->codes->bytes + row * job->weights.row_size;
    strip->cells_apart = panel_size;
    strip->scales_apart = entries;
    strip->length = form->length;
    strip->next_cells.address = (uintptr_t)strip->cells + (uintptr_t)(source->panels * panel_size);
    strip->next_scales.address = (uintptr_t)scales + (uintptr_t)(count * size);
}

/* Of the scales, or the addends, that the plan's depth of a panel of blocks expands to. */
static int64_t expanded_entries(const rdl_matmul_job *job) {
    return job->floats.depth / job->blocks.shape.group * RDL_PANEL_ROWS;
}

static void open_blocks(const rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                        int64_t row, strip_source *source) {
    const int64_t count = rdl_min(source->panels, rdl_ceil_div(job->n - row, RDL_PANEL_ROWS));
    source->blocks = (rdl_block_panels){&job->blocks,
                                        job->weights.decoder.setup.codes->bytes +
                                            row / RDL_PANEL_ROWS * rdl_block_panel_size(job),
                                        count, 0};
    rdl_strip *strip = &source->strip;
    strip->cells = workspace->strip.cells;
    strip->scales = workspace->strip.scales;
    strip->zeros = workspace->strip.zeros;
    strip->cells_apart = job->floats.depth * RDL_PANEL_ROWS;
    strip->scales_apart = expanded_entries(job);
    strip->length = strip->left = job->blocks.shape.group;
    strip->next_scales.address = (uintptr_t)strip->scales;
}

/* Like columns_of(). Panels past the end repeat the last. */
static rdl_strip expand_blocks(const rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                               const strip_source *source, int64_t column) {
    const rdl_block_map map = rdl_block_map_of(job->blocks.shape);
    const int64_t size = rdl_block_panel_size(job), skipped = column / map.columns * map.size;
    rdl_strip strip = source->strip;
    strip.depth = rdl_min(job->floats.depth, job->k - column);
    for (int64_t i = 0; i < source->panels; i++) {
        const uint8_t *bytes = source->blocks.bytes + rdl_min(i, source->blocks.count - 1) * size;
        job->kernels->expand_blocks(
            &(rdl_block_panels){&job->blocks, bytes + skipped, 1, strip.depth},
            &(rdl_expanded_panel){workspace->strip.cells + i * strip.cells_apart,
                                  workspace->strip.scales + i * strip.scales_apart,
                                  workspace->strip.zeros + i * strip.scales_apart});
    }
    strip.next_cells = (rdl_prefetch){(uintptr_t)source->blocks.bytes +
                                          (uintptr_t)(source->panels * (size + skipped)),
                                      (uintptr_t)rdl_ceil_div(4 * map.size, map.columns)};
    return strip;
}

/* A word of each row of each panel, from rows that are `stride` bytes apart. */
static void transpose_panels(const rdl_matmul_job *job, const void *source, int64_t stride,
                             int64_t words, void *target, int64_t apart) {
    for (int64_t panel = 0; panel < job->floats.kernels->rows / RDL_PANEL_ROWS; panel++) {
        job->kernels->transpose((const char *)source + panel * RDL_PANEL_ROWS * stride, stride,
                                RDL_PANEL_ROWS, words, (char *)target + panel * apart,
                                RDL_PANEL_LINE);
    }
}

static int64_t entries_of(const rdl_operand_form *form) {
    return rdl_round_up(form->per_row * form->repeat, RDL_MAX_LANES) * RDL_PANEL_ROWS;
}

static void open_rows(const rdl_matmul_job *job, const rdl_matmul_workspace *workspace, int64_t row,
                      strip_source *source) {
    const rdl_operand_form *form = &job->weight_form;
    const rdl_rows rows = source->rows =
        rdl_operand_strip(&job->weights, row, job->floats.kernels->rows, &workspace->weights);
    rdl_strip *strip = &source->strip;
    strip->prepared = false;
    strip->format = rows.format;
    strip->length = job->k;
    if (form->format.form == RDL_FORM_FLOATS) return;
    strip->scales_apart = entries_of(form);
    if (form->per_row > 1) strip->length = INT64_C(1) << rows.shift;
    const int64_t words = form->per_row * form->repeat, stride = 4 * rows.scale_stride;
    transpose_panels(job, rows.scales, stride, words, workspace->strip.scales,
                     4 * strip->scales_apart);
    if (rows.zeros) {
        transpose_panels(job, rows.zeros, stride, words, workspace->strip.zeros,
                         4 * strip->scales_apart);
    }
    strip->next_cells.address = (uintptr_t)rows.codes + (uintptr_t)(rows.count * rows.stride);
    strip->next_scales.address =
        rows.next_scales ? (uintptr_t)rows.next_scales : strip->next_cells.address;
}

/* Columns from `column` on, as many as the tokens' pieces have. */
static rdl_strip columns_of(const rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                            const strip_source *source, int64_t column) {
    const rdl_float_plan *plan = &job->floats;
    rdl_strip strip = source->strip;
    const int64_t word = column / word_columns(job), group = column / strip.length;
    strip.depth = rdl_min(plan->depth, job->k - column);
    strip.left = (group + 1) * strip.length - column;
    strip.scales = workspace->strip.scales + group * RDL_PANEL_ROWS;
    strip.zeros =
        job->weight_form.zero_points ? workspace->strip.zeros + group * RDL_PANEL_ROWS : NULL;
    if (strip.prepared) {
        strip.cells += word * RDL_PANEL_LINE;
    } else {
        strip.cells = workspace->strip.cells;
        strip.cells_apart = plan->depth / word_columns(job) * RDL_PANEL_LINE;
        transpose_panels(job, source->rows.codes + 4 * word, source->rows.stride,
                         rdl_ceil_div(strip.depth, word_columns(job)), workspace->strip.cells,
                         strip.cells_apart);
    }
    strip.next_cells.address +=
        (uintptr_t)(word * plan->kernels->rows / RDL_PANEL_ROWS) * strip.next_cells.step;
    strip.next_scales.address += (uintptr_t)word * strip.next_scales.step;
    return strip;
}

/* Adds to the sums of the strip from `row`. */
static void multiply_strip(const rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                           int64_t row, int64_t first, rdl_strip_tokens tokens) {
    const rdl_float_plan *plan = &job->floats;
    const rdl_strip_kernels *kernels = plan->kernels;
    strip_source source = {.strip = {.format = &plan->format, .prepared = true},
                           .panels = kernels->rows / RDL_PANEL_ROWS};
    const bool is_whole = row + kernels->rows <= rdl_round_up(job->n, RDL_PANEL_ROWS);
    (plan->expands                ? open_blocks
     : plan->prepared && is_whole ? open_prepared
                                  : open_rows)(job, workspace, row, &source);
    source.strip.next_cells.step = RDL_PANEL_LINE;
    source.strip.next_scales.step = plan->scale_step;
    for (int64_t column = 0; column < job->k; column += plan->depth) {
        const rdl_strip strip =
            (plan->expands ? expand_blocks : columns_of)(job, workspace, &source, column);
        tokens.values = piece_of(job, first, column);
        if (plan->fused) {
            kernels->fused(&strip, &tokens, plan->token_stride);
        } else if (strip.format->form == RDL_FORM_FLOATS) {
            kernels->multiply(&strip, (const char *)strip.cells, &tokens);
        } else {
            kernels->decode(&strip, workspace->strip.decoded);
            kernels->multiply(&strip, workspace->strip.decoded, &tokens);
        }
    }
}

/* Tokens [first, last) by `count` strips from `strip`. */
static void multiply_block(rdl_matmul_job *job, const rdl_matmul_workspace *workspace,
                           int64_t strip, int64_t count, int64_t first, int64_t last) {
    const int64_t rows = job->floats.kernels->rows, column = strip * rows;
    memset(workspace->results, 0, (size_t)(last - first) * sizeof(float[RESULT_STRIDE]));
    for (int64_t i = 0; i < count; i++) {
        multiply_strip(job, workspace, column + i * rows, first,
                       (rdl_strip_tokens){.count = last - first,
                                          .sums = (float *)workspace->results + i * rows,
                                          .sum_stride = RESULT_STRIDE});
    }
    const rdl_epilogue epilogue = {.sums = workspace->results,
                                   .stride = RESULT_STRIDE,
                                   .rows = last - first,
                                   .columns = rdl_min(count * rows, job->n - column),
                                   .bias = job->bias ? job->bias + column : NULL,
                                   .function = job->given.function};
    job->kernels->finish(&epilogue);
    for (int64_t token = first; token < last; token++) {
        if (token + ROWS_AHEAD < last)
            rdl_matmul_expect(job, job->first + token + ROWS_AHEAD, column, epilogue.columns);
        rdl_matmul_write(job, job->first + token, column, epilogue.columns,
                         workspace->results + (token - first) * RESULT_STRIDE);
    }
}

static void multiply(rdl_matmul_job *job, int worker) {
    const rdl_strip_kernels *kernels = job->floats.kernels;
    const rdl_matmul_workspace *workspace = &job->workspaces[worker];
    const int64_t total = rdl_ceil_div(job->n, kernels->rows),
                  step = RDL_BLOCK_ROWS / kernels->rows;
    const int workers = job->team.workers;
    if (total >= 2 * (int64_t)workers || job->count < 2 * (int64_t)kernels->tile * workers) {
        int turn = 0;
        for (int64_t strip, count;
             (count = rdl_matmul_claim(job, worker, total, step, &turn, &strip));)
            multiply_block(job, workspace, strip, count, 0, job->count);
        return;
    }
    /* Too few strips to go round, so the workers share the tokens. */
    for (int64_t strip = 0; strip < total && !rdl_should_stop(job->team.watch); strip += step) {
        multiply_block(job, workspace, strip, rdl_min(step, total - strip),
                       rdl_share_start(job->count, kernels->tile, worker, workers),
                       rdl_share_start(job->count, kernels->tile, worker + 1, workers));
    }
}

static void take_workspace(const rdl_matmul_job *job, rdl_arena *arena,
                           rdl_matmul_workspace *workspace) {
    const rdl_float_plan *plan = &job->floats;
    const int64_t rows = plan->kernels->rows, panels = rows / RDL_PANEL_ROWS;
    const int64_t entries =
        panels * (plan->expands ? expanded_entries(job) : entries_of(&job->weight_form)) +
        RDL_PADDING;
    rdl_activation_workspace_take(job, arena, 1, workspace);
    if (!plan->expands)
        workspace->weights = rdl_operand_workspace_take(arena, &job->weight_form, rows);
    workspace->strip.cells = rdl_arena_take(arena, rows * plan->depth / word_columns(job), 4);
    workspace->strip.scales = rdl_arena_take(arena, entries, sizeof(float));
    if (job->weight_form.zero_points || plan->expands)
        workspace->strip.zeros = rdl_arena_take(arena, entries, sizeof(float));
    if (!plan->fused)
        workspace->strip.decoded =
            rdl_arena_take(arena, rows * plan->depth, plan->kernels->value_size);
    workspace->results = rdl_arena_take(arena, job->count, sizeof(float[RESULT_STRIDE]));
}

/* Dot products of bfloat16 flush subnormals, and their sums are scaled only afterwards. They meet
 * neither underflow nor overflow if elements are multiples of 2^-19 up to 2^16, and activations
 * are 0 or from 2^-100 to 2^100. */
static bool has_bfloat16_elements(const rdl_row_format *format) {
    if (format->form == RDL_FORM_FLOAT8)
        return format->element->min_positive >= 0x1p-19 && format->element->max <= 0x1p16;
    for (int code = 0; format->form == RDL_FORM_NIBBLES && code < 16; code++) {
        const float value = format->values[code], steps = value * 0x1p19F;
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        if (bits << 16 != 0 || fabsf(value) > 0x1p16F || steps != truncf(steps)) return false;
    }
    return format->form != RDL_FORM_FLOATS;
}

static bool has_moderate_values(const rdl_view *x) {
    enum { STAGED = 1024, LEAST = (127 - 100) << 7, MOST = (127 + 100) << 7 };
    uint16_t staging[STAGED], strays = 0;
    for (int64_t first = 0; first < x->count && !strays; first += STAGED) {
        const int64_t count = rdl_min(STAGED, x->count - first);
        const char *values = rdl_view_read(x, first, first + count, (char *)staging);
        for (int64_t i = 0; i < count; i++) {
            uint16_t bits;
            memcpy(&bits, values + 2 * i, sizeof bits);
            bits &= 0x7FFF;
            strays |= (uint16_t)(bits - LEAST) > MOST - LEAST ? bits : 0;
        }
    }
    return !strays;
}

static bool suits_bfloat16(const rdl_matmul_job *job) {
    return job->given.x && !job->given.activations && !job->floats.expands &&
           job->x.dtype == RDL_BFLOAT16 && job->m > RDL_FUSED_TOKENS && job->k % 16 == 0 &&
           has_bfloat16_elements(&job->weight_form.format) && has_moderate_values(&job->x);
}

void rdl_matmul_plan_floats(rdl_matmul_job *job) {
    static const rdl_matmul_driver driver = {take_workspace, pack, multiply};
    const rdl_kernel_set *set =
        rdl_kernel_set_for(job->team.executor.backend, job->team.executor.features);
    const rdl_operand_form *form = &job->weight_form;
    const rdl_setup *setup = &job->weights.decoder.setup;
    rdl_float_plan *plan = &job->floats;
    plan->expands = job->has_blocks && rdl_weights_are_panels(job);
    /* Prepared codes are unsigned. */
    plan->format = form->format;
    plan->format.flip = 0;
    for (int code = 0; code < 16; code++)
        plan->format.values[code] = form->format.values[(code ^ form->format.flip) % 16];
    if (plan->expands) plan->format.form = RDL_FORM_EXPANDED;
    const bool has_codes = plan->format.form != RDL_FORM_FLOATS;
    plan->kernels = set->bfloat16 && suits_bfloat16(job) ? set->bfloat16 : set->floats;
    plan->prepared = has_codes && !plan->expands && rdl_weights_are_panels(job);
    plan->fused = has_codes && job->m <= RDL_FUSED_TOKENS && job->k % word_columns(job) == 0;
    plan->depth = !plan->fused     ? plan->kernels->depth
                  : plan->prepared ? rdl_round_up(job->k, 128)
                                   : FUSED_WORDS * word_columns(job);
    plan->token_stride = plan->depth * plan->kernels->value_size + RDL_TOKEN_GAP;
    if (has_codes && !plan->expands && setup->scales) {
        const int64_t bytes = plan->kernels->rows * form->per_row * setup->scales->bits / 8;
        plan->scale_step = (uintptr_t)rdl_ceil_div(bytes * word_columns(job), job->k);
    }
    job->driver = &driver;
    job->packing =
        (rdl_packing){.variant = plan->token_stride * 8 + plan->kernels->value_size,
                      .most = MOST_TOKENS,
                      .tile = plan->kernels->tile,
                      .grain = 1,
                      .row_size = rdl_ceil_div(job->k, plan->depth) * plan->token_stride};
}

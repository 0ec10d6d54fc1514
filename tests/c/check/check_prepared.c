/* The kernel for prepared weights. The trial lays out weights and tokens by the descriptions in
 * storage/panels.h and kernels/matmul/prepared.h. */
#include <math.h>
#include <string.h>

#include "harness.h"

enum { MOST_ROWS = 3 * RDL_PANEL_ROWS, MOST_DEPTH = 10 * RDL_SEGMENT, MOST_TOKENS = 16 };

/* A tile as plain numbers. */
typedef struct prepared_case {
    rdl_prepared_tile tile;
    rdl_token_layout layout;
    int64_t rows, depth;
    bool extreme; /* The ends of the ranges, where 16-bit sums would overflow. */
    int weights[MOST_ROWS][MOST_DEPTH], values[MOST_TOKENS][MOST_DEPTH];
    int zeros[MOST_ROWS][MOST_DEPTH / RDL_SEGMENT];
    float scales[MOST_ROWS][MOST_DEPTH / RDL_SEGMENT];
    float token_scales[MOST_TOKENS][MOST_DEPTH / RDL_SEGMENT];
} prepared_case;

static int64_t cell_at(int64_t row, int64_t cell, int64_t cells) {
    return (row / RDL_PANEL_ROWS * cells + cell) * RDL_PANEL_ROWS + row % RDL_PANEL_ROWS;
}

static void draw_codes(prepared_case *test) {
    static uint8_t table[16];
    rdl_prepared_tile *tile = &test->tile;
    const bool bytes = tile->form == RDL_PREPARED_BYTES,
               looked_up = tile->form == RDL_PREPARED_TABLE;
    const int top = bytes ? 255 : 15, per_cell = bytes ? 4 : 8;
    tile->origin = looked_up ? RDL_NIBBLE_REACH : draw_between(0, 1) * (top + 1) / 2;
    for (int code = 0; code < 16; code++)
        table[code] = (uint8_t)(!looked_up   ? code
                                : code == 15 ? 2 * RDL_NIBBLE_REACH
                                : code == 0  ? 0
                                             : draw_between(0, 2 * RDL_NIBBLE_REACH));
    tile->table = table;

    const int64_t cells = test->depth / per_cell;
    uint8_t *codes = buffer_new("codes", BUFFER_UNALIGNED, NULL, test->rows * cells, 4);
    memset(codes, 0, (size_t)(4 * test->rows * cells));
    for (int64_t row = 0; row < test->rows; row++) {
        const int end = draw_between(0, 1) * top;
        for (int64_t k = 0; k < test->depth; k++) {
            const int code = test->extreme ? end : draw_between(0, top);
            codes[4 * cell_at(row, k / per_cell, cells) + k % 4] |=
                (uint8_t)(code << k % per_cell / 4 * 4);
            test->weights[row][k] = bytes ? code : table[code];
        }
    }
    tile->codes = buffer_freeze(codes);
}

static void draw_scales(prepared_case *test) {
    static const int types[] = {RDL_FLOAT32, RDL_FLOAT16, RDL_BFLOAT16, RDL_EXPONENT_BYTES};
    static uint64_t scales[MAX_COUNT], zeros[MAX_COUNT];
    rdl_prepared_tile *tile = &test->tile;
    const int type = tile->scale_type = types[draw_between(0, 3)];
    const bool has_zeros = tile->form != RDL_PREPARED_TABLE && draw_one_in(3);
    tile->scale_size = type == RDL_EXPONENT_BYTES ? 1 : (int)rdl_dtype_size((rdl_dtype)type);
    tile->unit = draw_one_in(2) ? 1 : 0.5F;
    for (int64_t row = 0; row < test->rows; row++) {
        for (int64_t group = 0; group < tile->groups; group++) {
            const int64_t at = cell_at(row, group, tile->groups);
            double scale;
            if (type == RDL_EXPONENT_BYTES) {
                scales[at] = draw_bits(8);
                scale = scales[at] == 255 ? NAN : ldexp(1, (int)scales[at] - 127);
            } else {
                scales[at] = draw_one_in(30) ? draw_hostile((rdl_dtype)type)
                                             : draw_near((rdl_dtype)type, draw_fraction() - 0.5);
                scale = reference_value((rdl_dtype)type, scales[at]);
            }
            test->scales[row][group] = (float)scale * tile->unit;
            zeros[at] = draw_bits(tile->form == RDL_PREPARED_BYTES ? 8 : 4);
            test->zeros[row][group] = has_zeros ? (int)zeros[at] : tile->origin;
        }
    }
    const int64_t count = test->rows * tile->groups;
    tile->scales =
        buffer_freeze(buffer_new("scales", BUFFER_UNALIGNED, scales, count, tile->scale_size));
    if (has_zeros)
        tile->zeros = buffer_freeze(buffer_new("zeros", BUFFER_UNALIGNED, zeros, count, 1));
}

static void draw_segment(prepared_case *test, int token, int64_t segment, rdl_token_segment *out) {
    const int end = draw_one_in(2) ? -128 : 127, origin = test->tile.origin - test->layout.bias;
    int halves[2] = {0, 0};
    for (int k = 0; k < RDL_SEGMENT; k++) {
        const int16_t value = (int16_t)(test->extreme ? end : draw_between(-128, 127));
        test->values[token][segment * RDL_SEGMENT + k] = value;
        halves[k % 4 / 2] += value;
        if (test->layout.shorts) memcpy(&out->values[k % 2 * RDL_SEGMENT + k / 2 * 2], &value, 2);
        if (!test->layout.shorts) out->values[k] = (char)value;
    }
    out->sum = (float)(halves[0] + halves[1]);
    out->scale = test->token_scales[token][segment] = (float)draw_fraction();
    out->start = test->layout.pairs
                     ? (uint16_t)(-origin * halves[0]) | (uint32_t)(-origin * halves[1]) << 16
                     : (uint32_t)(-origin * (halves[0] + halves[1]));
}

static void draw_tokens(prepared_case *test) {
    rdl_prepared_tile *tile = &test->tile;
    const int64_t size = rdl_token_segment_size(test->layout.shorts),
                  count = tile->segments * tile->count;
    char *tokens = buffer_new("tokens", BUFFER_ALIGNED, NULL, count * size / 4, 4);
    for (int64_t i = 0; i < count; i++)
        draw_segment(test, (int)(i % tile->count), i / tile->count, (void *)(tokens + i * size));
    tile->tokens = buffer_freeze(tokens);
}

static void expect_result(const prepared_case *test, int token, int64_t row) {
    const rdl_prepared_tile *tile = &test->tile;
    const int removed = test->layout.pairs ? tile->origin : test->layout.bias;
    int64_t whole = 0;
    float total = 0;
    for (int64_t segment = 0; segment < tile->segments; segment++) {
        const int64_t group = segment / tile->repeat;
        int64_t sum = 0;
        for (int64_t k = segment * RDL_SEGMENT; k < (segment + 1) * RDL_SEGMENT; k++) {
            sum +=
                (int64_t)(test->weights[row][k] - test->zeros[row][group]) * test->values[token][k];
            whole += (int64_t)(test->weights[row][k] - removed) * test->values[token][k];
        }
        total += (float)sum * test->scales[row][group] * test->token_scales[token][segment];
    }
    const uint32_t actual = tile->results[token * tile->result_stride + row];
    if (tile->scaled) expect_real("results", row, reference_value(RDL_FLOAT32, actual), total);
    if (!tile->scaled) expect_bits("results", row, actual, (uint32_t)whole);
}

static void trial_prepared(const check_target *target, int64_t count) {
    static prepared_case test;
    (void)count;
    rdl_prepared_tile *tile = &test.tile;
    *tile = (rdl_prepared_tile){.form = (rdl_prepared_form)draw_between(0, RDL_PREPARED_FORMS - 1)};
    test.extreme = draw_one_in(4);
    tile->scaled = !draw_one_in(3);
    test.layout = target->matmul->token_layout(tile->form, tile->scaled);
    tile->panels = draw_between(1, 3);
    tile->groups = draw_between(1, 3);
    tile->repeat = draw_between(1, 2);
    tile->segments = tile->groups * tile->repeat;
    tile->count = draw_one_in(3) ? test.layout.most
                                 : (int)rdl_min(test.layout.most, draw_between(1, RDL_SMALL_TILE));
    test.rows = tile->panels * RDL_PANEL_ROWS;
    test.depth = tile->segments * RDL_SEGMENT;
    report_describe(", form %d, scaled %d, %d tokens", tile->form, tile->scaled, tile->count);
    draw_codes(&test);
    draw_scales(&test);
    draw_tokens(&test);
    tile->result_stride = test.rows + RDL_PADDING;
    tile->results =
        buffer_new("results", BUFFER_ALIGNED, NULL, tile->count * tile->result_stride, 4);

    target->matmul->prepared(tile);
    for (int64_t i = 0; i < tile->count * test.rows && !report_failed(); i++)
        expect_result(&test, (int)(i / test.rows), i % test.rows);
}

/* Returns whether the token could be split. A few of its steps of eight are at or just past the
 * limits of 16 bits, and the others are well within them. */
static bool split_token(const rdl_matmul_kernels *kernels, prepared_case *test, int token,
                        rdl_split split, int8_t *values, rdl_split_token *out) {
    static const int reaches[] = {32, 33, 64, 65, 128};
    int reach = 0, sign = 0, sum = 0, most = 0;
    for (int64_t k = 0; k < test->depth; k++) {
        if (k % 8 == 0) reach = draw_one_in(8) ? reaches[draw_between(0, 4)] : 32;
        if (k % 2 == 0 && !draw_one_in(2)) sign = draw_between(-1, 1);
        values[k] = (int8_t)rdl_min(127, sign ? sign * reach : draw_between(-reach, reach));
        sum += test->values[token][k] = (int)values[k];
        most = (int)rdl_max(most, reach);
    }
    const bool done = kernels->split((const char *)values, test->depth, split, out);
    if (!done && most <= (split == RDL_SPLIT_FOURS ? 32 : 64))
        report_failure("a token with no strays was not split");
    if (done) expect_bits("sum", token, (uint32_t)out->sum, (uint32_t)sum);
    return done;
}

static void trial_split(const check_target *target, int64_t count) {
    static prepared_case test;
    const rdl_matmul_kernels *kernels = target->matmul;
    if (!kernels->split) return;
    rdl_prepared_tile *tile = &test.tile;
    *tile = (rdl_prepared_tile){
        .form = RDL_PREPARED_BYTES, .groups = 1, .count = 1 + (int)count % RDL_SMALL_TILE};
    const rdl_split split = draw_one_in(2) ? RDL_SPLIT_FOURS : RDL_SPLIT_TWOS;
    test.extreme = draw_one_in(2);
    tile->panels = draw_between(1, 3);
    tile->repeat = tile->segments = draw_between(1, MOST_DEPTH / RDL_SEGMENT);
    test.rows = tile->panels * RDL_PANEL_ROWS;
    test.depth = tile->segments * RDL_SEGMENT;
    draw_codes(&test);
    const int64_t size = rdl_split_token_size(test.depth);
    char *tokens = buffer_new("tokens", BUFFER_ALIGNED, NULL, tile->count * size / 4, 4);
    int8_t *values = buffer_new("values", BUFFER_UNALIGNED, NULL, (test.depth + 63) / 64 * 64, 1);
    for (int token = 0; token < tile->count && !report_failed();) {
        token += split_token(kernels, &test, token, split, values, (void *)(tokens + token * size));
    }
    if (report_failed()) return;
    tile->tokens = buffer_freeze(tokens);
    tile->result_stride = test.rows + RDL_PADDING;
    tile->results =
        buffer_new("results", BUFFER_ALIGNED, NULL, tile->count * tile->result_stride, 4);

    kernels->prepared_split(tile, split, size);
    for (int64_t i = 0; i < tile->count * test.rows && !report_failed(); i++)
        expect_result(&test, (int)(i / test.rows), i % test.rows);
}

const check_kernel check_prepared[] = {
    {"matmul.prepared", NARROW, 340, trial_prepared, NULL},
    {"matmul.split", NARROW, 340, trial_split, NULL},
    {0},
};

/* The kernels for prepared blocks. The trials read random bytes by the description in
 * kernels/matmul/blocks.h. */
#include <math.h>
#include <string.h>

#include "harness.h"

enum { HEAD = 2 * RDL_PANEL_ROWS, LINE = 4 * RDL_PANEL_ROWS };

typedef struct block_case {
    rdl_block_format format;
    rdl_block_panels panels;
    int64_t columns, size; /* Of a block. */
    int64_t heads, inner,
        codes; /* Its bytes of float16s and of inner scales, and the first after. */
    int64_t panel_size;
    int origin;
    bool extreme;
} block_case;

static block_case *draw_case(int64_t most_panels) {
#define SHAPE(bits, group, inner_bits, offsets, table) {bits, group, inner_bits, offsets, table},
    static const rdl_block_shape shapes[] = {RDL_BLOCK_SHAPES(SHAPE)};
    static block_case test;
    const rdl_block_shape shape = test.format.shape =
        shapes[draw_between(0, sizeof shapes / sizeof *shapes - 1)];
    test.extreme = draw_one_in(3);
    for (int i = 0; i < 16; i++)
        test.format.table[i] = test.extreme ? 255 : (uint8_t)draw_bits(8);
    test.origin = shape.table ? 128 : shape.offsets ? 0 : 1 << (shape.bits - 1);
    test.columns = shape.inner_bits ? 256 : 32;
    test.heads = shape.offsets ? 2 * HEAD : HEAD;
    test.inner = shape.inner_bits ? test.columns / shape.group * RDL_PANEL_ROWS : 0;
    test.codes = test.heads + test.inner * (shape.offsets && shape.inner_bits > 4 ? 2 : 1);
    test.size = test.codes + test.columns / 32 * shape.bits * LINE;
    test.panels = (rdl_block_panels){&test.format, NULL, draw_between(1, (int)most_panels),
                                     32 * (int64_t)draw_between(1, shape.inner_bits ? 17 : 5)};
    const int64_t segments = test.panels.columns / 32,
                  blocks = (test.panels.columns - 1) / test.columns + 1;
    test.panel_size = blocks * test.codes + segments * shape.bits * LINE;
    const int64_t size = test.panels.count * test.panel_size;
    uint8_t *bytes = buffer_new("blocks", BUFFER_UNALIGNED, NULL, size, 1);
    for (int64_t i = 0; i < size; i++) {
        const int64_t place = i % test.panel_size % test.size;
        const int bits = place < test.heads || shape.inner_bits <= 4 ? 8 : shape.inner_bits;
        bytes[i] = place < test.codes ? (uint8_t)draw_bits(bits)
                   : test.extreme     ? 255
                                      : (uint8_t)draw_bits(8);
        if (place < test.heads && !draw_one_in(50)) bytes[i] &= 0xBF; /* Finite. */
    }
    test.panels.bytes = buffer_freeze(bytes);
    report_describe(", %d bits in groups of %d, inner bits %d, offsets %d, table %d", shape.bits,
                    shape.group, shape.inner_bits, shape.offsets, shape.table);
    return &test;
}

static const uint8_t *block_at(const block_case *test, int64_t row, int64_t column) {
    return test->panels.bytes + row / RDL_PANEL_ROWS * test->panel_size +
           column / test->columns * test->size;
}

/* The scale, or else the offset. */
static float factor_at(const block_case *test, int64_t row, int64_t column, bool offset) {
    const rdl_block_shape shape = test->format.shape;
    const uint8_t *block = block_at(test, row, column);
    const int64_t lane = row % RDL_PANEL_ROWS;
    const float head =
        (float)reference_value(RDL_FLOAT16, buffer_entry(block, offset * RDL_PANEL_ROWS + lane, 2));
    if (!shape.inner_bits) return head;
    const uint8_t *inner =
        block + test->heads + column % test->columns / shape.group * RDL_PANEL_ROWS + lane;
    if (!shape.offsets) return head * (float)(*inner - (1 << (shape.inner_bits - 1)));
    if (shape.inner_bits == 4) return head * (float)(offset ? *inner / 16 : *inner % 16);
    return head * (float)inner[offset * test->inner];
}

static int unsigned_code_at(const block_case *test, int64_t row, int64_t column) {
    const int bits = test->format.shape.bits;
    const uint8_t *first = block_at(test, row, column) + test->codes +
                           column % test->columns / 32 * bits * LINE + row % RDL_PANEL_ROWS * 4 +
                           column % 4;
    uint64_t number = 0;
    for (int64_t line = 0; line < bits; line++)
        number |= (uint64_t)first[line * LINE] << 8 * line;
    const int code = (int)(number >> column % 32 / 4 * bits & ((1U << bits) - 1));
    return test->format.shape.table ? test->format.table[code] : code;
}

static void draw_token(const block_case *test, rdl_block_token *token) {
    const rdl_block_shape shape = test->format.shape;
    const int end = draw_one_in(2) ? -128 : 127;
    int sums[2] = {0};
    for (int i = 0; i < 32; i++) {
        token->values[i] = (int8_t)(test->extreme ? end : draw_between(-128, 127));
        sums[i / shape.group] += token->values[i];
    }
    for (int g = 0; g < 2; g++) {
        if (shape.offsets) token->negated_sums[g] = (float)-sums[g];
        if (!shape.offsets) token->starts[g] = -test->origin * sums[g];
    }
    token->scale = (float)ldexp(draw_fraction() - 0.5, draw_between(-8, 8));
}

static float expected_result(const block_case *test, const rdl_block_tile *tile, int64_t t,
                             int64_t row) {
    const rdl_block_shape shape = test->format.shape;
    float total = 0;
    for (int64_t start = 0; start < test->panels.columns; start += 32) {
        const rdl_block_token *token = &tile->tokens[start / 32 * tile->count + t];
        float term = 0;
        for (int64_t first = start; first < start + 32; first += shape.group) {
            int products = 0, sum = 0;
            for (int64_t k = first; k < first + shape.group; k++) {
                products += (unsigned_code_at(test, row, k) - test->origin) * token->values[k % 32];
                sum += token->values[k % 32];
            }
            term = fmaf((float)products, factor_at(test, row, first, false), term);
            if (shape.offsets) term = fmaf((float)-sum, factor_at(test, row, first, true), term);
        }
        total += term * token->scale;
    }
    return total;
}

static void trial_multiply(const check_target *target, int64_t count) {
    const block_case *test = draw_case(2);
    const int64_t rows = test->panels.count * RDL_PANEL_ROWS;
    rdl_block_tile tile = {.count = count % 16 == 15 ? RDL_BLOCK_TOKENS : 1 + count % 3,
                           .result_stride = rows + draw_between(0, 3)};
    const int64_t records = tile.count * test->panels.columns / 32;
    rdl_block_token *tokens =
        buffer_new("tokens", BUFFER_ALIGNED, NULL, records * (int64_t)sizeof *tokens / 4, 4);
    for (int64_t i = 0; i < records; i++)
        draw_token(test, &tokens[i]);
    tile.tokens = buffer_freeze(tokens);
    tile.results = buffer_of_rows("results", tile.count, rows, tile.result_stride, 4);

    target->matmul->blocks(&test->panels, &tile);
    for (int64_t i = 0; i < tile.count * rows && !report_failed(); i++) {
        expect_real("results", i, tile.results[i / rows * tile.result_stride + i % rows],
                    expected_result(test, &tile, i / rows, i % rows));
    }
}

static void trial_expand(const check_target *target, int64_t count) {
    (void)count;
    const block_case *test = draw_case(1);
    const rdl_block_shape shape = test->format.shape;
    const int64_t values = test->panels.columns * RDL_PANEL_ROWS;
    const rdl_expanded_panel out = {
        buffer_new("cells", BUFFER_UNALIGNED, NULL, values, 1),
        buffer_new("scales", BUFFER_ALIGNED, NULL, values / shape.group, 4),
        buffer_new("addends", BUFFER_ALIGNED, NULL, values / shape.group, 4)};

    target->matmul->expand_blocks(&test->panels, &out);
    for (int64_t i = 0; i < values && !report_failed(); i++) {
        const int64_t row = i % LINE / 4, column = i / LINE * 4 + i % 4;
        expect_bits("cells", i, out.cells[i], (uint64_t)unsigned_code_at(test, row, column));
        if (column % shape.group != 0) continue;
        const int64_t entry = column / shape.group * RDL_PANEL_ROWS + row;
        const float scale = factor_at(test, row, column, false);
        expect_real("scales", entry, out.scales[entry], scale);
        expect_real(
            "addends", entry, out.addends[entry],
            -(shape.offsets ? factor_at(test, row, column, true) : scale * (float)test->origin));
    }
}

const check_kernel check_blocks[] = {
    {"matmul.blocks", NARROW, 160, trial_multiply, NULL},
    {"matmul.expand_blocks", NARROW, 80, trial_expand, NULL},
    {0},
};

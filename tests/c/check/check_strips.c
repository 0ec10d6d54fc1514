/* The kernels of float matmuls. The trial lays out weights and tokens by the descriptions in
 * storage/panels.h and kernels/matmul/strips.h. */
#include <math.h>
#include <string.h>

#include "harness.h"
#include "kernels/matmul/strips.h"

enum { MOST_ROWS = 64, MOST_DEPTH = 96, MOST_GROUPS = MOST_DEPTH / 16, MOST_TOKENS = 14 };

/* A strip and its tokens as plain numbers. */
typedef struct strip_case {
    const rdl_strip_kernels *kernels;
    rdl_row_format format;
    rdl_strip strip;
    rdl_strip_tokens tokens;
    int64_t token_stride;
    float elements[MOST_ROWS][MOST_DEPTH]; /* Less their zero points. */
    float scales[MOST_ROWS][MOST_GROUPS], zeros[MOST_ROWS][MOST_GROUPS];
    float values[MOST_TOKENS][MOST_DEPTH], before[MOST_TOKENS][MOST_ROWS];
} strip_case;

static float draw_float(void) { return (float)ldexp(2 * draw_fraction() - 1, draw_between(-4, 4)); }

static int64_t group_of(const rdl_strip *strip, int64_t column) {
    return column < strip->left ? 0 : 1 + (column - strip->left) / strip->length;
}

static void draw_format(strip_case *test) {
    static const char *const floats[] = {"e4m3", "e5m2", "e3m4", "float:exp=2,man=5,bias=-1"};
    rdl_row_format *format = &test->format;
    *format = (rdl_row_format){.form = (rdl_row_form)draw_between(0, RDL_FORM_FLOAT8)};
    if (test->kernels->value_size == 4 && draw_one_in(4)) format->form = RDL_FORM_EXPANDED;
    if (format->form == RDL_FORM_FLOAT8)
        format->element = &scheme_named(floats[draw_between(0, 3)])->cast.element;
    if (format->form == RDL_FORM_BYTES) {
        format->origin = draw_one_in(2) ? 128 : draw_between(0, 127);
        format->flip = draw_one_in(2) ? (uint8_t)format->origin : 0;
    }
    const bool whole = test->kernels->value_size == 2 || draw_one_in(2);
    for (int code = 0; code < 16; code++)
        format->values[code] = whole ? (float)draw_between(-31, 31) : draw_float();
    test->strip.prepared = draw_one_in(2);
    format->high_first = !test->strip.prepared && draw_one_in(2);
}

static void draw_scales(strip_case *test) {
    rdl_strip *strip = &test->strip;
    const int64_t rows = test->kernels->rows, groups = group_of(strip, strip->depth - 1) + 1;
    strip->scales_apart = groups * RDL_PANEL_ROWS;
    float *scales = buffer_new("scales", BUFFER_ALIGNED, NULL, rows * groups, 4);
    float *zeros = buffer_new("zeros", BUFFER_ALIGNED, NULL, rows * groups, 4);
    const bool has_zeros = test->format.form == RDL_FORM_EXPANDED ||
                           (test->format.form != RDL_FORM_FLOAT8 && draw_one_in(3));
    for (int64_t i = 0; i < rows * groups; i++) {
        const int64_t row = i / strip->scales_apart * RDL_PANEL_ROWS + i % RDL_PANEL_ROWS;
        const int64_t group = i / RDL_PANEL_ROWS % groups;
        scales[i] = test->scales[row][group] =
            draw_one_in(100) ? (float)reference_value(RDL_FLOAT32, draw_hostile(RDL_FLOAT32))
                             : draw_float();
        zeros[i] = test->zeros[row][group] = has_zeros ? (float)draw_between(0, 15) : 0;
    }
    strip->scales = buffer_freeze(scales);
    strip->zeros = has_zeros ? buffer_freeze(zeros) : NULL;
}

/* Of column `k` of a cell. */
static float element_of(const strip_case *test, const uint8_t *cell, int64_t k) {
    const rdl_row_format *format = &test->format;
    if (format->form == RDL_FORM_FLOAT8) return (float)reference_decode(format->element, cell[k]);
    if (format->form == RDL_FORM_EXPANDED) return cell[k];
    if (format->form == RDL_FORM_BYTES) return (float)((cell[k] ^ format->flip) - format->origin);
    const bool high = test->strip.prepared ? k >= 4 : (k % 2 == 0) == format->high_first;
    const uint8_t byte = cell[test->strip.prepared ? k % 4 : k / 2];
    return format->values[high ? byte / 16 : byte % 16];
}

static void draw_cells(strip_case *test, int64_t columns) {
    rdl_strip *strip = &test->strip;
    const int64_t rows = test->kernels->rows, words = (strip->depth + columns - 1) / columns;
    const bool finite = test->format.form == RDL_FORM_FLOAT8 && !draw_one_in(4);
    strip->cells_apart = words * RDL_PANEL_LINE;
    uint8_t *cells = buffer_new("cells", BUFFER_UNALIGNED, NULL, rows * words, 4);
    for (int64_t i = 0; i < 4 * rows * words; i++) {
        do {
            cells[i] = (uint8_t)draw_bits(8);
        } while (finite && !isfinite(element_of(test, cells + i, 0)));
    }
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *first =
            cells + row / RDL_PANEL_ROWS * strip->cells_apart + row % RDL_PANEL_ROWS * 4;
        for (int64_t k = 0; k < strip->depth; k++) {
            test->elements[row][k] =
                element_of(test, first + k / columns * RDL_PANEL_LINE, k % columns) -
                (test->format.form == RDL_FORM_EXPANDED ? 0 : test->zeros[row][group_of(strip, k)]);
        }
    }
    strip->cells = buffer_freeze(cells);
}

static void draw_tokens(strip_case *test) {
    rdl_strip_tokens *tokens = &test->tokens;
    const int64_t size = test->kernels->value_size, rows = test->kernels->rows,
                  depth = test->strip.depth;
    const rdl_dtype dtype = size == 2 ? RDL_BFLOAT16 : RDL_FLOAT32;
    char *values = buffer_new("values", BUFFER_ALIGNED, NULL,
                              ((tokens->count - 1) * test->token_stride + depth * size) / 4, 4);
    tokens->sum_stride = rows + draw_between(0, 3);
    tokens->sums = buffer_of_rows("sums", tokens->count, rows, tokens->sum_stride, 4);
    for (int64_t token = 0; token < tokens->count; token++) {
        for (int64_t k = 0; k < depth; k++) {
            const uint64_t bits = reference_bits(dtype, draw_float());
            test->values[token][k] = (float)reference_value(dtype, bits);
            memcpy(values + token * test->token_stride + k * size, &bits, (size_t)size);
        }
        for (int64_t row = 0; row < rows; row++)
            tokens->sums[token * tokens->sum_stride + row] = test->before[token][row] =
                draw_float();
    }
    tokens->values = buffer_freeze(values);
}

static float expected_sum(const strip_case *test, int64_t token, int64_t row) {
    const rdl_strip *strip = &test->strip;
    float total = test->before[token][row], sum = 0;
    for (int64_t k = 0; k < strip->depth; k++) {
        const int64_t group = group_of(strip, k);
        const float scale = test->scales[row][group];
        if (test->kernels->value_size == 4) {
            const float weight = test->format.form == RDL_FORM_EXPANDED
                                     ? fmaf(test->elements[row][k], scale, test->zeros[row][group])
                                     : test->elements[row][k] * scale;
            total = fmaf(weight, test->values[token][k], total);
            continue;
        }
        /* The instruction takes the second of each pair first. */
        sum = fmaf(test->elements[row][k ^ 1], test->values[token][k ^ 1], sum);
        if (k + 1 < strip->depth && group_of(strip, k + 1) == group) continue;
        total = fmaf(sum, scale, total);
        sum = 0;
    }
    return total;
}

static void trial_strips(const check_target *target, int64_t count) {
    static strip_case test;
    static _Alignas(64) char decoded[64 << 10];
    const rdl_strip_kernels *kernels = test.kernels =
        target->bfloat16 && draw_one_in(2) ? target->bfloat16 : target->floats;
    const bool fused = kernels->fused && draw_one_in(2);
    rdl_strip *strip = &test.strip;
    *strip = (rdl_strip){.format = &test.format, .length = INT64_C(16) * draw_between(1, 4)};
    strip->left = INT64_C(16) * draw_between(1, (int)strip->length / 16);
    draw_format(&test);
    const int64_t columns = test.format.form == RDL_FORM_NIBBLES ? 8 : 4;
    const int64_t unit = kernels->value_size == 2 ? 16 : fused ? columns : 1;
    strip->depth = (count % MOST_DEPTH / unit + 1) * unit;
    test.tokens.count = draw_between(1, fused ? RDL_FUSED_TOKENS : MOST_TOKENS);
    test.token_stride =
        fused ? 4 * strip->depth : kernels->depth * kernels->value_size + RDL_TOKEN_GAP;
    report_describe(", form %d, %d tokens of %d bytes a value, depth %d%s", test.format.form,
                    (int)test.tokens.count, kernels->value_size, (int)strip->depth,
                    fused ? ", fused" : "");
    draw_scales(&test);
    draw_cells(&test, columns);
    draw_tokens(&test);

    if (fused) {
        kernels->fused(strip, &test.tokens, test.token_stride);
    } else if ((size_t)kernels->rows * (size_t)(kernels->depth * kernels->value_size) >
               sizeof decoded) {
        report_failure("a decoded strip does not fit the trial's buffer");
    } else {
        kernels->decode(strip, decoded);
        kernels->multiply(strip, decoded, &test.tokens);
    }
    for (int64_t i = 0; i < test.tokens.count * kernels->rows && !report_failed(); i++) {
        const int64_t token = i / kernels->rows, row = i % kernels->rows;
        expect_real("sums", i, test.tokens.sums[token * test.tokens.sum_stride + row],
                    expected_sum(&test, token, row));
    }
}

const check_kernel check_strips[] = {
    {"matmul.strips", NARROW, 340, trial_strips, NULL},
    {0},
};

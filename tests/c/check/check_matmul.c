#include <math.h>
#include <string.h>

#include "harness.h"

enum { MOST_BYTES = 60000 }; /* In one buffer. */

static int64_t round_up(int64_t x, int64_t unit) { return (x + unit - 1) / unit * unit; }

static float draw_float(void) { return (float)ldexp(2 * draw_fraction() - 1, draw_between(-4, 4)); }

static float draw_any_float(void) {
    return draw_one_in(16) ? (float)reference_value(RDL_FLOAT32, draw_hostile(RDL_FLOAT32))
                           : draw_float();
}

static float draw_segment_sum(void) { return (float)draw_between(-128 * 32, 127 * 32); }

static float *new_floats(const char *name, int64_t count, float (*draw)(void)) {
    float *values = buffer_new(name, BUFFER_PADDED, NULL, count, 4);
    for (int64_t i = 0; i < count; i++)
        values[i] = draw();
    return buffer_freeze(values);
}

/* The ends of the range are where 16-bit sums would saturate. */
static int draw_integer(bool extreme, int low, int high) {
    return !extreme ? draw_between(low, high) : draw_one_in(2) ? low : high;
}

static void expect_sum(rdl_matmul_kind kind, int64_t index, uint32_t actual, uint32_t expected) {
    if (kind == RDL_MATMUL_INTEGERS) {
        expect_bits("sums", index, actual, expected);
    } else {
        expect_real("sums", index, reference_value(RDL_FLOAT32, actual),
                    reference_value(RDL_FLOAT32, expected));
    }
}

/* What a trial needs of its weights. */
typedef struct weight_needs {
    bool integers; /* NIBBLES or BYTES. */
    bool segments; /* No scale is shared by fewer values than a segment has. */
    bool small;    /* Floats so small and coarse that their sums are exact in any order. */
} weight_needs;

static void draw_format(weight_needs needs, rdl_row_format *format) {
    static const char *const floats[] = {"e4m3", "e5m2", "e3m4", "float:exp=2,man=5,bias=-1"};
    *format = (rdl_row_format){
        .form = (rdl_row_form)draw_between(0, needs.integers ? RDL_FORM_BYTES : RDL_FORM_FLOATS)};
    if (format->form == RDL_FORM_FLOAT8)
        format->element = &scheme_named(floats[draw_between(0, 3)])->cast.element;
    if (format->form == RDL_FORM_BYTES && draw_one_in(2))
        format->origin = format->flip = (uint8_t)(draw_one_in(2) ? 128 : 1 << draw_between(1, 6));
    if (format->form != RDL_FORM_NIBBLES) return;
    const bool whole = needs.small || draw_one_in(2), extreme = draw_one_in(4);
    format->origin = draw_between(0, 31);
    format->high_first = draw_one_in(2);
    for (int code = 0; code < 16; code++) {
        format->values[code] = whole ? (float)draw_between(-31, 31) : draw_float();
        format->unsigned_codes[code] = (uint8_t)draw_integer(extreme, 0, 63);
    }
}

static uint8_t draw_small_float8(const rdl_element *element, bool special) {
    for (;;) {
        const uint64_t code = draw_bits(8);
        const double value = reference_decode(element, code);
        if (isfinite(value) ? fabs(value) <= 8 && fmod(value, 0x1p-5) == 0 : special)
            return (uint8_t)code;
    }
}

static int64_t bytes_of(rdl_row_form form, int64_t values) {
    return form == RDL_FORM_NIBBLES  ? (values + 1) / 2
           : form == RDL_FORM_FLOATS ? 4 * values
                                     : values;
}

static void fill_row(const rdl_row_format *format, bool small, int64_t depth, uint8_t *codes) {
    const bool extreme = draw_one_in(4), special = draw_one_in(8);
    if (format->form == RDL_FORM_FLOATS) {
        for (int64_t i = 0; i < depth; i++)
            memcpy(codes + 4 * i, &(float){small ? (float)draw_between(-99, 99) : draw_any_float()},
                   4);
        return;
    }
    for (int64_t i = 0; i < bytes_of(format->form, depth); i++) {
        codes[i] = small && format->form == RDL_FORM_FLOAT8
                       ? draw_small_float8(format->element, special)
                       : (uint8_t)(draw_integer(extreme, 0, 255) ^ format->flip);
    }
}

static float draw_small_scale(void) { return (float)draw_between(1, 2); }
static float draw_zero_point(void) { return (float)draw_between(0, 15); }

/* Whatever follows a row, and its scales, is garbage or the next row's. */
static rdl_rows draw_rows(weight_needs needs, int most_rows, int64_t depth) {
    static rdl_row_format format;
    draw_format(needs, &format);
    rdl_rows rows = {&format, .depth = depth};
    const int64_t readable = bytes_of(format.form, round_up(depth, RDL_ROW_GRAIN));
    rows.stride = bytes_of(format.form, depth) + (draw_one_in(2) ? 0 : draw_between(1, 9));
    rows.count = rdl_min(draw_between(1, most_rows), 1 + (MOST_BYTES - readable) / rows.stride);
    uint8_t *codes =
        buffer_new("codes", BUFFER_UNALIGNED, NULL, (rows.count - 1) * rows.stride + readable, 1);
    for (int64_t row = 0; row < rows.count; row++)
        fill_row(&format, needs.small, depth, codes + row * rows.stride);
    rows.codes = buffer_freeze(codes);

    rows.shift = draw_one_in(4) ? RDL_ONE_SCALE : draw_between(needs.segments ? 5 : 4, 10);
    const int64_t per_row = ((depth - 1) >> rows.shift) + 1;
    rows.scale_stride = draw_one_in(4) ? 0 : per_row;
    const int64_t entries = (rows.count - 1) * rows.scale_stride + per_row;
    rows.scales = new_floats("scales", entries, needs.small ? draw_small_scale : draw_float);
    if (format.form <= RDL_FORM_BYTES && draw_one_in(2))
        rows.zeros = new_floats("zeros", entries, draw_zero_point);
    report_describe(", %d rows of %d, form %d, shift %d%s%s", (int)rows.count, (int)depth,
                    format.form, rows.shift, rows.zeros ? ", zero points" : "",
                    format.high_first ? ", high nibble first" : "");
    return rows;
}

/* Small counts in turn, or times a factor that takes them past a vector of nibbles or segments. */
static int64_t draw_depth(int64_t count) {
    return rdl_min(1 + count * (draw_one_in(3) ? draw_between(2, 16) : 1), MAX_COUNT);
}

static int64_t draw_column(const rdl_rows *rows, int unit) {
    return draw_one_in(2) ? 0 : (int64_t)unit * draw_between(0, (int)(rows->depth - 1) / unit);
}

static void trial_widen(const check_target *target, int64_t count) {
    static const int types[] = {RDL_FLOAT32, RDL_FLOAT16, RDL_BFLOAT16, RDL_EXPONENT_BYTES};
    static uint64_t values[MAX_COUNT];
    const int type = types[draw_between(0, 3)];
    const bool exponents = type == RDL_EXPONENT_BYTES;
    const float factor = draw_one_in(2) ? 1 : draw_float();
    for (int64_t i = 0; i < count; i++)
        values[i] = exponents ? draw_bits(8) : draw_hostile((rdl_dtype)type);
    void *given = buffer_new("values", BUFFER_UNALIGNED, values, count,
                             exponents ? 1 : rdl_dtype_size((rdl_dtype)type));
    float *out = buffer_new("out", BUFFER_PADDED, NULL, count, 4);
    report_describe(", type %d", type);

    target->matmul->widen(buffer_freeze(given), type, count, factor, out);
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const double value = !exponents         ? reference_value((rdl_dtype)type, values[i])
                             : values[i] == 255 ? NAN
                                                : ldexp(1, (int)values[i] - 127);
        expect_real("out", i, out[i], (float)value * factor);
    }
}

static void trial_narrow(const check_target *target, int64_t count) {
    const rdl_dtype dtype = draw_one_in(2) ? RDL_FLOAT16 : RDL_BFLOAT16;
    float *values = buffer_new("values", BUFFER_PADDED, NULL, count, 4);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = draw_bits(16);
        const double tie = (reference_value(dtype, bits) + reference_value(dtype, bits ^ 1)) / 2;
        const bool near_tie = isfinite(tie) && draw_one_in(2);
        values[i] = (float)reference_value(RDL_FLOAT32, near_tie ? draw_near(RDL_FLOAT32, tie)
                                                                 : draw_hostile(RDL_FLOAT32));
    }
    void *out = buffer_new("out", BUFFER_PADDED, NULL, count, 2);
    report_describe(", %s", dtype_name(dtype));

    target->matmul->narrow(buffer_freeze(values), count, dtype, out);
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        expect_real("out", i, buffer_real(out, i, dtype),
                    reference_value(dtype, reference_bits(dtype, values[i])));
    }
}

static void trial_transpose(const check_target *target, int64_t count) {
    const int64_t lanes = target->matmul->lanes, rows = 1 + count % 40;
    const int64_t columns = draw_between(1, 40);
    const int64_t height = round_up(rows, lanes), width = round_up(columns, lanes);
    const int64_t from = width + draw_between(0, 3), to = height + draw_between(0, 3);
    uint32_t *source = buffer_new("source", BUFFER_ALIGNED, NULL, (height - 1) * from + width, 4);
    for (int64_t i = 0; i < (height - 1) * from + width; i++)
        source[i] = (uint32_t)draw_bits(32);
    uint32_t *out = buffer_of_rows("target", width, height, to, 4);

    target->matmul->transpose(buffer_freeze(source), 4 * from, rows, columns, out, 4 * to);
    for (int64_t i = 0; i < rows * columns && !report_failed(); i++) {
        const int64_t row = i / columns, column = i % columns;
        expect_bits("target", i, out[column * to + row], source[row * from + column]);
    }
}

static void trial_pack_floats(const check_target *target, int64_t count) {
    const rdl_rows rows = draw_rows((weight_needs){0}, 4, draw_depth(count));
    const int64_t column = draw_column(&rows, 64), values = rows.depth - column;
    const int64_t width = round_up(values, 64), stride = width + draw_between(0, 3);
    float *out = buffer_of_rows("out", rows.count, width, stride, 4);

    target->matmul->pack_floats(&rows, column, width, out, 4 * stride);
    for (int64_t i = 0; i < rows.count * values && !report_failed(); i++) {
        const int64_t row = i / values, k = i % values;
        expect_real("out", i, out[row * stride + k], reference_weight(&rows, row, column + k));
    }
}

static void trial_pack_integers(const check_target *target, int64_t count) {
    const rdl_rows rows = draw_rows((weight_needs){.integers = true}, 4, draw_depth(count));
    const int size = draw_one_in(2) ? 1 : target->matmul->integer_size;
    const int offset = draw_one_in(2) ? target->matmul->bias : draw_between(0, 128);
    /* A convolution takes any columns of BYTES. */
    const bool ragged = rows.format->form == RDL_FORM_BYTES && rows.depth < 400 && draw_one_in(2);
    const int64_t column = draw_column(&rows, ragged ? 1 : 64), values = rows.depth - column;
    const int64_t width = round_up(values, 64), stride = width + draw_between(0, 3);
    void *out = buffer_of_rows("out", rows.count, width, stride, size);

    target->matmul->pack_integers(&rows, column, ragged ? values : width, offset, size, out,
                                  size * stride);
    for (int64_t i = 0; i < rows.count * values && !report_failed(); i++) {
        const int64_t row = i / values, k = i % values;
        const int expected = reference_unsigned_code(&rows, row, column + k) - offset;
        expect_bits("out", i, buffer_entry(out, row * stride + k, size),
                    size == 1 ? (uint8_t)expected : (uint16_t)expected);
    }
}

static rdl_gemm_row *new_block(int64_t rows) {
    return buffer_new("block", BUFFER_ALIGNED, NULL, rows * (int64_t)sizeof(rdl_gemm_row) / 64, 64);
}

static void trial_pack_scales(const check_target *target, int64_t count) {
    static rdl_gemm_row before[3];
    const rdl_rows rows = draw_rows((weight_needs){true, true, false}, 3, draw_depth(count));
    const int64_t column = draw_column(&rows, RDL_ROW_GRAIN), values = rows.depth - column;
    rdl_gemm_row *block = new_block(rows.count);
    memcpy(before, block, (size_t)rows.count * sizeof *block);

    target->matmul->pack_scales(&rows, column, round_up(values, 64), block);
    for (int64_t row = 0; row < rows.count; row++) {
        if (memcmp(block[row].bytes, before[row].bytes, RDL_GEMM_BYTES) != 0)
            report_failure("the codes of row %d were overwritten", (int)row);
        for (int64_t i = 0, k = column; k < rows.depth && !report_failed(); i++, k += RDL_SEGMENT) {
            expect_real("scales", i, block[row].scales[i], reference_weight_scale(&rows, row, k));
            expect_real("zeros", i, block[row].zeros[i],
                        reference_zero_code(&rows, row, k) - target->matmul->bias);
        }
    }
}

static void trial_sum_segments(const check_target *target, int64_t count) {
    const int64_t values = (1 + count % 3) * RDL_ROW_GRAIN;
    const bool extreme = draw_one_in(2);
    int8_t *given = buffer_new("values", BUFFER_UNALIGNED, NULL, values, 1);
    for (int64_t i = 0; i < values; i++)
        given[i] = (int8_t)draw_integer(extreme, -128, 127);
    float *out = buffer_new("out", BUFFER_ALIGNED, NULL, values / RDL_SEGMENT, 4);

    target->matmul->sum_segments(buffer_freeze(given), values, out);
    for (int64_t i = 0; i < values / RDL_SEGMENT && !report_failed(); i++) {
        int sum = 0;
        for (int64_t k = 0; k < RDL_SEGMENT; k++)
            sum += given[i * RDL_SEGMENT + k];
        expect_real("out", i, out[i], sum);
    }
}

/* `bytes` of floats, or of integers from `low` to `low + 255`. */
static void fill_operand(rdl_matmul_kind kind, int size, int low, int64_t bytes, void *out) {
    const bool extreme = draw_one_in(4);
    if (kind == RDL_MATMUL_FLOATS) size = 4;
    for (char *at = out; at < (char *)out + bytes; at += size) {
        if (size == 4) memcpy(at, &(float){draw_float()}, 4);
        if (size < 4) memcpy(at, &(int){draw_integer(extreme, low, low + 255)}, (size_t)size);
    }
}

static void draw_gemm_operands(const rdl_matmul_kernels *kernels, int64_t segments,
                               rdl_gemm *gemm) {
    const int64_t vector = 4 * (int64_t)kernels->lanes;
    rdl_gemm_row *block = new_block(round_up(gemm->rows, RDL_TILE_ROWS));
    for (rdl_gemm_row *row = block; row < block + gemm->rows; row++) {
        fill_operand(gemm->kind, kernels->integer_size, -kernels->bias, 4 * gemm->steps,
                     row->bytes);
        for (int64_t i = 0; i < segments; i++) {
            row->scales[i] = draw_float();
            row->zeros[i] = (float)(draw_between(0, 255) - kernels->bias);
        }
    }
    gemm->block = buffer_freeze(block);
    gemm->panel_stride = (gemm->steps + draw_between(0, 1)) * vector;
    gemm->panel_count = rdl_min(gemm->panel_count, MOST_BYTES / gemm->panel_stride);
    const int64_t last = (gemm->panel_count - 1) * gemm->panel_stride;
    char *panels = buffer_new("panels", BUFFER_UNALIGNED, NULL, last + gemm->steps * vector, 1);
    fill_operand(gemm->kind, kernels->integer_size, -128, last + gemm->steps * vector, panels);
    gemm->panels = buffer_freeze(panels);
    if (segments == 0) return;
    const int64_t floats = (last + segments * vector) / 4;
    gemm->segment_sums = (char *)new_floats("segment_sums", floats, draw_segment_sum);
    gemm->segment_scales = (char *)new_floats("segment_scales", floats, draw_float);
}

static void trial_gemm(const check_target *target, int64_t count) {
    static uint32_t before[MOST_BYTES / 4];
    const rdl_matmul_kernels *kernels = target->matmul;
    rdl_gemm gemm = {(rdl_matmul_kind)draw_between(RDL_MATMUL_INTEGERS, RDL_MATMUL_SEGMENTS),
                     .steps = draw_one_in(50) ? RDL_GEMM_BYTES / 4 : 1 + count % 40};
    gemm.rows = draw_between(1, 2 * RDL_TILE_ROWS);
    gemm.panel_count = draw_between(1, draw_one_in(3) ? 9 : 3);
    gemm.first = draw_one_in(2);
    const int64_t segment_steps = RDL_SEGMENT * kernels->integer_size / 4;
    const bool in_segments = gemm.kind == RDL_MATMUL_SEGMENTS;
    if (in_segments) gemm.steps = round_up(gemm.steps, segment_steps);
    draw_gemm_operands(kernels, in_segments ? gemm.steps / segment_steps : 0, &gemm);
    const int64_t columns = gemm.panel_count * kernels->lanes;
    gemm.sum_stride = columns + draw_between(0, 3);
    gemm.sums =
        buffer_of_rows("sums", round_up(gemm.rows, RDL_TILE_ROWS), columns, gemm.sum_stride, 4);
    for (int64_t row = 0; row < gemm.rows; row++) {
        uint32_t *sums = gemm.sums + row * gemm.sum_stride;
        fill_operand(RDL_MATMUL_FLOATS, 4, 0, 4 * columns, sums);
        memcpy(before + row * columns, sums, 4 * (size_t)columns);
    }
    report_describe(", kind %d, %d rows, %d panels, %d steps", gemm.kind, (int)gemm.rows,
                    (int)gemm.panel_count, (int)gemm.steps);

    kernels->gemm(&gemm);
    for (int64_t i = 0; i < gemm.rows * columns && !report_failed(); i++) {
        const int64_t row = i / columns, column = i % columns;
        expect_sum(gemm.kind, i, gemm.sums[row * gemm.sum_stride + column],
                   reference_gemm(kernels, &gemm, row, column, before[i]));
    }
}

static void trial_arrange(const check_target *target, int64_t count) {
    static uint64_t given[MAX_COUNT];
    const int size = draw_one_in(2) ? 1 : 4;
    const bool high_first = draw_one_in(2);
    const int64_t depth = draw_depth(count), padded = round_up(depth, RDL_ROW_GRAIN);
    for (int64_t i = 0; i < padded; i++)
        given[i] = i < depth ? draw_bits(8 * size) : 0;
    void *values = buffer_new("values", BUFFER_UNALIGNED, given, padded, size);

    target->matmul->arrange(values, depth, size, high_first);
    for (int64_t i = 0; i < padded && !report_failed(); i++) {
        const int64_t moved = reference_arranged(target->matmul->lanes, size, high_first, i);
        expect_bits("values", moved, buffer_entry(values, moved, size), given[i]);
    }
}

static void trial_gemv(const check_target *target, int64_t count) {
    static float plain[MAX_COUNT];
    const rdl_matmul_kernels *kernels = target->matmul;
    const rdl_matmul_kind kind =
        (rdl_matmul_kind)draw_between(RDL_MATMUL_FLOATS, RDL_MATMUL_SEGMENTS);
    const bool floats = kind == RDL_MATMUL_FLOATS, in_segments = kind == RDL_MATMUL_SEGMENTS;
    report_describe(", kind %d", kind);
    const rdl_rows rows = draw_rows((weight_needs){!floats, in_segments, floats},
                                    kernels->lanes + 3, draw_depth(count));
    const int size = floats ? 4 : 1;
    const int64_t padded = round_up(rows.depth, RDL_ROW_GRAIN);
    memset(plain, 0, sizeof plain);
    for (int64_t i = 0; floats && i < rows.depth; i++)
        plain[i] = (float)draw_between(-3, 3);
    if (!floats) fill_operand(kind, 1, -128, rows.depth, plain);
    char *values = buffer_new("x", BUFFER_ALIGNED, NULL, padded, size);
    const bool nibbles = rows.format->form == RDL_FORM_NIBBLES;
    for (int64_t i = 0; i < padded; i++) {
        const int64_t to =
            nibbles ? reference_arranged(kernels->lanes, size, rows.format->high_first, i) : i;
        memcpy(values + to * size, (char *)plain + i * size, (size_t)size);
    }
    rdl_gemv_input x = {.values = buffer_freeze(values)};
    if (in_segments) {
        const int64_t segments = round_up(rows.depth, RDL_SEGMENT) / RDL_SEGMENT;
        x.segment_sums = new_floats("segment_sums", segments, draw_segment_sum);
        x.segment_scales = new_floats("segment_scales", segments, draw_float);
        x.terms =
            buffer_new("terms", BUFFER_ALIGNED, NULL, padded / RDL_SEGMENT * RDL_MAX_LANES, 4);
    }
    uint32_t *sums = buffer_new("sums", BUFFER_PADDED, NULL, rows.count, 4);

    kernels->gemv(kind, &rows, &x, sums);
    x.values = plain;
    for (int64_t row = 0; row < rows.count && !report_failed(); row++)
        expect_sum(kind, row, sums[row], reference_gemv(kind, kernels->bias, &rows, row, &x));
}

static const uint32_t *new_words(const char *name, int64_t count, int most) {
    uint32_t *words = buffer_new(name, BUFFER_PADDED, NULL, count, 4);
    for (int64_t i = 0; i < count; i++)
        words[i] = (uint32_t)draw_between(-most, most);
    return buffer_freeze(words);
}

static void trial_finish(const check_target *target, int64_t count) {
    enum { ROWS = 3 };
    static uint32_t before[ROWS * MAX_COUNT];
    rdl_row_terms terms[ROWS];
    rdl_epilogue e = {
        .rows = draw_between(1, ROWS), .columns = count, .stride = count + RDL_PADDING};
    e.function = (rdl_activation_function)draw_between(RDL_FUNCTION_NONE, RDL_FUNCTION_RELU6);
    if (draw_one_in(2)) e.bias = new_floats("bias", count, draw_any_float);
    const int most = 1 << draw_between(2, 29);
    if (!draw_one_in(3)) {
        for (int row = 0; row < ROWS; row++) {
            terms[row].sum = draw_between(-most, most);
            terms[row].zero = draw_between(-128, 127);
            terms[row].scale = draw_float() / (float)most;
        }
        e.row_terms = terms;
        e.zeros = new_words("zeros", count, 128);
        if (draw_one_in(2)) e.centered_sums = new_words("centered_sums", count, most);
        if (!draw_one_in(4)) e.scales = new_floats("scales", count, draw_any_float);
    }
    e.sums = buffer_new("sums", BUFFER_ALIGNED, NULL, e.rows * e.stride, 4);
    for (int64_t i = 0; i < e.rows * count; i++) {
        before[i] = e.row_terms ? (uint32_t)draw_between(-most, most)
                                : (uint32_t)reference_bits(RDL_FLOAT32, draw_any_float());
        e.sums[i / count * e.stride + i % count] = before[i];
    }
    report_describe(", function %d%s", e.function, e.row_terms ? ", integers" : "");

    target->matmul->finish(&e);
    for (int64_t i = 0; i < e.rows * count && !report_failed(); i++) {
        const int64_t row = i / count, column = i % count;
        expect_bits("sums", i, e.sums[row * e.stride + column],
                    reference_finish(&e, row, column, before[i]));
    }
}

const check_kernel check_matmul[] = {
    {"matmul.widen", NARROW, 340, trial_widen, NULL},
    {"matmul.narrow", NARROW, 170, trial_narrow, NULL},
    {"matmul.transpose", NARROW, 85, trial_transpose, NULL},
    {"matmul.pack_floats", NARROW, 510, trial_pack_floats, NULL},
    {"matmul.pack_integers", NARROW, 340, trial_pack_integers, NULL},
    {"matmul.pack_scales", NARROW, 170, trial_pack_scales, NULL},
    {"matmul.sum_segments", NARROW, 20, trial_sum_segments, NULL},
    {"matmul.gemm", NARROW, 170, trial_gemm, NULL},
    {"matmul.arrange", NARROW, 85, trial_arrange, NULL},
    {"matmul.gemv", NARROW, 510, trial_gemv, NULL},
    {"matmul.finish", NARROW, 340, trial_finish, NULL},
    {0},
};

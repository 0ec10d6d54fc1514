#include "reference_matmul.h"

#include <math.h>
#include <string.h>

static float float_at(const void *array, int64_t index) {
    float value;
    memcpy(&value, (const char *)array + 4 * index, sizeof value);
    return value;
}

static uint32_t bits_of(float value) { return (uint32_t)reference_bits(RDL_FLOAT32, value); }

static int code_at(const rdl_rows *rows, int64_t row, int64_t column) {
    const uint8_t *codes = rows->codes + row * rows->stride;
    if (rows->format->form != RDL_FORM_NIBBLES) return codes[column];
    const bool high = (column % 2 == 0) == rows->format->high_first;
    return high ? codes[column / 2] / 16 : codes[column / 2] % 16;
}

static int64_t group_at(const rdl_rows *rows, int64_t row, int64_t column) {
    return row * rows->scale_stride + (column >> rows->shift);
}

static float zero_point_at(const rdl_rows *rows, int64_t row, int64_t column) {
    return rows->zeros ? rows->zeros[group_at(rows, row, column)] : 0;
}

float reference_weight_scale(const rdl_rows *rows, int64_t row, int64_t column) {
    return rows->scales[group_at(rows, row, column)];
}

int reference_unsigned_code(const rdl_rows *rows, int64_t row, int64_t column) {
    const rdl_row_format *format = rows->format;
    const int code = code_at(rows, row, column);
    return format->form == RDL_FORM_NIBBLES ? format->unsigned_codes[code] : code ^ format->flip;
}

int reference_zero_code(const rdl_rows *rows, int64_t row, int64_t column) {
    return rows->format->origin + (int)zero_point_at(rows, row, column);
}

float reference_weight(const rdl_rows *rows, int64_t row, int64_t column) {
    const rdl_row_format *format = rows->format;
    float element = 0;
    switch (format->form) {
    case RDL_FORM_EXPANDED: /* Rows never have it. */
    case RDL_FORM_FLOATS: return float_at(rows->codes + row * rows->stride, column);
    case RDL_FORM_NIBBLES:
        element = format->values[code_at(rows, row, column)] - zero_point_at(rows, row, column);
        break;
    case RDL_FORM_BYTES:
        element = (float)(reference_unsigned_code(rows, row, column) -
                          reference_zero_code(rows, row, column));
        break;
    case RDL_FORM_FLOAT8:
        element = (float)reference_decode(format->element, (uint64_t)code_at(rows, row, column));
        break;
    }
    return element * reference_weight_scale(rows, row, column);
}

static float segment_term(int64_t sum, float zero, float x_sum, float scale, float x_scale) {
    return (float)(sum - (int64_t)zero * (int64_t)x_sum) * scale * x_scale;
}

static int integer_at(const void *array, int64_t index, int size, bool is_signed) {
    const uint8_t *bytes = (const uint8_t *)array + index * size;
    if (size == 2) return (int16_t)(bytes[0] + 256 * bytes[1]);
    return is_signed && bytes[0] > 127 ? bytes[0] - 256 : bytes[0];
}

/* Word `step` of a row of the panels, or of the arrays that are laid out like them. */
static const char *panel_word(const rdl_matmul_kernels *layout, const rdl_gemm *gemm,
                              const char *panels, int64_t column, int64_t step) {
    const int64_t lanes = layout->lanes;
    return panels + column / lanes * gemm->panel_stride + 4 * (step * lanes + column % lanes);
}

static int64_t integer_steps(const rdl_matmul_kernels *layout, const rdl_gemm *gemm, int64_t row,
                             int64_t column, int64_t first, int64_t count) {
    const int size = layout->integer_size;
    int64_t sum = 0;
    for (int64_t step = first; step < first + count; step++) {
        const uint8_t *w = gemm->block[row].bytes + 4 * step;
        const char *x = panel_word(layout, gemm, gemm->panels, column, step);
        for (int i = 0; i < 4 / size; i++)
            sum +=
                (int64_t)integer_at(w, i, size, layout->bias != 0) * integer_at(x, i, size, true);
    }
    return sum;
}

uint32_t reference_gemm(const rdl_matmul_kernels *layout, const rdl_gemm *gemm, int64_t row,
                        int64_t column, uint32_t before) {
    if (gemm->first) before = 0;
    if (gemm->kind == RDL_MATMUL_INTEGERS)
        return before + (uint32_t)integer_steps(layout, gemm, row, column, 0, gemm->steps);
    const rdl_gemm_row *w = &gemm->block[row];
    float sum = float_at(&before, 0);
    const int64_t steps = RDL_SEGMENT * layout->integer_size / 4;
    for (int64_t i = 0; i < gemm->steps / steps; i++) {
        sum += segment_term(integer_steps(layout, gemm, row, column, i * steps, steps), w->zeros[i],
                            float_at(panel_word(layout, gemm, gemm->segment_sums, column, i), 0),
                            w->scales[i],
                            float_at(panel_word(layout, gemm, gemm->segment_scales, column, i), 0));
    }
    return bits_of(sum);
}

static int64_t integer_columns(int bias, const rdl_rows *rows, int64_t row, const int8_t *x,
                               int64_t first, int64_t count) {
    int64_t sum = 0;
    for (int64_t k = first; k < first + count && k < rows->depth; k++)
        sum += (int64_t)(reference_unsigned_code(rows, row, k) - bias) * x[k];
    return sum;
}

uint32_t reference_gemv(rdl_matmul_kind kind, int bias, const rdl_rows *rows, int64_t row,
                        const rdl_gemv_input *x) {
    if (kind == RDL_MATMUL_INTEGERS)
        return (uint32_t)integer_columns(bias, rows, row, x->values, 0, rows->depth);
    if (kind == RDL_MATMUL_FLOATS) {
        double exact = 0;
        for (int64_t k = 0; k < rows->depth; k++)
            exact += (double)reference_weight(rows, row, k) * float_at(x->values, k);
        return bits_of((float)exact);
    }
    float sum = 0;
    for (int64_t k = 0, i = 0; k < rows->depth; k += RDL_SEGMENT, i++) {
        sum += segment_term(integer_columns(bias, rows, row, x->values, k, RDL_SEGMENT),
                            (float)(reference_zero_code(rows, row, k) - bias), x->segment_sums[i],
                            reference_weight_scale(rows, row, k), x->segment_scales[i]);
    }
    return bits_of(sum);
}

uint32_t reference_finish(const rdl_epilogue *e, int64_t row, int64_t column, uint32_t sum) {
    float result = float_at(&sum, 0);
    if (e->row_terms) {
        const rdl_row_terms terms = e->row_terms[row];
        sum -= e->zeros[column] * (uint32_t)terms.sum;
        if (e->centered_sums) sum -= e->centered_sums[column] * (uint32_t)terms.zero;
        if (!e->scales) return sum;
        result = (float)(int32_t)sum * e->scales[column] * terms.scale;
    }
    if (e->bias) result += e->bias[column];
    if (e->function != RDL_FUNCTION_NONE && result <= 0) result = 0;
    if (e->function == RDL_FUNCTION_RELU6 && result > 6) result = 6;
    return bits_of(result);
}

int64_t reference_arranged(int lanes, int size, bool high_first, int64_t index) {
    const int64_t values = 8 * (int64_t)lanes, vectors = size == 1 ? 2 : 8, i = index % values;
    return index - i + (i % vectors ^ high_first) * (values / vectors) + i / vectors;
}

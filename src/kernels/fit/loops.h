/* The kernels of fit.h for the lanes in use. A translation unit includes this once. */
#ifndef RDL_KERNELS_FIT_LOOPS_H
#define RDL_KERNELS_FIT_LOOPS_H

#include "kernels/fit/fit.h"
#include "math/cast.h"
#include "math/codebook_element.h"

typedef enum fit_element { FIT_INTEGER, FIT_FLOAT, FIT_SMALL_BOOK, FIT_BOOK } fit_element;

typedef struct fit_chunk {
    vreal levels[UNROLL]; /* Less the zero point. */
    vbits codes[UNROLL];
} fit_chunk;

LANE_INLINE fit_element fit_element_of(const rdl_element *element) {
    switch (element->kind) {
    case RDL_ELEMENT_INTEGER: return FIT_INTEGER;
    case RDL_ELEMENT_FLOAT: return FIT_FLOAT;
    case RDL_ELEMENT_CODEBOOK: break;
    }
    return element->codebook->small ? FIT_SMALL_BOOK : FIT_BOOK;
}

/* To the nearest level, whatever the scheme's own rules for ties and overflow. */
LANE_INLINE fit_chunk round_quotients(const cast_constants *c, fit_element element,
                                      const vreal x[UNROLL], const float *zero_points) {
    fit_chunk out;
    if (element == FIT_SMALL_BOOK || element == FIT_BOOK) {
        const rdl_codebook *book = c->cast->element.codebook;
        const bool small = element == FIT_SMALL_BOOK;
        vbits ranks[UNROLL];
        codebook_search_tree(codebook_row(book, RDL_ROW_NEAREST_CUTS), x, ranks, UNROLL, small);
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            out.levels[k] = codebook_value(book, ranks[k], small);
            out.codes[k] = codebook_code(book, ranks[k], x[k], small);
        }
        return out;
    }
    const bool whole = element == FIT_INTEGER;
    const cast_recipe recipe = {whole ? RDL_ELEMENT_INTEGER : RDL_ELEMENT_FLOAT, RDL_ROUND_NEAREST,
                                whole ? RDL_OVERFLOW_SATURATE : RDL_OVERFLOW_UNBOUNDED, true,
                                whole};
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        const vreal held = whole ? x[k] : v_clamp(x[k], c->min, c->max);
        const cast_result result =
            cast_round(c, recipe, held, held, v_load(zero_points + k * LANES), v_splat_bits(0));
        out.levels[k] = result.value;
        out.codes[k] = result.finite_code;
    }
    return out;
}

/* Every quotient under a scale of zero is zero. */
LANE_INLINE vreal divisor_of(vreal scale) {
    return v_select(V_MASK(scale == 0), v_splat(INFINITY), scale);
}

/* The error of the column before comes last, so that the rest of the sum need not wait for it. */
LANE_INLINE void feed(const rdl_fit_span *span, int64_t column, int64_t row, vreal out[UNROLL]) {
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) out[k] =
        v_load(span->targets[column] + row + k * LANES);
    for (int64_t later = span->count - 1; span->feedback && later > column; later--) {
        const vreal share = v_splat(span->feedback[column * span->count + later]);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) out[k] =
            v_fma(share, v_load(span->errors[later] + row + k * LANES), out[k]);
    }
}

/* Rounds one chunk of rows of a column, stores its errors, and leaves r in `residuals`. */
LANE_INLINE fit_chunk round_column(const rdl_fit_span *span, const cast_constants *c,
                                   fit_element element, const rdl_fit_scales *scales,
                                   const vreal divisors[UNROLL], int64_t column, int64_t row,
                                   vreal residuals[UNROLL]) {
    vreal quotients[UNROLL];
    feed(span, column, row, residuals);
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) quotients[k] =
        (residuals[k] + v_load(scales->offset + row + k * LANES)) / divisors[k];
    const fit_chunk chunk = round_quotients(c, element, quotients, scales->zero_point + row);
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        const int64_t at = row + k * LANES;
        const vreal y = chunk.levels[k] * v_load(scales->scale + at) - v_load(scales->offset + at);
        v_store(span->errors[column] + at, v_load(span->values[column] + at) - y);
        residuals[k] -= y;
    }
    return chunk;
}

LANE_INLINE void add_product(float *sum, vreal a, vreal b) {
    v_store(sum, v_fma(a, b, v_load(sum)));
}

LANE_INLINE void attempt_as(fit_element element, const rdl_fit_span *given,
                            const rdl_fit_scales *scales, rdl_fit_sums *sums) {
    const rdl_fit_span span = *given;
    cast_constants c;
    cast_prepare(&c, span.cast, true);
    memset(sums, 0, sizeof *sums);
    for (int64_t row = 0; row < RDL_FIT_ROWS; row += CHUNK) {
        vreal divisors[UNROLL], r[UNROLL];
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) divisors[k] =
            divisor_of(v_load(scales->scale + row + k * LANES));
        for (int64_t column = span.count - 1; column >= 0; column--) {
            const fit_chunk chunk =
                round_column(&span, &c, element, scales, divisors, column, row, r);
            const vreal weight = v_splat(span.weights[column]);
            UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
                const int64_t at = row + k * LANES;
                const vreal q = chunk.levels[k], wr = weight * r[k];
                add_product(sums->rr + at, wr, r[k]);
                add_product(sums->rq + at, wr, q);
                add_product(sums->qq + at, weight * q, q);
                add_product(sums->r + at, weight, r[k]);
                add_product(sums->q + at, weight, q);
            }
        }
    }
}

static void kernel_attempt(const rdl_fit_span *span, const rdl_fit_scales *scales,
                           rdl_fit_sums *sums) {
    switch (fit_element_of(&span->cast->element)) {
    case FIT_INTEGER: attempt_as(FIT_INTEGER, span, scales, sums); break;
    case FIT_FLOAT: attempt_as(FIT_FLOAT, span, scales, sums); break;
    case FIT_SMALL_BOOK: attempt_as(FIT_SMALL_BOOK, span, scales, sums); break;
    case FIT_BOOK: attempt_as(FIT_BOOK, span, scales, sums); break;
    }
}

static void kernel_encode(const rdl_fit_span *span, const rdl_fit_scales *scales, int64_t step,
                          uint32_t (*codes)[RDL_FIT_ROWS]) {
    const fit_element element = fit_element_of(&span->cast->element);
    cast_constants c = {0};
    cast_prepare(&c, span->cast, true);
    for (int64_t column = span->count - 1; column >= 0; column--) {
        const rdl_fit_scales *own = scales + column * step;
        for (int64_t row = 0; row < RDL_FIT_ROWS; row += CHUNK) {
            vreal divisors[UNROLL], r[UNROLL];
            UNROLLED for (int64_t k = 0; k < UNROLL; k++) divisors[k] =
                divisor_of(v_load(own->scale + row + k * LANES));
            const fit_chunk chunk = round_column(span, &c, element, own, divisors, column, row, r);
            memcpy(codes[column] + row, chunk.codes, sizeof chunk.codes);
        }
    }
}

#define FIT_KERNELS                                                                                \
    { kernel_attempt, kernel_encode }

#endif

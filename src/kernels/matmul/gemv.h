/* GEMV: the kernels for one row of activations. They read each row of weights straight through, as
 * it is stored, so memory is one stream. Float sums here have no fixed order, so whether a backend
 * fuses v_exact_mul_add does not matter. */
#ifndef RDL_KERNELS_MATMUL_GEMV_H
#define RDL_KERNELS_MATMUL_GEMV_H

#include "kernels/matmul/weights.h"
#include "math/matmul.h"

enum { ROW_LOOKAHEAD = 8192, NIBBLE_VALUES = 2 * VECTOR };

/* A vector of nibbles is taken apart by shifts, which gives each word's values to 8 vectors of
 * floats, or to 2 of bytes. */
static void kernel_arrange(void *values, int64_t count, int size, bool high_first) {
    for (int64_t first = 0; first < count; first += NIBBLE_VALUES) {
        char *place = (char *)values + first * size;
        if (size == 1) {
            char given[NIBBLE_VALUES];
            memcpy(given, place, sizeof given);
            char *restrict even = place + high_first * VECTOR;
            char *restrict odd = place + !high_first * VECTOR;
            for (int64_t i = 0; i < VECTOR; i++) {
                even[i] = given[2 * i];
                odd[i] = given[2 * i + 1];
            }
            continue;
        }
        vbits v[8], next[8];
        memcpy(v, place, sizeof v);
        UNROLLED for (int round = 0; round < 3; round++) {
            UNROLLED for (int64_t i = 0; i < 4; i++) {
                next[i] = v_even(v[2 * i], v[2 * i + 1]);
                next[i + 4] = v_odd(v[2 * i], v[2 * i + 1]);
            }
            memcpy(v, next, sizeof v);
        }
        UNROLLED for (int64_t i = 0; i < 8; i++)
            v_store_bits(place + (i ^ high_first) * VECTOR, v[i]);
    }
}

LANE_INLINE vbits inside_row(int64_t column, int width, int64_t depth) {
    return v_less_bits(v_lane_index() * (word)width, v_splat_bits((word)(depth - column)));
}

/* A lane's 8 values share a scale, which multiplies their sum. */
LANE_INLINE vreal dot_nibble_vector(const format_constants *c, const row_reader *row,
                                    const float *x, int64_t column) {
    prefetch((const char *)row->codes + column / 2, ROW_LOOKAHEAD, 1);
    const vbits codes = v_load_bits(row->codes + column / 2);
    const vreal zero = row->zeros ? spread_entries(row, row->zeros, column, 3) : v_splat(0);
    vreal sums[2], w[8];
    v_nibbles_of_lanes(&c->nibbles, codes, w);
    UNROLLED for (int64_t i = 0; i < 8; i++) {
        if (row->zeros) w[i] -= zero;
        const vreal values = v_load(x + column + i * LANES);
        sums[i % 2] = i < 2 ? w[i] * values : v_exact_mul_add(w[i], values, sums[i % 2]);
    }
    return sums[0] + sums[1];
}

LANE_INLINE vreal dot_nibbles_by(const format_constants *c, const row_reader *row, const float *x,
                                 int64_t depth) {
    vreal total = v_splat(0);
    int64_t i = 0;
    for (; i + NIBBLE_VALUES <= depth; i += NIBBLE_VALUES) {
        total = v_exact_mul_add(dot_nibble_vector(c, row, x, i),
                                spread_entries(row, row->scales, i, 3), total);
    }
    if (i == depth) return total;
    const vreal rest = dot_nibble_vector(c, row, x, i) * spread_entries(row, row->scales, i, 3);
    return total + v_keep(inside_row(i, 8, depth), rest);
}

/* The usual weights each get a loop of their own, without the tests that its condition settles. */
LANE_INLINE vreal dot_nibble_floats(const format_constants *c, const row_reader *row,
                                    const float *x, int64_t depth) {
    const bool is_short = v_is_short_table(&c->nibbles);
    const bool narrow = row->shift == RDL_SEGMENT_SHIFT,
               wide = INT64_C(1) << row->shift >= NIBBLE_VALUES;
    /* NOLINTBEGIN(bugprone-branch-clone) */
    if (row->zeros) return dot_nibbles_by(c, row, x, depth);
    if (is_short && narrow) return dot_nibbles_by(c, row, x, depth);
    if (is_short && wide) return dot_nibbles_by(c, row, x, depth);
    if (wide) return dot_nibbles_by(c, row, x, depth);
    /* NOLINTEND(bugprone-branch-clone) */
    return dot_nibbles_by(c, row, x, depth);
}

/* Adds whole chunks of bytes whose values share a scale, which multiplies their sum. */
LANE_INLINE int64_t dot_chunks(const format_constants *c, rdl_row_form form, const row_reader *row,
                               const float *x, int64_t depth, vreal *total) {
    int64_t i = 0;
    for (; i + CHUNK <= depth; i += CHUNK) {
        prefetch((const char *)row->codes + i, ROW_LOOKAHEAD, 1);
        vreal w[UNROLL];
        read_elements(w, c, form, row, i);
        vreal sum = w[0] * v_load(x + i);
        UNROLLED for (int64_t k = 1; k < UNROLL; k++) sum =
            v_exact_mul_add(w[k], v_load(x + i + k * LANES), sum);
        if (form == RDL_FORM_FLOAT8) sum *= c->half_unit;
        *total = v_exact_mul_add(sum, v_splat(row->scales[i >> row->shift]), *total);
    }
    return i;
}

LANE_INLINE vreal dot_floats(const format_constants *c, rdl_row_form form, const row_reader *row,
                             const float *x, int64_t depth) {
    if (form == RDL_FORM_NIBBLES) return dot_nibble_floats(c, row, x, depth);
    vreal sums[UNROLL] = {0}, w[UNROLL];
    const bool by_chunks = form != RDL_FORM_FLOATS && INT64_C(1) << row->shift >= CHUNK;
    for (int64_t i = by_chunks ? dot_chunks(c, form, row, x, depth, sums) : 0; i < depth;
         i += CHUNK) {
        if (form != RDL_FORM_FLOATS) prefetch((const char *)row->codes + i, ROW_LOOKAHEAD, 1);
        read_values(w, c, form, row, i);
        if (__builtin_expect(i + CHUNK > depth, 0)) {
            UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
                w[k] = v_keep(inside_row(i + k * LANES, 1, depth), w[k]);
            }
        }
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            sums[k] = v_exact_mul_add(w[k], v_load(x + i + k * LANES), sums[k]);
        }
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Bytes are bound by memory. Nibbles are bound by arithmetic, and can spare none for addresses. */
LANE_INLINE void prefetch_codes(rdl_row_form form, const uint8_t *codes) {
    if (form == RDL_FORM_BYTES) prefetch_across_pages((const char *)codes, 64);
    if (form == RDL_FORM_NIBBLES) prefetch((const char *)codes, ROW_LOOKAHEAD, 1);
}

/* Adds the products of the vector of codes at byte `place`, less the bias. */
LANE_INLINE vbits dot_code_vector(const format_constants *c, rdl_row_form form, vbits sum,
                                  const uint8_t *codes, const char *x, int64_t place) {
    if (VECTOR >= 64 || place % 64 == 0) prefetch_codes(form, codes + place);
    const vbits given = v_load_bits(codes + place);
    const word bias = DOT_BIAS * EVERY_BYTE;
    if (form == RDL_FORM_BYTES) {
        return v_dot_bytes(sum, given ^ ((c->format.flip * EVERY_BYTE) ^ bias),
                           v_load_bits(x + place));
    }
    const vbits w[2] = {v_nibble_bytes(c->format.unsigned_codes, given & NIBBLES) ^ bias,
                        v_nibble_bytes(c->format.unsigned_codes, (given >> 4) & NIBBLES) ^ bias};
    const vbits values[2] = {v_load_bits(x + 2 * place), v_load_bits(x + 2 * place + VECTOR)};
    return v_dot_small(sum, w, values);
}

LANE_INLINE vbits dot_integers(const format_constants *c, rdl_row_form form, const uint8_t *codes,
                               const char *x, int64_t depth) {
    const int64_t size = form == RDL_FORM_NIBBLES ? (depth + 1) / 2 : depth;
    vbits sums[UNROLL] = {0};
    for (int64_t i = 0; i < size; i += (int64_t)UNROLL * VECTOR) {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            sums[k] = dot_code_vector(c, form, sums[k], codes + i,
                                      x + (form == RDL_FORM_NIBBLES ? 2 * i : i), k * VECTOR);
        }
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

LANE_INLINE void dot_terms(const format_constants *c, rdl_row_form form, const row_reader *row,
                           const rdl_gemv_input *x, int64_t depth, float *terms) {
    const bool nibbles = form == RDL_FORM_NIBBLES;
    for (int64_t segment = 0; segment * RDL_SEGMENT < depth; segment += LANES) {
        const int64_t column = segment * RDL_SEGMENT;
        vbits sums[8];
        UNROLLED for (int64_t k = 0; k < 8 >> nibbles; k++) {
            sums[k] = dot_code_vector(c, form, v_splat_bits(0), row->codes + (column >> nibbles),
                                      (const char *)x->values + column, k * VECTOR);
        }
        v_store_bits(terms + segment * LANES, nibbles ? v_sum_fours(sums) : sum_eights(sums));
    }
    /* In one loop, the chain of each step would be too long for the processor to overlap them. */
    for (int64_t segment = 0; segment * RDL_SEGMENT < depth; segment += LANES) {
        const int64_t column = segment * RDL_SEGMENT;
        const vreal term = matmul_term(v_load_bits(terms + segment * LANES),
                                       segment_zeros(row, c->format.origin, column),
                                       v_load(x->segment_sums + segment),
                                       spread_entries(row, row->scales, column, RDL_SEGMENT_SHIFT),
                                       v_load(x->segment_scales + segment));
        v_store(terms + segment * LANES, term);
    }
}

/* Adds each row's terms in order, a row in each lane. */
static vbits sum_terms(const float *terms, int64_t segments) {
    vreal total = v_splat(0);
    for (int64_t first = 0; first < segments; first += LANES) {
        vbits v[LANES];
        load_transposed(v, (const char *)(terms + first * LANES), VECTOR);
        UNROLLED for (int64_t i = 0; i < LANES; i++) {
            if (first + i < segments) total += v_real(v[i]);
        }
    }
    return v_bits(total);
}

LANE_INLINE void gemv_by(rdl_matmul_kind kind, rdl_row_form form, rdl_rows rows, rdl_gemv_input x,
                         uint32_t *out) {
    const format_constants c = format_prepare(rows.format, form);
    for (int64_t first = 0; first < rows.count; first += LANES) {
        vbits sums[LANES];
        for (int64_t lane = 0; lane < LANES; lane++) {
            const row_reader row = row_at(&rows, rdl_min(first + lane, rows.count - 1));
            prefetch_scales(&rows, first + lane);
            if (kind == RDL_MATMUL_FLOATS) {
                sums[lane] = v_bits(dot_floats(&c, form, &row, x.values, rows.depth));
            } else if (kind == RDL_MATMUL_INTEGERS) {
                sums[lane] = dot_integers(&c, form, row.codes, x.values, rows.depth);
            } else {
                dot_terms(&c, form, &row, &x, rows.depth, x.terms + lane * LANES);
            }
        }
        v_store_bits(out + first,
                     kind == RDL_MATMUL_SEGMENTS
                         ? sum_terms(x.terms, (rows.depth + RDL_SEGMENT - 1) / RDL_SEGMENT)
                         : v_sum_across(sums, kind == RDL_MATMUL_FLOATS));
    }
}

LANE_INLINE void gemv_of(rdl_matmul_kind kind, const rdl_rows *rows, const rdl_gemv_input *x,
                         uint32_t *sums) {
    const rdl_row_form form = rows->format->form;
    if (form == RDL_FORM_NIBBLES) gemv_by(kind, RDL_FORM_NIBBLES, *rows, *x, sums);
    if (form == RDL_FORM_BYTES) gemv_by(kind, RDL_FORM_BYTES, *rows, *x, sums);
    if (kind != RDL_MATMUL_FLOATS) return;
    if (form == RDL_FORM_FLOAT8) gemv_by(kind, RDL_FORM_FLOAT8, *rows, *x, sums);
    if (form == RDL_FORM_FLOATS) gemv_by(kind, RDL_FORM_FLOATS, *rows, *x, sums);
}

static void kernel_gemv(rdl_matmul_kind kind, const rdl_rows *rows, const rdl_gemv_input *x,
                        uint32_t *sums) {
    if (kind == RDL_MATMUL_FLOATS) gemv_of(RDL_MATMUL_FLOATS, rows, x, sums);
    if (kind == RDL_MATMUL_INTEGERS) gemv_of(RDL_MATMUL_INTEGERS, rows, x, sums);
    if (kind == RDL_MATMUL_SEGMENTS) gemv_of(RDL_MATMUL_SEGMENTS, rows, x, sums);
}

#endif

/* Reading quantized rows a vector at a time, and packing them for GEMM. */
#ifndef RDL_KERNELS_MATMUL_WEIGHTS_H
#define RDL_KERNELS_MATMUL_WEIGHTS_H

#include "kernels/matmul/elements.h"

LANE_INLINE vreal widen_vector(const char *values, int64_t index, int type) {
    if (type != RDL_EXPONENT_BYTES) return load_values(values, index, (rdl_dtype)type);
    const vbits code = v_load_narrow(values + index, 1);
    const vreal power = v_real(v_max_bits(code << REAL_MAN, v_splat_bits(EXPONENT_ONE >> 1)));
    return v_select(V_MASK(code == 255), v_nan(), power);
}

LANE_INLINE void widen_by(const char *values, int type, int64_t count, float factor, float *out) {
    const int64_t size = type == RDL_EXPONENT_BYTES ? 1 : rdl_dtype_size((rdl_dtype)type);
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        v_store(out + i, widen_vector(values, i, type) * factor);
    if (i >= count) return;
    vbits rest = v_splat_bits(0);
    memcpy(&rest, values + i * size, (size_t)((count - i) * size));
    v_store(out + i, widen_vector((const char *)&rest, 0, type) * factor);
}

static void kernel_widen(const void *values, int type, int64_t count, float factor, float *out) {
    if (type == RDL_FLOAT32) widen_by(values, RDL_FLOAT32, count, factor, out);
    if (type == RDL_FLOAT16) widen_by(values, RDL_FLOAT16, count, factor, out);
    if (type == RDL_BFLOAT16) widen_by(values, RDL_BFLOAT16, count, factor, out);
    if (type == RDL_EXPONENT_BYTES) widen_by(values, RDL_EXPONENT_BYTES, count, factor, out);
}

static void kernel_narrow(const float *values, int64_t count, rdl_dtype dtype, void *out) {
    for (int64_t i = 0; i < count; i += CHUNK) {
        vreal x[UNROLL];
        load_chunk_of(x, (const char *)values, i, RDL_FLOAT32);
        store_chunk((char *)out + 2 * i, x, dtype, false);
    }
}

LANE_INLINE void load_transposed(vbits v[LANES], const char *source, int64_t stride) {
    UNROLLED for (int64_t i = 0; i < LANES; i++) v[i] = v_load_bits(source + i * stride);
    v_transpose(v);
}

static void kernel_transpose(const void *source, int64_t source_stride, int64_t rows,
                             int64_t columns, void *target, int64_t target_stride) {
    for (int64_t row = 0; row < rows; row += LANES) {
        for (int64_t column = 0; column < columns; column += LANES) {
            vbits v[LANES];
            load_transposed(v, (const char *)source + row * source_stride + 4 * column,
                            source_stride);
            char *out = (char *)target + column * target_stride + 4 * row;
            UNROLLED for (int64_t i = 0; i < LANES; i++)
                v_store_bits(out + i * target_stride, v[i]);
        }
    }
}

/* One row, and what reading it takes. */
typedef struct row_reader {
    const uint8_t *codes;
    const float *scales, *zeros;
    int shift;
} row_reader;

LANE_INLINE row_reader row_at(const rdl_rows *rows, int64_t row) {
    const int64_t first = row * rows->scale_stride;
    return (row_reader){rows->codes + row * rows->stride, rows->scales + first,
                        rows->zeros ? rows->zeros + first : NULL, rows->shift};
}

/* Of the row's scales or zeros, the entries for LANES runs of 2^shift values from `column`. */
LANE_INLINE vreal spread_entries(const row_reader *row, const float *entries, int64_t column,
                                 int shift) {
    if (row->shift == shift) return v_load(entries + (column >> shift));
    if (INT64_C(1) << row->shift >= (int64_t)LANES << shift)
        return v_splat(entries[column >> row->shift]);
    const vbits index = v_lane_index() >> (word)(row->shift - shift);
    if (LANES == 8 && row->shift == shift + 2) {
        const float *two = entries + (column >> row->shift);
        return v_select(V_MASK(index == 0), v_splat(two[0]), v_splat(two[1]));
    }
    return v_real(v_permute(v_load_bits(entries + (column >> row->shift)), index));
}

/* Spread over the rows, so that reading the next scales does not stop the stream of codes. */
LANE_INLINE void prefetch_scales(const rdl_rows *rows, int64_t row) {
    for (int64_t i = 0; i < rows->next_scale_size; i += 64)
        prefetch(rows->next_scales, row * rows->next_scale_size + i, 1);
}

LANE_INLINE void read_float8(vreal x[UNROLL], const format_constants *c, const uint8_t *codes) {
    const vbits given = v_load_bits(codes);
    uint16_t halves[CHUNK];
    UNROLLED for (int64_t i = 0; i < CHUNK; i += CHUNK / 2)
        store_halves(c, v_load_shorts(codes + i) << 8, halves + i);
    finish_halves(c, &given, 1, halves);
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) x[k] =
        load_values((const char *)halves, k * LANES, RDL_FLOAT16);
}

/* The chunk's elements less their zeros, or for FLOAT8 over `half_unit`. `column` is a multiple of
 * CHUNK. */
LANE_INLINE void read_elements(vreal x[UNROLL], const format_constants *c, rdl_row_form form,
                               const row_reader *row, int64_t column) {
    const rdl_row_format *format = &c->format;
    if (form == RDL_FORM_NIBBLES)
        v_nibbles_in_order(&c->nibbles, row->codes, column, format->high_first, x);
    if (form == RDL_FORM_FLOAT8) read_float8(x, c, row->codes + column);
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        const int64_t i = column + k * LANES;
        if (form == RDL_FORM_FLOATS) x[k] = v_load(row->codes + 4 * i);
        if (form == RDL_FORM_BYTES) {
            /* As the last bits of 2^23, an unsigned code needs no conversion. */
            const vbits bits = v_load_narrow(row->codes + i, 1) ^ (0x4B000000U | format->flip);
            x[k] = v_real(bits) - (0x1p23F + (float)format->origin);
        }
    }
    if ((form == RDL_FORM_NIBBLES || form == RDL_FORM_BYTES) && row->zeros) {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            x[k] -= row->zeros[(column + k * LANES) >> row->shift];
        }
    }
}

LANE_INLINE void read_values(vreal x[UNROLL], const format_constants *c, rdl_row_form form,
                             const row_reader *row, int64_t column) {
    read_elements(x, c, form, row, column);
    if (form == RDL_FORM_FLOATS) return;
    UNROLLED for (int k = 0; form == RDL_FORM_FLOAT8 && k < UNROLL; k++) x[k] *= c->half_unit;
    if (INT64_C(1) << row->shift >= CHUNK) {
        const vreal scale = v_splat(row->scales[column >> row->shift]);
        UNROLLED for (int k = 0; k < UNROLL; k++) x[k] *= scale;
    } else {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            x[k] *= row->scales[(column + k * LANES) >> row->shift];
        }
    }
}

LANE_INLINE void pack_floats_by(const rdl_rows *rows, rdl_row_form form, int64_t column,
                                int64_t count, char *out, int64_t stride) {
    const format_constants c = format_prepare(rows->format, form);
    for (int64_t r = 0; r < rows->count; r++, out += stride) {
        const row_reader row = row_at(rows, r);
        if (column == 0) prefetch_scales(rows, r);
        for (int64_t i = 0; i < count; i += CHUNK) {
            vreal x[UNROLL];
            read_values(x, &c, form, &row, column + i);
            store_reals(out + 4 * i, x, false);
        }
    }
}

static void kernel_pack_floats(const rdl_rows *rows, int64_t column, int64_t count, void *out,
                               int64_t stride) {
    switch (rows->format->form) {
    case RDL_FORM_NIBBLES:
        pack_floats_by(rows, RDL_FORM_NIBBLES, column, count, out, stride);
        break;
    case RDL_FORM_BYTES: pack_floats_by(rows, RDL_FORM_BYTES, column, count, out, stride); break;
    case RDL_FORM_FLOAT8: pack_floats_by(rows, RDL_FORM_FLOAT8, column, count, out, stride); break;
    case RDL_FORM_FLOATS: pack_floats_by(rows, RDL_FORM_FLOATS, column, count, out, stride); break;
    case RDL_FORM_EXPANDED: break;
    }
}

/* The unsigned codes of a vector of values in bytes, or of half as many in 16 bits each. */
LANE_INLINE vbits read_unsigned_codes(const rdl_row_format *format, bool nibbles, int size,
                                      const uint8_t *codes, int64_t column) {
    const word bytes = size == 1 ? UINT32_MAX : 0x00FF00FFU;
    if (!nibbles) {
        const vbits x = size == 1 ? v_load_bits(codes + column) : v_load_shorts(codes + column);
        return x ^ (format->flip * EVERY_BYTE & bytes);
    }
    vbits x = size == 1 ? v_load_shorts(codes + column / 2) : v_load_narrow(codes + column / 2, 1);
    const word next = 8 * (word)size;
    x = format->high_first ? x >> 4 | x << next : x | x << (next - 4);
    return v_nibble_bytes(format->unsigned_codes, x & NIBBLES & bytes) & bytes;
}

LANE_INLINE void pack_integers_by(const rdl_rows *rows, bool nibbles, int64_t column, int64_t count,
                                  int offset, int size, char *out, int64_t stride) {
    const rdl_row_format format = *rows->format;
    const int64_t row_count = rows->count, row_stride = rows->stride;
    const uint8_t *codes = rows->codes;
    for (int64_t r = 0; r < row_count; r++, out += stride, codes += row_stride) {
        for (int64_t i = 0; i < count; i += VECTOR / size) {
            const vbits read = read_unsigned_codes(&format, nibbles, size, codes, column + i);
            vbytes bytes;
            vshorts shorts;
            memcpy(&bytes, &read, VECTOR);
            memcpy(&shorts, &read, VECTOR);
            bytes -= (uint8_t)offset;
            shorts -= (int16_t)offset;
            memcpy(out + i * size, size == 1 ? (void *)&bytes : (void *)&shorts, VECTOR);
        }
    }
}

static void kernel_pack_integers(const rdl_rows *rows, int64_t column, int64_t count, int offset,
                                 int size, void *out, int64_t stride) {
    const bool nibbles = rows->format->form == RDL_FORM_NIBBLES;
    if (size == 1 && nibbles) pack_integers_by(rows, true, column, count, offset, 1, out, stride);
    if (size == 1 && !nibbles) pack_integers_by(rows, false, column, count, offset, 1, out, stride);
    if (DOT_SIZE == 1 || size == 1) return;
    if (nibbles) pack_integers_by(rows, true, column, count, offset, 2, out, stride);
    if (!nibbles) pack_integers_by(rows, false, column, count, offset, 2, out, stride);
}

/* For LANES segments from `column`: the unsigned code that stands for 0, less the bias. */
LANE_INLINE vreal segment_zeros(const row_reader *row, int origin, int64_t column) {
    const vreal zero = v_splat((float)(origin - DOT_BIAS));
    return row->zeros ? zero + spread_entries(row, row->zeros, column, RDL_SEGMENT_SHIFT) : zero;
}

static void kernel_pack_scales(const rdl_rows *rows, int64_t column, int64_t count,
                               rdl_gemm_row *block) {
    for (int64_t r = 0; r < rows->count; r++) {
        const row_reader row = row_at(rows, r);
        if (column == 0) prefetch_scales(rows, r);
        for (int64_t i = 0; i * RDL_SEGMENT < count; i += LANES) {
            const int64_t first = column + i * RDL_SEGMENT;
            v_store(block[r].scales + i,
                    spread_entries(&row, row.scales, first, RDL_SEGMENT_SHIFT));
            v_store(block[r].zeros + i, segment_zeros(&row, rows->format->origin, first));
        }
    }
}

LANE_INLINE vbits sum_eights(const vbits v[8]) {
    const vbits a = v_sum_fours(v), b = v_sum_fours(v + 4);
    return v_even(a, b) + v_odd(a, b);
}

static void kernel_sum_segments(const void *values, int64_t count, float *out) {
    for (int64_t i = 0; i * RDL_SEGMENT < count; i += LANES) {
        vbits sums[8];
        UNROLLED for (int64_t k = 0; k < 8; k++) {
            const vbits x = v_load_bits((const char *)values + i * RDL_SEGMENT + k * VECTOR);
            sums[k] = v_dot_bytes(v_splat_bits(0), v_splat_bits(EVERY_BYTE), x);
        }
        v_store(out + i, v_from_int(sum_eights(sums)));
    }
}

#endif

/* Loading and storing tensor values, converted in registers. 32-bit lanes take all but float64. */
#ifndef RDL_MATH_DTYPE_H
#define RDL_MATH_DTYPE_H

#include "format/dtype.h"
#include "math/common.h"

/* Asks for `size` bytes that start `ahead` bytes after `source`. They may lie past the tensor,
 * which a prefetch allows and a pointer does not. */
LANE_INLINE void prefetch(const char *source, int64_t ahead, int64_t size) {
    UNROLLED for (int64_t line = 0; line < size; line += 64) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        __builtin_prefetch((const void *)((uintptr_t)source + (uintptr_t)(ahead + line)));
    }
}

/* For a reader that goes on in steps of at most `size` bytes, a power of two: asks for the four
 * pages after its own four, a piece of each at a time. Memory serves several pages at once faster
 * than one. */
LANE_INLINE void prefetch_across_pages(const char *source, uintptr_t size) {
    enum { LINE = 64, PAGE = 4096, PAGES = 4, WINDOW = PAGES * PAGE };
    if (size < LINE) size = LINE;
    const uintptr_t address = (uintptr_t)source, piece = address % WINDOW / size;
    const uintptr_t place = piece % PAGES * PAGE + piece / PAGES * size;
    prefetch(source, (int64_t)(WINDOW - address % WINDOW + place), (int64_t)size);
}

/* The bits of a 16-bit IEEE format with `man` mantissa bits, rounded to nearest. */
LANE_INLINE vbits narrow_to_16_bits(vreal x, int man) {
    const int bias = (1 << (14 - man)) - 1;
    const vreal min_normal = v_constant(power_of_two(1 - bias));
    const vreal magnitude = v_min(v_constant(power_of_two(bias + 1)), v_abs(x));
    const vbits binade = v_bits(v_max(min_normal, v_real(v_bits(magnitude) & EXPONENT_BITS)));
    const vreal steps = magnitude * v_twice_inverse(v_real(binade)) * (real)(1 << (man - 1));
    const vbits code =
        ((binade - v_bits(min_normal)) >> (REAL_MAN - man)) + v_to_int(v_rint(steps));
    const vbits nan_code = v_splat_bits((word)(0x8000 - (1 << (man - 1))));
    return v_select_bits(v_is_nan(x), nan_code,
                         code | ((v_bits(x) & SIGN_BIT) >> (LANE_BITS - 16)));
}

LANE_INLINE vreal widen_16_bits(vbits code, int man) {
    const int bias = (1 << (14 - man)) - 1;
    const int real_bias = (int)(EXPONENT_BITS >> (REAL_MAN + 1));
    const vbits fields = (code & 0x7FFF) << (REAL_MAN - man);
    const vbits special = v_less_bits(v_splat_bits((word)(0x7FFF - (1 << man))), code & 0x7FFF);
    const vreal magnitude = v_real(fields) * (real)power_of_two(real_bias - bias);
    return v_real(v_bits(magnitude) | (special & EXPONENT_BITS) | (code >> 15 << (LANE_BITS - 1)));
}

LANE_INLINE vreal load_float16(const void *source) {
#ifdef LANES_CONVERT_HALF
    return v_load_half(source);
#else
    return widen_16_bits(v_load_narrow(source, 2), 10);
#endif
}

/* The vector at `index` values from `source`. */
LANE_INLINE vreal load_values(const char *source, int64_t index, rdl_dtype dtype) {
    if (dtype == RDL_FLOAT16) return load_float16(source + 2 * index);
#if LANE_BITS == 32
    if (dtype == RDL_BFLOAT16) return v_real(v_load_narrow(source + 2 * index, 2) << 16);
    return v_load(source + 4 * index);
#else
    if (dtype == RDL_BFLOAT16) return widen_16_bits(v_load_narrow(source + 2 * index, 2), 7);
    return dtype == RDL_FLOAT32 ? v_load_single(source + 4 * index) : v_load(source + 8 * index);
#endif
}

LANE_INLINE void load_chunk_of(vreal x[UNROLL], const char *source, int64_t index,
                               rdl_dtype dtype) {
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        x[k] = load_values(source, index + k * LANES, dtype);
    }
}

/* One test of the dtype serves the whole chunk. */
LANE_INLINE void load_chunk(vreal x[UNROLL], const char *source, int64_t index, rdl_dtype dtype) {
    if (__builtin_expect(dtype == RDL_FLOAT32, LANE_BITS == 32)) {
        load_chunk_of(x, source, index, RDL_FLOAT32);
    } else if (LANE_BITS == 64 && dtype == RDL_FLOAT64) {
        load_chunk_of(x, source, index, RDL_FLOAT64);
    } else if (dtype == RDL_BFLOAT16) {
        load_chunk_of(x, source, index, RDL_BFLOAT16);
    } else {
        load_chunk_of(x, source, index, RDL_FLOAT16);
    }
}

/* `x` is a number or the canonical NaN. */
LANE_INLINE vbits bfloat16_bits(vreal x) {
#if LANE_BITS == 32
    return (v_bits(x) + 0x7FFF + ((v_bits(x) >> 16) & 1)) >> 16;
#else
    return narrow_to_16_bits(x, 7);
#endif
}

LANE_INLINE void store_float16(char *target, const vreal x[UNROLL], bool stream) {
#ifdef LANES_CONVERT_HALF
    v_store_half(target, x, stream);
#else
    vbits bits[UNROLL];
    UNROLLED for (int k = 0; k < UNROLL; k++) bits[k] = narrow_to_16_bits(x[k], 10);
    v_store_narrow(target, bits, 2, stream);
#endif
}

LANE_INLINE void store_reals(char *target, const vreal x[UNROLL], bool stream) {
    UNROLLED for (size_t k = 0; k < UNROLL; k++) {
        v_put(target + k * sizeof(vreal), v_bits(x[k]), stream);
    }
}

/* Rounds to nearest. Any NaN is the canonical one. */
LANE_INLINE void store_chunk(char *target, const vreal x[UNROLL], rdl_dtype dtype, bool stream) {
    if (__builtin_expect(dtype == (LANE_BITS == 32 ? RDL_FLOAT32 : RDL_FLOAT64), 1)) {
        if (stream) {
            store_reals(target, x, true);
        } else {
            store_reals(target, x, false);
        }
#if LANE_BITS == 64
    } else if (dtype == RDL_FLOAT32) {
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            v_store_single(target + 4 * k * LANES, x[k]);
        }
#endif
    } else if (dtype == RDL_BFLOAT16) {
        vbits bits[UNROLL];
        UNROLLED for (int k = 0; k < UNROLL; k++) bits[k] = bfloat16_bits(x[k]);
        v_store_narrow(target, bits, 2, stream);
    } else {
        store_float16(target, x, stream);
    }
}

#endif

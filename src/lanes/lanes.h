/* Lane types: the vocabulary in which src/math and src/kernels are written.
 *
 * A translation unit defines LANE_BITS (32 or 64) and includes one ISA header, which defines
 * LANE_BYTES unless it is scalar, includes this file, and then supplies the operations listed at
 * the end. C's arithmetic and bitwise operators work on both types. A mask is a vbits whose lanes
 * are all ones or all zeros. */
#ifndef RDL_LANES_LANES_H
#define RDL_LANES_LANES_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || FLT_EVAL_METHOD != 0
#error "Roundel needs a little-endian machine that evaluates floats in their own precision"
#endif

/* Loops are specialised by inlining and unrolling, which takes minutes to instrument and gains
 * nothing unless the compiler optimises. */
#ifdef __CUDACC__
#define LANE_INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#elif defined(__OPTIMIZE__) && !defined(RDL_SANITIZED)
#define LANE_INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define LANE_INLINE static inline __attribute__((unused))
#define UNROLLED
#endif

/* For what a processor had better call. In a CUDA kernel a call would put its arguments in memory.
 */
#ifdef __CUDACC__
#define LANE_OUTLINE LANE_INLINE
#else
#define LANE_OUTLINE static __attribute__((unused))
#endif

#if LANE_BITS == 32
typedef float real;
typedef uint32_t word;
typedef int32_t signed_word;
#define REAL_MAN 23
#else
typedef double real;
typedef uint64_t word;
typedef int64_t signed_word;
#define REAL_MAN 52
#endif

#define SIGN_BIT ((word)1 << (LANE_BITS - 1))
#define EXPONENT_ONE ((word)1 << REAL_MAN)
#define EXPONENT_BITS (SIGN_BIT - EXPONENT_ONE)
#define QUIET_NAN_BITS (EXPONENT_BITS | (EXPONENT_ONE >> 1))

#ifdef LANE_BYTES
typedef real vreal __attribute__((vector_size(LANE_BYTES)));
typedef word vbits __attribute__((vector_size(LANE_BYTES)));
typedef signed_word vsigned __attribute__((vector_size(LANE_BYTES)));
#define V_MASK(comparison) ((vbits)(comparison))
#else
typedef real vreal;
typedef word vbits;
typedef signed_word vsigned;
#define V_MASK(comparison) ((vbits)0 - (vbits)(comparison))
#endif

/* Loops take a chunk of four vectors at a time, which fills a vector with 8-bit codes and makes a
 * branch on a loop invariant all but free. */
enum { LANES = sizeof(vreal) / (LANE_BITS / 8), UNROLL = 4, CHUNK = UNROLL * LANES };

LANE_INLINE vreal v_splat(real x) { return x - (vreal){0}; }
LANE_INLINE vbits v_splat_bits(word x) { return x | (vbits){0}; }

LANE_INLINE vreal v_load(const void *source) {
    vreal x;
    memcpy(&x, source, sizeof x);
    return x;
}

LANE_INLINE vbits v_load_bits(const void *source) {
    vbits x;
    memcpy(&x, source, sizeof x);
    return x;
}

LANE_INLINE void v_store(void *target, vreal x) { memcpy(target, &x, sizeof x); }
LANE_INLINE void v_store_bits(void *target, vbits x) { memcpy(target, &x, sizeof x); }
LANE_INLINE vbits v_bits(vreal x) { return v_load_bits(&x); }
LANE_INLINE vreal v_real(vbits x) { return v_load(&x); }

LANE_INLINE vbits v_lane_index(void) {
#ifdef LANE_BYTES
    static const word index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return v_load_bits(index);
#else
    return 0;
#endif
}

LANE_INLINE vbits v_less_bits(vbits a, vbits b) { return V_MASK((vsigned)a < (vsigned)b); }
LANE_INLINE vreal v_abs(vreal x) { return v_real(v_bits(x) & ~SIGN_BIT); }
LANE_INLINE vreal v_keep(vbits mask, vreal x) { return v_real(mask & v_bits(x)); }
LANE_INLINE vbits v_is_infinite(vreal x) { return V_MASK(v_abs(x) == (real)INFINITY); }
/* NOLINTNEXTLINE(misc-redundant-expression) */
LANE_INLINE vbits v_is_nan(vreal x) { return V_MASK(x != x); }
LANE_INLINE vreal v_nan(void) { return v_real(v_splat_bits(QUIET_NAN_BITS)); }

/* `magnitude` has a clear sign bit. */
LANE_INLINE vreal v_with_sign(vreal magnitude, vreal sign) {
    return v_real(v_bits(magnitude) | (v_bits(sign) & SIGN_BIT));
}

/* Each ISA header supplies:
 *
 *   v_select(mask, a, b)     a where the mask is set, else b
 *   v_any(mask)              whether any lane is set
 *   v_min(limit, x), v_max   NaN if x is; `limit` never is. Either zero on a tie of zeros
 *   v_min_bits, v_max_bits   as signed integers
 *   v_max_across(v[LANES])   lane i is the largest lane of v[i], as a signed integer
 *   v_rint, v_floor, v_ceil, v_trunc
 *   v_to_int, v_from_int     to the nearest signed lane, of up to 33 bits, and exactly back
 *   v_exact_mul_add(a, b, c) a * b + c where the product is exact, so that fusing changes nothing
 *   v_load_narrow(p, size)   LANES unsigned integers of 1, 2 or 4 bytes
 *   v_store_narrow(p, v[UNROLL], size, stream)   the reverse for a chunk; the values fit
 *   v_put(p, bits, stream)   a store that, if `stream`, bypasses the cache and needs p % 16 == 0
 *   v_lookup(table, index, size)   table[index] in each lane. `size`, a constant power of two up
 *                            to 256, exceeds every index; at least 16 items can be read
 *   v_lookup_bytes(table, p) the same for 256 items, and LANES indices of one byte in memory
 *   v_gather(table, index)   the same for any signed index
 *   v_fence()                orders such stores before later ones
 *
 * For 32-bit lanes: v_sqrt, and v_mul_high(a, b), the upper half of the unsigned product.
 * With LANES_REORDER_PRODUCTS, its lanes come as v_product_order(x) moves them, which is a swap.
 * With LANES_CONVERT_HALF, also v_load_half(p) and v_store_half(p, v[UNROLL], stream). With
 * LANES_GATHER_STORED, v_gather_stored(table, p), for an index that lies in memory.
 *
 * For 64-bit lanes: v_fma, and v_load_single, v_store_single, v_round_single for float32. With
 * LANES_STORE_LOW_BYTES, v_store_low_bytes(p, v[UNROLL]), which narrows 16-bit numbers to bytes. */

#endif

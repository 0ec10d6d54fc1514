/* What matmuls need beyond lanes/scalar.h; see lanes/dot.h. */
#ifndef RDL_LANES_DOT_SCALAR_H
#define RDL_LANES_DOT_SCALAR_H

#include "lanes/scalar.h"

enum { LANE_REGISTERS = 16, DOT_BIAS = 0, DOT_SIZE = 1 };

LANE_INLINE vreal v_fma(vreal a, vreal b, vreal c) {
#ifdef FP_FAST_FMAF
    return fmaf(a, b, c);
#else
    /* libm's stand-in is many times slower. A double holds the product, and a sum rounded to odd
     * leaves the rounding to float32 the only one that shows. */
    const double product = (double)a * b;
    double sum = product + c;
    const double from_c = sum - product, error = (product - (sum - from_c)) + (c - from_c);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if (fabs(error) > 0) bits = (bits - ((error < 0) != (sum < 0))) | 1;
    memcpy(&sum, &bits, sizeof sum);
    return (float)sum;
#endif
}

LANE_INLINE vbits v_even(vbits a, vbits b) { return (void)b, a; }
LANE_INLINE vbits v_odd(vbits a, vbits b) { return (void)a, b; }
LANE_INLINE vbits v_sum_fours(const vbits v[4]) { return v[0] + v[1] + v[2] + v[3]; }
LANE_INLINE vbits v_split_halves(vbits x) { return x; }
LANE_INLINE void v_store_bytes(uint8_t *target, vbits x) { *target = (uint8_t)x; }

LANE_INLINE vbits v_permute(vbits x, vbits index) { return (void)index, x; }
LANE_INLINE vreal v_nibble_value(const word *table, vbits x) { return v_real(table[x & 15]); }

LANE_INLINE vbits v_nibble_bytes(const uint8_t *table, vbits nibbles) {
    vbits w = 0;
    UNROLLED for (int i = 0; i < 32; i += 8) w |= (word)table[(nibbles >> i) & 15] << i;
    return w;
}

LANE_INLINE vbits v_dot(vbits sum, vbits w, vbits x) {
    UNROLLED for (int i = 0; i < 32; i += 8) sum += (word)((uint8_t)(w >> i) * (int8_t)(x >> i));
    return sum;
}

#include "lanes/dot.h"

#endif

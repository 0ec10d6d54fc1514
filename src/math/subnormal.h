/* Intel's processors take some 150 cycles to multiply or divide a vector that holds a subnormal, or
 * that gives one, but convert, compare and add it at full speed. These get the same bits without.
 */
#ifndef RDL_MATH_SUBNORMAL_H
#define RDL_MATH_SUBNORMAL_H

#include "math/common.h"

#if LANE_BITS == 32 && defined(LANE_BYTES)

enum { LANES_AVOID_SUBNORMALS = true };

/* a * b or a / b by way of doubles, which round to the same float. The powers of two cancel, and
 * keep the compiler from going back to floats. */
LANE_INLINE vreal v_through_doubles(vreal a, vreal b, bool divide) {
    typedef double vdoubles __attribute__((vector_size(2 * LANE_BYTES)));
    const vdoubles left = __builtin_convertvector(a, vdoubles) * 0x1p64;
    const vdoubles right = __builtin_convertvector(b, vdoubles) * (divide ? 0x1p64 : 0x1p-64);
    return __builtin_convertvector(divide ? left / right : left * right, vreal);
}

#else

enum { LANES_AVOID_SUBNORMALS = false };

LANE_INLINE vreal v_through_doubles(vreal a, vreal b, bool divide) {
    return divide ? a / b : a * b;
}

#endif

/* A magnitude so far below the element's least that every mode, even with 32 random bits, treats
 * all up to it alike. 0 if that would itself be subnormal. */
LANE_INLINE double negligible_beside(double min_positive) {
    return min_positive * 0x1p-34 >= FLT_MIN ? min_positive * 0x1p-34 : 0;
}

#endif

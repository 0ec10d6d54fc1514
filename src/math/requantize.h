/* The one way in which a converted graph makes codes. Needs 32-bit lanes. */
#ifndef RDL_MATH_REQUANTIZE_H
#define RDL_MATH_REQUANTIZE_H

#include "math/common.h"

/* The ends of the range are whole, so the clamp may come before the rounding. */
LANE_INLINE vbits requantize(vreal steps, vreal low, vreal high, vbits zero) {
    return v_to_int(v_clamp(steps, low, high)) + zero;
}

LANE_INLINE vreal rescale(vbits whole, vreal multiplier) { return v_from_int(whole) * multiplier; }

#endif

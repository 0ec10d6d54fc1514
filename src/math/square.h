/* The terms of a norm. Needs 64-bit lanes. */
#ifndef RDL_MATH_SQUARE_H
#define RDL_MATH_SQUARE_H

#include <float.h>

#include "math/common.h"

/* Term i goes into partial sum i modulo this. */
enum { SQUARE_SUMS = 16 };

LANE_INLINE vreal finite_square(vreal x) { return v_keep(V_MASK(x * x <= DBL_MAX), x * x); }

#endif

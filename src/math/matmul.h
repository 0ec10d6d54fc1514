/* From the integer sums of a matmul to its results. Needs 32-bit lanes. */
#ifndef RDL_MATH_MATMUL_H
#define RDL_MATH_MATMUL_H

#include <roundel/matmul.h>

#include "math/common.h"

LANE_INLINE vreal matmul_scaled(vreal sum, vreal weight_scale, vreal scale) {
    return sum * weight_scale * scale;
}

/* A segment's term. Its sums are below 2^24, so taking out the weights' zero is exact. */
LANE_INLINE vreal matmul_term(vbits sum, vreal weight_zero, vreal activation_sum,
                              vreal weight_scale, vreal scale) {
    const vreal exact = v_exact_mul_add(-weight_zero, activation_sum, v_from_int(sum));
    return matmul_scaled(exact, weight_scale, scale);
}

LANE_INLINE vreal matmul_activate(rdl_activation_function function, vreal x) {
    if (function != RDL_FUNCTION_NONE) x = v_keep(~V_MASK(x <= 0), x);
    if (function == RDL_FUNCTION_RELU6) x = v_min(v_splat(6), x);
    return v_canonical(x);
}

#endif

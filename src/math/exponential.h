/* e^x in float32, within one unit in the last place. Needs a dot_ISA.h header. */
#ifndef RDL_MATH_EXPONENTIAL_H
#define RDL_MATH_EXPONENTIAL_H

#include "math/common.h"

/* It is 0 below -80, which keeps products with it from being slow subnormals, and infinite above
 * 88. */
LANE_INLINE vreal v_exp(vreal x) {
    static const float series[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    const vreal within = v_clamp(x, v_splat(-80), v_splat(88)), shift = v_splat(0x1.8p23F);
    /* Its low bits are the whole number nearest to x / ln 2. */
    const vreal shifted = v_fma(within, v_splat(0x1.715476p0F), shift), whole = shifted - shift;
    const vreal rest =
        v_fma(whole, v_splat(0x1.05c61p-29F), v_fma(whole, v_splat(-0x1.62e43p-1F), within));
    vreal sum = v_splat(1.0F / 5040);
    UNROLLED for (int i = 0; i < 7; i++) sum = v_fma(sum, rest, v_splat(series[i]));
    const vreal power = v_real((v_bits(shifted) + 127) << REAL_MAN);
    return v_select(V_MASK(x > 88), v_splat(INFINITY), v_keep(~V_MASK(x < -80), sum * power));
}

#endif

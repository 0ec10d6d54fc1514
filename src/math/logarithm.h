/* The natural logarithm, with the same bits under every libm. */
#ifndef RDL_MATH_LOGARITHM_H
#define RDL_MATH_LOGARITHM_H

#include <math.h>

#define RDL_LN_2 0x1.62E42FEFA39EFp-1

/* For a finite x > 0, as twice an inverse hyperbolic tangent. */
static inline double rdl_logarithm(double x) {
    int exponent;
    const double fraction = frexp(x, &exponent);
    const double z = (fraction - 1) / (fraction + 1);
    double sum = 0;
    for (int k = 41; k > 0; k -= 2)
        sum = sum * z * z + 1.0 / k;
    return 2 * z * sum + exponent * RDL_LN_2;
}

#endif

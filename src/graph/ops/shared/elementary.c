#include "graph/ops/shared/elementary.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "math/logarithm.h"

#define PI 0x1.921FB54442D18p+1

double rdl_exp(double x) {
    static const double terms[] = {
        1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720,
        1.0 / 120,      1.0 / 24,      1.0 / 6,      1.0 / 2,     1,          1};
    if (!(fabs(x) < 200)) return x < 0 ? 0 : x * HUGE_VAL;
    const int64_t octaves = (int64_t)(x * (1 / RDL_LN_2) + copysign(0.5, x));
    const double rest = x - (double)octaves * RDL_LN_2;
    double sum = 0, power;
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        sum = sum * rest + terms[i];
    const uint64_t bits = (uint64_t)(octaves + 1023) << 52;
    memcpy(&power, &bits, sizeof power);
    return sum * power;
}

double rdl_log(double x) {
    if (x == 1) return 0;
    if (x > 0) return isinf(x) ? x : rdl_logarithm(x);
    return x == 0 ? -HUGE_VAL : (double)NAN;
}

double rdl_power(double x, double y) {
    if (y == 2) return x * x;
    if (y == 0 || x == 1) return 1;
    if (x < 0 && floor(y) != y) return (double)NAN;
    const double size = rdl_exp(y * rdl_log(fabs(x)));
    return signbit(x) && fabs(fmod(y, 2)) == 1 ? -size : size;
}

double rdl_tanh(double x) {
    if (fabs(x) < 0x1p-14) return x;
    const double small = rdl_exp(-2 * fabs(x));
    return copysign((1 - small) / (1 + small), x);
}

double rdl_erf(double x) {
    if (fabs(x) > 4) return copysign(1, x);
    double sum = x, term = x;
    for (int odd = 3; fabs(term) > 0x1p-40 * fabs(sum); odd += 2) {
        term *= 2 * x * x / odd;
        sum += term;
    }
    return 2 / sqrt(PI) * rdl_exp(-x * x) * sum;
}

double rdl_softplus(double x) {
    const double small = rdl_exp(-fabs(x));
    return (x > 0 ? x : 0) + (small < 0x1p-18 ? small - small * small / 2 : rdl_log(1 + small));
}

double rdl_sin(double x) {
    const double angle = remainder(x, 2 * PI);
    double sum = 1;
    for (int odd = 29; odd > 1; odd -= 2)
        sum = 1 - sum * (angle * angle / (odd * (odd - 1)));
    return angle * sum;
}

double rdl_cos(double x) { return rdl_sin(remainder(x, 2 * PI) + PI / 2); }

double rdl_atan(double x) {
    if (isinf(x)) return copysign(PI / 2, x);
    for (int halving = 0; halving < 3; halving++)
        x /= 1 + sqrt(1 + x * x);
    double sum = 0;
    for (int odd = 19; odd > 0; odd -= 2)
        sum = 1.0 / odd - sum * x * x;
    return 8 * x * sum;
}

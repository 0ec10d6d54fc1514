#include <math.h>

#include "reference.h"

/* The neighbour of the exact sum that has an odd significand, unless the sum is a double. */
static double add_to_odd(double a, double b) {
    const double sum = a + b;
    if (!isfinite(sum)) return sum;
    const double error = fabs(a) >= fabs(b) ? b - (sum - a) : a - (sum - b);
    if (error == 0 || reference_bits(RDL_FLOAT64, sum) % 2 == 1) return sum;
    return nextafter(sum, copysign(INFINITY, error));
}

static double apply(const rdl_scheme *scheme, double x, const uint32_t *random, int64_t index) {
    if (!scheme) return x;
    const reference_scaling unscaled = {.divisor = 1, .scale = 1};
    return reference_element(scheme, RDL_FLOAT64, x, unscaled, random[index]);
}

double reference_sum(const rdl_scheme *const schemes[RDL_ROLES], int64_t chunk, const double *a,
                     const double *b, int64_t depth, const uint32_t *const random[RDL_ROLES]) {
    double total = 0;
    for (int64_t first = 0; first < depth; first += chunk) {
        double sum = 0;
        for (int64_t k = first; k < rdl_min(first + chunk, depth); k++) {
            const double product =
                apply(schemes[RDL_ROLE_PRODUCT], a[k] * b[k], random[RDL_ROLE_PRODUCT], k);
            sum = apply(schemes[RDL_ROLE_ACCUMULATOR], add_to_odd(sum, product),
                        random[RDL_ROLE_ACCUMULATOR], k);
        }
        total = apply(schemes[RDL_ROLE_TOTAL], add_to_odd(total, sum), random[RDL_ROLE_TOTAL],
                      first / chunk);
    }
    total = reference_fl(RDL_FLOAT32, total);
    return total == 0 ? 0 : total;
}

rdl_digits reference_digits(const uint64_t *values, int64_t count) {
    rdl_digits digits = {0, 0x80000000};
    for (int64_t i = 0; i < count; i++) {
        const uint32_t magnitude = (uint32_t)values[i] & 0x7FFFFFFF;
        digits.any_bits |= (uint32_t)values[i];
        if (magnitude != 0 && magnitude < digits.least) digits.least = magnitude;
    }
    return digits;
}

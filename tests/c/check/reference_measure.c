#include <math.h>

#include "reference.h"

static double larger(double a, double b) { return isnan(a) || a > b ? a : b; }

static double higher(double a, double b) {
    return a == 0 && b == 0 && signbit(b) ? a : larger(a, b);
}

double reference_largest(reference_extremes extremes) {
    return larger(extremes.above, extremes.below);
}

reference_extremes reference_merge(rdl_scale_rule rule, reference_extremes earlier,
                                   reference_extremes later) {
    if (rule == RDL_SCALE_RANGE) {
        return (reference_extremes){higher(earlier.above, later.above),
                                    higher(earlier.below, later.below)};
    }
    if (rule == RDL_SCALE_SIGNED_MAX) {
        const double challenger = reference_largest(later);
        return isnan(challenger) || challenger > reference_largest(earlier) ? later : earlier;
    }
    return (reference_extremes){larger(earlier.above, later.above),
                                larger(earlier.below, later.below)};
}

reference_extremes reference_measure(rdl_scale_rule rule, rdl_dtype dtype, const uint64_t *values,
                                     int64_t count) {
    reference_extremes extremes = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        const double x = reference_value(dtype, values[i]);
        if (rule == RDL_SCALE_RANGE) {
            const reference_extremes own = {isnan(x) ? NAN : x, isnan(x) ? NAN : -x};
            extremes = i == 0 ? own : reference_merge(rule, extremes, own);
            continue;
        }
        const bool below = (rule == RDL_SCALE_MINMAX || rule == RDL_SCALE_SIGNED_MAX) && signbit(x);
        const reference_extremes one = {below ? 0 : fabs(x), below ? fabs(x) : 0};
        extremes = reference_merge(rule, extremes, one);
    }
    return extremes;
}

int64_t reference_find(rdl_dtype dtype, const uint64_t *values, int64_t count, bool nan,
                       bool infinity) {
    for (int64_t i = 0; i < count; i++) {
        const double x = reference_value(dtype, values[i]);
        if ((nan && isnan(x)) || (infinity && isinf(x))) return i;
    }
    return -1;
}

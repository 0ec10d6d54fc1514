/* Every search here is a walk over the entries as they were given. */
#include <math.h>

#include "reference.h"

/* The nearest entries at or below `t` and at or above it; past either end, that end twice. */
static void neighbours_of(const rdl_entries *entries, double t, double *lo, double *hi) {
    *lo = -INFINITY;
    *hi = INFINITY;
    for (int code = 0; code < entries->count; code++) {
        const double entry = entries->values[code];
        if (entry <= t && entry > *lo) *lo = entry;
        if (entry >= t && entry < *hi) *hi = entry;
    }
    if (isinf(*lo)) *lo = *hi;
    if (isinf(*hi)) *hi = *lo;
}

double reference_codebook_threshold(const rdl_cast *cast, rdl_dtype dtype, double t) {
    double lo, hi;
    neighbours_of(cast->element.entries, t, &lo, &hi);
    const double passed = reference_fl(dtype, t < 0 ? hi - t : t - lo);
    const double d = lo < hi ? reference_fl(dtype, passed / reference_fl(dtype, hi - lo)) : 0;
    return ldexp(1, cast->random_bits) - rint(ldexp(d, cast->random_bits));
}

double reference_codebook_round(const rdl_cast *cast, rdl_dtype dtype, double t, uint32_t random) {
    if (isnan(t)) return NAN;
    double lo, hi;
    neighbours_of(cast->element.entries, t, &lo, &hi);
    const double middle = reference_fl(RDL_FLOAT32, (lo + hi) / 2);
    const double threshold = middle == hi ? lo : middle;
    switch (cast->rounding) {
    case RDL_ROUND_NEAREST_AWAY: return t > threshold || (t == threshold && t > 0) ? hi : lo;
    case RDL_ROUND_TOWARD_ZERO: return fabs(hi) < fabs(lo) ? hi : lo;
    case RDL_ROUND_UP: return hi;
    case RDL_ROUND_DOWN: return lo;
    case RDL_ROUND_STOCHASTIC:
        return (random >= reference_codebook_threshold(cast, dtype, t)) != (t < 0) ? hi : lo;
    default: return t > threshold ? hi : lo;
    }
}

double reference_codebook_near_zero(const rdl_element *element) {
    const rdl_cast nearest = {.element = *element, .rounding = RDL_ROUND_NEAREST};
    return reference_codebook_round(&nearest, RDL_FLOAT32, 0, 0);
}

int64_t reference_codebook_code(const rdl_entries *entries, double q, double t) {
    int64_t found = -1;
    for (int code = 0; code < entries->count; code++) {
        if (entries->values[code] == q && (found < 0 || t > q)) found = code;
    }
    return found;
}

double reference_codebook_next(const rdl_entries *entries, double entry) {
    double lo, hi;
    neighbours_of(entries, nextafter(entry, INFINITY), &lo, &hi);
    return hi;
}

/* Each trial rounds the group under scales that can be stored, with the feedback within the group,
 * so it judges the real result. A second trial follows it, with the scales that least squares would
 * give to its codes. */
#include "fit/search.h"

#include <math.h>
#include <roundel/fit.h>
#include <string.h>

typedef struct search_state {
    const rdl_fit_kernels *kernels;
    const rdl_fit_table *table;
    const rdl_fit_groups *groups;
    const rdl_fit_span *span;
    float total_weight;
    rdl_fit_column low, high; /* The values that the levels should span. */
    rdl_fit_column least;
    rdl_fit_scales *best, tried;
    rdl_fit_sums sums;
} search_state;

static bool is_affine(const rdl_scheme *scheme) {
    return scheme->offset_format || rdl_scheme_stores_zero_points(scheme);
}

static float larger(float a, float b) { return a > b ? a : b; }

static void measure(search_state *s) {
    const rdl_fit_span *span = s->span;
    const rdl_scheme *offsets = s->table->scheme->offset_format;
    const bool floats_free = offsets && offsets->cast.element.is_signed;
    for (int i = 0; i < RDL_FIT_ROWS; i++)
        s->low[i] = s->high[i] = floats_free ? span->targets[0][i] : 0;
    for (int64_t j = 0; j < span->count; j++) {
        s->total_weight += span->weights[j];
        for (int i = 0; i < RDL_FIT_ROWS; i++) {
            s->low[i] = -larger(-s->low[i], -span->targets[j][i]);
            s->high[i] = larger(s->high[i], span->targets[j][i]);
        }
    }
}

static void try_wish(search_state *s, const rdl_fit_wish *wish) {
    rdl_fit_grant(s->table, s->groups, wish, &s->tried);
    s->kernels->attempt(s->span, &s->tried, &s->sums);
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        if (!(s->sums.rr[i] < s->least[i])) continue;
        s->least[i] = s->sums.rr[i];
        s->best->scale[i] = s->tried.scale[i];
        s->best->zero_point[i] = s->tried.zero_point[i];
        s->best->offset[i] = s->tried.offset[i];
    }
}

/* A step is at most a quarter of the scale, which so keeps its sign. */
static void try_least_squares(search_state *s) {
    const float per_weight = s->table->scheme->offset_format ? 1 / s->total_weight : 0;
    rdl_fit_wish wish;
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        const float q = s->sums.q[i] * per_weight, r = s->sums.r[i] * per_weight;
        const float step = (s->sums.rq[i] - q * s->sums.r[i]) / (s->sums.qq[i] - q * s->sums.q[i]);
        const float scale = s->tried.scale[i];
        wish.scale[i] = scale + (4 * fabsf(step) < fabsf(scale) ? step : 0);
        wish.level[i] = q + s->tried.zero_point[i];
        wish.value[i] = q * scale - s->tried.offset[i] + r;
    }
    try_wish(s, &wish);
}

/* Scales of one sign that reach `factor` times as far as the values. */
static void try_reach(search_state *s, float factor, bool negative) {
    const rdl_element *element = &s->table->scheme->cast.element;
    const float per_max = element->max > 0 ? (float)(1 / element->max) : 0;
    const float per_min = element->min < 0 ? (float)(1 / element->min) : 0;
    const float *to_max = negative ? s->low : s->high, *to_min = negative ? s->high : s->low;
    rdl_fit_wish wish;
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        const float size = larger(fabsf(to_max[i] * per_max), fabsf(to_min[i] * per_min));
        wish.scale[i] = (negative ? -factor : factor) * size;
        wish.level[i] = wish.value[i] = 0;
    }
    try_wish(s, &wish);
}

/* Levels that leave out these shares of the values' range, at the bottom and at the top. */
static void try_range(search_state *s, float bottom, float top) {
    const rdl_element *element = &s->table->scheme->cast.element;
    const float per_steps = (float)(1 / (element->max - element->min));
    rdl_fit_wish wish;
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        const float range = s->high[i] - s->low[i];
        wish.scale[i] = range * (1 - bottom - top) * per_steps;
        wish.level[i] = (float)(element->max + element->min) / 2;
        wish.value[i] = (s->high[i] + s->low[i] + range * (bottom - top)) / 2;
    }
    try_wish(s, &wish);
}

/* A long group's extremes may be far beyond the rest of it. */
static void narrow_range(search_state *s) {
    rdl_fit_column low, high, least, chosen;
    memcpy(low, s->low, sizeof low);
    memcpy(high, s->high, sizeof high);
    float factor = 1;
    for (int trial = 0; trial < 8; trial++) {
        for (int i = 0; i < RDL_FIT_ROWS; i++) {
            s->low[i] = low[i] * factor;
            s->high[i] = high[i] * factor;
        }
        if (is_affine(s->table->scheme)) {
            try_range(s, 0, 0);
        } else {
            try_reach(s, 1, false);
        }
        for (int i = 0; i < RDL_FIT_ROWS; i++) {
            if (trial > 0 && !(s->sums.rr[i] < least[i])) continue;
            least[i] = s->sums.rr[i];
            chosen[i] = factor;
        }
        factor *= 0.8125F;
    }
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        s->low[i] = low[i] * chosen[i];
        s->high[i] = high[i] * chosen[i];
    }
}

/* The distance between the two highest levels, as a share of `whole`. */
static float top_step(const rdl_element *element, double whole, bool is_long) {
    const int64_t count = rdl_element_value_count(element);
    const double step = element->max - rdl_element_value_at(element, rdl_max(0, count - 2));
    return (float)fmin(fmax(step / whole, is_long ? 1 / 16.0 : 0), 1 / 3.0);
}

/* Only where the scheme's own rule may give one: another tool that reads it expects none. */
static bool may_be_negative(const rdl_scheme *scheme) {
    const rdl_element *element = &scheme->cast.element;
    return (scheme->scale == RDL_SCALE_SIGNED_MAX || scheme->scale == RDL_SCALE_MSE) &&
           element->min < 0 && element->min != -element->max &&
           scheme->scale_format->cast.element.is_signed;
}

static void search_reaches(search_state *s, bool is_long) {
    const rdl_scheme *scheme = s->table->scheme;
    if (rdl_rule_has(scheme->scale, RDL_RULE_POWER_OF_TWO)) {
        for (int i = 0; i < 3; i++)
            try_reach(s, 0.375F * (float)(1 << i), false);
        return;
    }
    const float step = top_step(&scheme->cast.element, scheme->cast.element.reach, is_long);
    const int signs = 1 + may_be_negative(scheme), trials = 20 / signs;
    for (int trial = 0; trial < signs * trials; trial++) {
        const float place = (float)(trial % trials) / (float)(trials - 1);
        try_reach(s, 1 + step * (2.75F * place - 1.25F), trial >= trials);
        try_least_squares(s);
    }
}

static void search_ranges(search_state *s, bool is_long) {
    enum { SIDE = 5 };
    const rdl_element *element = &s->table->scheme->cast.element;
    const float step = top_step(element, element->max - element->min, is_long);
    for (int bottom = 0; bottom < SIDE; bottom++) {
        for (int top = 0; top < SIDE; top++) {
            try_range(s, step * (0.3125F * (float)bottom - 0.5F),
                      step * (0.3125F * (float)top - 0.5F));
            try_least_squares(s);
        }
    }
}

void rdl_fit_search(const rdl_fit_kernels *kernels, const rdl_fit_table *table,
                    const rdl_fit_groups *groups, const rdl_fit_span *span, rdl_fit_scales *best) {
    search_state s = {kernels, table, groups, span, .best = best};
    kernels->attempt(span, best, &s.sums);
    memcpy(s.least, s.sums.rr, sizeof s.least);
    measure(&s);
    const bool is_long = span->count > RDL_LONGEST_FED_GROUP;
    if (is_long) narrow_range(&s);
    (is_affine(table->scheme) ? search_ranges : search_reaches)(&s, is_long);
}

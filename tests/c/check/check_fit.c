#include <math.h>

#include "harness.h"
#include "kernels/fit/fit.h"

enum { ROWS = RDL_FIT_ROWS, LONGEST = 9 };

static void fill(float *values, int64_t count, double size) {
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(size * (2 * draw_fraction() - 1));
}

static void *new_floats(const char *name, int64_t count, double size) {
    float *values = buffer_new(name, BUFFER_ALIGNED, NULL, count, sizeof(float));
    fill(values, count, size);
    return buffer_freeze(values);
}

/* By trying every code. The draws are seeded, and none is a tie. */
static float nearest_level(const rdl_element *element, float x, float zero_point) {
    const double held = fmin(fmax((double)x + zero_point, element->min), element->max);
    double best = INFINITY;
    for (uint64_t code = 0; code < UINT64_C(1) << element->bits; code++) {
        const double level = reference_decode(element, code);
        const bool is_used = level >= element->min && level <= element->max;
        if (is_used && fabs(level - held) < fabs(best - held)) best = level;
    }
    return (float)best - zero_point;
}

static void draw_scales(const rdl_element *element, rdl_fit_scales *scales) {
    fill(scales->scale, ROWS, 2 / element->reach);
    fill(scales->offset, ROWS, draw_one_in(2) ? 0.25 : 0);
    scales->scale[draw_between(0, ROWS - 1)] = element->has_zero ? 0 : 1;
    const bool is_whole = element->kind == RDL_ELEMENT_INTEGER && element->fraction_bits == 0;
    for (int i = 0; i < ROWS; i++)
        scales->zero_point[i] = is_whole ? (float)draw_between(0, (int)element->max) : 0;
}

/* `codes` and `sums` may each be NULL. */
static void check_row(const rdl_fit_span *span, const rdl_fit_scales *scales, int64_t step, int row,
                      uint32_t (*codes)[ROWS], const rdl_fit_sums *sums) {
    const rdl_element *element = &span->cast->element;
    float errors[LONGEST], rr = 0, rq = 0, qq = 0, sum_r = 0, sum_q = 0;
    for (int64_t j = span->count - 1; j >= 0; j--) {
        const float scale = scales[j * step].scale[row], offset = scales[j * step].offset[row];
        const float zero_point = scales[j * step].zero_point[row], w = span->weights[j];
        float target = span->targets[j][row];
        for (int64_t later = span->count - 1; span->feedback && later > j; later--)
            target = fmaf(span->feedback[j * span->count + later], errors[later], target);
        const float quotient = scale == 0 ? 0 : (target + offset) / scale;
        const float q = nearest_level(element, quotient, zero_point), y = q * scale - offset;
        errors[j] = span->values[j][row] - y;
        expect_real("errors", j * ROWS + row, span->errors[j][row], errors[j]);
        if (codes && reference_decode(element, codes[j][row]) - zero_point != q)
            report_failure("code %u is not that of level %g", codes[j][row], q);
        const float r = target - y;
        rr = fmaf(w * r, r, rr);
        rq = fmaf(w * r, q, rq);
        qq = fmaf(w * q, q, qq);
        sum_r = fmaf(w, r, sum_r);
        sum_q = fmaf(w, q, sum_q);
    }
    if (!sums) return;
    expect_real("rr", row, sums->rr[row], rr);
    expect_real("rq", row, sums->rq[row], rq);
    expect_real("qq", row, sums->qq[row], qq);
    expect_real("r", row, sums->r[row], sum_r);
    expect_real("q", row, sums->q[row], sum_q);
}

static rdl_fit_span draw_span(int64_t count) {
    static const char *const names[] = {"q4_0", "uint3", "int2", "mxint8",   "e2m1",
                                        "e4m3", "e3m2",  "nf4",  "dynamic8", "iq4_nl"};
    count = count % LONGEST + 1;
    return (rdl_fit_span){
        .cast = &scheme_named(names[draw_between(0, sizeof names / sizeof *names - 1)])->cast,
        .count = count,
        .values = new_floats("values", count * ROWS, 1),
        .targets = new_floats("targets", count * ROWS, 1),
        .weights = new_floats("weights", count, 3),
        .feedback = draw_one_in(3) ? NULL : new_floats("feedback", count * count, 0.25),
        .errors = buffer_new("errors", BUFFER_ALIGNED, NULL, count * ROWS, sizeof(float))};
}

static void trial_attempt(const check_target *target, int64_t count) {
    const rdl_fit_span span = draw_span(count);
    rdl_fit_scales scales;
    rdl_fit_sums sums;
    draw_scales(&span.cast->element, &scales);
    target->fit->attempt(&span, &scales, &sums);
    for (int row = 0; row < ROWS; row++)
        check_row(&span, &scales, 0, row, NULL, &sums);
}

static void trial_encode(const check_target *target, int64_t count) {
    const rdl_fit_span span = draw_span(count);
    const int64_t step = draw_one_in(2);
    rdl_fit_scales scales[LONGEST];
    for (int j = 0; j < LONGEST; j++)
        draw_scales(&span.cast->element, &scales[j]);
    uint32_t(*codes)[ROWS] = buffer_new("codes", BUFFER_ALIGNED, NULL, span.count * ROWS, 4);
    target->fit->encode(&span, scales, step, codes);
    for (int row = 0; row < ROWS; row++)
        check_row(&span, scales, step, row, codes, NULL);
}

const check_kernel check_fit[] = {
    {"fit.attempt", NARROW, 40, trial_attempt, NULL},
    {"fit.encode", NARROW, 40, trial_encode, NULL},
    {0},
};

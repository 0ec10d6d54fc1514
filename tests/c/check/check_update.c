#include <math.h>
#include <stdio.h>

#include "harness.h"

static uint64_t weights[MAX_COUNT], gradients[MAX_COUNT], moments[RDL_MOMENTS][MAX_COUNT];

static float draw_constant(void) { return draw_one_in(12) ? 0 : (float)draw_fraction(); }

/* The kernel takes the constants as they come, so they need not be those of any settings. */
static rdl_update draw_update(void) {
    static const rdl_update_rule rules[] = {
        RDL_UPDATE_ADAM, RDL_UPDATE_ADAM, RDL_UPDATE_LAMB,    RDL_UPDATE_ADEMAMIX, RDL_UPDATE_LION,
        RDL_UPDATE_SGD,  RDL_UPDATE_LARS, RDL_UPDATE_RMSPROP, RDL_UPDATE_ADAGRAD};
    rdl_update update = {.rule = rules[draw_between(1, sizeof rules / sizeof *rules) - 1]};
    float *const constants[] = {&update.blend_keep,
                                &update.blend_take,
                                &update.first_correction,
                                &update.second_correction,
                                &update.epsilon,
                                &update.alpha,
                                &update.weight_decay,
                                &update.gradient_scale,
                                &update.look_ahead,
                                &update.decay,
                                &update.rate};
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        *constants[i] = draw_constant();
    for (int i = 0; i < RDL_MOMENTS; i++) {
        update.keep[i] = draw_constant();
        update.take[i] = draw_constant();
    }
    update.momentum = draw_one_in(2);
    update.nesterov = update.momentum && draw_one_in(2);
    update.coupled = draw_one_in(3);
    update.maximize = draw_one_in(3);
    return update;
}

static void *buffer_of(const char *name, const uint64_t *values, rdl_dtype dtype, int64_t count) {
    return buffer_new(name, BUFFER_UNALIGNED, values, count, rdl_dtype_size(dtype));
}

/* Fills in the span's buffers. */
static void draw_buffers(rdl_update_span *span, draw_mood mood, bool in_place) {
    const int64_t count = span->count;
    draw_values(mood, span->weight_dtype, weights, count);
    draw_values(mood, span->gradient_dtype, gradients, count);
    span->gradient = buffer_freeze(buffer_of("gradient", gradients, span->gradient_dtype, count));
    span->target = buffer_of("target", in_place ? weights : NULL, span->target_dtype, count);
    span->weight = in_place
                       ? span->target
                       : buffer_freeze(buffer_of("weight", weights, span->weight_dtype, count));
    for (rdl_moment moment = 0; moment < RDL_MOMENTS; moment++) {
        draw_values(mood, RDL_FLOAT32, moments[moment], count);
        for (int64_t i = 0; moment == RDL_SECOND_MOMENT && i < count; i++)
            moments[moment][i] &= INT32_MAX;
        if (!reference_keeps(span->update, moment)) continue;
        span->moments[moment] = buffer_of("moment", moments[moment], RDL_FLOAT32, count);
        if (span->directions) buffer_freeze(span->moments[moment]);
    }
}

static reference_step_result step_value(const rdl_update_span *span, int64_t i) {
    reference_state old = {.weight = (float)reference_value(span->weight_dtype, weights[i])};
    for (int moment = 0; moment < RDL_MOMENTS; moment++)
        old.moments[moment] = (float)reference_value(RDL_FLOAT32, moments[moment][i]);
    return reference_update(span->update, old,
                            (float)reference_value(span->gradient_dtype, gradients[i]));
}

/* Returns whether the value is skipped. */
static bool expect_value(const rdl_update_span *span, int64_t i) {
    const reference_step_result next = step_value(span, i);
    if (span->directions) {
        expect_real("direction", i, buffer_real(span->target, i, RDL_FLOAT32), next.direction);
        return false;
    }
    expect_bits("weight", i, buffer_entry(span->target, i, rdl_dtype_size(span->target_dtype)),
                reference_bits(span->target_dtype, next.state.weight));
    for (int moment = 0; moment < RDL_MOMENTS; moment++) {
        if (!span->moments[moment]) continue;
        expect_real("moment", i, buffer_real(span->moments[moment], i, RDL_FLOAT32),
                    next.state.moments[moment]);
    }
    if (report_failed()) {
        report_failure("from weight %a, gradient %a",
                       reference_value(span->weight_dtype, weights[i]),
                       reference_value(span->gradient_dtype, gradients[i]));
    }
    return next.skipped;
}

static void trial_update(const check_target *target, int64_t count) {
    const rdl_update update = draw_update();
    rdl_update_span span = {.update = &update, .count = count};
    /* Lion's direction is a sign, which a NaN does not settle. */
    span.directions = draw_one_in(6);
    const draw_mood mood =
        span.directions && update.rule == RDL_UPDATE_LION ? DRAW_TAME : draw_any_mood();
    span.weight_dtype = draw_dtype(target);
    span.gradient_dtype = draw_one_in(4) ? draw_dtype(target) : span.weight_dtype;
    span.target_dtype = span.directions || draw_one_in(4) ? RDL_FLOAT32 : span.weight_dtype;
    draw_buffers(&span, mood,
                 !span.directions && span.target_dtype == span.weight_dtype && draw_one_in(2));
    report_describe(", rule %d, %s weights, %s gradients%s", (int)update.rule,
                    dtype_name(span.weight_dtype), dtype_name(span.gradient_dtype),
                    span.directions ? ", directions" : "");

    const int64_t skipped = target->kernels.narrow->only.update(&span);
    uint64_t expected = 0;
    for (int64_t i = 0; i < count && !report_failed(); i++)
        expected += expect_value(&span, i);
    if (!report_failed()) expect_bits("skipped", 0, (uint64_t)skipped, expected);
}

/* A stored moment as the reference sees it. */
typedef struct packed_case {
    rdl_scheme *scheme;
    uint64_t codes[MAX_COUNT], scales[MAX_COUNT];
} packed_case;

static rdl_scheme *parse_state(rdl_moment moment, int format, int length, bool stochastic) {
    static const char *const formats[][2] = {
        {"float:exp=6,man=1,specials=fn,scale=pow2_ceil,scale_min=2^-90,quotient=reciprocal",
         "float:exp=7,man=1,specials=fnu,scale=pow2_ceil,scale_min=2^-60,quotient=reciprocal"},
        {"e5m2:scale=pow2_ceil,scale_min=2^-100",
         "float:exp=6,man=2,specials=fnu,scale=pow2_ceil,scale_min=2^-90"},
        {"e3m4:scale=pow2_ceil,scale_min=2^-126",
         "float:exp=3,man=5,specials=fnu,scale=pow2_ceil,scale_min=2^-126"},
        {"e4m3:scale=absmax", "float:exp=5,man=3,specials=fnu,scale=absmax,scale_min=2^-100"}};
    char text[256];
    snprintf(text, sizeof text, "%s,group=flat%d,overflow=saturate,rounding=%s",
             formats[format][moment == RDL_SECOND_MOMENT], length,
             stochastic ? "stochastic" : "nearest");
    rdl_scheme *scheme = NULL;
    if (rdl_scheme_parse(text, &scheme) != RDL_OK) report_failure("%s", rdl_last_error());
    return scheme;
}

/* Fills in `moments` too. Zeros, subnormals and large scales each change the kernel's path. */
static void draw_packed(packed_case *packed, rdl_moment moment, int64_t count) {
    const rdl_element *element = &packed->scheme->cast.element;
    const int64_t length = packed->scheme->group.length;
    const int lowest = draw_one_in(4) ? 0 : (int)element->max_code - (6 << element->man);
    const int exponent = draw_one_in(6) ? draw_between(-60, 50) : -ilogb(element->max);
    for (int64_t i = 0; i < count; i++) {
        const double scale = ldexp(1 + draw_fraction(), exponent + draw_between(-1, 1));
        if (i % length == 0) packed->scales[i / length] = reference_bits(RDL_FLOAT32, scale);
        packed->codes[i] = (uint64_t)draw_between(lowest, (int)element->max_code);
        if (element->is_signed) packed->codes[i] |= draw_bits(1) << 7;
        moments[moment][i] = reference_bits(
            RDL_FLOAT32, reference_decode(element, packed->codes[i]) *
                             reference_value(RDL_FLOAT32, packed->scales[i / length]));
    }
}

static reference_scaling packed_scaling(const rdl_scheme *scheme, rdl_moment moment, int64_t i) {
    const int64_t length = scheme->group.length;
    const reference_extremes extremes = reference_measure(
        scheme->scale, RDL_FLOAT32, moments[moment] + i / length * length, length);
    return reference_scale(scheme, RDL_FLOAT32, extremes, 1).scaling;
}

/* Puts the draws on either side of the thresholds of one moment's new values. */
static void aim_random(const rdl_scheme *scheme, rdl_moment moment, int64_t count,
                       uint64_t *random) {
    reference_scaling scaling = {0};
    for (int64_t i = 0; i < count; i++) {
        if (i % scheme->group.length == 0) scaling = packed_scaling(scheme, moment, i);
        const double x = reference_value(RDL_FLOAT32, moments[moment][i]);
        const double t = reference_quotient(scheme, RDL_FLOAT32, x, scaling);
        const double close = reference_threshold(&scheme->cast, t) - draw_between(0, 1);
        random[i] = close >= 0 && close < 65536 ? (uint64_t)close : draw_bits(16);
    }
}

static void expect_packed(const rdl_fused_moment *stored, rdl_moment moment, int64_t count,
                          const uint64_t *random) {
    const rdl_scheme *scheme = stored->scheme;
    reference_scaling scaling = {0};
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        if (i % scheme->group.length == 0) {
            const int64_t group = i / scheme->group.length;
            scaling = packed_scaling(scheme, moment, i);
            expect_real("scale", group, buffer_real(stored->scales, group, RDL_FLOAT32),
                        scaling.scale);
        }
        const double x = reference_value(RDL_FLOAT32, moments[moment][i]);
        const double q = reference_element(scheme, RDL_FLOAT32, x, scaling, (uint32_t)random[i]);
        const int64_t code = reference_encode(&scheme->cast.element, q, x);
        if (!expect_bits("code", i, stored->codes[i], (uint64_t)code))
            report_failure("of %s, from %a, R %d", scheme->text, x, (int)random[i]);
    }
}

/* Leaves the new weights and moments in place of the old, and returns how many it skipped. */
static uint64_t step_reference(const rdl_update_span *span) {
    uint64_t skipped = 0;
    for (int64_t i = 0; i < span->count; i++) {
        const reference_step_result next = step_value(span, i);
        weights[i] = reference_bits(span->target_dtype, next.state.weight);
        for (int moment = 0; moment < RDL_MOMENTS; moment++)
            moments[moment][i] = reference_bits(RDL_FLOAT32, next.state.moments[moment]);
        skipped += next.skipped;
    }
    return skipped;
}

static void trial_fused(const check_target *target, int64_t count) {
    static packed_case packed[RDL_MOMENTS];
    static uint64_t random[MAX_COUNT];
    const int length = 64 << (draw_one_in(8) ? draw_between(2, 5) : draw_between(0, 1));
    const int format = draw_between(0, 3);
    const bool stochastic = !draw_one_in(4);
    count =
        length * (int64_t)draw_between(1, draw_one_in(8) || length > 128 ? MAX_COUNT / length : 3);
    rdl_update update = draw_update();
    update.momentum |= update.rule == RDL_UPDATE_SGD || update.rule == RDL_UPDATE_LARS;
    rdl_fused_span span = {.values = {.update = &update, .count = count}};
    rdl_update_span *values = &span.values;
    values->weight_dtype = values->gradient_dtype = draw_dtype(target);
    values->target_dtype = draw_one_in(4) ? RDL_FLOAT32 : values->weight_dtype;
    draw_buffers(values, draw_one_in(2) ? DRAW_TAME : draw_any_mood(),
                 values->target_dtype == values->weight_dtype);
    report_describe(", but %d, rule %d, %s", (int)count, (int)update.rule,
                    dtype_name(values->weight_dtype));
    rdl_moment aimed = RDL_MOMENTS;
    for (rdl_moment i = 0; i < RDL_MOMENTS; i++) {
        packed[i].scheme = values->moments[i] ? parse_state(i, format, length, stochastic) : NULL;
        if (!packed[i].scheme) continue;
        draw_packed(&packed[i], i, count);
        span.moments[i] = (rdl_fused_moment){
            packed[i].scheme, buffer_new("codes", BUFFER_UNALIGNED, packed[i].codes, count, 1),
            buffer_of("scales", packed[i].scales, RDL_FLOAT32, count / length)};
        if (aimed == RDL_MOMENTS || draw_one_in(2)) aimed = i;
    }
    const uint64_t expected = step_reference(values);
    if (stochastic && !report_failed()) {
        aim_random(packed[aimed].scheme, aimed, count, random);
        span.random = buffer_freeze(buffer_new("random", BUFFER_PADDED, random, count, 4));
    }

    const int64_t skipped = target->kernels.narrow->only.update_fused(&span);
    expect_bits("skipped", 0, (uint64_t)skipped, expected);
    const int64_t size = rdl_dtype_size(values->target_dtype);
    for (int64_t i = 0; i < count && !report_failed(); i++)
        expect_bits("weight", i, buffer_entry(values->target, i, size), weights[i]);
    for (rdl_moment i = 0; i < RDL_MOMENTS; i++) {
        if (packed[i].scheme) expect_packed(&span.moments[i], i, count, random);
        rdl_scheme_free(packed[i].scheme);
    }
}

static void bench_update(const check_target *target) {
    const rdl_update update = {.rule = RDL_UPDATE_ADAM,
                               .keep = {0.5F, 0.5F},
                               .take = {0.5F, 0.5F},
                               .second_correction = 1,
                               .epsilon = 1,
                               .decay = 1,
                               .rate = 0x1p-10F};
    rdl_update_span span = {.update = &update, .count = MAX_COUNT};
    span.weight_dtype = span.gradient_dtype = span.target_dtype = RDL_FLOAT32;
    draw_buffers(&span, DRAW_TAME, true);
    for (timer t = timer_start("Adam"); timer_continues(&t);)
        target->kernels.narrow->only.update(&span);
}

static void trial_squares(const check_target *target, int64_t count) {
    const rdl_dtype drawn = draw_dtype(target);
    const rdl_dtype dtype = drawn == RDL_FLOAT64 ? RDL_FLOAT32 : drawn;
    draw_values(draw_any_mood(), dtype, weights, count);
    const void *values = buffer_freeze(buffer_of("values", weights, dtype, count));
    report_describe(", %s", dtype_name(dtype));
    expect_real("sum", 0, target->kernels.wide->only.squares(values, dtype, count),
                reference_squares(weights, dtype, count));
}

static void bench_squares(const check_target *target) {
    draw_values(DRAW_TAME, RDL_FLOAT32, weights, MAX_COUNT);
    const void *values = buffer_of("values", weights, RDL_FLOAT32, MAX_COUNT);
    for (timer t = timer_start("float32"); timer_continues(&t);)
        target->kernels.wide->only.squares(values, RDL_FLOAT32, MAX_COUNT);
}

const check_kernel check_update[] = {
    {"update.update", NARROW, 2000, trial_update, bench_update},
    {"update.fused", NARROW, 800, trial_fused, NULL},
    {"update.squares", WIDE, 510, trial_squares, bench_squares},
    {0},
};

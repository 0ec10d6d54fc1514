#include <math.h>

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

/* Returns whether the value is skipped. */
static bool expect_value(const rdl_update_span *span, int64_t i) {
    reference_state old = {.weight = (float)reference_value(span->weight_dtype, weights[i])};
    for (int moment = 0; moment < RDL_MOMENTS; moment++)
        old.moments[moment] = (float)reference_value(RDL_FLOAT32, moments[moment][i]);
    const float gradient = (float)reference_value(span->gradient_dtype, gradients[i]);
    const reference_step_result next = reference_update(span->update, old, gradient);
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
    if (report_failed()) report_failure("from weight %a, gradient %a", old.weight, gradient);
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
    {"update.squares", WIDE, 510, trial_squares, bench_squares},
    {0},
};

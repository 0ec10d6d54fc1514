#include <inttypes.h>
#include <math.h>

#include "harness.h"

typedef enum operation { ROUND, ENCODE, DECODE, CLIPS } operation;

/* A span as the reference sees it. */
typedef struct cast_case {
    operation kind;
    const rdl_scheme *scheme;
    rdl_dtype dtype;
    int64_t count, groups;
    int shift;
    bool ordinary, keep_positive;
    uint64_t values[MAX_COUNT], random[MAX_COUNT], codes[MAX_COUNT];
    reference_extremes extremes[MAX_COUNT];
    reference_scaling scalings[MAX_COUNT];
} cast_case;

static cast_case *case_new(operation kind, const rdl_scheme *scheme, rdl_dtype dtype, int64_t count,
                           int shift) {
    static cast_case storage;
    cast_case *test = &storage;
    test->kind = kind;
    test->scheme = scheme;
    test->dtype = dtype;
    test->count = count;
    test->keep_positive = false;
    test->shift = rdl_scale_is_computed(scheme) ? shift : RDL_ONE_SCALE;
    test->groups = count == 0 ? 1 : ((count - 1) >> test->shift) + 1;
    return test;
}

static int64_t group_size(const cast_case *test, int64_t group) {
    return rdl_min(INT64_C(1) << test->shift, test->count - (group << test->shift));
}

static double value_at(const cast_case *test, int64_t i) {
    return reference_value(test->dtype, test->values[i]);
}

static reference_scaling scaling_at(const cast_case *test, int64_t i) {
    reference_scaling scaling = test->scalings[i >> test->shift];
    scaling.keep_positive = test->keep_positive;
    return scaling;
}

static double element_at(const cast_case *test, int64_t i) {
    return reference_element(test->scheme, test->dtype, value_at(test, i), scaling_at(test, i),
                             (uint32_t)test->random[i]);
}

static double quotient_at(const cast_case *test, int64_t i) {
    return reference_quotient(test->scheme, test->dtype, value_at(test, i), scaling_at(test, i));
}

static void derive_scalings(cast_case *test) {
    const rdl_scheme *scheme = test->scheme;
    test->ordinary = rdl_scale_is_computed(scheme);
    if (!rdl_scale_is_computed(scheme)) {
        test->scalings[0] = reference_fixed_scaling(scheme, test->dtype);
        return;
    }
    static reference_moved moved[MAX_COUNT];
    for (int64_t group = 0; group < test->groups; group++) {
        moved[group] = reference_move(scheme, test->dtype,
                                      reference_measure(scheme->scale, test->dtype,
                                                        test->values + (group << test->shift),
                                                        group_size(test, group)));
        test->extremes[group] = moved[group].extremes;
    }
    const double outer = reference_outer(scheme, test->extremes, test->groups);
    for (int64_t group = 0; group < test->groups; group++) {
        test->scalings[group] =
            reference_scale(scheme, test->dtype, test->extremes[group], outer).scaling;
        test->scalings[group].addend = moved[group].addend;
        test->scalings[group].offset = moved[group].offset;
        test->ordinary &= reference_is_ordinary(scheme, test->dtype, test->extremes[group],
                                                test->scalings[group]);
    }
}

static void draw_groups(cast_case *test, draw_mood mood) {
    for (int64_t group = 0; group < test->groups; group++) {
        draw_values(mood, test->dtype, test->values + (group << test->shift),
                    group_size(test, group));
    }
    derive_scalings(test);
}

/* Moves values onto ties under their own group's scale, leaving its largest magnitude alone. */
static void aim_within_groups(cast_case *test) {
    for (int64_t i = 0; i < test->count; i++) {
        const double largest = reference_largest(test->extremes[i >> test->shift]);
        const double aim = draw_around_grid(&test->scheme->cast) * scaling_at(test, i).scale;
        const double addend = scaling_at(test, i).addend, moved = value_at(test, i) + addend;
        if (test->scheme->offset_format && (aim <= 0 || moved <= 0)) continue;
        if (fabs(aim) < largest && fabs(moved) < largest) {
            test->values[i] = draw_near(test->dtype, aim - addend);
        }
    }
    derive_scalings(test);
}

static void draw_under_one_scale(cast_case *test) {
    /* Some spans hold nothing odd, since a kernel may have a shortcut for such vectors. */
    const bool hostile = !draw_one_in(4);
    derive_scalings(test);
    const reference_scaling scaling = test->scalings[0];
    for (int64_t i = 0; i < test->count; i++) {
        const double aim =
            (draw_around_grid(&test->scheme->cast) - scaling.zero_point) * scaling.scale;
        test->values[i] =
            hostile && draw_one_in(4) ? draw_hostile(test->dtype) : draw_near(test->dtype, aim);
    }
}

static void draw_case_values(cast_case *test) {
    if (!rdl_scale_is_computed(test->scheme)) {
        draw_under_one_scale(test);
        return;
    }
    const bool holds_nan = test->kind == ROUND || test->kind == CLIPS ||
                           test->scheme->scale_format->cast.element.nan_code >= 0;
    draw_groups(test, (draw_mood)draw_between(DRAW_TAME, holds_nan ? DRAW_WILD : DRAW_FINITE));
    aim_within_groups(test);
}

/* Most draws sit on either side of the value's own threshold, where an error shows. */
static void draw_random(cast_case *test) {
    const rdl_cast *cast = &test->scheme->cast;
    if (cast->rounding != RDL_ROUND_STOCHASTIC) return;
    for (int64_t i = 0; i < test->count; i++) {
        const double t = quotient_at(test, i);
        const double threshold = cast->element.entries
                                     ? reference_codebook_threshold(cast, test->dtype, t)
                                     : reference_threshold(cast, t);
        const double close = threshold - draw_between(0, 1);
        const bool usable = close >= 0 && close < ldexp(1, cast->random_bits) && !draw_one_in(4);
        test->random[i] = usable ? (uint64_t)close : draw_bits(cast->random_bits);
    }
}

/* A value that has no code is outside the contract, and becomes zero. */
static void derive_codes(cast_case *test) {
    const rdl_element *element = &test->scheme->cast.element;
    for (int64_t i = 0; i < test->count; i++) {
        int64_t code = reference_encode(element, element_at(test, i), quotient_at(test, i));
        if (code < 0) {
            test->values[i] = 0;
            code = reference_encode(element, element_at(test, i), quotient_at(test, i));
        }
        test->codes[i] = (uint64_t)code;
    }
}

/* A file may hold codes that encoding never writes. */
static void draw_codes(cast_case *test) {
    const rdl_element *element = &test->scheme->cast.element;
    for (int64_t i = 0; i < test->count; i++)
        test->codes[i] = draw_bits(element->bits);
    if (element->symmetric) test->ordinary = false;
}

static rdl_scaling scaling_of(const cast_case *test, rdl_dtype real) {
    static double divisors[MAX_COUNT], scales[MAX_COUNT], zero_points[MAX_COUNT];
    static double addends[MAX_COUNT], offsets[MAX_COUNT];
    rdl_scaling scaling = {.shift = test->shift, .ordinary = test->ordinary};
    if (test->scheme->scale == RDL_SCALE_NONE) return scaling;
    for (int64_t group = 0; group < test->groups; group++) {
        divisors[group] = test->scalings[group].divisor;
        scales[group] = test->scalings[group].scale;
        addends[group] = test->scalings[group].addend;
        offsets[group] = test->scalings[group].offset;
        zero_points[group] = test->scalings[group].zero_point;
    }
    const buffer_kind kind = test->shift == RDL_ONE_SCALE ? BUFFER_ALIGNED : BUFFER_PADDED;
    if (test->kind != DECODE) {
        scaling.divisor =
            buffer_freeze(buffer_of_reals("divisor", kind, divisors, test->groups, real));
    }
    if (test->kind != ENCODE) {
        scaling.scale = buffer_freeze(buffer_of_reals("scale", kind, scales, test->groups, real));
    }
    if (test->scheme->offset_format && test->kind != DECODE) {
        scaling.addend =
            buffer_freeze(buffer_of_reals("addend", kind, addends, test->groups, real));
    }
    if (test->scheme->offset_format && test->kind != ENCODE) {
        scaling.offset =
            buffer_freeze(buffer_of_reals("offset", kind, offsets, test->groups, real));
    }
    if (test->scheme->scale == RDL_SCALE_MINMAX || test->scheme->fixed_zero_point != 0) {
        scaling.zero_point =
            buffer_freeze(buffer_of_reals("zero_point", kind, zero_points, test->groups, real));
    }
    return scaling;
}

static int64_t entry_size(const cast_case *test, bool codes) {
    return codes ? rdl_code_size(test->scheme->cast.element.bits) : rdl_dtype_size(test->dtype);
}

static int64_t target_size(const cast_case *test) {
    return test->kind == CLIPS ? 1 : entry_size(test, test->kind == ENCODE);
}

static rdl_span span_of(const cast_case *test, rdl_dtype real, bool stream, bool in_place) {
    rdl_span span = {.scheme = test->scheme,
                     .dtype = test->dtype,
                     .count = test->count,
                     .scaling = scaling_of(test, real),
                     .stream = stream,
                     .subnormals = draw_one_in(3),
                     .keep_positive = test->keep_positive};
    const uint64_t *source = test->kind == DECODE ? test->codes : test->values;
    span.target = buffer_new("target", stream ? BUFFER_STREAMED : BUFFER_UNALIGNED,
                             in_place ? source : NULL, test->count, target_size(test));
    span.source = in_place
                      ? span.target
                      : buffer_freeze(buffer_new("source", BUFFER_UNALIGNED, source, test->count,
                                                 entry_size(test, test->kind == DECODE)));
    if (test->kind != DECODE && test->scheme->cast.rounding == RDL_ROUND_STOCHASTIC) {
        span.random =
            buffer_freeze(buffer_new("random", BUFFER_PADDED, test->random, test->count, 4));
    }
    return span;
}

static void call(const check_target *target, operation kind, const rdl_span *span) {
    if (kind == ROUND) target->values->round(span);
    if (kind == ENCODE) target->values->encode(span);
    if (kind == DECODE) target->values->decode(span);
    if (kind == CLIPS) target->values->clips(span);
    if (span->stream) target->values->fence();
}

static uint64_t expected_at(const cast_case *test, int64_t i) {
    if (test->kind == ENCODE) return test->codes[i];
    if (test->kind == CLIPS) {
        return reference_clips(test->scheme, test->dtype, value_at(test, i), scaling_at(test, i),
                               (uint32_t)test->random[i]);
    }
    const double q = test->kind == ROUND
                         ? element_at(test, i)
                         : reference_decode(&test->scheme->cast.element, test->codes[i]);
    return reference_bits(test->dtype,
                          reference_result(test->scheme, test->dtype, q, scaling_at(test, i)));
}

static void expect_target(const cast_case *test, const void *target) {
    for (int64_t i = 0; i < test->count; i++) {
        const uint64_t actual = buffer_entry(target, i, target_size(test));
        if (expect_bits("target", i, actual, expected_at(test, i))) continue;

        const reference_scaling scaling = scaling_at(test, i);
        if (test->kind == DECODE) {
            report_failure("from code 0x%" PRIx64, test->codes[i]);
        } else {
            report_failure("from 0x%" PRIx64 " = %a, R %" PRIu64, test->values[i],
                           value_at(test, i), test->scheme->cast.random_bits ? test->random[i] : 0);
        }
        report_failure("divisor %a, scale %a, zero point %.0f", scaling.divisor, scaling.scale,
                       scaling.zero_point);
        return;
    }
}

static bool takes(const check_target *target, operation kind, const rdl_scheme *scheme) {
    const bool stored = kind == ENCODE || kind == DECODE;
    if (stored && scheme->cast.overflow == RDL_OVERFLOW_UNBOUNDED) return false;
    return target->width == WIDE || rdl_fits_narrow_lanes(scheme, kind != ROUND);
}

static cast_case *draw_any_case(const check_target *target, operation kind, int64_t count) {
    const rdl_scheme *scheme = draw_scheme();
    while (!takes(target, kind, scheme))
        scheme = draw_scheme();
    const rdl_dtype dtype = draw_dtype(target);
    cast_case *test = case_new(kind, scheme, dtype, count, draw_shift(target->values->lanes));
    draw_case_values(test);
    return test;
}

/* An optimizer's spans have shortcuts of their own, which take whole chunks of float32 values. */
static cast_case *draw_state_case(operation kind) {
    const int64_t count = INT64_C(64) * draw_between(1, 3);
    cast_case *test = case_new(kind, draw_state_scheme(), RDL_FLOAT32, count, draw_between(6, 8));
    draw_case_values(test);
    if (draw_one_in(2)) return test;
    for (int64_t i = 0; i < count; i++)
        test->values[i] &= INT32_MAX;
    derive_scalings(test);
    return test;
}

static void trial(const check_target *target, operation kind, int64_t count) {
    const bool state = (kind == ENCODE || kind == DECODE) && draw_one_in(6);
    cast_case *test = state ? draw_state_case(kind) : draw_any_case(target, kind, count);
    const rdl_element *element = &test->scheme->cast.element;
    test->keep_positive = kind == ENCODE && element->max > 0 && element->min <= 0 && draw_one_in(4);
    draw_random(test);
    if (kind == ENCODE || kind == DECODE) derive_codes(test);
    if (kind == DECODE && draw_one_in(2)) draw_codes(test);
    if (draw_one_in(8)) test->ordinary = false;

    const bool stream = draw_one_in(4);
    const bool in_place = kind == ROUND && draw_one_in(4);
    rdl_span span = span_of(test, target->real, stream, in_place);
    span.lookahead = draw_one_in(2) ? 0 : draw_between(-8192, 8192);
    span.backward = span.lookahead < 0;
    report_describe(", %s, %s, shift %d%s%s%s%s", test->scheme->text, dtype_name(test->dtype),
                    test->shift, test->ordinary ? ", ordinary" : "", stream ? ", streamed" : "",
                    in_place ? ", in place" : "", test->keep_positive ? ", kept positive" : "");
    call(target, kind, &span);
    expect_target(test, span.target);
}

static void bench(const check_target *target, operation kind) {
    static const char *const schemes[] = {"e4m3",
                                          "e4m3:rounding=stochastic",
                                          "fixed:wl=8,fl=4",
                                          "int8",
                                          "uint8",
                                          "mxfp8",
                                          "mxfp4",
                                          "nvfp4",
                                          "dynamic8",
                                          "dynamic8:rounding=stochastic",
                                          "nf4"};
    for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++) {
        const rdl_scheme *scheme = scheme_named(schemes[i]);
        const int shift =
            scheme->group.length > 0 ? ilogb((double)scheme->group.length) : RDL_ONE_SCALE;
        cast_case *test = case_new(kind, scheme, target->real, MAX_COUNT, shift);
        draw_groups(test, DRAW_TAME);
        draw_random(test);
        derive_codes(test);
        const rdl_span span = span_of(test, target->real, false, false);
        for (timer t = timer_start(schemes[i]); timer_continues(&t);)
            call(target, kind, &span);
        buffers_release();
    }
}

static void trial_round(const check_target *target, int64_t count) { trial(target, ROUND, count); }
static void trial_encode(const check_target *target, int64_t count) {
    trial(target, ENCODE, count);
}
static void trial_decode(const check_target *target, int64_t count) {
    trial(target, DECODE, count);
}
static void trial_clips(const check_target *target, int64_t count) { trial(target, CLIPS, count); }
static void bench_clips(const check_target *target) { bench(target, CLIPS); }
static void bench_round(const check_target *target) { bench(target, ROUND); }
static void bench_encode(const check_target *target) { bench(target, ENCODE); }
static void bench_decode(const check_target *target) { bench(target, DECODE); }

const check_kernel check_cast[] = {
    {"cast.round", BOTH_WIDTHS, 5000, trial_round, bench_round},
    {"cast.encode", BOTH_WIDTHS, 4000, trial_encode, bench_encode},
    {"cast.decode", BOTH_WIDTHS, 1500, trial_decode, bench_decode},
    {"cast.clips", BOTH_WIDTHS, 1500, trial_clips, bench_clips},
    {0},
};

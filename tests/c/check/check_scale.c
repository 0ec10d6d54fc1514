#include <math.h>

#include "harness.h"

/* A batch as the reference sees it. */
typedef struct scale_case {
    const rdl_scheme *scheme;
    rdl_dtype dtype, real;
    int64_t count;
    int outer_shift;
    reference_extremes extremes[MAX_COUNT];
    double outer[MAX_COUNT]; /* One for each 2^outer_shift groups. */
    reference_group groups[MAX_COUNT];
} scale_case;

static scale_case storage;

static const rdl_element *format_of(const scale_case *test) {
    return &test->scheme->scale_format->cast.element;
}

static bool has_zero_points(const scale_case *test) {
    return test->scheme->scale == RDL_SCALE_MINMAX;
}

static double outer_at(const scale_case *test, int64_t i) {
    return test->outer[i >> test->outer_shift];
}

/* What the scale kernels are given: under scale=range, what the offsets have left. */
static reference_extremes draw_group(const scale_case *test, draw_mood mood) {
    return reference_move(test->scheme, test->dtype,
                          draw_extremes(mood, test->scheme->scale, test->dtype))
        .extremes;
}

static void draw_groups(scale_case *test, draw_mood mood) {
    for (int64_t i = 0; i < test->count; i++) {
        test->extremes[i] = draw_group(test, mood);
    }
    /* With an entry for every group, several in a row still share an outer scale. */
    const int64_t length =
        test->outer_shift == 0 ? draw_between(1, 9) : INT64_C(1) << test->outer_shift;
    test->outer[0] = 1;
    for (int64_t start = 0; start < test->count; start += length) {
        const int64_t size = rdl_min(length, test->count - start);
        const double outer = reference_outer(test->scheme, test->extremes + start, size);
        for (int64_t i = start; i < start + size; i++) {
            test->outer[i >> test->outer_shift] = outer;
            test->groups[i] = reference_scale(test->scheme, test->dtype, test->extremes[i], outer);
        }
    }
}

static bool is_computed(const rdl_scheme *scheme) { return rdl_scale_is_computed(scheme); }

static scale_case *draw_case(const check_target *target, int64_t count) {
    scale_case *test = &storage;
    test->scheme = draw_scheme_that(is_computed);
    test->dtype = draw_dtype(target);
    const bool narrow = test->dtype != RDL_FLOAT64 && rdl_fits_narrow_lanes(test->scheme, false);
    test->real = narrow && !draw_one_in(4) ? RDL_FLOAT32 : RDL_FLOAT64;
    test->count = count;
    test->outer_shift = draw_shift(target->values->lanes);
    if (test->scheme->scale_format->scale == RDL_SCALE_FIXED) test->outer_shift = RDL_ONE_SCALE;
    draw_groups(test, draw_any_mood());
    report_describe(", %s, %s, %s reals, outer shift %d", test->scheme->text,
                    dtype_name(test->dtype), dtype_name(test->real), test->outer_shift);
    return test;
}

/* With no arrays but the outer scales. */
static rdl_scale_batch batch_of(const scale_case *test) {
    rdl_scale_batch batch = {.scheme = test->scheme,
                             .dtype = test->dtype,
                             .real_size = rdl_dtype_size(test->real),
                             .count = test->count};
    if (!rdl_scale_is_nested(test->scheme)) return batch;
    const int64_t entries = test->count == 0 ? 1 : ((test->count - 1) >> test->outer_shift) + 1;
    const buffer_kind kind = test->outer_shift == RDL_ONE_SCALE ? BUFFER_ALIGNED : BUFFER_PADDED;
    batch.outer.scale =
        buffer_freeze(buffer_of_reals("outer", kind, test->outer, entries, RDL_FLOAT64));
    batch.outer.shift = test->outer_shift;
    return batch;
}

static rdl_extremes extremes_of(const scale_case *test) {
    return buffer_of_extremes(BUFFER_PADDED, test->scheme->scale, test->extremes, test->count,
                              test->real);
}

static void *room_for_reals(const scale_case *test, const char *name) {
    return buffer_new(name, BUFFER_PADDED, NULL, test->count, rdl_dtype_size(test->real));
}

static void *buffer_of_codes(const scale_case *test, const char *name, const rdl_element *element,
                             const uint64_t *codes) {
    return buffer_new(name, BUFFER_PADDED, codes, test->count, rdl_code_size(element->bits));
}

static rdl_scale_batch full_batch_of(const scale_case *test) {
    rdl_scale_batch batch = batch_of(test);
    batch.extremes = extremes_of(test);
    batch.scaling.divisor = room_for_reals(test, "divisor");
    batch.scaling.scale = room_for_reals(test, "scale");
    batch.codes = buffer_of_codes(test, "codes", format_of(test), NULL);
    if (has_zero_points(test)) {
        batch.scaling.zero_point = room_for_reals(test, "zero_point");
        batch.zero_codes = buffer_of_codes(test, "zero_codes", &test->scheme->cast.element, NULL);
    }
    return batch;
}

/* Nothing is owed for a NaN that has no code: such a tensor is refused. */
static void expect_code(const char *what, const void *codes, int64_t i, const rdl_element *element,
                        double value, double unrounded) {
    const int64_t code = reference_encode(element, value, unrounded);
    if (!codes || code < 0) return;
    expect_bits(what, i, buffer_entry(codes, i, rdl_code_size(element->bits)), (uint64_t)code);
}

static void expect_scaling(const rdl_scaling *actual, int64_t i, rdl_dtype real,
                           reference_scaling expected) {
    if (actual->divisor)
        expect_real("divisor", i, buffer_real(actual->divisor, i, real), expected.divisor);
    if (actual->scale) expect_real("scale", i, buffer_real(actual->scale, i, real), expected.scale);
    if (actual->zero_point) {
        expect_real("zero_point", i, buffer_real(actual->zero_point, i, real), expected.zero_point);
    }
}

static void describe_group(const scale_case *test, int64_t i) {
    report_failure("from above %a, below %a, outer %a", test->extremes[i].above,
                   test->extremes[i].below, outer_at(test, i));
}

/* A kernel may be cautious near the limits. It may not be far from them, or its fast paths would
 * go unused and no result would show it. */
static void expect_ordinary(const scale_case *test, bool claimed) {
    bool plainly = true;
    for (int64_t i = 0; i < test->count; i++) {
        reference_scaling scaling = test->groups[i].scaling;
        if (claimed &&
            !reference_is_ordinary(test->scheme, test->dtype, test->extremes[i], scaling)) {
            report_failure("scale[%d] is %a, which is not ordinary", (int)i, scaling.scale);
            return;
        }
        plainly &= fabs(scaling.scale) >= 4 * FLT_MIN;
        scaling.scale *= 4;
        plainly &= reference_is_ordinary(test->scheme, test->dtype, test->extremes[i], scaling);
    }
    if (plainly && !claimed) report_failure("ordinary scales are not reported as such");
}

static void trial_compute(const check_target *target, int64_t count) {
    const scale_case *test = draw_case(target, count);
    rdl_scale_batch batch = full_batch_of(test);
    if (draw_one_in(3)) {
        report_describe(", overlaid");
        *(draw_one_in(2) ? &batch.scaling.divisor : &batch.scaling.scale) = batch.extremes.above;
        if (has_zero_points(test)) batch.scaling.zero_point = batch.extremes.below;
    } else {
        buffer_freeze(batch.extremes.above);
        buffer_freeze(batch.extremes.below);
    }
    if (draw_one_in(6)) batch.scaling.divisor = NULL;
    if (draw_one_in(6)) batch.scaling.scale = NULL;
    if (draw_one_in(6)) batch.scaling.zero_point = NULL;

    const bool ordinary = target->kernels.wide->only.compute_scales(&batch);
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const reference_group group = test->groups[i];
        expect_scaling(&batch.scaling, i, test->real, group.scaling);
        expect_code("codes", batch.codes, i, format_of(test), group.element, group.held);
        expect_code("zero_codes", batch.zero_codes, i, &test->scheme->cast.element,
                    group.scaling.zero_point, 0);
        if (report_failed()) describe_group(test, i);
    }
    if (!report_failed()) expect_ordinary(test, ordinary);
}

static void trial_raw(const check_target *target, int64_t count) {
    const scale_case *test = draw_case(target, count);
    rdl_scale_batch batch = batch_of(test);
    batch.outer = (rdl_scaling){0}; /* It is not known yet. */
    batch.extremes = extremes_of(test);
    buffer_freeze(batch.extremes.above);
    buffer_freeze(batch.extremes.below);
    double *out = buffer_new("out", BUFFER_PADDED, NULL, count, sizeof *out);

    target->kernels.wide->only.raw_scales(&batch, out);
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const double expected = reference_held_raw(test->scheme, test->extremes[i]);
        if (!expect_real("out", i, out[i], expected)) describe_group(test, i);
    }
}

static void try_stored_codes(const check_target *target, int64_t count, bool given) {
    static uint64_t codes[MAX_COUNT], zero_codes[MAX_COUNT];
    const scale_case *test = draw_case(target, count);
    const rdl_element *element = &test->scheme->cast.element;
    for (int64_t i = 0; i < count; i++) {
        codes[i] = draw_bits(format_of(test)->bits);
        zero_codes[i] = draw_bits(element->bits);
    }
    rdl_scale_batch batch = batch_of(test);
    batch.codes = buffer_freeze(buffer_of_codes(test, "codes", format_of(test), codes));
    batch.scaling.scale = room_for_reals(test, "scale");
    if (has_zero_points(test)) {
        batch.zero_codes = buffer_freeze(buffer_of_codes(test, "zero_codes", element, zero_codes));
        batch.scaling.zero_point = room_for_reals(test, "zero_point");
    }

    if (given) batch.scaling.divisor = room_for_reals(test, "divisor");

    if (given) target->kernels.wide->only.given_scales(&batch);
    if (!given) target->kernels.wide->only.decode_scales(&batch);
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const double stored = reference_decode(format_of(test), codes[i]);
        const double scale = reference_stored_scale(test->scheme, stored, outer_at(test, i));
        const reference_scaling expected = {
            .divisor =
                reference_given_divisor(test->scheme, test->dtype, stored, outer_at(test, i)),
            .scale = given && isinf(scale) ? NAN : scale,
            .zero_point = reference_decode(element, zero_codes[i])};
        expect_scaling(&batch.scaling, i, test->real, expected);
        if (report_failed()) report_failure("from %a, outer %a", stored, outer_at(test, i));
    }
}

static void trial_decode(const check_target *target, int64_t count) {
    try_stored_codes(target, count, false);
}

static void trial_given(const check_target *target, int64_t count) {
    try_stored_codes(target, count, true);
}

/* With two levels several codes may stand for one stored scale, and any of them will do. */
static void expect_encoded(const scale_case *test, const void *codes, int64_t i, double scale) {
    const rdl_element *format = format_of(test);
    if (rdl_scale_is_nested(test->scheme)) {
        const double element =
            reference_decode(format, buffer_entry(codes, i, rdl_code_size(format->bits)));
        expect_real("decoded codes", i,
                    reference_stored_scale(test->scheme, element, outer_at(test, i)) + 0,
                    scale + 0);
    } else {
        const rdl_cast nearest = {.element = *format, .rounding = RDL_ROUND_NEAREST};
        expect_code("codes", codes, i, format, reference_round(&nearest, scale, 0), scale);
    }
    if (report_failed()) report_failure("from %a, outer %a", scale, outer_at(test, i));
}

static void trial_encode(const check_target *target, int64_t count) {
    static double scales[MAX_COUNT];
    const scale_case *test = draw_case(target, count);
    const rdl_cast *format = &test->scheme->scale_format->cast;
    for (int64_t i = 0; i < count; i++) {
        scales[i] = test->groups[i].scaling.scale;
        if (isnan(scales[i]) && format->element.nan_code < 0) scales[i] = 0;
        if (rdl_scale_is_nested(test->scheme) || draw_one_in(2)) continue;
        const double aim = fabs(draw_around_grid(format));
        scales[i] =
            fmin(reference_value(RDL_FLOAT32, draw_near(RDL_FLOAT32, aim)), format->element.max);
    }
    rdl_scale_batch batch = batch_of(test);
    batch.scaling.scale =
        buffer_freeze(buffer_of_reals("scale", BUFFER_PADDED, scales, count, test->real));
    batch.codes = buffer_of_codes(test, "codes", format_of(test), NULL);

    target->kernels.wide->only.encode_scales(&batch);
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        expect_encoded(test, batch.codes, i, scales[i]);
    }
}

/* Half are schemes that the shortcuts are for, and half of those have only tame groups. */
static scale_case *draw_short_case(const check_target *target, int64_t count, bool *owed) {
    static const char *const usual[] = {"int8",
                                        "int4",
                                        "nf4",
                                        "e4m3:group=row",
                                        "mxfp8",
                                        "mxfp4",
                                        "q8_0",
                                        "q4_0",
                                        "int4:scale_format=(fp16)",
                                        "int8:scale_format=(fp16),scale_use=exact",
                                        "int8:scale_format=(fp16),quotient=reciprocal",
                                        "int8:scale=pow2,scale_format=(bf16)"};
    scale_case *test = draw_case(target, count);
    *owed = false;
    if (draw_one_in(2)) return test;
    test->scheme = scheme_named(usual[draw_between(0, (int)(sizeof usual / sizeof *usual) - 1)]);
    test->real = RDL_FLOAT32;
    *owed = draw_one_in(2);
    draw_groups(test, DRAW_TAME);
    if (!*owed && count > 0) {
        const int odd = draw_between(0, (int)count - 1);
        test->extremes[odd] = draw_group(test, DRAW_WILD);
        test->groups[odd] = reference_scale(test->scheme, test->dtype, test->extremes[odd], 1);
    }
    report_describe(", but then %s", test->scheme->text);
    return test;
}

/* Short floats under one outer scale, whose groups may lie far below the largest. */
static scale_case *draw_nested_case(const check_target *target, int64_t count, bool *owed) {
    static const char *const usual[] = {"nvfp4", "int4:scale_format=(e5m2:group=tensor)",
                                        "nf4:scale_format=(e3m2:group=tensor),scale_min=0.3"};
    scale_case *test = &storage;
    test->scheme = scheme_named(usual[draw_between(0, (int)(sizeof usual / sizeof *usual) - 1)]);
    test->dtype = draw_dtype(target);
    test->real = RDL_FLOAT32;
    test->count = count;
    test->outer_shift = RDL_ONE_SCALE;
    const draw_mood mood = draw_one_in(4) ? draw_any_mood() : DRAW_TAME;
    const int lowered = draw_between(0, 1) * 40;
    *owed = mood == DRAW_TAME && lowered == 0 && count > 0;
    for (int64_t i = 0; i < count; i++) {
        test->extremes[i] = draw_group(test, mood);
        if (test->dtype == RDL_FLOAT16 || mood != DRAW_TAME) continue;
        test->extremes[i].above = ldexp(test->extremes[i].above, -draw_between(0, lowered));
    }
    test->outer[0] = reference_outer(test->scheme, test->extremes, count);
    for (int64_t i = 0; i < count; i++) {
        test->groups[i] =
            reference_scale(test->scheme, test->dtype, test->extremes[i], test->outer[0]);
    }
    report_describe(", %s, %s", test->scheme->text, dtype_name(test->dtype));
    return test;
}

static void expect_short(const scale_case *test, const rdl_scale_batch *batch) {
    for (int64_t i = 0; i < test->count && !report_failed(); i++) {
        const reference_group group = test->groups[i];
        expect_scaling(&batch->scaling, i, test->real, group.scaling);
        expect_code("codes", batch->codes, i, format_of(test), group.element, group.held);
        if (report_failed()) describe_group(test, i);
    }
    if (!report_failed()) expect_ordinary(test, true);
}

static void trial_short_compute(const check_target *target, int64_t count) {
    bool owed;
    const scale_case *test =
        (draw_one_in(4) ? draw_nested_case : draw_short_case)(target, count, &owed);
    rdl_scale_batch batch = full_batch_of(test);
    if (draw_one_in(2)) batch.scaling.divisor = batch.extremes.above;
    const bool signs = test->scheme->scale == RDL_SCALE_SIGNED_MAX;
    if (signs && draw_one_in(2)) batch.scaling.scale = batch.extremes.below;
    if (draw_one_in(4)) batch.scaling.scale = NULL;
    if (target->kernels.narrow->only.short_compute(&batch)) {
        expect_short(test, &batch);
        return;
    }
    if (owed) report_failure("the shortcut gave up on tame groups");
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        expect_real("above", i, buffer_real(batch.extremes.above, i, test->real),
                    test->extremes[i].above);
        if (!signs) continue;
        expect_real("below", i, buffer_real(batch.extremes.below, i, test->real),
                    test->extremes[i].below);
    }
}

static void trial_short_decode(const check_target *target, int64_t count) {
    static uint64_t codes[MAX_COUNT];
    bool owed;
    const scale_case *test = draw_short_case(target, count, &owed);
    const rdl_element *format = format_of(test);
    for (int64_t i = 0; i < count; i++) {
        const reference_group group = test->groups[i];
        codes[i] = (uint64_t)rdl_max(0, reference_encode(format, group.element, group.held));
    }
    if (!owed && count > 0) {
        const int odd = draw_between(0, (int)count - 1);
        codes[odd] = draw_bits(format->bits);
    }
    rdl_scale_batch batch = batch_of(test);
    batch.codes = buffer_freeze(buffer_of_codes(test, "codes", format, codes));
    batch.scaling.scale = room_for_reals(test, "scale");
    const bool done = target->kernels.narrow->only.short_decode(&batch);
    if (owed && !done) report_failure("the shortcut gave up on tame groups");
    for (int64_t i = 0; done && i < count && !report_failed(); i++) {
        const double stored = reference_decode(format, codes[i]);
        const reference_scaling expected = {
            .divisor = 1, .scale = reference_stored_scale(test->scheme, stored, outer_at(test, i))};
        expect_scaling(&batch.scaling, i, test->real, expected);
        if (!reference_is_ordinary(test->scheme, test->dtype, (reference_extremes){1, 0}, expected))
            report_failure("scale[%d] is %a, which is not ordinary", (int)i, expected.scale);
    }
}

static void bench_short(const check_target *target, bool decode) {
    static const char *const schemes[] = {"int8", "mxfp4"};
    const rdl_narrow_kernels *kernels = &target->kernels.narrow->only;
    scale_case *test = &storage;
    test->dtype = test->real = RDL_FLOAT32;
    test->count = MAX_COUNT;
    test->outer_shift = RDL_ONE_SCALE;
    for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++) {
        test->scheme = scheme_named(schemes[i]);
        draw_groups(test, DRAW_TAME);
        const rdl_scale_batch batch = full_batch_of(test);
        kernels->short_compute(&batch);
        for (timer t = timer_start(schemes[i]); timer_continues(&t);)
            (decode ? kernels->short_decode : kernels->short_compute)(&batch);
        buffers_release();
    }
}

static void bench_short_compute(const check_target *target) { bench_short(target, false); }
static void bench_short_decode(const check_target *target) { bench_short(target, true); }

typedef enum operation { COMPUTE, RAW, DECODE, GIVEN, ENCODE } operation;

static void bench(const check_target *target, operation kind) {
    static const char *const schemes[] = {"int8", "uint8", "mxfp4", "nvfp4", "q4_0"};
    const rdl_wide_kernels *kernels = &target->kernels.wide->only;
    scale_case *test = &storage;
    test->dtype = test->real = RDL_FLOAT32;
    test->count = MAX_COUNT;
    test->outer_shift = RDL_ONE_SCALE;
    for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++) {
        test->scheme = scheme_named(schemes[i]);
        draw_groups(test, DRAW_TAME);
        const rdl_scale_batch batch = full_batch_of(test);
        double *out = buffer_new("out", BUFFER_PADDED, NULL, MAX_COUNT, sizeof *out);
        kernels->compute_scales(&batch);
        for (timer t = timer_start(schemes[i]); timer_continues(&t);) {
            if (kind == COMPUTE) kernels->compute_scales(&batch);
            if (kind == RAW) kernels->raw_scales(&batch, out);
            if (kind == DECODE) kernels->decode_scales(&batch);
            if (kind == GIVEN) kernels->given_scales(&batch);
            if (kind == ENCODE) kernels->encode_scales(&batch);
        }
        buffers_release();
    }
}

static void bench_compute(const check_target *target) { bench(target, COMPUTE); }
static void bench_raw(const check_target *target) { bench(target, RAW); }
static void bench_decode(const check_target *target) { bench(target, DECODE); }
static void bench_given(const check_target *target) { bench(target, GIVEN); }
static void bench_encode(const check_target *target) { bench(target, ENCODE); }

const check_kernel check_scale[] = {
    {"scale.compute", WIDE, 3000, trial_compute, bench_compute},
    {"scale.raw", WIDE, 510, trial_raw, bench_raw},
    {"scale.decode", WIDE, 510, trial_decode, bench_decode},
    {"scale.given", WIDE, 510, trial_given, bench_given},
    {"scale.encode", WIDE, 510, trial_encode, bench_encode},
    {"scale.short_compute", NARROW, 1000, trial_short_compute, bench_short_compute},
    {"scale.short_decode", NARROW, 1000, trial_short_decode, bench_short_decode},
    {0},
};

#include <math.h>

#include "harness.h"

typedef struct offset_case {
    const rdl_scheme *scheme;
    const rdl_element *format;
    rdl_dtype dtype, real;
    int64_t count;
    double outer; /* The scale of all the offsets; 1 if they have none. */
} offset_case;

static bool has_offsets(const rdl_scheme *scheme) { return scheme->offset_format; }

static offset_case draw_case(const check_target *target, int64_t count) {
    offset_case test = {draw_scheme_that(has_offsets), .count = count};
    test.format = &test.scheme->offset_format->cast.element;
    test.dtype = draw_dtype(target);
    test.real = test.dtype != RDL_FLOAT64 && !draw_one_in(4) ? RDL_FLOAT32 : RDL_FLOAT64;
    report_describe(", %s, %s, %s reals", test.scheme->text, dtype_name(test.dtype),
                    dtype_name(test.real));
    const reference_extremes one = draw_extremes(draw_any_mood(), RDL_SCALE_RANGE, test.dtype);
    test.outer = reference_outer_offset(test.scheme, &one, 1);
    return test;
}

/* `codes` is NULL where the kernel writes them. */
static rdl_scale_batch batch_of(const offset_case *test, const uint64_t *codes) {
    const int64_t size = rdl_dtype_size(test->real), count = test->count;
    return (rdl_scale_batch){
        .scheme = test->scheme,
        .dtype = test->dtype,
        .real_size = size,
        .count = count,
        .outer_offsets = {.scale = (void *)&test->outer, .shift = RDL_ONE_SCALE},
        .scaling.addend = buffer_new("addend", BUFFER_PADDED, NULL, count, size),
        .scaling.offset = buffer_new("offset", BUFFER_PADDED, NULL, count, size),
        .offset_codes =
            buffer_new("codes", BUFFER_PADDED, codes, count, rdl_code_size(test->format->bits))};
}

static void expect_code(const offset_case *test, const rdl_scale_batch *batch, int64_t i,
                        double offset) {
    expect_bits("codes", i, buffer_entry(batch->offset_codes, i, rdl_code_size(test->format->bits)),
                (uint64_t)reference_encode(test->format, offset, offset));
}

/* Returns whether the offset is ordinary. */
static bool expect_offset(const offset_case *test, const rdl_scale_batch *batch, int64_t i,
                          double addend, double offset) {
    /* The sign of a zero that is added to a value changes no code. */
    expect_real("addend", i, buffer_real(batch->scaling.addend, i, test->real) + 0, addend + 0);
    expect_real("offset", i, buffer_real(batch->scaling.offset, i, test->real), offset);
    return fabs(offset) <= rdl_dtype_max(test->dtype) / 2;
}

static void trial_compute(const check_target *target, int64_t count) {
    static reference_extremes extremes[MAX_COUNT];
    const offset_case test = draw_case(target, count);
    const draw_mood mood = draw_any_mood();
    for (int64_t i = 0; i < count; i++)
        extremes[i] = draw_extremes(mood, RDL_SCALE_RANGE, test.dtype);
    rdl_scale_batch batch = batch_of(&test, NULL);
    batch.extremes = buffer_of_extremes(BUFFER_PADDED, RDL_SCALE_RANGE, extremes, count, test.real);
    if (draw_one_in(2)) batch.scaling.addend = batch.extremes.below;
    double *wanted = buffer_new("wanted", BUFFER_PADDED, NULL, count, sizeof *wanted);
    target->kernels.wide->only.raw_offsets(&batch, wanted);

    const bool claimed = target->kernels.wide->only.compute_offsets(&batch);
    bool ordinary = true;
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const reference_moved moved =
            reference_move_under(test.scheme, test.dtype, extremes[i], test.outer);
        expect_real("wanted", i, wanted[i], reference_wanted_offset(test.scheme, extremes[i]));
        ordinary &= expect_offset(&test, &batch, i, moved.addend, moved.offset);
        expect_code(&test, &batch, i, moved.element);
        expect_real("above", i, buffer_real(batch.extremes.above, i, test.real),
                    moved.extremes.above);
        if (report_failed())
            report_failure("from above %a, below %a", extremes[i].above, extremes[i].below);
    }
    if (!report_failed()) expect_bits("ordinary", 0, claimed, ordinary);
}

static void trial_decode(const check_target *target, int64_t count) {
    static uint64_t codes[MAX_COUNT];
    const offset_case test = draw_case(target, count);
    for (int64_t i = 0; i < count; i++)
        codes[i] = draw_bits(test.format->bits);
    const rdl_scale_batch batch = batch_of(&test, codes);
    buffer_freeze(batch.offset_codes);

    const bool claimed = target->kernels.wide->only.decode_offsets(&batch);
    bool ordinary = true;
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const double offset = reference_stored_offset(
            test.scheme, reference_decode(test.format, codes[i]), test.outer);
        ordinary &= expect_offset(&test, &batch, i, offset, offset);
    }
    if (!report_failed()) expect_bits("ordinary", 0, claimed, ordinary);
}

static void trial_encode(const check_target *target, int64_t count) {
    static double offsets[MAX_COUNT];
    const offset_case test = draw_case(target, count);
    for (int64_t i = 0; i < count; i++) {
        offsets[i] = reference_decode(test.format, draw_bits(test.format->bits));
        if (!(fabs(offsets[i]) <= test.format->max)) offsets[i] = 0;
        offsets[i] = reference_stored_offset(test.scheme, offsets[i], test.outer);
    }
    rdl_scale_batch batch = batch_of(&test, NULL);
    batch.scaling.offset =
        buffer_freeze(buffer_of_reals("given", BUFFER_PADDED, offsets, count, test.real));

    target->kernels.wide->only.encode_offsets(&batch);
    /* With two levels several codes may stand for one offset, and any of them will do. */
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const uint64_t code = buffer_entry(batch.offset_codes, i, rdl_code_size(test.format->bits));
        const double element = reference_decode(test.format, code);
        if (!rdl_offset_is_nested(test.scheme)) expect_code(&test, &batch, i, offsets[i]);
        expect_real("decoded codes", i,
                    reference_stored_offset(test.scheme, element, test.outer) + 0, offsets[i] + 0);
    }
}

typedef enum operation { COMPUTE, DECODE, ENCODE } operation;

static void bench(const check_target *target, operation kind) {
    static reference_extremes extremes[MAX_COUNT];
    const rdl_wide_kernels *kernels = &target->kernels.wide->only;
    const rdl_scheme *scheme = scheme_named("q4_1");
    const offset_case test = {
        scheme, &scheme->offset_format->cast.element, RDL_FLOAT32, RDL_FLOAT32, MAX_COUNT, 1};
    rdl_scale_batch batch = batch_of(&test, NULL);
    batch.extremes =
        buffer_of_extremes(BUFFER_PADDED, RDL_SCALE_RANGE, extremes, MAX_COUNT, RDL_FLOAT32);
    kernels->compute_offsets(&batch);
    for (timer t = timer_start("q4_1"); timer_continues(&t);) {
        if (kind == COMPUTE) kernels->compute_offsets(&batch);
        if (kind == DECODE) kernels->decode_offsets(&batch);
        if (kind == ENCODE) kernels->encode_offsets(&batch);
    }
}

static void bench_compute(const check_target *target) { bench(target, COMPUTE); }
static void bench_decode(const check_target *target) { bench(target, DECODE); }
static void bench_encode(const check_target *target) { bench(target, ENCODE); }

const check_kernel check_offsets[] = {
    {"offsets.compute", WIDE, 510, trial_compute, bench_compute},
    {"offsets.decode", WIDE, 255, trial_decode, bench_decode},
    {"offsets.encode", WIDE, 255, trial_encode, bench_encode},
    {0},
};

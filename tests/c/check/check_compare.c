#include "harness.h"

static uint64_t first[MAX_COUNT], second[MAX_COUNT];

static const void *source_of(const char *name, const uint64_t *values, rdl_dtype dtype,
                             int64_t count) {
    return buffer_freeze(buffer_new(name, BUFFER_UNALIGNED, values, count, rdl_dtype_size(dtype)));
}

static void trial_compare(const check_target *target, int64_t count) {
    const rdl_dtype first_dtype = draw_dtype(target);
    const rdl_dtype second_dtype = draw_dtype(target);
    const draw_mood mood = draw_any_mood();
    draw_values(mood, first_dtype, first, count);
    draw_values(mood, second_dtype, second, count);
    const void *reference = source_of("reference", first, first_dtype, count);
    const void *other = source_of("other", second, second_dtype, count);
    report_describe(", %s against %s", dtype_name(first_dtype), dtype_name(second_dtype));

    const rdl_sums actual =
        target->kernels.wide->only.compare(reference, first_dtype, other, second_dtype, count);
    const rdl_sums expected = reference_compare(first, first_dtype, second, second_dtype, count);
    expect_real("signal", 0, actual.signal, expected.signal);
    expect_real("noise", 0, actual.noise, expected.noise);
    expect_real("max_error", 0, actual.max_error, expected.max_error);
    expect_bits("flushed", 0, (uint64_t)actual.flushed, (uint64_t)expected.flushed);
    expect_bits("not_finite", 0, (uint64_t)actual.not_finite, (uint64_t)expected.not_finite);
}

static void bench_compare(const check_target *target) {
    draw_values(DRAW_TAME, RDL_FLOAT32, first, MAX_COUNT);
    draw_values(DRAW_TAME, RDL_FLOAT32, second, MAX_COUNT);
    const void *reference = source_of("reference", first, RDL_FLOAT32, MAX_COUNT);
    const void *other = source_of("other", second, RDL_FLOAT32, MAX_COUNT);
    for (timer t = timer_start("float32"); timer_continues(&t);) {
        target->kernels.wide->only.compare(reference, RDL_FLOAT32, other, RDL_FLOAT32, MAX_COUNT);
    }
}

static void trial_run_errors(const check_target *target, int64_t count) {
    static double errors[MAX_COUNT + 1];
    const rdl_dtype dtype = draw_dtype(target);
    const int64_t length = draw_one_in(4) ? 1 : draw_between(2, 40);
    draw_values(DRAW_TAME, dtype, first, count);
    draw_values(DRAW_TAME, dtype, second, count);
    report_describe(", %s in runs of %d", dtype_name(dtype), (int)length);
    for (int64_t i = 0; i <= count; i++)
        errors[i] = 0.25;
    target->kernels.wide->only.run_errors(
        source_of("x", first, dtype, count), source_of("y", second, dtype, count), dtype,
        (rdl_runs){count, length, count, rdl_min(length, count), count}, errors);

    for (int64_t run = 0; run <= count; run++) {
        double partial[8] = {0}, total = 0;
        for (int64_t i = 0, at = run * length; i < length && at < count; i++, at++) {
            const double difference =
                reference_value(dtype, first[at]) - reference_value(dtype, second[at]);
            partial[i % 8] += difference * difference;
        }
        for (int i = 0; i < 8; i++)
            total += partial[i];
        expect_real("error", run, errors[run], 0.25 + total);
    }
}

static void bench_run_errors(const check_target *target) {
    static double errors[MAX_COUNT];
    draw_values(DRAW_TAME, RDL_FLOAT32, first, MAX_COUNT);
    const void *x = source_of("x", first, RDL_FLOAT32, MAX_COUNT);
    const rdl_runs runs = {MAX_COUNT, 32, MAX_COUNT, 32, MAX_COUNT};
    for (timer t = timer_start("float32, runs of 32"); timer_continues(&t);) {
        target->kernels.wide->only.run_errors(x, x, RDL_FLOAT32, runs, errors);
    }
}

const check_kernel check_compare[] = {
    {"compare.run_errors", WIDE, 300, trial_run_errors, bench_run_errors},
    {"compare.compare", WIDE, 2000, trial_compare, bench_compare},
    {0},
};

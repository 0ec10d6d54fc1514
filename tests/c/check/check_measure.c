#include <math.h>

#include "harness.h"

static uint64_t values[MAX_COUNT];

static rdl_scale_rule draw_rule(void) {
    if (draw_one_in(2)) return draw_one_in(2) ? RDL_SCALE_MINMAX : RDL_SCALE_SIGNED_MAX;
    return (rdl_scale_rule)draw_between(RDL_SCALE_ABSMAX, RDL_SCALE_RANGE);
}

/* A cursor anywhere in a row. Every run that it does not cut short is a multiple of `unit`. */
static rdl_runs draw_runs(int64_t count, int64_t unit) {
    const int length = draw_one_in(2) ? 1 << draw_between(0, 7) : draw_between(1, 70);
    const int runs = draw_between(1, draw_one_in(2) ? 40 : 400);
    const int width = draw_one_in(2) ? length * runs : draw_between(1, 300);
    const int column = draw_one_in(2) ? 0 : draw_between(0, width - 1);
    const int64_t run_left = rdl_min(length - column % length, width - column);
    report_describe(", runs of %d in rows of %d from %d, times %d", length, width, column,
                    (int)unit);
    return (rdl_runs){count, length * unit, width * unit, run_left * unit, (width - column) * unit};
}

static rdl_runs even_runs(int64_t length) {
    return (rdl_runs){MAX_COUNT, length, MAX_COUNT, length, MAX_COUNT};
}

static void expect_extremes(rdl_scale_rule rule, rdl_extremes actual, rdl_dtype real,
                            const reference_extremes *expected, int64_t count) {
    for (int64_t i = 0; i < count && !report_failed(); i++) {
        const reference_extremes found = {buffer_real(actual.above, i, real),
                                          actual.below ? buffer_real(actual.below, i, real) : 0};
        /* Which NaN is the largest depends on payloads, which a conversion need not keep. */
        if (rule == RDL_SCALE_SIGNED_MAX && isnan(reference_largest(expected[i]))) {
            expect_real("largest", i, reference_largest(found), NAN);
        } else if (rule == RDL_SCALE_RANGE && isnan(expected[i].above)) {
            /* A NaN shows on the side of its sign. */
            expect_real("either", i, isnan(found.above) ? found.above : found.below, NAN);
        } else {
            expect_real("above", i, found.above, expected[i].above);
            expect_real("below", i, found.below, expected[i].below);
        }
    }
}

static rdl_extremes room_for_extremes(rdl_scale_rule rule, int64_t count, rdl_dtype real) {
    const int64_t size = rdl_dtype_size(real);
    rdl_extremes room = {buffer_new("above", BUFFER_PADDED, NULL, count, size), NULL};
    if (rdl_rule_measures_below(rule))
        room.below = buffer_new("below", BUFFER_PADDED, NULL, count, size);
    return room;
}

static const void *source_of(rdl_dtype dtype, int64_t count) {
    return buffer_freeze(
        buffer_new("values", BUFFER_UNALIGNED, values, count, rdl_dtype_size(dtype)));
}

static void trial_measure(const check_target *target, int64_t count) {
    static reference_extremes expected[MAX_COUNT];
    const rdl_scale_rule rule = draw_rule();
    const rdl_dtype dtype = draw_dtype(target);
    const draw_mood mood = draw_any_mood();
    report_describe(", rule %d, %s", rule, dtype_name(dtype));
    const rdl_runs runs = draw_runs(count, draw_one_in(8) ? 16 : 1);

    int64_t groups = 0;
    for (rdl_runs cursor = runs; cursor.count > 0; groups++) {
        uint64_t *run = values + (count - cursor.count);
        const int64_t length = rdl_runs_next(&cursor);
        draw_values(mood, dtype, run, length);
        expected[groups] = reference_measure(rule, dtype, run, length);
    }
    const rdl_extremes out = room_for_extremes(rule, groups, target->real);
    target->values->measure(rule, source_of(dtype, count), dtype, runs, draw_one_in(2), out);
    expect_extremes(rule, out, target->real, expected, groups);
}

static void bench_measure(const check_target *target) {
    static const struct {
        const char *label;
        rdl_scale_rule rule;
        int64_t length;
    } cases[] = {{"absmax, runs of 9", RDL_SCALE_ABSMAX, 9},
                 {"absmax, runs of 16", RDL_SCALE_ABSMAX, 16},
                 {"absmax, runs of 32", RDL_SCALE_ABSMAX, 32},
                 {"absmax, one run", RDL_SCALE_ABSMAX, MAX_COUNT},
                 {"minmax, runs of 32", RDL_SCALE_MINMAX, 32},
                 {"signed_max, runs of 32", RDL_SCALE_SIGNED_MAX, 32},
                 {"range, runs of 32", RDL_SCALE_RANGE, 32}};
    draw_values(DRAW_TAME, target->real, values, MAX_COUNT);
    const void *source = source_of(target->real, MAX_COUNT);
    const rdl_extremes out = room_for_extremes(RDL_SCALE_MINMAX, MAX_COUNT, target->real);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const rdl_runs runs = even_runs(cases[i].length);
        for (timer t = timer_start(cases[i].label); timer_continues(&t);) {
            target->values->measure(cases[i].rule, source, target->real, runs, false, out);
        }
    }
}

static void trial_merge(const check_target *target, int64_t count) {
    static reference_extremes earlier[MAX_COUNT], later[MAX_COUNT], expected[MAX_COUNT];
    const rdl_scale_rule rule = draw_rule();
    const draw_mood mood = draw_any_mood();
    for (int64_t i = 0; i < count; i++) {
        earlier[i] = draw_extremes(mood, rule, target->real);
        later[i] = draw_extremes(mood, rule, target->real);
        if (rdl_rule_measures_below(rule) && draw_one_in(4)) {
            later[i] = (reference_extremes){earlier[i].below, earlier[i].above};
        }
        expected[i] = reference_merge(rule, earlier[i], later[i]);
    }
    const rdl_extremes into =
        buffer_of_extremes(BUFFER_ALIGNED, rule, earlier, count, target->real);
    const rdl_extremes from = buffer_of_extremes(BUFFER_ALIGNED, rule, later, count, target->real);
    buffer_freeze(from.above);
    buffer_freeze(from.below);
    report_describe(", rule %d", rule);
    target->values->merge(rule, into, from, count);
    expect_extremes(rule, into, target->real, expected, count);
}

static void bench_merge(const check_target *target) {
    static reference_extremes extremes[MAX_COUNT];
    const rdl_scale_rule rule = RDL_SCALE_ABSMAX;
    const rdl_dtype real = target->real;
    for (int i = 0; i < MAX_COUNT; i++)
        extremes[i] = draw_extremes(DRAW_TAME, rule, real);
    const rdl_extremes into = buffer_of_extremes(BUFFER_ALIGNED, rule, extremes, MAX_COUNT, real);
    const rdl_extremes from = buffer_of_extremes(BUFFER_ALIGNED, rule, extremes, MAX_COUNT, real);
    for (timer t = timer_start("absmax"); timer_continues(&t);) {
        target->values->merge(rule, into, from, MAX_COUNT);
    }
}

static void trial_spread(const check_target *target, int64_t count) {
    static uint64_t expected[MAX_COUNT];
    const int64_t size = target->values->real_size;
    const int shift = draw_one_in(2) ? 0 : ilogb(target->values->lanes) + draw_between(0, 3);
    const rdl_runs runs = draw_runs(count, INT64_C(1) << shift);

    int64_t groups = 0, entries = 0;
    for (rdl_runs cursor = runs; cursor.count > 0; groups++) {
        values[groups] = draw_near(target->real, draw_fraction());
        for (int64_t left = rdl_runs_next(&cursor); left > 0; left -= INT64_C(1) << shift) {
            expected[entries++] = values[groups];
        }
    }
    const void *reals = buffer_freeze(buffer_new("reals", BUFFER_ALIGNED, values, groups, size));
    void *out = buffer_new("out", BUFFER_PADDED, NULL, entries, size);
    target->values->spread(reals, runs, shift, out);
    for (int64_t i = 0; i < entries && !report_failed(); i++) {
        expect_bits("out", i, buffer_entry(out, i, size), expected[i]);
    }
}

static void bench_spread(const check_target *target) {
    const int64_t size = target->values->real_size;
    const void *reals = buffer_new("reals", BUFFER_ALIGNED, NULL, MAX_COUNT, size);
    void *out = buffer_new("out", BUFFER_PADDED, NULL, MAX_COUNT, size);
    for (timer t = timer_start("runs of 20"); timer_continues(&t);) {
        target->values->spread(reals, even_runs(20), 0, out);
    }
}

static void trial_find(const check_target *target, int64_t count) {
    const rdl_dtype dtype = draw_dtype(target);
    const bool nan = !draw_one_in(3);
    const bool infinity = !draw_one_in(3);
    draw_values(DRAW_FINITE, dtype, values, count);
    for (int left = count > 0 ? draw_between(0, 8) : 0; left > 0; left--) {
        const int index = draw_between(0, (int)count - 1);
        values[index] = draw_hostile(dtype);
    }
    report_describe(", %s, nan %d, infinity %d", dtype_name(dtype), nan, infinity);
    const int64_t found =
        target->values->find(source_of(dtype, count), dtype, count, nan, infinity);
    const int64_t expected = reference_find(dtype, values, count, nan, infinity);
    if (found != expected) report_failure("found %d, expected %d", (int)found, (int)expected);
}

static void bench_find(const check_target *target) {
    draw_values(DRAW_TAME, target->real, values, MAX_COUNT);
    const void *source = source_of(target->real, MAX_COUNT);
    for (timer t = timer_start("all finite"); timer_continues(&t);) {
        target->values->find(source, target->real, MAX_COUNT, true, true);
    }
}

const check_kernel check_measure[] = {
    {"measure.measure", BOTH_WIDTHS, 2500, trial_measure, bench_measure},
    {"measure.merge", BOTH_WIDTHS, 340, trial_merge, bench_merge},
    {"measure.spread", BOTH_WIDTHS, 850, trial_spread, bench_spread},
    {"measure.find", BOTH_WIDTHS, 850, trial_find, bench_find},
    {0},
};

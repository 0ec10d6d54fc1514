#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness.h"

enum { MOST_ROWS = 9, MOST_DEPTH = 40 };

/* One panel. `a` is [rows][depth], `b` is [depth][RDL_SUM_COLUMNS], and each row's random bits
 * alike. */
typedef struct sum_case {
    rdl_scheme *schemes[RDL_ROLES];
    int64_t rows, depth, chunk;
    bool tame; /* Far from overflow. */
    uint64_t a[MOST_ROWS * MOST_DEPTH], b[MOST_DEPTH * RDL_SUM_COLUMNS];
    uint64_t random[RDL_ROLES][MOST_ROWS][MOST_DEPTH * RDL_SUM_COLUMNS];
} sum_case;

static sum_case test;

static rdl_scheme *parsed(const char *text) {
    rdl_scheme *scheme = NULL;
    if (rdl_scheme_parse(text, &scheme) != RDL_OK) abort();
    return scheme;
}

static bool can_accumulate(const rdl_scheme *scheme) {
    return !scheme->cast.element.entries && scheme->scale == RDL_SCALE_NONE;
}

static rdl_scheme *draw_format(bool nearest_float) {
    char text[64];
    if (nearest_float) {
        if (draw_one_in(5)) return parsed("fp32");
        snprintf(text, sizeof text, "float:exp=%d,man=%d", draw_between(test.tame ? 6 : 3, 8),
                 draw_between(1, draw_one_in(3) ? 22 : 11));
        return parsed(text);
    }
    return parsed(rdl_scheme_expansion(draw_scheme_that(can_accumulate)));
}

static void release_schemes(void) {
    for (int role = 0; role < RDL_ROLES; role++) {
        rdl_scheme_free(test.schemes[role]);
        test.schemes[role] = NULL;
    }
}

/* Short significands over many binades make sums that land on and beside ties. */
static void draw_operand(uint64_t *values, int64_t count, int bits) {
    const int lowest = -draw_between(0, 30), highest = draw_between(0, test.tame ? 2 : 12);
    for (int64_t i = 0; i < count; i++) {
        const double magnitude =
            ldexp((double)draw_bits(bits), draw_between(lowest, highest) - bits);
        values[i] = reference_bits(RDL_FLOAT32, draw_one_in(2) ? magnitude : -magnitude);
    }
    if (!test.tame && draw_one_in(3)) {
        values[draw_between(0, (int)count - 1)] = draw_hostile(RDL_FLOAT32);
    }
}

static rdl_sum_method method(void) {
    return rdl_sum_method_for((const rdl_scheme *const *)test.schemes,
                              reference_digits(test.a, test.rows * test.depth),
                              reference_digits(test.b, test.depth * RDL_SUM_COLUMNS));
}

static void draw_case(bool narrow, int64_t depth) {
    release_schemes();
    test.tame = draw_one_in(2);
    test.depth = depth;
    test.chunk = draw_between(1, (int)depth);
    test.rows = draw_between(1, MOST_ROWS);
    for (int role = 0; role < RDL_ROLES; role++) {
        if (role == RDL_ROLE_PRODUCT && draw_one_in(2)) continue;
        test.schemes[role] = draw_format(narrow || draw_one_in(3));
        const int bits = test.schemes[role]->cast.random_bits;
        if (bits > 0) test.rows = rdl_min(test.rows, RDL_SUM_ROWS);
        for (int64_t i = 0; bits > 0 && i < RDL_SUM_ROWS * depth * RDL_SUM_COLUMNS; i++) {
            test.random[role][i % RDL_SUM_ROWS][i / RDL_SUM_ROWS] = draw_bits(bits);
        }
    }
    draw_operand(test.a, test.rows * depth, draw_between(1, draw_one_in(2) ? 5 : 24));
    draw_operand(test.b, depth * RDL_SUM_COLUMNS, draw_between(1, draw_one_in(2) ? 5 : 24));
}

static rdl_sum_block whole_block(const check_target *target) {
    const int64_t padded = (test.rows + RDL_SUM_ROWS - 1) / RDL_SUM_ROWS * RDL_SUM_ROWS;
    const int64_t real_size = target->values->real_size;
    rdl_sum_block block = {
        .method = method(),
        .chunk = test.chunk,
        .depth = test.depth,
        .rows = test.rows,
        .steps = test.depth,
        .a = buffer_freeze(buffer_new("a", BUFFER_UNALIGNED, test.a, test.rows * test.depth, 4)),
        .row_stride = 4 * test.depth,
        .step_stride = 4,
        .b =
            buffer_freeze(buffer_new("b", BUFFER_ALIGNED, test.b, test.depth * RDL_SUM_COLUMNS, 4)),
        .partial = buffer_new("partial", BUFFER_ALIGNED, NULL, padded * RDL_SUM_COLUMNS, real_size),
        .total = buffer_new("total", BUFFER_ALIGNED, NULL, padded * RDL_SUM_COLUMNS, real_size),
        .out = buffer_new("out", BUFFER_ALIGNED, NULL, padded * RDL_SUM_COLUMNS, 4)};
    for (int role = 0; role < RDL_ROLES; role++)
        block.schemes[role] = test.schemes[role];
    return block;
}

/* Steps [first, end) of the whole. */
static bool run_steps(const check_target *target, rdl_sum_block block, int64_t first, int64_t end) {
    static uint32_t random[RDL_ROLES][RDL_SUM_ROWS][MOST_DEPTH * RDL_SUM_COLUMNS];
    for (int role = 0; role < RDL_ROLES; role++) {
        for (int row = 0; row < RDL_SUM_ROWS; row++) {
            for (int64_t i = 0; i < test.depth * RDL_SUM_COLUMNS; i++)
                random[role][row][i] = (uint32_t)test.random[role][row][i];
            const int64_t skipped = role == RDL_ROLE_TOTAL ? first / test.chunk : first;
            block.random[role][row] = random[role][row] + skipped * RDL_SUM_COLUMNS;
        }
    }
    block.first = first;
    block.steps = end - first;
    block.a += first * block.step_stride;
    block.b += first * RDL_SUM_COLUMNS;
    return target->values->accumulate(&block);
}

static uint64_t expected_at(int64_t row, int64_t column) {
    double a[MOST_DEPTH], b[MOST_DEPTH];
    uint32_t random[RDL_ROLES][MOST_DEPTH];
    for (int64_t k = 0; k < test.depth; k++) {
        a[k] = reference_value(RDL_FLOAT32, test.a[row * test.depth + k]);
        b[k] = reference_value(RDL_FLOAT32, test.b[k * RDL_SUM_COLUMNS + column]);
        for (int role = 0; role < RDL_ROLES; role++)
            random[role][k] = (uint32_t)test.random[role][row][k * RDL_SUM_COLUMNS + column];
    }
    const uint32_t *const draws[RDL_ROLES] = {random[0], random[1], random[2]};
    return reference_bits(RDL_FLOAT32, reference_sum((const rdl_scheme *const *)test.schemes,
                                                     test.chunk, a, b, test.depth, draws));
}

static void trial_sums(const check_target *target, int64_t count) {
    const bool narrow = target->width == NARROW;
    do {
        draw_case(narrow, 1 + count % MOST_DEPTH);
    } while (narrow && !method().narrow);
    for (int role = 0; role < RDL_ROLES; role++) {
        report_describe(", %s", test.schemes[role] ? test.schemes[role]->text : "exact");
    }
    report_describe(", %d rows, chunk %d", (int)test.rows, (int)test.chunk);

    const rdl_sum_block block = whole_block(target);
    const int64_t cut = draw_between(0, (int)test.depth - 1);
    bool finished = cut == 0 || run_steps(target, block, 0, cut);
    finished = finished && run_steps(target, block, cut, test.depth);
    if (!finished && (!narrow || test.tame)) report_failure("gave up without cause");
    for (int64_t i = 0; finished && !report_failed() && i < test.rows * RDL_SUM_COLUMNS; i++) {
        expect_bits("out", i, buffer_entry(block.out, i, 4),
                    expected_at(i / RDL_SUM_COLUMNS, i % RDL_SUM_COLUMNS));
    }
    release_schemes();
}

static void bench_sums(const check_target *target) {
    test = (sum_case){.rows = RDL_SUM_ROWS, .tame = true};
    test.chunk = test.depth = MAX_COUNT / (RDL_SUM_ROWS * RDL_SUM_COLUMNS);
    test.schemes[RDL_ROLE_ACCUMULATOR] = parsed("fp16");
    test.schemes[RDL_ROLE_TOTAL] = parsed("fp16");
    draw_operand(test.a, test.rows * test.depth, 3);
    draw_operand(test.b, test.depth * RDL_SUM_COLUMNS, 3);
    const rdl_sum_block block = whole_block(target);
    for (timer t = timer_start("fp16"); timer_continues(&t);)
        target->values->accumulate(&block);
    release_schemes();
}

static uint64_t values[MAX_COUNT];

static const void *draw_digits_source(draw_mood mood, int64_t count) {
    draw_values(mood, RDL_FLOAT32, values, count);
    const int dropped = draw_between(0, 23);
    for (int64_t i = 0; i < count; i++)
        values[i] = values[i] >> dropped << dropped;
    return buffer_freeze(buffer_new("values", BUFFER_UNALIGNED, values, count, 4));
}

static void trial_digits(const check_target *target, int64_t count) {
    const void *source = draw_digits_source(draw_any_mood(), count);
    const rdl_digits actual = target->kernels.narrow->only.digits(source, count);
    const rdl_digits expected = reference_digits(values, count);
    expect_bits("any_bits", 0, actual.any_bits, expected.any_bits);
    expect_bits("least", 0, actual.least, expected.least);
}

static void bench_digits(const check_target *target) {
    const void *source = draw_digits_source(DRAW_TAME, MAX_COUNT);
    for (timer t = timer_start("float32"); timer_continues(&t);)
        target->kernels.narrow->only.digits(source, MAX_COUNT);
}

const check_kernel check_accumulate[] = {
    {"accumulate.sums", BOTH_WIDTHS, 400, trial_sums, bench_sums},
    {"accumulate.digits", NARROW, 300, trial_digits, bench_digits},
    {0},
};

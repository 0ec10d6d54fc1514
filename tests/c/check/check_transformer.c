#include <math.h>

#include "harness.h"
#include "kernels/transformer/transformer.h"

/* Of the exponential's value: its own error, and half a unit for each operation after it. */
#define EXPONENTIAL_ERROR 0x1p-22

static int64_t whole_sums(int64_t count) { return (count % 20 + 1) * RDL_SUM_LANES; }

static float *new_floats(const char *name, int64_t count, double size, bool specials) {
    float *values = buffer_new(name, BUFFER_ALIGNED, NULL, count, sizeof(float));
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(size * (2 * draw_fraction() - 1));
    if (specials && draw_one_in(4)) {
        static const float odd[] = {NAN, INFINITY, -INFINITY, 0, 0x1p-140F};
        values[draw_between(0, (int)count - 1)] = odd[draw_between(0, 4)];
    }
    return values;
}

static const float *copy_of(const float *values, int64_t count) {
    static float copy[MAX_COUNT];
    for (int64_t i = 0; i < count; i++)
        copy[i] = values[i];
    return copy;
}

static float sum_of(const float *values, int64_t count, bool squares) {
    float sums[RDL_SUM_LANES] = {0};
    for (int64_t i = 0; i < count; i++)
        sums[i % RDL_SUM_LANES] += squares ? values[i] * values[i] : values[i];
    for (int half = RDL_SUM_LANES / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; i++)
            sums[i] += sums[i + half];
    }
    return sums[0];
}

static void expect_near(const char *what, int64_t index, double actual, double expected) {
    if (!(fabs(actual - expected) <= EXPONENTIAL_ERROR * fabs(expected) + 0x1p-149))
        expect_real(what, index, actual, expected);
}

static double exponential(float x) { return x < -80 ? 0 : x > 88 ? INFINITY : exp((double)x); }

static void trial_normalize(const check_target *target, int64_t count) {
    count = whole_sums(count);
    float *x = new_floats("x", count, ldexp(1, draw_between(-20, 20)), true);
    const float *weight = buffer_freeze(new_floats("weight", count, 2, false));
    const float *before = copy_of(x, count), epsilon = (float)ldexp(1, draw_between(-30, -10));
    target->transformer->normalize(x, weight, count, epsilon, x);
    const float factor = 1 / sqrtf(sum_of(before, count, true) / (float)count + epsilon);
    for (int64_t i = 0; i < count; i++)
        expect_real("out", i, x[i], weight[i] * (before[i] * factor));
}

static void trial_rotate(const check_target *target, int64_t count) {
    count = whole_sums(count);
    float *x = new_floats("x", count, 9, true);
    const float *cosines = buffer_freeze(new_floats("cos", count, 1, false));
    const float *sines = buffer_freeze(new_floats("sin", count, 1, false));
    const float *before = copy_of(x, count);
    target->transformer->rotate(x, cosines, sines, count);
    for (int64_t i = 0; i < count; i++) {
        const float turned = i < count / 2 ? -before[i + count / 2] : before[i - count / 2];
        expect_real("x", i, x[i], before[i] * cosines[i] + turned * sines[i]);
    }
}

static void trial_hadamard(const check_target *target, int64_t count) {
    const int64_t order = RDL_SUM_LANES << draw_between(0, 2), stride = 1 << draw_between(0, 4);
    count = (count % 2 + 1) * order * stride;
    float *x = new_floats("x", count, 9, true);
    static float wanted[2][2 * 64 * 16];
    for (int64_t i = 0; i < count; i++)
        wanted[0][i] = x[i] * (1 / sqrtf((float)order));
    target->transformer->hadamard(x, count, order, stride);
    int turn = 0;
    for (int64_t h = stride; h < order * stride; h *= 2, turn = !turn) {
        const float *from = wanted[turn];
        for (int64_t i = 0; i < count; i++)
            wanted[!turn][i] = i & h ? from[i - h] - from[i] : from[i] + from[i + h];
    }
    for (int64_t i = 0; i < count; i++)
        expect_real("x", i, x[i], wanted[turn][i]);
}

static void trial_exponentiate(const check_target *target, int64_t count) {
    count = whole_sums(count);
    const int64_t length = draw_between(0, (int)count);
    float *scores = new_floats("scores", count, draw_one_in(2) ? 4 : 200, true);
    uint8_t *mask = draw_one_in(2) ? buffer_new("mask", BUFFER_UNALIGNED, NULL, length, 1) : NULL;
    for (int64_t i = 0; mask && i < length; i++)
        mask[i] = (uint8_t)(draw_one_in(3) ? 0 : draw_between(1, 255));
    const float *before = copy_of(scores, count), scale = (float)(0.1 + draw_fraction());
    const float sum = target->transformer->exponentiate(scores, count, length, mask, scale);
    float largest = -0x1.fffffep127F;
    for (int64_t i = 0; i < length; i++)
        largest = !mask || mask[i] ? fmaxf(largest, before[i] * scale) : largest;
    for (int64_t i = 0; i < count; i++) {
        const bool shown = i < length && (!mask || mask[i]);
        expect_near("scores", i, scores[i], shown ? exponential(before[i] * scale - largest) : 0);
    }
    expect_real("sum", 0, sum, sum_of(scores, count, false));
}

static void trial_gemm(const check_target *target, int64_t count) {
    rdl_small_gemm gemm = {.rows = draw_between(1, 15),
                           .depth = draw_between(1, 9),
                           .columns = whole_sums(count % 9),
                           .first = draw_one_in(2)};
    gemm.a_stride = gemm.depth + draw_between(0, 3);
    gemm.c_stride = gemm.columns + draw_between(0, 3);
    const int64_t b_stride = gemm.columns + draw_between(0, 3);
    const float *b = new_floats("b", (gemm.depth - 1) * b_stride + gemm.columns, 1, true);
    gemm.a = buffer_freeze(new_floats("a", (gemm.rows - 1) * gemm.a_stride + gemm.depth, 1, true));
    gemm.b = (const char *)b;
    gemm.b_stride = b_stride * (int64_t)sizeof(float);
    gemm.c = buffer_of_rows("c", gemm.rows, gemm.columns, gemm.c_stride, sizeof(float));
    for (int64_t i = 0; i < gemm.rows * gemm.columns; i++)
        gemm.c[i / gemm.columns * gemm.c_stride + i % gemm.columns] = (float)i / 7;
    target->transformer->gemm(&gemm);
    for (int64_t i = 0; i < gemm.rows * gemm.columns; i++) {
        const int64_t row = i / gemm.columns, column = i % gemm.columns;
        float sum = gemm.first ? 0 : (float)i / 7;
        for (int64_t k = 0; k < gemm.depth; k++)
            sum = fmaf(gemm.a[row * gemm.a_stride + k], b[k * b_stride + column], sum);
        expect_real("c", i, gemm.c[row * gemm.c_stride + column], sum);
    }
}

static void trial_gemm_codes(const check_target *target, int64_t count) {
    rdl_scaled_codes codes = {.bits = draw_one_in(2) ? 4 : 8,
                              .group = (count % 3 + 1) * RDL_CODE_GRAIN,
                              .lookahead = draw_between(0, 9999)};
    const int64_t groups = draw_between(1, 3);
    rdl_small_gemm gemm = {.rows = draw_between(1, 9),
                           .depth = draw_between(1, 9),
                           .columns = groups * codes.group,
                           .first = draw_one_in(2)};
    gemm.a_stride = gemm.depth + draw_between(0, 3);
    gemm.c_stride = gemm.columns + draw_between(0, 3);
    gemm.b_stride = gemm.columns * codes.bits / 8;
    uint8_t *b = buffer_new("b", BUFFER_UNALIGNED, NULL, gemm.depth * gemm.b_stride, 1);
    for (int64_t i = 0; i < gemm.depth * gemm.b_stride; i++)
        b[i] = (uint8_t)draw_bits(8);
    gemm.b = buffer_freeze(b);
    gemm.a = buffer_freeze(new_floats("a", (gemm.rows - 1) * gemm.a_stride + gemm.depth, 1, true));
    codes.scales = buffer_freeze(new_floats("scales", gemm.depth * groups, 1, true));
    gemm.c = buffer_of_rows("c", gemm.rows, gemm.columns, gemm.c_stride, sizeof(float));
    for (int64_t i = 0; i < gemm.rows * gemm.columns; i++)
        gemm.c[i / gemm.columns * gemm.c_stride + i % gemm.columns] = (float)i / 7;
    target->transformer->gemm_codes(&gemm, &codes);
    for (int64_t i = 0; i < gemm.rows * gemm.columns; i++) {
        const int64_t row = i / gemm.columns, column = i % gemm.columns;
        float sum = gemm.first ? 0 : (float)i / 7;
        for (int64_t k = 0; k < gemm.depth; k++) {
            const int64_t at = k * gemm.columns + column, bit = at * codes.bits;
            const int all = 1 << codes.bits, code = (b[bit / 8] >> bit % 8) % all;
            const float value =
                (float)(2 * code < all ? code : code - all) * codes.scales[at / codes.group];
            sum = fmaf(gemm.a[row * gemm.a_stride + k], value, sum);
        }
        expect_real("c", i, gemm.c[row * gemm.c_stride + column], sum);
    }
}

static void trial_gate(const check_target *target, int64_t count) {
    count = whole_sums(count);
    float *gates = new_floats("gates", count, draw_one_in(2) ? 4 : 100, true);
    const float *x = buffer_freeze(new_floats("x", count, 3, false));
    const float *before = copy_of(gates, count);
    target->transformer->gate(gates, x, count);
    for (int64_t i = 0; i < count; i++)
        expect_near("gates", i, gates[i], before[i] / (1 + exponential(-before[i])) * x[i]);
}

static void trial_add(const check_target *target, int64_t count) {
    count = whole_sums(count);
    float *sums = new_floats("sums", count, 5, true);
    const float *x = buffer_freeze(new_floats("x", count, 3, true)), *before = copy_of(sums, count);
    target->transformer->add(sums, x, count);
    for (int64_t i = 0; i < count; i++)
        expect_real("sums", i, sums[i], before[i] + x[i]);
}

const check_kernel check_transformer[] = {
    {"transformer.normalize", NARROW, 60, trial_normalize, NULL},
    {"transformer.rotate", NARROW, 60, trial_rotate, NULL},
    {"transformer.hadamard", NARROW, 60, trial_hadamard, NULL},
    {"transformer.exponentiate", NARROW, 160, trial_exponentiate, NULL},
    {"transformer.gemm", NARROW, 100, trial_gemm, NULL},
    {"transformer.gemm_codes", NARROW, 100, trial_gemm_codes, NULL},
    {"transformer.gate", NARROW, 80, trial_gate, NULL},
    {"transformer.add", NARROW, 40, trial_add, NULL},
    {0},
};

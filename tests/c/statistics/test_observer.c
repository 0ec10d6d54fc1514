/* Observers, against the definitions worked out on the values themselves, with no histogram. */
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

enum { N = 100003, METHODS = 5, STATE = 131136 };

static float values[N];

static double uniform(uint64_t *seed) { return (next_random(seed) + 0.5) / 0x1p32; }

/* Laplace's distribution, or what a ReLU leaves of it. */
static void draw(bool rectified) {
    uint64_t seed = 1;
    for (int i = 0; i < N; i++) {
        const float x = (float)log(uniform(&seed) / uniform(&seed));
        values[i] = rectified && x < 0 ? 0 : x;
    }
}

static rdl_observer *create(int method, double percentile) {
    const rdl_observer_options options = {sizeof options, (rdl_observer_method)method, 0.25,
                                          percentile};
    rdl_observer *observer;
    EXPECT_OK(rdl_observer_create(&options, &observer));
    return observer;
}

static rdl_status observe(rdl_observer *observer, float *x, int64_t count) {
    return rdl_observer_observe(NULL, observer, &(rdl_tensor){x, RDL_FLOAT32, 1, &count, NULL});
}

static rdl_range range_of(const rdl_observer *observer, bool is_unsigned) {
    rdl_range range;
    EXPECT_OK(rdl_observer_range(observer, is_unsigned, &range));
    return range;
}

static double threshold(int method, double percentile, bool is_unsigned) {
    rdl_observer *observer = create(method, percentile);
    EXPECT_OK(observe(observer, values, N));
    const rdl_range range = range_of(observer, is_unsigned);
    rdl_observer_free(observer);
    return fmaxf(-range.min, range.max);
}

/* Compares all but the number of batches, which is the sixth word. */
static bool same_state(const rdl_observer *a, const rdl_observer *b) {
    static char first[STATE], second[STATE];
    size_t size;
    EXPECT_OK(rdl_observer_save(a, first, STATE, &size));
    EXPECT_OK(rdl_observer_save(b, second, STATE, &size));
    return same_bytes(first, second, 40) && same_bytes(first + 48, second + 48, size - 48);
}

static void test_extremes(void) {
    rdl_observer *minmax = create(RDL_OBSERVE_MINMAX, 0);
    rdl_observer *average = create(RDL_OBSERVE_MOVING_AVERAGE, 0);
    float batches[3][2] = {{-4, 8}, {-8, 4}, {1, 3}};
    for (int i = 0; i < 3; i++) {
        EXPECT_OK(observe(minmax, batches[i], 2));
        EXPECT_OK(observe(average, batches[i], 2));
        EXPECT_OK(observe(average, NULL, 0));
    }
    EXPECT(range_of(minmax, false).min == -8 && range_of(minmax, false).max == 8);
    EXPECT(range_of(average, false).min == -4 && range_of(average, false).max == 5);
    rdl_observer *other = create(RDL_OBSERVE_MOVING_AVERAGE, 0);
    EXPECT_OK(observe(other, (float[]){-7.75F, 2}, 2));
    EXPECT_OK(rdl_observer_merge(average, other));
    EXPECT(range_of(average, false).min == -4.9375F && range_of(average, false).max == 4.25F);
    EXPECT_INVALID(rdl_observer_merge(minmax, other), "same options");
    rdl_observer_free(other);
    rdl_observer_free(minmax);
    rdl_observer_free(average);
}

static void test_first_batches(void) {
    const rdl_observer_options options = {.struct_size = sizeof options,
                                          .method = RDL_OBSERVE_MOVING_AVERAGE};
    rdl_observer *average = NULL;
    EXPECT_OK(rdl_observer_create(&options, &average));
    const float batches[] = {0, 0, 1, 0, 3, 8}, means[] = {0, 0, 1, 1, 2, 4};
    for (int i = 0; i < 6; i++) {
        EXPECT_OK(observe(average, (float[]){batches[i]}, 1));
        EXPECT(range_of(average, false).max == means[i]);
    }
    rdl_observer_free(average);
}

static double share_below(double limit) {
    double below = 0, all = 0;
    for (int i = 0; i < N; i++) {
        all += values[i] != 0;
        below += values[i] != 0 && fabsf(values[i]) <= limit;
    }
    return 100 * below / all;
}

/* A bin is at most 1/512 of its values wide. */
static void test_percentile(void) {
    const double percentiles[] = {1, 50, 99, 99.99, 100};
    for (size_t i = 0; i < COUNT(percentiles); i++) {
        const double found = threshold(RDL_OBSERVE_PERCENTILE, percentiles[i], false);
        EXPECT(share_below(found) >= percentiles[i]);
        EXPECT(share_below(found * (1 - 1.0 / 511)) < percentiles[i]);
    }
}

static double squared_error(double limit, int top_code) {
    double sum = 0;
    for (int i = 0; i < N; i++) {
        const double x = fabsf(values[i]), step = limit / top_code;
        const double error = x - step * (x > limit ? top_code : (int)(x / step + 0.5));
        sum += error * error;
    }
    return sum;
}

/* The observer takes rounding errors for uniform, which they are to within 2% on so many values. */
static void test_mse(bool is_unsigned) {
    const int top_code = is_unsigned ? 255 : 127;
    const double largest = threshold(RDL_OBSERVE_MINMAX, 0, false);
    const double found = threshold(RDL_OBSERVE_MSE, 0, is_unsigned);
    const double error = squared_error(found, top_code);
    EXPECT(found < largest);
    for (int i = 20; i <= 40; i++)
        EXPECT(error <= 1.02 * squared_error(largest * i / 40, top_code));
}

static double divergence(const double cells[2048], double total, int used, int top_code) {
    double p[2048], sums[256] = {0}, occupied[256] = {0}, inside = 0, sum = 0;
    for (int i = 0; i < used; i++)
        inside += p[i] = cells[i];
    p[used - 1] += total - inside;
    for (int i = 0; i < used; i++) {
        const int code = (int)((i + 0.5) * top_code / used + 0.5);
        sums[code] += cells[i];
        occupied[code] += p[i] > 0;
    }
    for (int i = 0; i < used; i++) {
        const int code = (int)((i + 0.5) * top_code / used + 0.5);
        if (p[i] > 0)
            sum += p[i] / total * log(p[i] / total * inside * occupied[code] / sums[code]);
    }
    return sum;
}

/* Whole numbers below 512 lie at the start of a bin, and under a largest value of 2048 their bins
 * lie within one cell each, so the cells are known exactly. */
static void test_kl(void) {
    static double cells[2048];
    uint64_t seed = 2;
    for (int i = 0; i < N; i++) {
        values[i] = (float)fmin(511, 1 + floor(-36 * log(uniform(&seed))));
        if (i == 0) values[i] = 2048;
        cells[i == 0 ? 2047 : (int)values[i]]++;
    }
    for (int top_code = 127; top_code <= 255; top_code += 128) {
        double best = 0, least = INFINITY;
        const double lowest = threshold(RDL_OBSERVE_PERCENTILE, 99.99, false);
        EXPECT(lowest > 256);
        for (int used = 8 * (int)ceil(lowest / 8); used <= 2048; used += 8) {
            const double candidate = divergence(cells, N, used, top_code);
            if (candidate < least) best = used;
            least = fmin(least, candidate);
        }
        EXPECT(best > lowest && best < 512);
        EXPECT(threshold(RDL_OBSERVE_KL, 0, top_code == 255) == best);
    }
}

static void test_outlier_and_zeros(void) {
    draw(true);
    const double before = threshold(RDL_OBSERVE_PERCENTILE, 99, true);
    EXPECT(threshold(RDL_OBSERVE_MSE, 0, true) > threshold(RDL_OBSERVE_MSE, 0, false));
    values[N - 1] = 1e6F;
    /* One value more may move a percentile to the next bin. */
    EXPECT(fabs(threshold(RDL_OBSERVE_PERCENTILE, 99, true) / before - 1) <= 1.0 / 512);
    const double kl = threshold(RDL_OBSERVE_KL, 0, true);
    EXPECT(share_below(kl) >= 99.99 && kl < 15);
    const float constants[] = {0, 0x1p-149F, 6, 0.1F, FLT_MAX};
    for (size_t c = 0; c < COUNT(constants); c++) {
        for (int i = 0; i < N; i++)
            values[i] = i % 2 ? constants[c] : -0.0F;
        for (int method = 0; method < METHODS; method++)
            EXPECT(threshold(method, 0, true) == constants[c]);
    }
}

/* Over more octaves than a histogram holds, in both orders, and through bytes. */
static void test_merge(int method) {
    static char bytes[STATE];
    draw(false);
    for (int i = 0; i < N; i++)
        values[i] = ldexpf(values[i], i / 1000 - 50);
    rdl_observer *whole = create(method, 0), *up = create(method, 0), *down = create(method, 0);
    EXPECT_OK(observe(whole, values, N));
    for (int i = 0; i < N; i += 9001) {
        const int count = N - i < 9001 ? N - i : 9001;
        EXPECT_OK(observe(up, values + i, count));
        rdl_observer *part = create(method, 0), *loaded;
        EXPECT_OK(observe(part, values + N - i - count, count));
        size_t size;
        EXPECT_OK(rdl_observer_save(part, bytes, sizeof bytes, &size));
        EXPECT_OK(rdl_observer_load(bytes, size, &loaded));
        EXPECT_OK(rdl_observer_merge(down, loaded));
        rdl_observer_free(part);
        rdl_observer_free(loaded);
    }
    EXPECT(same_state(whole, up) && same_state(whole, down));
    const rdl_range wanted = range_of(whole, false);
    set_float_controls(FE_UPWARD, true);
    const rdl_range found = range_of(down, false);
    set_float_controls(FE_TONEAREST, false);
    EXPECT(same_bytes(&wanted, &found, sizeof found));
    rdl_observer_free(whole);
    rdl_observer_free(up);
    rdl_observer_free(down);
}

/* Every other value of an array, backwards, of numbers that all four dtypes hold. */
static void test_dtypes_and_backends(void) {
    static double doubles[2 * N];
    static float singles[2 * N];
    static uint16_t halves[2 * N], brains[2 * N];
    uint64_t seed = 3;
    for (size_t i = 0; i < N; i++) {
        const uint32_t bits = next_random(&seed) % 0x7000 & 0xFFF8, exponent = bits >> 10;
        const float x = ldexpf((float)(bits % 1024 + (exponent ? 1024 : 0)),
                               (exponent ? (int)exponent : 1) - 25);
        doubles[2 * i] = singles[2 * i] = values[i] = i % 3 ? x : -x;
        halves[2 * i] = (uint16_t)(bits | (i % 3 ? 0 : 0x8000));
        uint32_t single;
        memcpy(&single, &values[i], sizeof single);
        brains[2 * i] = (uint16_t)(single >> 16);
    }
    rdl_observer *wanted = create(RDL_OBSERVE_MSE, 0);
    EXPECT_OK(observe(wanted, values, N));
    char *const arrays[] = {(char *)singles, (char *)doubles, (char *)halves, (char *)brains};
    const int64_t sizes[] = {4, 8, 2, 2}, count = N;
    for (size_t backend = 0; rdl_backend_name(backend); backend++) {
        for (int dtype = 0; dtype < 4; dtype++) {
            int tasks = 0;
            rdl_context *context = create_context((rdl_context_options){
                0, rdl_backend_name(backend), 2 + dtype, run_in_reverse, &tasks});
            const int64_t stride = -2 * sizes[dtype];
            const rdl_tensor x = {arrays[dtype] - stride * (N - 1), (rdl_dtype)dtype, 1, &count,
                                  &stride};
            rdl_observer *observer = create(RDL_OBSERVE_MSE, 0);
            EXPECT_OK(rdl_observer_observe(context, observer, &x));
            EXPECT(tasks == 2 + dtype && same_state(observer, wanted));
            rdl_observer_free(observer);
            rdl_context_free(context);
        }
    }
    rdl_observer_free(wanted);
}

static void test_refusals(int method) {
    rdl_observer *observer = create(method, 0), *untouched = create(method, 0);
    rdl_range range;
    draw(false);
    values[70000] = -NAN;
    values[N - 1] = INFINITY;
    EXPECT_FAILS(observe(observer, values, N), RDL_UNREPRESENTABLE, "70000 of the batch is NaN");
    values[70000] = 0;
    EXPECT_FAILS(observe(observer, values, N), RDL_UNREPRESENTABLE, "100002 of the batch is inf");
    const rdl_tensor huge = {(double[]){-1e39}, RDL_FLOAT64, 0, NULL, NULL};
    EXPECT_FAILS(rdl_observer_observe(NULL, observer, &huge), RDL_UNREPRESENTABLE, "too large");
    EXPECT(same_state(observer, untouched));
    EXPECT_INVALID(rdl_observer_range(observer, false, &range), "no values");
    rdl_observer_free(observer);
    rdl_observer_free(untouched);
}

static void test_bad_options_and_bytes(void) {
    static unsigned char bytes[STATE];
    rdl_observer *observer = NULL;
    const size_t own = sizeof(rdl_observer_options);
    EXPECT_INVALID(rdl_observer_create(&(rdl_observer_options){own, 5, 0, 0}, &observer), "method");
    EXPECT_INVALID(rdl_observer_create(&(rdl_observer_options){own, 0, 2, 0}, &observer), "is 2");
    EXPECT_INVALID(rdl_observer_create(&(rdl_observer_options){own, 0, 0, NAN}, &observer), "nan");
    for (int method = RDL_OBSERVE_MSE; method < METHODS; method++) {
        size_t size;
        observer = create(method, 0);
        EXPECT_OK(observe(observer, (float[]){-1, 0.5F, 3}, 3));
        EXPECT_INVALID(rdl_observer_save(observer, bytes, STATE - 1, &size), "capacity");
        EXPECT_OK(rdl_observer_save(observer, bytes, STATE, &size));
        rdl_observer_free(observer);
        EXPECT_INVALID(rdl_observer_load(bytes, size - 1, &observer), "131136 bytes");
        for (size_t i = 0; i < 80; i++) {
            bytes[i] ^= 0x81;
            if (rdl_observer_load(bytes, size, &observer) == RDL_OK) {
                const rdl_range range = range_of(observer, true);
                EXPECT(i >= 24 && isfinite(range.min) && isfinite(range.max));
                rdl_observer_free(observer);
            }
            bytes[i] ^= 0x81;
        }
        bytes[size - 1] = 1;
        EXPECT_INVALID(rdl_observer_load(bytes, size, &observer), "past its extremes");
    }
}

int main(void) {
    test_extremes();
    test_first_batches();
    for (int rectified = 0; rectified < 2; rectified++) {
        draw(rectified);
        test_percentile();
        test_mse(rectified);
    }
    test_kl();
    test_outlier_and_zeros();
    for (int method = 0; method < METHODS; method++) {
        if (method != RDL_OBSERVE_MOVING_AVERAGE) test_merge(method);
        test_refusals(method);
    }
    test_dtypes_and_backends();
    test_bad_options_and_bytes();
    return 0;
}

#include <math.h>

#include "harness.h"

enum { MOST_ROWS = 5, MOST_TAPS = 12, MOST_CHANNELS = 300 };

static rdl_clamp draw_clamp(void) {
    const int zero = draw_one_in(2) ? 128 : draw_between(0, 255);
    if (draw_one_in(2)) return (rdl_clamp){zero, 0, 255};
    return (rdl_clamp){zero, draw_between(0, zero), draw_between(zero, 255)};
}

/* It takes most sums of that size into the range of codes. A power of two makes ties. */
static float draw_multiplier(double typical_sum) {
    if (draw_one_in(50)) return draw_one_in(2) ? 0x1p64F : 0;
    const double size = draw_one_in(2) ? 1 : 0.5 + draw_fraction();
    return (float)ldexp(draw_one_in(8) ? -size : size, draw_between(4, 7) - ilogb(typical_sum));
}

static uint8_t *new_codes(const char *name, int64_t count) {
    uint8_t *codes = buffer_new(name, BUFFER_PADDED, NULL, count, 1);
    const bool extreme = draw_one_in(8);
    for (int64_t i = 0; i < count; i++)
        codes[i] = (uint8_t)(extreme ? 255 * draw_bits(1) : draw_bits(8));
    return buffer_freeze(codes);
}

/* Its rows adjoin, or have gaps that belong to other channels. */
static rdl_requantizer draw_requantizer(int64_t count, int typical_sum) {
    rdl_requantizer out = {draw_between(1, MOST_ROWS), 1 + count % MOST_CHANNELS,
                           .clamp = draw_clamp()};
    out.stride = out.channels + (draw_one_in(2) ? 0 : draw_between(1, 20));
    uint32_t *offsets = buffer_new("offsets", BUFFER_PADDED, NULL, out.channels, 4);
    float *multipliers = buffer_new("multipliers", BUFFER_PADDED, NULL, out.channels, 4);
    for (int64_t c = 0; c < out.channels; c++) {
        offsets[c] = (uint32_t)draw_between(-typical_sum, typical_sum);
        multipliers[c] = draw_multiplier(typical_sum);
    }
    out.offsets = buffer_freeze(offsets);
    out.multipliers = buffer_freeze(multipliers);
    if (draw_one_in(3)) {
        out.residual = new_codes("residual", (out.rows - 1) * out.stride + out.channels);
        out.residual_zero = draw_between(0, 255);
        out.residual_multiplier = draw_multiplier(128);
    }
    out.target = buffer_of_rows("target", out.rows, out.channels, out.stride, 1);
    report_describe(", %d rows of %d channels, %d apart%s", (int)out.rows, (int)out.channels,
                    (int)out.stride, out.residual ? ", with a residual" : "");
    return out;
}

static void trial_requantize(const check_target *target, int64_t count) {
    const int typical = 1 << draw_between(4, 29);
    const rdl_requantizer out = draw_requantizer(count, typical);
    const int64_t stride = out.channels + draw_between(0, 20);
    uint32_t *sums = buffer_new("sums", BUFFER_PADDED, NULL, out.rows * stride, 4);
    for (int64_t i = 0; i < out.rows * stride; i++)
        sums[i] = (uint32_t)draw_between(-typical, typical);

    target->matmul->layers.requantize(buffer_freeze(sums), stride, &out);
    for (int64_t i = 0; i < out.rows * out.channels && !report_failed(); i++) {
        const int64_t row = i / out.channels, c = i % out.channels;
        expect_bits("target", i, out.target[row * out.stride + c],
                    (uint64_t)reference_requantize(&out, row, c, sums[row * stride + c]));
    }
}

static const uint32_t *new_weights(const check_target *target, int64_t count) {
    const uint32_t mask = target->matmul->integer_size == 1 ? 0xFF : 0xFFFF;
    uint32_t *weights = buffer_new("weights", BUFFER_PADDED, NULL, count, 4);
    for (int64_t i = 0; i < count; i++)
        weights[i] = (uint32_t)draw_between(-128, 127) & mask;
    return buffer_freeze(weights);
}

static void trial_window(const check_target *target, int64_t count) {
    const uint8_t *taps[MOST_TAPS];
    rdl_window window = {(rdl_window_kind)draw_between(RDL_WINDOW_WEIGHTS, RDL_WINDOW_MAX), taps,
                         .tap_count = draw_one_in(2) ? 9 : draw_between(1, MOST_TAPS)};
    report_describe(", kind %d, %d taps", window.kind, (int)window.tap_count);
    rdl_requantizer out = draw_requantizer(count, 1 << 15);
    window.step = out.channels * draw_between(0, 2);
    const int spread = draw_between(0, 500);
    const uint8_t *image = new_codes("image", spread + (out.rows - 1) * window.step + out.channels);
    for (int64_t tap = 0; tap < window.tap_count; tap++)
        taps[tap] = image + (tap == 0 ? spread : draw_between(0, spread));
    if (window.kind == RDL_WINDOW_WEIGHTS) {
        window.weight_stride = out.channels + draw_between(0, 20);
        window.weights = new_weights(target, window.tap_count * window.weight_stride);
    } else {
        const int terms = window.kind == RDL_WINDOW_SUM ? (int)window.tap_count : 1;
        window.offset = -terms * draw_between(0, 255);
        window.multiplier = draw_multiplier(128.0 * terms);
        out.offsets = NULL;
        out.multipliers = NULL;
    }

    target->matmul->layers.window(&window, &out);
    for (int64_t i = 0; i < out.rows * out.channels && !report_failed(); i++) {
        const int64_t row = i / out.channels, c = i % out.channels;
        expect_bits("target", i, out.target[row * out.stride + c],
                    (uint64_t)reference_window(target->matmul, &window, &out, row, c));
    }
}

static void trial_combine(const check_target *target, int64_t count) {
    const rdl_combination how =
        (rdl_combination)draw_between(RDL_COMBINE_FIRST, RDL_COMBINE_MULTIPLY);
    const rdl_clamp clamp = draw_clamp();
    rdl_term terms[2] = {0};
    for (int i = 0; i < (how == RDL_COMBINE_FIRST ? 1 : 2); i++) {
        terms[i].repeated = draw_one_in(4);
        terms[i].codes = new_codes("codes", terms[i].repeated ? 1 : count);
        terms[i].zero = draw_between(0, 255);
        terms[i].multiplier = draw_multiplier(how == RDL_COMBINE_MULTIPLY ? 128 * 128 : 128);
    }
    uint8_t *out = buffer_new("target", BUFFER_UNALIGNED, NULL, count, 1);
    report_describe(", combination %d", how);

    target->matmul->layers.combine(how, terms, count, clamp, out);
    for (int64_t i = 0; i < count && !report_failed(); i++)
        expect_bits("target", i, out[i], (uint64_t)reference_combine(how, terms, i, clamp));
}

static void trial_quantize(const check_target *target, int64_t count) {
    const float scale = (float)ldexp(1 + draw_fraction(), draw_between(-60, 20));
    const rdl_clamp clamp = draw_clamp();
    float *values = buffer_new("values", BUFFER_ALIGNED, NULL, count, 4);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = draw_one_in(8)
                                  ? draw_hostile(RDL_FLOAT32)
                                  : draw_near(RDL_FLOAT32, 0.5 * scale * draw_between(-520, 520));
        values[i] = (float)reference_value(RDL_FLOAT32, bits);
        if (isnan(values[i])) values[i] = 0;
    }
    uint8_t *out = buffer_new("target", BUFFER_UNALIGNED, NULL, count, 1);

    target->matmul->layers.quantize(buffer_freeze(values), count, scale, clamp, out);
    for (int64_t i = 0; i < count && !report_failed(); i++)
        expect_bits("target", i, out[i], (uint64_t)reference_quantize(values[i], scale, clamp));
}

const check_kernel check_layers[] = {
    {"layers.requantize", NARROW, 340, trial_requantize, NULL},
    {"layers.window", NARROW, 510, trial_window, NULL},
    {"layers.combine", NARROW, 340, trial_combine, NULL},
    {"layers.quantize", NARROW, 170, trial_quantize, NULL},
    {0},
};

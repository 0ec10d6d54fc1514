#include <math.h>
#include <string.h>

#include "harness.h"

enum { MOST_ROWS = 9, MOST_TAPS = 12, MOST_CHANNELS = 300 };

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

/* Its rows adjoin, or may have gaps that belong to other channels. */
static rdl_requantizer draw_requantizer(int64_t rows, int64_t channels, bool gaps,
                                        int typical_sum) {
    rdl_requantizer out = {rows, channels, .clamp = draw_clamp()};
    out.stride = out.channels + (gaps && draw_one_in(2) ? draw_between(1, 20) : 0);
    uint32_t *offsets = buffer_new("offsets", BUFFER_PADDED, NULL, out.channels, 4);
    float *multipliers = buffer_new("multipliers", BUFFER_PADDED, NULL, out.channels, 4);
    for (int64_t c = 0; c < out.channels; c++) {
        offsets[c] = (uint32_t)draw_between(-typical_sum, typical_sum);
        multipliers[c] = draw_multiplier(typical_sum);
    }
    out.offsets = buffer_freeze(offsets);
    out.multipliers = buffer_freeze(multipliers);
    if (draw_one_in(3)) {
        out.floats = buffer_of_rows("floats", out.rows, out.channels, out.stride, 4);
    } else if (draw_one_in(3)) {
        out.residual = new_codes("residual", (out.rows - 1) * out.stride + out.channels);
        out.residual_zero = draw_between(0, 255);
        out.residual_multiplier = draw_multiplier(128);
    }
    out.target = buffer_of_rows("target", out.rows, out.channels, out.stride, 1);
    report_describe(", %d rows of %d channels, %d apart%s", (int)out.rows, (int)out.channels,
                    (int)out.stride,
                    out.residual ? ", with a residual"
                    : out.floats ? ", to floats"
                                 : "");
    return out;
}

static void expect_output(const rdl_requantizer *out, int64_t row, int64_t channel,
                          uint32_t expected) {
    const int64_t place = row * out->stride + channel;
    expect_bits("output", place,
                out->floats ? buffer_entry(out->floats, place, 4) : out->target[place], expected);
}

/* Each row is all of one extreme, of both, or random. Columns from `depth` on are zeros. */
static const uint8_t *new_panels(int64_t rows, int64_t depth, int64_t width) {
    const int64_t panel_count = (rows + 15) / 16;
    uint8_t *panels = buffer_new("panels", BUFFER_ALIGNED, NULL, panel_count * 4 * width, 4);
    for (int64_t row = 0; row < 16 * panel_count; row++) {
        const int kind = draw_between(0, 3);
        for (int64_t k = 0; k < width; k++) {
            const uint64_t weight =
                kind == 3 ? draw_bits(8) : 127 + (kind == 2 ? draw_bits(1) : (uint64_t)kind);
            panels[row / 16 * 16 * width + k / 4 * 64 + row % 16 * 4 + k % 4] =
                (uint8_t)(k < depth ? weight : 0);
        }
    }
    return buffer_freeze(panels);
}

/* Makes the two or four codes whose products may meet in 16 bits add up to about what fits. */
static void draw_near_limit(uint8_t step[RDL_PATCH_STEP], int origin) {
    const int sign = origin && draw_one_in(2) ? -1 : 1;
    const int room = sign > 0 ? 255 - origin : origin, count = draw_one_in(2) ? 2 : 4;
    const int first = 2 * draw_between(0, 3);
    int left = (origin ? 128 : 256) + draw_between(-1, 3);
    memset(step, origin, RDL_PATCH_STEP);
    for (int i = 0; i < count; i++) {
        const int size = (int)rdl_min(room, i + 1 < count ? draw_between(0, left) : left);
        step[(first + i / 2 * 4 + i % 2) % RDL_PATCH_STEP] = (uint8_t)(origin + sign * size);
        left -= size;
    }
}

/* Mostly small codes, as one large code decides how a step of a whole tile is summed. */
static const uint8_t *new_activations(int64_t rows, int64_t width, int origin) {
    uint8_t *codes = buffer_new("codes", BUFFER_PADDED, NULL, rows * width, 1);
    const int calm = 1 << draw_between(0, 5);
    for (uint8_t *step = codes; step < codes + rows * width; step += RDL_PATCH_STEP) {
        const int kind = draw_one_in(calm) ? draw_between(0, 5) : -1;
        for (int i = 0; i < RDL_PATCH_STEP; i++) {
            const int64_t small = rdl_max(0, rdl_min(255, origin + draw_between(-31, 31)));
            step[i] = (uint8_t)(kind == 0   ? draw_bits(8)
                                : kind == 1 ? 255 * draw_bits(1)
                                            : (uint64_t)small);
        }
        if (kind > 1) draw_near_limit(step, origin);
    }
    return buffer_freeze(codes);
}

static void trial_multiply(const check_target *target, int64_t count) {
    const rdl_layer_kernels *kernels = &target->matmul->layers;
    const bool deep = draw_one_in(8);
    const int64_t depth = deep ? draw_between(500, 1100) : draw_between(1, 80);
    const int64_t rows = draw_between(1, deep ? 7 : 14), channels = 1 + count % (deep ? 40 : 140);
    const int zero = draw_one_in(2) ? 0 : draw_one_in(2) ? 128 : draw_between(0, 255);
    report_describe(", depth %d, zero point %d", (int)depth, zero);
    const rdl_requantizer out = draw_requantizer(rows, channels, true, deep ? 1 << 20 : 1 << 17);
    rdl_patches patches = {.count = rows,
                           .width = (depth + RDL_PATCH_STEP - 1) / RDL_PATCH_STEP * RDL_PATCH_STEP,
                           .origin = kernels->patch_origin(zero)};
    const int64_t tiled = (rows + RDL_PATCH_GRAIN - 1) / RDL_PATCH_GRAIN * RDL_PATCH_GRAIN;
    patches.stride = patches.width + RDL_PADDING + draw_between(0, 9);
    patches.bytes = buffer_new("patches", BUFFER_UNALIGNED, NULL, tiled * patches.stride, 1);
    static rdl_patch_notes notes[6];
    patches.notes = memset(notes, 0xA5, sizeof notes);
    const uint8_t *codes = new_activations(rows, patches.width, patches.origin);
    const uint8_t *panels = new_panels(channels, depth, patches.width);

    const int64_t split = draw_between(0, (int)depth - 1);
    if (split > 0) kernels->gather(&patches, 0, rows, 0, split, codes, patches.width);
    for (int64_t row = 0; row < rows; row++)
        kernels->gather(&patches, row, 1, split, depth - split, codes + row * patches.width + split,
                        0);
    kernels->survey(&patches);
    kernels->multiply(&patches, panels, &out);
    for (int64_t i = 0; i < rows * channels && !report_failed(); i++) {
        const int64_t row = i / channels, c = i % channels;
        int32_t sum = 0;
        for (int64_t k = 0; k < depth; k++) {
            sum += (codes[row * patches.width + k] - patches.origin) *
                   reference_panel_weight(panels, patches.width, c, k);
        }
        expect_output(&out, row, c, reference_requantize(&out, row, c, (uint32_t)sum));
    }
}

static uint32_t weight_word(const check_target *target, int weight) {
    return (uint32_t)weight & (target->matmul->integer_size == 1 ? 0xFF : 0xFFFF);
}

static void trial_spread(const check_target *target, int64_t count) {
    const int64_t channels = 1 + count % 70, taps = draw_between(1, 26), width = (taps + 7) / 8 * 8;
    const int64_t stride = (channels + 15) / 16 * 16;
    const uint8_t *panels = new_panels(channels, taps, width);
    uint32_t *weights = buffer_new("weights", BUFFER_ALIGNED, NULL, taps * stride, 4);

    target->matmul->layers.spread(panels, width, taps, channels, weights, stride);
    for (int64_t i = 0; i < taps * channels && !report_failed(); i++) {
        const int64_t tap = i / channels, c = i % channels;
        expect_bits("weights", i, weights[tap * stride + c],
                    weight_word(target, reference_panel_weight(panels, width, c, tap)));
    }
}

static const uint32_t *new_weights(const check_target *target, int64_t count) {
    const bool extreme = draw_one_in(8);
    uint32_t *weights = buffer_new("weights", BUFFER_PADDED, NULL, count, 4);
    for (int64_t i = 0; i < count; i++)
        weights[i] =
            weight_word(target, extreme ? 255 * draw_between(0, 1) - 128 : draw_between(-128, 127));
    return buffer_freeze(weights);
}

static void trial_slide(const check_target *target, int64_t count) {
    const int64_t channels = 1 + count % 40, lines = draw_between(1, 3);
    rdl_slide slide = {.height = draw_between(1, 6), .width = draw_between(1, 14)};
    slide.top = draw_between(-4, 3);
    slide.left = draw_between(-4, 0);
    slide.outputs = draw_between(1, 13);
    slide.stride = draw_between(1, 2);
    slide.weight_stride = channels + draw_between(0, 20);
    report_describe(", stride %d, %d by %d from %d, %d", slide.stride, (int)slide.height,
                    (int)slide.width, (int)slide.top, (int)slide.left);
    const rdl_requantizer out = draw_requantizer(lines * slide.outputs, channels, false, 1 << 15);
    uint8_t *padding = buffer_new("padding", BUFFER_PADDED, NULL, slide.width * channels, 1);
    memset(padding, draw_between(0, 255), (size_t)(slide.width * channels));
    slide.padding = buffer_freeze(padding);
    slide.image = new_codes("image", slide.height * slide.width * channels);
    slide.weights = new_weights(target, 9 * slide.weight_stride);

    target->matmul->layers.slide(&slide, &out);
    for (int64_t i = 0; i < out.rows * channels && !report_failed(); i++) {
        const int64_t row = i / channels, c = i % channels;
        expect_output(&out, row, c, reference_slide(target->matmul, &slide, &out, row, c));
    }
}

static void trial_window(const check_target *target, int64_t count) {
    const uint8_t *taps[MOST_TAPS];
    rdl_window window = {(rdl_window_kind)draw_between(RDL_WINDOW_WEIGHTS, RDL_WINDOW_MAX), taps,
                         .tap_count = draw_one_in(2) ? 9 : draw_between(1, MOST_TAPS)};
    report_describe(", kind %d, %d taps", window.kind, (int)window.tap_count);
    rdl_requantizer out =
        draw_requantizer(draw_between(1, MOST_ROWS), 1 + count % MOST_CHANNELS, true, 1 << 15);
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
        out.residual = NULL;
        out.floats = NULL;
    }

    target->matmul->layers.window(&window, &out);
    for (int64_t i = 0; i < out.rows * out.channels && !report_failed(); i++) {
        const int64_t row = i / out.channels, c = i % out.channels;
        expect_output(&out, row, c, reference_window(target->matmul, &window, &out, row, c));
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
    {"layers.multiply", NARROW, 510, trial_multiply, NULL},
    {"layers.spread", NARROW, 85, trial_spread, NULL},
    {"layers.slide", NARROW, 340, trial_slide, NULL},
    {"layers.window", NARROW, 510, trial_window, NULL},
    {"layers.combine", NARROW, 340, trial_combine, NULL},
    {"layers.quantize", NARROW, 170, trial_quantize, NULL},
    {0},
};

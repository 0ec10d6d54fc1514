#include <math.h>
#include <string.h>

#include "reference_matmul.h"

static int code_of(float steps, rdl_clamp clamp) {
    return (int)fmax(clamp.low, fmin((double)rintf(steps) + clamp.zero, clamp.high));
}

static uint32_t finish(const rdl_requantizer *out, int64_t row, int64_t channel, uint32_t sum,
                       float multiplier) {
    float steps = (float)(int32_t)sum * multiplier;
    uint32_t bits;
    memcpy(&bits, &steps, sizeof bits);
    if (out->floats) return bits;
    if (out->residual) {
        const int residual = out->residual[row * out->stride + channel] - out->residual_zero;
        steps += (float)residual * out->residual_multiplier;
    }
    return (uint32_t)code_of(steps, out->clamp);
}

uint32_t reference_requantize(const rdl_requantizer *out, int64_t row, int64_t channel,
                              uint32_t sum) {
    return finish(out, row, channel, sum + out->offsets[channel], out->multipliers[channel]);
}

uint32_t reference_window(const rdl_matmul_kernels *layout, const rdl_window *window,
                          const rdl_requantizer *out, int64_t row, int64_t channel) {
    int32_t sum = 0;
    for (int64_t tap = 0; tap < window->tap_count; tap++) {
        const int code = window->taps[tap][row * window->step + channel];
        if (window->kind == RDL_WINDOW_SUM) sum += code;
        if (window->kind == RDL_WINDOW_MAX && code > sum) sum = code;
        if (window->kind == RDL_WINDOW_WEIGHTS)
            sum += (code - layout->bias) *
                   (int8_t)window->weights[tap * window->weight_stride + channel];
    }
    if (window->kind == RDL_WINDOW_WEIGHTS)
        return reference_requantize(out, row, channel, (uint32_t)sum);
    return finish(out, row, channel, (uint32_t)(sum + window->offset), window->multiplier);
}

uint32_t reference_slide(const rdl_matmul_kernels *layout, const rdl_slide *slide,
                         const rdl_requantizer *out, int64_t row, int64_t channel) {
    int32_t sum = 0;
    for (int64_t tap = 0; tap < 9; tap++) {
        const int64_t y = slide->top + row / slide->outputs * slide->stride + tap / 3;
        const int64_t x = slide->left + row % slide->outputs * slide->stride + tap % 3;
        const bool inside = y >= 0 && y < slide->height && x >= 0 && x < slide->width;
        const int code = inside ? slide->image[(y * slide->width + x) * out->channels + channel]
                                : slide->padding[0];
        sum += (code - layout->bias) * (int8_t)slide->weights[tap * slide->weight_stride + channel];
    }
    return reference_requantize(out, row, channel, (uint32_t)sum);
}

int reference_panel_weight(const uint8_t *panels, int64_t width, int64_t row, int64_t column) {
    return (int8_t)panels[row / 16 * 16 * width + column / 4 * 64 + row % 16 * 4 + column % 4];
}

static int term_at(const rdl_term *term, int64_t index) {
    return term->codes[term->repeated ? 0 : index] - term->zero;
}

int reference_combine(rdl_combination combination, const rdl_term terms[2], int64_t index,
                      rdl_clamp clamp) {
    int first = term_at(&terms[0], index);
    if (combination == RDL_COMBINE_MULTIPLY) first *= term_at(&terms[1], index);
    float steps = (float)first * terms[0].multiplier;
    if (combination == RDL_COMBINE_ADD)
        steps += (float)term_at(&terms[1], index) * terms[1].multiplier;
    return code_of(steps, clamp);
}

int reference_quantize(float value, float scale, rdl_clamp clamp) {
    return code_of(value / scale, clamp);
}

/* Depthwise convolutions. With a window of 3 by 3, the three codes of a column are loaded and
 * joined once, and serve each window that has that column. */
#ifndef RDL_KERNELS_LAYERS_DEPTHWISE_H
#define RDL_KERNELS_LAYERS_DEPTHWISE_H

#include "kernels/layers/finish.h"
#include "kernels/matmul/prepared.h"

static void kernel_spread(const uint8_t *panels, int64_t width, int64_t taps, int64_t channels,
                          uint32_t *weights, int64_t weight_stride) {
    for (int64_t channel = 0; channel < channels; channel += LANES) {
        const int64_t lane = channel % RDL_PANEL_ROWS;
        const uint8_t *cells = panels + (channel - lane) * width + 4 * lane;
        for (int64_t tap = 0; tap < taps; tap++) {
            const vbits cell = v_load_bits(cells + (tap & ~3) * RDL_PANEL_ROWS);
            const vbits weight = (vbits)((vsigned)(cell << (24 - 8 * (tap & 3))) >> 24);
            v_store_bits(weights + tap * weight_stride + channel,
                         weight & (DOT_SIZE == 1 ? 0xFFU : 0xFFFFU));
        }
    }
}

/* Three integers in each lane, as v_dot() takes them. */
typedef struct triple {
    vbits words[DOT_SIZE];
} triple;

LANE_INLINE triple join_column(vbits top, vbits middle, vbits bottom, word flip) {
    triple joined;
    joined.words[DOT_SIZE - 1] = bottom;
    joined.words[0] =
        DOT_SIZE == 1 ? (top | middle << 8 | bottom << 16) ^ flip * 0x010101U : top | middle << 16;
    return joined;
}

LANE_INLINE vbits add_column(vbits sum, triple codes, triple weights) {
    UNROLLED for (int i = 0; i < DOT_SIZE; i++) sum = v_dot(sum, codes.words[i], weights.words[i]);
    return sum;
}

/* Goes along three lines of the image. */
typedef struct column_reader {
    const uint8_t *lines[3];
    int64_t place, step; /* Negative in the padding on the left. */
    uint64_t size;
    word zero;
} column_reader;

LANE_INLINE triple next_column(column_reader *reader) {
    const int64_t place = reader->place;
    reader->place += reader->step;
    if (__builtin_expect((uint64_t)place >= reader->size, 0)) {
        const vbits zero = v_splat_bits(reader->zero);
        return join_column(zero, zero, zero, DOT_BIAS);
    }
    return join_column(v_load_narrow(reader->lines[0] + place, 1),
                       v_load_narrow(reader->lines[1] + place, 1),
                       v_load_narrow(reader->lines[2] + place, 1), DOT_BIAS);
}

/* `count` outputs from `row`. Those that are under way have one column, and with a stride of 1 also
 * two. */
LANE_INLINE void slide(column_reader reader, int stride, const triple w[3],
                       const rdl_requantizer *out, const clamp_constants *clamp, int64_t row,
                       int64_t count, int64_t channel) {
    const vbits offset = v_load_bits(out->offsets + channel);
    vbits one = add_column(offset, next_column(&reader), w[0]), two = one;
    if (stride == 1) {
        const triple second = next_column(&reader);
        two = add_column(one, second, w[1]);
        one = add_column(offset, second, w[0]);
    }
    for (; count > 0; count -= UNROLL, row += UNROLL) {
        vbits sums[UNROLL];
        UNROLLED for (int i = 0; i < UNROLL; i++) {
            if (stride == 2) two = add_column(one, next_column(&reader), w[1]);
            const triple last = next_column(&reader);
            sums[i] = add_column(two, last, w[2]);
            if (stride == 1) two = add_column(one, last, w[1]);
            one = add_column(offset, last, w[0]);
        }
        finish_tile(out, clamp, row, rdl_min(UNROLL, count), channel, (layer_tile){UNROLL, 1},
                    sums);
    }
}

LANE_INLINE void slide_by(rdl_slide s, int stride, const rdl_requantizer *out) {
    const clamp_constants clamp = clamp_prepare(out->clamp);
    const int64_t line_size = s.width * out->channels;
    for (int64_t channel = last_vector(out); channel >= 0; channel -= LANES) {
        triple w[3];
        UNROLLED for (int64_t x = 0; x < 3; x++) {
            const uint32_t *top = s.weights + x * s.weight_stride + channel;
            w[x] = join_column(v_load_bits(top), v_load_bits(top + 3 * s.weight_stride),
                               v_load_bits(top + 6 * s.weight_stride), 0);
        }
        column_reader reader = {.place = s.left * out->channels,
                                .step = out->channels,
                                .size = (uint64_t)line_size,
                                .zero = s.padding[0]};
        for (int64_t row = 0, y = s.top; row < out->rows; row += s.outputs, y += stride) {
            UNROLLED for (int i = 0; i < 3; i++) {
                const bool inside = y + i >= 0 && y + i < s.height;
                reader.lines[i] = inside ? s.image + (y + i) * line_size + channel : s.padding;
            }
            slide(reader, stride, w, out, &clamp, row, s.outputs, channel);
        }
    }
}

static void kernel_slide(const rdl_slide *window, const rdl_requantizer *out) {
    if (window->stride == 1) slide_by(*window, 1, out);
    if (window->stride == 2) slide_by(*window, 2, out);
}

#endif

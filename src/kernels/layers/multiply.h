/* Patches by panels of weights, and on to the outputs while the sums are in registers. As for any
 * prepared weights, each lane is a row of weights and each word of a patch is broadcast. */
#ifndef RDL_KERNELS_LAYERS_MULTIPLY_H
#define RDL_KERNELS_LAYERS_MULTIPLY_H

#include "kernels/layers/finish.h"
#include "kernels/layers/patches.h"
#include "kernels/matmul/prepared_loops.h"

enum {
    PATCH_ROWS = DOT_SIZE == 2 ? RDL_NOTED_ROWS : 6,
    PATCH_VECTORS = LANE_REGISTERS / 8,
    STREAM_AHEAD = 2048, /* Bytes, where one row is all that reads the weights. */
};

/* What is constant in one loop. */
typedef struct patch_shape {
    layer_tile tile;
    bool centered;
} patch_shape;

typedef struct patch_cursor {
    const uint8_t *patches, *weights;
    int64_t stride, apart; /* Bytes from a row, and from a vector of weights, to the next. */
    uintptr_t ahead, step; /* Bytes to prefetch, which may lie outside any buffer. */
} patch_cursor;

LANE_INLINE vbits broadcast_word(const void *source) {
    word given;
    memcpy(&given, source, sizeof given);
    return v_splat_bits(given);
}

LANE_INLINE void load_weights(const patch_cursor *at, patch_shape shape, int64_t column,
                              vbits w[PATCH_VECTORS]) {
    const uint8_t *line = at->weights + column * RDL_PANEL_ROWS;
    UNROLLED for (int64_t v = 0; v < shape.tile.vectors; v++) {
        if (shape.tile.rows == 1 && v * LANES % RDL_PANEL_ROWS == 0)
            prefetch((const char *)line, v * at->apart + STREAM_AHEAD, 1);
        w[v] = v_load_bits(line + v * at->apart);
    }
}

LANE_INLINE void fetch_ahead(patch_cursor *at, patch_shape shape) {
    if (shape.tile.rows == 1) return;
    __builtin_prefetch((void *)at->ahead, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    at->ahead += at->step;
}

/* Adds the products of a vector for each row, whose words are `stride` apart, to the sums. */
LANE_INLINE void add_dots(patch_shape shape, const void *words, int64_t stride,
                          const vbits w[PATCH_VECTORS], vbits *sums) {
    UNROLLED for (int64_t r = 0; r < shape.tile.rows; r++) {
        const vbits x = broadcast_word((const char *)words + r * stride);
        UNROLLED for (int v = 0; v < shape.tile.vectors; v++) {
            vbits *sum = &sums[r * shape.tile.vectors + v];
            *sum = v_dot(*sum, x, w[v]);
            KEEP_IN_REGISTER(*sum);
        }
    }
}

#ifdef LANES_SUM_PAIRS

/* Takes `cells` cells from `column`, whose products all meet in 16 bits. */
LANE_INLINE void add_in_halves(const patch_cursor *at, patch_shape shape, int64_t column, int cells,
                               vbits *sums) {
    vbits w[2][PATCH_VECTORS];
    UNROLLED for (int64_t c = 0; c < cells; c++) {
        load_weights(at, shape, column + 4 * c, w[c]);
        UNROLLED for (int v = 0; v < shape.tile.vectors; v++) {
            if (shape.centered) w[c][v] ^= 0x80 * EVERY_BYTE;
        }
    }
    const uint8_t *words = at->patches + column;
    /* Left to itself, gcc gives each word a pointer of its own and runs out of registers. */
    __asm__("" : "+r"(words));
    UNROLLED for (int64_t r = 0; r < shape.tile.rows; r++) {
        vbits halves[PATCH_VECTORS];
        UNROLLED for (int64_t c = 0; c < cells; c++) {
            const vbits x = broadcast_word(words + r * at->stride + 4 * c);
            UNROLLED for (int v = 0; v < shape.tile.vectors; v++) {
                const vbits pairs =
                    shape.centered ? v_pair_products(w[c][v], x) : v_pair_products(x, w[c][v]);
                halves[v] = c ? v_add_halves(halves[v], pairs) : pairs;
                KEEP_IN_REGISTER(halves[v]);
            }
        }
        UNROLLED for (int v = 0; v < shape.tile.vectors; v++) {
            vbits *sum = &sums[r * shape.tile.vectors + v];
            *sum = v_dot(*sum, halves[v], v_splat_bits(0x00010001));
            KEEP_IN_REGISTER(*sum);
        }
    }
}

LANE_INLINE void add_widened(const patch_cursor *at, patch_shape shape, int64_t column,
                             const char *widened, vbits *sums) {
    UNROLLED for (int64_t odd = 0; odd < 2; odd++) {
        vbits w[PATCH_VECTORS];
        load_weights(at, shape, column, w);
        UNROLLED for (int v = 0; v < shape.tile.vectors; v++) {
            w[v] =
                odd ? (vbits)((vshorts)w[v] >> 8) : v_pair_products(v_splat_bits(0x00010001), w[v]);
        }
        add_dots(shape, widened + odd * VECTOR, (int64_t)2 * VECTOR, w, sums);
    }
}

LANE_INLINE int64_t first_column(uint64_t steps) {
    const uint32_t column = (uint32_t)__builtin_ctzll(steps) * RDL_PATCH_STEP;
    return column;
}

LANE_INLINE void add_patches(const rdl_patches *p, int64_t row, patch_cursor *at, patch_shape shape,
                             vbits *sums) {
    const int64_t blocks = (int64_t)((uint64_t)(p->width - 1) / RDL_NOTED_COLUMNS) + 1;
    const rdl_patch_notes *notes = p->notes + (int64_t)((uint64_t)row / RDL_NOTED_ROWS) * blocks;
    for (const rdl_patch_notes *end = notes + blocks; notes < end; notes++) {
        for (uint64_t steps = notes->fours; steps; steps &= steps - 1) {
            fetch_ahead(at, shape);
            add_in_halves(at, shape, first_column(steps), 2, sums);
        }
        for (uint64_t steps = notes->twos; steps; steps &= steps - 1) {
            fetch_ahead(at, shape);
            add_in_halves(at, shape, first_column(steps), 1, sums);
            add_in_halves(at, shape, first_column(steps) + 4, 1, sums);
        }
        for (uint64_t steps = notes->wide; steps; steps &= steps - 1) {
            const int64_t column = first_column(steps);
            const char *widened = notes->widened + widened_place((size_t)column);
            fetch_ahead(at, shape);
            add_widened(at, shape, column, widened, sums);
            add_widened(at, shape, column + 4, widened + 4, sums);
        }
        UNROLLED for (int i = 0; i < shape.tile.rows * shape.tile.vectors; i++) {
            if (shape.centered) sums[i] += notes->corrections[i / shape.tile.vectors];
        }
        at->patches += RDL_NOTED_COLUMNS;
        at->weights += (int64_t)RDL_NOTED_COLUMNS * RDL_PANEL_ROWS;
    }
}

#else

LANE_INLINE void add_patches(const rdl_patches *p, int64_t row, patch_cursor *at, patch_shape shape,
                             vbits *sums) {
    (void)row;
    for (int64_t left = p->width; left > 0; left -= 4) {
        vbits w[PATCH_VECTORS];
        /* Left to itself, gcc gives each row a pointer of its own and runs out of registers. */
        __asm__("" : "+r"(at->patches));
        load_weights(at, shape, 0, w);
        fetch_ahead(at, shape);
        add_dots(shape, at->patches, at->stride, w, sums);
        at->patches += 4;
        at->weights += (int64_t)4 * RDL_PANEL_ROWS;
    }
}

#endif

/* The outputs that one loop makes. */
typedef struct patch_part {
    int64_t first_row, end_row, first_channel, end_channel;
} patch_part;

LANE_INLINE void multiply_part(const rdl_patches *given, const uint8_t *panels,
                               const rdl_requantizer *out, patch_part part, patch_shape shape) {
    const rdl_patches p = *given;
    const layer_tile tile = shape.tile;
    const clamp_constants clamp = clamp_prepare(out->clamp);
    const int64_t channels = (int64_t)tile.vectors * LANES;
    const int64_t tiles = (part.end_row - part.first_row + tile.rows - 1) / tile.rows;
    /* The tiles each fetch their share of the next call's weights. */
    const uint32_t read = (uint32_t)(4 * DOT_SIZE * channels + tiles - 1) / (uint32_t)tiles;
    patch_cursor at = {.stride = p.stride,
                       .apart = LANES == (int)RDL_PANEL_ROWS ? RDL_PANEL_ROWS * p.width : VECTOR,
                       .ahead = (uintptr_t)panels + (uintptr_t)(out->channels * p.width),
                       .step = (uintptr_t)rdl_min(64, read)};
    for (int64_t row = part.first_row; row < part.end_row; row += tile.rows) {
        for (int64_t channel = part.end_channel - channels; channel >= part.first_channel;
             channel -= channels) {
            const int64_t lane = channels < RDL_PANEL_ROWS ? channel % RDL_PANEL_ROWS : 0;
            at.patches = p.bytes + row * p.stride;
            at.weights = panels + (channel - lane) * p.width + 4 * lane;
            vbits sums[MOST_SUMS];
            UNROLLED for (int64_t v = 0; v < tile.vectors; v++) {
                const vbits offset = v_load_bits(out->offsets + channel + v * LANES);
                UNROLLED for (int64_t r = 0; r < tile.rows; r++) sums[r * tile.vectors + v] =
                    offset;
            }
            add_patches(&p, row, &at, shape, sums);
            finish_tile(out, &clamp, row, rdl_min(tile.rows, part.end_row - row), channel, tile,
                        sums);
        }
    }
}

/* A last tile is filled up with rows that do not count, unless it has only one. */
LANE_INLINE void multiply_channels(const rdl_patches *p, const uint8_t *panels,
                                   const rdl_requantizer *out, int64_t first, int64_t end,
                                   int vectors, bool centered) {
    const int64_t tiled = p->count - (p->count % PATCH_ROWS == 1);
    if (tiled > 0)
        multiply_part(p, panels, out, (patch_part){0, tiled, first, end},
                      (patch_shape){{PATCH_ROWS, vectors}, centered});
    if (tiled < p->count)
        multiply_part(p, panels, out, (patch_part){tiled, p->count, first, end},
                      (patch_shape){{1, vectors}, centered});
}

#define PATCH_LOOPS(name, vectors)                                                                 \
    static __attribute__((noinline)) void name(const rdl_patches *p, const uint8_t *panels,        \
                                               const rdl_requantizer *out, int64_t first,          \
                                               int64_t end) {                                      \
        const bool centered = DOT_SIZE == 2 && p->origin != 0;                                     \
        if (centered) multiply_channels(p, panels, out, first, end, vectors, true);                \
        if (!centered) multiply_channels(p, panels, out, first, end, vectors, false);              \
    }

PATCH_LOOPS(multiply_by_one, 1)
PATCH_LOOPS(multiply_by_two, 2)
PATCH_LOOPS(multiply_by_most, PATCH_VECTORS)

static void kernel_multiply(const rdl_patches *patches, const uint8_t *panels,
                            const rdl_requantizer *out) {
    const int64_t end = last_vector(out) + LANES, even = end & -(int64_t)(2 * LANES);
    const int64_t whole = end & -(int64_t)(PATCH_VECTORS * LANES);
    if (even < end) multiply_by_one(patches, panels, out, even, end);
    if (PATCH_VECTORS > 2 && whole < even) multiply_by_two(patches, panels, out, whole, even);
    if (whole > 0) multiply_by_most(patches, panels, out, 0, whole);
}

#endif

/* The kernel for prepared weights. A tile is up to TOKENS tokens by VECTORS vectors of rows. */
#ifndef RDL_KERNELS_MATMUL_PREPARED_LOOPS_H
#define RDL_KERNELS_MATMUL_PREPARED_LOOPS_H

#include "kernels/matmul/weights.h"
#include "math/matmul.h"

#ifdef LANES_DOT_SQUARES
enum { SQUARES = true };
#else
enum { SQUARES = false };
#endif

enum {
    LINE = 4 * RDL_PANEL_ROWS,
    VECTORS = LANES == 4 ? 4 : 2,
    /* What leaves enough registers for unpacking nibbles. */
    FITTING_TOKENS = LANES == 1             ? 1
                     : LANES == 4           ? 5 + SQUARES
                     : LANE_REGISTERS == 32 ? 12
                                            : 4,
    TOKENS = 12,
    SPANS_PANELS = VECTORS * LANES > 16,
    /* Without an instruction that adds four products of bytes, only those of nibbles are small
     * enough to be summed in 16 bits. */
    NO_QUADS = DOT_SIZE == 2,
    SCALES_AHEAD = 512, /* Bytes. */
};

/* With few registers, bytes leave room for one more token, or two if nothing is scaled. */
LANE_INLINE int most_tokens(rdl_prepared_form form, bool scaled) {
    if (form != RDL_PREPARED_BYTES) return FITTING_TOKENS;
    return FITTING_TOKENS + (LANES == 8 && LANE_REGISTERS == 16 ? 2 - scaled : 0);
}

static rdl_token_layout kernel_token_layout(rdl_prepared_form form, bool scaled) {
    const bool bytes = form == RDL_PREPARED_BYTES;
    return (rdl_token_layout){.most = most_tokens(form, scaled),
                              .bias = bytes ? DOT_BIAS : 0,
                              .pairs = !bytes && NO_QUADS,
                              .shorts = bytes && NO_QUADS};
}

typedef uint16_t vhalves __attribute__((vector_size(VECTOR)));

/* What is constant in one loop. */
typedef struct tile_shape {
    rdl_prepared_form form;
    bool scaled;
    int tokens;
} tile_shape;

typedef struct prepared_cursor {
    const uint8_t *codes;
    int64_t apart; /* Bytes from one vector of codes to the next in the tile. */
    const char *tokens;
    uintptr_t ahead;
} prepared_cursor;

LANE_INLINE int64_t token_size(tile_shape shape) {
    return rdl_token_segment_size(shape.form == RDL_PREPARED_BYTES && NO_QUADS);
}

LANE_INLINE vbits token_word(const prepared_cursor *at, tile_shape shape, int token,
                             size_t offset) {
    word given;
    memcpy(&given, at->tokens + token * token_size(shape) + offset, sizeof given);
    return v_splat_bits(given);
}

LANE_INLINE vbits add_products(tile_shape shape, vbits sum, vbits w, vbits x) {
#ifdef LANES_SUM_PAIRS
    if (shape.form != RDL_PREPARED_BYTES) return v_add_halves(sum, v_pair_products(w, x));
#endif
    (void)shape;
    return v_dot(sum, w, x);
}

/* The first or second set of operands in a vector of codes. */
LANE_INLINE vbits weight_operands(const rdl_prepared_tile *tile, tile_shape shape, vbits codes,
                                  int second) {
    if (shape.form == RDL_PREPARED_BYTES) {
        if (!NO_QUADS) return codes ^ (DOT_BIAS * EVERY_BYTE);
        return second ? (vbits)((vhalves)codes >> 8) : codes & 0x00FF00FFU;
    }
    const vbits nibbles = (second ? codes >> 4 : codes) & NIBBLES;
    return shape.form == RDL_PREPARED_TABLE ? v_nibble_bytes(tile->table, nibbles) : nibbles;
}

/* With SQUARES, while products are added, the two vectors of sums for tokens 2i and 2i + 1 hold
 * each row's two sums side by side. This goes into that order, or back. */
LANE_INLINE void order_sums(tile_shape shape, vbits sums[TOKENS][VECTORS], bool side_by_side) {
#ifdef LANES_DOT_SQUARES
    UNROLLED for (int t = 0; t + 1 < shape.tokens; t += 2) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const vbits a = sums[t][v], b = sums[t + 1][v];
            sums[t][v] = side_by_side ? v_zip_low(a, b) : v_even(a, b);
            sums[t + 1][v] = side_by_side ? v_zip_high(a, b) : v_odd(a, b);
        }
    }
#endif
    (void)shape, (void)sums, (void)side_by_side;
}

#ifdef LANES_DOT_SQUARES
/* Eight values from `place` in the segment, which are two lines of bytes or one of nibbles. */
LANE_INLINE void multiply_squares(const rdl_prepared_tile *tile, tile_shape shape,
                                  const prepared_cursor *at, int64_t place,
                                  vbits sums[TOKENS][VECTORS]) {
    const bool bytes = shape.form == RDL_PREPARED_BYTES;
    const int64_t first = (int64_t)offsetof(rdl_token_segment, values) + place;
    vbits x[TOKENS / 2];
    UNROLLED for (int t = 0; t + 1 < shape.tokens; t += 2) {
        const char *values = at->tokens + t * token_size(shape) + first;
        x[t / 2] = v_load_two(values, values + token_size(shape));
    }
    UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
        const uint8_t *codes = at->codes + place / (bytes ? 4 : 8) * LINE + v * at->apart;
        const vbits a = weight_operands(tile, shape, v_load_bits(codes), 0);
        const vbits b = weight_operands(tile, shape, v_load_bits(codes + (bytes ? LINE : 0)), 1);
        UNROLLED for (int t = 0; t + 1 < shape.tokens; t += 2) {
            sums[t][v] = v_dot_square(sums[t][v], v_zip_low(a, b), x[t / 2]);
            sums[t + 1][v] = v_dot_square(sums[t + 1][v], v_zip_high(a, b), x[t / 2]);
        }
        if (shape.tokens % 2 == 0) continue;
        const int t = shape.tokens - 1;
        sums[t][v] = v_dot(sums[t][v], a, token_word(at, shape, t, (size_t)first));
        sums[t][v] = v_dot(sums[t][v], b, token_word(at, shape, t, (size_t)first + 4));
    }
}
#endif

/* Line `line` of the segment. */
LANE_INLINE void multiply_line(const rdl_prepared_tile *tile, tile_shape shape, prepared_cursor *at,
                               int64_t line, vbits sums[TOKENS][VECTORS]) {
    const bool bytes = shape.form == RDL_PREPARED_BYTES;
    __builtin_prefetch((void *)at->ahead, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    at->ahead += tile->step;
    if (SPANS_PANELS) {
        __builtin_prefetch((void *)at->ahead, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
        at->ahead += tile->step;
    }
#ifdef LANES_DOT_SQUARES
    if (!bytes || line % 2 == 0) multiply_squares(tile, shape, at, line * (bytes ? 4 : 8), sums);
#else
    const int sets = bytes && !NO_QUADS ? 1 : 2;
    UNROLLED for (int second = 0; second < sets; second++) {
        const int64_t place = bytes ? 4 * line + second * RDL_SEGMENT : 8 * line + 4 * second;
        vbits w[VECTORS];
        UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
            w[v] = weight_operands(tile, shape,
                                   v_load_bits(at->codes + line * LINE + v * at->apart), second);
        }
        UNROLLED for (int t = 0; t < shape.tokens; t++) {
            const vbits x =
                token_word(at, shape, t, offsetof(rdl_token_segment, values) + (size_t)place);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums[t][v] = add_products(shape, sums[t][v], w[v], x);
                KEEP_IN_REGISTER(sums[t][v]);
            }
        }
    }
#endif
}

LANE_INLINE vreal load_scales(const rdl_prepared_tile *tile, int64_t index) {
    if (tile->scale_type == RDL_FLOAT16) return widen_vector(tile->scales, index, RDL_FLOAT16);
    if (tile->scale_type == RDL_FLOAT32) return widen_vector(tile->scales, index, RDL_FLOAT32);
    if (tile->scale_type == RDL_BFLOAT16) return widen_vector(tile->scales, index, RDL_BFLOAT16);
    return widen_vector(tile->scales, index, RDL_EXPONENT_BYTES);
}

/* `entry` is the first vector's among the scales, and the next are `apart` further each. */
LANE_INLINE void add_terms(const rdl_prepared_tile *tile, tile_shape shape,
                           const prepared_cursor *at, int64_t entry, int64_t apart,
                           vbits sums[TOKENS][VECTORS], float *totals) {
    UNROLLED for (int64_t v = 0; v < VECTORS; v++) {
        const vreal scale = load_scales(tile, entry + v * apart) * tile->unit;
        vreal exact[TOKENS];
        UNROLLED for (int t = 0; t < shape.tokens; t++) exact[t] = v_from_int(sums[t][v]);
        if (__builtin_expect(tile->zeros != NULL, 0)) {
            const vreal zero =
                v_from_int(v_load_narrow(tile->zeros + entry + v * apart, 1) - (word)tile->origin);
            UNROLLED for (int t = 0; t < shape.tokens; t++) {
                const vreal sum =
                    v_real(token_word(at, shape, t, offsetof(rdl_token_segment, sum)));
                exact[t] = v_exact_mul_add(-zero, sum, exact[t]);
            }
        }
        UNROLLED for (int t = 0; t < shape.tokens; t++) {
            const vreal own = v_real(token_word(at, shape, t, offsetof(rdl_token_segment, scale)));
            float *total = totals + ((int64_t)t * VECTORS + v) * LANES;
            v_store(total, v_load(total) + matmul_scaled(exact[t], scale, own));
        }
    }
}

/* The rows from `row`. A tile that would pass the last panel takes that one twice. */
LANE_INLINE void multiply_rows(const rdl_prepared_tile *tile, tile_shape shape, int64_t row,
                               uintptr_t *ahead) {
    const bool bytes = shape.form == RDL_PREPARED_BYTES, pairs = !bytes && NO_QUADS;
    const int64_t lines = bytes ? RDL_SEGMENT / 4 : RDL_SEGMENT / 8;
    const int64_t panel = row / RDL_PANEL_ROWS, lane = row % RDL_PANEL_ROWS;
    const int64_t next = SPANS_PANELS && panel + 1 < tile->panels;
    const int64_t panel_size = tile->segments * lines * LINE,
                  panel_entries = tile->groups * RDL_PANEL_ROWS;
    prepared_cursor at = {tile->codes + panel * panel_size + 4 * lane,
                          SPANS_PANELS ? next * panel_size : VECTOR, tile->tokens, *ahead};
    const int64_t apart = SPANS_PANELS ? next * panel_entries : LANES;
    int64_t entry = panel * panel_entries + lane, repeats = tile->repeat;

    _Alignas(64) float totals[TOKENS * VECTORS * LANES];
    vbits sums[TOKENS][VECTORS];
    UNROLLED for (int64_t i = 0; i < (int64_t)shape.tokens * VECTORS; i++) {
        v_store(totals + i * LANES, v_splat(0));
        sums[i / VECTORS][i % VECTORS] = v_splat_bits(0);
    }
    for (int64_t left = tile->segments; left > 0; left--) {
        const int restarted = shape.scaled || pairs ? shape.tokens : 0;
        const int64_t paired = pairs ? (int64_t)shape.tokens * VECTORS : 0;
        UNROLLED for (int t = 0; t < restarted; t++) {
            const vbits start = token_word(&at, shape, t, offsetof(rdl_token_segment, start));
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[t][v] = start;
        }
        if (shape.scaled) order_sums(shape, sums, true);
        _Pragma("GCC unroll 8") for (int64_t line = 0; line < lines; line++)
            multiply_line(tile, shape, &at, line, sums);
        UNROLLED for (int64_t i = 0; i < paired; i++) {
            vbits *sum = &sums[i / VECTORS][i % VECTORS];
            *sum = v_dot(shape.scaled ? v_splat_bits(0) : v_load_bits(totals + i * LANES), *sum,
                         v_splat_bits(0x00010001));
            if (!shape.scaled) v_store_bits(totals + i * LANES, *sum);
        }
        if (shape.scaled) {
            order_sums(shape, sums, false);
            prefetch(tile->scales, entry * tile->scale_size + SCALES_AHEAD, 1);
            add_terms(tile, shape, &at, entry, apart, sums, totals);
            if (--repeats == 0) {
                repeats = tile->repeat;
                entry += RDL_PANEL_ROWS;
            }
        }
        at.codes += lines * LINE;
        at.tokens += shape.tokens * token_size(shape);
    }
    if (!shape.scaled) order_sums(shape, sums, false);
    UNROLLED for (int64_t i = 0; i < (int64_t)shape.tokens * VECTORS; i++) {
        uint32_t *result =
            tile->results + i / VECTORS * tile->result_stride + row + i % VECTORS * LANES;
        v_store_bits(result, shape.scaled || pairs ? v_load_bits(totals + i * LANES)
                                                   : sums[i / VECTORS][i % VECTORS]);
    }
    *ahead = at.ahead;
}

LANE_INLINE void multiply_tile(const rdl_prepared_tile *given, tile_shape shape) {
    const rdl_prepared_tile tile = *given;
    uintptr_t ahead = tile.ahead;
    for (int64_t row = 0; row < tile.panels * RDL_PANEL_ROWS; row += (int64_t)VECTORS * LANES)
        multiply_rows(&tile, shape, row, &ahead);
}

LANE_INLINE void multiply_tokens(const rdl_prepared_tile *tile, rdl_prepared_form form,
                                 bool scaled) {
    const int most = most_tokens(form, scaled);
    if (tile->count == most) multiply_tile(tile, (tile_shape){form, scaled, most});
    UNROLLED for (int tokens = 1; tokens <= RDL_SMALL_TILE; tokens++) {
        if (tokens < most && tile->count == tokens)
            multiply_tile(tile, (tile_shape){form, scaled, tokens});
    }
}

#define PREPARED_LOOPS(name, form, scaled)                                                         \
    static __attribute__((noinline)) void name(const rdl_prepared_tile *tile) {                    \
        multiply_tokens(tile, form, scaled);                                                       \
    }

PREPARED_LOOPS(scaled_bytes, RDL_PREPARED_BYTES, true)
PREPARED_LOOPS(scaled_nibbles, RDL_PREPARED_NIBBLES, true)
PREPARED_LOOPS(scaled_table, RDL_PREPARED_TABLE, true)
PREPARED_LOOPS(whole_bytes, RDL_PREPARED_BYTES, false)
PREPARED_LOOPS(whole_table, RDL_PREPARED_TABLE, false)

/* A 4-bit row with a single scale is too rare for loops of its own. */
static void kernel_prepared(const rdl_prepared_tile *tile) {
    if (tile->form == RDL_PREPARED_BYTES) {
        (tile->scaled ? scaled_bytes : whole_bytes)(tile);
    } else if (tile->form == RDL_PREPARED_NIBBLES && tile->scaled) {
        scaled_nibbles(tile);
    } else {
        (tile->scaled ? scaled_table : whole_table)(tile);
    }
}

#endif

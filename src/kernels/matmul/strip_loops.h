/* The kernels of strips.h. A translation unit includes this once, and has bfloat16 in place of
 * float32 if its lanes have LANES_DOT_BFLOAT16. */
#ifndef RDL_KERNELS_MATMUL_STRIP_LOOPS_H
#define RDL_KERNELS_MATMUL_STRIP_LOOPS_H

#include "kernels/matmul/elements.h"
#include "kernels/matmul/strips.h"

#ifdef LANES_DOT_BFLOAT16
enum { VALUE_SIZE = 2 };
#else
enum { VALUE_SIZE = 4 };
#endif

enum {
    /* Four sums in turn hide the latency of a multiply-add. */
    STRIP_VECTORS = 4,
    STRIP_ROWS = STRIP_VECTORS * LANES > RDL_PANEL_ROWS ? STRIP_VECTORS *LANES : RDL_PANEL_ROWS,
    DECODED_BYTES = 64 << 10, /* Read from the L2 cache, they are faster than shorter sums. */
    STRIP_WORDS = DECODED_BYTES / 4 / STRIP_ROWS, /* Of a decoded row. */
    DECODED_PANEL = STRIP_WORDS * RDL_PANEL_LINE,
    TOKEN_STRIDE = 4 * STRIP_WORDS + RDL_TOKEN_GAP,
    TILE_TOKENS = 6,
};

/* From a row to that of the `v`th vector after it, in bytes. The row starts a vector's panel unless
 * all the vectors lie in one. */
LANE_INLINE int64_t vector_offset(int64_t v, int64_t panels_apart) {
    return v * LANES / RDL_PANEL_ROWS * panels_apart + v * LANES % RDL_PANEL_ROWS * 4;
}

LANE_INLINE void fetch(rdl_prefetch *ahead) {
    __builtin_prefetch((void *)ahead->address, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    ahead->address += ahead->step;
}

#ifdef __AVX2__
#define KEEP_IN_PLACE(sum) __asm__ volatile("" : "+v"(sum))
#else
#define KEEP_IN_PLACE(sum) (void)0
#endif

/* What is constant in one loop over cells. Without tokens, the weights are stored. */
typedef struct cell_shape {
    rdl_row_form form;
    bool prepared;
    int tokens;
} cell_shape;

LANE_INLINE int cell_columns(cell_shape shape) { return shape.form == RDL_FORM_NIBBLES ? 8 : 4; }

typedef struct cell_cursor {
    const uint8_t *cells;
    const char *scales, *zeros;
    const char *values; /* Of the first token. */
    int64_t token_stride;
    char *decoded;
} cell_cursor;

/* A cell of each row in four vectors. */
typedef struct open_cells {
    vbits codes[STRIP_VECTORS];
    /* FLOAT8: a vector of each of the columns 0, 2, 1 and 3 in turn, for each vector of codes. */
    uint16_t *halves;
} open_cells;

LANE_INLINE void load_cells(const rdl_strip *strip, const format_constants *c, cell_shape shape,
                            const cell_cursor *at, open_cells *cells) {
    vbits *codes = cells->codes;
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
        codes[v] = v_load_bits(at->cells + vector_offset(v, strip->cells_apart));
        if (shape.form == RDL_FORM_BYTES) codes[v] ^= (c->format.flip ^ 0x80U) * EVERY_BYTE;
        if (shape.form != RDL_FORM_FLOAT8) continue;
        const vbits pairs = v_split_halves(codes[v]);
        store_halves(c, pairs << 8, cells->halves + (int64_t)v * CHUNK);
        store_halves(c, pairs, cells->halves + (int64_t)v * CHUNK + CHUNK / 2);
    }
    if (shape.form == RDL_FORM_FLOAT8) finish_halves(c, codes, STRIP_VECTORS, cells->halves);
    if (shape.form != RDL_FORM_NIBBLES) return;
    if (!shape.prepared && __builtin_expect(c->format.high_first, 0)) {
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) codes[v] =
            (codes[v] >> 4 & NIBBLES) | (codes[v] & NIBBLES) << 4;
    }
    v_arrange_nibbles(&c->nibbles, codes);
}

/* The elements of column `i` of the cells, less their zero points. */
LANE_INLINE void read_column(const rdl_strip *strip, const format_constants *c, cell_shape shape,
                             const cell_cursor *at, const open_cells *cells, int i,
                             vreal out[STRIP_VECTORS]) {
    if (shape.form == RDL_FORM_NIBBLES)
        v_nibble_of_four(&c->nibbles, cells->codes, shape.prepared ? i % 4 * 2 + i / 4 : i, out);
    UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
        if (shape.form == RDL_FORM_FLOAT8) {
            const int64_t place = (int64_t)(4 * v + i % 2 * 2 + i / 2) * LANES;
            out[v] = load_values((const char *)cells->halves, place, RDL_FLOAT16) * c->half_unit;
        }
        if (shape.form == RDL_FORM_EXPANDED) out[v] = v_from_int(v_byte_of(cells->codes[v], i));
        if (shape.form == RDL_FORM_BYTES)
            out[v] = v_from_int((vbits)((vsigned)(cells->codes[v] << (24 - 8 * i)) >> 24));
    }
    if (shape.form == RDL_FORM_BYTES && __builtin_expect(c->format.origin != 128, 0)) {
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) out[v] += (float)(128 - c->format.origin);
    }
    if (shape.form == RDL_FORM_FLOAT8 || shape.form == RDL_FORM_EXPANDED) return;
    if (__builtin_expect(at->zeros != NULL, 0)) {
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) out[v] -=
            v_load(at->zeros + vector_offset(v, 4 * strip->scales_apart));
    }
}

LANE_INLINE void take_cells(const rdl_strip *strip, const format_constants *c, cell_shape shape,
                            const cell_cursor *at, vreal sums[RDL_FUSED_TOKENS][STRIP_VECTORS]) {
    _Alignas(64) uint16_t halves[STRIP_VECTORS * CHUNK];
    open_cells cells = {.halves = halves};
    load_cells(strip, c, shape, at, &cells);
    vreal w[STRIP_VECTORS], earlier[STRIP_VECTORS];
    UNROLLED for (int i = 0; i < cell_columns(shape); i++) {
        read_column(strip, c, shape, at, &cells, i, w);
        UNROLLED for (int v = 0; v < STRIP_VECTORS; v++) {
            const int64_t place =
                vector_offset(v, DECODED_PANEL) + (int64_t)i * VALUE_SIZE / 4 * RDL_PANEL_LINE;
            if (VALUE_SIZE == 2) {
                if (i % 2)
                    v_store_bits(at->decoded + place,
                                 v_bits(earlier[v]) >> 16 | (v_bits(w[v]) & 0xFFFF0000U));
                earlier[v] = w[v];
                continue;
            }
            const int64_t entry = vector_offset(v, 4 * strip->scales_apart);
            w[v] = shape.form == RDL_FORM_EXPANDED
                       ? v_fma(w[v], v_load(at->scales + entry), v_load(at->zeros + entry))
                       : w[v] * v_load(at->scales + entry);
            if (!shape.tokens) v_store(at->decoded + place, w[v]);
            UNROLLED for (int t = 0; t < shape.tokens; t++) {
                const float *x = (const void *)(at->values + t * at->token_stride);
                sums[t][v] = v_fma(w[v], v_splat(x[i]), sums[t][v]);
            }
        }
        /* Left to itself, gcc finishes one vector before the next, and its sum waits on itself. */
        __asm__ volatile("" ::: "memory");
        UNROLLED for (int k = 0; k < shape.tokens * STRIP_VECTORS; k++)
            KEEP_IN_PLACE(sums[k / STRIP_VECTORS][k % STRIP_VECTORS]);
    }
}

LANE_INLINE void take_rows(rdl_strip *strip, const format_constants *c, cell_shape shape,
                           const rdl_strip_tokens *tokens, cell_cursor at, int64_t row) {
    at.cells = strip->cells + 4 * row;
    at.scales = (const char *)(strip->scales + row);
    at.zeros = strip->zeros ? (const char *)(strip->zeros + row) : NULL;
    if (!shape.tokens) at.decoded += 4 * row;
    vreal sums[RDL_FUSED_TOKENS][STRIP_VECTORS];
    UNROLLED for (int64_t i = 0; i < (int64_t)shape.tokens * STRIP_VECTORS; i++) {
        const int64_t t = i / STRIP_VECTORS, v = i % STRIP_VECTORS;
        sums[t][v] = v_load(tokens->sums + t * tokens->sum_stride + row + v * LANES);
    }
    const int64_t columns = cell_columns(shape);
    for (int64_t left = strip->depth, run = strip->left; left > 0; run = strip->length) {
        run = rdl_min(run, left);
        for (left -= run; run > 0; run -= columns) {
            UNROLLED for (int i = 0; i < STRIP_ROWS / RDL_PANEL_ROWS; i++)
                fetch(&strip->next_cells);
            fetch(&strip->next_scales);
            take_cells(strip, c, shape, &at, sums);
            at.cells += RDL_PANEL_LINE;
            if (shape.tokens) at.values += 4 * columns;
            if (!shape.tokens) at.decoded += columns * VALUE_SIZE * RDL_PANEL_ROWS;
        }
        at.scales += RDL_PANEL_LINE;
        if (at.zeros) at.zeros += RDL_PANEL_LINE;
    }
    UNROLLED for (int64_t i = 0; i < (int64_t)shape.tokens * STRIP_VECTORS; i++) {
        const int64_t t = i / STRIP_VECTORS, v = i % STRIP_VECTORS;
        v_store(tokens->sums + t * tokens->sum_stride + row + v * LANES, sums[t][v]);
    }
}

LANE_INLINE void take_strip(const rdl_strip *given, cell_shape shape,
                            const rdl_strip_tokens *tokens, cell_cursor at) {
    rdl_strip strip = *given;
    const format_constants c = format_prepare(strip.format, shape.form);
    for (int64_t row = 0; row < STRIP_ROWS; row += (int64_t)STRIP_VECTORS * LANES) {
        /* Each call gets a loop of its own, without the tests that its condition settles. */
        /* NOLINTBEGIN(bugprone-branch-clone) */
        if (shape.form == RDL_FORM_NIBBLES && v_is_short_table(&c.nibbles)) {
            take_rows(&strip, &c, shape, tokens, at, row);
        } else {
            take_rows(&strip, &c, shape, tokens, at, row);
        }
        /* NOLINTEND(bugprone-branch-clone) */
    }
}

LANE_INLINE void take_any_strip(const rdl_strip *strip, int count, const rdl_strip_tokens *tokens,
                                cell_cursor at) {
    if (strip->format->form == RDL_FORM_BYTES) {
        take_strip(strip, (cell_shape){RDL_FORM_BYTES, false, count}, tokens, at);
    } else if (strip->format->form == RDL_FORM_FLOAT8) {
        take_strip(strip, (cell_shape){RDL_FORM_FLOAT8, false, count}, tokens, at);
    } else if (VALUE_SIZE == 4 && strip->format->form == RDL_FORM_EXPANDED) {
        take_strip(strip, (cell_shape){RDL_FORM_EXPANDED, false, count}, tokens, at);
    } else if (strip->prepared) {
        take_strip(strip, (cell_shape){RDL_FORM_NIBBLES, true, count}, tokens, at);
    } else {
        take_strip(strip, (cell_shape){RDL_FORM_NIBBLES, false, count}, tokens, at);
    }
}

static void kernel_decode(const rdl_strip *strip, char *decoded) {
    take_any_strip(strip, 0, NULL, (cell_cursor){.decoded = decoded});
}

#ifndef LANES_DOT_BFLOAT16
static void kernel_fused(const rdl_strip *strip, const rdl_strip_tokens *tokens, int64_t stride) {
    const cell_cursor at = {.values = tokens->values, .token_stride = stride};
    if (tokens->count == 1) take_any_strip(strip, 1, tokens, at);
    if (tokens->count == 2) take_any_strip(strip, 2, tokens, at);
}
#endif

/* A tile is the sums that the registers hold. */
typedef struct strip_tile {
    int tokens, vectors;
    const char *weights, *values;
    float *sums;
    int64_t sum_stride;
} strip_tile;

LANE_INLINE float *tile_sum(const strip_tile *tile, int64_t i) {
    return tile->sums + i / tile->vectors * tile->sum_stride + i % tile->vectors * LANES;
}

LANE_INLINE vreal add_product(vreal sum, vbits w, vbits x) {
#ifdef LANES_DOT_BFLOAT16
    return v_dot_bfloat16(sum, w, x);
#else
    return v_fma(v_real(w), v_real(x), sum);
#endif
}

LANE_INLINE void tile_step(strip_tile *tile, vreal *sums) {
    vbits w[STRIP_VECTORS], x[TILE_TOKENS];
    /* Whichever there are fewer of stay in registers, while the others are loaded in turn. */
    const bool by_token = tile->vectors <= tile->tokens;
    UNROLLED for (int i = 0; i < tile->tokens * tile->vectors; i++) {
        const int64_t t = by_token ? i / tile->vectors : i % tile->tokens;
        const int64_t v = by_token ? i % tile->vectors : i / tile->tokens;
        if (t == 0) w[v] = v_load_bits(tile->weights + vector_offset(v, DECODED_PANEL));
        if (v == 0) {
            word given;
            memcpy(&given, tile->values + t * TOKEN_STRIDE, sizeof given);
            x[t] = v_splat_bits(given);
        }
        sums[t * tile->vectors + v] = add_product(sums[t * tile->vectors + v], w[v], x[t]);
        KEEP_IN_PLACE(sums[t * tile->vectors + v]);
    }
    tile->weights += RDL_PANEL_LINE;
    tile->values += sizeof(word);
}

LANE_INLINE void tile_steps(strip_tile *tile, int64_t words, rdl_prefetch *ahead, vreal *sums) {
    /* Unrolled, this is a tenth slower on Zen 3. */
    _Pragma("GCC unroll 1") for (; words > 0; words--) {
        /* Left to itself, gcc gives each token a pointer of its own. */
        __asm__("" : "+r"(tile->weights), "+r"(tile->values));
        fetch(ahead);
        tile_step(tile, sums);
    }
}

LANE_INLINE void multiply_tile(const rdl_strip *strip, strip_tile tile, int64_t row,
                               rdl_prefetch *ahead) {
    const int count = tile.tokens * tile.vectors;
    vreal sums[TILE_TOKENS * STRIP_VECTORS];
    if (VALUE_SIZE == 4) {
        UNROLLED for (int i = 0; i < count; i++) sums[i] = v_load(tile_sum(&tile, i));
        tile_steps(&tile, strip->depth, ahead, sums);
        UNROLLED for (int i = 0; i < count; i++) v_store(tile_sum(&tile, i), sums[i]);
        return;
    }
    const char *scales = (const char *)(strip->scales + row);
    for (int64_t left = strip->depth, run = strip->left; left > 0; run = strip->length) {
        run = rdl_min(run, left);
        UNROLLED for (int i = 0; i < count; i++) sums[i] = v_splat(0);
        tile_steps(&tile, run / 2, ahead, sums);
        UNROLLED for (int i = 0; i < count; i++) {
            const vreal scale =
                v_load(scales + vector_offset(i % tile.vectors, 4 * strip->scales_apart));
            v_store(tile_sum(&tile, i), v_fma(sums[i], scale, v_load(tile_sum(&tile, i))));
        }
        left -= run;
        scales += RDL_PANEL_LINE;
    }
}

static void kernel_multiply(const rdl_strip *strip, const char *decoded,
                            const rdl_strip_tokens *given) {
    rdl_strip_tokens tokens = *given;
    /* Tiles of about one size leave none with too few sums to keep the multipliers busy. */
    for (int64_t tiles = (tokens.count + TILE_TOKENS - 1) / TILE_TOKENS; tiles > 0; tiles--) {
        const int64_t size =
            tokens.count >= tiles * TILE_TOKENS ? TILE_TOKENS : (tokens.count + tiles - 1) / tiles;
        UNROLLED for (int count = 1; count <= TILE_TOKENS; count++) {
            const int vectors = LANE_REGISTERS == 32 || count <= 3 ? 4 : 2;
            /* The tile's passes over the rows fetch the next one's tokens between them. */
            const int64_t steps = STRIP_WORDS * STRIP_ROWS / (vectors * LANES);
            rdl_prefetch ahead = {(uintptr_t)tokens.values + (uintptr_t)count * TOKEN_STRIDE,
                                  (uintptr_t)(((int64_t)count * TOKEN_STRIDE + steps - 1) / steps)};
            for (int64_t row = 0; size == count && row < STRIP_ROWS; row += vectors * LANES) {
                const strip_tile tile = {count,
                                         vectors,
                                         decoded + vector_offset(row / LANES, DECODED_PANEL),
                                         tokens.values,
                                         tokens.sums + row,
                                         tokens.sum_stride};
                multiply_tile(strip, tile, row, &ahead);
            }
        }
        tokens.count -= size;
        tokens.values += size * TOKEN_STRIDE;
        tokens.sums += size * tokens.sum_stride;
    }
}

#define STRIP_KERNELS(fused_kernel)                                                                \
    {                                                                                              \
        .rows = STRIP_ROWS, .depth = 4 * STRIP_WORDS / VALUE_SIZE, .value_size = VALUE_SIZE,       \
        .tile = TILE_TOKENS, .decode = kernel_decode, .multiply = kernel_multiply,                 \
        .fused = (fused_kernel)                                                                    \
    }

#endif

/* The kernels for prepared blocks. A segment of a vector of rows is unpacked once, and then
 * meets each token of the tile. */
#ifndef RDL_KERNELS_MATMUL_BLOCK_LOOPS_H
#define RDL_KERNELS_MATMUL_BLOCK_LOOPS_H

#include "kernels/matmul/elements.h"

enum {
    BLOCK_LINE = 4 * RDL_PANEL_ROWS,
    SEGMENT_WORDS = RDL_SEGMENT / 4,
    PANEL_VECTORS = RDL_PANEL_ROWS / LANES,
    /* Those that share each broadcast of a token's word. That pays even where registers cannot
     * hold their codes. */
    BLOCK_VECTORS = PANEL_VECTORS > 1 ? 2 : 1,
    BLOCKS_AHEAD = 2048, /* Bytes. */
};

/* A vector of rows in one block. */
typedef struct block_cursor {
    const uint8_t *bytes;
    int64_t lane;
    vreal scale, offset; /* Its float16s. */
} block_cursor;

LANE_INLINE block_cursor block_open(rdl_block_shape shape, const uint8_t *bytes, int64_t lane) {
    const char *head = (const char *)bytes;
    return (block_cursor){bytes, lane, load_values(head, lane, RDL_FLOAT16),
                          shape.offsets ? load_values(head + RDL_BLOCK_HEAD, lane, RDL_FLOAT16)
                                        : v_splat(0)};
}

/* Of a block that starts `left` columns before the end of its row. */
LANE_INLINE int64_t block_columns(rdl_block_shape shape, int64_t left) {
    return shape.inner_bits ? rdl_min(left, rdl_block_map_of(shape).columns) : RDL_SEGMENT;
}

/* A float16 has 11 digits, so its products with codes are exact. */
LANE_INLINE void block_group(rdl_block_shape shape, const block_cursor *at, int64_t group,
                             vreal *scale, vreal *offset) {
    *scale = at->scale;
    *offset = at->offset;
    if (!shape.inner_bits) return;
    const rdl_block_map map = rdl_block_map_of(shape);
    const uint8_t *bytes = at->bytes + group * RDL_PANEL_ROWS + at->lane;
    const vbits codes = v_load_narrow(bytes + map.scales, 1);
    if (!shape.offsets) {
        *scale *= v_from_int(codes - (1U << (shape.inner_bits - 1)));
    } else if (map.offsets == map.scales) {
        *scale *= v_from_int(codes & 15);
        *offset *= v_from_int(codes >> 4);
    } else {
        *scale *= v_from_int(codes);
        *offset *= v_from_int(v_load_narrow(bytes + map.offsets, 1));
    }
}

/* Codes 4 * index to 4 * index + 3 of each row's segment, in a byte each. */
LANE_INLINE vbits block_word(rdl_block_shape shape, const block_cursor *at, int64_t segment,
                             int index) {
    const int first = index * shape.bits, shift = first % 8;
    const uint8_t *cell = at->bytes + rdl_block_map_of(shape).codes + 4 * at->lane +
                          (segment * shape.bits + first / 8) * BLOCK_LINE;
    const word all = (1U << shape.bits) - 1, low = all & 0xFFU >> shift;
    const vbits codes = v_load_bits(cell) >> shift & low * EVERY_BYTE;
    if (low == all) return codes;
    return codes | (v_load_bits(cell + BLOCK_LINE) << (8 - shift) & (all ^ low) * EVERY_BYTE);
}

/* Products that are summed in 16 bits need small codes, so there a table's come in two halves. */
enum { TABLE_PIECES = DOT_SIZE };

typedef struct block_tables {
    uint8_t pieces[TABLE_PIECES][16];
} block_tables;

/* A segment of a vector of rows. */
typedef struct block_segment {
    const block_tables *tables;
    const block_cursor *at;
    int64_t index;
    bool unpacked; /* For one token, each word is unpacked only as it is needed. */
    vbits words[TABLE_PIECES][SEGMENT_WORDS];
    vreal scales[2], offsets[2];
} block_segment;

LANE_INLINE vbits segment_word(rdl_block_shape shape, const block_segment *w, int piece, int i) {
    if (w->unpacked) return w->words[piece][i];
    const vbits codes = block_word(shape, w->at, w->index, i);
    return shape.table ? v_nibble_bytes(w->tables->pieces[piece], codes) : codes;
}

LANE_INLINE void segment_open(rdl_block_shape shape, block_segment *w, bool unpack) {
    const int groups = RDL_SEGMENT / shape.group, pieces = shape.table ? TABLE_PIECES : 1;
    UNROLLED for (int g = 0; g < groups; g++)
        block_group(shape, w->at, w->index * groups + g, &w->scales[g], &w->offsets[g]);
    w->unpacked = false;
    if (!unpack) return;
    UNROLLED for (int i = 0; i < pieces * SEGMENT_WORDS; i++) w->words[i % pieces][i / pieces] =
        segment_word(shape, w, i % pieces, i / pieces);
    w->unpacked = true;
}

LANE_INLINE vbits token_values(const rdl_block_token *token, int64_t index) {
    word four;
    memcpy(&four, token->values + 4 * index, sizeof four);
    return v_splat_bits(four);
}

/* The exact sums of products of group `g`, for vectors of rows that share the token's words. */
LANE_INLINE void group_products(rdl_block_shape shape, const block_segment *w,
                                const rdl_block_token *token, int g, vbits *sums) {
    const int words = shape.group / 4, first = g * words;
    const bool has_origin = !shape.offsets && !(shape.table && DOT_BIAS != 0);
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) sums[v] =
        v_splat_bits(has_origin ? (word)token->starts[g] : 0);
#ifdef LANES_SUM_PAIRS
    const int pieces = shape.table ? TABLE_PIECES : 1;
    const int run = words < 128 >> shape.bits ? words : 128 >> shape.bits; /* That 16 bits hold. */
    UNROLLED for (int start = first; start < first + words; start += run) {
        vbits pairs[BLOCK_VECTORS * TABLE_PIECES];
        UNROLLED for (int i = start; i < start + run; i++) {
            const vbits x = token_values(token, i);
            UNROLLED for (int k = 0; k < BLOCK_VECTORS * pieces; k++) {
                const vbits more =
                    v_pair_products(segment_word(shape, &w[k / pieces], k % pieces, i), x);
                pairs[k] = i == start ? more : v_add_halves(pairs[k], more);
                KEEP_IN_REGISTER(pairs[k]);
            }
        }
        UNROLLED for (int k = 0; k < BLOCK_VECTORS * pieces; k++) sums[k / pieces] =
            v_dot(sums[k / pieces], pairs[k], v_splat_bits(0x00010001U << k % pieces * 4));
    }
#else
    UNROLLED for (int i = first; i < first + words; i++) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) sums[v] =
            v_dot(sums[v], segment_word(shape, &w[v], 0, i), token_values(token, i));
    }
#endif
}

LANE_INLINE void add_segment_terms(rdl_block_shape shape, const block_segment *w,
                                   const rdl_block_token *token, float *totals) {
    vreal terms[BLOCK_VECTORS];
    UNROLLED for (int g = 0; g < RDL_SEGMENT / shape.group; g++) {
        vbits sums[BLOCK_VECTORS];
        group_products(shape, w, token, g, sums);
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            const vreal sum = v_from_int(sums[v]);
            terms[v] = g == 0 ? sum * w[v].scales[0] : v_fma(sum, w[v].scales[g], terms[v]);
            if (shape.offsets)
                terms[v] = v_fma(v_splat(token->negated_sums[g]), w[v].offsets[g], terms[v]);
        }
    }
    UNROLLED for (int64_t v = 0; v < BLOCK_VECTORS; v++)
        v_store(totals + v * LANES, v_load(totals + v * LANES) + terms[v] * token->scale);
}

/* The rows of the cursors, by `count` tokens. */
LANE_INLINE void multiply_segment(rdl_block_shape shape, const block_tables *tables,
                                  const block_cursor *at, bool unpack, int64_t segment,
                                  const rdl_block_token *restrict tokens, int64_t count,
                                  float *restrict totals) {
    block_segment w[BLOCK_VECTORS];
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
        w[v].tables = tables;
        w[v].at = &at[v];
        w[v].index = segment;
        segment_open(shape, &w[v], unpack);
    }
    _Pragma("GCC unroll 1") for (; count > 0; count--, tokens++, totals += RDL_PANEL_ROWS)
        add_segment_terms(shape, w, tokens, totals);
}

LANE_INLINE void multiply_panel(rdl_block_shape shape, const block_tables *tables,
                                const uint8_t *bytes, int64_t columns, bool unpack,
                                const rdl_block_token *tokens, int64_t count, float *totals) {
    const rdl_block_map map = rdl_block_map_of(shape);
    const int64_t share = map.size / (map.columns / RDL_SEGMENT);
    for (; columns > 0; columns -= map.columns, bytes += map.size) {
        const int64_t segments = block_columns(shape, columns) / RDL_SEGMENT;
        block_cursor at[PANEL_VECTORS];
        UNROLLED for (int64_t v = 0; v < PANEL_VECTORS; v++) at[v] =
            block_open(shape, bytes, v * LANES);
        _Pragma("GCC unroll 1") for (int64_t segment = 0; segment < segments; segment++) {
            prefetch((const char *)bytes, BLOCKS_AHEAD + segment * share, share);
            _Pragma("GCC unroll 2") for (int64_t v = 0; v < PANEL_VECTORS; v += BLOCK_VECTORS)
                multiply_segment(shape, tables, &at[v], unpack, segment, tokens, count,
                                 totals + v * LANES);
            tokens += count;
        }
    }
}

LANE_INLINE void multiply_panels(rdl_block_shape shape, const rdl_block_panels *panels,
                                 const rdl_block_tile *tile) {
    block_tables tables;
    for (int i = 0; shape.table && i < 16 * TABLE_PIECES; i++) {
        const int code = panels->format->table[i % 16];
        tables.pieces[i / 16][i % 16] =
            (uint8_t)(TABLE_PIECES == 1 ? code ^ DOT_BIAS : code >> i / 16 * 4 & 15);
    }
    const int64_t columns = panels->columns, size = rdl_block_bytes(shape, columns);
    for (int64_t panel = 0; panel < panels->count; panel++) {
        const uint8_t *bytes = panels->bytes + panel * size;
        float *results = tile->results + panel * RDL_PANEL_ROWS;
        if (tile->count == 1) { /* Its totals stay in registers. */
            _Alignas(64) float totals[RDL_PANEL_ROWS] = {0};
            multiply_panel(shape, &tables, bytes, columns, false, tile->tokens, 1, totals);
            memcpy(results, totals, sizeof totals);
            continue;
        }
        _Alignas(64) float totals[RDL_BLOCK_TOKENS][RDL_PANEL_ROWS];
        memset(totals, 0, (size_t)tile->count * sizeof *totals);
        multiply_panel(shape, &tables, bytes, columns, true, tile->tokens, tile->count,
                       (float *)totals);
        for (int64_t t = 0; t < tile->count; t++)
            memcpy(results + t * tile->result_stride, totals[t], sizeof *totals);
    }
}

LANE_INLINE void expand_panel(rdl_block_shape shape, const rdl_block_panels *panel,
                              rdl_expanded_panel out) {
    const rdl_block_map map = rdl_block_map_of(shape);
    const int64_t columns = panel->columns;
    const float origin = (float)rdl_block_origin(shape);
    const rdl_block_format format = *panel->format;
    const uint8_t *bytes = panel->bytes;
    for (int64_t first = 0; first < columns; first += map.columns, bytes += map.size) {
        const int64_t own = block_columns(shape, columns - first);
        _Pragma("GCC unroll 1") for (int64_t lane = 0; lane < RDL_PANEL_ROWS; lane += LANES) {
            const block_cursor at = block_open(shape, bytes, lane);
            _Pragma("GCC unroll 1") for (int64_t group = 0; group < own / shape.group; group++) {
                const int64_t entry = (first / shape.group + group) * RDL_PANEL_ROWS + lane;
                vreal scale, offset;
                block_group(shape, &at, group, &scale, &offset);
                v_store(out.scales + entry, scale);
                v_store(out.addends + entry, shape.offsets ? -offset : scale * -origin);
            }
            uint8_t *cell = out.cells + first * RDL_PANEL_ROWS + 4 * lane;
            _Pragma("GCC unroll 1") for (int64_t s = 0; s < own / RDL_SEGMENT; s++) {
                UNROLLED for (int i = 0; i < SEGMENT_WORDS; i++, cell += BLOCK_LINE) {
                    const vbits codes = block_word(shape, &at, s, i);
                    v_store_bits(cell, shape.table ? v_nibble_bytes(format.table, codes) : codes);
                }
            }
        }
    }
}

#define BLOCK_LOOPS(bits, group, inner_bits, offsets, table)                                       \
    static __attribute__((noinline)) void blocks_##bits##_##inner_bits##_##offsets##_##table(      \
        const rdl_block_panels *panels, const rdl_block_tile *tile,                                \
        const rdl_expanded_panel *out) {                                                           \
        const rdl_block_shape shape = {bits, group, inner_bits, offsets, table};                   \
        if (tile) multiply_panels(shape, panels, tile);                                            \
        if (out) expand_panel(shape, panels, *out);                                                \
    }

RDL_BLOCK_SHAPES(BLOCK_LOOPS)

#define CALL_BLOCK_LOOPS(bits, group, inner_bits, offsets, table)                                  \
    if (rdl_block_shapes_equal(panels->format->shape,                                              \
                               (rdl_block_shape){bits, group, inner_bits, offsets, table}))        \
        blocks_##bits##_##inner_bits##_##offsets##_##table(panels, tile, out);

static void run_block_loops(const rdl_block_panels *panels, const rdl_block_tile *tile,
                            const rdl_expanded_panel *out) {
    RDL_BLOCK_SHAPES(CALL_BLOCK_LOOPS)
}

static void kernel_blocks(const rdl_block_panels *panels, const rdl_block_tile *tile) {
    run_block_loops(panels, tile, NULL);
}

static void kernel_expand_blocks(const rdl_block_panels *panel, const rdl_expanded_panel *out) {
    run_block_loops(panel, NULL, out);
}

#endif

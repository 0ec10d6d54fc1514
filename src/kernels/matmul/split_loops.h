/* The kernels of split.h. */
#ifndef RDL_KERNELS_MATMUL_SPLIT_LOOPS_H
#define RDL_KERNELS_MATMUL_SPLIT_LOOPS_H

#include "kernels/matmul/prepared_loops.h"

#ifdef LANES_SUM_PAIRS

enum { SPLIT_LIMIT = 128 };

#define EVERY_HALF 0x00010001U

typedef int8_t vsigned_bytes __attribute__((vector_size(VECTOR)));
typedef uint64_t vword_pairs __attribute__((vector_size(VECTOR)));

/* Sets the top bit of a lane of `twos` if two of its sizes pass the limit, and of an even lane of
 * `fours` if they do together with those of the next lane. */
LANE_INLINE void mark_excess(vbits sizes, vbits *twos, vbits *fours) {
    const vbits pairs = v_pair_products(sizes, v_splat_bits(EVERY_BYTE));
    const vbits two = pairs + (INT16_MAX - SPLIT_LIMIT) * EVERY_HALF;
    const vbits four = two + (vbits)((vword_pairs)pairs >> 32);
    *twos |= two | two << 16;
    *fours |= four | four << 16;
}

/* Takes the `bytes` of the words that have a bit, from column `first`. */
LANE_INLINE void move_strays(char *values, int64_t first, uint64_t words, uint32_t bytes,
                             rdl_stray_word *strays, int64_t *count) {
    for (; words; words &= words - 1) {
        const uint32_t column = (uint32_t)first + 4 * (uint32_t)__builtin_ctzll(words);
        uint32_t own;
        memcpy(&own, values + column, sizeof own);
        strays[(*count)++] = (rdl_stray_word){column, own & bytes};
        own &= ~bytes;
        memcpy(values + column, &own, sizeof own);
    }
}

static bool kernel_split(const char *values, int64_t depth, rdl_split split,
                         rdl_split_token *token) {
    enum { MARKED = 64 * 4 }; /* The columns that have a bit for each word in a mask. */
    const uint64_t even = UINT64_MAX / 3;
    memcpy(token->values, values, (size_t)depth);
    rdl_stray_word *strays = (void *)(token->values + depth);
    int64_t count = 0;
    vbits sums = v_splat_bits(0);
    for (int64_t first = 0; first < depth; first += MARKED) {
        uint64_t large = 0, crowded = 0;
        for (int64_t i = 0; i < MARKED && first + i < depth; i += VECTOR) {
            const vbits inside =
                v_less_bits(v_lane_index(), v_splat_bits((word)(depth - first - i) / 4));
            const vsigned_bytes x = (vsigned_bytes)(v_load_bits(values + first + i) & inside);
            const vbytes above = (vbytes)(x & (x > 0));
            vbits twos = v_splat_bits(0), fours = twos;
            mark_excess((vbits)above, &twos, &fours);
            mark_excess((vbits)(above - (vbytes)x), &twos, &fours);
            large |= (uint64_t)v_top_bits(twos) << i / 4;
            crowded |= (uint64_t)v_top_bits(fours) << i / 4;
            sums = v_dot(sums, v_pair_products(v_splat_bits(EVERY_BYTE), (vbits)x),
                         v_splat_bits(EVERY_HALF));
        }
        /* Every other value of a word that is too large goes. So does the rest of it in a crowded
         * step, or else that step's first word. */
        crowded = split == RDL_SPLIT_FOURS ? crowded & even : 0;
        const uint64_t whole = (large & crowded * 3) | (crowded & ~(large | large >> 1));
        if (count + __builtin_popcountll(large) + __builtin_popcountll(whole) >
            rdl_most_strays(split, depth))
            return false;
        move_strays(token->values, first, large, 0x00FF00FFU, strays, &count);
        move_strays(token->values, first, whole, UINT32_MAX, strays, &count);
    }
    token->strays = (int32_t)count;
    token->sum = 0;
    UNROLLED for (int i = 0; i < LANES; i++) token->sum += (int32_t)sums[i];
    return true;
}

LANE_INLINE vbits splat_word(const void *source) {
    word given;
    memcpy(&given, source, sizeof given);
    return v_splat_bits(given);
}

/* Two vectors of rows. */
typedef struct split_rows {
    const uint8_t *codes;
    int64_t apart;
    uint32_t *results;
    uintptr_t ahead;
} split_rows;

LANE_INLINE void add_halves_to(vbits *sum, vbits halves) {
    *sum = v_dot(*sum, halves, v_splat_bits(EVERY_HALF));
    KEEP_IN_REGISTER(*sum);
}

LANE_INLINE void multiply_steps(const rdl_prepared_tile *tile, int64_t stride, bool fours,
                                int tokens, split_rows *rows) {
    const int64_t depth = tile->segments * RDL_SEGMENT, words = fours ? 2 : 1;
    const uint8_t *codes = rows->codes;
    const char *values = tile->tokens + offsetof(rdl_split_token, values);
    vbits sums[RDL_SMALL_TILE][2] = {{{0}}};
    _Pragma("GCC unroll 1") for (int64_t left = depth; left > 0; left -= 4 * words) {
        UNROLLED for (int64_t line = 0; line < words << SPANS_PANELS; line++) {
            __builtin_prefetch((void *)rows->ahead, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
            rows->ahead += tile->step;
        }
        vbits w[2][2];
        UNROLLED for (int64_t i = 0; i < 2 * words; i++) w[i / 2][i % 2] =
            v_load_bits(codes + i / 2 * LINE + i % 2 * rows->apart);
        UNROLLED for (int t = 0; t < tokens; t++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                vbits halves = v_pair_products(w[0][v], splat_word(values + t * stride));
                if (fours)
                    halves = v_add_halves(
                        halves, v_pair_products(w[1][v], splat_word(values + t * stride + 4)));
                add_halves_to(&sums[t][v], halves);
            }
        }
        codes += words * LINE;
        values += 4 * words;
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        const rdl_split_token *token = (const void *)(tile->tokens + t * stride);
        const rdl_stray_word *stray = (const void *)(token->values + depth);
        for (const rdl_stray_word *end = stray + token->strays; stray < end; stray++) {
            const uint8_t *line = rows->codes + (int64_t)stray->column * RDL_PANEL_ROWS;
            UNROLLED for (int64_t v = 0; v < 2; v++) {
                add_halves_to(&sums[t][v], v_pair_products(v_load_bits(line + v * rows->apart),
                                                           splat_word(&stray->values)));
            }
        }
        UNROLLED for (int64_t v = 0; v < 2; v++)
            v_store_bits(rows->results + t * tile->result_stride + v * LANES, sums[t][v]);
    }
}

static void kernel_prepared_split(const rdl_prepared_tile *given, rdl_split split, int64_t stride) {
    const rdl_prepared_tile tile = *given;
    const int64_t panel_size = tile.segments * RDL_SEGMENT * RDL_PANEL_ROWS;
    split_rows rows = {.ahead = tile.ahead};
    for (int64_t panel = 0; panel < tile.panels; panel += 1 + SPANS_PANELS) {
        rows.codes = tile.codes + panel * panel_size;
        /* As in the kernel for widened tokens, a last panel is taken twice. */
        rows.apart = !SPANS_PANELS ? VECTOR : panel + 1 < tile.panels ? panel_size : 0;
        rows.results = tile.results + panel * RDL_PANEL_ROWS;
        UNROLLED for (int tokens = 1; tokens <= RDL_SMALL_TILE; tokens++) {
            if (tile.count != tokens) continue;
            if (split == RDL_SPLIT_FOURS) multiply_steps(&tile, stride, true, tokens, &rows);
            if (split == RDL_SPLIT_TWOS) multiply_steps(&tile, stride, false, tokens, &rows);
        }
    }
}

#define SPLIT_KERNELS .split = kernel_split, .prepared_split = kernel_prepared_split

#else

#define SPLIT_KERNELS .split = NULL, .prepared_split = NULL

#endif

#endif

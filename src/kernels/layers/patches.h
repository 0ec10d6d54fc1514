/* Gathering patches, and finding how their products can be summed.
 *
 * Without VNNI, x86 multiplies bytes only by an instruction that adds two products into 16 bits,
 * with saturation. A weight is at most 128 in size, so any products fit there if their activations
 * add up to at most 256, and most activations are far below their largest code. So each *step* of
 * eight columns of a tile is summed in the cheapest way that is exact for any weights:
 *
 *   four products in 16 bits   2.5 instructions for a vector of bytes
 *   two products in 16 bits    3
 *   widened to 16 bits first   4.5
 *
 * Codes whose zero point is far from 0 are *centered*: they become the signed operand, and weights
 * the unsigned one, up to 255. Then the positive values may add up to 127, as may the negative. */
#ifndef RDL_KERNELS_LAYERS_PATCHES_H
#define RDL_KERNELS_LAYERS_PATCHES_H

#include "kernels/layers/layers.h"
#include "kernels/matmul/weights.h"

typedef uint8_t vcodes __attribute__((vector_size(VECTOR)));

static int kernel_patch_origin(int zero) {
    enum { LEAST_CENTERED = 32 };
    return DOT_SIZE == 1 ? DOT_BIAS : zero >= LEAST_CENTERED ? zero : 0;
}

static void kernel_gather(const rdl_patches *patches, int64_t row, int64_t rows, int64_t column,
                          int64_t columns, const uint8_t *source, int64_t step) {
    const uint8_t origin = (uint8_t)patches->origin;
    const int64_t stride = patches->stride;
    uint8_t *target = patches->bytes + row * stride + column;
    for (; rows > 0; rows--, source += step, target += stride) {
        int64_t i = 0;
        do {
            v_store_bits(target + i, (vbits)((vcodes)v_load_bits(source + i) - origin));
        } while ((i += VECTOR) < columns);
    }
}

#ifdef LANES_SUM_PAIRS

typedef int16_t vshorts __attribute__((vector_size(VECTOR)));
typedef uint64_t vsteps __attribute__((vector_size(VECTOR)));

enum { VECTOR_STEPS = VECTOR / RDL_PATCH_STEP };

/* Where the 16-bit values of the even columns from `column` are, in the notes that cover it. Those
 * of the odd ones are a vector further, and then come those of the next row. */
LANE_INLINE size_t widened_place(size_t column) {
    return column / VECTOR * (2 * RDL_NOTED_ROWS * VECTOR) + column % VECTOR;
}

/* Sets the top bit of each 16 bits in which two bytes add up to over `most`, and likewise four. */
LANE_INLINE void find_excess(vbits sizes, int most, vbits *twos, vbits *fours) {
    const vbits pairs = v_pair_products(sizes, v_splat_bits(EVERY_BYTE));
    const vbits raised = v_add_halves(pairs, v_splat_bits((word)(INT16_MAX - most) * 0x00010001U));
    *twos |= raised;
    *fours |= v_add_halves(raised, (vbits)((vsteps)pairs >> 32));
}

LANE_INLINE vsteps steps_with(vbits excess) {
    return (vsteps)((vsteps)(excess & 0x80008000U) != 0);
}

LANE_INLINE uint64_t any_lane(vsteps bits) {
    uint64_t all = 0;
    UNROLLED for (int i = 0; i < VECTOR_STEPS; i++) all |= bits[i];
    return all;
}

LANE_INLINE void take_notes(const uint8_t *const rows[RDL_NOTED_ROWS], int64_t first,
                            int64_t columns, bool centered, uint8_t origin,
                            rdl_patch_notes *notes) {
    static const uint64_t first_bits[] = {1, 2, 4, 8, 16, 32, 64, 128};
    const uint64_t all = UINT64_MAX >> (RDL_NOTED_COLUMNS - columns) / RDL_PATCH_STEP;
    vsteps bits = (vsteps)v_load_bits(first_bits), over_twos = {0}, over_fours = {0};
    vbits sums[RDL_NOTED_ROWS] = {{0}};
    for (int64_t column = 0; column < columns; column += VECTOR, bits <<= VECTOR_STEPS) {
        vbits x[RDL_NOTED_ROWS], twos = {0}, fours = {0};
        UNROLLED for (int r = 0; r < RDL_NOTED_ROWS; r++) {
            x[r] = v_load_bits(rows[r] + first + column);
            const vbits above = centered ? x[r] & (vbits)((vcodes)x[r] <= (uint8_t)~origin) : x[r];
            find_excess(above, centered ? 127 : 256, &twos, &fours);
            if (centered) find_excess((vbits)((vcodes)above - (vcodes)x[r]), 127, &twos, &fours);
        }
        const vsteps wide = steps_with(twos);
        over_twos |= wide & bits;
        over_fours |= steps_with(fours) & bits;
        if (centered) {
            const vbits counted = (vbits)((vsteps)((bits & all) != 0) & ~wide) & EVERY_BYTE;
            UNROLLED for (int r = 0; r < RDL_NOTED_ROWS; r++) {
                sums[r] = v_add_halves(sums[r], v_pair_products(counted, x[r]));
            }
        }
        if (!v_any((vbits)wide)) continue;
        char *widened = notes->widened + widened_place((size_t)column);
        UNROLLED for (int64_t r = 0; r < RDL_NOTED_ROWS; r++) {
            const vbits codes = (vbits)((vcodes)x[r] + origin);
            const vshorts even = (vshorts)(codes & 0x00FF00FFU);
            const vshorts odd = (vshorts)(codes >> 8 & 0x00FF00FFU);
            v_store_bits(widened + 2 * r * VECTOR, (vbits)(even - origin));
            v_store_bits(widened + (2 * r + 1) * VECTOR, (vbits)(odd - origin));
        }
    }
    notes->wide = any_lane(over_twos) & all;
    notes->fours = ~any_lane(over_fours) & all;
    notes->twos = all & ~(notes->wide | notes->fours);
    if (!centered) return;
    UNROLLED for (int r = 0; r < RDL_NOTED_ROWS; r++) {
        sums[r] = v_dot(v_splat_bits(0), sums[r], v_splat_bits(0xFF80FF80U));
    }
    vbits totals = v_sum_fours(sums);
    UNROLLED for (int left = LANES; left > RDL_NOTED_ROWS; left /= 2) {
        totals = v_even(totals, totals) + v_odd(totals, totals);
    }
    memcpy(notes->corrections, &totals, sizeof notes->corrections);
}

static void kernel_survey(const rdl_patches *given) {
    const rdl_patches p = *given;
    rdl_patch_notes *notes = p.notes;
    for (int64_t row = 0; row < p.count; row += RDL_NOTED_ROWS) {
        const uint8_t *rows[RDL_NOTED_ROWS];
        UNROLLED for (int r = 0; r < RDL_NOTED_ROWS; r++) {
            rows[r] = p.bytes + rdl_min(row + r, p.count - 1) * p.stride;
        }
        for (int64_t first = 0; first < p.width; first += RDL_NOTED_COLUMNS, notes++) {
            const int64_t columns = rdl_min(RDL_NOTED_COLUMNS, p.width - first);
            if (p.origin) take_notes(rows, first, columns, true, (uint8_t)p.origin, notes);
            if (!p.origin) take_notes(rows, first, columns, false, 0, notes);
        }
    }
}

#else

static void kernel_survey(const rdl_patches *patches) { (void)patches; }

#endif
#endif

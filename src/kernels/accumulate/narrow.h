/* Low-precision accumulation where float32 arithmetic is known to be exact enough: a tile of sums
 * stays in registers, and each step is one multiply-add and a rounding by addition. */
#ifndef RDL_KERNELS_ACCUMULATE_NARROW_H
#define RDL_KERNELS_ACCUMULATE_NARROW_H

#include "kernels/accumulate/accumulate.h"

/* Eight chains of sums hide the latency of a step. */
enum { TILE_ROWS = LANES >= 8 ? 4 : (LANES + 1) / 2, TILE_VECTORS = TILE_ROWS * PANEL_VECTORS };

typedef struct narrow_sums {
    float_adder adders[RDL_ROLES];
    vbits highest[RDL_ROLES];
} narrow_sums;

/* What shapes the inner loop. */
typedef struct narrow_form {
    bool round_products, odd_sums;
} narrow_form;

LANE_INLINE vreal narrow_round(narrow_sums *state, rdl_sum_role role, vreal x) {
    return float_round_by_addition(&state->adders[role], x, &state->highest[role]);
}

LANE_INLINE void narrow_steps(narrow_sums *state, const rdl_sum_block *block, int64_t top,
                              step_range range, narrow_form form, vreal sums[TILE_VECTORS]) {
    const char *rows[TILE_ROWS];
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) rows[row] = operand_row(block, top + row);
    for (int64_t step = range.begin; step < range.end; step++) {
        UNROLLED for (int64_t i = 0; i < TILE_VECTORS; i++) {
            const vreal a = splat_operand(rows[i / PANEL_VECTORS] + step * block->step_stride);
            const vreal b = v_load(block->b + step * RDL_SUM_COLUMNS + i % PANEL_VECTORS * LANES);
            const vreal product =
                form.round_products ? narrow_round(state, RDL_ROLE_PRODUCT, a * b) : a * b;
            vreal sum = form.round_products ? sums[i] + product : v_exact_mul_add(a, b, sums[i]);
            if (form.odd_sums) sum = v_add_to_odd(sums[i], product);
            sums[i] = narrow_round(state, RDL_ROLE_ACCUMULATOR, sum);
        }
    }
}

LANE_INLINE void narrow_tiles(narrow_sums *state, const rdl_sum_block *block, narrow_form form) {
    const step_range first = first_range(block);
    for (int64_t top = 0; top < block->rows; top += TILE_ROWS) {
        real *partial = (real *)block->partial + top * RDL_SUM_COLUMNS;
        real *total = (real *)block->total + top * RDL_SUM_COLUMNS;
        vreal sums[TILE_VECTORS];
        UNROLLED for (int64_t i = 0; i < TILE_VECTORS; i++) sums[i] = v_load(partial + i * LANES);
        for (step_range range = first; range.begin < block->steps;
             range = next_range(block, range)) {
            narrow_steps(state, block, top, range, form, sums);
            if (!ends_chunk(block, range)) break;
            UNROLLED for (int64_t i = 0; i < TILE_VECTORS; i++) {
                const vreal before = v_load(total + i * LANES);
                const vreal sum =
                    block->method.odd_totals ? v_add_to_odd(before, sums[i]) : before + sums[i];
                v_store(total + i * LANES, narrow_round(state, RDL_ROLE_TOTAL, sum));
                sums[i] = v_splat(0);
            }
        }
        UNROLLED for (int64_t i = 0; i < TILE_VECTORS; i++) v_store(partial + i * LANES, sums[i]);
    }
}

static bool kernel_accumulate(const rdl_sum_block *shared) {
    const rdl_sum_block block = *shared; /* No store can seem to change a copy. */
    narrow_sums state;
    UNROLLED for (int role = 0; role < RDL_ROLES; role++) {
        const rdl_scheme *scheme = block.schemes[block.schemes[role] ? role : RDL_ROLE_ACCUMULATOR];
        state.adders[role] = float_adder_prepare(&scheme->cast.element);
        state.highest[role] = v_splat_bits(0);
    }
    sums_begin(&block);
    const bool round_products = block.schemes[RDL_ROLE_PRODUCT] != NULL;
    if (block.method.odd_sums) {
        narrow_tiles(&state, &block, (narrow_form){round_products, true});
    } else if (round_products) {
        narrow_tiles(&state, &block, (narrow_form){true, false});
    } else {
        narrow_tiles(&state, &block, (narrow_form){false, false});
    }
    sums_end(&block);
    vbits too_high = v_splat_bits(0);
    UNROLLED for (int role = 0; role < RDL_ROLES; role++) {
        too_high |= ~v_less_bits(state.highest[role], state.adders[role].limit);
    }
    return !v_any(too_high);
}

LANE_INLINE void add_digits(vbits bits, vbits *any_bits, vbits *below_least) {
    *any_bits |= bits;
    *below_least = v_min_bits(*below_least, (bits - 1) & ~SIGN_BIT); /* A zero wraps to the top. */
}

static rdl_digits kernel_digits(const void *values, int64_t count) {
    vbits any_bits = v_splat_bits(0), below_least = v_splat_bits(~SIGN_BIT), rest = v_splat_bits(0);
    const int64_t whole = count - count % LANES;
    for (int64_t i = 0; i < whole; i += LANES) {
        add_digits(v_load_bits((const char *)values + 4 * i), &any_bits, &below_least);
    }
    memcpy(&rest, (const char *)values + 4 * whole, (size_t)(count - whole) * 4);
    add_digits(rest, &any_bits, &below_least);

    uint32_t any[LANES], below[LANES];
    v_store_bits(any, any_bits);
    v_store_bits(below, below_least);
    rdl_digits digits = RDL_NO_DIGITS;
    for (int lane = 0; lane < LANES; lane++) {
        digits = rdl_digits_merge(digits, (rdl_digits){any[lane], below[lane] + 1});
    }
    return digits;
}

#endif

/* Low-precision accumulation for any schemes and operands. Each step forms a tile of products or
 * sums in float64 and sends it through the loops of round. */
#ifndef RDL_KERNELS_ACCUMULATE_WIDE_H
#define RDL_KERNELS_ACCUMULATE_WIDE_H

#include "kernels/accumulate/accumulate.h"
#include "kernels/cast/cast.h"

enum { TILE_VALUES = RDL_SUM_ROWS * RDL_SUM_COLUMNS };

typedef struct wide_sums {
    span_constants constants[RDL_ROLES];
    span_state spans[RDL_ROLES];
    uint32_t random[TILE_VALUES];
    const rdl_sum_block *block;
} wide_sums;

/* In place, with the role's random bits of step or chunk `index`. */
LANE_INLINE void wide_round(wide_sums *state, rdl_sum_role role, int64_t index, double *tile) {
    const rdl_sum_block *block = state->block;
    for (int64_t row = 0; block->schemes[role]->cast.random_bits > 0 && row < block->rows; row++) {
        memcpy(state->random + row * RDL_SUM_COLUMNS,
               block->random[role][row] + index * RDL_SUM_COLUMNS,
               RDL_SUM_COLUMNS * sizeof(uint32_t));
    }
    round_part(&state->spans[role], &(span_part){(const char *)tile, (char *)tile, 0, TILE_VALUES});
}

LANE_INLINE void wide_add(wide_sums *state, rdl_sum_role role, int64_t index, double *sums,
                          const double *terms) {
    for (int i = 0; i < TILE_VALUES; i += LANES) {
        v_store(sums + i, v_add_to_odd(v_load(sums + i), v_load(terms + i)));
    }
    wide_round(state, role, index, sums);
}

LANE_INLINE void wide_step(wide_sums *state, int64_t top, int64_t step, double *partial) {
    const rdl_sum_block *block = state->block;
    _Alignas(64) double products[TILE_VALUES];
    for (int64_t row = 0; row < RDL_SUM_ROWS; row++) {
        const vreal a = splat_operand(operand_row(block, top + row) + step * block->step_stride);
        for (int64_t i = 0; i < RDL_SUM_COLUMNS; i += LANES) {
            v_store(products + row * RDL_SUM_COLUMNS + i,
                    a * v_load_single(block->b + step * RDL_SUM_COLUMNS + i));
        }
    }
    if (block->schemes[RDL_ROLE_PRODUCT]) wide_round(state, RDL_ROLE_PRODUCT, step, products);
    wide_add(state, RDL_ROLE_ACCUMULATOR, step, partial, products);
}

static bool kernel_accumulate(const rdl_sum_block *block) {
    wide_sums state;
    state.block = block;
    memset(state.random, 0, sizeof state.random);
    for (int role = 0; role < RDL_ROLES; role++) {
        const rdl_span span = {
            .scheme = block->schemes[role], .dtype = RDL_FLOAT64, .random = state.random};
        if (span.scheme)
            state.spans[role] = span_prepare(&state.constants[role], &span, SPAN_ROUND);
    }
    sums_begin(block);
    for (int64_t top = 0; top < block->rows; top += RDL_SUM_ROWS) {
        double *partial = (double *)block->partial + top * RDL_SUM_COLUMNS;
        int64_t chunk = 0;
        for (step_range range = first_range(block); range.begin < block->steps;
             range = next_range(block, range)) {
            for (int64_t step = range.begin; step < range.end; step++) {
                wide_step(&state, top, step, partial);
            }
            if (!ends_chunk(block, range)) break;
            wide_add(&state, RDL_ROLE_TOTAL, chunk++,
                     (double *)block->total + top * RDL_SUM_COLUMNS, partial);
            memset(partial, 0, TILE_VALUES * sizeof(double));
        }
    }
    sums_end(block);
    return true;
}

#endif

/* The stages of a chunk that are a codebook's own. */
#ifndef RDL_KERNELS_CAST_CODEBOOK_H
#define RDL_KERNELS_CAST_CODEBOOK_H

#include "kernels/cast/span.h"
#include "math/codebook_element.h"

LANE_INLINE void search_chunk(vbits ranks[UNROLL], const vreal x[UNROLL], const rdl_codebook *book,
                              bool small) {
#if LANE_BITS == 32
    if (!small && !RARELY(book->index.shift == 0)) {
        const codebook_keys c = codebook_keys_of(&book->index);
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            const vbits key = codebook_key(&c, x[k]);
            ranks[k] =
                codebook_rank(&c, key, v_gather((const word *)c.buckets, codebook_bucket(&c, key)));
        }
        return;
    }
#endif
    codebook_search_tree(codebook_row(book, RDL_ROW_CUTS), x, ranks, UNROLL, small);
}

/* Under a computed scale, a NaN quotient marks a group that takes the code nearest to zero. */
LANE_INLINE void store_entries(vreal x[UNROLL], const vbits ranks[UNROLL], const span_state *state,
                               bool small, char *target, int64_t place) {
    const rdl_codebook *book = state->codebook;
    vreal values[UNROLL];
    UNROLLED for (int k = 0; k < UNROLL; k++) values[k] = codebook_value(book, ranks[k], small);
    if (state->flags & GUARD_VALUES) {
        const word zero = codebook_row(book, RDL_ROW_ENTRIES)[book->zero_code];
        const vreal for_nan = state->flags & GUARD_GROUPS ? v_real(v_splat_bits(zero)) : v_nan();
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            values[k] = v_select(v_is_nan(x[k]), for_nan, values[k]);
        }
    }
    store_products(values, state, target, place);
}

LANE_INLINE void store_codes(const vreal x[UNROLL], vbits codes[UNROLL], const span_state *state,
                             bool small, char *target) {
    const rdl_codebook *book = state->codebook;
    if (!(state->flags & ASCENDING) && !book->ascending) {
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            codes[k] = codebook_code(book, codes[k], x[k], small);
        }
    }
    if (RARELY(state->flags & GUARD_GROUPS)) {
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            codes[k] = v_select_bits(v_is_nan(x[k]), v_splat_bits(book->zero_code), codes[k]);
        }
    }
    v_store_narrow(target, codes, 1, state->flags & STREAM);
}

/* Writes the quotients `x`, once a search has given their `ranks`. */
LANE_INLINE void finish_ranks(vreal x[UNROLL], vbits ranks[UNROLL], const span_state *state,
                              span_action action, cast_recipe recipe, char *target, int64_t place) {
    if (recipe.rounding == RDL_ROUND_STOCHASTIC) {
        const cast_constants *cast = &state->constants->cast;
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            const vbits random = v_load_narrow(state->random + place + k * LANES, 4);
            ranks[k] = codebook_draw(state->codebook, &cast->rounding, ranks[k], x[k], random,
                                     recipe.plain);
        }
    }
    if (action == SPAN_ROUND) {
        store_entries(x, ranks, state, recipe.plain, target, place);
    } else {
        store_codes(x, ranks, state, recipe.plain, target);
    }
}

/* Rounds and writes the quotients `x`. */
LANE_INLINE void finish_codebook_chunk(vreal x[UNROLL], const span_state *state, span_action action,
                                       cast_recipe recipe, char *target, int64_t place) {
    const cast_constants *cast = &state->constants->cast;
    vbits ranks[UNROLL];
    if (action == SPAN_CLIPS) {
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            ranks[k] = (V_MASK(x[k] > cast->max) | V_MASK(x[k] < cast->min)) & 1;
        }
        v_store_narrow(target, ranks, 1, state->flags & STREAM);
        return;
    }
    search_chunk(ranks, x, state->codebook, recipe.plain);
    finish_ranks(x, ranks, state, action, recipe, target, place);
}

LANE_INLINE void decode_codebook_chunk(const span_state *state, cast_recipe recipe,
                                       const char *source, char *target, int64_t place) {
    const word *entries = codebook_row(state->codebook, RDL_ROW_ENTRIES);
    vreal x[UNROLL];
    UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
        const uint8_t *codes = (const uint8_t *)source + k * LANES;
        x[k] = v_real(recipe.plain ? codebook_item(entries, v_load_narrow(codes, 1), true)
                                   : v_lookup_bytes(entries, codes));
    }
    store_products(x, state, target, place);
}

#endif

/* The loops that search a codebook. A search waits for a division, and by index for its own stores
 * too, so the first half of a chunk's work runs a few chunks ahead of the second. */
#ifndef RDL_KERNELS_CAST_SEARCH_H
#define RDL_KERNELS_CAST_SEARCH_H

#include "kernels/cast/chunk.h"

enum {
    SEARCH_LEAD = 4,        /* Chunks */
    TARGET_LOOKAHEAD = 1024 /* Bytes */
};

/* What the first half leaves for the second. */
typedef struct search_stage {
    vreal x[UNROLL];
    vbits keys[UNROLL], buckets[UNROLL];
} search_stage;

#ifndef LANES_GATHER_STORED
LANE_INLINE vbits v_gather_stored(const word *table, const vbits *index) {
    return v_gather(table, *index);
}
#endif

LANE_INLINE bool search_has_index(const rdl_codebook *book) {
    return LANE_BITS == 32 && book->index.shift > 0;
}

/* `only_ranks` says that the second half reads no quotient, once it has a rank. */
LANE_INLINE void search_loop(const span_state *shared, span_action action, cast_recipe recipe,
                             bool indexed, bool only_ranks, span_part part) {
    const span_state state = *shared;
    const word *tree = codebook_row(state.codebook, RDL_ROW_CUTS);
    const codebook_keys c = codebook_keys_of(&state.codebook->index);
    const int64_t lead = (int64_t)SEARCH_LEAD * CHUNK;
    search_stage ring[SEARCH_LEAD], *stage = ring;
    for (int64_t i = 0; i < part.count + lead; i += CHUNK) {
        __asm__("" : "+r"(stage)); /* Or the compiler keeps a pointer for each of its vectors. */
        if (__builtin_expect(i >= lead, true)) {
            vbits ranks[UNROLL];
            UNROLLED for (int k = 0; k < UNROLL; k++) {
                if (!indexed) continue;
                const vbits item = v_gather_stored(c.buckets, &stage->buckets[k]);
                ranks[k] = codebook_rank(&c, stage->keys[k], item);
            }
            if (!indexed) codebook_search_tree(tree, stage->x, ranks, UNROLL, recipe.plain);
            finish_ranks(stage->x, ranks, &state, action, recipe,
                         part.target + (i - lead) * state.target_size, part.first + i - lead);
        }
        if (__builtin_expect(i < part.count, true)) {
            const char *source = part.source + i * state.source_size;
            vreal input[UNROLL], x[UNROLL];
            prefetch_chunk(&state, source);
            /* Stores complete in order, so one that missed the cache would hold up the ring's. */
            if (indexed && !(state.flags & STREAM))
                prefetch(part.target + i * state.target_size, TARGET_LOOKAHEAD, CHUNK);
            start_chunk(x, input, &state, action, recipe, source, part.first + i);
            UNROLLED for (int k = 0; k < UNROLL; k++) {
                if (!(indexed && only_ranks)) stage->x[k] = x[k];
                if (!indexed) continue;
                stage->keys[k] = codebook_key(&c, x[k]);
                stage->buckets[k] = codebook_bucket(&c, stage->keys[k]);
            }
        }
        if (++stage == ring + SEARCH_LEAD) stage = ring;
    }
}

LANE_INLINE void search_dispatch(const span_state *state, span_action action, cast_recipe recipe,
                                 span_part part) {
    if (state->codebook->small) {
        recipe.plain = true;
        search_loop(state, action, recipe, false, false, part);
    } else if (search_has_index(state->codebook)) {
        search_loop(state, action, recipe, true, false, part);
    } else {
        search_loop(state, action, recipe, false, false, part);
    }
}

/* Encoding float32 as nf4 and dynamic8 do, where the tests of a chunk would be a third of the time.
 */
enum { USUAL_SEARCH = SCALED | SINGLE };

LANE_INLINE bool search_is_usual(const span_state *state) {
    return LANE_BITS == 32 && LANES > 1 && (state->flags & ~(unsigned)STREAM) == USUAL_SEARCH &&
           state->dtype == RDL_FLOAT32 && state->scheme->cast.rounding != RDL_ROUND_STOCHASTIC &&
           state->codebook->ascending &&
           (state->codebook->small || search_has_index(state->codebook));
}

static __attribute__((noinline, unused)) void search_usual(const span_state *given,
                                                           const span_part *part) {
    const span_state state = {.codebook = given->codebook,
                              .flags = USUAL_SEARCH | ASCENDING,
                              .dtype = RDL_FLOAT32,
                              .scaling = given->scaling,
                              .source_size = sizeof(float),
                              .target_size = 1,
                              .lookahead = given->lookahead};
    const cast_recipe large = {.kind = RDL_ELEMENT_CODEBOOK}, small = {large.kind, .plain = true};
    if (state.codebook->small) {
        search_loop(&state, SPAN_ENCODE, small, false, true, *part);
    } else {
        search_loop(&state, SPAN_ENCODE, large, true, true, *part);
    }
}

#endif

/* Computing, encoding and decoding scales, one group a lane. The formula is one long chain of slow
 * operations, so it runs as short loops over a block of groups, whose rounds the processor
 * overlaps. */
#ifndef RDL_KERNELS_SCALE_SCALE_H
#define RDL_KERNELS_SCALE_SCALE_H

#include "kernels/kernels.h"
#include "math/codebook_element.h"
#include "math/dtype.h"
#include "math/scale.h"

#ifdef __CUDACC__
enum { ONE_GROUP = true, SCALE_VECTORS = UNROLL };
#else
enum { ONE_GROUP = false, SCALE_VECTORS = 128 / LANES };
#endif

typedef struct scale_state {
    cast_constants format;
    scale_constants rule;
    integer_constants levels; /* For zero points. */
    rdl_scale_batch batch;
    rdl_cast cast; /* Of the scale's format. */
    bool nested, single, zero_points;
} scale_state;

/* Groups from `first`, as `count` vectors. */
typedef struct scale_block {
    int64_t first, count;
    vreal magnitude[SCALE_VECTORS], below[SCALE_VECTORS], outer[SCALE_VECTORS];
    vreal exact[SCALE_VECTORS];  /* The raw scale, then that as a float32. */
    vreal inner[SCALE_VECTORS];  /* In units of the outer scale: wanted, then rounded. */
    vreal stored[SCALE_VECTORS]; /* The held inner scale, then the stored one. */
    vbits unheld[SCALE_VECTORS], codes[SCALE_VECTORS];
} scale_block;

/* As constants, these keep a CUDA thread's block in registers. */
LANE_INLINE int64_t block_first(const scale_block *block) { return ONE_GROUP ? 0 : block->first; }
LANE_INLINE int64_t block_count(const scale_block *block) { return ONE_GROUP ? 1 : block->count; }

LANE_OUTLINE void scale_state_prepare(scale_state *restrict state, const rdl_scale_batch *batch) {
    const rdl_scheme *scheme = batch->scheme;
    state->batch = *batch;
    state->nested = rdl_scale_is_nested(scheme);
    state->single = batch->dtype != RDL_FLOAT64;
    state->zero_points = rdl_scheme_stores_zero_points(scheme);
    state->rule = scale_prepare(scheme);
    state->cast = scheme->scale_format->cast;
    state->cast.overflow = RDL_OVERFLOW_SATURATE;
    cast_prepare(&state->format, &state->cast, true);
    if (state->zero_points) integer_prepare(&state->levels, &scheme->cast.element);
}

LANE_INLINE vreal load_reals(const rdl_scale_batch *batch, const void *array, int64_t index) {
    return load_values((const char *)array, index,
                       batch->real_size == 4 ? RDL_FLOAT32 : RDL_FLOAT64);
}

LANE_INLINE void save_reals(const rdl_scale_batch *batch, void *array, int64_t index, vreal x) {
    if (batch->real_size == 4) {
        v_store_single((float *)array + index, x);
    } else {
        v_store((double *)array + index, x);
    }
}

LANE_INLINE vreal load_outer(const rdl_scaling *outer, int64_t index) {
    const double *scales = (const double *)outer->scale;
    return outer->shift == 0 ? v_load(scales + index) : v_splat(scales[index >> outer->shift]);
}

/* Opens the block at `first`; false past the end. */
LANE_INLINE bool block_open(const scale_state *state, scale_block *restrict block, int64_t first) {
    const rdl_scaling outer = state->batch.outer;
    block->first = first;
    block->count = rdl_min(SCALE_VECTORS, (state->batch.count - first + LANES - 1) / LANES);
    for (int64_t k = 0, i = block_first(block); state->nested && k < block_count(block);
         k++, i += LANES) {
        block->outer[k] = load_outer(&outer, i);
    }
    return first < (ONE_GROUP ? 1 : state->batch.count);
}

LANE_INLINE void block_save_codes(scale_block *block, const rdl_element *element, void *codes) {
    const int size = rdl_code_size(element->bits);
    for (int64_t k = block_count(block); k % UNROLL != 0; k++)
        block->codes[k] = v_splat_bits(0);
    for (int64_t k = 0; k < block_count(block); k += UNROLL) {
        v_store_narrow((char *)codes + (block_first(block) + k * LANES) * size, &block->codes[k],
                       size, false);
    }
}

LANE_INLINE void block_raw_by(const scale_state *state, scale_block *restrict block,
                              rdl_scale_rule rule) {
    const rdl_extremes extremes = state->batch.extremes;
    for (int64_t k = 0, i = block_first(block); k < block_count(block); k++, i += LANES) {
        const vreal above = load_reals(&state->batch, extremes.above, i);
        group_extremes group = {above, v_splat(0), above};
        if (rdl_rule_has(rule, RDL_RULE_SIGNS)) {
            block->below[k] = group.below = load_reals(&state->batch, extremes.below, i);
            group.magnitude = v_real(v_max_bits(v_bits(group.above), v_bits(group.below)));
        }
        block->magnitude[k] = group.magnitude;
        block->exact[k] = scale_raw(&state->rule, rule, group);
    }
}

LANE_OUTLINE void block_raw(const scale_state *restrict state, scale_block *restrict block) {
    const rdl_scale_rule rule = state->batch.scheme->scale;
    if (rule == RDL_SCALE_ABSMAX || rule == RDL_SCALE_MSE || rule == RDL_SCALE_RANGE) {
        block_raw_by(state, block, RDL_SCALE_ABSMAX);
    } else if (rule == RDL_SCALE_POW2) {
        block_raw_by(state, block, RDL_SCALE_POW2);
    } else {
        block_raw_by(state, block, rule);
    }
}

/* From `exact` to the held scale, in `stored`. */
LANE_INLINE void block_hold(const scale_state *state, scale_block *restrict block, bool nested) {
    for (int64_t k = 0; k < block_count(block); k++) {
        const vreal exact = v_round_single(block->exact[k]);
        const vreal wanted = nested ? v_round_single(exact / block->outer[k]) : exact;
        block->exact[k] = exact;
        block->stored[k] = scale_hold(&state->rule, wanted, block->magnitude[k]);
        block->unheld[k] = V_MASK(block->stored[k] == wanted);
    }
}

LANE_INLINE void block_round_by(const scale_state *state, scale_block *restrict block,
                                cast_recipe recipe) {
    /* A format without NaN meets one only in an optimizer's state that came with it. */
    const vbits nan_code = v_splat_bits((uint32_t)rdl_max(0, state->cast.element.nan_code));
    for (int64_t k = 0; k < block_count(block); k++) {
        const vbits finite = V_MASK(block->magnitude[k] <= DBL_MAX);
        const vreal held = block->stored[k];
        const cast_result rounded =
            cast_round(&state->format, recipe, held, held, v_splat(0), v_splat_bits(0));
        block->stored[k] = block->inner[k] = rounded.value;
        block->codes[k] = v_select_bits(finite, rounded.finite_code, nan_code);
    }
}

/* Under the cuts in `row`. A scale that is NaN is never stored in a codebook. */
LANE_OUTLINE void block_round_to_codebook(const rdl_codebook *book, rdl_codebook_row row,
                                          scale_block *restrict block) {
    for (int64_t k = 0; k < block_count(block); k++) {
        vbits rank;
        if (book->small) {
            codebook_search_tree(codebook_row(book, row), &block->stored[k], &rank, 1, true);
        } else {
            codebook_search_tree(codebook_row(book, row), &block->stored[k], &rank, 1, false);
        }
        block->codes[k] = codebook_code(book, rank, block->stored[k], false);
        block->stored[k] = block->inner[k] = codebook_value(book, rank, false);
    }
}

LANE_INLINE void block_round(const scale_state *state, scale_block *restrict block) {
    const rdl_scheme *scheme = state->batch.scheme;
    const rdl_cast *cast = &state->cast;
    /* A held power of two is on the grid of any float format, so no mode moves it. */
    const bool on_grid = rdl_scale_is_power_of_two(scheme);
    const bool nearest = cast->rounding == RDL_ROUND_NEAREST && cast_is_plain(cast);
    if (cast->element.codebook) {
        block_round_to_codebook(cast->element.codebook, RDL_ROW_CUTS, block);
    } else if (cast->element.kind == RDL_ELEMENT_FLOAT && (on_grid || nearest)) {
        block_round_by(
            state, block,
            cast_plain_recipe(RDL_ELEMENT_FLOAT, RDL_ROUND_NEAREST, RDL_OVERFLOW_SATURATE, false));
    } else {
        block_round_by(state, block, cast_recipe_of(cast));
    }
    for (int64_t k = 0; state->nested && k < block_count(block); k++) {
        block->stored[k] = scale_times_outer(block->inner[k], block->outer[k]);
    }
}

/* The scale that quotients use, into `exact`. */
LANE_INLINE void block_choose(const scale_state *state, scale_block *restrict block) {
    const vbits use_exact = v_splat_bits((word)0 - state->batch.scheme->exact_scale);
    for (int64_t k = 0; k < block_count(block); k++) {
        block->exact[k] = v_select(block->unheld[k] & use_exact, block->exact[k], block->stored[k]);
    }
}

/* Its reciprocal, in its place. */
LANE_INLINE void block_invert(const scale_state *state, scale_block *block) {
    const vbits use_exact = v_splat_bits((word)0 - state->batch.scheme->exact_scale);
    for (int64_t k = 0; state->nested && k < block_count(block); k++) {
        block->outer[k] = v_working(1 / block->outer[k], state->single);
    }
    for (int64_t k = 0; k < block_count(block); k++) {
        vreal numerator = v_splat(1), scale = block->exact[k];
        if (state->nested) {
            numerator = v_select(block->unheld[k] & use_exact, numerator, block->outer[k]);
            scale = v_select(block->unheld[k] & use_exact, scale, block->inner[k]);
        }
        block->exact[k] = scale_reciprocal(numerator, scale, state->single);
    }
}

LANE_INLINE void block_zero_points(const scale_state *state, scale_block *block) {
    for (int64_t k = 0; k < block_count(block); k++) {
        const vreal magnitude = block->magnitude[k];
        const vreal found =
            scale_zero_point(&state->levels, block->below[k], block->exact[k], state->single);
        const vreal level = v_select(V_MASK(magnitude <= DBL_MAX) & V_MASK(magnitude != 0), found,
                                     state->levels.lowest);
        block->codes[k] = integer_code(&state->levels, level);
        if (state->batch.scaling.zero_point) {
            save_reals(&state->batch, state->batch.scaling.zero_point,
                       block_first(block) + k * LANES, level);
        }
    }
    block_save_codes(block, &state->batch.scheme->cast.element, state->batch.zero_codes);
}

/* The largest scale under which no code's value leaves the dtype, half of which is left to an
 * offset. */
LANE_INLINE vreal largest_ordinary(const scale_state *state) {
    const rdl_element *element = &state->batch.scheme->cast.element;
    const double step = element->kind == RDL_ELEMENT_INTEGER ? element->min_positive : 0;
    const double reach = state->zero_points ? element->max - element->min : element->reach + step;
    const double share = rdl_rule_has(state->batch.scheme->scale, RDL_RULE_OFFSETS) ? 0.5 : 1;
    const double largest = rdl_dtype_max(state->batch.dtype) * share / reach * (1 - 0x1p-20);
    return v_min(v_splat(FLT_MAX), v_splat(largest));
}

/* The lanes of the vector at `index` that are groups, not padding. */
LANE_INLINE vbits inside_batch(const rdl_scale_batch *batch, int64_t index) {
    return v_less_bits(v_lane_index(), v_splat_bits((word)(batch->count - index)));
}

/* Returns the lanes whose scale is not ordinary. */
LANE_INLINE vbits block_save(const scale_state *state, const scale_block *block) {
    const rdl_scaling out = state->batch.scaling;
    const vreal largest = largest_ordinary(state);
    const rdl_element *element = &state->batch.scheme->cast.element;
    const bool marks_zeros = element->codebook && !element->has_zero;
    const vreal of_zeros = marks_zeros ? v_nan() : v_splat(1);
    vbits unusual = v_splat_bits(0);
    for (int64_t k = 0, i = block_first(block); k < block_count(block); k++, i += LANES) {
        const vbits zeros = V_MASK(block->magnitude[k] == 0);
        const vbits finite = V_MASK(block->magnitude[k] <= DBL_MAX);
        const vreal stored = v_select(finite, block->stored[k], v_nan());
        if (out.scale) save_reals(&state->batch, out.scale, i, stored);
        if (out.divisor) {
            save_reals(&state->batch, out.divisor, i,
                       v_select(zeros, of_zeros, v_select(finite, block->exact[k], v_nan())));
        }
        const vbits small =
            v_select_bits(zeros, v_is_nan(of_zeros), V_MASK(v_abs(stored) < FLT_MIN));
        unusual |= (~V_MASK(v_abs(stored) <= largest) | small) & inside_batch(&state->batch, i);
    }
    return unusual;
}

LANE_INLINE bool compute_scales(scale_state *restrict state) {
    const rdl_scale_batch *batch = &state->batch;
    scale_block block;
    vbits unusual = v_splat_bits(0);
    for (int64_t first = 0; block_open(state, &block, first);
         first += block_count(&block) * LANES) {
        block_raw(state, &block);
        if (state->nested) {
            block_hold(state, &block, true);
        } else {
            block_hold(state, &block, false);
        }
        block_round(state, &block);
        block_save_codes(&block, &state->cast.element, batch->codes);
        block_choose(state, &block);
        if (state->zero_points) block_zero_points(state, &block);
        if (batch->scheme->reciprocal) block_invert(state, &block);
        unusual |= block_save(state, &block);
    }
    return !v_any(unusual);
}

LANE_INLINE void raw_scales(scale_state *restrict state, double *restrict out) {
    scale_block block;
    const bool with_sign = rdl_outer_scale_is_signed(state->batch.scheme);
    state->nested = false; /* The outer scales are yet to come. */
    for (int64_t first = 0; block_open(state, &block, first);
         first += block_count(&block) * LANES) {
        block_raw(state, &block);
        for (int64_t k = 0; k < block_count(&block); k++) {
            v_store(out + block_first(&block) + k * LANES,
                    scale_for_outer(block.exact[k], block.magnitude[k], with_sign));
        }
    }
}

LANE_INLINE vbits load_code(const void *codes, int64_t index, const rdl_element *element) {
    const int size = rdl_code_size(element->bits);
    return v_load_narrow((const char *)codes + index * size, size);
}

/* The codes of the vector at `index`, before any outer scale. */
LANE_INLINE vreal decode_inner(const scale_state *state, int64_t index) {
    const rdl_element *format = &state->cast.element;
    const vbits code = load_code(state->batch.codes, index, format);
    return format->codebook ? codebook_decode(format->codebook, code, false)
                            : cast_decode(&state->format, format->kind, code, v_splat(0));
}

LANE_INLINE void decode_zero_points(const scale_state *state) {
    const rdl_scale_batch *batch = &state->batch;
    if (!state->zero_points || !batch->scaling.zero_point) return;
    for (int64_t i = 0; i < (ONE_GROUP ? 1 : batch->count); i += LANES) {
        const vbits code = load_code(batch->zero_codes, i, &batch->scheme->cast.element);
        save_reals(batch, batch->scaling.zero_point, i, integer_decode(&state->levels, code));
    }
}

LANE_INLINE bool decode_scales(scale_state *restrict state) {
    scale_block block;
    const rdl_scale_batch *batch = &state->batch;
    const vreal largest = largest_ordinary(state);
    vbits unusual = v_splat_bits(0);
    for (int64_t first = 0; block_open(state, &block, first);
         first += block_count(&block) * LANES) {
        for (int64_t k = 0, i = block_first(&block); k < block_count(&block); k++, i += LANES) {
            vreal scale = decode_inner(state, i);
            if (state->nested) scale = scale_times_outer(scale, block.outer[k]);
            save_reals(batch, batch->scaling.scale, i, v_canonical(scale));
            unusual |= ~V_MASK(v_abs(scale) <= largest) & inside_batch(batch, i);
        }
    }
    decode_zero_points(state);
    return !v_any(unusual);
}

#endif

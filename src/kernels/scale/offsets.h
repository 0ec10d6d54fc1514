/* Computing, encoding and decoding offsets, one group a lane. Needs 64-bit lanes. */
#ifndef RDL_KERNELS_SCALE_OFFSETS_H
#define RDL_KERNELS_SCALE_OFFSETS_H

#include "kernels/scale/scale.h"

typedef struct offset_state {
    cast_constants format;
    rdl_cast cast;     /* Of the offset's format. */
    vreal largest;     /* Of ordinary offsets. */
    vreal least, most; /* What an offset is held within. */
    bool nested;
} offset_state;

LANE_INLINE void offset_state_prepare(offset_state *state, const rdl_scale_batch *batch) {
    state->cast = batch->scheme->offset_format->cast;
    state->cast.overflow = RDL_OVERFLOW_SATURATE;
    cast_prepare(&state->format, &state->cast, true);
    state->largest = v_splat(rdl_dtype_max(batch->dtype) / 2);
    state->nested = rdl_offset_is_nested(batch->scheme);
    state->least = state->format.min;
    state->most = state->format.max;
    if (!state->nested) return;
    state->least = v_splat(state->cast.element.is_signed ? -FLT_MAX : 0);
    state->most = v_splat(FLT_MAX);
}

LANE_INLINE group_range load_range(const rdl_scale_batch *batch, int64_t index) {
    return (group_range){load_reals(batch, batch->extremes.above, index),
                         load_reals(batch, batch->extremes.below, index)};
}

LANE_INLINE cast_result offset_round(const offset_state *state, rdl_rounding mode, vreal offset) {
    cast_recipe recipe = cast_recipe_of(&state->cast);
    recipe.rounding = mode;
    return cast_round(&state->format, recipe, offset, offset, v_splat(0), v_splat_bits(0));
}

/* Returns the lanes whose offset is not ordinary. */
LANE_INLINE vbits offset_save(const offset_state *state, const rdl_scale_batch *batch,
                              int64_t index, vreal addend, vreal offset) {
    if (batch->scaling.addend) save_reals(batch, batch->scaling.addend, index, addend);
    if (batch->scaling.offset) save_reals(batch, batch->scaling.offset, index, offset);
    return ~V_MASK(v_abs(offset) <= state->largest) & inside_batch(batch, index);
}

LANE_INLINE void offset_save_codes(const offset_state *state, const rdl_scale_batch *batch,
                                   int64_t first, vbits codes[UNROLL]) {
    const int size = rdl_code_size(state->cast.element.bits);
    v_store_narrow((char *)batch->offset_codes + first * size, codes, size, false);
}

LANE_INLINE bool compute_offsets(const offset_state *state, const rdl_scale_batch *batch) {
    const bool single = batch->dtype != RDL_FLOAT64;
    vbits unusual = v_splat_bits(0);
    for (int64_t first = 0; first < batch->count; first += CHUNK) {
        vbits codes[UNROLL] = {0};
        for (int64_t k = 0, i = first; k < UNROLL && i < batch->count; k++, i += LANES) {
            const group_range group = load_range(batch, i);
            vreal exact = range_offset(group, state->least, state->most), outer = v_splat(1);
            if (state->nested) {
                outer = load_outer(&batch->outer_offsets, i);
                exact = v_keep(V_MASK(outer != 0), v_round_single(exact / outer));
            }
            const cast_result inner = offset_round(state, state->cast.rounding, exact);
            vreal stored = inner.value;
            /* Such codes are coarse, so the scale is fitted to what they leave. */
            if (state->nested) exact = stored = scale_times_outer(inner.value, outer);
            codes[k] = inner.finite_code;
            save_reals(batch, batch->extremes.above, i, range_highest(group, exact, single));
            unusual |=
                offset_save(state, batch, i, batch->scheme->exact_scale ? exact : stored, stored);
        }
        offset_save_codes(state, batch, first, codes);
    }
    return !v_any(unusual);
}

LANE_INLINE bool decode_offsets(const offset_state *state, const rdl_scale_batch *batch) {
    const rdl_element *format = &state->cast.element;
    vbits unusual = v_splat_bits(0);
    for (int64_t i = 0; i < batch->count; i += LANES) {
        const vbits code = load_code(batch->offset_codes, i, format);
        vreal offset = cast_decode(&state->format, format->kind, code, v_splat(0));
        if (state->nested) offset = scale_times_outer(offset, load_outer(&batch->outer_offsets, i));
        offset = v_canonical(offset);
        unusual |= offset_save(state, batch, i, offset, offset);
    }
    return !v_any(unusual);
}

LANE_INLINE void encode_offsets(const offset_state *state, const rdl_scale_batch *batch) {
    const rdl_element *format = &state->cast.element;
    const word mask = UINT32_MAX >> (32 - format->bits);
    for (int64_t first = 0; first < batch->count; first += CHUNK) {
        vbits codes[UNROLL] = {0};
        for (int64_t k = 0, i = first; k < UNROLL && i < batch->count; k++, i += LANES) {
            vreal offset = load_reals(batch, batch->scaling.offset, i);
            if (state->nested)
                offset = scale_over_outer(offset, load_outer(&batch->outer_offsets, i), v_splat(0));
            const cast_result rounded = offset_round(state, RDL_ROUND_NEAREST, offset);
            codes[k] = cast_code(&state->format, format->kind, rounded) & mask;
        }
        offset_save_codes(state, batch, first, codes);
    }
}

#endif

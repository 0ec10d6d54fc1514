/* The scale kernels of a backend. */
#ifndef RDL_KERNELS_SCALE_BATCHES_H
#define RDL_KERNELS_SCALE_BATCHES_H

#include "kernels/scale/offsets.h"
#include "kernels/scale/scale.h"

static bool kernel_compute_scales(const rdl_scale_batch *batch) {
    scale_state state;
    scale_state_prepare(&state, batch);
    return compute_scales(&state);
}

static void kernel_raw_scales(const rdl_scale_batch *batch, double *restrict out) {
    scale_state state;
    scale_state_prepare(&state, batch);
    raw_scales(&state, out);
}

static bool kernel_decode_scales(const rdl_scale_batch *batch) {
    scale_state state;
    scale_state_prepare(&state, batch);
    return decode_scales(&state);
}

/* A scale of zero stands for a group of zeros, and one that is not finite for such a group. */
static void kernel_given_scales(const rdl_scale_batch *batch) {
    scale_state state;
    scale_block block;
    scale_state_prepare(&state, batch);
    for (int64_t first = 0; block_open(&state, &block, first); first += block.count * LANES) {
        for (int64_t k = 0; k < block.count; k++) {
            vreal scale = block.inner[k] = decode_inner(&state, first + k * LANES);
            if (state.nested) scale = scale_times_outer(scale, block.outer[k]);
            block.exact[k] = block.stored[k] = scale;
            block.magnitude[k] = v_abs(scale);
            block.unheld[k] = v_splat_bits(0);
        }
        if (batch->scheme->reciprocal) block_invert(&state, &block);
        (void)block_save(&state, &block);
    }
    decode_zero_points(&state);
}

static void kernel_encode_scales(const rdl_scale_batch *batch) {
    scale_state state;
    scale_block block;
    scale_state_prepare(&state, batch);
    cast_recipe recipe = cast_recipe_of(&state.cast);
    recipe.rounding = RDL_ROUND_NEAREST;
    const rdl_codebook *book = state.cast.element.codebook;
    const word mask = UINT32_MAX >> (32 - state.cast.element.bits);
    for (int64_t first = 0; block_open(&state, &block, first); first += block.count * LANES) {
        for (int64_t k = 0; k < block.count; k++) {
            vreal scale = load_reals(batch, batch->scaling.scale, first + k * LANES);
            if (state.nested) scale = scale_over_outer(scale, block.outer[k], state.rule.of_zeros);
            block.stored[k] = scale;
        }
        if (book) block_round_to_codebook(book, RDL_ROW_NEAREST_CUTS, &block);
        for (int64_t k = 0; !book && k < block.count; k++) {
            const vreal scale = block.stored[k];
            const cast_result rounded =
                cast_round(&state.format, recipe, scale, scale, v_splat(0), v_splat_bits(0));
            block.codes[k] = cast_code(&state.format, recipe.kind, rounded) & mask;
        }
        block_save_codes(&block, &state.cast.element, batch->codes);
    }
}

static bool kernel_compute_offsets(const rdl_scale_batch *batch) {
    offset_state state;
    offset_state_prepare(&state, batch);
    return compute_offsets(&state, batch);
}

static void kernel_raw_offsets(const rdl_scale_batch *batch, double *restrict out) {
    offset_state state;
    offset_state_prepare(&state, batch);
    for (int64_t i = 0; i < batch->count; i += LANES)
        v_store(out + i, range_offset(load_range(batch, i), state.least, state.most));
}

static bool kernel_decode_offsets(const rdl_scale_batch *batch) {
    offset_state state;
    offset_state_prepare(&state, batch);
    return decode_offsets(&state, batch);
}

static void kernel_encode_offsets(const rdl_scale_batch *batch) {
    offset_state state;
    offset_state_prepare(&state, batch);
    encode_offsets(&state, batch);
}

#endif

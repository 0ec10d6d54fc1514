/* A thread's unit of values, through the stages that the processor's loops use. lanes.cuh includes
 * this once for each width. */
#include "kernels/cast/chunk.h"

static_assert(RDL_CUDA_UNIT == 2 * CHUNK, "a unit is two chunks");

/* With FINE, each value has its own scaling; else they share the first. */
template <bool FINE> struct unit_scaling {
    enum { SIZE = FINE ? RDL_CUDA_UNIT : 1 };
    real divisor[SIZE], scale[SIZE], zero_point[SIZE], addend[SIZE], offset[SIZE];
};

struct unit {
    real values[RDL_CUDA_UNIT];
    uint32_t codes[RDL_CUDA_UNIT], random[RDL_CUDA_UNIT];
};

/* What rdl_cuda_prepare_span32() or rdl_cuda_prepare_span64() made. */
struct cast_view {
    const rdl_scheme *scheme;
    const rdl_cuda_constants *constants;
    unsigned flags;
};

template <bool FINE>
DEVICE void cast_unit_by(span_state state, span_action action, cast_recipe recipe,
                         unit_scaling<FINE> &scaling, unit &u) {
    state.scaling.divisor = scaling.divisor;
    state.scaling.scale = scaling.scale;
    state.scaling.zero_point = scaling.zero_point;
    state.scaling.addend = scaling.addend;
    state.scaling.offset = scaling.offset;
    state.scaling.shift = FINE ? 0 : RDL_ONE_SCALE;
    state.flags &= ~(unsigned)(FINE_SCALES | STREAM | POWER_OF_TWO);
    if (FINE) state.flags |= FINE_SCALES;
    state.random = u.random;
    const bool book = recipe.kind == RDL_ELEMENT_CODEBOOK;
    UNROLLED for (int place = 0; place < RDL_CUDA_UNIT; place += CHUNK) {
        char *values = (char *)(u.values + place);
        uint8_t bytes[CHUNK];
        char *codes = book ? (char *)bytes : (char *)(u.codes + place);
        if (action == SPAN_DECODE) {
            UNROLLED for (int k = 0; k < CHUNK; k++) bytes[k] = (uint8_t)u.codes[place + k];
            if (book) decode_codebook_chunk(&state, recipe, codes, values, place);
            if (!book) decode_chunk(&state, recipe, codes, values, place);
            continue;
        }
        cast_chunk(&state, action, recipe, values, action == SPAN_ROUND ? values : codes, place);
        if (action == SPAN_ROUND || !book) continue;
        UNROLLED for (int k = 0; k < CHUNK; k++) u.codes[place + k] = bytes[k];
    }
}

/* Values to values or to codes, or codes to values. A clip mask comes back as codes. */
template <bool FINE>
DEVICE void cast_unit(cast_view view, span_action action, unit_scaling<FINE> &scaling, unit &u) {
    const rdl_cast *cast = &view.scheme->cast;
    span_constants constants = *(const span_constants *)(const void *)view.constants;
    constants.cast.cast = cast;
    constants.cast.floats.element = &cast->element;
    span_state state = {};
    state.constants = &constants;
    state.codebook = cast->element.codebook;
    state.flags = view.flags;
    state.dtype = LANE_BITS == 32 ? RDL_FLOAT32 : RDL_FLOAT64;
    state.source_size = state.target_size = sizeof(uint32_t);

    /* Each branch makes some of the recipe constant. */
    cast_recipe recipe = cast_recipe_of(cast);
    const bool common = LANE_BITS == 32 && action != SPAN_CLIPS && !FINE;
    if (recipe.kind == RDL_ELEMENT_INTEGER) {
        recipe.kind = RDL_ELEMENT_INTEGER;
        cast_unit_by(state, action, recipe, scaling, u);
    } else if (recipe.kind == RDL_ELEMENT_CODEBOOK) {
        recipe.kind = RDL_ELEMENT_CODEBOOK;
        recipe.plain = state.codebook->small;
        cast_unit_by(state, action, recipe, scaling, u);
    } else if (common && cast->rounding == RDL_ROUND_NEAREST && cast_is_plain(cast) &&
               recipe.overflow == RDL_OVERFLOW_SATURATE) {
        cast_unit_by(
            state, action,
            cast_plain_recipe(RDL_ELEMENT_FLOAT, RDL_ROUND_NEAREST, RDL_OVERFLOW_SATURATE, false),
            scaling, u);
    } else {
        recipe.kind = RDL_ELEMENT_FLOAT;
        cast_unit_by(state, action, recipe, scaling, u);
    }
}

/* `count` values from `index`, and zeros after them. */
DEVICE void load_unit(const char *tensor, rdl_dtype dtype, int64_t index, int count, unit &u) {
    const int size = dtype == RDL_FLOAT32 ? 4 : 2;
    const char *source = tensor + index * size;
    uint32_t words[RDL_CUDA_UNIT] = {};
    if (count == RDL_CUDA_UNIT && (uintptr_t)source % 16 == 0) {
        const uint4 low = *(const uint4 *)source;
        const uint4 high = size == 4 ? *(const uint4 *)(source + 16) : low;
        const uint32_t given[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            words[i] = size == 4 ? given[i] : given[i / 2] >> (i % 2 * 16);
        }
    } else {
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            if (i < count)
                words[i] =
                    size == 4 ? ((const uint32_t *)source)[i] : ((const uint16_t *)source)[i];
        }
    }
    if (dtype == RDL_FLOAT32) {
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) u.values[i] =
            load_values((const char *)&words[i], 0, RDL_FLOAT32);
    } else if (dtype == RDL_BFLOAT16) {
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) u.values[i] =
            load_values((const char *)&words[i], 0, RDL_BFLOAT16);
    } else {
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) u.values[i] =
            load_values((const char *)&words[i], 0, RDL_FLOAT16);
    }
}

DEVICE void store_unit(char *tensor, rdl_dtype dtype, int64_t index, int count, const unit &u) {
    const int size = dtype == RDL_FLOAT32 ? 4 : 2;
    char *target = tensor + index * size;
    uint32_t words[RDL_CUDA_UNIT] = {};
    UNROLLED for (int place = 0; place < RDL_CUDA_UNIT; place += CHUNK) {
        if (dtype == RDL_FLOAT32)
            store_chunk((char *)(words + place), u.values + place, RDL_FLOAT32, false);
        if (dtype == RDL_BFLOAT16)
            store_chunk((char *)(words + place / 2), u.values + place, RDL_BFLOAT16, false);
        if (dtype == RDL_FLOAT16)
            store_chunk((char *)(words + place / 2), u.values + place, RDL_FLOAT16, false);
    }
    /* PTX does not say which NaN a conversion to float32 gives. */
    UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
        if (LANE_BITS == 64 && dtype == RDL_FLOAT32 && v_is_nan(u.values[i])) words[i] = 0x7FC00000;
    }
    if (count == RDL_CUDA_UNIT && (uintptr_t)target % 16 == 0) {
        *(uint4 *)target = uint4{words[0], words[1], words[2], words[3]};
        if (size == 4) *(uint4 *)(target + 16) = uint4{words[4], words[5], words[6], words[7]};
        return;
    }
    UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
        if (i < count && size == 4) ((uint32_t *)target)[i] = words[i];
        if (i < count && size == 2)
            ((uint16_t *)target)[i] = (uint16_t)(words[i / 2] >> (i % 2 * 16));
    }
}

/* The values that storing them would leave. */
DEVICE void narrow_unit(rdl_dtype dtype, unit &u) {
    UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
        real &x = u.values[i];
        if (dtype == RDL_FLOAT32) x = v_working(x, true);
        if (dtype == RDL_BFLOAT16) x = widen_16_bits(bfloat16_bits(x), 7);
        if (dtype == RDL_FLOAT16) x = widen_16_bits(narrow_to_16_bits(x, 10), 10);
    }
}

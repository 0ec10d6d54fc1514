/* Shortcuts for encoding to short floats and back, which is most of an optimizer's step.
 * Each looks out for what it cannot do, and then leaves the whole span to the general loop. */
#ifndef RDL_KERNELS_CAST_SHORT_FLOAT_H
#define RDL_KERNELS_CAST_SHORT_FLOAT_H

#include "kernels/cast/cast.h"
#include "math/short_float.h"

static short_shape shortcut_for(const rdl_span *span, span_action action) {
    const rdl_scheme *scheme = span->scheme;
    const short_shape shape = short_shape_of(&scheme->cast.element);
    const bool any_form = action == SPAN_ENCODE && shape != SHORT_BFLOAT16;
    if (span->count % CHUNK != 0 || (!any_form && (span->dtype != RDL_FLOAT32 || span->stream)))
        return SHORT_NONE;
    if (shape == SHORT_BFLOAT16) return scheme->scale == RDL_SCALE_NONE ? shape : SHORT_NONE;
    const bool scaled = rdl_scale_is_computed(scheme) && span->scaling.ordinary &&
                        !span->subnormals &&
                        (any_form || INT64_C(1) << span->scaling.shift >= CHUNK);
    return scaled ? shape : SHORT_NONE;
}

LANE_INLINE vbits short_random(const uint32_t *random, int kept, int64_t index) {
    return kept ? v_load_bits(random + index) : v_splat_bits(0);
}

LANE_INLINE bool encode_bytes(rdl_span span, short_shape shape, int kept) {
    const short_constants c = short_prepare(&span.scheme->cast.element, kept);
    const span_state state = {.flags = span_flags(&span, SPAN_ENCODE) & ~(unsigned)SUBNORMALS,
                              .scaling = span.scaling,
                              .lookahead = span.lookahead};
    const int64_t size = rdl_dtype_size(span.dtype);
    vbits signs = v_splat_bits(0);
    for (int64_t i = 0; i < span.count; i += CHUNK) {
        const char *source = (const char *)span.source + size * i;
        vreal x[UNROLL];
        vbits codes[UNROLL];
        prefetch_chunk(&state, source);
        load_chunk(x, source, 0, span.dtype);
        take_quotients(x, &state, i);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            signs |= v_bits(x[k]);
            codes[k] =
                short_encode(&c, shape, kept, x[k], short_random(span.random, kept, i + k * LANES));
        }
        v_store_narrow((char *)span.target + i, codes, 1, state.flags & STREAM);
    }
    return shape == SHORT_SIGNED || !v_any(v_less_bits(signs, v_splat_bits(0)));
}

LANE_INLINE bool encode_bfloat16(rdl_span span, int kept) {
    const rdl_element *element = &span.scheme->cast.element;
    const vbits least = v_bits(v_constant(span.keep_positive ? element->min_positive : 0));
    vbits largest = v_splat_bits(0);
    for (int64_t i = 0; i < span.count; i += CHUNK) {
        vreal x[UNROLL];
        vbits codes[UNROLL];
        prefetch((const char *)span.source + 4 * i, span.lookahead, sizeof x);
        load_chunk_of(x, span.source, i, RDL_FLOAT32);
        UNROLLED for (int64_t k = 0; k < UNROLL; k++) {
            largest = v_max_bits(largest, v_bits(v_abs(x[k])));
            const vbits floor = least & v_less_bits(v_splat_bits(0), v_bits(x[k]));
            const vreal raised =
                v_real(v_max_bits(v_bits(x[k]), floor | (v_bits(x[k]) & SIGN_BIT)));
            codes[k] =
                kept ? short_encode_bfloat16(raised, short_random(span.random, kept, i + k * LANES))
                     : bfloat16_bits(raised);
        }
        v_store_narrow((char *)span.target + 2 * i, codes, 2, false);
    }
    return !v_any(v_less_bits(v_bits(v_constant(element->max)), largest));
}

LANE_INLINE bool encode_short(const rdl_span *span, short_shape shape, int kept) {
    if (shape == SHORT_BFLOAT16) return encode_bfloat16(*span, kept);
    if (span->scheme->cast.overflow != RDL_OVERFLOW_SATURATE) return false;
    if (shape == SHORT_UNSIGNED) return encode_bytes(*span, SHORT_UNSIGNED, kept);
    return !span->keep_positive && encode_bytes(*span, SHORT_SIGNED, kept);
}

static void kernel_encode_or_shortcut(const rdl_span *span) {
    const rdl_cast *cast = &span->scheme->cast;
    const short_shape shape = shortcut_for(span, SPAN_ENCODE);
    if (shape != SHORT_NONE) {
        if (cast->random_bits == SHORT_RANDOM_BITS && encode_short(span, shape, SHORT_RANDOM_BITS))
            return;
        if (cast->rounding == RDL_ROUND_NEAREST && encode_short(span, shape, 0)) return;
    }
    kernel_encode(span);
}

LANE_INLINE bool decode_short(rdl_span span, short_shape shape) {
    const rdl_element *element = &span.scheme->cast.element;
    const short_constants c = short_prepare(element, 0);
    const int size = shape == SHORT_BFLOAT16 ? 2 : 1;
    vbits largest = v_splat_bits(0);
    for (int64_t i = 0; i < span.count; i += CHUNK) {
        const char *source = (const char *)span.source + size * i;
        vreal x[UNROLL];
        vbits codes[UNROLL];
        prefetch(source, span.lookahead, (int64_t)size * CHUNK);
        load_codes(codes, source, size);
        UNROLLED for (int k = 0; k < UNROLL; k++) {
            if (shape == SHORT_BFLOAT16) {
                largest = v_max_bits(largest, codes[k] & c.magnitude_mask);
                x[k] = v_real(codes[k] << 16);
            } else {
                largest = v_max_bits(largest, short_magnitude(&c, shape, codes[k]));
                x[k] = short_decode(&c, shape, codes[k]) *
                       ((const real *)span.scaling.scale)[i >> span.scaling.shift];
            }
        }
        store_reals((char *)span.target + 4 * i, x, false);
    }
    return !v_any(v_less_bits(v_splat_bits(element->max_code), largest));
}

static void kernel_decode_or_shortcut(const rdl_span *span) {
    const short_shape shape = shortcut_for(span, SPAN_DECODE);
    if (shape == SHORT_SIGNED && decode_short(*span, SHORT_SIGNED)) return;
    if (shape == SHORT_UNSIGNED && decode_short(*span, SHORT_UNSIGNED)) return;
    if (shape == SHORT_BFLOAT16 && decode_short(*span, SHORT_BFLOAT16)) return;
    kernel_decode(span);
}

#endif

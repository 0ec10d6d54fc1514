/* Saturating floats of 8 bits or fewer, and bfloat16, rounded by adding to their bits. The results
 * are those of math/float_element.h in half the operations. Needs 32-bit lanes. */
#ifndef RDL_MATH_SHORT_FLOAT_H
#define RDL_MATH_SHORT_FLOAT_H

#include "format/element.h"
#include "math/common.h"

/* A stochastic rounding first keeps this many bits below the step. */
enum { SHORT_RANDOM_BITS = 16 };

typedef enum short_shape {
    SHORT_NONE,
    SHORT_SIGNED,   /* With subnormals and two zeros. */
    SHORT_UNSIGNED, /* With neither. */
    SHORT_BFLOAT16,
} short_shape;

typedef struct short_constants {
    vreal min_normal, max;
    vreal lift; /* Times a binade, a number whose last place is the last bit that is kept. */
    vbits man_shift, sign_shift, sign_code, magnitude_mask;
    vbits code_offset, origin;
} short_constants;

LANE_INLINE short_shape short_shape_of(const rdl_element *element) {
    if (element->kind != RDL_ELEMENT_FLOAT || element->man == 0) return SHORT_NONE;
    if (element->type == RDL_TYPE_BFLOAT16) return SHORT_BFLOAT16;
    if (element->bits > 8 || element->man + SHORT_RANDOM_BITS >= REAL_MAN ||
        element->min_normal < 0x1p-100 || element->max > 0x1p100)
        return SHORT_NONE;
    if (element->specials == RDL_SPECIALS_FNU) return SHORT_UNSIGNED;
    return element->subnormals && element->has_negative_zero ? SHORT_SIGNED : SHORT_NONE;
}

/* `kept` is SHORT_RANDOM_BITS, or 0 to round to nearest. */
LANE_INLINE short_constants short_prepare(const rdl_element *element, int kept) {
    const int dropped = REAL_MAN - element->man, lifted = dropped - kept;
    short_constants c = {.min_normal = v_constant(element->min_normal),
                         .max = v_constant(element->max),
                         .lift = v_constant(power_of_two(lifted)),
                         .man_shift = v_splat_bits((word)dropped),
                         .sign_shift = v_splat_bits((word)(LANE_BITS - element->bits)),
                         .sign_code =
                             v_splat_bits((word)element->is_signed << (element->bits - 1))};
    c.magnitude_mask = ~c.sign_code;
    c.origin = v_bits(c.min_normal) - (element->is_signed ? EXPONENT_ONE : 0);
    c.code_offset =
        ((c.origin + EXPONENT_ONE) >> c.man_shift) + ((word)lifted << (REAL_MAN - kept));
    return c;
}

/* `x` is not NaN, and under SHORT_UNSIGNED not negative. `random` is 0 if `kept` is. */
LANE_INLINE vbits short_encode(const short_constants *c, short_shape shape, int kept, vreal x,
                               vbits random) {
    const bool is_signed = shape == SHORT_SIGNED;
    const vreal magnitude = v_min(c->max, is_signed ? v_abs(x) : v_max(c->min_normal, x));
    vbits binade = v_bits(magnitude) & EXPONENT_BITS;
    if (is_signed) binade = v_max_bits(v_bits(c->min_normal), binade);
    const vbits steps = v_bits(v_exact_mul_add(v_real(binade), c->lift, magnitude)) - binade;
    const vbits code = ((steps + random) >> kept) + ((binade >> c->man_shift) - c->code_offset);
    return is_signed ? code | ((v_bits(x) >> c->sign_shift) & c->sign_code) : code;
}

/* The offset for short_encode_scaled() under a scale that is a power of two. `least` is that times
 * the element's least normal value, and is normal too. */
LANE_INLINE vbits short_scaled_offset(const short_constants *c, vreal least) {
    const vbits half = v_splat_bits(1) << (c->man_shift - (SHORT_RANDOM_BITS + 1));
    return half - (v_bits(least) - (v_bits(c->min_normal) - c->origin));
}

/* A stochastic short_encode() of `x` over that scale, on the bits of `x` itself. Its magnitude is
 * within the element's top binade, and under SHORT_SIGNED at least `least`. A tie in keeping 16
 * bits matters only if they and R then add up to a whole step, and there R's parity gives theirs.
 */
LANE_INLINE vbits short_encode_scaled(const short_constants *c, short_shape shape, vbits offset,
                                      vreal x, vbits random) {
    const vbits draw = (random << (c->man_shift - SHORT_RANDOM_BITS)) - (random & 1);
    const vbits sum = (v_bits(x) + offset) + draw;
    if (shape != SHORT_SIGNED) return v_max_bits(sum, v_splat_bits(0)) >> c->man_shift;
    return ((sum << (c->sign_shift - c->man_shift)) | (sum & SIGN_BIT)) >> c->sign_shift;
}

/* The value of a stochastic short_encode(), for SHORT_SIGNED. */
LANE_INLINE vreal short_round(const short_constants *c, vreal x, vbits random) {
    const vreal magnitude = v_min(c->max, v_abs(x));
    const vreal binade =
        v_real(v_max_bits(v_bits(c->min_normal), v_bits(magnitude) & EXPONENT_BITS));
    const vbits lifted = v_bits(v_exact_mul_add(binade, c->lift, magnitude)) + random;
    const vreal whole = v_real(lifted & ~(word)((1 << SHORT_RANDOM_BITS) - 1));
    return v_with_sign(v_exact_mul_add(-binade, c->lift, whole), x);
}

LANE_INLINE vbits short_magnitude(const short_constants *c, short_shape shape, vbits code) {
    return shape == SHORT_SIGNED ? code & c->magnitude_mask : code;
}

/* For codes that are not special. */
LANE_INLINE vreal short_decode(const short_constants *c, short_shape shape, vbits code) {
    const vbits magnitude = short_magnitude(c, shape, code);
    const vreal normal = v_real((magnitude << c->man_shift) + c->origin);
    if (shape != SHORT_SIGNED) return normal;
    /* Read as a subnormal, a code is smaller only if it is one. */
    const vreal subnormal = v_exact_mul_add(normal, v_splat(2), -c->min_normal);
    return v_real(v_bits(v_min(normal, subnormal)) | ((code ^ magnitude) << c->sign_shift));
}

/* A SHORT_SIGNED code's fields in the same places of a real. Times short_raw_factor(), that is its
 * value; a subnormal code gives a subnormal. */
LANE_INLINE vreal short_decode_raw(const short_constants *c, vbits code) {
    const vsigned spread =
        (vsigned)(code << c->sign_shift) >> (vsigned)(c->sign_shift - c->man_shift);
    return v_real((vbits)spread & (SIGN_BIT | ((c->sign_code - 1) << c->man_shift)));
}

LANE_INLINE double short_raw_factor(const rdl_element *element) {
    return element->min_normal / FLT_MIN;
}

/* `x` is within the range of bfloat16, which drops just as many bits as are drawn. */
LANE_INLINE vbits short_encode_bfloat16(vreal x, vbits random) {
    return (v_bits(x) + random) >> SHORT_RANDOM_BITS;
}

#endif

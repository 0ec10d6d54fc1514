/* One face for floats and integers: value to value, value to code, and code to value. */
#ifndef RDL_MATH_CAST_H
#define RDL_MATH_CAST_H

#include "math/float_element.h"
#include "math/integer_element.h"

/* The choices that shape the arithmetic. A loop that passes constants gets code without the
 * branches; one that passes cast_recipe_of() handles everything. */
typedef struct cast_recipe {
    rdl_element_kind kind;
    rdl_rounding rounding;
    rdl_overflow overflow; /* Unbounded also serves where nothing can overflow. */
    bool shifted;          /* Whether there may be zero points or offsets. */
    bool plain; /* Neither a sparse float, nor clamp=false, nor a mode that sees tiny values.
                 * Of a codebook: a small one. */
} cast_recipe;

typedef struct cast_constants {
    rounding_constants rounding;
    vreal tiny, min, max;
    const rdl_cast *cast;
    float_constants floats; /* Only the one for the element's kind is set. */
    integer_constants integers;
} cast_constants;

LANE_INLINE cast_recipe cast_recipe_of(const rdl_cast *cast) {
    const bool deep = cast->element.kind == RDL_ELEMENT_FLOAT && !float_is_shallow(&cast->element);
    return (cast_recipe){.kind = cast->element.kind,
                         .rounding = cast->rounding,
                         .overflow = deep ? RDL_OVERFLOW_INF : cast->overflow,
                         .shifted = true};
}

LANE_INLINE cast_recipe cast_plain_recipe(rdl_element_kind kind, rdl_rounding mode,
                                          rdl_overflow overflow, bool shifted) {
    return (cast_recipe){kind, mode, overflow, shifted, true};
}

LANE_INLINE bool cast_is_plain(const rdl_cast *cast) {
    if (rounding_sees_tiny(cast->rounding) || cast->overflow == RDL_OVERFLOW_UNBOUNDED)
        return false;
    return cast->element.kind == RDL_ELEMENT_INTEGER || float_is_plain(&cast->element);
}

LANE_INLINE void cast_prepare(cast_constants *c, const rdl_cast *cast, bool single) {
    c->cast = cast;
    c->min = v_constant(cast->element.min);
    c->max = v_constant(cast->element.max);
    c->rounding = rounding_prepare(cast, single);
    c->tiny = v_constant(cast->element.min_positive * 0x1p-4);
    if (cast->element.kind == RDL_ELEMENT_FLOAT) {
        float_prepare(&c->floats, cast);
    } else if (cast->element.kind == RDL_ELEMENT_INTEGER) {
        integer_prepare(&c->integers, &cast->element);
    }
}

/* A rounded value. The compiler drops the work for whichever fields a loop does not read. */
typedef struct cast_result {
    vreal value;
    vbits finite_code; /* Right if the value is finite. */
    float_point point;
} cast_result;

/* Rounds `x`, the quotient of `input`. */
LANE_INLINE cast_result cast_round(const cast_constants *c, cast_recipe recipe, vreal x,
                                   vreal input, vreal zero_point, vbits random) {
    if (!recipe.plain && rounding_sees_tiny(recipe.rounding)) {
        /* Measuring in steps must not underflow to zero. */
        x = v_at_least(x, c->tiny);
    }
    cast_result result = {0};
    if (recipe.kind == RDL_ELEMENT_FLOAT) {
        const bool clamped = recipe.overflow == RDL_OVERFLOW_SATURATE;
        result.point = float_round(&c->floats, &c->rounding, recipe.rounding, recipe.overflow,
                                   recipe.plain, x, input, random);
        result.value = float_value(&c->floats, result.point, clamped);
        result.finite_code = float_code(&c->floats, result.point);
        return result;
    }
    const vreal whole = integer_round(&c->integers, &c->rounding, recipe.rounding, recipe.overflow,
                                      x, input, zero_point, random);
    result.value = integer_value(&c->integers, whole);
    result.finite_code = integer_code(&c->integers, recipe.shifted ? whole + zero_point : whole);
    if (!recipe.plain && recipe.overflow == RDL_OVERFLOW_UNBOUNDED) {
        /* A value too large to count in steps is on the grid already. */
        result.value = v_select(v_is_infinite(whole), x, result.value);
    }
    return result;
}

/* The lanes that cast_round() would find outside the range. */
LANE_INLINE vbits cast_clips(const cast_constants *c, cast_recipe recipe, vreal x, vreal input,
                             vreal zero_point, vbits random) {
    const rdl_overflow overflow = c->cast->overflow;
    const rdl_element *element = &c->cast->element;
    if (overflow == RDL_OVERFLOW_UNBOUNDED) return v_splat_bits(0);
    recipe.overflow = RDL_OVERFLOW_UNBOUNDED;
    const vreal rounded = cast_round(c, recipe, x, input, zero_point, random).value;
    const vreal max = c->max - zero_point, min = c->min - zero_point;
    /* Without a bound an infinity does not survive as a float; a negative one may be NaN anyway. */
    const bool holds_negatives = element->is_signed || recipe.kind == RDL_ELEMENT_INTEGER;
    const vbits infinite = V_MASK((holds_negatives ? v_abs(x) : x) == (real)INFINITY);
    const vbits outside = V_MASK(rounded > max) | V_MASK(rounded < min) | infinite;
    const bool infinity_ends = overflow == RDL_OVERFLOW_SATURATE || overflow == RDL_OVERFLOW_WRAP;
    return infinity_ends ? outside : outside & ~v_is_infinite(input);
}

/* The code of a result that is finite, or special in a way that the element can hold. */
LANE_INLINE vbits cast_code(const cast_constants *c, rdl_element_kind kind, cast_result result) {
    if (kind == RDL_ELEMENT_INTEGER) return result.finite_code;
    return float_special_code(&c->floats, result.point, result.finite_code);
}

LANE_INLINE vreal cast_decode(const cast_constants *c, rdl_element_kind kind, vbits code,
                              vreal zero_point) {
    if (kind == RDL_ELEMENT_FLOAT) return float_decode(&c->floats, code);
    return integer_value(&c->integers, integer_decode(&c->integers, code) - zero_point);
}

#endif

"""Rounding, encoding and decoding of whole arrays. float64 holds every element's values exactly."""

import numpy as np

from .formats import Codebook, Float

quiet = np.errstate(all="ignore")


def floor_log2(x):
    return np.frexp(x)[1] - 1


def step_exponent(element, size):
    """log2 of the distance between the grid points around each magnitude."""
    if not isinstance(element, Float):
        return np.int32(-(element.fl or 0))
    lowest = element.signed - element.bias
    binade = np.where(size == 0, lowest - 1, floor_log2(size))
    below = lowest - (element.man if element.subnormals else 0)
    return np.where(binade < lowest, below, binade - element.man).astype(np.int32)


def _count_steps(recipe, t, random):
    """The rounded |t| as a whole number of steps, and log2 of the step."""
    element, size = recipe.element, np.abs(t)
    step = step_exponent(element, size)
    # Past these bounds only "some fraction" and "a multiple of 2^32" matter.
    steps = np.clip(np.ldexp(size, -step), (size > 0) * 2.0**-100, 2.0**100)
    lo = np.floor(steps)
    dropped = steps - lo

    def lo_is_odd():
        if isinstance(element, Float) and element.man == 0:
            return (lo > 0) & ((step + element.bias) & 1 == 1)
        return np.floor(lo / 2) * 2 != lo

    span = 2.0**recipe.random_bits
    goes_up = {
        "nearest": lambda: (dropped > 0.5) | ((dropped == 0.5) & lo_is_odd()),
        "nearest_away": lambda: dropped >= 0.5,
        "toward_zero": lambda: False,
        "up": lambda: t > 0,
        "down": lambda: t < 0,
        "odd": lambda: ~lo_is_odd(),
        "stochastic": lambda: np.rint(dropped * span) + random >= span,
    }[recipe.rounding]()
    return lo + (goes_up & (dropped > 0)), step


def _round_float(recipe, t, infinite, random):
    element, rule = recipe.element, recipe.overflow
    size = np.where(np.isfinite(t), np.ldexp(*_count_steps(recipe, t, random)), np.inf)
    inward = {"toward_zero": True, "odd": True, "up": t < 0, "down": t > 0}
    beyond = {"inf": np.inf, "nan": np.nan}.get(rule, element.max)
    size = np.where(
        size > element.max, np.where(inward.get(recipe.rounding, False), element.max, beyond), size
    )
    size[infinite] = np.inf if rule == "saturate_finite" else beyond
    if not element.signed:
        return np.where(t < 0, np.nan, np.maximum(size, element.least))
    value = np.copysign(size, t)
    return value if element.has_negative_zero else value + 0.0


def _round_integer(recipe, quotient, infinite, random, zero_point):
    element, t = recipe.element, quotient.astype(np.float64)
    if recipe.rounding == "offset_half_up":
        middle = 2.0 ** (element.bits - 1) * element.signed
        code = np.floor(quotient + quotient.dtype.type(middle + 0.5)).astype(np.float64) - middle
        code = np.where(np.abs(t) >= 2.0**100, np.copysign(2.0**100, t), code)
    else:
        code = np.copysign(_count_steps(recipe, t, random)[0], t)
    if not element.clamp:
        return np.where(np.abs(code) == 2.0**100, t, code * element.least) + 0.0
    if recipe.overflow == "wrap":
        modulus = 2.0**element.bits
        code = (np.fmod(code, modulus) + zero_point - element.min_code) % modulus + element.min_code
        code = np.where(infinite, t, code)
    else:
        code = code + zero_point
    value = np.clip(code, element.min_code, element.max_code) * element.least + 0.0
    return np.where(infinite, t, value) if recipe.overflow == "saturate_finite" else value


@quiet
def round_element(recipe, t, infinite=None, random=0, zero_point=0):
    """`round(t) + zero_point` after the overflow rule, as float64.

    `t` is a vector in the working precision. `infinite` marks the infinite *inputs*: a finite input
    may have an infinite quotient too.
    """
    infinite = np.isinf(t) if infinite is None else infinite
    if isinstance(recipe.element, Codebook):
        value = recipe.element.round(recipe, t, random)
    elif isinstance(recipe.element, Float):
        value = _round_float(recipe, t.astype(np.float64), infinite, random)
    else:
        value = _round_integer(recipe, t, infinite, random, zero_point)
    value[np.isnan(t)] = np.nan
    return value


def can_hold(element, value):
    """Which rounded values have a code."""
    return ~(
        (np.isnan(value) & (element.nan_code is None))
        | (np.isinf(value) & (element.inf_code is None))
    )


@quiet
def encode(element, value, t=-np.inf):
    """The codes of values that the element holds; those of a signed integer keep their sign.

    `t` is what was rounded, which chooses among a codebook's equal entries.
    """
    if isinstance(element, Codebook):
        return element.encode(value, t)
    if not isinstance(element, Float):
        return (value / element.least).astype(np.int64)
    size = np.abs(value)
    lowest = element.signed - element.bias
    binade = np.where(size == 0, lowest, np.maximum(floor_log2(size), lowest)).astype(np.int32)
    significand = np.ldexp(size, element.man - binade).astype(np.int64)
    code = ((binade.astype(np.int64) + element.bias - 1) << element.man) + significand
    code[np.isinf(value)] = element.inf_code or 0
    code += np.signbit(value) * element.sign_bit
    code[np.isnan(value)] = element.nan_code or 0
    return code


@quiet
def decode(element, code):
    """The value of any bit pattern."""
    code = np.asarray(code, np.int64) & (2**element.bits - 1)
    if isinstance(element, Codebook):
        return element.decode(code)
    if not isinstance(element, Float):
        negative = element.signed & (code >> (element.bits - 1) == 1)
        return (code - negative * 2**element.bits) * element.least
    rest = code & (element.sign_bit - 1)
    e, m = rest >> element.man, (rest & (2**element.man - 1)) / 2.0**element.man
    size = np.ldexp(1 + m, (e - element.bias).astype(np.int32))
    if element.signed:
        size = np.where(e == 0, np.ldexp(m * element.subnormals, 1 - element.bias), size)
    size = np.where(rest > element.max_code, np.nan, size)
    size = np.where(rest == element.inf_code, np.inf, size)
    value = np.where(code >= element.sign_bit, -size, size)
    if element.specials in ("fnuz", "p3109"):
        return np.where(code == element.sign_bit, np.nan, value + 0.0)
    return value

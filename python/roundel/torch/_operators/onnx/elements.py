"""Rounding to an element's grid, and its overflow rules."""

import math
from collections.abc import Callable

from roundel._scheme import Scheme
from roundel.torch._operators.onnx.codebooks import round_to_entry
from roundel.torch._operators.onnx.graph import Operand, Value, binade, is_even, is_infinite, where

# A float64 this large is a whole number and a multiple of 2^32.
_VAST = 2.0**100


def round_element(
    scheme: Scheme,
    t: Value,
    fl: Callable[[Value], Value],
    x: Value | None = None,
    zero_point: Operand = 0,
) -> Value:
    """`q - zero_point` for the quotient `t`. `x` is the input, if it can be infinite."""
    if scheme.kind == "float":
        return round_float(scheme, t, x)
    if scheme.kind == "codebook":
        return round_to_entry(scheme, t)
    if scheme.rounding == "offset_half_up":
        middle = 0.0 if scheme.kind == "uint" else 2.0 ** (scheme.bits - 1)
        code = fl(t + (middle + 0.5)).floor() - middle
    else:
        code = _round_to_whole(scheme, t)
    value = _confine(scheme, code, t, x, zero_point)
    return where(t.apply("IsNaN"), math.nan, where(value.equals(0), 0, value))


def round_float(scheme: Scheme, t: Value, x: Value | None) -> Value:
    size = abs(t).at_most(4 * scheme.max)
    if scheme.min > 0:
        size = size.at_least(scheme.min)
    step = _step(scheme, size)
    even = _has_even_exponent_field(scheme, step) if scheme._fields.man == 0 else None
    size = _count_steps(scheme.rounding, size, step, t, even) * step
    size = where(t.apply("IsNaN"), math.nan, _overflow_float(scheme, size, t, x))
    if scheme.min > 0:
        return where(t < 0, math.nan, size)
    negative = (t + 1 / t < 0) if scheme.has_negative_zero else (t < 0) & (size > 0)
    return size * where(negative, -1, 1)


def _step(scheme: Scheme, size: Value) -> Value:
    """The distance between the values of a float on either side of `size`."""
    signed = scheme.min < 0
    least_normal = 2.0 ** (signed - scheme._fields.bias)
    step = binade(size.at_least(least_normal)) * 2.0**-scheme._fields.man
    if scheme._fields.subnormals:
        return step
    return where(size < least_normal, least_normal, step)


def _has_even_exponent_field(scheme: Scheme, power: Value) -> Value:
    unbiased = power * 2.0**scheme._fields.bias
    # The margin makes the test for a perfect square independent of the accuracy of Sqrt.
    root = binade(unbiased.apply("Sqrt") * 1.25)
    return (root * root).equals(unbiased)


def _count_steps(
    mode: str, size: Value, step: Operand, t: Value, even: Value | None = None
) -> Value:
    """`size` rounded to a number of steps. With no mantissa, `even` is the parity of one step."""
    steps = (size / step).at_most(_VAST)
    if mode == "nearest" and even is None:
        return steps.apply("Round")
    lo = steps.floor()
    if mode == "toward_zero":
        return lo

    def lo_is_even() -> Value:
        return is_even(lo) if even is None else lo.equals(0) | even

    def inexact() -> Value:
        return (size > lo * step) & (lo < _VAST)  # `steps` itself may have underflowed.

    goes_up: dict[str, Callable[[], Value]] = {
        "nearest": lambda: steps - lo > where(lo_is_even(), 0.5, 0.5 - 2.0**-54),
        "nearest_away": lambda: steps - lo >= 0.5,
        "up": lambda: inexact() & (t > 0),
        "down": lambda: inexact() & (t < 0),
        "odd": lambda: inexact() & lo_is_even(),
    }
    return where(goes_up[mode](), lo + 1, lo)


def _overflow_float(scheme: Scheme, size: Value, t: Value, x: Value | None) -> Value:
    largest = scheme.max
    beyond = {"inf": math.inf, "nan": math.nan}.get(scheme.overflow, largest)
    finite: Operand = largest if scheme.rounding in ("toward_zero", "odd") else beyond
    if scheme.rounding in ("up", "down"):
        finite = where(t > 0 if scheme.rounding == "up" else t < 0, beyond, largest)
    size = where(size > largest, finite, size)
    infinite = math.inf if scheme.overflow == "saturate_finite" else beyond
    return size if x is None or infinite is finite else where(is_infinite(x), infinite, size)


def _round_to_whole(scheme: Scheme, t: Value) -> Value:
    return _count_steps(scheme.rounding, abs(t), scheme.min_positive, t) * where(t < 0, -1, 1)


def _confine(scheme: Scheme, code: Value, t: Value, x: Value | None, zero_point: Operand) -> Value:
    """The value of an integer or fixed-point code, after the overflow rule."""
    step = scheme.min_positive
    if math.isinf(scheme.max):
        return where(abs(code).equals(_VAST), t, code * step)
    lowest, highest = scheme.min / step, scheme.max / step
    if scheme.overflow == "wrap":
        span = 2.0**scheme.bits
        wrapped = _modulo(_modulo(code, span) + zero_point - lowest, span) + lowest
        code = wrapped if x is None else where(is_infinite(x), x, wrapped)
    else:
        code = code + zero_point
    value = (code.at_least(lowest).at_most(highest) - zero_point) * step
    if scheme.overflow == "saturate_finite" and x is not None:
        return where(is_infinite(x), x, value)
    return value


def _modulo(whole: Value, power: float) -> Value:
    return whole - (whole / power).floor() * power

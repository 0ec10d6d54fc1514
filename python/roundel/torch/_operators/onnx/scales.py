"""Computed scales: their rules, their storage and the outer level. Each is a column of groups."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roundel._scheme import Scheme
from roundel.torch._operators.onnx.elements import round_element
from roundel.torch._operators.onnx.graph import Value, binade, fl32, fl32_product, where
from roundel.torch._operators.onnx.groups import Groups, reshape, split

_FLOAT32 = Scheme("fp32")


class Scales(NamedTuple):
    zero: Value
    spoiled: Value
    """Marks the groups that are not finite, whose other fields mean nothing."""
    stored: Value
    divisor: Value
    """1 for a group of zeros, whose quotients are its values."""
    reciprocal: Value
    """Not yet held within the finite range."""


def compute_scales(scheme: Scheme, groups: Groups, fl: Callable[[Value], Value]) -> Scales:
    storage = scheme.scale_format
    assert storage is not None
    size = abs(groups.rows)
    largest = _row_max(where(size < math.inf, size, math.inf))
    zero, spoiled = largest.equals(0), largest.equals(math.inf)
    raw = where(zero | spoiled, 0, _raw_size(scheme, groups.rows, largest))
    sign = where(_first_largest(groups.rows) > 0, -1, 1) if scheme.scale == "signed_max" else None
    exact = fl32(raw)

    if storage.scale is None:
        stored, unchanged = _store(scheme, storage, exact, sign, zero)
        reciprocal = fl(1 / stored)
    else:
        sizes = where(zero | spoiled, 0, raw.at_least(2.0**-500).at_most(_FLOAT32.max))
        outer = _outer_scales(storage, sizes if sign is None else sizes * sign, groups.scale_shape)
        size, own = where(zero, 0, fl32(exact / abs(outer))), sign
        if storage.scale == "signed_max":
            own = where((largest > 0) & (outer < 0), -1, 1) * (1 if sign is None else sign)
        inner, unchanged = _store(scheme, storage, size, own, zero)
        stored = _combine(inner, outer)
        reciprocal = fl(fl(1 / outer) / inner)

    divisor = stored
    if scheme._fields.exact_scale:
        divisor = where(unchanged, exact if sign is None else exact * sign, stored)
        reciprocal = where(unchanged, fl(1 / divisor), reciprocal)
    return Scales(zero, spoiled, stored, where(zero, 1, divisor), where(zero, 1, reciprocal))


def zero_points(scheme: Scheme, rows: Value, divisor: Value, fl: Callable[[Value], Value]) -> Value:
    """`min - RNE(fl(lo / s))`, which cannot be below `min`."""
    return (fl(_reach(-rows) / divisor).apply("Round") + scheme.min).at_most(scheme.max)


class Offsets(NamedTuple):
    addend: Value
    stored: Value
    highest: Value
    """The highest value with its offset added; infinite in a group that is not finite."""


def compute_offsets(
    scheme: Scheme, groups: Groups, inside: Value, fl: Callable[[Value], Value], largest: float
) -> Offsets:
    """`inside` tells a group's values from its padding, and `largest` is the largest `fl` gives."""
    storage, rows = scheme.offset_format, groups.rows
    assert storage is not None
    finite = _row_max(where(abs(rows) < math.inf, 0, 1)).equals(0)
    above, below = (_row_max(where(inside & finite, side, -largest)) for side in (rows, -rows))
    if storage.scale is None:
        exact = fl32(below.at_least(storage.min).at_most(storage.max))
        stored = exact if storage == _FLOAT32 else round_element(storage, exact, fl32)
    else:
        least = _FLOAT32.min if storage.min < 0 else 0
        wanted = where(finite, fl32(below.at_least(least).at_most(_FLOAT32.max)), 0)
        outer = _outer_scales(storage, wanted, groups.scale_shape)
        units = where(outer.equals(0), 0, fl32(wanted / outer))
        exact = stored = _combine(round_element(storage, units, fl32), outer)
    highest = where(finite, fl(above + exact).at_least(0).at_most(largest), math.inf)
    return Offsets(exact if scheme._fields.exact_scale else stored, stored, highest)


def _row_max(rows: Value) -> Value:
    if rows.graph.opset < 18:
        return rows.apply("ReduceMax", axes=[1], keepdims=1)
    return rows.apply("ReduceMax", rows.graph.integers(1), keepdims=1)


def _reach(rows: Value) -> Value:
    return _row_max(rows).at_least(0)


def _first_largest(rows: Value) -> Value:
    padded = rows.apply("Pad", rows.graph.integers(0, 0, 0, 1))  # ArgMax refuses an empty row.
    return padded.apply("GatherElements", abs(padded).apply("ArgMax", axis=1, keepdims=1), axis=1)


def _raw_size(scheme: Scheme, rows: Value, largest: Value) -> Value:
    """The magnitude of the raw scale."""
    if scheme.scale in ("absmax", "range"):
        return _ratio(largest, _extent(scheme))
    if scheme.scale == "signed_max":
        return _ratio(largest, -scheme.min)
    if scheme.scale == "minmax":
        return _ratio(_reach(rows) + _reach(-rows), scheme.max - scheme.min)
    if scheme.scale in _POWER_RULES:
        return _POWER_RULES[scheme.scale](scheme, _tame(largest))
    raise ValueError(f"ONNX export has no formula for scale={scheme.scale}")


def _ratio(size: Value, divisor: float) -> Value:
    if np.float32(min(divisor, 2)) == 1:  # onnxruntime would drop the division.
        return size / (2 * divisor) * 2
    return size / divisor


def _tame(size: Value) -> Value:
    """Sizes beyond these all give the least scale, or all the largest."""
    return size.at_least(2.0**-800).at_most(2.0**800)


def _power_above(size: Value) -> Value:
    power = binade(size)
    return where(size > power, power * 2, power)


def _pow2(scheme: Scheme, size: Value) -> Value:
    return binade(size) / _top_power(_extent(scheme))


def _pow2_ceil(scheme: Scheme, size: Value) -> Value:
    return _power_above(size) / _top_power(_extent(scheme))


def _pow2_even(scheme: Scheme, size: Value) -> Value:
    power = binade(size)
    power = where(size >= power * (2 - 2.0**-scheme.precision), power * 2, power)
    return power / _top_power(_extent(scheme))


def _pow2_rceil(scheme: Scheme, size: Value) -> Value:
    return _power_above(_tame(fl32_product(size, float(np.float32(1 / _extent(scheme))))))


# The rules with the trait RDL_RULE_POWER_OF_TWO, whose scales `_store` also keeps powers of two.
_POWER_RULES: dict[str, Callable[[Scheme, Value], Value]] = {
    "pow2": _pow2,
    "pow2_ceil": _pow2_ceil,
    "pow2_even": _pow2_even,
    "pow2_rceil": _pow2_rceil,
}


def _extent(scheme: Scheme) -> float:
    """The `max` of the scale rules."""
    return max(scheme.max, -scheme.min) if scheme.kind == "codebook" else scheme.max


def _top_power(largest: float) -> float:
    return math.ldexp(0.5, math.frexp(largest)[1])


def _store(
    scheme: Scheme, storage: Scheme, size: Value, sign: Value | None, zero: Value
) -> tuple[Value, Value]:
    """The value of each scale's code, and whether holding left the scale as it was."""
    scale_min = scheme._fields.scale_min
    powers = scheme.scale in _POWER_RULES and storage.scale is None
    top = _top_power(storage.max) if powers else storage.max
    if storage.scale == "signed_max":
        top = max(top, -storage.min)
    held = size.at_least(min(max(scale_min, storage.min_positive), top)).at_most(top)
    value = held if sign is None else held * sign
    if storage != _FLOAT32:
        value = round_element(storage, value, fl32)
    if scale_min == 0:
        value = where(zero, _scale_of_zeros(storage), value)
    return value, held.equals(size)


def _scale_of_zeros(storage: Scheme) -> float:
    """+0, or the value of code 0 in a format with no zero."""
    if (table := storage.table) is None:
        return max(storage.min, 0)
    return 0 if 0 in table else float(table[0])


def _outer_scales(storage: Scheme, raw: Value, shape: Value) -> Value:
    """The outer scale over each group."""
    if storage.scale_format is None:
        return raw.graph.real(storage._fields.fixed_scale)
    groups = split(raw, shape, storage._fields.grouping)
    outer = compute_scales(storage, groups, lambda exact: exact).stored
    spread = outer.apply("Expand", groups.rows.apply("Shape"))
    return reshape(groups.restore(spread), raw.apply("Shape"))


def _combine(inner: Value, outer: Value) -> Value:
    product = inner * outer
    size = fl32(abs(product)).at_least(_FLOAT32.min_positive).at_most(_FLOAT32.max)
    return where(abs(product) > 0, size * where(product < 0, -1, 1), product)

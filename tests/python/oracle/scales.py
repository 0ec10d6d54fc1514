"""Computed scales: the rules, their storage, and the outer level."""

import math
from dataclasses import dataclass

import numpy as np

from .elements import decode, floor_log2, quiet, round_element, step_exponent
from .formats import POW2_RULES, Codebook
from .layout import group_numbers
from .precision import largest, multiply, widen

FLOAT32_LEAST = 2.0**-149
FLOAT32_MAX = largest(np.float32)


@dataclass
class Scales:
    """Vectors with one entry for each group, but for `numbers`, which has one for each value."""

    numbers: np.ndarray
    shape: tuple
    lowest: np.ndarray
    zero: np.ndarray
    spoiled: np.ndarray
    inner: np.ndarray
    stored: np.ndarray
    divisor: np.ndarray
    reciprocal: np.ndarray
    outer: np.ndarray | None


def _largest_in_groups(values, numbers, count):
    result = np.zeros(count)
    np.maximum.at(result, numbers, values)
    return result


def _ceil_log2(x):
    return floor_log2(x) + (np.frexp(x)[0] > 0.5)


def _reach(element):
    """The `max` of the scale rules."""
    return max(element.max, -element.min) if isinstance(element, Codebook) else element.max


def _power_of_two(recipe, size):
    element = recipe.element
    emax = int(floor_log2(_reach(element)))
    if recipe.scale == "pow2_rceil":
        ratio = widen(multiply(size, np.float32(1 / _reach(element)), np.float32))
        return np.where((ratio == 0) | np.isinf(ratio), ratio, np.ldexp(1.0, _ceil_log2(ratio)))
    exponent = _ceil_log2(size) if recipe.scale == "pow2_ceil" else floor_log2(size)
    if recipe.scale == "pow2_even":
        half_step = 2.0 ** (int(step_exponent(element, np.float64(element.max))) - emax - 1)
        exponent = exponent + (2 * np.frexp(size)[0] >= 2 - half_step)
    return np.ldexp(1.0, exponent - emax)


def _raw_scales(recipe, x, numbers, lowest, highest):
    element, size = recipe.element, np.maximum(highest, -lowest)
    if recipe.scale in ("absmax", "mse", "range"):
        return size / _reach(element)
    if recipe.scale == "minmax":
        return (highest - lowest) / (element.max - element.min)
    if recipe.scale == "signed_max":
        extremes = np.flatnonzero(np.abs(x) == size[numbers])
        groups, first = np.unique(numbers[extremes], return_index=True)
        size[groups] = x[extremes[first]]
        return size / element.min
    return _power_of_two(recipe, size)


@quiet
def combine(inner, outer):
    """The stored scale of a two-level scheme."""
    product = (inner * widen(outer)).astype(np.float32)
    held = np.copysign(np.clip(np.abs(product), FLOAT32_LEAST, FLOAT32_MAX), product)
    return np.where((inner == 0) | (outer == 0), product, held)


def finite(reciprocal):
    limit = largest(reciprocal.dtype)
    return np.clip(reciprocal, -limit, limit)


def _outer_scales(storage, sizes, shape):
    """The outer scales in their own shape, and the one over each group."""
    if not storage.computed:
        outer = np.array(storage.scale, np.float32)
        return outer, np.full(sizes.shape, outer)
    outer = compute_scales(storage, sizes.reshape(shape), np.float64)
    return outer.stored.reshape(outer.shape), outer.stored[outer.numbers]


def _store(recipe, unit, zero):
    """Steps 2 and 3: the value that each scale's code has, and whether step 2 changed it."""
    storage = recipe.storage
    top = storage.element.max
    if recipe.scale in POW2_RULES and storage.scale is None:
        top = 2.0 ** int(floor_log2(top))
    if storage.scale == "signed_max":
        top = max(top, -storage.element.min)
    bottom = max(recipe.scale_min, storage.element.least)
    unit = np.where(zero, 0, unit)
    held = np.copysign(np.minimum(np.maximum(np.abs(unit), bottom), top), unit)
    value = round_element(storage, held)
    if not recipe.scale_min:
        has_zero = isinstance(storage.element, Codebook) and 0 in storage.element.table
        value[zero] = 0 if has_zero else decode(storage.element, 0)
    return value, held != unit


@dataclass
class Offsets:
    addends: np.ndarray
    stored: np.ndarray
    inner: np.ndarray
    outer: np.ndarray | None
    spans: np.ndarray
    """A tensor like `x`, in which each value is its group's highest one, moved by the offset."""


@quiet
def compute_offsets(recipe, x):
    """Under scale=range."""
    numbers, shape = group_numbers(x.shape, recipe.group)
    values, storage = widen(x).ravel(), recipe.offset_storage
    least, most = storage.element.min, storage.element.max
    if storage.scale is not None:
        least, most = -FLOAT32_MAX * storage.element.signed, FLOAT32_MAX
    highest, below = np.full((2, math.prod(shape)), -np.inf if x.size else 0.0)
    np.maximum.at(highest, numbers, values)
    np.maximum.at(below, numbers, -values)
    has_negative_zero = np.zeros(below.shape, bool)
    has_negative_zero[numbers[(values == 0) & np.signbit(values)]] = True
    below[below == 0] = np.where(has_negative_zero | (x.size == 0), 0.0, -0.0)[below == 0]
    finite = np.isfinite(highest) & np.isfinite(below)
    held = np.copysign(np.clip(below, least, most), below)
    exact = np.where(finite, held, 0).astype(np.float32)
    if storage.scale is None:
        outer, inner = None, round_element(storage, widen(exact))
        stored = inner.astype(np.float32)
    else:
        outer, over = _outer_scales(storage, widen(exact), shape)
        inner = round_element(storage, widen(np.where(over == 0, np.float32(0), exact / over)))
        exact = stored = combine(inner, over)
    moved = np.clip(highest.astype(x.dtype) + exact.astype(x.dtype), 0, largest(x.dtype))
    spans = np.where(finite, moved, np.nan).astype(x.dtype)[numbers].reshape(x.shape)
    addends = exact if recipe.scale_use == "exact" else stored
    return Offsets(addends, stored.reshape(shape), inner, outer, spans)


@quiet
def compute_scales(recipe, x, precision, searched=None):
    """`searched` has the number that stands for each group's largest magnitude under mse."""
    numbers, shape = group_numbers(x.shape, recipe.group)
    x, count = widen(x).ravel(), math.prod(shape)
    highest = _largest_in_groups(x, numbers, count)
    lowest = -_largest_in_groups(-x, numbers, count)
    spoiled = ~(np.isfinite(highest) & np.isfinite(lowest))
    zero = (highest == 0) & (lowest == 0)
    raw = np.where(zero | spoiled, 0, _raw_scales(recipe, x, numbers, lowest, highest))
    chosen = (
        raw if searched is None else np.where(zero | spoiled, 0, searched / _reach(recipe.element))
    )
    exact = chosen.astype(np.float32)

    if recipe.storage.scale is None:
        outer = None
        value, changed = _store(recipe, exact, zero | spoiled)
        stored = value.astype(np.float32)
        reciprocal = 1 / stored.astype(precision)
    else:
        sizes = np.copysign(np.clip(np.abs(raw), 2.0**-500, FLOAT32_MAX), raw)
        outer, over = _outer_scales(recipe.storage, np.where(zero | spoiled, 0, sizes), shape)
        value, changed = _store(recipe, exact / over, zero | spoiled)
        stored = combine(value, over)
        reciprocal = 1 / over.astype(precision) / value.astype(precision)
    value[spoiled] = stored[spoiled] = np.nan

    use_exact = ~changed & (recipe.scale_use == "exact")
    divisor = np.where(use_exact, exact, stored).astype(precision)
    reciprocal = finite(np.where(use_exact, 1 / divisor, reciprocal))
    return Scales(numbers, shape, lowest, zero, spoiled, value, stored, divisor, reciprocal, outer)

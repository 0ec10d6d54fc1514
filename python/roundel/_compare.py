"""Sums in a fixed order: how far one tensor is from another, and a mean."""

import math
from typing import NamedTuple

from roundel import _core
from roundel._arrays import as_input


class Difference(NamedTuple):
    """Float64 sums in one fixed order. SQNR in decibels is 10 log10(signal / noise)."""

    signal: float
    """The sum of the squares of the reference."""
    noise: float
    """The sum of the squares of the differences."""
    max_error: float
    """The largest magnitude of a difference."""
    not_finite: int
    """The pairs left out of the above for holding a NaN or an infinity."""
    flushed: int
    """The finite references other than zero whose partner is zero."""


def compare(reference: object, other: object) -> Difference:
    """Compare two arrays or tensors of one shape and any float dtypes, in one pass."""
    return Difference(*_core.compare(*as_input(reference, "reference"), *as_input(other, "other")))


def decibels(signal: float, noise: float) -> float:
    """The SQNR of two sums of squares. With no noise it is infinite."""
    if noise == 0:
        return math.inf
    return 10 * ((math.log10(signal) if signal else -math.inf) - math.log10(noise))


def mean(x: object) -> float:
    """The mean of an array or tensor, the same on every machine. NaN if it is empty."""
    return _core.mean(*as_input(x, "x"))

"""Rounding to a codebook, by a binary search of its values."""

import math

import numpy as np
from numpy.typing import NDArray

from roundel._scheme import Scheme
from roundel.torch._operators.onnx.graph import Value, where


def round_to_entry(scheme: Scheme, t: Value) -> Value:
    values, graph = scheme.values(), t.graph
    # Gap i runs from entry i to the next. The padding fills a power of two with gaps of no width.
    ends = np.pad(values, (0, 2**scheme.bits + 1 - values.size), "edge")
    lows, gap = graph.reals(ends[:-1]), graph.integers(0)
    for bit in reversed(range(scheme.bits)):
        later = gap + graph.integers(2**bit)
        gap = where(t >= lows.apply("Gather", later), later, gap)
    lo, hi = lows.apply("Gather", gap), graph.reals(ends[1:]).apply("Gather", gap)

    if scheme.rounding == "down":
        value = lo
    elif scheme.rounding == "up":
        value = where(t > lo, hi, lo)
    elif scheme.rounding == "toward_zero":
        value = where(lo + hi >= 0, lo, where(t > lo, hi, lo))
    elif scheme.rounding in ("nearest", "nearest_away"):
        threshold = graph.reals(_thresholds(ends, scheme.rounding)).apply("Gather", gap)
        value = where(t > threshold, hi, lo)
    else:
        raise ValueError(f"ONNX export has no formula for rounding={scheme.rounding} to a codebook")
    return where(t.apply("IsNaN"), math.nan, value)


def nearest_to_zero(scheme: Scheme) -> float:
    """The entry that a group of zeros stores, whatever the mode."""
    values = scheme.values()
    return float(values[np.searchsorted(_thresholds(values, "nearest"), 0)])


def _thresholds(ends: NDArray[np.float64], mode: str) -> NDArray[np.float64]:
    """The largest float64 that takes the lower end of each gap."""
    lo, hi = ends[:-1], ends[1:]
    middle = ((lo + hi) / 2).astype(np.float32)
    middle = np.where(middle == hi, lo, middle)  # Then no float32 lies between the two.
    away = (middle > 0) & (middle != lo) & (mode == "nearest_away")
    return np.where(away, np.nextafter(middle, 0), middle)

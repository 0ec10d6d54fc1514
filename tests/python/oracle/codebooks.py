"""Codebook elements: the named tables, and the choice of an entry."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .formats import Recipe

CODEBOOK_MODES = ("nearest", "nearest_away", "toward_zero", "up", "down", "stochastic")


@dataclass(frozen=True)
class Codebook:
    """`table` holds float32 numbers, in the order of their codes."""

    table: tuple[float, ...]

    inf_code = None
    nan_code = None
    overflow_rules = ("saturate",)

    @classmethod
    def of(cls, entries):
        return cls(tuple((np.float32(entries) + np.float32(0)).tolist()))

    @property
    def bits(self):
        return max(1, (len(self.table) - 1).bit_length())

    @cached_property
    def values(self):
        return np.unique(self.table)

    @property
    def max(self):
        return max(self.table)

    @property
    def min(self):
        return min(self.table)

    @property
    def signed(self):
        return self.min < 0

    @property
    def least(self):
        return min(entry for entry in self.table if entry > 0)

    @cached_property
    def thresholds(self):
        """Between neighbouring values. Rounding a sum to float64 first does no harm."""
        lo, hi = self.values[:-1], self.values[1:]
        middle = ((lo + hi) / 2).astype(np.float32)
        below = np.nextafter(middle, np.float32(-np.inf), where=middle == hi, out=middle)
        return below.astype(np.float64)

    def round(self, recipe, t, random):
        """The value that each `t`, in the working precision, takes."""
        values, wide = self.values, t.astype(np.float64)
        if values.size == 1:
            return np.full(t.shape, values[0])
        gap = np.clip(np.searchsorted(values, wide) - 1, 0, values.size - 2)
        lo, hi, threshold = values[gap], values[gap + 1], self.thresholds[gap]

        def by_chance():
            low, high, span = lo.astype(t.dtype), hi.astype(t.dtype), 2.0**recipe.random_bits
            d = np.where(t < 0, high - t, t - low) / (high - low)
            return (np.rint(d.astype(np.float64) * span) + random >= span) != (t < 0)

        away = (wide == threshold) & (threshold > 0) & (threshold != lo)
        goes_up = {
            "nearest": lambda: wide > threshold,
            "nearest_away": lambda: (wide > threshold) | away,
            "toward_zero": lambda: np.abs(hi) < np.abs(lo),
            "up": lambda: True,
            "down": lambda: False,
            "stochastic": by_chance,
        }[recipe.rounding]()
        return np.where((wide >= hi) | ((wide > lo) & goes_up), hi, lo)

    def encode(self, value, t):
        """The first code of each value, or the last if it was rounded from a larger `t`."""
        codes = [np.flatnonzero(np.equal(self.table, entry)) for entry in self.values]
        first, last = np.array([same[[0, -1]] for same in codes]).T
        rank = np.searchsorted(self.values, value).clip(max=self.values.size - 1)
        return np.where(t > value, last[rank], first[rank])

    def decode(self, code):
        return np.pad(self.table, (0, 2**self.bits - len(self.table)))[code]

    def spelling(self):
        return "codebook", {"table": f"({','.join(map(repr, self.table))})"}


def _cell_centres(cells):
    """Of equal cells of [0.1, 1]. Each edge is one fused multiply-add from the nearer end."""
    start, k = np.float32(0.1), np.arange(cells + 1)
    step = float((1 - start) / np.float32(cells))
    edges = np.float32(np.where(k < (cells + 1) // 2, start + step * k, 1 - step * (cells - k)))
    return (edges[:-1] + edges[1:]) / 2


def _dynamic(signed):
    decades = [_cell_centres(2 ** (i + 1 - signed)) * np.float32(10 ** (i - 6)) for i in range(7)]
    sizes = np.concatenate(decades)
    return np.sort(np.concatenate([sizes, -sizes if signed else [], [0, 1]]))


_NF4 = """BF800000 BF3239B1 BF066B30 BECA32A0 BE91A24D BE3D353F BDBA7871 00000000
          3DA2FAFF 3E24CAE3 3E7C04DD 3EAD033A 3EE1A4B8 3F1007AB 3F3913B3 3F800000"""
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])


def _in_blocks(entries, size):
    return Recipe(Codebook.of(entries), scale="absmax", group=f"flat{size}")


CODEBOOKS = {
    "dynamic8": _in_blocks(_dynamic(signed=True), 256),
    "udynamic8": _in_blocks(_dynamic(signed=False), 256),
    "nf4": _in_blocks(np.frombuffer(bytes.fromhex(_NF4), ">f4"), 64),
    "bnb_fp4": _in_blocks([*_FP4, *-_FP4], 64),
}

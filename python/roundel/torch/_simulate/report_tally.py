"""What a report remembers of one place where values are rounded, in bounded memory."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from roundel._compare import compare, decibels

MOST_BINS = 256

# One call is trouble when it passes one of these, or holds any value that is not finite.
CLIPPED_LIMIT = 0.05
FLUSHED_LIMIT = 0.5
SQNR_LIMIT = 3.0


@dataclass
class Tally:
    values: int = 0
    clipped: int = 0
    flushed: int = 0
    not_finite: int = 0
    signal: float = 0.0
    noise: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def shares(self) -> tuple[float, float, float]:
        """Clipped, flushed and not finite."""
        total = self.values or math.nan
        return self.clipped / total, self.flushed / total, self.not_finite / total

    @property
    def sqnr(self) -> float:
        return math.nan if self.values == self.not_finite else decibels(self.signal, self.noise)

    def trouble(self) -> str | None:
        clipped, flushed, not_finite = self.shares()
        if not_finite > 0:
            return f"{percent(not_finite)} not finite"
        if clipped >= CLIPPED_LIMIT:
            return f"{percent(clipped)} clipped"
        if flushed >= FLUSHED_LIMIT:
            return f"{percent(flushed)} flushed"
        return f"SQNR {self.sqnr:.1f} dB" if self.sqnr < SQNR_LIMIT else None


def measure(values: Tensor, rounded: Tensor, clipped: Tensor) -> Tally:
    difference = compare(values, rounded)
    return Tally(
        values.numel(),
        int(clipped.count_nonzero()),
        difference.flushed,
        difference.not_finite,
        difference.signal,
        difference.noise,
    )


@dataclass
class Place:
    name: str
    side: str
    scheme: str
    calls: int = 0
    trouble: tuple[int, str] | None = None
    """The first step in trouble, and what the trouble was."""
    first_not_finite: int | None = None
    bins: dict[int, Tally] = field(default_factory=dict)
    """Bin `n` sums the steps from `n * width` on. Neighbours merge as the run grows."""
    width: int = 1

    def add(self, step: int, tally: Tally) -> None:
        self.calls += 1
        while step >= MOST_BINS * self.width:
            self.width *= 2
            self.bins = self.binned(2)
        number = step // self.width
        self.bins[number] = self.bins.get(number, Tally()) + tally

    def binned(self, together: int) -> dict[int, Tally]:
        merged: dict[int, Tally] = {}
        for number, tally in self.bins.items():
            merged[number // together] = merged.get(number // together, Tally()) + tally
        return merged

    def total(self) -> Tally:
        return sum(self.bins.values(), Tally())


def percent(share: float) -> str:
    """A share in which a few values are never shown as none."""
    if math.isnan(share):
        return "-"
    if share == 0:
        return "0"
    return "<0.01%" if share < 1e-4 else f"{share:.{2 if share < 0.1 else 0}%}"

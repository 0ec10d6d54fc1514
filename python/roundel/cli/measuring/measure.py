"""The size, error and speed of schemes on a set of tensors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

import roundel
from roundel._compare import Difference, compare, decibels
from roundel.cli.selection import stream_of
from roundel.io.entries import Entry, naming, total_bytes
from roundel.io.progress import progress_bar

TIMED_RUNS = 3


def _sqnr(differences: Sequence[Difference]) -> float:
    signal = sum(difference.signal for difference in differences)
    noise = sum(difference.noise for difference in differences)
    if noise == 0 and any(difference.not_finite for difference in differences):
        return math.nan
    return decibels(signal, noise)


@dataclass(frozen=True)
class Trial:
    """One scheme on one tensor."""

    entry: Entry
    packed_bytes: int
    seconds: float
    difference: Difference

    @property
    def sqnr(self) -> float:
        """In decibels. With no noise it is infinite, or NaN if some values were not finite."""
        return _sqnr([self.difference])


@dataclass
class Result:
    """One scheme on all the tensors, which count as one long vector."""

    scheme: roundel.Scheme
    trials: list[Trial] = field(default_factory=list)

    @property
    def packed_bytes(self) -> int:
        """Codes, scales, zero points and padding."""
        return sum(trial.packed_bytes for trial in self.trials)

    @property
    def bits_per_weight(self) -> float:
        """All of `packed_bytes`, shared out."""
        return 8 * self.packed_bytes / sum(trial.entry.size for trial in self.trials)

    @property
    def sqnr(self) -> float:
        """As for a `Trial`."""
        return _sqnr([trial.difference for trial in self.trials])

    @property
    def max_error(self) -> float:
        """The largest change in any finite value."""
        return max(trial.difference.max_error for trial in self.trials)

    @property
    def not_finite(self) -> int:
        """How many values are NaN or infinite, before or after, and so outside the error."""
        return sum(trial.difference.not_finite for trial in self.trials)

    @property
    def worst(self) -> Trial:
        """The tensor of lowest SQNR."""
        return min(self.trials, key=lambda trial: (not math.isnan(trial.sqnr), trial.sqnr))

    @property
    def gigabytes_per_second(self) -> float:
        """Bytes of source that `quantize` reads in a second."""
        seconds = sum(trial.seconds for trial in self.trials)
        return total_bytes(trial.entry for trial in self.trials) / seconds / 1e9


def measure(
    entries: Sequence[Entry], schemes: Iterable[roundel.Scheme], seed: int = 0
) -> list[Result]:
    """Read each tensor once, and try each distinct scheme on it."""
    results = [Result(scheme) for scheme in dict.fromkeys(schemes)]
    with progress_bar("Comparing", len(results) * total_bytes(entries)) as advance:
        for entry in entries:
            values = entry.read()
            for result in results:
                with naming(f"tensor {entry.name!r} under {result.scheme}"):
                    result.trials.append(_try(entry, values, result.scheme, seed))
                advance(entry.nbytes)
            del values  # Before the next tensor is read.
    return results


def _try(entry: Entry, values: NDArray[Any], scheme: roundel.Scheme, seed: int) -> Trial:
    stream = stream_of(entry.name)
    packed = roundel.quantize(values, scheme, seed=seed, stream=stream)
    seconds = math.inf
    for _ in range(TIMED_RUNS):
        start = perf_counter()
        roundel.quantize(values, scheme, seed=seed, stream=stream, out=packed)
        seconds = min(seconds, perf_counter() - start)
    packed_bytes = packed.nbytes
    # Rounding gives the bits that dequantizing would, and lets the packed copy go first.
    del packed
    rounded = roundel.round(values, scheme, seed=seed, stream=stream)
    return Trial(entry, packed_bytes, seconds, compare(values, rounded))

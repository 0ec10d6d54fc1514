"""How closely a converted model follows the float one, and when it counts as ruined."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel._arrays import Array
from roundel._compare import decibels
from roundel._text import printable

MIN_SQNR = 10.0
"""The score in decibels under which a model is ruined: its error is a third of its outputs."""

# A slice may be this many decibels worse than the whole; an erased one is at 0 dB.
_SLICE_ALLOWANCE = 7.0
# Fewer values may be small by chance, and fewer slices may be dead channels.
_SLICE_VALUES = 16
_SLICE_SHARE = 0.1
# On an axis this short, one slice counts if a quarter of its values have become zero.
_SHORT_AXIS = 128
# Samples are counted by their SQNR, in whole decibels up to this.
_FINEST_SAMPLE = 100


class OutputAgreement(NamedTuple):
    """One output of a converted model, beside the float model's."""

    name: str
    sqnr: float
    """In decibels, over all values. Minus infinity if one is not finite that should be."""
    cosine: float | None
    """The mean over vectors: those along the last axis, or whole samples beyond three axes."""
    top1: float | None
    """For a (batch, classes) output, the share of samples whose largest entry is the same."""
    slice_sqnr: float | None
    """The SQNR that the worst tenth of the slices along some axis, or half of the samples, do
    not exceed."""
    slice_text: str
    """The slice with that SQNR, such as `[:, 4]`."""

    @property
    def score(self) -> float:
        """The worst of the measures, in decibels. Conversions are steered and judged by it."""
        scores = [self.sqnr]
        if self.cosine is not None:
            scores.append(decibels(1, max(2 - 2 * self.cosine, 0)))
        if self.slice_sqnr is not None:
            scores.append(self.slice_sqnr + _SLICE_ALLOWANCE)
        return min(scores)

    def __str__(self) -> str:
        parts = [f"SQNR {self.sqnr:.1f} dB"]
        if self.slice_sqnr is not None and self.slice_sqnr + _SLICE_ALLOWANCE < self.sqnr:
            parts[0] += f" ({self.slice_sqnr:.1f} dB in {self.slice_text})"
        if self.cosine is not None:
            parts.append(f"cosine {self.cosine:.4f}")
        if self.top1 is not None:
            parts.append(f"same top-1 {self.top1:.1%}")
        return printable(f"{self.name}: {', '.join(parts)}")


class Agreement(NamedTuple):
    """A converted model beside the float one, on the calibration data. Prints as one line."""

    outputs: tuple[OutputAgreement, ...]

    @property
    def score(self) -> float:
        """That of the worst output."""
        return min((output.score for output in self.outputs), default=math.inf)

    def is_ruined(self, min_sqnr: float = MIN_SQNR) -> bool:
        """Whether the model is to be refused."""
        return self.score < min_sqnr

    def refusal(self, layer: str, advice: str) -> ValueError:
        """The error for a ruined model. `layer` says what is to blame, as in "layer 'fc'"."""
        worst = min(self.outputs, key=lambda output: output.score)
        return ValueError(
            printable(
                f"int8 ruins this model, and {layer} is most to blame: beside the float model on "
                f"the calibration data, output {worst}. {advice}"
            )
        )

    def __str__(self) -> str:
        return "; ".join(map(str, self.outputs))


class _Sums:
    """What is kept of one output."""

    def __init__(self) -> None:
        self.signal = self.noise = self.cosines = 0.0
        self.vectors = self.same = self.rows = 0
        self.is_distribution = True
        # By axis and its size: each slice's signal, noise, and nonzero, all and flushed values.
        self.slices: dict[tuple[int, int], Array] = {}
        self.samples = np.zeros(_FINEST_SAMPLE + 1, np.int64)
        self.is_probability = True

    def add(self, reference: Array, result: Array) -> None:
        # A mask's infinities have no error to measure, and would hide that of the rest.
        counts = np.isfinite(reference)
        want, got = (np.where(counts, x, 0).astype(np.float64) for x in (reference, result))
        if not np.isfinite(got).all():
            self.noise = math.inf
            got = np.nan_to_num(got, posinf=0, neginf=0)
        signal, noise = np.square(want), np.square(got - want)
        self.signal += float(signal.sum())
        self.noise += float(noise.sum())
        if want.ndim:
            self._add_samples(want, *(x.reshape(len(x), -1).sum(1) for x in (signal, noise)))
        if want.ndim < 2:
            return
        self._add_cosines(want, got)
        if want.ndim == 2 and want.shape[1] > 1:
            self.same += int((reference.argmax(1) == result.argmax(1)).sum())
            self.rows += len(want)
        self.is_distribution &= bool(want.min() >= 0) and any(
            np.allclose(want.sum(axis), 1, atol=1e-2) for axis in (1, -1)
        )
        for axis, size in enumerate(want.shape[1:], 1):
            others = tuple(other for other in range(want.ndim) if other != axis)
            sums = self.slices.setdefault((axis, size), np.zeros((5, size)))
            sums[4] += ((got == 0) & (want != 0)).sum(others)
            sums[:3] += [x.sum(others) for x in (signal, noise, want != 0)]
            sums[3] += want.size // size

    def _add_samples(self, want: Array, signal: Array, noise: Array) -> None:
        """A few huge samples must not hide that the others are erased."""
        self.is_probability &= bool(want.min() >= 0 and want.max() <= 1)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            found = np.where(signal > 0, 10 * np.log10(signal / noise), _FINEST_SAMPLE)
        bins = np.nan_to_num(found).clip(0, _FINEST_SAMPLE).round().astype(np.int64)
        self.samples += np.bincount(bins, minlength=len(self.samples))

    def _add_cosines(self, want: Array, got: Array) -> None:
        length = want.shape[-1] if want.ndim <= 3 else want[0].size
        if length < _SLICE_VALUES:  # A short vector near zero points anywhere.
            return
        want, got = want.reshape(-1, length), got.reshape(-1, length)
        norms = [np.sqrt(np.square(x).sum(1)) for x in (want, got)]
        both = norms[0] * norms[1]
        self.cosines += float(((want * got).sum(1)[both > 0] / both[both > 0]).sum())
        self.vectors += int(np.count_nonzero(norms[0]))

    def _weak_slice(self) -> tuple[float | None, str]:
        """Probabilities compete, so their small ones do not count; nor do slices mostly zero."""
        found = []
        if self.samples.sum() >= _SLICE_VALUES and not self.is_probability:
            median = int(np.searchsorted(self.samples.cumsum(), self.samples.sum() / 2))
            found += [(float(median), "the median sample")] * (median < _FINEST_SAMPLE)
        for (axis, size), (signal, noise, filled, values, flushed) in self.slices.items():
            if self.is_distribution or size < 2 or values[0] < _SLICE_VALUES:
                continue
            judged = (2 * filled > values) & (signal > 0)
            ratios = np.divide(noise, signal, out=np.zeros(size), where=judged)
            erased = np.where(4 * flushed > values, ratios, 0)
            if size <= _SHORT_AXIS and erased.any():
                text = f"[{':, ' * axis}{erased.argmax()}]"
                found.append((decibels(1, float(erased.max())), text))
            at = int(np.argsort(-ratios, kind="stable")[math.ceil(_SLICE_SHARE * size) - 1])
            found.append((decibels(1, float(ratios[at])), f"[{':, ' * axis}{at}]"))
        return min(found) if found else (None, "")

    def result(self, name: str) -> OutputAgreement:
        return OutputAgreement(
            name,
            -math.inf if self.noise == math.inf else decibels(self.signal, self.noise),
            self.cosines / self.vectors if self.vectors else None,
            self.same / self.rows if self.rows else None,
            *self._weak_slice(),
        )


class Comparison:
    """Gathers an `Agreement` batch by batch, in memory that does not grow with their number."""

    def __init__(self, names: Sequence[str]) -> None:
        self._sums = [(name, _Sums()) for name in names]

    def add(self, references: Sequence[Array], results: Sequence[Array]) -> None:
        """Take in one batch: the float model's outputs, and the converted model's."""
        for (name, sums), want, got in zip(self._sums, references, results, strict=True):
            if want.shape != got.shape:
                raise ValueError(
                    f"output {name!r} has shape {got.shape}, but {want.shape} in the float model"
                )
            if want.size:
                sums.add(want, got)

    def result(self) -> Agreement:
        """The agreement over all batches so far."""
        return Agreement(tuple(sums.result(name) for name, sums in self._sums))

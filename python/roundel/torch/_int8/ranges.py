"""How training moves the activations' ranges, and how a repeated pass finds those that it had."""

import math
import zlib
from array import array
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from roundel._bridge import private
from roundel.torch._int8.program import Values

# A loose range is at most this many times a batch's peak, so one huge batch is soon forgotten.
_SLACK = 8
_PASSES_KEPT = 256
# The third value of the buffer `loose`: a range first set under `freeze`, so it still moves.
_NEVER_SET = 2


class Ranges:
    """The thresholds of one training pass, and what its batch says of them.

    A range is loose until calibration sets it above zero, and again once it clips most of a batch.
    It then holds each batch whole: an average or a gradient would take hundreds of steps to leave
    a range that came from zeros.
    """

    def __init__(self, thresholds: Tensor, loose: Tensor, gains: Tensor | None, frozen: bool):
        self._starts: list[float] = thresholds.tolist()
        self._gains = (
            [1.0] * len(loose) if gains is None else gains.detach().double().exp().tolist()
        )
        self._learned, self._frozen = gains is not None, frozen
        self._flags: list[int] = loose.tolist()
        for grid, start in enumerate(self._starts):
            if math.isnan(start) or start == 0 or self._flags[grid] == _NEVER_SET:
                self._flags[grid] = _NEVER_SET if frozen else 1
        self._loose = [flag == _NEVER_SET if frozen else bool(flag) for flag in self._flags]
        self._peaks = [0.0] * len(loose)
        self.used = array("f")  # Each answer of `threshold`, in order.

    def threshold(self, grid: int, x: Tensor) -> float:
        """The one to round `x` by."""
        start, gain = self._starts[grid], self._gains[grid]
        if x.numel() and (self._loose[grid] or not self._frozen):
            low, high = x.detach().aminmax()
            if math.isfinite(peak := high.maximum(-low).item()):
                self._peaks[grid] = max(self._peaks[grid], peak)
                if peak > 2 * start * gain and not self._loose[grid]:
                    clipped = (x.detach().abs() > start * gain).count_nonzero()
                    self._loose[grid] = bool(2 * clipped > x.count_nonzero())
        base = self._held(start, self._peaks[grid]) if self._loose[grid] else start
        self.used.append(base * gain)
        return self.used[-1]

    def write(self, thresholds: Tensor, loose: Tensor, momentum: float) -> None:
        moved = []
        for start, peak, is_loose in zip(self._starts, self._peaks, self._loose, strict=True):
            average = start + momentum * (peak - start) if peak else start
            if is_loose:
                moved.append(self._held(average, peak))
            else:
                moved.append(start if self._learned or self._frozen else average)
        thresholds.copy_(torch.tensor(moved))
        loose.copy_(torch.tensor([*map(max, self._flags, self._loose)], dtype=loose.dtype))

    @staticmethod
    def _held(threshold: float, peak: float) -> float:
        if math.isnan(threshold):
            return peak
        return min(max(threshold, peak), _SLACK * peak) if peak else threshold


class Passes:
    """The latest training passes, for activation checkpointing to repeat.

    Several may wait for one backward pass. Torch tells a module only its inputs, so those name it.
    """

    def __init__(self) -> None:
        self._passes: deque[tuple[int, Sequence[float]]] = deque(maxlen=_PASSES_KEPT)
        self._task = -1
        self._repeated: set[int] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Passes, ()

    def note(self, inputs: Values, thresholds: Sequence[float]) -> None:
        self._passes.append((_fingerprint(list(inputs.values())), thresholds))

    def repeat(self, inputs: Values) -> Sequence[float] | None:
        """The thresholds of the pass that this call repeats, if it is within a backward pass."""
        task = private.graph_task_id()
        if task == -1 or not self._passes:
            return None
        if task != self._task:
            self._task, self._repeated = task, set()
        key = _fingerprint(list(inputs.values()))
        same = [used for each, used in reversed(self._passes) if each == key]
        # Inputs that were themselves recomputed, by kernels that do not repeat, match no pass.
        found = next((each for each in same if id(each) not in self._repeated), self._passes[-1][1])
        self._repeated.add(id(found))
        return found


def _fingerprint(tensors: Sequence[Tensor]) -> int:
    key = 0
    for x in tensors:
        flat = x.detach().reshape(-1)
        sample = flat[:: len(flat) // 4096 | 1].double()
        summary = torch.cat([sample, flat.sum().double()[None]])
        key = zlib.crc32(summary.cpu().numpy().tobytes(), key)
    return key

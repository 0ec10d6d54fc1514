"""Running a model on all batches at once, a layer at a time.

Each batch's forward pass is a coroutine, which waits at the first layer whose weight is still to be
quantized. So a layer sees all its inputs before any goes on, each layer runs once, and nothing
needs to know how the model is put together.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from roundel._quantized import Quantized
from roundel.torch._calibration.batches import Batch
from roundel.torch._calibration.subject import Subject


class Run(greenlet):
    """One batch through the original model, if `is_original`, or else through the quantized one."""

    def __init__(self, model: nn.Module, batch: Batch, *, is_original: bool) -> None:
        super().__init__(partial(batch.run, model))
        self.mask, self.is_original = batch.mask, is_original
        self.layer: nn.Module | None = None  # Where it waits.
        self.arguments: tuple[Any, ...] = ()


def layers(
    subject: Subject,
    runs: Sequence[Run],
    watched: Sequence[nn.Module],
    done: Mapping[str, Quantized],
) -> Iterator[nn.Module]:
    """Each watched layer, as runs reach it. The caller adds its weights to `done`, and goes on."""
    rank = {layer: index for index, layer in enumerate(watched)}
    ready: dict[str, Tensor] = {}  # Few weights are in memory twice.

    def is_pending(layer: Any) -> bool:
        return layer in rank and any(name not in done for name in subject.layers[layer].values())

    def wait(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        run: Any = getcurrent()
        if is_pending(layer):
            run.layer, run.arguments = layer, arguments
            run.parent.switch()
            run.layer, run.arguments = None, ()

    def weight_of(name: str) -> Tensor | None:
        run: Any = getcurrent()
        if run.is_original or name not in done:
            return None
        if name not in ready:
            ready[name] = subject.as_weight(name, done[name])
        return ready[name]

    with subject.swapping(weight_of, wait), contextlib.ExitStack() as endings:
        for run in runs:
            endings.callback(run.throw)
        latest = None
        while any(map(is_pending, watched)):
            for run in runs:
                if not (run.dead or is_pending(run.layer)):
                    run.switch()
            ready.clear()
            if latest is not None:
                subject.retire(latest, done)
            if not (waiting := [run.layer for run in runs if run.layer is not None]):
                return
            yield (latest := min(waiting, key=rank.__getitem__))

"""Weights that one forward pass uses several times, as in ALBERT or a hand-written recurrence.

Their first use cannot wait for the inputs of later ones, so those come from the original model.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roundel.torch._calibration import rows
from roundel.torch._calibration.batches import Batch
from roundel.torch._calibration.subject import Subject

_FEWEST_ROWS = 256  # That are kept of a call which has them.


@torch.no_grad()
def _watch(subject: Subject, batch: Batch, see: Callable[[nn.Module, Any], None]) -> None:
    with subject.swapping(lambda _: None, see):
        batch.run(subject.model)


def calls(subject: Subject, batch: Batch) -> Counter[nn.Module]:
    """How often each layer runs."""
    counts: Counter[nn.Module] = Counter()
    _watch(subject, batch, lambda layer, _: counts.update([layer]))
    return counts


def inputs(
    subject: Subject, batches: Sequence[Batch], uses: Mapping[str, int]
) -> dict[str, list[Tensor]]:
    """For weights with so many `uses`, a share of each one's rows, about as many as one use has."""
    found: dict[str, list[Tensor]] = defaultdict(list)
    for batch in batches if uses else ():

        def keep(layer: nn.Module, arguments: Any, mask: Tensor | None = batch.mask) -> None:
            name = subject.layers[layer].get("weight", "")
            if name in uses and (rows.is_linear(layer) or rows.is_convolution(layer)):
                with subject.naming(name):
                    every = rows.of_layer(layer, arguments[0], mask, len(batches))
                step = max(1, min(uses[name], len(every) // _FEWEST_ROWS))
                found[name].append(every[len(found[name]) % step :: step].clone())

        _watch(subject, batch, keep)
    return found

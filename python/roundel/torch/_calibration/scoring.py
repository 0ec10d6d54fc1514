"""How far a calibrated language model is from the original, on a text that it has not seen."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.torch._calibration.subject import Subject

_ROWS_AT_ONCE = 8


@torch.no_grad()
def divergence(
    subject: Subject,
    weights: Mapping[str, Quantized],
    inputs_of: Callable[[Scheme], Scheme | None],
    windows: Tensor,
) -> float:
    """The mean KL from the exact floats, which are read a layer at a time."""

    def quantized(name: str) -> Tensor:
        return subject.as_weight(name, weights[name], inputs_of(weights[name].scheme))

    logits = []
    for weight_of in (subject.floats, quantized):
        with subject.swapping(weight_of):
            outputs = subject.model(input_ids=windows.to(subject.device)).logits
        logits.append(outputs.flatten(0, 1).split(_ROWS_AT_ONCE))
    total = 0.0
    for expected, found in zip(*logits, strict=True):
        expected, found = expected.log_softmax(-1), found.log_softmax(-1)
        terms = expected.exp() * (expected - found)
        total += float(terms.masked_fill_(expected.isneginf(), 0).sum())
    return max(total / windows.numel(), 0.0)

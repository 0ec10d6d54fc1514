"""How far a calibrated language model is from the original, on a text that it has not seen."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.torch._calibration.subject import Subject

ROWS_AT_ONCE = 8  # Of logits, so that the temporaries are small and stay in cache.


def summed_divergence(expected: Tensor, found: Tensor) -> float:
    """Of rows of log-probabilities."""
    terms = expected.exp() * (expected - found)
    return float(terms.masked_fill_(expected.isneginf(), 0).sum())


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
        logits.append(outputs.flatten(0, 1).split(ROWS_AT_ONCE))
    pairs = zip(*logits, strict=True)
    total = sum(summed_divergence(*(each.log_softmax(-1) for each in pair)) for pair in pairs)
    return max(total / windows.numel(), 0.0)

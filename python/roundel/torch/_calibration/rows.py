"""The rows that a layer multiplies by its weight's matrix, from the arguments of its call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from roundel._bridge import private
from roundel.torch._survey import is_conv1d

_MOST_PATCHES = 1 << 16  # Of all batches. Each pixel is in several, and neighbours are alike.


def is_linear(layer: nn.Module) -> bool:
    """Whether its input's last axis is a row."""
    return isinstance(layer, nn.Linear) or is_conv1d(layer)


def is_convolution(layer: nn.Module) -> bool:
    """Whether it is one whose patches `of_layer` can cut."""
    return isinstance(layer, nn.Conv1d | nn.Conv2d) and layer.groups == 1


def is_experts(layer: nn.Module) -> bool:
    """Whether it has the interface of transformers' stacks of experts."""
    return all(hasattr(layer, name) for name in ("_apply_gate", "has_gate", "down_proj"))


def of_layer(layer: Any, x: Tensor, mask: Tensor | None, batches: int) -> Tensor:
    """For a linear layer or a convolution, on one of so many `batches`."""
    axis = -1 if is_linear(layer) else -1 - len(layer.kernel_size)
    if (width := layer.weight.shape[0 if is_conv1d(layer) else 1]) != x.shape[axis:][0]:
        raise ValueError(f"its input has shape {tuple(x.shape)}, but must have {width} features")
    if is_linear(layer):
        if mask is not None and mask.shape == x.shape[:-1] and not mask.all():
            return x[mask.to(x.device)]
        return x.reshape(-1, x.shape[-1])
    rank = len(layer.kernel_size)
    x = x if x.ndim == rank + 2 else x[None]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = functional.pad(x, private.padding_of(layer), mode)
    sizes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(sizes, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    patches = x.movedim(1, rank + 1)
    thinning = math.ceil(
        (batches * patches.shape[: rank + 1].numel() / _MOST_PATCHES) ** (1 / rank)
    )
    patches = patches[:, *[slice(None, None, max(thinning, 1))] * rank]
    return patches.reshape(-1, patches.shape[rank + 1 :].numel())


def routed(calls: Sequence[tuple[Any, ...]], expert: int) -> Tensor:
    """The tokens that some calls of a stack send to one expert."""
    return torch.cat([x[(indices == expert).any(-1)] for x, indices, *_ in calls])


def activated(layer: Any, x: Tensor, expert: int, first: Tensor) -> Tensor:
    """An expert's hidden values, for `first` as the matrix of its first layer."""
    name = "gate_up_proj" if layer.has_gate else "up_proj"
    bias = getattr(layer, f"{name}_bias")[expert] if layer.has_bias else None
    out = functional.linear(x, first.to(x.dtype), bias)
    hidden: Tensor = layer._apply_gate(out) if layer.has_gate else layer.act_fn(out)
    return hidden

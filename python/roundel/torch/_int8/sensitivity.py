"""How much noise each rounding adds to the outputs, from one backward pass for all of them.

The outputs get a gradient of random signs. A rounding error `e` in a tensor whose gradient is then
`g` changes them, to first order, by noise whose power is the mean of `(g . e)^2`. The signs are
scaled so that this is a share of the outputs' own power: 0.01 stands for an SQNR of 20 dB.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from roundel._int8.graph import Node
from roundel.torch._int8.dynamic_layers import BLOCK, DeployedLayer, DynamicLayer, Scales
from roundel.torch._int8.partition import key_of
from roundel.torch._int8.program import Mode, Step, Values
from roundel.torch._int8.segment import scale_of
from roundel.torch._int8.trials import Trials, repeatable

_MOST_SHIFT = 24
_ENOUGH_VALUES = 16  # For a vector or a slice to have a size of its own.


@dataclass
class Sensitivity:
    tensors: dict[str, float]
    """By key, the noise from rounding a tensor to its grid."""
    layers: list[list[tuple[DynamicLayer, float]]]
    """For each layer: the ways to run it in int8, the fastest first, and the noise of each."""


def sensitivity(trials: Trials) -> Sensitivity:
    base = trials.base
    nodes = {
        key_of(number, index): node
        for number, segment in enumerate(base.segments)
        for index, node in segment.quantizers.items()
    }
    ways = _ways(trials)
    layers = {layer.key: layer for layer in base.dynamic_layers}
    noise: dict[str | DynamicLayer, float] = defaultdict(float)
    count = 0

    def watch_tensor(key: str, node: Node, x: Tensor) -> Callable[[Tensor], None]:
        def hook(gradient: Tensor) -> None:
            scale = scale_of(trials.thresholds[node.leader], node.non_negative)
            low, high = (0, 255) if node.non_negative else (-127, 127)
            error = (x / scale).round_().clamp_(low, high).mul_(scale).sub_(x)
            noise[key] += _power(error.mul_(gradient))

        return hook

    def watch_layer(key: str, values: Values, y: Tensor) -> Callable[[Tensor], None]:
        def hook(gradient: Tensor) -> None:
            for step, packed in ways[key]:
                noise[step.layer] += _power(step(values | packed).sub_(y).mul_(gradient))

        return hook

    def run_step(step: Step, values: Values, mode: Mode) -> Any:
        y = step(values, mode)
        if step.key not in nodes and step.key not in layers:
            return y
        y = y.view_as(y) if y.requires_grad else y.detach().requires_grad_()
        if step.key in nodes:
            y.register_hook(watch_tensor(step.key, nodes[step.key], y.detach()))
        if step.key in layers:
            source = layers[step.key].source
            y.register_hook(watch_layer(step.key, {source: values[source].detach()}, y.detach()))
        return y

    generator = torch.Generator().manual_seed(0)
    for values in trials.batches():
        count += 1
        # Some of torch's operators have no gradient. What only they lead from counts as harmless
        # here, and is caught when the whole model is measured.
        with repeatable(gradients=True), contextlib.suppress(RuntimeError):
            outputs = [y for y in trials.run_floats(values, run_step) if y.requires_grad]
            torch.autograd.backward(outputs, [_probe(y.detach(), generator) for y in outputs])
    return Sensitivity(
        {key: noise[key] / count for key in nodes},
        [[(step.layer, noise[step.layer] / count) for step, _ in ways[key]] for key in layers],
    )


def _power(terms: Tensor) -> float:
    """The sum over a sample holds errors that add up, but is one draw; the squares are steady."""
    terms = terms.nan_to_num_(0).reshape(len(terms) if terms.ndim > 1 else 1, -1)
    together = terms.sum(1).double().square().sum().item()
    return max(together, torch.linalg.vector_norm(terms).double().square().item())


def _probe(y: Tensor, generator: torch.Generator) -> Tensor:
    """Signs, over the size of the least of the output, the vector and the slices that hold each."""
    squares = y.double().nan_to_num(0, 0, 0).square_()
    power = squares.mean()
    if y.ndim and y.numel() and (y.min() < 0 or y.max() > 1):
        typical = squares.reshape(len(y), -1).mean(1).median()
        power = typical if 0 < typical < power else power
    sums_to_one = (((y.sum(axis) - 1).abs() < 0.01).all() for axis in (1, -1))
    if y.ndim >= 2 and y.numel() and not (y.min() >= 0 and any(sums_to_one)):
        axes = range(y.ndim)
        groups = [[each for each in axes if each != axis] for axis in axes[1:]]
        for group in (*groups, [*axes[1:]] if y.ndim > 3 else [axes[-1]]):
            if math.prod(y.shape[axis] for axis in group) >= _ENOUGH_VALUES:
                counts = (squares > 0).float().mean(group, keepdim=True) > 0.5
                power = torch.where(counts, squares.mean(group, keepdim=True), power).minimum(power)
    signs = 2 * torch.randint(2, y.shape, generator=generator) - 1
    return (signs * y.isfinite() / (power * y.numel()).sqrt()).nan_to_num(0, 0, 0).to(y.dtype)


def _ways(trials: Trials) -> dict[str, list[tuple[DeployedLayer, Values]]]:
    """Each layer with and without SmoothQuant's shifts, which need a pass of their own."""
    layers = {layer.key: layer for layer in trials.base.dynamic_layers}
    peaks: dict[str, Tensor] = {}
    constants: Values = {}

    def run_step(step: Step, values: Values, mode: Mode) -> Any:
        if (layer := layers.get(step.key)) is not None:
            constants.update({key: values[key] for key in layer.op.constants})
            x = layer.rows(values[layer.source]).reshape(-1, layer.width)
            peak = x.abs().amax(0) if len(x) else x.new_zeros(layer.width)
            peaks[step.key] = peak.maximum(peaks.get(step.key, peak))
        return step(values, mode)

    for values in trials.batches():
        with repeatable():
            trials.run_floats(values, run_step)
    ways = {}
    for key, layer in layers.items():
        shifts = _shifts(peaks[key], layer.operands(constants)[0].abs().amax(0))
        steps = [
            DeployedLayer(replace(layer, scales=scales, shifts=each))
            for scales in (Scales.ROWS, Scales.BLOCKS)
            for each in (None, shifts)
            if scales == Scales.ROWS or (layer.width > BLOCK and layer.width % BLOCK == 0)
            if each is None or each.any()
        ]
        ways[key] = [(step, step.pack(constants)) for step in steps]
    return ways


def _shifts(inputs: Tensor, weights: Tensor) -> Tensor:
    """Those that bring each term's largest input and largest weight to their geometric mean."""
    halves = (inputs.log2() - weights.log2()) / 2
    halves = halves.masked_fill(~halves.isfinite(), math.nan)
    shifts = (halves - halves.nanmedian()).nan_to_num(0).round()
    return shifts.clamp(-_MOST_SHIFT, _MOST_SHIFT).to(torch.int8)

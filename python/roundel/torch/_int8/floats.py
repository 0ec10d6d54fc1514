"""A segment in float32: as it was, for calibration, or with quantizers, for training."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._int8.graph import WEIGHT_SCHEME, Node
from roundel._round import round
from roundel.torch._int8.ops.op import LAYERS, Op
from roundel.torch._int8.ops.simulation import simulate
from roundel.torch._int8.ops.weighted import run_layer
from roundel.torch._int8.program import EVAL, Mode, Values
from roundel.torch._int8.segment import Segment


def run_floats(
    segment: Segment,
    inputs: Sequence[Tensor],
    values: Values,
    visit: Callable[[Node, Tensor], Tensor],
    *,
    round_weights: bool = False,
    mode: Mode = EVAL,
) -> list[Tensor]:
    """The outputs, where `visit` replaces each tensor that the converted graph will hold."""
    last_reader = {source: index for index, op in enumerate(segment.ops) for source in op.inputs}
    made: dict[int, Tensor] = {}
    outputs = []
    for index, op in enumerate(segment.ops):
        xs = [made[source] for source in op.inputs]
        if op.kind == "output":
            outputs.append(xs[0])
            continue
        y = inputs[index] if op.kind == "input" else _apply(op, xs, values, round_weights, mode)
        made[index] = visit(segment.tensors[index], y) if index in segment.tensors else y
        for source in set(op.inputs):
            if last_reader[source] == index:
                del made[source]
    return outputs


def _apply(op: Op, xs: list[Tensor], values: Values, round_weights: bool, mode: Mode) -> Tensor:
    if not (round_weights and op.kind in LAYERS):
        return simulate([op], values, mode).floats(xs)
    tensors = op.tensors(values)
    return run_layer(op, xs[0], _round_weights(tensors["weights"]), tensors.get("bias"))


def _round_weights(weights: Tensor) -> Tensor:
    """On the grid that they will have, with a straight-through gradient.

    Folding batch norm multiplies a channel's weights and its scale alike, and leaves the codes as
    they are. So the batch norm can follow as a step of its own, on either kind of statistics.
    """
    with torch.no_grad():
        error = round(weights.flatten(1), WEIGHT_SCHEME).view_as(weights).sub_(weights)
    return weights + error


class FakeQuantize(torch.autograd.Function):
    """Rounds to a grid. The gradient passes straight through what is not clipped.

    `log_gain`, if any, is the logarithm of a factor that is already in `scale`; it gets the
    gradient of learned step size quantization.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, log_gain: Tensor | None, scale: float, unsigned: bool) -> Any:
        # What only training does, such as adding noise, may make an unsigned tensor negative.
        low, high = (-255, 255) if unsigned else (-127, 127)
        y = (x / scale).round_().clamp_(low, high).mul_(scale)
        ctx.bounds = (low - 0.5) * scale, (high + 0.5) * scale
        ctx.save_for_backward(x, None if log_gain is None else y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, y = ctx.saved_tensors
        passed = torch.ops.aten.hardtanh_backward(gradient, x, *ctx.bounds)
        gain = None if y is None else (gradient * y).addcmul_(passed, x, value=-1).sum()
        return passed, gain, None, None

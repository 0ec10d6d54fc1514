"""A segment in float32: as it was, for calibration, or with quantizers, for training."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from roundel._int8.graph import Node
from roundel.torch._int8.program import EVAL, Mode, Values
from roundel.torch._int8.segment import LAYERS, LEAST_SCALE, MOVES, Op, Segment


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


def run_op(op: Op, xs: list[Tensor], values: Values, mode: Mode) -> Tensor:
    """One op, with nothing rounded."""
    return _apply(op, xs, values, False, mode)


def _apply(op: Op, xs: list[Tensor], values: Values, round_weights: bool, mode: Mode) -> Tensor:
    x, tensors = xs[0], op.tensors(values)
    if op.kind in MOVES:
        return move(op, xs)
    if op.kind in LAYERS:
        weights = _round_weights(tensors["weights"]) if round_weights else tensors["weights"]
        return layer(op, x, weights, tensors.get("bias"))
    match op.kind:
        case "batch_norm" if "mean" in op.operands:
            mean, variance, epsilon = tensors["mean"], tensors["variance"], op.fields["epsilon"]
            weights, bias = tensors["weights"], tensors["bias"]
            trains = op.norm is not None and op.norm.trains(mode)
            momentum = op.norm.momentum(mode) if op.norm is not None else 0.0
            return functional.batch_norm(
                x, mean, variance, weights, bias, trains, momentum, epsilon
            )
        case "batch_norm":
            return x * along(tensors["weights"], 1, x)
        case "bias":
            return x + along(tensors["bias"], op.fields["axis"], x)
        case "add":
            return x + xs[1]
        case "multiply":
            return x * xs[1]
        case "scale":
            return x * float(op.fields["factor"])
        case "relu":
            return functional.relu(x)
        case "relu6":
            return functional.relu6(x)
        case "average_pool" | "global_pool":
            sums, divisors = window_sums(op, x)
            return sums / divisors
    if op.table is not None:
        return op.table(x, values, mode)
    return x if op.dropout is None else op.dropout({op.dropout.reads[0]: x}, mode)


def along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    """`vector`, shaped to lie along that axis of `x`."""
    return vector.reshape(-1, *(1,) * (x.ndim - 1 - axis % x.ndim))


def padded(op: Op, x: Tensor, value: float = 0.0) -> Tensor:
    pairs = zip(op.fields["pad_before"][::-1], op.fields["pad_after"][::-1], strict=True)
    sizes = [size for pair in pairs for size in pair]
    return functional.pad(x, sizes, value=value) if any(sizes) else x


def layer(op: Op, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if op.kind == "linear":
        return functional.linear(x, weights, bias)
    fields, padding = op.fields, op.fields["pad_before"]
    if padding != fields["pad_after"]:
        x, padding = padded(op, x), 0
    convolve = functional.conv1d if x.ndim == 3 else functional.conv2d
    return convolve(
        x, weights, bias, fields["stride"], padding, fields["dilation"], fields["groups"]
    )


def window_sums(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of an average or a global pool, and what each is divided by."""
    ones = x.new_ones(1, 1, *x.shape[2:])
    if op.kind == "global_pool":
        return x.sum(tuple(range(2, x.ndim)), keepdim=True), ones.sum()
    window, stride = ((1, *op.fields[key])[-2:] for key in ("window", "stride"))

    def sums(whole: Tensor) -> Tensor:
        planes = whole if x.ndim == 4 else whole.unsqueeze(2)
        planes = functional.avg_pool2d(planes, window, stride, divisor_override=1)
        return planes if x.ndim == 4 else planes.squeeze(2)

    return sums(padded(op, x)), sums(padded(op, ones, float(op.fields["count_padding"])))


def move(op: Op, xs: list[Tensor]) -> Tensor:
    """An operator that only picks and places values, so that it serves for codes too."""
    x, fields = xs[0], op.fields
    match op.kind:
        case "concat":
            return torch.cat(xs, fields["axis"])
        case "reshape":
            return x.reshape(len(x), *fields["shape"][1:])
        case "transpose":
            return x.permute(fields["order"])
        case "slice":
            bounds = slice(fields["start"], fields["stop"], fields["step"])
            return x[(*[slice(None)] * fields["axis"], bounds)]
        case "resize":
            for axis, new in enumerate(fields["shape"][2:], 2):
                x = x.index_select(axis, torch.arange(new, device=x.device) * x.shape[axis] // new)
            return x
    pool = functional.max_pool1d if x.ndim == 3 else functional.max_pool2d
    x = pool(padded(op, x, -torch.inf), fields["window"], fields["stride"], 0, fields["dilation"])
    return x


def _round_weights(weights: Tensor) -> Tensor:
    """On the grid that they will have, with a straight-through gradient.

    Folding batch norm multiplies a channel's weights and its scale alike, and leaves the codes as
    they are. So the batch norm can follow as a step of its own, on either kind of statistics.
    """
    with torch.no_grad():
        largest = weights.abs().amax(tuple(range(1, weights.ndim)), keepdim=True)
        scales = (largest / 127).clamp_(min=LEAST_SCALE)
        error = (weights / scales).round_().mul_(scales).sub_(weights)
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

"""A segment's codes, from docs/reference/int8-formulas.md and torch's own operators.

Nothing here calls the library, so agreement with it is evidence. Codes are held as whole numbers in
float32, and every zero point is 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roundel._int8.graph import Node
from roundel.torch._int8.floats import along, layer, move, window_sums
from roundel.torch._int8.program import Values
from roundel.torch._int8.segment import LAYERS, LEAST_SCALE, MOVES, Op, Segment, scale_of

_LARGEST_CONSTANT = 2.0**64


class Coded(NamedTuple):
    codes: Tensor
    scale: float

    def dequantize(self) -> Tensor:
        return (self.codes * self.scale).contiguous()


def run_exact(
    segment: Segment,
    inputs: Sequence[Tensor],
    values: Values,
    thresholds: Sequence[float],
    visit: Callable[[Node, Coded], object] | None = None,
) -> list[Tensor]:
    last_reader = {key: index for index, node in enumerate(segment.nodes) for key in node.inputs}
    made: dict[int, Coded] = {}
    outputs = []
    for index, node in enumerate(segment.nodes):
        xs = [made[source] for source in node.inputs]
        ops = [segment.ops[each] for each in node.fused]
        scale = scale_of(thresholds[node.leader], node.non_negative)
        if node.op == "output":
            outputs.append(xs[0].dequantize())
            continue
        if node.op in MOVES:
            codes = move(ops[0], [x.codes for x in xs])
        elif node.op == "input":
            codes = _round(_quotient(node, inputs[node.origin], scale), node, scale)
        else:
            codes = _round(_unrounded(ops, xs, values, scale), node, scale)
        made[index] = Coded(codes, scale)
        if visit is not None:
            visit(node, made[index])
        for source in set(node.inputs):
            if last_reader[source] == index:
                del made[source]
    return outputs


def _quotient(node: Node, x: Tensor, scale: float) -> Tensor:
    if x.isnan().any():
        raise ValueError(f"{node.name!r} holds a NaN, which int8 has no code for")
    return x / scale


def _round(t: Tensor, node: Node, scale: float) -> Tensor:
    low, high = (0.0, 255.0) if node.non_negative else (-127.0, 127.0)
    function = node.function or node.op
    if function in ("relu", "relu6"):
        low = 0.0
    if function == "relu6":
        high = min(high, (torch.tensor(6.0, dtype=torch.float32) / scale).round().item())
    return t.round_().clamp_(low, high).add_(0.0)  # A code has no negative zero.


def _constant(value: Tensor | float) -> Tensor:
    exact = torch.as_tensor(value, dtype=torch.float64)
    return exact.clamp(-_LARGEST_CONSTANT, _LARGEST_CONSTANT).float()


def _unrounded(ops: list[Op], xs: list[Coded], values: Values, scale: float) -> Tensor:
    """The formulas' `t`."""
    op, (u, s_x) = ops[0], xs[0]
    if op.kind in (*LAYERS, "batch_norm", "bias"):
        t = _weighted(ops, xs[0], values, scale)
        return t if len(xs) == 1 else t.add_(xs[1].codes * _constant(xs[1].scale / scale))
    if op.table is not None:
        every_code = torch.arange(-127, 256, dtype=torch.float32)
        return (op.table.entries(every_code * s_x, values) / scale)[u.long() + 127]
    match op.kind:
        case "add":
            return u * _constant(s_x / scale) + xs[1].codes * _constant(xs[1].scale / scale)
        case "multiply":
            return u * xs[1].codes * _constant(s_x * xs[1].scale / scale)
        case "average_pool" | "global_pool":
            sums, divisors = window_sums(op, u.double())
            # A number over a tensor would be computed as a product with its reciprocal.
            return sums.float() * _constant(torch.full_like(divisors, s_x) / (scale * divisors))
        case "scale":
            return u * _constant(op.fields["factor"] * s_x / scale)
    return u * _constant(s_x / scale)


def _weighted(ops: list[Op], x: Coded, values: Values, scale: float) -> Tensor:
    op = ops[0]
    axis = -1 if op.kind == "linear" else op.fields.get("axis", 1)
    codes, bias, scales = _integers(*_fold(ops, x.codes.shape[axis], values), x.scale)
    u = x.codes.double()
    if op.kind in LAYERS:
        sums = layer(op, u, codes, bias)
    else:
        sums = u * along(codes, axis, u) + along(bias, axis, u)
    return sums.float().mul_(along(_constant(x.scale * scales.double() / scale), axis, sums))


def _fold(ops: list[Op], channels: int, values: Values) -> tuple[Tensor, Tensor]:
    """The float32 weights and bias of a layer with the batch norms and biases that follow it."""
    first = ops[0].tensors(values) if ops[0].kind in LAYERS else {}
    weights = first.get("weights", torch.ones(channels, 1, dtype=torch.float32))
    bias = first.get("bias", weights.new_zeros(len(weights)))
    for op in ops:
        if op.kind == "bias":
            bias = bias + op.tensors(values)["bias"]
        elif op.kind == "batch_norm":
            norm = {key: tensor.double() for key, tensor in op.tensors(values).items()}
            k = norm["weights"] / (norm["variance"] + op.fields["epsilon"]).sqrt()
            weights = (weights.double() * along(k, 0, weights)).float()
            bias = ((bias.double() - norm["mean"]) * k + norm["bias"]).float()
    if not (weights.abs().amax().isfinite() and bias.isfinite().all()):
        raise ValueError(f"the weights of {ops[0].name!r} are not all finite")
    return weights, bias


def _integers(weights: Tensor, bias: Tensor, s_x: float) -> tuple[Tensor, Tensor, Tensor]:
    """The weights' and the bias's codes, in float64, and the weights' scales."""
    scales = (weights.flatten(1).abs().amax(1) / 127).clamp_(min=LEAST_SCALE)
    while True:
        codes = (weights / along(scales, 0, weights)).round_().clamp_(-127, 127).double()
        bias_codes = (bias.double() / (s_x * scales.double())).round_()
        overflows = bias_codes.abs() + 255 * codes.flatten(1).abs().sum(1) >= 2**31
        if not overflows.any():
            return codes, bias_codes, scales
        scales = torch.where(overflows, 2 * scales, scales)

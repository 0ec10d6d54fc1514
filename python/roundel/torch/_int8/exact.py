"""A segment on codes: what its converted graph computes, bit for bit."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roundel._int8.graph import Node
from roundel.torch._int8.ops import MOVES
from roundel.torch._int8.ops.simulation import Coded, simulate
from roundel.torch._int8.program import Values
from roundel.torch._int8.segment import Segment, scale_of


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
            codes = simulate(ops, values).floats([x.codes for x in xs])
        elif node.op == "input":
            codes = _round(_quotient(node, inputs[node.origin], scale), node, scale)
        else:
            codes = _round(simulate(ops, values).codes(xs, scale), node, scale)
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

"""Convolutions, linear layers, and the batch norms and biases that fold into them."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.nn import functional

from roundel._int8.graph import LEAST_SCALE
from roundel.torch._int8.ops.op import LAYERS, Op, along, padded
from roundel.torch._int8.ops.recognition import (
    Piece,
    Site,
    Translation,
    rule,
)
from roundel.torch._int8.ops.simulation import Coded, Simulation, constant
from roundel.torch._int8.program import Call, Values
from roundel.torch._int8.tracing.capture import operator_name


@rule("conv1d", "conv2d", constants=("weight", "bias"))
def _convolution(site: Site) -> Translation:
    if reason := site.lacks_batch():
        return reason
    operands = site.operands(weights="weight", bias="bias")
    dilation = site.spatial("dilation")
    if isinstance(site["padding"], str):
        window = site.constants[operands["weights"].key].shape[2:]
        same = site["padding"] == "same"
        total = [same * step * (size - 1) for step, size in zip(dilation, window, strict=True)]
        before, after = [each // 2 for each in total], [each - each // 2 for each in total]
    else:
        before, after = list(site.spatial("padding")), list(site.spatial("padding"))
    source = site.x
    if (padding := _zero_padding(source, len(before))) is not None:
        source = source.args[0]
        for axis in range(len(padding) // 2):
            before[-1 - axis] += padding[2 * axis]
            after[-1 - axis] += padding[2 * axis + 1]
    fields = {"stride": site.spatial("stride"), "dilation": dilation, "groups": site["groups"]}
    fields |= {"pad_before": tuple(before), "pad_after": tuple(after)}
    return [Piece(Op("convolution", fields, operands), (source,))]


def _zero_padding(node: fx.Node, axes: int) -> list[int] | None:
    if operator_name(node) not in ("pad", "constant_pad_nd"):
        return None
    arguments = Site(node, {}).arguments
    sizes = list(arguments["pad"])
    zeros = arguments.get("mode", "constant") == "constant" and not arguments["value"]
    plain = all(isinstance(size, int) and size >= 0 for size in sizes)
    return sizes if zeros and plain and len(sizes) <= 2 * axes else None


@rule("linear", constants=("weight", "bias"))
def _linear(site: Site) -> Translation:
    return [Piece(Op("linear", {}, site.operands(weights="weight", bias="bias")), (site.x,))]


@rule("batch_norm", constants=("weight", "bias", "running_mean", "running_var"))
def _batch_norm(site: Site) -> Translation:
    if site["training"]:
        return "it uses each batch's own statistics"
    operands = site.operands(
        weights="weight", bias="bias", mean="running_mean", variance="running_var"
    )
    op = Op("batch_norm", {"epsilon": site["eps"]}, operands, norm=Call.of(site.node))
    return [Piece(op, (site.x,))]


def run_layer(op: Op, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if op.kind == "linear":
        return functional.linear(x, weights, bias)
    fields, padding = op.fields, op.fields["pad_before"]
    if padding != fields["pad_after"]:
        x, padding = padded(op, x), 0
    convolve = functional.conv1d if x.ndim == 3 else functional.conv2d
    return convolve(
        x, weights, bias, fields["stride"], padding, fields["dilation"], fields["groups"]
    )


class _Weighted(Simulation):
    """One int32 sum for each output, whatever was folded in. A second input is a fused add."""

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        op, x = self.op, xs[0]
        axis = -1 if op.kind == "linear" else self.fields.get("axis", 1)
        codes, bias, scales = _integers(*_fold(self.ops, x.codes.shape[axis], self.values), x.scale)
        u = x.codes.double()
        if op.kind in LAYERS:
            sums = run_layer(op, u, codes, bias)
        else:
            sums = u * along(codes, axis, u) + along(bias, axis, u)
        t = sums.float().mul_(along(constant(x.scale * scales.double() / scale), axis, sums))
        return t if len(xs) == 1 else t.add_(xs[1].codes * constant(xs[1].scale / scale))


class _Layer(_Weighted, kinds=LAYERS):
    def floats(self, xs: list[Tensor]) -> Tensor:
        tensors = self.op.tensors(self.values)
        return run_layer(self.op, xs[0], tensors["weights"], tensors.get("bias"))


class _BatchNorm(_Weighted, kinds=["batch_norm"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        x, tensors, norm = xs[0], self.op.tensors(self.values), self.op.norm
        if "mean" not in self.op.operands:  # A multiplication by a constant vector.
            return x * along(tensors["weights"], 1, x)
        mean, variance, epsilon = tensors["mean"], tensors["variance"], self.fields["epsilon"]
        weights, bias = tensors["weights"], tensors["bias"]
        trains = norm is not None and norm.trains(self.mode)
        momentum = norm.momentum(self.mode) if norm is not None else 0.0
        return functional.batch_norm(x, mean, variance, weights, bias, trains, momentum, epsilon)


class _Bias(_Weighted, kinds=["bias"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return xs[0] + along(self.op.tensors(self.values)["bias"], self.fields["axis"], xs[0])


def _fold(ops: Sequence[Op], channels: int, values: Values) -> tuple[Tensor, Tensor]:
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

"""Adding and multiplying tensors, and scaling one."""

import torch
from torch import Tensor, fx

from roundel.torch._int8.ops.op import Op, Operand
from roundel.torch._int8.ops.recognition import (
    Piece,
    Site,
    Translation,
    rule,
    shape_of,
)
from roundel.torch._int8.ops.simulation import Coded, Simulation, constant
from roundel.torch._int8.tracing.capture import operator_name


@rule("add", "sub", "mul", "div", free=("other",))
def _arithmetic(site: Site) -> Translation:
    name, a, b = operator_name(site.node), site.x, site.arguments["other"]
    if site.arguments.get("alpha", 1) != 1 or site.arguments.get("rounding_mode"):
        return "it has an alpha or a rounding mode"
    if site.is_constant(a) and name in ("add", "mul"):
        a, b = b, a
    if site.is_constant(b):
        return _with_constant(site, name, a, b)
    if name == "div" or not isinstance(b, fx.Node):
        return "it divides by a tensor, or by zero"
    if name == "sub":
        return [Piece(Op("scale", {"factor": -1.0}), (b,)), Piece(Op("add"), (a, None))]
    return [Piece(Op("add" if name == "add" else "multiply"), (a, b))]


def _with_constant(site: Site, name: str, x: fx.Node, constant: fx.Node) -> Translation:
    shape, value = shape_of(site.node), site.constants[constant.name]
    sizes = (1,) * (len(shape) - value.ndim) + tuple(value.shape)
    axis, *others = [axis for axis, size in enumerate(sizes) if size != 1] or [1]
    if others or axis == 0 or value.dtype != torch.float32:
        return "its constant is not a float32 vector along one axis"
    if not value.isfinite().all() or (name == "div" and not value.all()):
        return "its constant makes values that are not finite"
    if name in ("add", "sub"):
        bias = Operand(constant.name, shape[axis], "negated" if name == "sub" else "plain")
        return [Piece(Op("bias", {"axis": axis}, {"bias": bias}), (x,))]
    if axis != 1:
        return "its constant does not lie along the channels"
    weights = Operand(constant.name, shape[1], "reciprocal" if name == "div" else "plain")
    return [Piece(Op("batch_norm", {"epsilon": 0.0}, {"weights": weights}), (x,))]


class _Add(Simulation, kinds=["add"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return xs[0] + xs[1]

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        a, b = xs
        return a.codes * constant(a.scale / scale) + b.codes * constant(b.scale / scale)


class _Multiply(Simulation, kinds=["multiply"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return xs[0] * xs[1]

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        a, b = xs
        return a.codes * b.codes * constant(a.scale * b.scale / scale)


class _Scale(Simulation, kinds=["scale"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return xs[0] * float(self.fields["factor"])

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        return xs[0].codes * constant(self.fields["factor"] * xs[0].scale / scale)

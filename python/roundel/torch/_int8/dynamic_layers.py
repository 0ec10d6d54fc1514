"""Layers between float tensors, whose input gets its int8 scales anew for each token.

docs/reference/int8-formulas.md has the formulas. `DynamicLayer.exact` works them out with
torch's operators alone, and `DeployedLayer` runs them on the library's.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from roundel import quantize
from roundel._scheme import derive
from roundel._storage import Packed
from roundel.torch._int8.ops.op import Op, padded
from roundel.torch._int8.ops.weighted import run_layer
from roundel.torch._int8.program import EVAL, Mode, Step, Values
from roundel.torch._operators.packed import as_tensors, linear

BLOCK = 32
_LEAST_FLOAT = 2.0**-149


class Scales(IntEnum):
    """What has a scale of its own, in both operands. A plan stores these numbers."""

    NONE = 0  # The layer runs in float.
    ROWS = 1
    BLOCKS = 2


_SCHEMES = {Scales.ROWS: derive("int8", group="row"), Scales.BLOCKS: derive("int8", group=BLOCK)}


@dataclass(frozen=True, eq=False)
class DynamicLayer:
    """A linear layer or a convolution of one group, as a matmul over `width` terms.

    Each term of the input is divided by `2**shifts`, and its weights are multiplied by that.
    """

    key: str
    op: Op
    source: str
    width: int
    window: tuple[int, ...] = ()
    scales: Scales = Scales.NONE
    shifts: Tensor | None = None

    @property
    def reads(self) -> list[str]:
        return [self.source, *self.op.constants]

    def __call__(self, values: Values, mode: Mode = EVAL) -> Tensor:
        """In float."""
        tensors = self.op.tensors(values)
        return run_layer(self.op, values[self.source], tensors["weights"], tensors.get("bias"))

    def rows(self, x: Tensor) -> Tensor:
        """The input with its terms along the last axis. A convolution's token is a window."""
        if self.window:
            x, fields = padded(self.op, x), self.op.fields
            steps = zip(self.window, fields["stride"], fields["dilation"], strict=True)
            for axis, (size, stride, gap) in enumerate(steps, 2):
                x = x.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
            x = x.movedim(1, 1 + len(self.window)).flatten(1 + len(self.window))
        return x if self.shifts is None else x * _powers(-self.shifts, x)

    def restore(self, y: Tensor) -> Tensor:
        """The result of a matmul on `rows`, laid out as the layer's output."""
        return y.movedim(-1, 1).contiguous() if self.window else y

    def operands(self, values: Values) -> tuple[Tensor, Tensor | None]:
        """The weights as a matrix for `rows`, and the bias."""
        tensors = self.op.tensors(values)
        weights = tensors["weights"].flatten(1)
        weights = weights if self.shifts is None else weights * _powers(self.shifts, weights)
        return weights, tensors.get("bias")

    def rounded(self, values: Values) -> Tensor:
        """In float32, with straight-through gradients."""
        weights, bias = self.operands(values)
        x = self.rows(values[self.source].float())
        return self.restore(functional.linear(self._round(x), self._round(weights), bias))

    def exact(self, values: Values) -> Tensor:
        weights, bias = self._finite_operands(values)
        x = self.rows(values[self.source])
        (q_x, s_x), (q_w, s_w) = self._codes(x.reshape(-1, self.width)), self._codes(weights)
        y = x.new_zeros(len(q_x), len(q_w))
        for group in range(q_w.shape[1]):
            sums = (q_x[:, group].double() @ q_w[:, group].double().T).float().add_(0.0)
            term = sums.mul_(s_w[:, group, 0]).mul_(s_x[:, group])
            y = term if self.scales == Scales.ROWS else y.add_(term)
        y = y if bias is None else y.add_(bias)
        return self.restore(y.reshape(*x.shape[:-1], len(q_w)))

    def _finite_operands(self, values: Values) -> tuple[Tensor, Tensor | None]:
        operands = self.operands(values)
        if not all(each is None or each.isfinite().all() for each in operands):
            raise ValueError(f"the weights of {self.op.name!r} are not all finite")
        return operands

    def _codes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """With the last axis split in groups; and each group's scale."""
        x = torch.unflatten(x, -1, (-1, BLOCK if self.scales == Scales.BLOCKS else self.width))
        largest = x.abs().amax(-1, keepdim=True)
        scales = (largest.double() / 127).float().clamp_(min=_LEAST_FLOAT)
        codes = (x / scales).round_().clamp_(-127, 127)
        return codes, scales.masked_fill_(largest == 0, 0).masked_fill_(largest.isinf(), math.nan)

    def _round(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            codes, scales = self._codes(x)
            error = codes.mul_(scales).flatten(-2).sub_(x)
        return x + error


def _powers(shifts: Tensor, like: Tensor) -> Tensor:
    """Made from their bits, as a power function need not be exact."""
    return ((shifts.to(like.device, torch.int32) + 127) << 23).view(torch.float32)


@dataclass(frozen=True, eq=False)
class DeployedLayer:
    """A dynamic layer in a converted model, which holds the tensors that `pack` gives."""

    layer: DynamicLayer

    @property
    def key(self) -> str:
        return self.layer.key

    @property
    def paths(self) -> list[str]:
        """Those of its tensors in the module, which are also their keys."""
        parts = ["codes", "scales", *(["bias"] if "bias" in self.layer.op.operands else [])]
        form = self.layer.scales.name.lower()
        return [f"_packed.{self.key}.{form}_{part}" for part in parts]

    @property
    def reads(self) -> list[str]:
        return [self.layer.source, *self.paths]

    def pack(self, values: Values) -> Values:
        weights, bias = self.layer._finite_operands(values)
        packed = as_tensors(quantize(weights.cpu(), _SCHEMES[self.layer.scales]))
        parts: list[Any] = [packed.codes, packed.scales, *([] if bias is None else [bias])]
        parts = [each.to(weights.device).contiguous() for each in parts]
        return dict(zip(self.paths, parts, strict=True))

    def __call__(self, values: Values, mode: Mode = EVAL) -> Tensor:
        layer, (codes, scales, *bias) = self.layer, (values[path] for path in self.paths)
        scheme, shape = _SCHEMES[layer.scales], (codes.numel() // layer.width, layer.width)
        weights = Packed(scheme, "native", shape, codes, scales)
        x = layer.rows(values[layer.source])
        return layer.restore(linear(x, weights, bias[0] if bias else None, scheme))


def is_int8(step: object) -> bool:
    return isinstance(step, DynamicLayer) and step.scales != Scales.NONE


def step_exact(step: Step, values: Values, mode: Mode) -> Any:
    return (
        step.exact(values)
        if isinstance(step, DynamicLayer) and is_int8(step)
        else step(values, mode)
    )


def step_rounded(step: Step, values: Values, mode: Mode) -> Any:
    if isinstance(step, DynamicLayer) and is_int8(step):
        return step.rounded(values)
    return step(values, mode)

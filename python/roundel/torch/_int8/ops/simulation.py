"""How an op is computed in torch, and the table of simulations: one for each kind of op.

Codes follow docs/reference/int8-formulas.md with torch's own operators. Nothing here calls the
library, so agreement with it is evidence. Codes are held as whole numbers in float32, and every
zero point is 0.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from roundel.torch._int8.ops.op import Op
from roundel.torch._int8.program import EVAL, Mode, Values

SIMULATIONS: dict[str, type["Simulation"]] = {}

_LARGEST_CONSTANT = 2.0**64


class Coded(NamedTuple):
    codes: Tensor
    scale: float

    def dequantize(self) -> Tensor:
        return (self.codes * self.scale).contiguous()


def constant(value: Tensor | float) -> Tensor:
    """A factor of the formulas: worked out in float64, and rounded once."""
    exact = torch.as_tensor(value, dtype=torch.float64)
    return exact.clamp(-_LARGEST_CONSTANT, _LARGEST_CONSTANT).float()


class Simulation:
    """A subclass serves the `kinds` of op that its class statement names."""

    def __init_subclass__(cls, kinds: Iterable[str] = ()) -> None:
        SIMULATIONS.update(dict.fromkeys(kinds, cls))

    def __init__(self, ops: Sequence[Op], values: Values, mode: Mode) -> None:
        self.op, self.ops, self.fields = ops[0], ops, ops[0].fields
        self.values, self.mode = values, mode

    def floats(self, xs: list[Tensor]) -> Tensor:
        """The result of `op`, with nothing rounded."""
        raise NotImplementedError

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        """The formulas' `t`: the result of all `ops` in steps of `scale`, before it is rounded."""
        raise NotImplementedError


class Move(Simulation):
    """An operator that only picks and places values, so that `floats` serves for codes too."""


def simulate(ops: Sequence[Op], values: Values, mode: Mode = EVAL) -> Simulation:
    """That of the first op. The others are those that the library has fused into it."""
    return SIMULATIONS[ops[0].kind](ops, values, mode)

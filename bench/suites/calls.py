"""What a call costs when there is next to nothing to round, beside torch's cheapest operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

import roundel
from bench.agreement import same_but_for_ties
from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from roundel.torch import Quantizer

NEG = "torch.neg"
QTORCH = "qtorch"
SIZE = 16

Function: TypeAlias = Callable[[Tensor], Tensor]


def _functions(rounding: str, peers: bool) -> dict[str, Function]:
    scheme = f"e4m3:rounding={rounding}"
    functions: dict[str, Function] = {
        ROUNDEL: lambda x: roundel.round(x, scheme),
        NEG: lambda x: torch.neg(x),  # Wrapped as the others are.
    }
    if peers:
        from qtorch.quant import float_quantize

        functions[QTORCH] = lambda x: float_quantize(x, 4, 3, rounding)
    return functions


def _differentiable(rounding: str, peers: bool) -> dict[str, Function]:
    functions = _functions(rounding, False)
    if peers:
        import qtorch.quant

        functions[QTORCH] = qtorch.quant.quantizer(qtorch.FloatingPoint(4, 3), None, rounding)
    return functions


class _Neg(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.neg(x)


def _modules(rounding: str, peers: bool) -> dict[str, Function]:
    scheme = f"e4m3:rounding={rounding}"
    modules: dict[str, Function] = {ROUNDEL: Quantizer(scheme, scheme), NEG: _Neg()}
    if peers:
        import qtorch.quant

        number = qtorch.FloatingPoint(4, 3)
        modules[QTORCH] = qtorch.quant.Quantizer(number, number, rounding, rounding)
    return modules


@dataclass(frozen=True)
class _Builder:
    functions: Callable[[str, bool], dict[str, Function]]
    rounding: str
    record: bool = False
    backward: bool = False

    def __call__(self, setting: Setting) -> Workload:
        values = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
        functions = self.functions(self.rounding, setting.peers)
        if setting.peers:
            _check(values, self.functions("nearest", True))
        x = values.clone().requires_grad_(self.record)
        return Workload(1, {name: self._call(each, x, values) for name, each in functions.items()})

    def _call(self, function: Function, x: Tensor, upstream: Tensor) -> Call:
        if self.backward:
            return lambda: torch.autograd.grad(function(x), x, upstream)
        return lambda: function(x)


def _check(x: Tensor, functions: dict[str, Any]) -> None:
    """Sixteen values cannot show a bias, so the two sides are compared rounding to nearest."""
    if problem := same_but_for_ties(x.numpy(), functions[ROUNDEL](x).numpy(), functions[QTORCH](x)):
        raise BenchError(f"{QTORCH} and Roundel disagree: {problem}")


def _case(name: str, title: str, builder: _Builder, bound: float | None = None) -> Case:
    lead = 1 if builder.rounding == "stochastic" else None
    speed_ups = (Target("speed-up", (QTORCH,), lead, threads=threads) for threads in (1, 2))
    return Case(name, title, builder, (Target("time", (NEG,), bound), *speed_ups))


SUITE = Suite(
    heading="A call from PyTorch on {size} values",
    unit=Unit("microseconds per call", 1e6),
    sizes=(str(SIZE),),
    target_sizes=(str(SIZE),),
    cases=(
        _case("call", "round", _Builder(_functions, "nearest"), 2.5),
        _case("call-seeded", "round, drawing a seed", _Builder(_functions, "stochastic"), 5),
        _case(
            "call-recorded", "round, with a gradient", _Builder(_differentiable, "nearest", True)
        ),
        _case("quantizer", "Quantizer, stochastic", _Builder(_modules, "stochastic", True)),
        _case(
            "quantizer-backward",
            "Quantizer, stochastic, forward and backward",
            _Builder(_modules, "stochastic", record=True, backward=True),
        ),
    ),
)

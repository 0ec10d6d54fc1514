"""Low-precision accumulation, beside a float32 matmul and a loop of torch operations."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import roundel
from bench.agreement import same_values
from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from roundel.torch import rounded_matmul

FLOAT32 = "float32 mm"
LOOP = "torch loop"
CHUNK = 64
# M x K x N: a square, a linear layer, and a 3 x 3 convolution's output and weight gradient.
SIZES = ("256x256x256", "128x1024x512", "32x144x6272", "32x6272x144")


def _loop_in_half(a: Tensor, b: Tensor) -> Tensor:
    """fp16 holds each product of these e4m3 values, and torch rounds each fp16 sum correctly."""
    columns, rows = a.half().T.unsqueeze(2), b.half()
    total = rows.new_zeros(len(a), b.shape[1])
    for start in range(0, len(b), CHUNK):
        inner = torch.zeros_like(total)
        for k in range(start, min(start + CHUNK, len(b))):
            inner.addcmul_(columns[k], rows[k])
        total += inner
    return total.float()


def _loop_in_single(a: Tensor, b: Tensor) -> Tensor:
    """A float32 multiplication, then a float32 addition, for each k."""
    total = a.new_zeros(len(a), b.shape[1])
    for column, row in zip(a.T.unsqueeze(2), b, strict=True):
        total += column * row
    return total


@dataclass(frozen=True)
class _Builder:
    operands: str
    accumulator: str
    product: str | None = None
    chunk: int | None = None
    loop: Callable[[Tensor, Tensor], Tensor] | None = None

    def __call__(self, setting: Setting) -> Workload:
        rows, depth, columns = map(int, setting.size.split("x"))
        generator = torch.Generator().manual_seed(0)
        a = roundel.round(torch.randn(rows, depth, generator=generator), self.operands)
        b = roundel.round(torch.randn(depth, columns, generator=generator), self.operands)
        ours = functools.partial(
            rounded_matmul, a, b, self.accumulator, product=self.product, chunk=self.chunk, seed=1
        )
        calls: dict[str, Call] = {ROUNDEL: ours, FLOAT32: functools.partial(torch.mm, a, b)}
        if setting.peers and self.loop:
            if problem := same_values(a.numpy(), ours().numpy(), self.loop(a, b)):
                raise BenchError(f"the {LOOP} and Roundel disagree: {problem}")
            calls[LOOP] = functools.partial(self.loop, a, b)
        return Workload(2 * rows * depth * columns, calls)


def _case(name: str, title: str, builder: _Builder) -> Case:
    targets = (Target("time", (FLOAT32,)), Target("speed-up", (LOOP,)), Target("threads"))
    return Case(name, title, builder, targets)


SUITE = Suite(
    heading="Low-precision accumulation",
    unit=Unit("GOP/s", 1e9, rate=True),
    sizes=SIZES,
    target_sizes=(),
    cases=(
        _case(
            "sum-fp16",
            "e4m3 summed in fp16, chunks of 64",
            _Builder("e4m3", "fp16", chunk=CHUNK, loop=_loop_in_half),
        ),
        _case(
            "sum-stochastic",
            "e4m3 summed in fp16, stochastic",
            _Builder("e4m3", "fp16:rounding=stochastic"),
        ),
        _case(
            "sum-general",
            "float32 products and sums, each rounded",
            _Builder("fp32", "fp32", product="fp32", loop=_loop_in_single),
        ),
    ),
)

"""Looks for slow paths: other dtypes, memory layouts, shapes and schemes, each beside a baseline.

The baseline is the same call on contiguous float32 values from N(0, 1) in rows of 4096. For a case
that tries an unusual scheme, it has the most similar common scheme.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

import roundel
from bench.model import ROUNDEL, Call, Case, Setting, Suite, Target, Unit, Workload

COUNT = 2**24
BASELINE, COPY = "baseline", "copy"

Operation: TypeAlias = Literal["round", "quantize", "dequantize"]
Arrange: TypeAlias = Callable[[Tensor], list[Tensor]]


@functools.cache
def _normal() -> Tensor:
    return torch.randn(COUNT, generator=torch.Generator().manual_seed(0))


def _shaped(*tail: int, then: Callable[[Tensor], Tensor] = lambda x: x) -> Arrange:
    """As many of the values as fill a tensor whose shape ends in `tail`."""
    size = torch.Size(tail).numel()
    return lambda x: [then(x[: COUNT // size * size].view(-1, *tail))]


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _small_tensors(rows: int, columns: int) -> Arrange:
    return lambda x: list(x.view(-1, rows, columns).unbind())


_USUAL = _shaped(4096)


@dataclass(frozen=True)
class _Job:
    operation: Operation
    scheme: str
    arrange: Arrange = _USUAL
    fresh: bool = False

    def calls(self) -> tuple[Call, Call, int]:
        """Roundel's call, torch's copy of the same tensors, and their number of values."""
        tensors, scheme = self.arrange(_normal()), roundel.Scheme(self.scheme)
        outs = [None if self.fresh else torch.zeros_like(x) for x in tensors]
        ours = [self._call(x, scheme, out) for x, out in zip(tensors, outs, strict=True)]
        copies = [self._copy(x, out) for x, out in zip(tensors, outs, strict=True)]
        return _each(ours), _each(copies), sum(x.numel() for x in tensors)

    def _call(self, x: Tensor, scheme: roundel.Scheme, out: Tensor | None) -> Call:
        # A partial with keywords would build a dict for each call, which a user's call does not.
        if self.operation == "round":
            return lambda: roundel.round(x, scheme, seed=1, out=out)
        packed = roundel.quantize(x, scheme, seed=1)
        if self.operation == "dequantize":
            return lambda: packed.dequantize(out=out)
        target = None if self.fresh else packed
        return lambda: roundel.quantize(x, scheme, seed=1, out=target)

    def _copy(self, x: Tensor, out: Tensor | None) -> Call:
        """From the layout that Roundel's call reads to the one it writes. Codes are row-major."""
        if out is None:
            return x.clone
        source = x.contiguous() if self.operation == "dequantize" else x
        target = out.contiguous() if self.operation == "quantize" else out
        return functools.partial(target.copy_, source)


def _each(calls: list[Call]) -> Call:
    def run() -> None:
        for call in calls:
            call()

    return run


def _build(job: _Job, baseline: _Job, setting: Setting) -> Workload:
    ours, copy, count = job.calls()
    return Workload(count, {ROUNDEL: ours, BASELINE: _baseline_call(baseline), COPY: copy})


@functools.lru_cache(maxsize=3)
def _baseline_call(baseline: _Job) -> Call:
    return baseline.calls()[0]


_STOCHASTIC = "e4m3:rounding=stochastic"
_ROWS, _GROUPS = "int8:group=row", "int8:group=32"
_COMMON_CALLS: tuple[tuple[Operation, str], ...] = (
    ("round", "e4m3"),
    ("round", _STOCHASTIC),
    ("round", "mxfp8"),
    ("quantize", _ROWS),
    ("quantize", "nf4"),
    ("dequantize", "mxfp4"),
)

# Each of these is tried with every one of the common calls.
_TENSORS: dict[str, Arrange] = {
    "bfloat16": _shaped(4096, then=Tensor.bfloat16),
    "float16": _shaped(4096, then=Tensor.half),
    "transposed": _shaped(4096, then=Tensor.t),
    "transposed bfloat16": _shaped(4096, then=lambda x: x.bfloat16().t()),
    "channels-last": _shaped(64, 56, 56, then=_channels_last),
    "channels-last RGB": _shaped(3, 224, 224, then=_channels_last),
    "rows of 9": _shaped(9),
    "rows of 64": _shaped(64),
    "rows of 100": _shaped(100),
    "rows of 4097": _shaped(4097),
    "subnormal": _shaped(4096, then=lambda x: x * 2.0**-130),
    "some subnormal": _shaped(4096, then=lambda x: torch.where(x > 1.5, x * 2.0**-130, x)),
    "tensors of 4096": _small_tensors(16, 256),
}

# The name, the scheme, its baseline's and the tensor.
_SCHEMES: tuple[tuple[str, str, str, Arrange], ...] = (
    ("axis 1 of 56x56", "int8:group=axis1", _ROWS, _shaped(64, 56, 56)),
    ("axis 1 of 7x7", "int8:group=axis1", _ROWS, _shaped(512, 7, 7)),
    (
        "axis 1, channels-last",
        "int8:group=axis1",
        _ROWS,
        _shaped(64, 56, 56, then=_channels_last),
    ),
    ("last axis", "int8:group=axis-1", _ROWS, _USUAL),
    ("groups of 16", "int8:group=16", _GROUPS, _USUAL),
    ("4-bit groups of 16", "int4:group=16", "int4:group=32", _USUAL),
    ("3 bits", "int3:group=32", _GROUPS, _USUAL),
    ("5 bits", "int5:group=32", _GROUPS, _USUAL),
    ("6 bits", "mxfp6", "mxfp8", _USUAL),
    ("up", "e4m3:rounding=up", "e4m3", _USUAL),
    ("down", f"{_GROUPS},rounding=down", _GROUPS, _USUAL),
    ("toward zero", "e4m3:rounding=toward_zero", "e4m3", _USUAL),
)


def _jobs() -> Iterator[tuple[str, _Job, _Job]]:
    for operation, scheme in _COMMON_CALLS:
        baseline = _Job(operation, scheme)
        for name, arrange in _TENSORS.items():
            yield name, dataclasses.replace(baseline, arrange=arrange), baseline
        yield "fresh", dataclasses.replace(baseline, fresh=True), baseline
    operations: tuple[Operation, ...] = ("round", "quantize", "dequantize")
    for name, scheme, usual, arrange in _SCHEMES:
        for operation in operations:
            yield name, _Job(operation, scheme, arrange), _Job(operation, usual)


def _case(name: str, job: _Job, baseline: _Job) -> Case:
    title = f"{job.operation} {job.scheme}, {name}"
    # At most 3 times the baseline, or 1.5 times a copy of the same tensors if that is longer.
    target = Target("slowdown", (BASELINE, COPY), 3)
    slug = re.sub(r"\W+", "-", title)
    return Case(slug, title, functools.partial(_build, job, baseline), (target,))


SUITE = Suite(
    unit=Unit("ns per element", 1e9),
    sizes=("16M",),
    target_sizes=("16M",),
    cases=tuple(_case(*each) for each in _jobs()),
    # The allocator stays as users have it. All cases but the fresh ones write to `out=`.
    only=(1, "fresh"),
)

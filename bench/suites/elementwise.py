"""Rounding, quantizing and dequantizing N(0, 1) values in rows of 4096, beside a plain copy."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

import roundel
from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from bench.peers import elementwise as peers

ROW = 4096
SIZES = {"32K": 2**15, "1M": 2**20, "16M": 2**24}
COPY = "copy_"
TWO_THREADS = 1.7

# Makes Roundel's call from the input, the scheme, and an output to reuse (None for fresh ones).
Operation: TypeAlias = Callable[[Tensor, roundel.Scheme, Tensor | None], Call]


def _round(x: Tensor, scheme: roundel.Scheme, out: Tensor | None) -> Call:
    return functools.partial(roundel.round, x, scheme, seed=1, out=out)


def _quantize(x: Tensor, scheme: roundel.Scheme, out: Tensor | None) -> Call:
    packed = None if out is None else roundel.quantize(x, scheme)
    return functools.partial(roundel.quantize, x, scheme, seed=1, out=packed)


def _dequantize(x: Tensor, scheme: roundel.Scheme, out: Tensor | None) -> Call:
    return functools.partial(roundel.quantize(x, scheme).dequantize, out=out)


@functools.cache
def _normal(size: str) -> Tensor:
    return torch.randn(SIZES[size] // ROW, ROW, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class _Builder:
    operation: Operation
    scheme: str
    rivals: Sequence[peers.Peer] = ()
    arrange: Callable[[Tensor], Tensor] = lambda x: x

    def __call__(self, setting: Setting) -> Workload:
        x = self.arrange(_normal(setting.size))
        out = x.new_zeros(x.shape) if setting.memory == "warm" else None
        ours = self.operation(x, roundel.Scheme(self.scheme), out)
        calls: dict[str, Call] = {
            ROUNDEL: ours,
            COPY: lambda: (x.new_empty(x.shape) if out is None else out).copy_(x),
        }
        answer = ours()
        if setting.peers:
            calls |= {peer.name: _checked(peer, x, answer) for peer in self.rivals}
        return Workload(x.numel(), calls)


def _checked(peer: peers.Peer, x: Tensor, answer: Any) -> Call:
    call = peer.prepare(x)
    ours = answer.numpy() if isinstance(answer, Tensor) else answer
    if problem := peer.check(x.numpy(), ours, call()):
        raise BenchError(f"{peer.name} and Roundel disagree: {problem}")
    return call


def _case(
    name: str,
    title: str,
    builder: _Builder,
    *,
    copies: float | None = None,
    speed_ups: Mapping[str, float] = {},
    two_threads: float | None = None,
) -> Case:
    """A case that also reports, with no bound, its speed-up over each peer that has no target."""
    targets = (
        *(Target("time", (COPY,), copies, threads=threads) for threads in (1, 2)),
        *(Target("speed-up", (peer.name,), speed_ups.get(peer.name)) for peer in builder.rivals),
        Target("threads", bound=two_threads),
    )
    return Case(name, title, builder, targets)


# Only the kernels that are bound by arithmetic, not by memory, have a target on two threads.
_WITH_PEERS = (
    _case(
        "e4m3",
        "round to e4m3",
        _Builder(_round, "e4m3", peers.E4M3),
        copies=1.2,
        speed_ups={peers.COMPILED: 1.3, peers.QTORCH: 25},
    ),
    _case(
        "stochastic",
        "round to e4m3, stochastic",
        _Builder(_round, "e4m3:rounding=stochastic", peers.E4M3_STOCHASTIC),
        copies=1.5,
        speed_ups={peers.QTORCH: 50},
        two_threads=TWO_THREADS,
    ),
    _case(
        "fixed",
        "round to fixed point",
        _Builder(_round, "fixed:wl=8,fl=4", peers.FIXED),
        copies=1.15,
        speed_ups={peers.FAKE_QUANTIZE: 10},
    ),
    _case(
        "bfp",
        "round to bfp, per row",
        _Builder(_round, "bfp:wl=8,group=row", peers.BFP),
        copies=1.6,
        speed_ups={peers.QTORCH: 30},
    ),
    _case(
        "mxfp8",
        "round to mxfp8",
        _Builder(_round, "mxfp8", peers.MXFP8),
        copies=1.1,
        speed_ups={peers.TORCHAO: 9},
        two_threads=TWO_THREADS,
    ),
    _case(
        "mxfp4",
        "quantize to mxfp4",
        _Builder(_quantize, "mxfp4", peers.MXFP4),
        copies=1.2,
        speed_ups={peers.TORCHAO: 15},
        two_threads=TWO_THREADS,
    ),
    _case(
        "nvfp4",
        "quantize to nvfp4",
        _Builder(_quantize, "nvfp4", peers.NVFP4),
        copies=2.0,
        speed_ups={peers.TORCHAO: 15},
        two_threads=TWO_THREADS,
    ),
    _case(
        "int8",
        "quantize to int8, per row",
        _Builder(_quantize, "int8:group=row", peers.INT8),
        copies=1.1,
        speed_ups={peers.TORCH: 4.5},
    ),
    _case("to-q8_0", "quantize to q8_0", _Builder(_quantize, "q8_0", peers.Q8_0), copies=1.0),
    _case("to-q4_0", "quantize to q4_0", _Builder(_quantize, "q4_0", peers.Q4_0)),
    _case(
        "dynamic8",
        "quantize to dynamic8",
        _Builder(_quantize, "dynamic8", peers.DYNAMIC8),
        copies=1.4,
        speed_ups={peers.BITSANDBYTES: 3},
        two_threads=TWO_THREADS,
    ),
    _case(
        "nf4",
        "quantize to nf4",
        _Builder(_quantize, "nf4", peers.NF4),
        copies=1.2,
        speed_ups={peers.BITSANDBYTES: 30},
        two_threads=TWO_THREADS,
    ),
    _case(
        "dequantize-dynamic8",
        "dequantize dynamic8",
        _Builder(_dequantize, "dynamic8", peers.FROM_DYNAMIC8),
        copies=1.0,
        speed_ups={peers.BITSANDBYTES: 1},
    ),
    _case(
        "dequantize-nf4",
        "dequantize nf4",
        _Builder(_dequantize, "nf4", peers.FROM_NF4),
        copies=0.7,
    ),
)

_ALONE = (
    _case("dequantize-mxfp4", "dequantize mxfp4", _Builder(_dequantize, "mxfp4")),
    _case("dequantize-nvfp4", "dequantize nvfp4", _Builder(_dequantize, "nvfp4")),
    _case("dequantize-int8", "dequantize int8, per row", _Builder(_dequantize, "int8:group=row")),
    _case("bfloat16", "round bfloat16 to e4m3", _Builder(_round, "e4m3", arrange=Tensor.bfloat16)),
    _case("float16", "round float16 to e4m3", _Builder(_round, "e4m3", arrange=Tensor.half)),
    _case("float64", "round float64 to e4m3", _Builder(_round, "e4m3", arrange=Tensor.double)),
    _case(
        "custom-float",
        "round to a custom float",
        _Builder(_round, "float:exp=5,man=6,bias=9"),
        copies=1.2,
    ),
    _case("directed", "round to e4m3, up", _Builder(_round, "e4m3:rounding=up")),
    _case("transposed", "round to e4m3, transposed", _Builder(_round, "e4m3", arrange=Tensor.t)),
)

SUITE = Suite(
    heading="Rounding and packing {size} values",
    unit=Unit("ns per element", 1e9),
    sizes=tuple(SIZES),
    target_sizes=("16M",),
    cases=_WITH_PEERS + _ALONE,
)

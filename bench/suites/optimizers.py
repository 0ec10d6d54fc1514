"""A step of each optimizer on float32 weights, beside torch's and bitsandbytes'.

A step has no output, so "fresh" differs from "warm" only for a peer that allocates temporaries.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from bench import record
from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from bench.state_formats import FOUR_BITS
from roundel.torch import optim

Maker: TypeAlias = Callable[..., Any]
"""Makes an optimizer of a list of weights."""
Shapes: TypeAlias = tuple[tuple[int, ...], ...]

COUNT = 2**24
ONE_TENSOR: Shapes = ((4096, 4096),)
SMALL_TENSORS: Shapes = ((128, 127), (128,)) * 1024

# Tolerances: how far a few steps may end from those on Roundel's float32 state, as a share of the
# distance moved. Roundings of the weights make up to 1e-5 of it. Stored state is off by about half
# a unit of its last bit: 2^-8 in bfloat16, 2^-4 in 8 bits and 2^-2 in 4.
FLOAT32, BFLOAT16, BITS_8, BITS_4 = 1e-4, 2**-8, 2**-4, 2**-2
# The default state gives all but one or two of its mantissa bits to range.
DEFAULT_STATE = 2**-3
# Lion takes a sign, so the one value in a few hundred that 8 bits carry over zero is off by 2.
SIGNS = 2**-2

# Memory bounds torch's fused Adam and arithmetic bounds Roundel's, so the target follows the lanes.
OVER_FUSED = {"avx512": 1.2, "avx2": 0.7}


@dataclass(frozen=True)
class _Side:
    name: str
    make: Maker
    tolerance: float = FLOAT32


def _adam_8bit(weights: list[Tensor]) -> Any:
    from bitsandbytes.optim import adam

    make: Maker = adam.Adam8bit
    return make(weights)


TORCH = _Side("torch", torch.optim.Adam)
FUSED = _Side("torch fused", functools.partial(torch.optim.Adam, fused=True))
BITSANDBYTES = _Side("bitsandbytes", _adam_8bit, BITS_8)


@functools.cache
def _normal(seed: int, count: int) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def _distance_moved(make: Maker) -> Tensor:
    """Four steps on new gradients each, since the first step reads no stored state."""
    start = 0.02 * _normal(0, 2**16)
    weight = start.clone().requires_grad_()
    optimizer = make([weight])
    for seed in range(1, 5):
        weight.grad = _normal(seed, len(start)).clone()
        optimizer.step()
    return weight.detach() - start


def _check(side: _Side, expected: Tensor) -> None:
    error = float(torch.dist(_distance_moved(side.make), expected) / expected.square().sum().sqrt())
    if not error <= side.tolerance:
        raise BenchError(
            f"{side.name} is {error:.2g} of its way from Roundel's steps on float32 state, but "
            f"must be within {side.tolerance:.2g}"
        )


def _stepper(make: Maker, shapes: Shapes) -> Call:
    sizes = [torch.Size(shape).numel() for shape in shapes]
    gradients = _normal(0, COUNT)
    weights = []
    for shape, gradient in zip(shapes, gradients.split_with_sizes(sizes), strict=True):
        weights.append((0.02 * gradient).view(shape).requires_grad_())
        weights[-1].grad = gradient.view(shape)
    step: Call = make(weights).step
    step()  # The first one makes the state.
    return step


# Cases that follow each other share their peers.
_peer_stepper = functools.lru_cache(maxsize=3)(_stepper)


def _build(ours: _Side, peers: Sequence[_Side], shapes: Shapes, setting: Setting) -> Workload:
    peers = peers if setting.peers else ()
    expected = _distance_moved(functools.partial(ours.make, state="float32"))
    for side in (ours, *peers):
        _check(side, expected)
    calls = {peer.name: _peer_stepper(peer.make, shapes) for peer in peers}
    return Workload(COUNT, {ROUNDEL: _stepper(ours.make, shapes), **calls})


def _case(
    name: str,
    title: str,
    make: Maker,
    speed_ups: Mapping[_Side, float | None],
    *,
    tolerance: float = DEFAULT_STATE,
    two_threads: float | None = None,
    also_on_two: _Side | None = None,
    shapes: Shapes = ONE_TENSOR,
) -> Case:
    targets = (
        *(Target("speed-up", (peer.name,), bound) for peer, bound in speed_ups.items()),
        *(
            Target("speed-up", (peer.name,), bound, threads=2)
            for peer, bound in speed_ups.items()
            if peer is also_on_two
        ),
        Target("threads", bound=two_threads),
        Target("scratch", bound=1),
    )
    ours = _Side(ROUNDEL, functools.partial(make, seed=0), tolerance)
    return Case(name, title, functools.partial(_build, ours, tuple(speed_ups), shapes), targets)


def _adam(state: str | tuple[str, str], rounding: str = "stochastic") -> Maker:
    return functools.partial(optim.Adam, state=state, state_rounding=rounding)


def _with_momentum(make: Maker, lr: float) -> Maker:
    return functools.partial(make, lr=lr, momentum=0.9)


_TORCH_SGD = _Side(TORCH.name, _with_momentum(torch.optim.SGD, 1e-3))
_REPORTED: dict[_Side, float | None] = {TORCH: None, FUSED: None}

_ADAM = (
    _case(
        "adam",
        "Adam, default state",
        optim.Adam,
        {BITSANDBYTES: None, TORCH: 1, FUSED: OVER_FUSED.get(record.backend(), 1)},
        two_threads=1.7,
        also_on_two=FUSED,
    ),
    _case(
        "adam-dynamic8-nearest",
        "Adam, dynamic8, nearest",
        _adam("dynamic8", "nearest"),
        {BITSANDBYTES: 4, TORCH: 1.4, FUSED: None},
        tolerance=BITS_8,
        two_threads=1.7,
    ),
    _case(
        "adam-dynamic8",
        "Adam, dynamic8, stochastic",
        _adam("dynamic8"),
        _REPORTED,
        tolerance=BITS_8,
    ),
    _case("adam-bfloat16", "Adam, bfloat16", _adam("bfloat16"), _REPORTED, tolerance=BFLOAT16),
    _case("adam-4bit", "Adam, 4 bits", _adam(FOUR_BITS), _REPORTED, tolerance=BITS_4),
    _case("adam-float32", "Adam, float32", _adam("float32"), _REPORTED, tolerance=FLOAT32),
    _case(
        "adam-small-tensors",
        f"Adam, {len(SMALL_TENSORS)} small tensors",
        optim.Adam,
        {BITSANDBYTES: None, **_REPORTED},
        shapes=SMALL_TENSORS,
    ),
)

_OTHER_RULES = (
    _case(
        "sgd",
        "SGD with momentum",
        _with_momentum(optim.SGD, 1e-3),
        {_TORCH_SGD: 1},
        also_on_two=_TORCH_SGD,
    ),
    _case("rmsprop", "RMSprop", optim.RMSprop, {_Side(TORCH.name, torch.optim.RMSprop): None}),
    _case("adagrad", "Adagrad", optim.Adagrad, {_Side(TORCH.name, torch.optim.Adagrad): None}),
    _case("lion", "Lion", optim.Lion, {}, tolerance=SIGNS),
    _case("ademamix", "AdEMAMix", optim.AdEMAMix, {}),
    _case("lamb", "LAMB", optim.LAMB, {}),
    _case("lars", "LARS", _with_momentum(optim.LARS, 1.0), {}),
)

SUITE = Suite(
    heading="An optimizer's step on {size} parameters",
    unit=Unit("ns per parameter", 1e9),
    sizes=("16M",),
    target_sizes=("16M",),
    cases=_ADAM + _OTHER_RULES,
)

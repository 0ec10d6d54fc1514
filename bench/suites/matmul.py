"""Matmuls with packed N x K weights, from float32 to float32. Here N = K is the size.

Every side may repack its weights beforehand. It quantizes its own activations, allocates its
result, and is called from Python once for each matmul, except that ggml keeps its result's memory.
At M = 1 every side cycles through copies of its weights, so they come from memory.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

import roundel
from bench.agreement import Array
from bench.model import (
    READ,
    ROUNDEL,
    BenchError,
    Call,
    Case,
    Setting,
    Suite,
    Target,
    Unit,
    Workload,
)
from bench.peers import ggml
from bench.peers import matmul as peers
from bench.peers.matmul import Maker
from roundel import _core

Peers: TypeAlias = Callable[[roundel.Quantized], Iterator[tuple[str, Maker]]]
Shape: TypeAlias = tuple[int, int]

TORCH, NUMPY = FLOAT32 = ("torch float32", "NumPy float32")
U8U8, U8S8, FBGEMM, ONEDNN = INT8_PEERS = ("ort u8u8", "ort u8s8", "fbgemm", "onednn")
NBITS = "ort MatMulNBits"
BITSANDBYTES, BITSANDBYTES_BF16 = "bitsandbytes", "bitsandbytes AVX-512 BF16"

ROWS = (1, 16, 512)
CYCLE_BYTES = 96 * 2**20  # Three times the last cache of one AMD die.
# Of the result's norm. 8-bit activations with one scale for the tensor are off by about 1%, and
# bfloat16 by less. A wrong layout or scale is off by about 100%.
TOLERANCE = 0.03


@functools.cache
def _normal(seed: int, rows: int, columns: int) -> Array:
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def _ours(w: roundel.Quantized, activations: str | None) -> Maker:
    scheme = activations and roundel.Scheme(activations)

    def make() -> peers.Matmul:
        prepares = scheme or _core.is_worth_preparing(w.scheme, w.layout, w.shape, None)
        own = w.to_layout("prepared") if prepares else copy.deepcopy(w)
        return lambda x: functools.partial(roundel.matmul, x, own, activations=scheme)

    return make


def _int8_peers(w: roundel.Quantized) -> Iterator[tuple[str, Maker]]:
    yield U8U8, peers.onnx_int8(w, signed=False)
    yield U8S8, peers.onnx_int8(w, signed=True)
    for engine in filter(peers.has_engine, (FBGEMM, ONEDNN)):
        yield engine, peers.torch_int8(w, engine)


def ggml_peers(kind: str, w: roundel.Quantized) -> Iterator[tuple[str, Maker]]:
    yield from ggml.matmuls(kind, w).items()


def _w4a8_peers(w: roundel.Quantized) -> Iterator[tuple[str, Maker]]:
    yield NBITS, peers.onnx_int4(w, int8_activations=True)
    yield from ggml_peers("q4_0", w)


def _q4_0_peers(w: roundel.Quantized) -> Iterator[tuple[str, Maker]]:
    yield NBITS, peers.onnx_int4(w, int8_activations=False)


def _nf4_peers(w: roundel.Quantized) -> Iterator[tuple[str, Maker]]:
    values = w.dequantize()
    yield BITSANDBYTES, peers.bitsandbytes_nf4(values, portable=True)
    if peers.has_bfloat16_path():
        yield BITSANDBYTES_BF16, peers.bitsandbytes_nf4(values, portable=False)


@functools.lru_cache(maxsize=1)
def _full_range(shape: Shape) -> tuple[Array, Maker, dict[str, Maker]]:
    codes = np.random.default_rng(2).integers(-128, 128, shape, np.int8)
    ones = np.ones(shape[0], np.float32)
    w = roundel.Quantized.from_parts("int8:group=row", codes.shape, codes=codes, scales=ones)
    return codes, _ours(w, "int8:group=row"), dict(_int8_peers(w))


@functools.cache
def _inexact_peers(rows: int, shape: Shape) -> set[str]:
    """Those that get a sum wrong on whole numbers of the full range, where every scale is 1."""
    codes, ours, others = _full_range(shape)
    weights = codes.astype(np.float64).T
    x = np.random.default_rng(3).integers(-128, 128, (rows, shape[1])).astype(np.float32)
    x[:, :2] = -128, 127

    def is_exact(make: Maker, x: Array) -> bool:
        sums = x[:16].astype(np.float64) @ weights
        return np.array_equal(np.asarray(make()(x)())[:16], sums.astype(np.float32))

    if not is_exact(ours, x.clip(-127)):  # Its scale is symmetric.
        raise BenchError("Roundel's int8 matmul is not exact")
    return {name for name, make in others.items() if not is_exact(make, x)}


def _reader(count: int) -> Maker:
    def make() -> peers.Matmul:
        values = torch.ones(count // 4)
        return lambda _: values.sum

    return make


def _cycling(make: Maker, x: Array, weight_bytes: int) -> Call:
    count = math.ceil(CYCLE_BYTES / weight_bytes) if len(x) == 1 else 1
    calls = [make()(x) for _ in range(count)]
    if count == 1:
        return calls[0]
    for call in calls:  # Warms each, and leaves the first furthest from the cache.
        call()
    cycle = itertools.cycle(calls)
    return lambda: next(cycle)()


@functools.lru_cache(maxsize=2 * len(ROWS))
def _float32(make: Callable[[Array], Maker], rows: int, shape: Shape) -> Call:
    """Its time does not depend on the weights, so every kind shares it."""
    values = _normal(1, *shape)
    return _cycling(make(values), _normal(0, rows, shape[1]), values.nbytes)


@functools.lru_cache(maxsize=6)  # A sweep comes back to every kind that has peers.
def _prepared(kind: "Kind", shape: Shape, with_peers: bool) -> tuple[int, Array, dict[str, Maker]]:
    """The weights' bytes, their values and each side's matmuls, for any number of rows."""
    w = roundel.quantize(_normal(1, *shape), kind.weights)
    others = dict(kind.peers(w)) if with_peers and kind.peers else {}
    return w.nbytes, w.dequantize(), {ROUNDEL: _ours(w, kind.activations), **others}


@dataclass(frozen=True)
class Kind:
    name: str
    weights: str
    activations: str | None = None
    peers: Peers | None = None

    def build(self, rows: int, shape: Shape, setting: Setting, with_floats: bool) -> Workload:
        x = _normal(0, rows, shape[1])
        nbytes, values, makers = _prepared(self, shape, setting.peers)
        if setting.peers and self.peers is _int8_peers:
            inexact = _inexact_peers(rows, shape)
            makers = {name + " (inexact)" * (name in inexact): m for name, m in makers.items()}
        calls = {name: _cycling(make, x, nbytes) for name, make in makers.items()}
        if with_floats:
            calls[TORCH] = _float32(peers.torch_float32, rows, shape)
        if with_floats and setting.peers:  # torch's BLAS is slow on some processors.
            calls[NUMPY] = _float32(peers.numpy_float32, rows, shape)

        expected = x @ values.T
        for name in makers:
            error = np.linalg.norm(np.asarray(calls[name]()) - expected) / np.linalg.norm(expected)
            if not error <= TOLERANCE:
                raise BenchError(f"{name} is off by {error:.2g}, but must be within {TOLERANCE}")
        if rows == 1:
            calls[READ] = _cycling(_reader(nbytes), x, nbytes)
        return Workload(2 * rows * math.prod(shape), calls)

    def lead(self, rows: int, threads: int = 1, size: str | None = None) -> Target:
        rivals: dict[Peers | None, tuple[str, ...]] = {
            _int8_peers: INT8_PEERS,  # An inexact peer runs under another name, and so drops out.
            _nf4_peers: (BITSANDBYTES, BITSANDBYTES_BF16),
            _w4a8_peers: (NBITS, *ggml.NAMES),
            _q4_0_peers: (NBITS,),
        }
        against = rivals.get(self.peers, ggml.NAMES)
        bound, reading = (1.3, 0.9) if rows == 1 else (1.1, None)
        return Target("speed-up", against, bound, threads=threads, size=size, or_reading=reading)

    def targets(self, rows: int) -> Iterator[Target]:
        for threads in (1, 2) if self.peers else ():
            yield self.lead(rows, threads)
        yield Target("speed-up", FLOAT32, 0.85 if rows == 512 and not self.activations else None)
        yield Target("speed-up", (READ,))
        yield Target("threads")

    def title(self, rows: int | None = None) -> str:
        return f"{self.weights} by {self.activations or 'float32'}" + (
            f", M = {rows}" if rows else ""
        )

    def case(self, rows: int) -> Case:
        def build(setting: Setting) -> Workload:
            return self.build(rows, (int(setting.size),) * 2, setting, with_floats=True)

        return Case(f"{self.name}-m{rows}", self.title(rows), build, tuple(self.targets(rows)))


_KINDS = (
    Kind("w8a8", "int8:group=row", "int8:group=row", _int8_peers),
    Kind("w4a8", "q4_0", "int8:group=32", _w4a8_peers),
    Kind("q8_0-a8", "q8_0", "int8:group=32", functools.partial(ggml_peers, "q8_0")),
    Kind("mxfp4-a8", "mxfp4", "int8:group=32", functools.partial(ggml_peers, "mxfp4")),
    Kind("nf4", "nf4", None, _nf4_peers),
    Kind("q4_0", "q4_0", None, _q4_0_peers),
    Kind("int4", "int4:group=128"),
    Kind("mxfp4", "mxfp4"),
    Kind("int8", "int8:group=row"),
    Kind("q8_0", "q8_0"),
    Kind("e4m3", "e4m3:group=row"),
)
KINDS_WITH_PEERS = tuple(kind for kind in _KINDS if kind.peers)
UNIT = Unit("GOP/s", 1e9, rate=True)

SUITE = Suite(
    heading="Matmuls, weights by activations, N = K = {size}",
    unit=UNIT,
    warm_only=True,
    sizes=("768", "4096"),
    target_sizes=("768", "4096"),
    cases=tuple(kind.case(rows) for kind in _KINDS for rows in ROWS),
)

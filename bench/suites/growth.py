"""Time and peak memory at the usual size and ten times it, against docs/reference/limits.md.

Each measurement has a process of its own, which imports torch only if the operation needs it.
"""

import contextlib
import io
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import ml_dtypes
import numpy as np

import roundel
from bench.model import ROUNDEL, BenchError, Call, Case, Measured, Setting, Suite, Target, Unit
from bench.scratch import peak_bytes
from bench.timing import time_interleaved
from roundel._arrays import Array

SIZES = {"1x": 1, "10x": 10}
ROWS = WIDTH = 4096
MIB = 2**20
OBSERVER_BYTES = 129 * 1024
# Quadratic time would give 10. The margin is for the caches, which hold part of the smaller size.
TARGETS = (Target("growth", bound=1.5), Target("peak", bound=1))


@dataclass(frozen=True)
class _Job:
    work: int
    call: Call
    allowed: int
    """The bytes that the first call may add to the process, results included."""
    whole_process: bool = False
    """Whether `allowed` also covers what the process held before."""


Maker: TypeAlias = Callable[[int, Path], _Job]
"""Takes the multiple of the usual size, and the folder that a case's `write` filled."""


def _normal(rows: int) -> Array:
    return np.tile(np.random.default_rng(0).standard_normal((64, WIDTH), "f4"), (rows // 64, 1))


def _round(scheme: str, group: int | None, times: int, _: Path) -> _Job:
    """`group` is the size of the groups, if the scheme takes a table of them."""
    x = _normal(times * ROWS)
    roundel.round(x[:64], scheme)  # Loads the code.
    table = 32 * x.size // group if group else 0
    return _Job(x.size, lambda: roundel.round(x, scheme), x.nbytes + table + MIB)


def _step(times: int, _: Path) -> _Job:
    import torch

    from roundel.torch.optim import Adam

    def optimizer_for(rows: int) -> Adam:
        weight = torch.from_numpy(_normal(rows)).requires_grad_()
        weight.grad = torch.from_numpy(_normal(rows))
        return Adam([weight])

    small = optimizer_for(64)
    small.step()
    state = small.state_bytes() * times * ROWS // 64
    return _Job(times * ROWS * WIDTH, optimizer_for(times * ROWS).step, state + MIB)


def _write_checkpoint(tensors: int, rows: int, folder: Path) -> None:
    weight = _normal(rows).astype(ml_dtypes.bfloat16)
    roundel.save(folder / "in.safetensors", {f"{i}.weight": weight for i in range(tensors)})


def _quantize(scheme: str, _: int, folder: Path) -> _Job:
    from safetensors import safe_open

    from roundel.cli import main

    source, target = folder / "in.safetensors", folder / "out.safetensors"
    with safe_open(source, "numpy") as file:
        counts = [int(np.prod(file.get_slice(name).get_shape())) for name in file.offset_keys()]

    def call() -> None:
        target.unlink(missing_ok=True)
        with contextlib.redirect_stdout(io.StringIO()):
            if main(["quantize", str(source), "-s", scheme, "-o", str(target)]):
                raise BenchError("roundel quantize failed")

    return _Job(sum(counts), call, 3 * 2 * max(counts) + 64 * MIB, whole_process=True)


def _calibrate(batches: int, samples: int) -> _Job:
    import torch
    from torch import nn

    import roundel.torch

    torch.manual_seed(0)
    model = nn.Sequential()
    for inputs in (3, 16, 16, 16):
        model.extend([nn.Conv2d(inputs, 16, 3, padding=1), nn.ReLU()])
    x = torch.randn(samples, 3, 64, 64)
    prepared = roundel.torch.prepare(model, x[:2])
    roundel.torch.calibrate(prepared, [x[:2]], "percentile")
    activations = 4 * samples * (3 + 16 * len(model)) * 64 * 64
    return _Job(
        batches * x.numel(),
        lambda: roundel.torch.calibrate(
            prepared, (x.clone() for _ in range(batches)), "percentile"
        ),
        activations + len(model) * OBSERVER_BYTES + MIB,
    )


def _more_batches(times: int, _: Path) -> _Job:
    return _calibrate(4 * times, 32)


def _larger_batches(times: int, _: Path) -> _Job:
    return _calibrate(1, 32 * times)


def _measure(make: Maker, times: int, folder: Path) -> Measured:
    job = make(times, folder)
    before, peak = peak_bytes(job.call)
    timing = time_interleaved({ROUNDEL: job.call}, without_faults=False)[ROUNDEL]
    return Measured(job.work, timing, peak if job.whole_process else peak - before, job.allowed)


def _case(
    name: str, title: str, make: Maker, write: Callable[[int, Path], None] | None = None
) -> Case:
    def build(setting: Setting) -> Measured:
        times, spawn = SIZES[setting.size], multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
            if write:
                write(times, Path(folder))
            return process.submit(_measure, make, times, Path(folder)).result()

    return Case(name, title, build, TARGETS)


SUITE = Suite(
    unit=Unit("ns per value", 1e9),
    sizes=tuple(SIZES),
    target_sizes=tuple(SIZES),
    only=(1, "fresh"),
    cases=(
        _case("grow-round", "round to mxfp8", partial(_round, "mxfp8", None)),
        _case("grow-round-nested", "round to nvfp4", partial(_round, "nvfp4", 16)),
        _case("grow-step", "Adam step", _step),
        _case(
            "grow-tensors",
            "roundel quantize, more tensors",
            partial(_quantize, "mxfp4"),
            lambda times, folder: _write_checkpoint(4 * times, ROWS, folder),
        ),
        _case(
            "grow-tensor",
            "roundel quantize, larger tensors",
            partial(_quantize, "mxfp4"),
            lambda times, folder: _write_checkpoint(2, times * ROWS, folder),
        ),
        _case(
            "grow-pairs",
            "roundel quantize, groups of 2",
            partial(_quantize, "int8:group=2"),
            lambda times, folder: _write_checkpoint(2, times * ROWS // 4, folder),
        ),
        _case("grow-batches", "calibrate, more batches", _more_batches),
        _case("grow-batch", "calibrate, a larger batch", _larger_batches),
    ),
)

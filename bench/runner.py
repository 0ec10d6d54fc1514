"""Runs the chosen cases, in a new process for each thread count and kind of memory.

Thread pools, the allocator and torch.compile's cache all read their settings once, at start-up.
"""

import logging
import multiprocessing
import os
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from bench import suites
from bench.model import ROUNDEL, BenchError, Case, Measured, Memory, Result, Setting, Suite
from bench.scratch import scratch_bytes
from bench.timing import time_interleaved

OUTPUT = Path(__file__).resolve().parent.parent / "build" / "bench"


@dataclass(frozen=True)
class Selection:
    """What to run. No cases, or no sizes, means all of them."""

    suites: list[str]
    cases: list[str]
    sizes: list[str]
    peers: bool


def run(selection: Selection, threads: int, memory: Memory) -> list[Result]:
    spawn = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, _environment(threads, memory)),
        ProcessPoolExecutor(1, spawn) as process,
    ):
        return process.submit(_measure_all, selection, threads, memory).result()


def _environment(threads: int, memory: Memory) -> dict[str, str]:
    cache = OUTPUT / "cache"
    environment = {
        "ROUNDEL_NUM_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        # A shared cache would hand back kernels that were generated for another thread count.
        "TORCHINDUCTOR_CACHE_DIR": str(cache / f"inductor-{threads}"),
        # No pool of compilers is left running beside the timed calls.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_EXTENSIONS_DIR": str(cache / "extensions"),
        # torch looks for ninja on the path, and the virtual environment may not be active.
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", os.defpath),
    }
    if memory == "warm":
        # Every block comes from a heap that never shrinks. Timings carry the proof: their faults.
        keep = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"
        # NumPy's huge pages would stay in that heap, and favour whoever got the block next.
        environment |= {"GLIBC_TUNABLES": keep, "NUMPY_MADVISE_HUGEPAGE": "0"}
    return environment


def _measure_all(selection: Selection, threads: int, memory: Memory) -> list[Result]:
    logging.disable(logging.WARNING)  # torchao's import warns of every CUDA library it lacks.
    loaded = {name: suites.load(name) for name in selection.suites}
    _check_known("case", selection.cases, [c.name for s in loaded.values() for c in s.cases])
    _check_known("size", selection.sizes, [size for s in loaded.values() for size in s.sizes])
    return [
        _measure(name, suite, case, Setting(size, threads, memory, selection.peers))
        for name, suite in loaded.items()
        if suite.only in (None, (threads, memory))
        for case in suite.cases
        if not selection.cases or case.name in selection.cases
        for size in suite.sizes
        if not selection.sizes or size in selection.sizes
    ]


def _check_known(what: str, asked: list[str], known: list[str]) -> None:
    for name in asked:
        if name not in known:
            raise BenchError(f"there is no {what} {name!r}: choose from {', '.join(known)}")


def _measure(name: str, suite: Suite, case: Case, setting: Setting) -> Result:
    where = f"{name} {case.name}, {setting.size}, threads={setting.threads}, {setting.memory}"
    print(where, file=sys.stderr, flush=True)
    workload = case.build(setting)
    warm = setting.memory == "warm"
    measured, scratch = None, None
    if isinstance(workload, Measured):
        measured, timings = workload, {ROUNDEL: workload.timing}
    else:
        timings = time_interleaved(workload.calls, without_faults=warm)
        if warm and any(target.kind == "scratch" for target in case.targets):
            scratch = scratch_bytes(workload.calls[ROUNDEL])
    return Result(
        suite=name,
        case=case.name,
        title=case.title,
        setting=setting,
        unit=suite.unit,
        work=workload.work,
        timings=timings,
        targets=case.targets,
        binding=setting.size in suite.binding_sizes,
        scratch=scratch,
        measured=measured,
    )

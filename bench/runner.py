"""Runs the chosen cases, in a new process for each thread count and kind of memory.

Thread pools, the allocator and torch.compile's cache all read their settings once, at start-up.
"""

import importlib.metadata
import logging
import multiprocessing
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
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
    targets_only: bool
    """Only the settings to which targets apply."""


def run(selection: Selection, threads: int, memory: Memory) -> Iterator[Result | str]:
    """Each case's result as it comes, or else why it has none."""
    spawn = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, _environment(threads, memory)),
        ProcessPoolExecutor(1, spawn) as process,
    ):
        for name, case, setting in process.submit(_plan, selection, threads, memory).result():
            where = f"{name} {case}, {setting.size}, threads={threads}, {memory}"
            print(where, end="", file=sys.stderr, flush=True)
            start = time.perf_counter()
            try:
                yield process.submit(_measure, name, case, setting).result()
                print(f": {time.perf_counter() - start:.1f} s", file=sys.stderr)
            except BenchError as error:
                print(f": {error}", file=sys.stderr)
                yield f"{where}: {error}"


def _environment(threads: int, memory: Memory) -> dict[str, str]:
    cache = OUTPUT / "cache" / importlib.metadata.version("torch")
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


def _plan(selection: Selection, threads: int, memory: Memory) -> list[tuple[str, str, Setting]]:
    """A size at a time, so that neighbouring cases can share what they set up."""
    logging.disable(logging.WARNING)  # torchao's import warns of every CUDA library it lacks.
    loaded = {name: suites.load(name) for name in selection.suites}
    _check_known("case", selection.cases, [c.name for s in loaded.values() for c in s.cases])
    _check_known("size", selection.sizes, [size for s in loaded.values() for size in s.sizes])
    return [
        (name, case.name, setting)
        for name, suite in loaded.items()
        if suite.only in (None, (threads, memory)) and (memory == "warm" or not suite.warm_only)
        for size in (suite.target_sizes if selection.targets_only else suite.sizes)
        if not selection.sizes or size in selection.sizes
        for case in suite.cases
        if not selection.cases or case.name in selection.cases
        if (setting := _narrow(selection, suite, case, Setting(size, threads, memory, True)))
    ]


def _narrow(selection: Selection, suite: Suite, case: Case, setting: Setting) -> Setting | None:
    """The setting, without its peers if they are not wanted, or None if it is not."""
    peers = selection.peers
    if selection.targets_only and (setting.threads, setting.memory) != (suite.only or (1, "warm")):
        bound = [target for target in case.targets if target.bound is not None]
        with_peers = any(target.threads == setting.threads for target in bound)
        alone = any(target.kind in ("threads", "scratch") for target in bound)
        if setting.memory != "warm" or not (with_peers or alone):
            return None
        peers &= with_peers
    return replace(setting, peers=peers)


def _check_known(what: str, asked: list[str], known: list[str]) -> None:
    for name in asked:
        if name not in known:
            raise BenchError(f"there is no {what} {name!r}: choose from {', '.join(known)}")


def _measure(name: str, case_name: str, setting: Setting) -> Result:
    suite = suites.load(name)
    case = next(each for each in suite.cases if each.name == case_name)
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
        heading=suite.heading,
        case=case.name,
        title=case.title,
        setting=setting,
        unit=suite.unit,
        work=workload.work,
        timings=timings,
        targets=tuple(target for target in case.targets if target.size in (None, setting.size)),
        targets_apply=setting.size in suite.target_sizes,
        scratch=scratch,
        measured=measured,
    )

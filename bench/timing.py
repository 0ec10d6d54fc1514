"""The minimum of interleaved runs: noise only adds time, and drift touches every call alike."""

import contextlib
import gc
import math
import os
import resource
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bench.model import Call, Timing

SAMPLE_SECONDS = 0.003
BUDGET_SECONDS = 0.25
LEAST_SAMPLES = 3
MOST_SAMPLES = 20
MOST_SAMPLES_FOR_FAULTS = 8
SETTLE_SECONDS = 0.5  # OpenBLAS spins for over 0.1.
SHORT_SECONDS = 0.02


@dataclass
class _Entrant:
    call: Call
    repeats: int = 1
    spent: float = 0.0
    samples: list[tuple[float, float]] = field(default_factory=list)

    def sample(self) -> None:
        _let_workers_sleep()
        # Waking a pool, and the system's spreading it over the cores, would swamp a short sample.
        if _has_pools() and self.samples and self.best().seconds < SHORT_SECONDS:
            deadline = time.perf_counter() + SHORT_SECONDS
            while time.perf_counter() < deadline:
                self.call()
        faults = _page_faults()
        start = time.perf_counter()
        for _ in range(self.repeats):
            self.call()
        elapsed = time.perf_counter() - start
        faults = _page_faults() - faults
        self.spent += elapsed
        self.samples.append((elapsed / self.repeats, faults / self.repeats))
        self.repeats = math.ceil(SAMPLE_SECONDS / self.best().seconds)

    def best(self) -> Timing:
        return Timing(*min(self.samples), samples=len(self.samples))

    def wants_more(self, without_faults: bool) -> bool:
        count = len(self.samples)
        if count < LEAST_SAMPLES or (count < MOST_SAMPLES and self.spent < BUDGET_SECONDS):
            return True
        # A recycling heap grows for a few calls before every temporary finds a used block.
        return without_faults and count < MOST_SAMPLES_FOR_FAULTS and self.best().faulted


def time_interleaved(calls: Mapping[str, Call], *, without_faults: bool) -> dict[str, Timing]:
    """Sample the calls in turn. Short ones repeat within a sample; slow ones drop out early."""
    entrants = {name: _Entrant(call) for name, call in calls.items()}
    gc.disable()
    try:
        while active := [each for each in entrants.values() if each.wants_more(without_faults)]:
            for entrant in active:
                entrant.sample()
    finally:
        gc.enable()
    return {name: entrant.best() for name, entrant in entrants.items()}


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _has_pools() -> bool:
    return os.environ.get("OMP_NUM_THREADS") != "1"


def _let_workers_sleep() -> None:
    """OpenMP's workers spin after a call, on the cores that the next library's threads need."""
    deadline = time.perf_counter() + SETTLE_SECONDS
    while _another_thread_runs() and time.perf_counter() < deadline:
        pass


def _another_thread_runs() -> bool:
    own = str(threading.get_native_id())
    for status in Path("/proc/self/task").glob("*/status"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if status.parent.name != own and "State:\tR" in status.read_text():
                return True
    return False

"""Compares measured ratios with their targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from bench.model import READ, ROUNDEL, Measured, Result, Target, Timing

# A ratio of times that include page faults is "faulted": neither met nor missed.
Status: TypeAlias = Literal["met", "missed", "faulted", "reported"]


@dataclass(frozen=True)
class Verdict:
    suite: str
    case: str
    size: str
    target: Target
    ratio: float
    status: Status


def judge(results: Sequence[Result]) -> Iterator[Verdict]:
    """A verdict for each target, at each size, whose two sides were both measured."""
    yield from _judge_growth(results)
    yield from _judge_slowdowns(results)
    warm = {
        (result.suite, result.case, result.setting.size, result.setting.threads): result
        for result in results
        if result.setting.memory == "warm"
    }
    for (suite, case, size, threads), result in warm.items():
        for target in result.targets:
            if target.threads != threads:
                continue
            if target.kind == "scratch":
                runs = [run for key, run in warm.items() if key[:3] == (suite, case, size)]
                ratio, faulted = max(map(_megabytes_a_thread, runs)), False
            elif sides := _sides(target, result, warm.get((suite, case, size, 2))):
                ratio, faulted = _ratio(target, result, sides), any(s.faulted for s in sides)
            else:
                continue
            status = _status(target, ratio, faulted) if result.targets_apply else "reported"
            if status == "missed" and _reads_fast_enough(target, result):
                status = "met"
            yield Verdict(suite, case, size, target, ratio, status)


def _reads_fast_enough(target: Target, result: Result) -> bool:
    if target.or_reading is None:
        return False
    return result.timings[READ].seconds / result.timings[ROUNDEL].seconds >= target.or_reading


def _judge_slowdowns(results: Sequence[Result]) -> Iterator[Verdict]:
    for result in results:
        for target in result.targets:
            if target.kind == "slowdown":
                ours, base, copy = (result.timings[n].seconds for n in (ROUNDEL, *target.against))
                ratio = ours / max(base, copy / 2)
                status = _status(target, ratio, False)
                yield Verdict(result.suite, result.case, result.setting.size, target, ratio, status)


def _judge_growth(results: Sequence[Result]) -> Iterator[Verdict]:
    firsts: dict[tuple[str, str], Measured] = {}
    for result in results:
        if (own := result.measured) is None:
            continue
        first = firsts.setdefault((result.suite, result.case), own)
        for target in result.targets:
            if target.kind == "peak":
                ratio = own.peak / own.allowed
            elif own is not first:
                ratio = own.timing.seconds / own.work / (first.timing.seconds / first.work)
            else:
                continue
            status = _status(target, ratio, False) if result.targets_apply else "reported"
            yield Verdict(result.suite, result.case, result.setting.size, target, ratio, status)


def _megabytes_a_thread(result: Result) -> float:
    assert result.scratch is not None
    return result.scratch / result.setting.threads / 1e6


def _sides(target: Target, result: Result, doubled: Result | None) -> tuple[Timing, Timing] | None:
    ours = result.timings[ROUNDEL]
    if target.kind == "threads":
        return None if doubled is None else (ours, doubled.timings[ROUNDEL])
    timed = [result.timings[name] for name in target.against if name in result.timings]
    if not timed:
        return None
    theirs = min(timed, key=lambda timing: timing.seconds)
    return (theirs, ours) if target.kind == "speed-up" else (ours, theirs)


def _ratio(target: Target, result: Result, sides: tuple[Timing, Timing]) -> float:
    shared = 0.0 if target.beyond is None else result.timings[target.beyond].seconds
    if min(side.seconds for side in sides) <= shared:
        return math.nan  # Noise has hidden the added time, and NaN meets no bound.
    return (sides[0].seconds - shared) / (sides[1].seconds - shared)


def _status(target: Target, ratio: float, faulted: bool) -> Status:
    if target.bound is None:
        return "reported"
    if faulted:
        return "faulted"
    met = ratio <= target.bound if target.is_ceiling else ratio >= target.bound
    return "met" if met else "missed"

"""Tables for the terminal, and the same figures as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import roundel
from bench.model import Result, Target
from bench.targets import Verdict

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_MARKS = {"met": "[green]met[/]", "missed": "[bold red]MISSED[/]", "faulted": "[red]FAULTED[/]"}


def describe_machine() -> dict[str, str]:
    machine = {
        "processor": _processor(),
        "cores": str(os.cpu_count()),
        "backend": os.environ.get("ROUNDEL_BACKEND") or roundel.backends()[-1],
        # The best that the processor has, unless ATEN_CPU_CAPABILITY names other kernels.
        "torch kernels": torch.backends.cpu.get_cpu_capability(),
        "roundel": roundel.__version__,
        "python": platform.python_version(),
    }
    for package in ("numpy", "torch", "torchao", "qtorch", "bitsandbytes", "onnxruntime"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def write_json(path: Path, results: Sequence[Result], verdicts: Sequence[Verdict]) -> None:
    document = {
        "machine": describe_machine(),
        "results": [dataclasses.asdict(result) for result in results],
        "verdicts": [dataclasses.asdict(verdict) for verdict in verdicts],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1) + "\n")


def print_tables(results: Sequence[Result], verdicts: Sequence[Verdict]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 140
    console.print(", ".join(f"{key} {value}" for key, value in describe_machine().items()))
    for group in _group(results, lambda result: (result.suite, result.setting.memory)).values():
        console.print(_times_table(group))
    for judged in _group(verdicts, lambda verdict: verdict.suite).values():
        console.print(_targets_table(judged))
    counts = Counter(verdict.status for verdict in verdicts if verdict.status != "reported")
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    console.print(f"Targets: {summary or 'none binds in this selection'}.")


def _group(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _table(title: str, labels: Iterable[str], figures: Iterable[str]) -> Table:
    table = Table(*labels, title=f"\n{title}", title_justify="left", box=box.HORIZONTALS)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _times_table(results: Sequence[Result]) -> Table:
    first = results[0]
    columns = _group(results, lambda result: (result.setting.size, result.setting.threads))
    table = _table(
        f"{first.suite}, {first.setting.memory} outputs: {first.unit.label} (* page faults)",
        ["Case", "Run by"],
        [f"{size}\n{threads} thread{'s' * (threads > 1)}" for size, threads in columns],
    )
    for title, runs in _group(results, lambda result: result.title).items():
        for row, name in enumerate(dict.fromkeys(name for run in runs for name in run.timings)):
            table.add_row("" if row else title, name, *(_time_cell(run, name) for run in runs))
        if measured := [run.measured for run in runs if run.measured]:
            table.add_row("", "peak, MiB", *(f"{each.peak / 2**20:.1f} " for each in measured))
            table.add_row("", "allowed", *(f"{each.allowed / 2**20:.1f} " for each in measured))
        table.add_section()
    return table


def _time_cell(result: Result, name: str) -> str:
    if (timing := result.timings.get(name)) is None:
        return ""
    value = result.unit.express(timing.seconds, result.work)
    return f"{value:.3f}{'*' if timing.faulted else ' '}"


def _targets_table(verdicts: Sequence[Verdict]) -> Table:
    sizes = _group(verdicts, lambda verdict: verdict.size)
    table = _table(f"{verdicts[0].suite}: targets", ["Case", "Ratio"], ["Target", *sizes])
    for case, of_case in _group(verdicts, lambda verdict: verdict.case).items():
        for row, (target, judged) in enumerate(_group(of_case, lambda v: v.target).items()):
            shown = {
                each.size: f"{_MARKS.get(each.status, '')} {each.ratio:.2f}" for each in judged
            }
            cells = [shown.get(size, "") for size in sizes]
            table.add_row("" if row else case, _ratio_name(target), _bound(target), *cells)
        table.add_section()
    return table


def _ratio_name(target: Target) -> str:
    if target.kind == "threads":
        return "speed-up on 2 threads"
    if target.kind == "scratch":
        return "scratch memory, MB a thread"
    if target.kind == "growth":
        return "time a value, over that at the first size"
    if target.kind == "peak":
        return "peak memory over its bound"
    best = "the best of " if len(target.against) > 1 else ""
    added = f", in time added to {target.beyond}" if target.beyond else ""
    threads = f", on {target.threads} threads" if target.threads > 1 else ""
    return f"{target.kind} over {best}{', '.join(target.against)}{added}{threads}"


def _bound(target: Target) -> str:
    if target.bound is None:
        return ""
    return f"{'<=' if target.is_ceiling else '>='} {target.bound:g}"

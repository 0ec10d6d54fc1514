"""Tables for the terminal."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from bench.model import Result, Target
from bench.record import Record
from bench.targets import Verdict, judge

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_MARKS = {"met": "[green]met[/]", "missed": "[bold red]MISSED[/]", "faulted": "[red]FAULTED[/]"}


def print_tables(record: Record) -> None:
    results, verdicts = record.results, list(judge(record.results))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 140
    console.print(", ".join(f"{key} {value}" for key, value in record.machine.items()))
    for group in _group(results, lambda result: (result.suite, result.setting.memory)).values():
        console.print(_times_table(group))
    for judged in _group(verdicts, lambda verdict: verdict.suite).values():
        console.print(_targets_table(judged))
    counts = Counter(verdict.status for verdict in verdicts if verdict.status != "reported")
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    console.print(f"Targets: {summary or 'none applies to this selection'}.")
    if misses := [verdict for verdict in verdicts if verdict.status in ("missed", "faulted")]:
        console.print(_misses_table(misses))
    for note in record.notes:
        console.print(note, markup=False)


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
        for row, (target, judged) in enumerate(_group(of_case, _ratio_of).items()):
            shown = {
                each.size: f"{_MARKS.get(each.status, '')} {each.ratio:.2f}" for each in judged
            }
            cells = [shown.get(size, "") for size in sizes]
            table.add_row("" if row else case, _ratio_name(target), _bound(target), *cells)
        table.add_section()
    return table


def _ratio_of(verdict: Verdict) -> Target:
    """Targets that differ only in their size share a row."""
    return dataclasses.replace(verdict.target, size=None)


def _misses_table(misses: Sequence[Verdict]) -> Table:
    table = _table("Not met, worst first", ["Case", "Size", "Ratio"], ["Target", "Measured", ""])
    for miss in sorted(misses, key=_shortfall, reverse=True):
        labels = f"{miss.suite} {miss.case}", miss.size, _ratio_name(miss.target)
        table.add_row(*labels, _bound(miss.target), f"{miss.ratio:.2f}", _MARKS[miss.status])
    return table


def _shortfall(miss: Verdict) -> float:
    """How many times better the ratio would have to be."""
    bound = miss.target.bound
    assert bound is not None
    if not miss.ratio > 0:
        return math.inf
    return miss.ratio / bound if miss.target.is_ceiling else bound / miss.ratio


def _ratio_name(target: Target) -> str:
    if target.kind == "threads":
        return "speed-up on 2 threads"
    if target.kind == "scratch":
        return "scratch memory, MB a thread"
    if target.kind == "slowdown":
        return "time over the longer of {} and half of {}".format(*target.against)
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
    other = "" if target.or_reading is None else f", or {target.or_reading:g} of reading"
    return f"{'<=' if target.is_ceiling else '>='} {target.bound:g}{other}"

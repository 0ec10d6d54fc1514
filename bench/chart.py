"""Roundel's speed-up over the fastest peer of each case, on one thread, where targets apply."""

import itertools
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from bench.model import READ, ROUNDEL, Result
from bench.record import PACKAGES, Record

AHEAD, BEHIND, QUIET = "#2b6cb0", "#d9480f", "#555555"
TIMES = "\N{MULTIPLICATION SIGN}"
WIDTH, ROW_HEIGHT, HEAD, FOOT = 12.0, 0.19, 0.75, 1.0  # Inches.


@dataclass(frozen=True)
class _Lead:
    size: str
    peer: str
    ratio: float


@dataclass(frozen=True)
class _Row:
    title: str
    leads: list[_Lead]
    """At each size. The last is the bar, and the others are rings."""


Section: TypeAlias = tuple[str, list[_Row]]


def draw(path: Path, record: Record) -> bool:
    """Returns whether any case had a peer, and so whether there is a chart."""
    from matplotlib.figure import Figure

    if not (sections := _sections(record.results)):
        return False
    columns = _in_two(sections)
    rows = max(map(_height, columns))
    height = HEAD + rows * ROW_HEIGHT + FOOT
    figure = Figure(figsize=(WIDTH, height))
    for index, column in enumerate(columns):
        place = (0.5 * index + 0.205, FOOT / height, 0.285, rows * ROW_HEIGHT / height)
        _draw_column(figure.add_axes(place), column, rows)

    machine = record.machine
    title = "Roundel's speed-up over the fastest peer of each case"
    hardware = f"One thread of {machine['processor']}, {machine['backend']}. Left of 1 is a loss."
    versions = ", ".join(f"{key} {machine[key]}" for key in (*PACKAGES, "ggml") if key in machine)
    method = "Peers whose integer sums are wrong do not count."
    footer = textwrap.fill(" ".join([f"{versions}.", method, *record.notes]), 200)
    figure.text(0.01, 1 - 0.15 / height, title, va="top", size=14, weight="bold")
    figure.text(0.01, 1 - 0.43 / height, hardware, va="top", size=10, color=QUIET)
    figure.text(0.01, (FOOT - 0.45) / height, footer, va="top", size=8, color=QUIET)
    figure.savefig(path, dpi=130)
    return True


def _lead(result: Result) -> _Lead | None:
    names = {name for each in result.targets if each.kind == "speed-up" for name in each.against}
    names = {name for name in names - {READ} if not name.startswith(ROUNDEL)}
    peers = {name: result.timings[name].seconds for name in names & set(result.timings)}
    if not peers:
        return None
    peer = min(peers, key=peers.__getitem__)
    return _Lead(result.setting.size, peer, peers[peer] / result.timings[ROUNDEL].seconds)


def _sections(results: list[Result]) -> list[Section]:
    suites: dict[str, dict[str, _Row]] = {}
    for result in results:
        shown = result.targets_apply and (result.setting.threads, result.setting.memory) == (
            1,
            "warm",
        )
        if shown and result.heading and (lead := _lead(result)):
            rows = suites.setdefault(result.heading, {})
            rows.setdefault(result.case, _Row(result.title, [])).leads.append(lead)
    return [(_heading(text, [*rows.values()]), [*rows.values()]) for text, rows in suites.items()]


def _heading(text: str, rows: list[_Row]) -> str:
    *rings, bar = (lead.size for lead in max((row.leads for row in rows), key=len))
    return text.format(size=bar) + (f" (○ {', '.join(rings)})" if rings else "")


def _height(sections: list[Section]) -> float:
    return sum(len(rows) + 1.5 for _, rows in sections)


def _in_two(sections: list[Section]) -> list[list[Section]]:
    """The most even split, with the longest sections first."""
    sections = sorted(sections, key=lambda section: -len(section[1]))
    splits = (
        [[each for each, side in zip(sections, sides, strict=True) if side == s] for s in (0, 1)]
        for sides in itertools.product((0, 1), repeat=len(sections))
    )
    best = min(splits, key=lambda columns: max(map(_height, columns)))
    return sorted(filter(None, best), key=len, reverse=True)


def _draw_column(axes: Any, sections: list[Section], height: float) -> None:
    ratios = [lead.ratio for _, rows in sections for row in rows for lead in row.leads]
    least, most = min(0.5, min(ratios) / 1.3), max(2, *ratios)
    limits = least, most * (most / least) ** 0.5  # The labels take a third of the width.
    axes.set(xscale="log", xlim=limits, ylim=(height, 0), yticks=[])
    base = 2.0 if most / least < 64 else 4.0
    powers = range(math.ceil(math.log(least, base)), math.ceil(math.log(most, base)) + 1)
    ticks = [base**power for power in powers]
    axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(labelsize=8, length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    beside = {"transform": axes.get_yaxis_transform(), "va": "center"}
    paper = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    y = 0.75
    for heading, rows in sections:
        axes.text(-0.685, y, heading, size=9.5, weight="bold", bbox=paper, **beside)
        axes.vlines(1, y + 0.5, y + len(rows) + 0.5, color="black", linewidth=0.8)
        for row in rows:
            y += 1
            axes.text(-0.67, y, row.title, size=8.5, **beside)
            _draw_row(axes, y, row)
        y += 1.5


def _draw_row(axes: Any, y: float, row: _Row) -> None:
    *rings, bar = row.leads
    axes.barh(y, bar.ratio - 1, 0.66, left=1, color=_colour(bar))
    for ring in rings:
        axes.plot(ring.ratio, y, "o", markersize=4.5, color=_colour(ring), markerfacecolor="white")
    end = max(1, *(lead.ratio for lead in row.leads))
    digits = 2 if bar.ratio < 2 else 1 if bar.ratio < 10 else 0
    label = f"{bar.ratio:.{digits}f}{TIMES} {bar.peer}"
    axes.text(end * 1.09, y, label, va="center", size=8, color=BEHIND if bar.ratio < 1 else QUIET)


def _colour(lead: _Lead) -> str:
    return AHEAD if lead.ratio >= 1 else BEHIND

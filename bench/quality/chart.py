"""KL divergence against the size of the file, with a panel for each model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.chart import AHEAD, BEHIND, QUIET


class Point(NamedTuple):
    """A file, and its KL on each text. Those of Roundel's that have no label are joined."""

    label: str
    size: int
    divergences: tuple[float, ...]


class Panel(NamedTuple):
    """One model's files."""

    title: str
    ours: Sequence[Point]
    peers: Sequence[Point]


def draw(path: Path, panels: Sequence[Panel]) -> None:
    """Of the first text."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(4 * len(panels), 4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel in zip(all_axes, panels, strict=True):
        _plot(axes, panel.peers, "s", BEHIND, "llama.cpp, with an importance matrix")
        _plot(axes, [p for p in panel.ours if not p.label], "o-", AHEAD, "Roundel, --size")
        _plot(axes, [p for p in panel.ours if p.label], "D", AHEAD, "Roundel, -s q4_0 --calibrate")
        axes.set(title=panel.title, xlabel="GGUF file, MB", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.margins(x=0.18, y=0.08)
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_ylabel("KL on WikiText-2 (lower is better)")
    handles, labels = all_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def _plot(axes: Any, points: Sequence[Point], style: str, colour: str, label: str) -> None:
    places = [(point.size / 1e6, point.divergences[0]) for point in points]
    axes.plot(*zip(*places, strict=True), style, color=colour, label=label, markersize=5)
    for point, place in zip(points, places, strict=True):
        shift = (5, 2) if colour == BEHIND else (5, -9)
        axes.annotate(point.label, place, shift, textcoords="offset points", size=8, color=QUIET)

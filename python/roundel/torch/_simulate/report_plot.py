"""A report as a picture: a panel for each measure, with a stripe for each place along the steps."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from roundel._text import printable
from roundel.io.output.atomic import new_file
from roundel.torch._simulate.report_tally import Place

try:
    from matplotlib import colormaps, rc_context
    from matplotlib.colors import ListedColormap, LogNorm, Normalize
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("a plot needs matplotlib: pip install matplotlib") from error

_FORMATS = ("png", "svg", "pdf")
_MOST_PLACES = 80
_LONGEST_NAME = 60
_LEAST_SHARE = 1e-4
_BEST_SQNR = 30.0

# Darker is worse, white is none at all, and grey is no data. Even one NaN is bad, so it is dark.
_SHADES = colormaps["YlOrRd"](np.linspace(0.05, 1, 64))
_PANELS = {
    "share clipped": _SHADES,
    "share flushed to zero": _SHADES,
    "share not finite": _SHADES[32:],
    "SQNR in dB": _SHADES[::-1],
}


def draw(
    places: Sequence[Place], findings: list[str], path: str | os.PathLike[str] | None
) -> Figure:
    suffix = "png" if path is None else Path(path).suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise ValueError(f"{path}: a plot's name must end in .{', .'.join(_FORMATS)}")
    places = [place for place in places if place.calls]
    if not places:
        raise ValueError("nothing has been recorded, so there is nothing to plot")
    if len(places) > _MOST_PLACES:
        findings = [*findings, f"The {_MOST_PLACES} of {len(places)} places first in trouble."]
        ranked = sorted(range(len(places)), key=lambda at: places[at].trouble or (math.inf, ""))
        places = [places[at] for at in sorted(ranked[:_MOST_PLACES])]

    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure(places, findings)
        if path is not None:
            with new_file(Path(path), replace=True) as file:
                figure.savefig(file, format=suffix, dpi=120)
    return figure


def _figure(places: Sequence[Place], findings: list[str]) -> Figure:
    measures, steps = _measures(places)
    figure = Figure(figsize=(14, 2.2 + 0.19 * len(places)), layout="constrained")
    figure.suptitle("\n".join(map(printable, findings)), fontsize=11)
    panels = figure.subplots(1, len(_PANELS), sharex=True, sharey=True)
    extent = (-0.5, steps - 0.5, len(places) - 0.5, -0.5)
    for axes, (title, colours), grid in zip(panels, _PANELS.items(), measures, strict=True):
        if title.startswith("share"):
            shown = np.where(grid == 0, _LEAST_SHARE / 10, np.maximum(grid, _LEAST_SHARE))
            norm: Normalize = LogNorm(_LEAST_SHARE, 1)
            ticks = {_LEAST_SHARE: "0.01%", 0.01: "1%", 1.0: "100%"}
        else:
            shown, norm = grid, Normalize(0, _BEST_SQNR)
            ticks = {0.0: "0", 10.0: "10", 20.0: "20", _BEST_SQNR: f"{_BEST_SQNR:g}+"}
        palette = ListedColormap(colours).with_extremes(under="white", bad="0.85")
        image = axes.imshow(
            shown, cmap=palette, norm=norm, aspect="auto", interpolation="nearest", extent=extent
        )
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        bar = figure.colorbar(image, location="bottom", pad=0.02, shrink=0.8)
        bar.set_ticks(list(ticks), labels=list(ticks.values()))
        bar.minorticks_off()
    panels[0].set_yticks(range(len(places)), [_label(place) for place in places], fontsize=8)
    return figure


def _measures(places: Sequence[Place]) -> tuple[NDArray[np.float64], int]:
    """The four measures by place and bin, and the steps that the bins span."""
    width = max(place.width for place in places)
    binned = [place.binned(width // place.width) for place in places]
    count = max(max(bins) for bins in binned) + 1
    measures = np.full((len(_PANELS), len(places), count), np.nan)
    for row, bins in enumerate(binned):
        for column, tally in bins.items():
            measures[:, row, column] = (*tally.shares(), np.clip(tally.sqnr, 0, _BEST_SQNR))
    return measures, count * width


def _label(place: Place) -> str:
    name = printable(place.name)
    name = name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]
    return f"{name} ({place.side})"

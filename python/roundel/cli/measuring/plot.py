"""The pictures that `--plot` draws. Only this module needs matplotlib."""

import math
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from roundel._text import abridged, byte_size, printable
from roundel.cli.measuring.measure import Result
from roundel.io.output.replacing import SIGNATURE

_FORMATS = ("png", "svg", "pdf")
_MARKERS = "osD^vPX"  # A count prime to the ten colours, so that no pair repeats early.


def choose_format(path: Path) -> str:
    """Return the image format that `path` asks for, or raise ValueError if it cannot be drawn."""
    image_format = path.suffix.lower().removeprefix(".")
    if image_format not in _FORMATS:
        raise ValueError(f"{path}: a plot's name must end in .{', .'.join(_FORMATS)}")
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    return image_format


def draw(results: Sequence[Result], title: str, file: BinaryIO, image_format: str) -> None:
    """Draw each scheme's SQNR against its bits per weight."""
    points = [
        (f"{abridged(r.scheme)}  ({_figures(r)})", r.bits_per_weight, r.sqnr) for r in results
    ]
    names = "bits per weight, scales included", "SQNR in dB (higher is less error)"
    _scatter(points, title, names, "linear", file, image_format)


def draw_divergences(
    models: Sequence[tuple[str, int, float]], title: str, file: BinaryIO, image_format: str
) -> None:
    """Draw each model's KL divergence against its bytes."""
    points = [
        (f"{name}  ({byte_size(size)}, {kl:.4f})", size / 1e6, kl) for name, size, kl in models
    ]
    scale = "log" if all(0 < kl < math.inf for _, _, kl in models) else "linear"
    names = "MB of weights", "KL divergence from float32 (lower is better)"
    _scatter(points, title, names, scale, file, image_format)


def _scatter(
    points: Sequence[tuple[str, float, float]],
    title: str,
    names: tuple[str, str],
    scale: str,
    file: BinaryIO,
    image_format: str,
) -> None:
    from matplotlib import rc_context  # An optional dependency.
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    as_text = rc_context({"text.parse_math": False, "text.usetex": False})
    with as_text, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(7, 5))
        axes = figure.add_subplot(xlabel=names[0], ylabel=names[1], yscale=scale)
        marks = [
            axes.plot(x, y, _MARKERS[number % len(_MARKERS)], alpha=0.85)[0]
            for number, (_, x, y) in enumerate(points)
        ]
        if scale == "log":  # Its own labels are formulas, which would be shown as text.
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set_title(printable(title))
        axes.grid(alpha=0.3)
        labels = [printable(label) for label, _, _ in points]
        axes.legend(marks, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        signed = {"Creator": SIGNATURE}
        figure.savefig(file, format=image_format, dpi=150, bbox_inches="tight", metadata=signed)


def _figures(result: Result) -> str:
    bits = f"{result.bits_per_weight:.2f} bits"
    if math.isfinite(result.sqnr):
        return f"{bits}, {result.sqnr:.1f} dB"
    return f"{bits}, {'exact' if result.sqnr > 0 else 'no finite SQNR'}: not drawn"

"""The picture that `roundel compare --plot` draws. Only this module needs matplotlib."""

import math
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from roundel._text import abridged, printable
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
    from matplotlib import rc_context  # An optional dependency.
    from matplotlib.figure import Figure

    as_text = rc_context({"text.parse_math": False, "text.usetex": False})
    with as_text, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(7, 5))
        axes = figure.add_subplot()
        for number, result in enumerate(results):
            label = f"{abridged(result.scheme)}  ({_figures(result)})"
            marker = _MARKERS[number % len(_MARKERS)]
            axes.plot(result.bits_per_weight, result.sqnr, marker, label=label, alpha=0.85)
        axes.set_title(printable(title))
        axes.set_xlabel("bits per weight, scales included")
        axes.set_ylabel("SQNR in dB (higher is less error)")
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        signed = {"Creator": SIGNATURE}
        figure.savefig(file, format=image_format, dpi=150, bbox_inches="tight", metadata=signed)


def _figures(result: Result) -> str:
    bits = f"{result.bits_per_weight:.2f} bits"
    if math.isfinite(result.sqnr):
        return f"{bits}, {result.sqnr:.1f} dB"
    return f"{bits}, {'exact' if result.sqnr > 0 else 'no finite SQNR'}: not drawn"

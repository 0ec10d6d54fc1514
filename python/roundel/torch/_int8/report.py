"""What became of each tensor and call of a prepared model."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from roundel._compare import compare, decibels
from roundel._int8.graph import Node
from roundel._text import printable
from roundel.torch._int8.dynamic_layers import BLOCK, DynamicLayer, Scales, is_int8
from roundel.torch._int8.ops.simulation import Coded
from roundel.torch._int8.partition import Partition
from roundel.torch._int8.segment import scale_of

_NO_FLOATS = "Nothing stays in float."


class TensorRow(NamedTuple):
    """An int8 tensor."""

    name: str
    operator: str
    scale: float
    """NaN before calibration."""
    signed: bool
    sqnr: float
    """In decibels, against the float model, so with the error of all that comes before."""
    fused: tuple[str, ...]
    """The calls that it does the work of, if there are several."""


class LayerRow(NamedTuple):
    """A layer that multiplies in int8 between float tensors."""

    name: str
    operator: str
    scale_per: str
    """The part of its input that has a scale of its own: "token" or "32 values"."""
    smoothed: bool
    """Whether outliers of its input are moved into its weights."""


class Noise:
    """Sums of squares, by tensor, of the float values and of the simulation's errors."""

    def __init__(self) -> None:
        self._expected: dict[str, Tensor] = {}
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[str, float] = defaultdict(float)

    def expect(self, node: Node, x: Tensor) -> None:
        self._expected[node.name] = x

    def compare(self, node: Node, coded: Coded) -> None:
        found = compare(self._expected.pop(node.name), coded.dequantize())
        self._signal[node.name] += found.signal
        self._noise[node.name] += math.nan if found.not_finite else found.noise

    def sqnr(self, name: str) -> float:
        return decibels(self._signal[name], self._noise[name]) if name in self._noise else math.nan


class Int8Report:
    """Print it, or read its `tensors`, `layers` and `floats`."""

    def __init__(self, parts: Partition, thresholds: Sequence[float], noise: Noise) -> None:
        self.tensors = [
            TensorRow(
                node.name,
                node.op,
                scale_of(thresholds[node.leader], node.non_negative),
                not node.non_negative,
                noise.sqnr(node.name),
                tuple(segment.ops[index].name for index in node.fused if len(node.fused) > 1),
            )
            for segment in parts.segments
            for node in segment.tensors.values()
        ]
        self.layers = [
            LayerRow(
                step.op.name,
                step.op.kind,
                "token" if step.scales == Scales.ROWS else f"{BLOCK} values",
                step.shifts is not None,
            )
            for step in parts.calls
            if isinstance(step, DynamicLayer) and is_int8(step)
        ]
        self.floats = list(parts.floats)

    def __repr__(self) -> str:
        headings = ("tensor", "operator", "codes", "scale", "SQNR dB", "fused")
        tensors = _table(headings, map(_cells, self.tensors))
        floats = _table(("in float", "operator", "because"), self.floats)
        rows = ((*row[:3], "yes" if row.smoothed else "no") for row in self.layers)
        layers = _table(("int8 layer", "operator", "a scale per", "smoothed"), rows)
        shown = ((self.tensors, tensors), (self.layers, layers), (self.floats, floats))
        parts = [text for found, text in shown if found]
        return "\n\n".join(parts if self.layers or self.floats else [*parts, _NO_FLOATS])


def _cells(row: TensorRow) -> list[str]:
    scale, sqnr = (
        {"nan": "-", "inf": "exact"}.get(text, text)
        for text in (f"{row.scale:.4g}", f"{row.sqnr:.1f}")
    )
    codes = "int8" if row.signed else "uint8"
    return [row.name, row.operator, codes, scale, sqnr, " + ".join(row.fused)]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    from rich import box  # Slow to import, and most runs print no report.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=100_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

"""What rounding did to a run, place by place: the answer to "why did it diverge?"."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._scheme import Scheme
from roundel._text import abridged, printable
from roundel.torch._operators.rounding import Observer
from roundel.torch._simulate.forward import lowering_of
from roundel.torch._simulate.quantizer import Quantizer
from roundel.torch._simulate.report_tally import Place, measure, percent
from roundel.torch.optim import LowPrecision

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Row(NamedTuple):
    """One side of one quantizer, or one role of one parameter, over all that was recorded."""

    name: str
    side: str
    scheme: str
    values: int
    clipped: float
    """The share of the values that overflowed the format's range."""
    flushed: float
    """The share that were not zero and became zero."""
    not_finite: float
    """The share that were NaN or infinite, before or after rounding."""
    sqnr: float
    """In decibels, over the finite values."""
    first_trouble: int | None
    """The first step in trouble, counted from 0."""
    trouble: str | None
    """What that trouble was."""
    first_not_finite: int | None


class Report:
    """Record what the quantizers of `model`, and a LowPrecision `optimizer`, do to their values.

    Recording runs inside a `with` block, or from `start()` to `stop()`. Then print the report,
    read its `rows()` or draw its `plot()`. Any optimizer serves to count the steps; without one,
    each call of a quantizer is a step.
    """

    __module__ = "roundel.torch"

    def __init__(self, model: nn.Module | None = None, optimizer: Optimizer | None = None) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer must be an optimizer, not {type(optimizer).__name__}")
        self._model, self._optimizer = model, optimizer
        self._places: dict[tuple[str, str], Place] = {}
        self._names: dict[Tensor, str] = {}
        self._step = 0
        self._first_trouble: str | None = None
        self._first_not_finite: str | None = None
        self._attached: contextlib.ExitStack | None = None
        self._lock = threading.Lock()  # The backward pass has a thread for each device.

    def start(self) -> Self:
        """Begin to record, or carry on after `stop`."""
        quantizers = {} if self._model is None else dict(_quantizers(self._model))
        rounding = self._optimizer if isinstance(self._optimizer, LowPrecision) else None
        if not quantizers and rounding is None:
            raise ValueError("nothing to record: there is no Quantizer and no LowPrecision")
        if any(q._observers for q in quantizers) or (rounding and rounding._observe):
            raise RuntimeError("a report is already recording this model or optimizer: stop it")

        self._attached = undo = contextlib.ExitStack()
        for quantizer, name in quantizers.items():
            quantizer._observers = {
                side: self._observer(name, side, scheme)
                for side, scheme in quantizer._sides().items()
            }
            undo.callback(setattr, quantizer, "_observers", None)
        if rounding is not None:
            rounding._observe = self._observe_parameter
            undo.callback(delattr, rounding, "_observe")
        if self._optimizer is not None:
            undo.callback(self._optimizer.register_step_post_hook(self._count_step).remove)
        return self

    def stop(self) -> None:
        """Stop recording. The model and the optimizer keep nothing of the report."""
        if self._attached is not None:
            self._attached.close()
            self._attached = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def rows(self) -> list[Row]:
        """A row for each place: the model's in module order, then the optimizer's."""
        return [_row(place) for place in self._places.values()]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw each place against the steps, and save that if given a .png, .svg or .pdf path."""
        from roundel.torch._simulate.report_plot import draw  # matplotlib is optional.

        return draw(list(self._places.values()), self._findings(), path)

    def __str__(self) -> str:
        from rich import box  # Slow to import, and most runs print no report.
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table("place", "side", "scheme", box=box.SIMPLE_HEAD, show_edge=False, padding=0)
        for heading in ("clipped", "flushed", "not finite", "SQNR dB"):
            table.add_column(heading, justify="right")
        table.add_column("first trouble")
        for row in self.rows():
            table.add_row(*(Text(printable(cell)) for cell in _cells(row)))
        text = io.StringIO()
        Console(file=text, width=100_000, color_system=None, force_jupyter=False).print(table)
        lines = [line.rstrip() for line in text.getvalue().splitlines()]
        return "\n".join([*lines, "", *map(printable, self._findings())])

    def _findings(self) -> list[str]:
        if not any(place.calls for place in self._places.values()):
            return ["Nothing has been recorded."]
        found = [self._first_trouble, self._first_not_finite]
        return [line for line in found if line] or ["No trouble was seen."]

    def _count_step(self, *_: object) -> None:
        self._step += 1

    def _observer(self, name: str, side: str, scheme: Scheme) -> Observer:
        place = self._places.setdefault((name, side), Place(name, side, str(scheme)))
        return functools.partial(self._record, place)

    def _observe_parameter(self, role: str, parameter: Tensor, scheme: Scheme) -> Observer:
        if parameter not in self._names:
            assert self._optimizer is not None
            held = [p for group in self._optimizer.param_groups for p in group["params"]]
            self._names = {p: f"parameter {position}" for position, p in enumerate(held)}
            if self._model is not None:
                self._names |= {p: name for name, p in self._model.named_parameters()}
        return self._observer(self._names.get(parameter, "parameter"), role, scheme)

    def _record(self, place: Place, values: Tensor, rounded: Tensor, clipped: Tensor) -> None:
        tally = measure(values, rounded, clipped)
        with self._lock:
            step = place.calls if self._optimizer is None else self._step
            place.add(step, tally)
            where = f"step {step}, {place.name} ({place.side})"
            if place.trouble is None and (trouble := tally.trouble()):
                place.trouble = (step, trouble)
                self._first_trouble = self._first_trouble or f"First trouble: {where}, {trouble}."
            if tally.not_finite and place.first_not_finite is None:
                place.first_not_finite = step
                if self._first_not_finite is None:
                    made = values.isfinite().all()
                    scheme = abridged(place.scheme)
                    cause = f"made by rounding to {scheme}" if made else "before rounding"
                    self._first_not_finite = f"First NaN or infinity: {where}, {cause}."


def _quantizers(model: nn.Module) -> Iterator[tuple[Quantizer, str]]:
    for name, module in model.named_modules():
        if isinstance(module, Quantizer):
            yield module, name or "Quantizer"
        elif (lowering := lowering_of(module)) is not None:
            for place, quantizer in lowering.quantizers():
                prefix = f"{name}.{place}" if name else place
                for inner_name, inner in quantizer.named_modules(prefix=prefix):
                    if isinstance(inner, Quantizer):
                        yield inner, inner_name


def _row(place: Place) -> Row:
    total = place.total()
    step, trouble = place.trouble or (None, None)
    measures = (total.values, *total.shares(), total.sqnr)
    return Row(
        place.name, place.side, place.scheme, *measures, step, trouble, place.first_not_finite
    )


def _cells(row: Row) -> list[str]:
    trouble = "" if row.trouble is None else f"step {row.first_trouble}: {row.trouble}"
    if row.first_not_finite is not None and "not finite" not in trouble:
        trouble += f"; step {row.first_not_finite}: not finite"
    sqnr = {"nan": "-", "inf": "exact"}.get(text := f"{row.sqnr:.1f}", text)
    shares = map(percent, (row.clipped, row.flushed, row.not_finite))
    trouble = trouble if row.values else "never ran"
    return [row.name, row.side, abridged(row.scheme), *shares, sqnr, trouble]

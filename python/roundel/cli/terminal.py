"""Tables and JSON in which a file's text is only ever text."""

import json
import math
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from roundel._text import printable

_UNLIMITED_WIDTH = 100_000


def say(text: str = "") -> None:
    """Print one line."""
    print(printable(text))


def code_text(code: int, bits: int) -> str:
    """Write the bit pattern of a code in hexadecimal."""
    return f"0x{code % 2**bits:0{math.ceil(bits / 4)}x}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> None:
    """Print a table. `align` has a letter per column: `l` for words, `r` for numbers.

    Words fold to fit a terminal and numbers never do. In a pipe, each row is one line.
    """
    fitted = sys.stdout.isatty() or "COLUMNS" in os.environ
    console = Console(width=None if fitted else _UNLIMITED_WIDTH)
    table = Table(
        box=box.SIMPLE_HEAD if any(headings) else None,
        show_header=any(headings),
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for heading, side in zip(headings, align, strict=True):
        number = side == "r"
        table.add_column(
            Text(heading), justify="right" if number else "left", no_wrap=number, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    natural = console.measure(table, options=console.options.update_width(_UNLIMITED_WIDTH))
    if table.box and natural.maximum > console.width:
        table.padding = (0, 0, 0, 0)  # The box still leaves a space between columns.
    with console.capture() as drawn:
        console.print(table)
    for line in drawn.get().splitlines():
        print(line.rstrip())


def print_json(content: object) -> None:
    """Print strict JSON, in ASCII. JSON has no NaN or infinity, so those become null."""
    print(json.dumps(_finite(content), indent=2, allow_nan=False))


def _finite(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _finite(value) for key, value in content.items()}
    if isinstance(content, list):
        return [_finite(item) for item in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content

"""Progress bars, with the time that is left."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich import progress
from rich.console import Console

from roundel.io.output import atomic


class Advance(Protocol):
    """Counts work as done, or as `skipped`, which takes them off the total."""

    def __call__(self, done: int = 0, /, *, skipped: int = 0) -> None: ...


@contextmanager
def progress_bar(title: str, total: int, *, shown: bool = True) -> Iterator[Advance]:
    """Yield a function that counts work. The bar shows only if stderr is a terminal."""
    if not (shown and sys.stderr.isatty()):
        yield lambda done=0, skipped=0: None
        return
    bar = progress.Progress(
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=3600,  # A step of calibration may take minutes.
    )
    task = bar.add_task(title, total=total)

    def advance(done: int = 0, *, skipped: int = 0) -> None:
        nonlocal total
        total -= skipped
        bar.update(task, advance=done, total=total)

    with atomic.tidying(bar.stop):  # It hides the cursor.
        bar.start()
        yield advance

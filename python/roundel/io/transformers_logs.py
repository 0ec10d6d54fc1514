"""Silencing transformers, from before it and `roundel.transformers` are imported."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back the advice of transformers and of what it imports. What matters is raised here."""
    logs = importlib.import_module("transformers.utils.logging")
    level, bars = logging.root.manager.disable, logs.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logging.disable(level)
        if bars:
            logs.enable_progress_bar()

"""Text files, whichever system saved them."""

import io
import json
from pathlib import Path


def open_text(path: Path, errors: str = "strict") -> io.TextIOWrapper:
    """Open UTF-8, UTF-16 or UTF-32. A byte order mark is dropped, and every line ends in LF."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)

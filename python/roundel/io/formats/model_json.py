"""The JSON files of a model, whichever system saved them."""

import json
from pathlib import Path
from typing import Any

from roundel.io.entries import naming
from roundel.io.placeholders import first_bytes

MAX_BYTES = 100_000_000
MAX_DEPTH = 64

_TOO_DEEP = f"JSON may nest at most {MAX_DEPTH} levels deep"


def read(path: Path) -> dict[str, Any]:
    """Return the object that a file holds."""
    with naming(path):
        first_bytes(path)
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ValueError(f"takes {size:,} bytes, but JSON may take at most {MAX_BYTES:,}")
        return parse(path.read_bytes())


def parse(text: str | bytes) -> dict[str, Any]:
    """Return a JSON object. Bytes may be UTF-8, 16 or 32, with or without a byte order mark."""
    try:
        content = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"truncated, or not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"must hold a JSON object, not a {type(content).__name__}")
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for some in members for item in some if isinstance(item, dict | list)]
    if level:
        raise ValueError(_TOO_DEEP)
    return content

"""Reading a text file, whichever system saved it."""

import codecs
import io
from pathlib import Path

from roundel.io.placeholders import LFS_CAUSE, LFS_POINTER

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_RULE = "save it as UTF-8, or as UTF-16 with a byte order mark"
_PIECE = 2**16


def read_text(path: Path, most: int) -> str:
    """Return the first `most` characters, without a byte order mark, and with LF ending lines."""
    with path.expanduser().open("rb") as file:
        start = file.peek(4)
        encoding = next((name for marks, name in _MARKS if start.startswith(marks)), "utf-8-sig")
        pieces = []
        try:
            with io.TextIOWrapper(file, encoding) as reader:
                while piece := reader.read(min(most, _PIECE)):
                    pieces.append(piece)
                    most -= len(piece)
        except UnicodeDecodeError as error:
            name = encoding.removesuffix("-sig").upper()
            raise ValueError(f"{path} is not valid {name} ({error.reason}); {_RULE}") from error
    text = "".join(pieces)
    if text.startswith(LFS_POINTER):
        raise ValueError(f"{path} {LFS_CAUSE}")
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters; if it is text, {_RULE}")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text

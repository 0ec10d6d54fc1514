"""The text that `eval` predicts, or that calibration reads."""

from itertools import takewhile
from pathlib import Path

from roundel.io.placeholders import LFS_CAUSE, LFS_POINTER
from roundel.io.text import open_text

_RULE = "save it as UTF-8, or as UTF-16 with a byte order mark"
_HOLDS_NUL = f"holds NUL characters; if it is text, {_RULE}"
_CHUNK = 2**16  # `read` reserves memory for all that it is asked for.


def read_text(path: Path, most: int) -> str:
    """Return the first `most` characters, or say why the file is no text."""
    with open_text(path.expanduser()) as file:
        # Only a guess can give the byte order of a file that has no mark.
        if file.encoding.endswith(("-le", "-be")):
            raise ValueError(f"{path} {_HOLDS_NUL}")
        chunks = (file.read(min(_CHUNK, most - at)) for at in range(0, most, _CHUNK))
        try:
            text = "".join(takewhile(bool, chunks))
        except UnicodeDecodeError as error:
            name = file.encoding.removesuffix("-sig").upper()
            raise ValueError(f"{path} is not valid {name} ({error.reason}); {_RULE}") from error
    if text.startswith(LFS_POINTER):
        raise ValueError(f"{path} {LFS_CAUSE}")
    if "\0" in text:
        raise ValueError(f"{path} {_HOLDS_NUL}")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text

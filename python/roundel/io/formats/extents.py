"""Moving an array's bytes to and from a file, in pieces between which Ctrl-C is heard."""

import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundel.io.formats import checksums

_PIECE_BYTES = 2**20  # It is still in the cache for its checksum.
_SYNC_BYTES = 2**28  # No signal ends a flush to disk, so no flush may have much more to do.


def identify(file: BinaryIO) -> tuple[int, ...]:
    """Return what changes when a file is written to or replaced."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Extent:
    """Where the bytes of the tensor `name` begin."""

    path: Path
    identity: tuple[int, ...]
    name: str
    offset: int
    crc32: int | None = None
    after_editing: str = f"save it without the metadata key {checksums.KEY!r}"

    def read(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Read them, unless the file has changed or they are not those that were written."""
        # A mapping would kill the process if the file shrank, and its pages would stay resident.
        self._fill(_pieces(array := np.empty(shape, dtype)))
        return array

    def check(self, size: int) -> None:
        """Read `size` bytes, and keep none."""
        room = memoryview(bytearray(min(size, _PIECE_BYTES)))
        self._fill(room[: size - at] for at in range(0, size, _PIECE_BYTES))

    def _fill(self, pieces: Iterable[memoryview]) -> None:
        missing = found = 0
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for piece in pieces:
                missing += len(piece) - file.readinto(piece)
                if self.crc32 is not None:
                    found = zlib.crc32(piece, found)
            if missing or identify(file) != self.identity:
                raise ValueError(f"{self.path} changed while it was being read")
        if self.crc32 not in (None, found):
            raise ValueError(
                f"{self.path} is damaged: {self.name!r} does not match its checksum; copy or make "
                f"the file again, or if you edited it, {self.after_editing}"
            )


def write(file: BinaryIO, array: NDArray[Any]) -> int:
    """Write a contiguous array where the file stands, and return its CRC-32."""
    found = 0
    for piece in _pieces(array):
        found = zlib.crc32(piece, found)
        file.write(piece)
        if file.tell() % _SYNC_BYTES < len(piece):
            os.fsync(file.fileno())
    return found


def _pieces(array: NDArray[Any]) -> Iterator[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    return (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))

"""Moving an array's bytes to and from a file, in chunks, so that Ctrl-C can interrupt it."""

import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundel.io.formats import checksums

_CHUNK_BYTES = 2**20  # Small enough to be in the CPU cache when its checksum is taken.
_SYNC_BYTES = 2**28  # A signal cannot interrupt fsync, so no call of it may have more to write.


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
        self._fill(_chunks(array := np.empty(shape, dtype)))
        return array

    def check(self, size: int) -> None:
        """Read `size` bytes, and keep none."""
        buffer = memoryview(bytearray(min(size, _CHUNK_BYTES)))
        self._fill(buffer[: size - at] for at in range(0, size, _CHUNK_BYTES))

    def _fill(self, chunks: Iterable[memoryview]) -> None:
        missing = found = 0
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for chunk in chunks:
                missing += len(chunk) - file.readinto(chunk)
                if self.crc32 is not None:
                    found = zlib.crc32(chunk, found)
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
    for chunk in _chunks(array):
        found = zlib.crc32(chunk, found)
        file.write(chunk)
        if file.tell() % _SYNC_BYTES < len(chunk):
            os.fsync(file.fileno())
    return found


def _chunks(array: NDArray[Any]) -> Iterator[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    return (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))

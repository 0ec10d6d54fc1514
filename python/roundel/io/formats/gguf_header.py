"""The header of a GGUF file: its metadata, and where each tensor lies.

The gguf package gives the types and their sizes. Its GGUFReader is not used, because it makes
several NumPy arrays of every token of a vocabulary, and never returns from a damaged array length.
"""

import math
import mmap
import os
import struct
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType

from roundel._text import naming
from roundel.io.formats import container

MAX_HEADER_BYTES = 100_000_000
MAX_RECORDS = 65_536
MAX_ITEMS = 2**22

_VERSIONS = (2, 3)
_ALIGNMENT = "general.alignment"
_TENSOR_TYPES = {kind.value: kind for kind in gguf.GGML_QUANT_SIZES}
_SCALARS: dict[int, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower())
    for kind in ValueType
    if kind not in (ValueType.ARRAY, ValueType.STRING)
}


class Field(NamedTuple):
    """One key of the metadata."""

    stored: bytes  # The key and the value, as a new file takes them.
    value: str | np.generic | None  # None for an array, whose items are not decoded.
    length: int = 0  # Of an array.


class TensorInfo(NamedTuple):
    """One tensor. `shape` has the row last, and `offset` counts from the start of the file."""

    kind: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class Header(NamedTuple):
    """The fields and the tensors are by name, in the order of the file."""

    fields: dict[str, Field]
    tensors: dict[str, TensorInfo]
    alignment: int


def read(file: BinaryIO) -> Header:
    """Read and check the header of a file that is not empty."""
    size = os.fstat(file.fileno()).st_size
    with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(data, size)
        tensor_count, field_count = cursor.counts()
        fields = dict(cursor.field() for _ in range(field_count))
        tensors = dict(cursor.tensor() for _ in range(tensor_count))
    if (len(tensors), len(fields)) != (tensor_count, field_count):
        raise _damaged("two tensors or two keys have the same name")
    alignment = _alignment(fields)
    start = cursor.at + -cursor.at % alignment
    tensors = {name: info._replace(offset=start + info.offset) for name, info in tensors.items()}
    if any(info.offset + info.nbytes > size for info in tensors.values()):
        raise _damaged("it ends before its tensors do")
    return Header(fields, tensors, alignment)


def _damaged(cause: str) -> ValueError:
    return ValueError(f"truncated, damaged or too new ({cause})")


def _alignment(fields: dict[str, Field]) -> int:
    if _ALIGNMENT not in fields:
        return gguf.GGUF_DEFAULT_ALIGNMENT
    value = fields[_ALIGNMENT].value
    if not isinstance(value, np.uint32) or value.bit_count() != 1:
        raise _damaged(f"{_ALIGNMENT} is {value!s:.30}, but must be a power of two in a uint32")
    return int(value)


class _Cursor:
    """Reads records one after another, and never past the file's end or a limit."""

    def __init__(self, data: mmap.mmap, file_size: int) -> None:
        self._data, self._file_size = data, file_size
        self._items = 0
        self.at = 0

    def counts(self) -> tuple[int, int]:
        _, version, tensors, fields = self._unpack("<4sIQQ")
        if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
            raise ValueError("is a big-endian GGUF file; convert it with gguf-convert-endian")
        if version not in _VERSIONS:
            raise _damaged(f"it is in version {version}, but only 2 and 3 are read")
        if (most := max(tensors, fields)) > MAX_RECORDS:
            raise ValueError(f"it counts {most:,} tensors or keys; the limit is {MAX_RECORDS:,}")
        return tensors, fields

    def field(self) -> tuple[str, Field]:
        start, key, (kind,) = self.at, self._name(), self._unpack("<I")
        value, length = None, 0
        if kind == ValueType.ARRAY:
            length = self._skip_array()
        elif kind == ValueType.STRING:
            value = self._string().decode(errors="replace")
        else:
            dtype = _scalar(kind)
            value = np.frombuffer(self._take(dtype.itemsize), dtype)[0]
        return key, Field(self._data[start : self.at], value, length)

    def tensor(self) -> tuple[str, TensorInfo]:
        name, (rank,) = self._name(), self._unpack("<I")
        with naming(f"tensor {name!r}"):
            container.check_rank(rank)
        *sizes, code, offset = self._unpack(f"<{rank}QIQ")
        if (kind := _TENSOR_TYPES.get(code)) is None:
            raise _damaged(f"tensor {name!r} has type {code}, which the gguf package lacks")
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if (sizes[0] if sizes else 1) % block:
            raise _damaged(f"the rows of {name!r} are not whole {kind.name} blocks of {block}")
        nbytes = math.prod(sizes) // block * block_bytes
        return name, TensorInfo(kind.name, tuple(reversed(sizes)), offset, nbytes)

    def _skip_array(self) -> int:
        """Move past an array and those nested in it, and return its length."""
        kind, count = outermost = self._unpack("<IQ")
        waiting = 0
        while True:
            if kind in (ValueType.ARRAY, ValueType.STRING):
                self._check_end(self.at + 8 * count)
                self._items += count
                if self._items > MAX_ITEMS:
                    raise ValueError(
                        f"a GGUF header's arrays may hold at most {MAX_ITEMS:,} strings"
                    )
            if kind == ValueType.ARRAY:
                waiting += count
            elif kind == ValueType.STRING:
                self._skip_strings(count)
            else:
                self._skip(count * _scalar(kind).itemsize)
            if not waiting:
                return int(outermost[1])
            waiting -= 1
            kind, count = self._unpack("<IQ")

    def _skip_strings(self, count: int) -> None:
        data, at = self._data, self.at
        for _ in range(count):  # A slice past the end is empty, so one check serves them all.
            at += 8 + int.from_bytes(data[at : at + 8], "little")
        self._skip(at - self.at)

    def _name(self) -> str:
        try:
            return self._string().decode()
        except UnicodeDecodeError as error:
            raise _damaged("a name is not valid UTF-8") from error

    def _string(self) -> bytes:
        return self._take(*self._unpack("<Q"))

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        self._skip(size)
        return self._data[self.at - size : self.at]

    def _skip(self, size: int) -> None:
        self._check_end(self.at + size)
        self.at += size

    def _check_end(self, end: int) -> None:
        if end > self._file_size:
            raise _damaged("it ends before its header does")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"a GGUF header may take at most {MAX_HEADER_BYTES:,} bytes")


def _scalar(kind: int) -> np.dtype[Any]:
    if kind not in _SCALARS:
        raise _damaged(f"the gguf package knows no value type {kind}")
    return _SCALARS[kind]

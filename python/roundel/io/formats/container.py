"""The safetensors container: named arrays and text metadata, with no notion of quantization.

The safetensors package parses and validates every header. It cannot write a file piece by piece
or with a repeatable header, nor hand FP8 to NumPy, so the bytes of tensors are moved here.
"""

import json
import math
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from roundel.io.entries import Entry, Shard, naming
from roundel.io.formats import checksums, extents
from roundel.io.formats.checksums import Checksums

MAX_RANK = 64

_MOST_INFLATION = 1032  # What deflate can reach.
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The safetensors package reads no more.
_METADATA_KEY = "__metadata__"

_SCALAR_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "U16": np.uint16,
    "I16": np.int16,
    "U32": np.uint32,
    "I32": np.int32,
    "U64": np.uint64,
    "I64": np.int64,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
DTYPES: dict[str, np.dtype[Any]] = {np.dtype(t).name: np.dtype(t) for t in _SCALAR_TYPES.values()}
_DTYPE_CODES = {np.dtype(scalar).name: code for code, scalar in _SCALAR_TYPES.items()}

# The package's words for the usual kinds of damage, and ours.
_CAUSES = {
    "header too small": "truncated: it ends before its header begins",
    "invalid header length": "truncated: it ends inside its header",
    "not fully covered": "truncated or padded: its size is not the one that its header gives",
}


class Slot(NamedTuple):
    """The dtype and shape of one array of a file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Header(NamedTuple):
    """The slots are in the order of their bytes, which begin at `offset`."""

    identity: tuple[int, ...]
    metadata: dict[str, str]
    slots: dict[str, Slot]
    offset: int


def read_header(path: Path) -> Header:
    """Validate the header of a file."""
    with path.open("rb") as file:
        identity = extents.identify(file)
        length = file.read(_LENGTH_BYTES)
    offset = _LENGTH_BYTES + int.from_bytes(length, "little")
    # The package would map the whole file first.
    if len(length) == _LENGTH_BYTES and offset - _LENGTH_BYTES > _MAX_HEADER_BYTES:
        raise ValueError(
            f"not a safetensors file, or its header passes {_MAX_HEADER_BYTES:,} bytes"
        )
    from safetensors import SafetensorError, safe_open  # So that only files need it.

    try:
        with safe_open(path, framework="numpy") as header:
            metadata = header.metadata() or {}
            slots = {name: _slot(name, header.get_slice(name)) for name in header.offset_keys()}
    except SafetensorError as error:
        known = (cause for words, cause in _CAUSES.items() if words in str(error))
        raise ValueError(next(known, f"not a valid safetensors file ({error})")) from error
    return Header(identity, metadata, slots, offset)


def read(path: Path) -> Shard:
    """Describe the arrays of a file, in order of name. Each is checked as it is read."""
    identity, metadata, slots, offset = read_header(path)
    sums = Checksums.of(metadata).crc32
    metadata.pop(checksums.KEY, None)
    # A valid file has no gaps, so each array starts where the one before it ends.
    entries = []
    for name, (dtype, shape) in slots.items():
        extent = extents.Extent(path, identity, name, offset, sums.get(name))
        entries.append(Entry(name, shape, dtype, partial(extent.read, shape, dtype)))
        offset += entries[-1].nbytes
    entries.sort(key=lambda entry: entry.name)
    return Shard(path.name, entries, dict(sorted(metadata.items())))


def verify(path: Path) -> None:
    """Check the data of a file that is to be used without being read here."""
    with naming(path):
        entries = read(path).entries if checksums.KEY in read_header(path).metadata else []
    for entry in entries:
        entry.read()


def _slot(name: str, view: Any) -> Slot:
    code = view.get_dtype()
    if code not in _SCALAR_TYPES:
        raise ValueError(f"tensor {name!r} has dtype {code}, which NumPy cannot hold")
    slot = Slot(np.dtype(_SCALAR_TYPES[code]), tuple(view.get_shape()))
    with naming(f"tensor {name!r}"):
        check_shape(slot.shape, slot.dtype)
    return slot


def check_rank(rank: int) -> None:
    """Refuse more axes than NumPy has."""
    if rank > MAX_RANK:
        raise ValueError(f"it has rank {rank:,}, but the limit is {MAX_RANK}")


def check_shape(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse a shape that NumPy cannot give an array, even an empty one."""
    check_rank(len(shape))
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"damaged: no array can have its shape, {list(shape)}")


def check_inflation(member: zipfile.ZipInfo, path: Path) -> None:
    """Refuse a member of an archive that claims more bytes than the archive can give."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename!r} must be stored as it is, or deflated")
    growth = 1 if member.compress_type == zipfile.ZIP_STORED else _MOST_INFLATION
    if member.file_size > growth * min(member.compress_size, path.stat().st_size):
        raise ValueError(f"damaged: {member.filename!r} cannot hold {member.file_size:,} bytes")


class Writer:
    """Takes each array in any order, and then writes the header, with their checksums."""

    def __init__(
        self,
        file: BinaryIO,
        slots: Mapping[str, Slot],
        metadata: Mapping[str, str],
        *,
        by_command: bool,
    ) -> None:
        """Lay out `slots` in an empty, seekable file."""
        if _METADATA_KEY in slots:
            raise ValueError(f"safetensors reserves the tensor name {_METADATA_KEY!r}")
        self._file = file
        self._slots = slots
        self._offsets: dict[str, int] = {}
        # Some loaders take a file with no metadata to be torch's, but refuse any without a format.
        self._metadata = metadata or {"format": "pt"}
        self._sums = Checksums(dict.fromkeys(slots, 0), by_command)
        self._header: dict[str, object] = {}
        end = 0
        # With the widest dtypes first, every array is aligned for readers that map the file.
        for name in sorted(slots, key=lambda name: (-slots[name].dtype.itemsize, name)):
            dtype, shape = slots[name]
            if dtype.name not in _DTYPE_CODES:
                raise ValueError(f"tensor {name!r} has dtype {dtype}, which safetensors lacks")
            start, end = end, end + math.prod(shape) * dtype.itemsize
            code = _DTYPE_CODES[dtype.name]
            self._header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
            self._offsets[name] = start
        self._data_start = len(self._encode_header())
        self.size = self._data_start + end

    def put(self, name: str, array: NDArray[Any]) -> None:
        """Store the array that was announced under `name`."""
        slot = self._slots[name]
        if array.shape != slot.shape:
            raise ValueError(f"tensor {name!r} changed shape from {slot.shape} to {array.shape}")
        self._file.seek(self._data_start + self._offsets[name])
        self._sums.crc32[name] = extents.write(self._file, np.ascontiguousarray(array, slot.dtype))

    def finish(self) -> None:
        """Write the header, once every array is there."""
        self._file.seek(0)
        self._file.write(self._encode_header())

    def _encode_header(self) -> bytes:
        metadata = {**self._metadata, checksums.KEY: self._sums.as_text()}
        return _encode({**self._header, _METADATA_KEY: metadata})


def _encode(header: Mapping[str, object]) -> bytes:
    text = json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        character = text[error.start]
        raise ValueError(f"names and metadata must be valid Unicode, not {character!r}") from error
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
    if len(encoded) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"the header takes {len(encoded):,} bytes; safetensors allows {_MAX_HEADER_BYTES:,}"
        )
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded

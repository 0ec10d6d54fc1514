"""A tensor between transformers' arrangement and ggml's. Packed ones are never decoded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from roundel._fold import Fold
from roundel._quantized import Quantized
from roundel._text import abridged
from roundel.io.entries import FLOAT_DTYPES, Entry
from roundel.io.formats import gguf, gguf_types
from roundel.io.llama_cpp import families
from roundel.io.llama_cpp.families import Family


def to_ggml(entry: Entry, name: str, family: Family, head_size: int) -> Entry:
    """A packed `entry` is a matrix [outputs, inputs] in one of GGUF's types."""
    is_transposed = family.is_transposed(name, len(entry.shape))
    if entry.quantized:
        if is_transposed != (entry.fold is not None and not entry.fold.is_plain):
            raise ValueError(f"tensor {entry.name!r} is not packed along its layer's inputs")
        if entry.scheme is not None and not gguf_types.holds(entry.scheme, entry.shape[-1]):
            raise ValueError(
                f"a GGUF file cannot hold tensor {entry.name!r} in {abridged(entry.scheme)}"
            )
        entry = gguf.as_stored(replace(entry, fold=None))
    elif is_transposed:
        entry = _transposed(entry)
    if needs_float32(name, entry.shape) or entry.dtype == np.float64:
        entry = entry if entry.quantized else _cast(entry, FLOAT_DTYPES["float32"])
    if family.is_interleaved(name):
        entry = _with_rows_swapped(entry, (2, head_size // 2))
    return replace(entry, name=name)


def needs_float32(name: str, shape: tuple[int, ...]) -> bool:
    """Whether ggml adds or multiplies by this tensor's own values, which it takes in no other."""
    return len(shape) < 2 or name == families.POSITIONS


def from_ggml(entry: Entry, name: str, family: Family, head_size: int) -> Entry:
    """The inverse of `to_ggml`."""
    if family.is_interleaved(entry.name):
        if head_size % 2 or not entry.shape or entry.shape[0] % head_size:
            raise ValueError(
                f"tensor {entry.name!r} has shape {entry.shape}, but must have heads of "
                f"{head_size} rows, an even number"
            )
        entry = _with_rows_swapped(entry, (head_size // 2, 2))
    if family.is_transposed(entry.name, len(entry.shape)):
        fold = Fold.transposing(entry.shape)
        entry = replace(entry, fold=fold) if entry.quantized else _transposed(entry)
    return replace(entry, name=name)


def _transposed(entry: Entry) -> Entry:
    return replace(entry, shape=entry.shape[::-1], read=lambda: entry.read().T)


def _cast(entry: Entry, dtype: np.dtype[Any]) -> Entry:
    return replace(entry, dtype=dtype, read=lambda: entry.read().astype(dtype, copy=False))


def _with_rows_swapped(entry: Entry, head: tuple[int, int]) -> Entry:
    """Transpose the rows of each head, taken as a grid of shape `head`. A row is whole blocks."""

    def swapped(array: Any) -> Any:
        grids = array.reshape(entry.shape[0] // (head[0] * head[1]), *head, -1)
        return np.ascontiguousarray(grids.swapaxes(1, 2)).reshape(array.shape)

    def reading(read: Callable[[], Any]) -> Callable[[], Any]:
        def read_swapped() -> Any:
            if not isinstance(tensor := read(), Quantized):
                return swapped(tensor)
            codes = {"codes": swapped(tensor._buffers["codes"])}
            return Quantized._from_buffers(tensor.scheme, tensor.shape, entry.dtype, "gguf", codes)

        return read_swapped

    encoding = entry.encoding and replace(entry.encoding, read=reading(entry.encoding.read))
    return replace(entry, read=reading(entry.read), encoding=encoding)

"""The gguf package's reader, made to stop at the end of a file and at Roundel's limits."""

import struct
from typing import Any

import gguf
import numpy as np

MAX_HEADER_BYTES = 100_000_000
MAX_RECORDS = 65_536
MAX_ITEMS = 2**22

_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING


class LimitError(ValueError):
    """The header passes a limit, whether or not it is damaged."""


class Reader(gguf.GGUFReader):
    """An array in the metadata has three parts: its items' type, their number, and their bytes."""

    _items = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        # The package reads nothing past the end, and so counts through a damaged length for
        # ever. It is also several times faster on a plain array than on a memmap.
        self.data = self.data.view(np.ndarray)  # type: ignore[assignment]
        self._check_end(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _check_end(self, end: int) -> None:
        if end > self.data.size:
            raise ValueError("it ends before its contents do")
        if end > MAX_HEADER_BYTES and not hasattr(self, "data_offset"):
            raise LimitError(f"a GGUF header may take at most {MAX_HEADER_BYTES:,} bytes")

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise LimitError("is a big-endian GGUF file; convert it with gguf-convert-endian")
        if (most := max(struct.unpack_from("<QQ", self.data.data, 8))) > MAX_RECORDS:
            raise LimitError(f"it counts {most:,} tensors or keys; the limit is {MAX_RECORDS:,}")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        # The package would make several NumPy arrays of each item, at a kilobyte of memory.
        kind, count = self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)
        size = self._array_end(orig_offs) - orig_offs
        return size, [kind, count, self._get(orig_offs + 12, np.uint8, size - 12)], [], [_ARRAY]

    def _array_end(self, start: int) -> int:
        data, at = self.data.data, start + 12
        self._check_end(at)
        kind, count = struct.unpack_from("<IQ", data, start)
        if kind not in (_ARRAY, _STRING):
            scalar = self.gguf_scalar_to_np[gguf.GGUFValueType(kind)]
            return at + int(count) * np.dtype(scalar).itemsize
        self._check_end(at + 8 * count)
        self._items += count
        if self._items > MAX_ITEMS:
            raise LimitError(f"a GGUF header's arrays may hold at most {MAX_ITEMS:,} strings")
        for _ in range(count):
            if kind == _ARRAY:
                at = self._array_end(at)
            else:
                at += 8 + int.from_bytes(data[at : at + 8], "little")
        return at

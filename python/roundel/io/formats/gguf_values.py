"""The keys and values of a GGUF file's metadata, to and from their bytes."""

import struct
from typing import Any

import numpy as np
from gguf import GGUFValueType as ValueType

_USUAL_TYPES: dict[type, type[np.generic]] = {bool: np.bool_, int: np.uint32, float: np.float32}


def string(text: str) -> bytes:
    """A key, a tensor's name or a value."""
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def encode(key: str, value: Any) -> bytes:
    """`value` is text, a list of texts, a number or a NumPy vector. An int is a uint32."""
    if isinstance(value, str):
        return string(key) + struct.pack("<I", ValueType.STRING) + string(value)
    if isinstance(value, list):
        start = struct.pack("<IIQ", ValueType.ARRAY, ValueType.STRING, len(value))
        return string(key) + start + b"".join(map(string, value))
    try:
        array = np.asarray(value, _USUAL_TYPES.get(type(value)))
    except OverflowError:
        raise ValueError(f"{key} is {value}, but must be from 0 to 2^32 - 1") from None
    kind = ValueType[array.dtype.name.upper()]
    if array.ndim:
        return (
            string(key) + struct.pack("<IIQ", ValueType.ARRAY, kind, len(array)) + array.tobytes()
        )
    return string(key) + struct.pack("<I", kind) + array.tobytes()


def decode(stored: bytes) -> Any:
    """The value of a pair whose lengths have been checked, in plain types. None if it is nested."""
    at = 8 + int.from_bytes(stored[:8], "little")
    (kind,) = struct.unpack_from("<I", stored, at)
    if kind != ValueType.ARRAY:
        return _items(stored, at + 4, kind, 1)[0]
    kind, count = struct.unpack_from("<IQ", stored, at + 4)
    return None if kind == ValueType.ARRAY else _items(stored, at + 16, kind, count)


def _items(stored: bytes, at: int, kind: int, count: int) -> list[Any]:
    if kind != ValueType.STRING:
        array = np.frombuffer(stored, ValueType(kind).name.lower(), count, at)
        # A lone float32 is a setting, which was written in decimal: 1e-05, not 9.9999997e-06.
        return [float(str(array[0]))] if count == 1 and array.dtype.kind == "f" else array.tolist()
    texts = []
    for _ in range(count):
        start = at + 8
        at = start + int.from_bytes(stored[at:start], "little")
        texts.append(stored[start:at].decode(errors="replace"))
    return texts

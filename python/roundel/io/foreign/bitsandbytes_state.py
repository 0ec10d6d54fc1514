"""The fields of bitsandbytes' `quant_state` that are not tensors, which a checkpoint holds as JSON.

The reader of checkpoints and `roundel.compat.bitsandbytes` both read and write them here.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from roundel._text import naming
from roundel.io.entries import FLOAT_DTYPES
from roundel.io.formats import model_json

MAX_BYTES = 4096

ELEMENTS = {"fp4": "bnb_fp4", "nf4": "nf4"}  # Roundel's name for each quant_type.
KEY = "quant_state.bitsandbytes__"  # With the quant_type after it, the name of the JSON's tensor.

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Nested(NamedTuple):
    """Under double quantization, absmax holds 8-bit codes of the real absmax less `offset`."""

    blocksize: int
    dtype: str
    offset: float


class State(NamedTuple):
    """`dtype` and `shape` are the source tensor's. An 8-bit state has no shape."""

    blocksize: int
    dtype: str
    shape: tuple[int, ...] | None
    nested: Nested | None


def encode(fields: Mapping[str, object]) -> bytes:
    """The bytes of the JSON's tensor."""
    return json.dumps(fields).encode()


def decode(name: str, size: int, read_bytes: Callable[[], bytes]) -> dict[str, Any]:
    """The fields in the tensor called `name`, which is not read if its `size` is too large."""
    if size > MAX_BYTES:
        raise ValueError(f"{name!r} may take at most {MAX_BYTES:,} bytes")
    data = read_bytes()
    with naming(f"{name!r} must hold a JSON object"):
        return model_json.parse(data)


def read(fields: Mapping[str, Any]) -> State:
    """Check the fields."""
    nested = None
    if "nested_blocksize" in fields:
        nested = Nested(
            _blocksize(fields, "nested_blocksize"),
            _dtype(fields.get("nested_dtype", "float32"), "nested_dtype"),
            _offset(fields.get("nested_offset")),
        )
    dtype, shape = _dtype(fields.get("dtype"), "dtype"), _shape(fields.get("shape"))
    return State(_blocksize(fields, "blocksize"), dtype, shape, nested)


def _blocksize(fields: Mapping[str, Any], key: str) -> int:
    size = fields.get(key)
    if type(size) is not int or not 0 < size < 2**31:
        raise ValueError(f"its {key} is {size!r:.60}, but must be 1 to 2^31 - 1")
    return size


def _dtype(name: object, key: str) -> str:
    if str(name) not in FLOAT_DTYPES:
        raise ValueError(f"its {key} is {name!r:.60}, but must be one of {', '.join(FLOAT_DTYPES)}")
    return str(name)


def _shape(shape: object) -> tuple[int, ...] | None:
    if shape is None:
        return None
    if isinstance(shape, list | tuple) and all(type(n) is int and 0 <= n < 2**63 for n in shape):
        return tuple(shape)
    raise ValueError(f"its shape is {shape!r:.60}, but must be a list of sizes")


def _offset(offset: object) -> float:
    """It is a mean, so a weight that holds a NaN or an infinity makes it one."""
    if isinstance(offset, int | float) and not _FLOAT32_MAX < abs(offset) < math.inf:
        return float(offset)
    raise ValueError(f"its nested_offset is {offset!r:.60}, but must be a float32 number")

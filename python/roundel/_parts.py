"""The parts of a packed tensor as users see them: dense arrays of codes and decoded scales."""

from typing import Any, NamedTuple

import numpy as np

from roundel import _core
from roundel._arrays import Array, as_array, is_plain_python
from roundel._scheme import Scheme
from roundel._storage import Shape, outer_levels


class Part(NamedTuple):
    """The form of the array that one part unpacks to."""

    shape: Shape
    dtype: np.dtype[Any]


def describe_parts(scheme: Scheme, shape: Shape) -> dict[str, Part]:
    """The parts that such a tensor has, whether in a buffer or, like a fixed scale, in `scheme`."""
    code_bytes = next(size for size in (1, 2, 4) if scheme.bits <= 8 * size)
    code_dtype = np.dtype(f"{'i' if scheme._fields.signed_codes else 'u'}{code_bytes}")
    parts = {"codes": Part(shape, code_dtype)}
    if scheme.scale is None:
        return parts
    scale_shape = _scale_shape(scheme, shape)
    parts["scales"] = Part(scale_shape, np.dtype(np.float32))
    if scheme._fields.has_zero_point:
        parts["zero_points"] = Part(scale_shape, code_dtype)
    if scheme.offset_format is not None:
        parts["offsets"] = Part(scale_shape, np.dtype(np.float32))
    for name, level in outer_levels(scheme).items():
        parts[name] = Part(_scale_shape(level, scale_shape), np.dtype(np.float32))
    return parts


def _scale_shape(scheme: Scheme, shape: Shape) -> Shape:
    return () if scheme.scale_format is None else _core.scale_shape(scheme._handle, shape)


def as_part(value: object, name: str, part: Part) -> Array:
    """A user's `value` as the dense array that the library packs."""
    array = as_array(value, name)
    one_value = part.shape == () and array.size == 1
    if array.shape != part.shape and not one_value:
        raise ValueError(f"{name} has shape {array.shape}, but must have {part.shape}")
    array = array.reshape(part.shape)
    if part.dtype.kind != "f":
        return _as_codes(array, name, part.dtype)
    # An integer array is most likely the scales' codes, which would silently be misread.
    encoded = array.dtype.kind in "iub" and not is_plain_python(value)
    if encoded or not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"{name} has dtype {array.dtype}, but must be decoded to floats")
    with np.errstate(all="ignore"):
        scales = np.asarray(array, np.float32, order="C")
        _refuse_any(np.isinf(scales) & ~np.isinf(array), array, name, "float32")
    return scales


def _as_codes(array: Array, name: str, dtype: np.dtype[Any]) -> Array:
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} has dtype {array.dtype}, but must be integers")
    codes = np.asarray(array, dtype, order="C")
    if array.dtype != dtype:
        _refuse_any(codes != array, array, name, str(dtype))
    return codes


def _refuse_any(lost: Array, array: Array, name: str, target: str) -> None:
    if lost.any():
        index = tuple(map(int, np.unravel_index(lost.argmax(), array.shape)))
        raise ValueError(f"{name} holds {array[index]} at index {index}, outside {target}'s range")


def as_packed_bytes(data: object, shape: Shape) -> Array:
    """A user's packed bytes, flat or in rows, as an array of `shape`."""
    if isinstance(data, bytes):
        data = np.frombuffer(data, np.uint8)
    array = as_array(data, "data")
    if array.dtype != np.uint8:
        raise TypeError(
            f"data has dtype {array.dtype}, but must be packed uint8; unpacked ones go in codes="
        )
    if array.shape not in (shape, (int(np.prod(shape)),)):
        raise ValueError(f"data has shape {array.shape}, but must have {shape}")
    return array.reshape(shape)

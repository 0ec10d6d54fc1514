"""The raw bytes of a packed tensor: which buffers it has, and their shapes."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import SupportsIndex, TypeAlias

import numpy as np

from roundel import _core
from roundel._arrays import Array
from roundel._scheme import Scheme

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

# In the order of rdl_layout, and of rdl_part and the buffers of rdl_quantized.
LAYOUTS = ("native", "gguf", "bitsandbytes")
PARTS = ("codes", "scales", "zero_points", "outer_scales")

_LINE, _ALIGNED_FROM = 64, 1 << 18


def new_buffer(shape: Shape) -> Array:
    """Bytes that are still to be written. Many begin a cache line, where products read faster."""
    size = math.prod(shape)
    if size < _ALIGNED_FROM:
        return np.empty(shape, np.uint8)
    room = np.empty(size + _LINE, np.uint8)
    start = -room.ctypes.data % _LINE
    return room[start : start + size].reshape(shape)


def as_shape(shape: ShapeLike) -> Shape:
    """`shape` as a tuple of ints. The library checks their range."""
    try:
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if not any(isinstance(size, bool) for size in sizes):
            return tuple(map(operator.index, sizes))
    except TypeError:
        pass
    raise TypeError(f"shape must be a sequence of integers, not {shape!r:.60}")


def layout_code(layout: str) -> int:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"layout must be 'native', 'gguf' or 'bitsandbytes', not {layout!r:.60}")
    return LAYOUTS.index(layout)


def buffer_shapes(
    scheme: str | Scheme, shape: ShapeLike, layout: str = "native"
) -> dict[str, Shape]:
    """The shape of each uint8 buffer of such a tensor. The keys do not depend on `shape`."""
    return dict(shapes_of_buffers(Scheme(scheme), as_shape(shape), layout))


def shapes_of_buffers(scheme: Scheme, shape: Shape, layout: str) -> Mapping[str, Shape]:
    """`buffer_shapes`, for arguments that need no conversion."""
    return _shapes_of_buffers(scheme, shape, layout_code(layout))


@functools.lru_cache(maxsize=1024)
def _shapes_of_buffers(scheme: Scheme, shape: Shape, code: int) -> Mapping[str, Shape]:
    layout = LAYOUTS[code]
    codes, scales, zero_points, outer_scales = _core.buffer_sizes(scheme._handle, code, shape)
    leading = () if layout == "bitsandbytes" else shape[:-1]
    if rows := math.prod(leading):
        row_bytes = codes // rows
    else:
        one_row = (1,) * len(leading) + shape[-1:]
        row_bytes = _core.buffer_sizes(scheme._handle, code, one_row)[0]

    shapes: dict[str, Shape] = {"codes": (*leading, row_bytes)}
    if layout != "gguf" and (scale_format := scheme.scale_format) is not None:
        shapes["scales"] = (scales,)
        if scheme.scale == "minmax":
            shapes["zero_points"] = (zero_points,)
        if scale_format.scale_format is not None:
            shapes["outer_scales"] = (outer_scales,)
    return shapes


@functools.lru_cache(maxsize=1024)
def bytes_of_rows(scheme: Scheme, layout: int, rows: int, width: int) -> Shape | None:
    """The bytes that the first `rows` of a matrix take in each buffer, or 0 where all share it.

    None if those rows share a byte or a group with the next, and so cannot be cut off.
    """
    group, outer = scheme.group or "tensor", scheme.scale_format
    if (
        (group.startswith("flat") and rows * width % int(group.removeprefix("flat")))
        or (group[0].isdecimal() and "x" in group and rows % int(group.partition("x")[0]))
        or (outer is not None and outer.group not in (None, "tensor"))
        or not rows * width
    ):
        return None
    one, eight = (_core.buffer_sizes(scheme._handle, layout, (n * rows, width)) for n in (1, 8))
    by_row = 1 if group in ("tensor", "axis1", "axis-1") else 3
    if any(eight[part] != 8 * one[part] for part in range(by_row)):
        return None
    return one[:by_row] + (0,) * (len(one) - by_row)


def check_buffers(buffers: Mapping[str, Array], shapes: Mapping[str, Shape]) -> None:
    """Check that `buffers` are exactly those that `shapes` describes, usable without a copy."""
    if buffers.keys() != shapes.keys():
        raise ValueError(f"the buffers are {list(buffers)}, but must be {list(shapes)}")
    for name, shape in shapes.items():
        buffer = buffers[name]
        if not isinstance(buffer, np.ndarray) or buffer.dtype != np.uint8:
            found = getattr(buffer, "dtype", type(buffer).__name__)
            raise TypeError(f"the {name} buffer must be a uint8 array, not {found}")
        if buffer.shape != shape:
            raise ValueError(f"the {name} buffer has shape {buffer.shape}, but must have {shape}")
        if not buffer.flags.c_contiguous:
            raise ValueError(f"the {name} buffer has strides {buffer.strides}, but must be dense")

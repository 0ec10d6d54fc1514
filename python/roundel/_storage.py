"""The raw bytes of a packed tensor: which buffers it has, and their shapes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from roundel import _core
from roundel._arrays import Array
from roundel._scheme import Scheme

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

Buffer = TypeVar("Buffer")
Other = TypeVar("Other")


class Packed(NamedTuple, Generic[Buffer]):
    """A packed tensor, as the extension takes it.

    A buffer is a contiguous array or tensor, of which only the bytes count. The buffers are in the
    order of rdl_part.
    """

    scheme: Scheme
    layout: str
    shape: Shape
    codes: Buffer
    scales: Buffer | None = None
    zero_points: Buffer | None = None
    outer_scales: Buffer | None = None
    offsets: Buffer | None = None
    outer_offsets: Buffer | None = None

    def buffers(self) -> tuple[Buffer | None, ...]:
        """One for each of PARTS, with None for those that it lacks."""
        return self[3:]

    def parts(self) -> dict[str, Buffer]:
        """The buffers that it has, by name."""
        return {name: part for name, part in zip(PARTS, self[3:], strict=True) if part is not None}

    def map(self, change: Callable[[Buffer], Other]) -> "Packed[Other]":
        """With `change` applied to each buffer that it has."""
        buffers: list[Any] = [None if part is None else change(part) for part in self[3:]]
        return Packed(self.scheme, self.layout, self.shape, *buffers)


PARTS = Packed._fields[3:]
PREPARED = "prepared"
PANEL_ROWS = 16  # That layout interleaves them, so they cannot be cut apart.
HOST_LAYOUTS = "gguf", PREPARED  # The CUDA kernels read neither.

_LINE, _ALIGNED_FROM = 64, 1 << 18


def new_buffer(shape: Shape) -> Array:
    """Bytes that are still to be written. A large one starts on a cache line, for matmuls."""
    size = math.prod(shape)
    if size < _ALIGNED_FROM:
        return np.empty(shape, np.uint8)
    padded = np.empty(size + _LINE, np.uint8)
    start = -padded.ctypes.data % _LINE
    return padded[start : start + size].reshape(shape)


def as_shape(shape: ShapeLike) -> Shape:
    """`shape` as a tuple of ints. The library checks their range."""
    try:
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if not any(isinstance(size, bool) for size in sizes):
            return tuple(map(operator.index, sizes))
    except TypeError:
        pass
    raise TypeError(f"shape must be a sequence of integers, not {shape!r:.60}")


def outer_levels(scheme: Scheme) -> dict[str, Scheme]:
    """Those formats of the scales and offsets that have scales of their own, by the part's name."""
    formats = {"outer_scales": scheme.scale_format, "outer_offsets": scheme.offset_format}
    return {name: level for name, level in formats.items() if level and level.scale is not None}


def buffer_sizes(scheme: Scheme, layout: str, shape: Shape) -> dict[str, int]:
    """The bytes of each of PARTS in such a tensor."""
    return dict(zip(PARTS, _core.buffer_sizes(scheme, layout, shape), strict=True))


def buffer_shapes(
    scheme: str | Scheme, shape: ShapeLike, layout: str = "native"
) -> dict[str, Shape]:
    """The shape of each uint8 buffer of such a tensor. The keys do not depend on `shape`."""
    return dict(shapes_of_buffers(Scheme(scheme), as_shape(shape), layout))


def shapes_of_buffers(scheme: Scheme, shape: Shape, layout: str) -> Mapping[str, Shape]:
    """`buffer_shapes`, for arguments that need no conversion."""
    if not isinstance(layout, str):  # The cache would fail first, on one that has no hash.
        raise ValueError(
            f"layout must be 'native', 'gguf', 'bitsandbytes' or 'prepared', not {layout!r:.60}"
        )
    return _shapes_of_buffers(scheme, shape, layout)


@functools.lru_cache(maxsize=1024)
def _shapes_of_buffers(scheme: Scheme, shape: Shape, layout: str) -> Mapping[str, Shape]:
    sizes = buffer_sizes(scheme, layout, shape)
    leading = () if layout in ("bitsandbytes", PREPARED) else shape[:-1]
    if rows := math.prod(leading):
        row_bytes = sizes["codes"] // rows
    else:
        row_bytes = buffer_sizes(scheme, layout, (1,) * len(leading) + shape[-1:])["codes"]
    # An empty tensor has the same buffers as any other. A GGUF block holds all its parts.
    present = sizes if layout in HOST_LAYOUTS else buffer_sizes(scheme, "native", (1,) * len(shape))
    others = {name: (sizes[name],) for name in PARTS[1:] if present.get(name)}
    return {"codes": (*leading, row_bytes), **others}


@functools.lru_cache(maxsize=1024)
def bytes_of_rows(scheme: Scheme, layout: str, rows: int, width: int) -> Shape | None:
    """The bytes that the first `rows` of a matrix take in each of PARTS, or 0 where all share it.

    None if those rows share a byte or a group with the next, and so cannot be cut off.
    """
    group = scheme._fields.grouping
    outer = {name: level._fields.grouping.kind for name, level in outer_levels(scheme).items()}
    within_rows = ("row", "run") if group.kind == "run" else ()
    if (
        (group.kind == "flat" and rows * width % group.length)
        or (group.kind == "tile" and rows % group.rows)
        or any(kind not in ("tensor", *within_rows) for kind in outer.values())
        or not rows * width
    ):
        return None
    one, many = (buffer_sizes(scheme, layout, (n * rows, width)) for n in (1, PANEL_ROWS))
    spans_rows = group.kind == "tensor" or group.axis in (1, -1)
    by_row = {"codes"} if spans_rows else {name for name in PARTS if outer.get(name) != "tensor"}
    if any(many[name] != PANEL_ROWS * one[name] for name in by_row):
        return None
    return tuple(one[name] if name in by_row else 0 for name in PARTS)


def check_stored_layout(layout: str) -> None:
    """For a layout that a file, a pickle or a state_dict names."""
    if layout == PREPARED:
        raise ValueError(f"its layout is {PREPARED!r}, which is never stored")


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

"""Tensors rearranged with one group in each row. Shapes are values too, so any may be dynamic."""

from collections.abc import Callable
from typing import NamedTuple

from roundel._scheme import Grouping
from roundel.torch._operators.onnx.graph import Type, Value

_END = 2**62


class Groups(NamedTuple):
    rows: Value
    """A matrix with a row for each group, in row-major order. Short groups end in zeros."""
    scale_shape: Value
    restore: Callable[[Value], Value]
    """Puts a matrix like `rows` back into the order of the values, though not their shape."""


def split(x: Value, shape: Value, group: Grouping) -> Groups:
    """Group the values of `x`, taken as a tensor of `shape`."""
    one = x.graph.integers(1)
    match group.kind:
        case "tensor":
            return Groups(reshape(x, one, _count(shape)), _axes(shape, 0, 0), lambda rows: rows)
        case "row":
            outer, width = _rows(shape)
            return Groups(reshape(x, _count(outer), width), outer, lambda rows: rows)
        case "axis":
            return _along_axis(x, shape, group.axis)
        case "run":
            return _runs(x, shape, group.length)
        case "flat":
            return _runs(x, _count(shape), group.length)
        case "tile":
            return _tiles(x, shape, group.rows, group.length)


def reshape(x: Value, *sizes: Value) -> Value:
    return x.apply("Reshape", _join(*sizes), allowzero=1)


def _along_axis(x: Value, shape: Value, axis: int) -> Groups:
    following = axis + 1 or _END
    before, after = _count(_axes(shape, 0, axis)), _count(_axes(shape, following))
    length = _axes(shape, axis, following)
    rows = reshape(_swap(reshape(x, before, length, after), 3, 0), length, before * after)
    return Groups(rows, length, lambda rows: _swap(reshape(rows, length, before, after), 3, 0))


def _runs(x: Value, shape: Value, limit: int) -> Groups:
    outer, width = _rows(shape)
    height = _count(outer)
    across, run = _cut(width, limit)
    padded = _pad(reshape(x, height, width), _join(height, width), _join(height, across * run), 2)

    def restore(rows: Value) -> Value:
        return _crop(reshape(rows, height, across * run), _join(height, width), 2)

    return Groups(reshape(padded, height * across, run), _join(outer, across), restore)


def _tiles(x: Value, shape: Value, row_limit: int, column_limit: int) -> Groups:
    outer = _axes(shape, 0, -2)
    planes, height, width = _count(outer), _axes(shape, -2, -1), _axes(shape, -1)
    (down, tall), (across, wide) = _cut(height, row_limit), _cut(width, column_limit)
    exact, whole = _join(planes, height, width), _join(planes, down * tall, across * wide)
    padded = _pad(reshape(x, exact), exact, whole, 3)
    tiles = _swap(reshape(padded, planes * down, tall, across, wide), 4, 1)

    def restore(rows: Value) -> Value:
        tile_rows = _swap(reshape(rows, planes * down, across, tall, wide), 4, 1)
        return _crop(reshape(tile_rows, whole), exact, 3)

    rows = reshape(tiles, planes * down * across, tall * wide)
    return Groups(rows, _join(outer, down, across), restore)


def _rows(shape: Value) -> tuple[Value, Value]:
    """The axes before the last, and the length of the last. A 0-d tensor is one row of one."""
    extended = _join(shape.graph.integers(1), shape)
    return _axes(extended, 1, -1), _axes(extended, -1)


def _cut(length: Value, limit: int) -> tuple[Value, Value]:
    """The number of pieces, and their size, which is no more than the length needs."""
    real = length.cast(Type.FLOAT64)  # The TorchScript exporter divides integers in float32.
    size = real.at_most(limit).at_least(1)
    return (real / size).apply("Ceil").cast(Type.INT64), size.cast(Type.INT64)


def _axes(shape: Value, start: int, stop: int = _END) -> Value:
    return shape.apply("Slice", shape.graph.integers(start), shape.graph.integers(stop))


def _count(shape: Value) -> Value:
    return _join(shape.graph.integers(1), shape).apply("ReduceProd", keepdims=1)


def _join(first: Value, *rest: Value) -> Value:
    return first.apply("Concat", *rest, axis=0) if rest else first


def _swap(x: Value, rank: int, axis: int) -> Value:
    """Exchange an axis with the next."""
    return x.apply("Transpose", perm=[*range(axis), axis + 1, axis, *range(axis + 2, rank)])


def _pad(x: Value, shape: Value, larger: Value, rank: int) -> Value:
    return x.apply("Pad", _join(x.graph.integers(*[0] * rank), larger - shape))


def _crop(x: Value, shape: Value, rank: int) -> Value:
    return x.apply("Slice", x.graph.integers(*[0] * rank), shape)

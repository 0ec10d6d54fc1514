"""The packed matrix behind a QuantizedTensor and all its views."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._arrays import float_dtype
from roundel._bridge import cuda
from roundel._bridge.tensors import to_array
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._storage import PARTS, Packed, buffer_shapes, bytes_of_rows
from roundel.torch._operators.packed import as_tensors, embedding


class Undo(NamedTuple):
    """The weights before they were first written to, and the rounding error added since."""

    weights: Packed[Tensor]
    noise: float


class Storage:
    """A write replaces the buffers and never changes them, so storages may share buffers."""

    __slots__ = ("_slices", "activations", "undo", "weights")

    def __init__(self, weights: Packed[Tensor], activations: Scheme | None = None) -> None:
        self.activations = activations
        self.hold(weights)

    def hold(self, weights: Packed[Tensor], undo: Undo | None = None) -> None:
        """Take other bytes for a matrix of the same shape."""
        self.weights, self.undo = weights, undo
        self._slices: dict[tuple[int, int], Packed[Tensor] | None] = {}

    def copy(self, change: Callable[[Tensor], Tensor]) -> "Storage":
        """Another storage, with `change` applied to each buffer."""
        result = Storage(self.weights.map(change), self.activations)
        if self.undo is not None:
            result.undo = self.undo._replace(weights=self.undo.weights.map(change))
        return result

    def rows(self, start: int, count: int) -> Packed[Tensor] | None:
        """Some rows in place, or None if they share bytes or groups with the others."""
        if (start, count) == (0, self.weights.shape[0]):
            return self.weights
        if (start, count) not in self._slices:
            self._slices[start, count] = _cut(self.weights, start, count)
        return self._slices[start, count]


def flat_bytes(part: Tensor) -> Tensor:
    """The form in which a storage holds a buffer. Autograd may save it."""
    with torch.inference_mode(False):
        flat = part.detach().contiguous().view(-1).view(torch.uint8)
        return flat.clone() if flat.is_inference() else flat


def weights_of(matrix: Quantized, device: str | None = None) -> Packed[Tensor]:
    """These share the storage of `matrix`, if that is on `device` and not read-only."""
    if not isinstance(matrix, Quantized):
        kind = type(matrix).__name__
        raise TypeError(f"weight must be a Quantized, not {kind}: see roundel.quantize")
    with torch.inference_mode(False):
        return as_tensors(matrix, device or matrix._device or "cpu").map(flat_bytes)


def empty_weights(scheme: Scheme, shape: tuple[int, ...], layout: str = "native") -> Packed[Tensor]:
    """Buffers on the meta device."""
    parts = {
        name: torch.empty(size, dtype=torch.uint8, device="meta").view(-1)
        for name, size in buffer_shapes(scheme, shape, layout).items()
    }
    return Packed(scheme, layout, shape, **parts)


def as_quantized(weights: Packed[Tensor], dtype: torch.dtype) -> Quantized:
    """On the CPU, or a GPU with kernels, this shares the buffers."""
    scheme, layout, shape, device = (
        weights.scheme,
        weights.layout,
        weights.shape,
        weights.codes.device,
    )
    shapes = buffer_shapes(scheme, shape, layout)
    parts = {name: part.view(shapes[name]) for name, part in weights.parts().items()}
    if cuda.reaches(weights, device):
        return Quantized._new(scheme, shape, float_dtype(dtype), layout, parts, str(device))
    buffers = {name: to_array(part, "the weight") for name, part in parts.items()}
    result = Quantized._from_buffers(scheme, shape, float_dtype(dtype), layout, buffers)
    result._device = str(device)
    return result


def decode(
    weights: Packed[Tensor], dtype: torch.dtype, start: int = 0, stop: int | None = None
) -> Tensor:
    """Rows of the matrix as floats."""
    stop = weights.shape[0] if stop is None else stop
    return embedding(torch.arange(start, stop, device=weights.codes.device), weights, dtype)


def _sizes(weights: Packed[Tensor], rows: int) -> tuple[int, ...] | None:
    return bytes_of_rows(weights.scheme, weights.layout, rows, weights.shape[1])


def _cut(weights: Packed[Tensor], start: int, count: int) -> Packed[Tensor] | None:
    own = _sizes(weights, count)
    before = _sizes(weights, start) if start else (0,) * len(PARTS)
    if own is None or before is None:
        return None
    parts: list[Any] = [
        part[first : first + size] if part is not None and size else part
        for part, first, size in zip(weights.buffers(), before, own, strict=True)
    ]
    return Packed(weights.scheme, weights.layout, (count, weights.shape[1]), *parts)


def pick(weights: Packed[Tensor], height: int, indices: Tensor) -> Packed[Tensor] | None:
    """Gather blocks of `height` rows, or None if they cannot be cut apart."""
    if (sizes := _sizes(weights, height)) is None:
        return None
    parts: list[Any] = [
        part.view(-1, size)[indices].view(-1) if part is not None and size else part
        for part, size in zip(weights.buffers(), sizes, strict=True)
    ]
    return Packed(weights.scheme, weights.layout, (len(indices) * height, weights.shape[1]), *parts)


def join(pieces: Sequence[Packed[Tensor]]) -> Packed[Tensor] | None:
    """One matrix of all their rows, or None if no one scheme gives the same values."""
    first, rows = pieces[0], sum(piece.shape[0] for piece in pieces)
    for piece in pieces:
        sizes = _sizes(piece, piece.shape[0])
        if (
            (piece.scheme, piece.layout, piece.shape[1])
            != (first.scheme, first.layout, first.shape[1])
            or sizes is None
            or any(not sizes[PARTS.index(name)] for name in piece.parts())
        ):
            return None
    parts = {name: torch.cat([getattr(p, name) for p in pieces]) for name in first.parts()}
    return Packed(first.scheme, first.layout, (rows, first.shape[1]), **parts)

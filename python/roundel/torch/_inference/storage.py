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
from roundel._storage import LAYOUTS, PARTS, buffer_shapes, bytes_of_rows
from roundel.torch._operators.packed import Weights, embedding


class Undo(NamedTuple):
    """The weights before they were first written to, and the rounding error added since."""

    weights: Weights
    noise: float


class Storage:
    """A write replaces the buffers and never changes them, so storages may share buffers."""

    __slots__ = ("_slices", "activations", "packed", "undo", "weights")

    def __init__(self, weights: Weights, activations: Scheme | None = None) -> None:
        self.activations = activations
        self.hold(weights)

    def hold(self, weights: Weights, undo: Undo | None = None) -> None:
        """Take other bytes for a matrix of the same shape."""
        self.weights, self.undo = weights, undo
        # As the extension takes them.
        self.packed: Any = weights.scheme._handle, LAYOUTS.index(weights.layout), *weights[2:]
        self._slices: dict[tuple[int, int], Weights | None] = {}

    def copy(self, change: Callable[[Tensor], Tensor]) -> "Storage":
        """Another storage, with `change` applied to each buffer."""
        result = Storage(map_parts(self.weights, change), self.activations)
        if self.undo is not None:
            result.undo = self.undo._replace(weights=map_parts(self.undo.weights, change))
        return result

    def rows(self, start: int, count: int) -> Weights | None:
        """Some rows in place, or None if they share bytes or groups with the others."""
        if (start, count) == (0, self.weights.shape[0]):
            return self.weights
        if (start, count) not in self._slices:
            self._slices[start, count] = _cut(self.weights, start, count)
        return self._slices[start, count]


def parts_of(weights: Weights) -> dict[str, Tensor]:
    """The buffers that the scheme has, by name."""
    return {name: part for name, part in zip(PARTS, weights[3:], strict=True) if part is not None}


def map_parts(weights: Weights, change: Callable[[Tensor], Tensor]) -> Weights:
    """Apply `change` to each buffer."""
    parts: dict[str, Any] = {name: change(part) for name, part in parts_of(weights).items()}
    return weights._replace(**parts)


def flat_bytes(part: Tensor) -> Tensor:
    """The form in which a storage holds a buffer. Autograd may save it."""
    with torch.inference_mode(False):
        flat = part.detach().contiguous().view(-1).view(torch.uint8)
        return flat.clone() if flat.is_inference() else flat


def weights_of(matrix: Quantized, device: str | None = None) -> Weights:
    """These share the storage of `matrix`, if that is on `device` and not read-only."""
    if not isinstance(matrix, Quantized):
        kind = type(matrix).__name__
        raise TypeError(f"weight must be a Quantized, not {kind}: see roundel.quantize")
    with torch.inference_mode(False):
        return map_parts(Weights.of(matrix, device or matrix._device or "cpu"), flat_bytes)


def empty_weights(scheme: Scheme, shape: tuple[int, int], layout: str = "native") -> Weights:
    """Buffers on the meta device."""
    parts = {
        name: torch.empty(size, dtype=torch.uint8, device="meta").view(-1)
        for name, size in buffer_shapes(scheme, shape, layout).items()
    }
    return Weights(scheme, layout, shape, **parts)


def as_quantized(weights: Weights, dtype: torch.dtype) -> Quantized:
    """On the CPU, or a GPU with kernels, this shares the buffers."""
    scheme, layout, shape, device = *weights[:3], weights.codes.device
    shapes = buffer_shapes(scheme, shape, layout)
    parts = {name: part.view(shapes[name]) for name, part in parts_of(weights).items()}
    if cuda.reaches((None, LAYOUTS.index(layout), *weights[2:]), device):
        return Quantized._new(scheme, shape, float_dtype(dtype), layout, parts, str(device))
    buffers = {name: to_array(part, "the weight") for name, part in parts.items()}
    result = Quantized._from_buffers(scheme, shape, float_dtype(dtype), layout, buffers)
    result._device = str(device)
    return result


def decode(weights: Weights, dtype: torch.dtype, start: int = 0, stop: int | None = None) -> Tensor:
    """Rows of the matrix as floats."""
    stop = weights.shape[0] if stop is None else stop
    return embedding(torch.arange(start, stop, device=weights.codes.device), weights, dtype)


def _sizes(weights: Weights, rows: int) -> tuple[int, ...] | None:
    return bytes_of_rows(weights.scheme, LAYOUTS.index(weights.layout), rows, weights.shape[1])


def _cut(weights: Weights, start: int, count: int) -> Weights | None:
    own = _sizes(weights, count)
    before = _sizes(weights, start) if start else (0,) * len(PARTS)
    if own is None or before is None:
        return None
    parts: list[Any] = [
        part[first : first + size] if part is not None and size else part
        for part, first, size in zip(weights[3:], before, own, strict=True)
    ]
    return Weights(*weights[:2], (count, weights.shape[1]), *parts)


def pick(weights: Weights, height: int, indices: Tensor) -> Weights | None:
    """Gather blocks of `height` rows, or None if they cannot be cut apart."""
    if (sizes := _sizes(weights, height)) is None:
        return None
    parts: list[Any] = [
        part.view(-1, size)[indices].view(-1) if part is not None and size else part
        for part, size in zip(weights[3:], sizes, strict=True)
    ]
    return Weights(*weights[:2], (len(indices) * height, weights.shape[1]), *parts)


def join(pieces: Sequence[Weights]) -> Weights | None:
    """One matrix of all their rows, or None if no one scheme gives the same values."""
    first, rows = pieces[0], sum(piece.shape[0] for piece in pieces)
    for piece in pieces:
        sizes = _sizes(piece, piece.shape[0])
        if (
            (*piece[:2], piece.shape[1]) != (*first[:2], first.shape[1])
            or sizes is None
            or any(not sizes[PARTS.index(name)] for name in parts_of(piece))
        ):
            return None
    parts = {name: torch.cat([getattr(p, name) for p in pieces]) for name in parts_of(first)}
    return Weights(first.scheme, first.layout, (rows, first.shape[1]), **parts)

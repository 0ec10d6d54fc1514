"""The packed matrix behind a QuantizedTensor and all its views."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from roundel._arrays import float_dtype
from roundel._bridge import cuda, private
from roundel._bridge.tensors import to_array
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._storage import PANEL_ROWS, PARTS, PREPARED, Packed, buffer_shapes, bytes_of_rows
from roundel.torch._inference import preparing
from roundel.torch._operators.packed import as_tensors, embedding


class Undo(NamedTuple):
    """The weights before they were first written to, and the rounding error added since."""

    weights: Packed[Tensor]
    noise: float


class Storage:
    """A write replaces the buffers and never changes them, so storages may share buffers.

    A model's matrix is prepared for the matmul kernel where that is faster, and is never in memory
    twice. Asking for `weights` undoes that, as users write through a state_dict. The next matmul
    after they have let go of it prepares the matrix again.
    """

    __slots__ = (
        "_activations",
        "_exports_before",
        "_flat",
        "_is_compiled",
        "_lock",
        "_slices",
        "held",
        "is_pending",
        "layout",
        "prepares",
        "undo",
    )

    held: Packed[Tensor]  # What is in memory, for computing with and for its description.
    layout: str  # That of `weights`.
    prepares: bool
    is_pending: bool  # Whether `settle` has work to do.

    # Tracers never see a matrix prepared once anything has been exported in its lifetime. torch
    # does not say whether a compiled graph or an exported one is asking, and exports see fakes.
    _exports: ClassVar[int] = 0

    def __init__(self, weights: Packed[Tensor], activations: Scheme | None = None) -> None:
        self._activations, self.prepares = activations, weights.layout == PREPARED
        self._is_compiled, self._exports_before = False, Storage._exports
        self._lock = threading.RLock()  # A matmul in one thread must not undo a write in another.
        self.hold(weights)

    def hold(self, weights: Packed[Tensor], undo: Undo | None = None) -> None:
        """Take other bytes for a matrix of the same shape."""
        with self._lock:
            self.layout = "native" if weights.layout == PREPARED else weights.layout
            self.undo = undo
            self._take(weights)

    def _take(self, weights: Packed[Tensor]) -> None:
        is_stored = self.prepares and weights.layout != PREPARED
        self.is_pending = is_stored and preparing.is_worthwhile(weights, self._activations)
        self.held = weights.map(preparing.alone) if self.is_pending else weights
        self._slices: dict[tuple[int, int], Packed[Tensor] | None] = {}
        self._flat: tuple[list[str], tuple[Any, ...]] | None = None

    def _reconsider(self) -> None:
        """After a change to what decides whether the matrix is prepared."""
        is_wanted = self.prepares and preparing.is_worthwhile(self.held, self._activations)
        self._take(self.held if is_wanted else self.weights)

    @property
    def weights(self) -> Packed[Tensor]:
        """The buffers in the layout that is saved, which are the matrix while they live."""
        with self._lock:
            if self.held.layout == PREPARED:
                self._take(preparing.convert(self.held, self.layout))
            return self.held.map(preparing.alone) if self.is_pending else self.held

    @property
    def address(self) -> int:
        """A number that no other matrix has, and that preparing this one does not change."""
        may_move = self.is_pending or self.held.layout == PREPARED
        return id(self) if may_move else self.held.codes.data_ptr()

    @property
    def shown(self) -> Packed[Tensor]:
        """What tracers get. Only a compiled graph, which is never saved, may be prepared."""
        is_compiled = self._is_compiled and self._exports_before == Storage._exports
        return self.held if is_compiled or type(self.held.codes) is not Tensor else self.weights

    def flatten(self) -> tuple[list[str], tuple[Any, ...]]:
        """`describe(shown)`. A compiled model asks twice for each weight in each call."""
        if is_compiling() and private.is_exporting():
            Storage._exports += 1
        elif private.dynamo_context() is not None:
            self._is_compiled = True
        if not self._is_compiled or self._exports_before != Storage._exports:
            return self.describe(self.shown)
        if self.is_pending:
            self.settle()
        if self._flat is None:
            self._flat = self.describe(self.held)
        return self._flat

    def describe(self, weights: Packed[Tensor]) -> tuple[list[str], tuple[Any, ...]]:
        """The attributes that hold these buffers in a QuantizedTensor, and what they mean."""
        texts = weights.scheme.expansion, self._activations and self._activations.expansion
        return [f"_{name}" for name in weights.parts()], (*texts, weights.layout, weights.shape)

    @property
    def activations(self) -> Scheme | None:
        """What the other operand of a matmul is quantized to, if anything."""
        return self._activations

    @activations.setter
    def activations(self, scheme: Scheme | None) -> None:
        with self._lock:
            self._activations = scheme
            self._reconsider()

    def prepare(self, pieces: int = 1) -> None:
        """Keep the matrix prepared from now on, wherever that is faster.

        It is left as it is if it could then not be cut into that many `pieces`, such as experts.
        """
        with self._lock:
            self.prepares = pieces < 2 or self.held.shape[0] // pieces % PANEL_ROWS == 0
            self._reconsider()
            self.settle()

    def settle(self) -> None:
        """Prepare the matrix, if that is due and nothing else has its bytes."""
        with self._lock:
            if self.is_pending and not preparing.is_lent(self.held):
                self._take(preparing.convert(self.held, PREPARED))

    def copy(self, change: Callable[[Tensor], Tensor], stays: bool = False) -> "Storage":
        """Another storage, with `change` applied to each buffer. It `stays` on the same device."""
        result = Storage((self.held if stays else self.weights).map(change), self._activations)
        result.layout, result.prepares = self.layout, self.prepares
        result._exports_before = self._exports_before
        result._take(result.held)
        if self.undo is not None:
            result.undo = self.undo._replace(weights=self.undo.weights.map(change))
        return result

    def rows(self, start: int, count: int) -> Packed[Tensor] | None:
        """Some rows of `held` in place, or None if they share bytes, groups or panels."""
        with self._lock:
            self.settle()
            if (start, count) in self._slices:
                return self._slices[start, count]
            rows = cut(self.held, start, count)
            if not self.is_pending:  # The slices would count as other users.
                self._slices[start, count] = rows
            return rows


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


def cut(weights: Packed[Tensor], start: int, count: int) -> Packed[Tensor] | None:
    """Some rows in place, or None if they cannot be cut apart."""
    if (start, count) == (0, weights.shape[0]):
        return weights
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

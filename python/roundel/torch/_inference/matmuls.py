"""The operators that read a QuantizedTensor's bytes without decoding them first."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from roundel._bridge.tensors import is_eager, is_float_dtype
from roundel._round import round
from roundel._scheme import Scheme
from roundel._storage import PANEL_ROWS, PREPARED, Packed
from roundel.torch._inference.storage import Storage, cut, pick
from roundel.torch._inference.tensor import QuantizedTensor, aten, implements, view_of
from roundel.torch._operators.packed import embedding, linear, linear_transposed


def _rows(w: QuantizedTensor, axis: int) -> tuple[int, int] | None:
    """The first stored row and their number, if a matrix is whole rows that lie along `axis`."""
    width, count = w._storage.held.shape[1], w.shape[1 - axis]
    is_whole = width and w.shape[axis] == width and not w._offset % width
    if is_whole and w.stride(axis) == 1 and (count == 1 or w.stride(1 - axis) == width):
        return w._offset // width, count
    return None


def _within_panels(
    x: Tensor,
    weights: Packed[Tensor],
    bias: Tensor | None,
    activations: Scheme | None,
    start: int,
    count: int,
) -> Tensor:
    """A matmul by some prepared rows, and by as few others as can be cut off with them."""
    first = start - start % PANEL_ROWS
    rows = min(weights.shape[0], start + count + -(start + count) % PANEL_ROWS) - first
    if (around := cut(weights, first, rows)) is None:
        first, around = 0, weights
    if bias is not None:
        bias = functional.pad(bias, (start - first, first + around.shape[0] - start - count))
    wider = linear(x, around, bias, activations, x.dtype)
    return wider.narrow(1, start - first, count).contiguous()


@torch.no_grad()  # Autograd has seen the call already.
def matmul(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Any:
    """`x @ w + bias` for two matrices, of which either is packed."""
    if x.ndim != 2 or w.ndim != 2 or x.shape[1] != w.shape[0]:
        return NotImplemented  # torch says what is wrong.
    if not isinstance(w, QuantizedTensor):
        if not isinstance(x, QuantizedTensor):
            return NotImplemented
        swapped = matmul(w.t(), x.t())
        if swapped is NotImplemented:
            return swapped
        return swapped.t().contiguous() if bias is None else (swapped.t() + bias).contiguous()
    if not is_float_dtype(x.dtype):
        return NotImplemented
    x, storage = x._floats() if isinstance(x, QuantizedTensor) else x, w._storage
    if rows := _rows(w, 0):
        if weights := storage.rows(*rows):
            return linear(x, weights, bias, storage.activations, x.dtype)
        if (weights := storage.held).layout == PREPARED:
            return _within_panels(x, weights, bias, storage.activations, *rows)
        x = x if storage.activations is None else round(x, storage.activations)
    elif (rows := _rows(w, 1)) and (weights := storage.rows(*rows)):
        return linear_transposed(x, weights, bias)
    floats = w._floats().to(x.dtype)
    return x @ floats if bias is None else torch.addmm(bias.to(x.dtype), x, floats)


implements(aten.mm.default)(matmul)


@implements(aten.addmm.default)
def _addmm(bias: Tensor, x: Tensor, w: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    bias = bias._floats() if isinstance(bias, QuantizedTensor) else bias
    if alpha == beta == 1 and bias.shape == w.shape[1:]:
        return matmul(x, w, bias)
    if (result := matmul(x, w)) is NotImplemented:
        return result
    return result.mul_(alpha).add_(bias, alpha=beta) if beta else result.mul_(alpha)


def _matrices(stack: Tensor) -> list[Tensor]:
    if not isinstance(stack, QuantizedTensor):
        return list(stack.unbind())
    form = stack._storage, stack.dtype, stack.shape[1:], stack.stride()[1:]
    return [view_of(*form, stack._offset + at * stack.stride(0)) for at in range(len(stack))]


@implements(aten.bmm.default)
def _bmm(x: Tensor, w: Tensor) -> Any:
    if x.ndim != 3 or w.ndim != 3 or x.shape[::2] != w.shape[:2] or not is_float_dtype(x.dtype):
        return NotImplemented
    if isinstance(w, QuantizedTensor) and w.stride(0) == 0:  # matmul has broadcast one matrix.
        matrix = view_of(w._storage, w.dtype, w.shape[1:], w.stride()[1:], w._offset)
        return matmul(x.flatten(0, 1), matrix).view(*x.shape[:2], w.shape[2])
    if not isinstance(x.shape[0], int) or not len(x):
        return NotImplemented
    return torch.stack([matmul(*pair) for pair in zip(_matrices(x), _matrices(w), strict=True)])


@implements(aten.embedding.default)
def _embedding(w: Tensor, indices: Tensor, *_: object) -> Any:
    if not (isinstance(w, QuantizedTensor) and w._is_matrix):
        return NotImplemented
    return embedding(indices, w._storage.held, w.dtype)


@implements(aten.index.Tensor)
def _index(w: Tensor, indices: list[Tensor | None]) -> Any:
    """Rows of a matrix are decoded, and experts of a stack stay packed for a bmm."""
    if not isinstance(w, QuantizedTensor) or len(indices) != 1 or (index := indices[0]) is None:
        return NotImplemented
    weights, fold = w._storage.held, w._fold()
    if index.dtype not in (torch.int32, torch.int64) or fold is None or not w.numel():
        return NotImplemented
    index = index.to(w.device)
    if w._is_matrix:
        return embedding(torch.where(index < 0, index + len(w), index), weights, w.dtype)
    is_stack = w.ndim == 3 and fold.summed in ((1,), (2,)) and index.ndim == 1 and is_eager(index)
    if is_stack and weights.layout == PREPARED and weights.shape[0] // len(w) % PANEL_ROWS:
        weights = w._storage.weights  # A matrix that has been viewed as a stack.
    if not (is_stack and (picked := pick(weights, weights.shape[0] // len(w), index))):
        return NotImplemented
    return view_of(Storage(picked, w.activations), w.dtype, (len(index), *w.shape[1:]), w.stride())

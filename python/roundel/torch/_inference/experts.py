"""A matmul for each expert of a stack, as one operator that a compiler can trace."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from roundel import _core
from roundel._bridge.tensors import is_eager, is_float_dtype
from roundel._scheme import Scheme
from roundel._storage import bytes_of_rows
from roundel.torch._inference.matmuls import matmul
from roundel.torch._inference.storage import cut
from roundel.torch._inference.tensor import QuantizedTensor, aten, implements, view_of
from roundel.torch._operators import packed
from roundel.torch._operators.registry import describe, register

_grouped = packed.define("quantized_grouped_linear", "Tensor x", "Tensor ends", "str? activations")


def _busy(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has tokens, and which they are."""
    pairs = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in pairs if stop > start)


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    weights, (ends, _) = packed.unflatten(arguments, 2)
    return x.new_empty(x.shape[0], weights.shape[0] // len(ends))


def _kernel(x: Tensor, *arguments: Any) -> Tensor:
    weights, (ends, activations) = packed.unflatten(arguments, 2)
    out = _fake(x, *arguments).zero_()
    height, scheme = out.shape[1], activations and Scheme(activations)
    if (sizes := bytes_of_rows(weights.scheme, weights.layout, height, weights.shape[1])) is None:
        raise ValueError(f"experts of {height} rows share bytes in {weights.scheme}")
    if _core.try_grouped_linear(weights, sizes, x, ends.tolist(), scheme, out) is None:
        for expert, tokens in _busy(ends):  # On another device.
            own: Any = cut(weights, expert * height, height)
            out[tokens] = packed.linear(x[tokens], own, None, scheme, x.dtype)
    return out


# It is only called below autograd, whose formula for a grouped matmul is another one.
register("quantized_grouped_linear", _kernel, _fake, None)


def _is_stored_stack(w: QuantizedTensor) -> bool:
    """Whether `w` is all of the stored matrix, and each expert has rows and bytes of its own."""
    weights, (count, width, height) = w._storage.held, w.shape
    return (
        weights.shape == (count * height, width)
        and w.stride() == (height * width, 1, width)
        and bytes_of_rows(weights.scheme, weights.layout, height, width) is not None
    )


@implements(aten._grouped_mm.default)
def grouped_mm(
    x: Tensor, w: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Each expert multiplies its own rows of `x`."""
    if offs is None or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    fits = x.ndim == 2 and w.ndim == 3 and (len(offs), x.shape[1]) == w.shape[:2]
    if not (fits and isinstance(w, QuantizedTensor) and is_float_dtype(x.dtype)):
        return NotImplemented
    storage = w._storage
    storage.settle()
    if not isinstance(x, QuantizedTensor) and _is_stored_stack(w):
        text = storage.activations and describe(storage.activations)[0]
        return _grouped(x.detach(), *packed.flatten(storage.held, offs, text))
    if not is_eager(offs) or offs.is_meta:  # The loop needs their values.
        return NotImplemented
    out = x.new_zeros(len(x), w.shape[2])
    form = storage, w.dtype, w.shape[1:], w.stride()[1:]
    for expert, tokens in _busy(offs):
        out[tokens] = matmul(x[tokens], view_of(*form, w._offset + expert * w.stride(0)))
    return out

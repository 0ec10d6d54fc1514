"""Products and look-ups on packed weights on a GPU: the kernels decode, and torch does the rest."""

import functools

import torch
from torch import Tensor

from roundel import _core, _cuda
from roundel._cuda import Packed
from roundel._scheme import Scheme


def can_multiply(
    x: Tensor, packed: Packed, bias: Tensor | None, activations: Scheme | None, dtype: torch.dtype
) -> bool:
    """Whether `linear` will do. The host serves the rest, or says what is wrong with it."""
    shape = packed[2]
    return (
        can_decode(x, packed, dtype)
        and _cuda.takes(x)
        and x.shape[-1:] == (shape[1],)
        and (bias is None or (bias.shape == (shape[0],) and _cuda.takes(bias)))
        and (activations is None or not activations._stochastic)
    )


def can_decode(x: Tensor, packed: Packed, dtype: torch.dtype) -> bool:
    """Whether the kernels can give the weights as `dtype`, on the device of `x`."""
    return dtype in _cuda.DTYPES and _cuda.reaches(packed, x.device)


def linear(
    x: Tensor, packed: Packed, bias: Tensor | None, activations: Scheme | None, dtype: torch.dtype
) -> Tensor:
    """`x @ weights.T + bias`, with every operand cast to `dtype`, as autocast would."""
    if activations is not None:
        x = x.to(torch.promote_types(x.dtype, dtype))
        x = _cuda.round_into(x, x.new_empty(x.shape), activations, 0, 0, 0)
    weights = _cuda.dequantize(packed, dtype)
    bias = None if bias is None else bias.to(x.device, dtype)
    out = x.new_empty((*x.shape[:-1], len(weights)), dtype=dtype)
    return _multiply(x.to(dtype), weights.t(), bias, out)


def transposed(x: Tensor, packed: Packed, out: Tensor) -> Tensor:
    """Fill `out`, which is contiguous, with `x @ weights`."""
    return _multiply(x, _cuda.dequantize(packed, x.dtype), None, out)


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """Autocast leaves a call with out= alone, and the result is no view."""
    count = x.shape[:-1].numel()
    rows, target = x.detach().reshape(count, x.shape[-1]), out.view(count, out.shape[-1])
    if bias is None:
        torch.mm(rows, matrix, out=target)
    else:
        torch.addmm(bias.detach(), rows, matrix, out=target)
    return out


def embedding(indices: Tensor, packed: Packed, scheme: Scheme, out: Tensor) -> Tensor:
    """Fill `out`, which is contiguous, with the rows that `indices` name."""
    rows = indices.reshape(-1)
    count, width = packed[2]
    target = out.view(len(rows), width)
    sizes = _row_sizes(scheme, packed[1], count, width)
    if sizes is None or not len(rows):
        torch.index_select(_cuda.dequantize(packed, out.dtype), 0, rows, out=target)
        return out
    parts = (
        part.view(-1).view(torch.uint8).view(count, size).index_select(0, rows) if size else part
        for part, size in zip(packed[3:], sizes, strict=True)
    )
    _cuda.dequantize_into((*packed[:2], (len(rows), width), *parts), target)
    return out


@functools.lru_cache(256)
def _row_sizes(scheme: Scheme, layout: int, count: int, width: int) -> tuple[int, ...] | None:
    """Each buffer's bytes for a row, 0 if all rows share it; None unless rows can be picked out."""
    group, outer = scheme.group or "tensor", scheme.scale_format
    flat = group.startswith("flat") and width % int(group.removeprefix("flat")) == 0
    if not (flat or group.isdigit() or group in ("tensor", "row", "axis0")):
        return None
    if not count * width or (outer is not None and outer.group not in (None, "tensor")):
        return None
    one, eight = (_core.buffer_sizes(scheme._handle, layout, (rows, width)) for rows in (1, 8))
    by_row = 1 if group == "tensor" else 3
    # A row that ends within a byte shares it with the next.
    if any(eight[part] != 8 * one[part] for part in range(by_row)):
        return None
    return one[:by_row] + (0,) * (len(one) - by_row)

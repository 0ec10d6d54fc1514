"""Matmuls and look-ups on packed weights on a GPU: the kernels decode, and torch does the rest."""

from typing import Any

import torch
from torch import Tensor

from roundel._bridge import cuda
from roundel._scheme import Scheme
from roundel._storage import Packed, bytes_of_rows


def can_multiply(
    x: Tensor,
    packed: Packed[Tensor],
    bias: Tensor | None,
    activations: Scheme | None,
    dtype: torch.dtype,
) -> bool:
    """Whether `linear` will do. The host serves the rest, or says what is wrong with it."""
    shape = packed.shape
    return (
        can_decode(x, packed, dtype)
        and cuda.takes(x, activations)
        and x.shape[-1:] == (shape[1],)
        and (bias is None or (bias.shape == (shape[0],) and cuda.takes(bias)))
        and (activations is None or not activations._stochastic)
    )


def can_decode(x: Tensor, packed: Packed[Tensor], dtype: torch.dtype) -> bool:
    """Whether the kernels can give the weights as `dtype`, on the device of `x`."""
    return dtype in cuda.DTYPES and cuda.reaches(packed, x.device)


def linear(
    x: Tensor,
    packed: Packed[Tensor],
    bias: Tensor | None,
    activations: Scheme | None,
    dtype: torch.dtype,
) -> Tensor:
    """`x @ weights.T + bias`, with every operand cast to `dtype`, as autocast would."""
    if activations is not None:
        x = x.to(torch.promote_types(x.dtype, dtype))
        x = cuda.round_into(x, x.new_empty(x.shape), activations, 0, 0, 0)
    weights = cuda.dequantize(packed, dtype)
    bias = None if bias is None else bias.to(x.device, dtype)
    out = x.new_empty((*x.shape[:-1], len(weights)), dtype=dtype)
    return _multiply(x.to(dtype), weights.t(), bias, out)


def transposed(x: Tensor, packed: Packed[Tensor], out: Tensor) -> Tensor:
    """Fill `out`, which is contiguous, with `x @ weights`."""
    return _multiply(x, cuda.dequantize(packed, x.dtype), None, out)


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """Autocast leaves a call with out= alone, and the result is no view."""
    count = x.shape[:-1].numel()
    rows, target = x.detach().reshape(count, x.shape[-1]), out.view(count, out.shape[-1])
    if bias is None:
        torch.mm(rows, matrix, out=target)
    else:
        torch.addmm(bias.detach(), rows, matrix, out=target)
    return out


def embedding(indices: Tensor, packed: Packed[Tensor], out: Tensor) -> Tensor:
    """Fill `out`, which is contiguous, with the rows that `indices` name."""
    rows = indices.reshape(-1)
    count, width = packed.shape
    target = out.view(len(rows), width)
    sizes = bytes_of_rows(packed.scheme, packed.layout, 1, width)
    if sizes is None or not len(rows) * count:
        torch.index_select(cuda.dequantize(packed, out.dtype), 0, rows, out=target)
        return out
    parts: list[Any] = [
        part.view(-1).view(torch.uint8).view(count, size).index_select(0, rows)
        if part is not None and size
        else part
        for part, size in zip(packed.buffers(), sizes, strict=True)
    ]
    cuda.dequantize_into(Packed(packed.scheme, packed.layout, (len(rows), width), *parts), target)
    return out

"""Blocks of codes under one absmax each, as calls of the library."""

import functools
import operator

import numpy as np
import torch
from torch import Tensor

from roundel import _core
from roundel._bridge import cuda, tensors
from roundel._scheme import Grouping, Scheme, Value, derive
from roundel._storage import Packed, Shape
from roundel.compat.bitsandbytes._maps import SIZE

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_dtype(dtype: object, name: str) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"{name} has dtype {dtype}, but must be float32, float16 or bfloat16")


def check_blocksize(blocksize: int | None) -> int:
    if blocksize is None or not 0 < operator.index(blocksize) < 2**31:
        raise ValueError(f"blocksize is {blocksize}, but must be 1 to 2^31 - 1")
    return operator.index(blocksize)


def element_of(code: Tensor | None, name: str = "code", *, for_encoding: bool = False) -> Scheme:
    """The unscaled 8-bit scheme that has this table."""
    if code is None or code.ndim != 1 or not 0 < len(code) <= SIZE:
        found = None if code is None else f"of shape {tuple(code.shape)}"
        raise ValueError(f"{name} is {found}, but must be a vector of 1 to {SIZE} values")
    table = tensors.to_array(code, name).astype(np.float32)
    if for_encoding and (largest := np.abs(table).max()) != 1:
        raise ValueError(f"{name} has the largest magnitude {largest}, but must have 1")
    return codebook(table.tobytes())


@functools.lru_cache(64)
def codebook(table: bytes) -> Scheme:
    entries = np.frombuffer(table, np.float32).tolist()
    return derive("codebook", table=entries + entries[-1:] * (SIZE - len(entries)))


@functools.lru_cache(64)
def scheme_of(element: Scheme, blocksize: int, **keys: Value) -> Scheme:
    return derive(element, group=Grouping("flat", blocksize), scale="absmax", **keys)


def _packed(scheme: Scheme, shape: Shape, codes: Tensor, absmax: Tensor) -> Packed[Tensor]:
    layout = "bitsandbytes" if scheme.bits == 4 else "native"
    parts = tensors.resolved(codes, "A"), tensors.resolved(absmax, "absmax")
    return Packed(scheme, layout, shape, *parts)


def source(values: Tensor) -> Tensor:
    """`values` where they will be encoded: on their GPU, or else on the host."""
    tensors.check_floats(values, "A")
    values = tensors.resolved(values, "A")
    return values if cuda.takes(values) else tensors.to_host(values)


def fill(packed: Packed[Tensor], values: Tensor, is_finite: bool = False) -> None:
    """Encode what `source` gave, into buffers on the same device."""
    if cuda.takes(values):
        cuda.quantize(packed, values, is_finite=is_finite)
    else:
        _core.quantize(packed, values, None, 0, 0, 0)


def encode(values: Tensor, element: Scheme, blocksize: int) -> tuple[Tensor, Tensor]:
    """The flat bytes of the codes, and the absmax of each block, where `source` puts them."""
    flat = source(values).reshape(-1)
    # bitsandbytes multiplies by a reciprocal in whole blocks, and divides in a short last one.
    whole = scheme_of(element, blocksize, quotient="reciprocal")
    short = scheme_of(element, blocksize, scale_min=1e-38)
    blocks, rest = divmod(len(flat), blocksize)
    count = len(flat) - rest
    size = count * whole.bits // 8
    codes = torch.empty(-(-len(flat) * whole.bits // 8), dtype=torch.uint8, device=flat.device)
    absmax = torch.empty(blocks + bool(rest), dtype=torch.float32, device=flat.device)
    if count:
        target = _packed(whole, (count,), codes[:size], absmax[:blocks])
        fill(target, flat[:count])
    if rest:
        target = _packed(short, (rest,), codes[size:], absmax[blocks:])
        fill(target, flat[count:])
    return codes, absmax


def decode(
    codes: Tensor,
    absmax: Tensor,
    element: Scheme,
    blocksize: int,
    shape: torch.Size,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """The values of flat bytes, in `out` or else in a new tensor on their device."""
    scheme, count = scheme_of(element, blocksize), shape.numel()
    size, blocks = -(-count * scheme.bits // 8), -(-count // blocksize)
    if len(codes) != size:
        raise ValueError(f"A has {len(codes)} bytes, but shape {tuple(shape)} takes {size}")
    if absmax.numel() != blocks or not absmax.is_floating_point():
        raise ValueError(
            f"absmax has {absmax.numel()} values of {absmax.dtype}, but {count} values in blocks "
            f"of {blocksize} need {blocks} floats"
        )
    scales = absmax.to(codes.device, torch.float32).reshape(-1).contiguous()
    packed = _packed(scheme, tuple(shape), codes.contiguous(), scales)
    if out is not None:
        tensors.check_output(out, shape, dtype)
    return cuda.decode(packed, dtype, codes.device, out)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """`result`, in the caller's buffer if there is one."""
    if out is None:
        return result
    check_buffer(out, result, "out")
    return out.copy_(result)


def check_buffer(buffer: Tensor, result: Tensor, name: str) -> None:
    if (buffer.shape, buffer.dtype) != (result.shape, result.dtype):
        raise ValueError(
            f"{name} is {buffer.dtype} of shape {tuple(buffer.shape)}, but must be "
            f"{result.dtype} of shape {tuple(result.shape)}"
        )

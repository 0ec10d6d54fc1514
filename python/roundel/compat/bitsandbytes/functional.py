"""Quantization to 8 and 4 bits, and matmuls, with the codes of bitsandbytes' PyTorch backend."""

import torch
from torch import Tensor

from roundel._compare import mean
from roundel._scheme import Scheme
from roundel.compat.bitsandbytes import _blocks, _four_bit
from roundel.compat.bitsandbytes._four_bit import gemv_4bit
from roundel.compat.bitsandbytes._int8 import (
    int8_double_quant,
    int8_linear_matmul,
    int8_mm_dequant,
    int8_vectorwise_dequant,
    int8_vectorwise_quant,
)
from roundel.compat.bitsandbytes._maps import (
    create_dynamic_map,
    create_fp8_map,
    create_linear_map,
    create_normal_map,
    get_4bit_type,
)
from roundel.compat.bitsandbytes._quant_state import QuantState

__all__ = [
    "QuantState",
    "create_dynamic_map",
    "create_fp8_map",
    "create_linear_map",
    "create_normal_map",
    "dequantize_4bit",
    "dequantize_blockwise",
    "dequantize_fp4",
    "dequantize_nf4",
    "gemv_4bit",
    "get_4bit_type",
    "int8_double_quant",
    "int8_linear_matmul",
    "int8_mm_dequant",
    "int8_vectorwise_dequant",
    "int8_vectorwise_quant",
    "quantize_4bit",
    "quantize_blockwise",
    "quantize_fp4",
    "quantize_nf4",
]


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """One uint8 index into `code` for each value. `absmax` and `out` are buffers to fill."""
    _blocks.check_dtype(A.dtype, "A")
    blocksize = _blocks.check_blocksize(blocksize)
    code = create_dynamic_map() if code is None else code.detach().clone()
    codes, maxima = _blocks.encode(A, _blocks.element_of(code, for_encoding=True), blocksize)
    state = _state_of(maxima, blocksize if nested else None)
    state.code, state.blocksize, state.dtype = code, blocksize, A.dtype
    return _deliver(codes.view(A.shape), state, A.device, out, absmax)


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """The values of 8-bit codes. Without a state they are float32, from the other arguments."""
    if A.dtype != torch.uint8:
        raise ValueError(f"A has dtype {A.dtype}, but must be uint8")
    if quant_state is None:
        if absmax is None or nested:
            raise ValueError("without quant_state, absmax is needed and nested must be False")
        code = create_dynamic_map() if code is None else code
        quant_state = QuantState(absmax, code=code, blocksize=blocksize, dtype=torch.float32)
    element = _blocks.element_of(quant_state.code)
    return _decode(A.reshape(-1), quant_state, element, A.shape, out)


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """Two codes a byte, in a column of `quant_storage`. `absmax` and `out` are buffers to fill."""
    _blocks.check_dtype(A.dtype, "A")
    blocksize = 64 if blocksize is None else blocksize
    element = _four_bit.element_of(quant_type, blocksize)
    if (size := (A.numel() + 1) // 2) % quant_storage.itemsize:
        raise ValueError(
            f"A packs to {size} bytes, which do not fill quant_storage={quant_storage}"
        )
    codes, maxima = _blocks.encode(A, element, blocksize)
    state = _state_of(maxima, 256 if compress_statistics else None)
    state.code, state.blocksize, state.dtype = get_4bit_type(quant_type, "cpu"), blocksize, A.dtype
    state.shape, state.quant_type = A.shape, quant_type
    return _deliver(codes.view(quant_storage).unsqueeze(1), state, A.device, out, absmax)


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """The values of packed codes. If `A` was transposed into a row, so is the result."""
    if quant_state is None:
        if absmax is None or out is None:
            raise ValueError("without quant_state, both absmax and out are needed")
        blocksize = 64 if blocksize is None else blocksize
        quant_state = QuantState(absmax, out.shape, None, blocksize, quant_type, out.dtype)
    element = _four_bit.element_of(quant_state.quant_type, quant_state.blocksize)
    if quant_state.shape is None:
        raise ValueError("quant_state has no shape, but 4-bit codes need one")
    codes = A.detach().reshape(-1).contiguous().view(torch.uint8)
    values = _decode(codes, quant_state, element, torch.Size(quant_state.shape), out)
    return values.t() if A.ndim == 2 and len(A) == 1 < A.numel() else values


def quantize_fp4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "fp4", quant_storage)


def dequantize_fp4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "fp4")


def quantize_nf4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "nf4", quant_storage)


def dequantize_nf4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "nf4")


def _state_of(maxima: Tensor, nested_blocksize: int | None) -> QuantState:
    if nested_blocksize is None:
        return QuantState(maxima)
    offset = torch.tensor(mean(maxima.cpu()), dtype=torch.float32, device="cpu")
    codes, inner = quantize_blockwise(maxima - offset, blocksize=nested_blocksize)
    return QuantState(codes, offset=offset, state2=inner)


def _deliver(
    codes: Tensor,
    state: QuantState,
    device: torch.device,
    out: Tensor | None,
    absmax: Tensor | None,
) -> tuple[Tensor, QuantState]:
    """Move the results to the source's device, or into the caller's buffers if both fit."""
    for name, buffer, result in ("out", out, codes), ("absmax", absmax, state.absmax):
        if buffer is not None:
            _blocks.check_buffer(buffer, result, name)
    state.to(device)
    if absmax is not None:
        state.absmax = absmax.copy_(state.absmax)
    return codes.to(device) if out is None else out.copy_(codes), state


def _decode(
    codes: Tensor, state: QuantState, element: Scheme, shape: torch.Size, out: Tensor | None
) -> Tensor:
    _blocks.check_dtype(state.dtype, "quant_state")
    assert state.dtype is not None
    maxima = state.absmax
    if state.nested:
        if state.offset is None:
            raise ValueError("quant_state is nested, but has no offset")
        maxima = dequantize_blockwise(maxima, state.state2) + state.offset
    blocksize = _blocks.check_blocksize(state.blocksize)
    return _blocks.decode(codes, maxima, element, blocksize, shape, state.dtype, out)

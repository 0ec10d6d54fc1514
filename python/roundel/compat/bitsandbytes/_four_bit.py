"""Matmuls that read the packed 4-bit codes directly."""

import torch
from torch import Tensor

from roundel import _core
from roundel._scheme import Scheme
from roundel._storage import Packed
from roundel.compat.bitsandbytes import _blocks
from roundel.compat.bitsandbytes._maps import SIZE
from roundel.compat.bitsandbytes._quant_state import QuantState
from roundel.io.foreign.bitsandbytes_state import ELEMENTS
from roundel.torch._operators.packed import linear

_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_CODEBOOKS = {quant_type: Scheme(name) for quant_type, name in ELEMENTS.items()}
_SCHEMES = {
    (quant_type, blocksize): _blocks.scheme_of(element, blocksize)
    for quant_type, element in _CODEBOOKS.items()
    for blocksize in _BLOCKS
}


def element_of(quant_type: str | None, blocksize: int | None) -> Scheme:
    if _blocks.check_blocksize(blocksize) not in _BLOCKS:
        raise ValueError(f"blocksize is {blocksize}, but must be one of {_BLOCKS}")
    if quant_type not in ELEMENTS:
        raise ValueError(f"quant_type is {quant_type!r:.60}, but must be 'nf4' or 'fp4'")
    return _CODEBOOKS[quant_type]


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    """A[..., K] times the transpose of the [N, K] matrix that `B` packs, for any number of rows."""
    return _blocks.deliver(linear(A, weights_of(B, state)), out)


def weights_of(packed: Tensor, state: QuantState | None) -> Packed[Tensor]:
    if state is None or state.shape is None or len(state.shape) != 2:
        raise ValueError("the matmul needs the state that quantize_4bit gave for a matrix")
    element_of(state.quant_type, state.blocksize)
    assert state.quant_type is not None
    assert state.blocksize is not None
    scheme, shape = _SCHEMES[state.quant_type, state.blocksize], (state.shape[0], state.shape[1])
    codes = packed.detach().contiguous()
    return Packed(scheme, "bitsandbytes", shape, codes, _absmax(state))


def _absmax(state: QuantState) -> Tensor:
    """Nested statistics are decoded for each matmul: to keep them would undo what they save."""
    codes, inner = state.absmax, state.state2
    if inner is None:
        return codes.float().contiguous()
    if state.offset is None or inner.code is None:
        raise ValueError("quant_state is nested, but lacks its offset or its table")
    blocksize, table = _blocks.check_blocksize(inner.blocksize), inner.code.float()
    if torch.compiler.is_compiling() or not codes.is_cpu or table.shape != (SIZE,):
        scales = inner.absmax.float().repeat_interleave(blocksize)[: len(codes)]
        return table[codes.int()] * scales + state.offset
    scheme = _blocks.scheme_of(_blocks.codebook(table.numpy().tobytes()), blocksize)
    absmax = torch.empty_like(codes, dtype=torch.float32)
    packed = Packed(scheme, "native", (len(codes),), codes, inner.absmax.float())
    _core.dequantize(packed, absmax, None)
    return absmax.add_(state.offset)

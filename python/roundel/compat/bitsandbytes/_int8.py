"""LLM.int8's codes: int8, under the absmax of each row, with outlier columns left out."""

import numpy as np
import torch
from torch import Tensor

from roundel import _core
from roundel._arrays import Array
from roundel._bridge import cuda, tensors
from roundel._operands import RESULT_CODES, result_shape
from roundel._scheme import Scheme
from roundel._storage import Packed
from roundel.compat.bitsandbytes import _blocks
from roundel.torch._operators.packed import linear

_LARGEST = 127.0
_TERMS_THAT_FIT = 2**31 // 128**2
_INT32 = RESULT_CODES[np.dtype(np.int32)]
_ROWS = Scheme("int8:group=row,symmetric=false")
_WHOLE_NUMBERS = Scheme("int8:scale=1")
# bitsandbytes multiplies by 127 * (1 / absmax), which no computed scale rounds alike. So values are
# brought to the range of the codes first, and the library rounds them under a scale of 1.
_CODES = Scheme("int8:scale=1,symmetric=true")


def int8_vectorwise_quant(
    A: Tensor, threshold: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, each row's absmax, and under a threshold the columns that reach it."""
    _blocks.check_dtype(A.dtype, "A")
    if A.ndim == 0 or A.shape[-1] == 0:
        raise ValueError(f"A has shape {tuple(A.shape)}, but must have rows of at least one value")
    rows = A.detach().reshape(-1, A.shape[-1])
    absmax, columns = _statistics(rows, threshold)
    return _encode(_to_code_range(rows, absmax, columns)).view(A.shape), absmax.squeeze(1), columns


def int8_double_quant(
    A: Tensor,
    col_stats: Tensor | None = None,
    row_stats: Tensor | None = None,
    out_col: Tensor | None = None,
    out_row: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The codes by row and by column, the absmax of each, and the outlier columns."""
    if any(buffer is not None for buffer in (col_stats, row_stats, out_col, out_row)):
        raise ValueError("col_stats, row_stats, out_col and out_row must be None")
    by_row, row_absmax, columns = int8_vectorwise_quant(A, threshold)
    rows = A.detach().reshape(-1, A.shape[-1])
    if threshold > 0:
        rows = rows.masked_fill(rows.abs() >= threshold, 0)
    by_column, column_absmax, _ = int8_vectorwise_quant(rows.t())
    return by_row, by_column.t().contiguous().view(A.shape), row_absmax, column_absmax, columns


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    """The float32 values of codes, given each row's absmax."""
    weights = weights_of(A.flatten(0, -2) if A.ndim > 2 else A, stats)
    return cuda.decode(weights, torch.float32, A.device).view(A.shape)


def int8_linear_matmul(
    A: Tensor, B: Tensor, out: Tensor | None = None, dtype: torch.dtype = torch.int32
) -> Tensor:
    """The exact int32 matmul of int8 A[..., K] and B[N, K]^T."""
    if dtype != torch.int32:
        raise ValueError(f"dtype is {dtype}, but must be torch.int32")
    if A.dtype != torch.int8:
        raise ValueError(f"A has dtype {A.dtype}, but must be int8")
    _check_codes(B)
    shape = result_shape(A.shape, B.shape)
    if cuda.is_gpu(A.device) and B.device == A.device and B.shape[1] < _TERMS_THAT_FIT:
        # Exact in any order. Torch's own int8 matmul takes only some shapes.
        return _blocks.deliver((A.double() @ B.double().t()).to(dtype), out)
    sums = torch.empty(shape, dtype=dtype, device="cpu")
    _core.matmul(_operand(B), _operand(A), None, None, None, None, 0, sums.numpy(), _INT32)
    return _blocks.deliver(sums.to(A.device), out)


def int8_mm_dequant(
    A: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The float16 values of the sums from `int8_linear_matmul`, given both operands' absmax."""
    if A.dtype != torch.int32 or A.ndim == 0:
        raise ValueError(f"A is {A.dtype} of shape {tuple(A.shape)}, but must be rows of int32")
    _check_absmax(row_stats, A.shape[:-1].numel(), "row_stats")
    _check_absmax(col_stats, A.shape[-1], "col_stats")
    values = A * _step(col_stats.reshape(-1))
    values *= _step(row_stats.reshape(*A.shape[:-1], 1))
    return _blocks.deliver((values if bias is None else values + bias).half(), out)


def weights_of(codes: Tensor, absmax: Tensor) -> Packed[Tensor]:
    _check_codes(codes)
    _check_absmax(absmax, len(codes), "SCB")
    scales = _step(absmax.detach().to(codes.device, torch.float32).reshape(-1))
    shape = codes.shape[0], codes.shape[1]
    return Packed(_ROWS, "native", shape, codes.detach().contiguous(), scales)


def mixed_matmul(
    x: Tensor, weights: Packed[Tensor], threshold: float
) -> tuple[Tensor, Tensor | None]:
    """The float32 matmul with quantized activations, and the columns that were kept in float."""
    absmax, columns = _statistics(x.detach().reshape(-1, x.shape[-1]), threshold)
    # A row of zeros takes any scale, and needs one to pass its gradient.
    absmax = absmax.masked_fill_(absmax == 0, 1).view(*x.shape[:-1], 1)
    y = linear(_to_code_range(x, absmax, columns), weights, None, _CODES, torch.float32)
    y = y * _step(absmax)
    if columns is not None and len(columns):
        codes = weights.codes.index_select(1, columns)
        part = weights._replace(shape=(len(codes), len(columns)), codes=codes)
        y = y + linear(x.index_select(-1, columns), part, None, None, torch.float32)
    return y, columns


def _step(absmax: Tensor) -> Tensor:
    """On a GPU, torch would multiply by the reciprocal of a plain number, and round twice."""
    return absmax / (absmax.new_full((), _LARGEST) if cuda.is_gpu(absmax.device) else _LARGEST)


def _operand(codes: Tensor) -> Packed[Array]:
    array = tensors.to_array(codes.contiguous(), "the codes").view(np.uint8)
    return Packed(_WHOLE_NUMBERS, "native", tuple(codes.shape), array)


def _check_codes(codes: Tensor) -> None:
    if codes.dtype != torch.int8 or codes.ndim != 2:
        raise ValueError(
            f"the codes are {codes.dtype} of shape {tuple(codes.shape)}, but must be an int8 matrix"
        )


def _check_absmax(absmax: Tensor, count: int, name: str) -> None:
    tensors.check_floats(absmax, name)
    if absmax.numel() != count:
        raise ValueError(f"{name} has {absmax.numel()} values, but must have {count}")


def _statistics(rows: Tensor, threshold: float) -> tuple[Tensor, Tensor | None]:
    """Each row's absmax without its outliers, as a column, and the columns that hold one."""
    if not threshold >= 0:
        raise ValueError(f"threshold is {threshold}, but must not be negative")
    magnitudes, columns = rows.abs(), None
    if threshold > 0:
        outliers = magnitudes >= threshold
        columns = outliers.any(0).nonzero().squeeze(1)
        magnitudes.masked_fill_(outliers, 0)
    return magnitudes.amax(1, keepdim=True).float(), columns


def _to_code_range(x: Tensor, absmax: Tensor, columns: Tensor | None) -> Tensor:
    """Float32 values within 127 of 0. A row that is not finite gives zeros, under its absmax."""
    values = (x * (absmax.reciprocal() * _LARGEST).nan_to_num()).float().nan_to_num(0)
    return values.index_fill(-1, columns, 0) if columns is not None and len(columns) else values


def _encode(values: Tensor) -> Tensor:
    source = _blocks.source(values)
    codes = torch.empty(values.shape, dtype=torch.int8, device=source.device)
    target = Packed(_CODES, "native", tuple(values.shape), codes)
    _blocks.fill(target, source, is_finite=True)
    return codes.to(values.device)

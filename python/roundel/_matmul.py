"""Matmuls with quantized weights. docs/reference/matmul.md has the formulas."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from roundel import _core, _interop
from roundel._arrays import DTYPE_CODES, as_array, as_input, native
from roundel._interop import is_tensor
from roundel._operands import FUNCTIONS, RESULT_CODES, result_dtype, result_shape
from roundel._quantized import Quantized, check_reusable
from roundel._scheme import Scheme, resolve

if TYPE_CHECKING:
    from roundel._interop import DType


def matmul(
    x: ArrayLike | Quantized,
    w: Quantized,
    *,
    activations: str | Scheme | None = None,
    bias: ArrayLike | None = None,
    dtype: DTypeLike | DType | None = None,
    out: Any = None,
    function: str | None = None,
) -> Any:
    """Compute `function(x @ w.T + bias)` from the packed bytes of `w`.

    Args:
        x: A float array, a torch tensor or a Quantized, of shape [..., K]. The result is of its
            kind. A tensor gets a gradient, which passes straight through `activations`.
        w: The weights, of shape [N, K], in any scheme and layout.
        activations: A scheme to quantize `x` to first, such as "int8:group=row". It must not round
            stochastically.
        bias: N floats. A tensor gets a gradient.
        dtype: That of the result; by default that of `out`, or else of `x`. int32 and int64 give
            the exact sums of the codes less their zero points.
        out: An array or tensor of shape [..., N] to fill and return, or a Quantized of 8 bits with
            a fixed scale or none, which records no gradient.
        function: None, "relu" or "relu6".

    Returns:
        `out`, or a new array or tensor of shape [..., N].

    Raises:
        TypeError, ValueError: An argument is bad. Nothing has been written.
    """
    if not isinstance(w, Quantized):
        raise TypeError(f"w must be a Quantized, not {type(w).__name__}: see roundel.quantize")
    if function is not None and not (isinstance(function, str) and function in FUNCTIONS):
        raise ValueError(f"function must be None, 'relu' or 'relu6', not {function!r:.60}")
    is_usual = type(x) is np.ndarray and bias is dtype is out is function is None
    if is_usual and (result := _multiply_array(x, w, activations)) is not None:
        return result
    gives_tensors = x._device is not None if isinstance(x, Quantized) else is_tensor(x)
    if gives_tensors and not isinstance(out, Quantized):
        return _interop.adapter.matmul(x, w, activations, bias, dtype, out, function)

    values: Any
    if isinstance(x, Quantized):
        values, code, shape, own = x._packed(), None, x._shape, x._dtype
    else:
        values, code = as_input(x, "x")
        shape, own = values.shape, values.dtype
    shape = result_shape(shape, w._shape)
    addend, bias_code = (None, None) if bias is None else as_input(bias, "bias")
    handle = None if activations is None else resolve(activations, None)._handle
    inputs = w._packed(), values, code, handle, addend, bias_code, FUNCTIONS.index(function)

    if isinstance(out, Quantized):
        if dtype is not None:
            raise TypeError(f"out is a Quantized, so dtype must be None, not {dtype!r:.60}")
        check_reusable(out, out._scheme, shape)
        packed = out._packed()
        _core.matmul(*inputs, packed, None)
        out._keep(packed, out._dtype, out._device)
        return out
    if out is None:
        out = np.empty(shape, result_dtype(own if dtype is None else dtype))
    else:
        _check_output(out, shape, dtype)
    chosen = native(out.dtype)
    dense = out.flags.c_contiguous and out.flags.aligned
    direct = out.dtype.isnative and (dense or chosen in DTYPE_CODES)
    target = out if direct else np.empty(shape, chosen)
    _core.matmul(*inputs, target, RESULT_CODES[chosen])
    if not direct:
        out[...] = target
    return out


def _multiply_array(x: Any, w: Quantized, activations: str | Scheme | None) -> Any:
    """None unless `x` is plain floats. The general path takes as long as a small matmul."""
    if (code := DTYPE_CODES.get(x.dtype)) is None:
        return None
    out = np.empty(result_shape(x.shape, w._shape), x.dtype)
    handle = None if activations is None else resolve(activations, None)._handle
    _core.matmul(w._packed(), x, code, handle, None, None, 0, out, code)
    return out


def _check_output(out: object, shape: tuple[int, ...], dtype: object) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array or a Quantized, not {type(out).__name__}")
    actual = result_dtype(as_array(out, "out").dtype, "the dtype of out")
    if dtype is not None and actual != result_dtype(dtype):
        raise TypeError(f"out has dtype {out.dtype}, but must be {result_dtype(dtype)}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but must have {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only, but must be writable")

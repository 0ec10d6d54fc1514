"""The two ways to apply a scheme: keeping the dtype, and packing."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from roundel import _core, _interop
from roundel._arrays import (
    DTYPE_CODES,
    DTYPES,
    Array,
    as_array_input,
    as_floats,
    check_output,
    in_native_order,
    restore_byte_order,
)
from roundel._fit import fit, read_weights
from roundel._given_scales import quantize_under
from roundel._interop import is_tensor
from roundel._quantized import Quantized, check_reusable
from roundel._scheme import Scheme, resolve

if TYPE_CHECKING:
    from roundel._interop import Tensor


def _fresh_seed() -> int:
    return int.from_bytes(os.urandom(8))


@overload
def round(
    x: Tensor,
    scheme: str | Scheme,
    *,
    rounding: str | None = None,
    seed: SupportsIndex | None = None,
    stream: SupportsIndex = 0,
    offset: SupportsIndex = 0,
    out: Tensor | None = None,
) -> Tensor: ...


@overload
def round(
    x: Array,
    scheme: str | Scheme,
    *,
    rounding: str | None = None,
    seed: SupportsIndex | None = None,
    stream: SupportsIndex = 0,
    offset: SupportsIndex = 0,
    out: Array | None = None,
) -> Array: ...


@overload
def round(
    x: ArrayLike,
    scheme: str | Scheme,
    *,
    rounding: str | None = None,
    seed: SupportsIndex | None = None,
    stream: SupportsIndex = 0,
    offset: SupportsIndex = 0,
    out: Array | None = None,
) -> Any: ...


def round(
    x: ArrayLike,
    scheme: str | Scheme,
    *,
    rounding: str | None = None,
    seed: SupportsIndex | None = None,
    stream: SupportsIndex = 0,
    offset: SupportsIndex = 0,
    out: Any = None,
) -> Any:
    """Round `x` to the values of `scheme`, keeping its shape and dtype.

    Args:
        x: A float32, float64, float16 or bfloat16 array or torch tensor of any strides. A tensor's
            gradient passes straight through. Python numbers and lists of them are read as
            float64. A scalar gives a NumPy scalar.
        scheme: A Scheme or its text, such as "e4m3" or "int4:group=32".
        rounding: Overrides the scheme's rounding mode.
        seed: The seed of stochastic rounding, in 0..2^64 - 1. None draws one from torch's generator
            for a tensor (on a GPU, the device's), and otherwise from the operating system.
        stream: One of the seed's 2^64 independent streams, such as one for each tensor or step.
        offset: If `x` is a shard of a larger tensor, the row-major index at which it starts.
        out: An array or tensor like `x` to fill and return. It may be `x` itself, but must
            not overlap it in any other way.

    Returns:
        `out`, or else a new row-major array, or a tensor with the memory format of `x`.

    Raises:
        TypeError, ValueError: An argument is bad. Nothing has been written.
    """
    if type(x) is not ndarray and isinstance(x, _interop.tensor_type):
        return _interop.adapter.round(x, scheme, rounding, seed, stream, offset, out)

    scheme = resolve(scheme, rounding)
    if seed is None:
        seed = _fresh_seed() if scheme._stochastic else 0

    # On a small array the conversions below cost more than the rounding: most calls need none.
    if type(x) is ndarray and (code := DTYPE_CODES.get(x.dtype)) is not None:
        if out is None:
            result: Array = np.empty(x.shape, x.dtype)
        else:
            check_output(out, x.shape, x.dtype)
            result = out
        _core.round(scheme._handle, x, result, code, seed, stream, offset)
        if out is not None:
            restore_byte_order(out)
        return result

    array = as_floats(x, "x")
    values, code = in_native_order(array)
    if out is None:
        result = np.empty(array.shape, array.dtype)
    else:
        check_output(out, values.shape, values.dtype)
        result = out
    _core.round(scheme._handle, values, result, code, seed, stream, offset)
    restore_byte_order(result)
    return result if result is out or result.ndim or isinstance(x, ndarray) else result[()]


def quantize(
    x: ArrayLike,
    scheme: str | Scheme,
    *,
    rounding: str | None = None,
    seed: SupportsIndex | None = None,
    stream: SupportsIndex = 0,
    offset: SupportsIndex = 0,
    out: Quantized | None = None,
    scales: ArrayLike | Quantized | None = None,
    importance: ArrayLike | None = None,
    hessian: ArrayLike | None = None,
) -> Quantized:
    """Round `x` to `scheme` and pack it. By default, the result decodes to what `round` gives.

    Args:
        x: A float32, float64, float16 or bfloat16 array or torch tensor of any strides. Python
            numbers and lists of them are read as float64.
        scheme: A Scheme or its text, such as "q4_0" or "int4:group=32".
        rounding: Overrides the scheme's rounding mode.
        seed: Keys stochastic rounding, as in `round`.
        stream: Picks one of the seed's independent streams.
        offset: The row-major position of `x` within a whole that it is a shard of.
        out: A Quantized of the same scheme and shape to fill and return. It keeps its layout, and
            takes the dtype of `x`.
        scales: Scales to use in place of choosing them from `x`; values beyond their reach are
            clipped. Either an array, or a Quantized of this scheme, whose zero points, offsets and
            outer scales are then taken too, and its layout if it has the shape of `x`. Either way
            there must be one scale for each group of `x`. An array's values must be ones that the
            scheme can store, as those of `round(scales, scheme.scale_format)` are.
        importance: A weight for each of the K columns, such as the mean square of the input that it
            multiplies. Scales are then searched for the least weighted squared error.
        hessian: `X.T @ X`, K by K, for a layer's inputs `X`. Scales are searched, and each column's
            rounding error is made up for by the others, for the least error in `X @ x.T`.

    Returns:
        The packed tensor. One made from a torch tensor gives tensors back, and records no gradient.

    Raises:
        TypeError, ValueError: An argument is bad, or `x` holds a NaN or an infinity that the
            scheme cannot store. Nothing has been written.
    """
    scheme = resolve(scheme, rounding)
    if importance is not None or hessian is not None:
        return fit(x, scheme, read_weights(x, scheme, importance, hessian), scales, out)
    if scales is not None:
        if seed is None and scheme._stochastic:
            seed = _interop.adapter.draw_seed() if is_tensor(x) else _fresh_seed()
        return quantize_under(scales, x, scheme, (0 if seed is None else seed, stream, offset), out)
    if type(x) is not ndarray and isinstance(x, _interop.tensor_type):
        result: Quantized = _interop.adapter.quantize(x, scheme, seed, stream, offset, out)
        return result
    values, code = as_array_input(x, "x")
    dtype = DTYPES[code]
    if out is None:
        out = Quantized._allocate(scheme, values.shape, dtype, "native")
    else:
        check_reusable(out, scheme, values.shape)
    if seed is None:
        seed = _fresh_seed() if scheme._stochastic else 0
    packed = out._packed()
    _core.quantize(packed, values, code, seed, stream, offset)
    out._keep(packed, dtype, None)
    return out

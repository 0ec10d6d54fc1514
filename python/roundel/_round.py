"""The two ways to apply a scheme: keeping the dtype, and packing."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from roundel import _core, _lazy
from roundel._arrays import (
    DTYPE_CODES,
    DTYPES,
    Array,
    as_array_input,
    as_floats,
    check_output,
    float_dtype,
    in_native_order,
    is_tensor,
    restore_byte_order,
)
from roundel._quantized import Quantized
from roundel._scheme import Scheme, resolve

if TYPE_CHECKING:
    from torch import Tensor


def _import_and_round(x: object, *arguments: Any) -> Tensor | None:
    if not is_tensor(x):
        return None
    from roundel.torch._operators.rounding import round_if_tensor

    return round_if_tensor(x, *arguments)


# Even a repeated import is slow beside a small call, so that module puts its own function here.
_round_if_tensor: Callable[..., Tensor | None] = _import_and_round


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
    if type(x) is not ndarray:
        tensor = _round_if_tensor(x, scheme, rounding, seed, stream, offset, out)
        if tensor is not None:
            return tensor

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
) -> Quantized:
    """Round `x` to `scheme` and pack it. Dequantizing the result gives what `round` does.

    The arguments are those of `round`, except that `out` is a Quantized of the same scheme and
    shape. Its storage is filled, in the layout that it has, and it takes the dtype of `x`.
    A Quantized made from a torch tensor gives tensors back; it records no gradient.

    Raises:
        TypeError, ValueError: An argument is bad, or `x` holds a NaN or an infinity that the
            scheme cannot store. Nothing has been written.
    """
    scheme = resolve(scheme, rounding)
    device = None
    values: Array | Tensor
    if type(x) is not ndarray and is_tensor(x):
        tensors = _lazy.tensors
        if (
            type(out) is Quantized
            and out._scheme is scheme
            and not out._on_gpu
            and (seed is not None or not scheme._stochastic)  # A draw must follow the checks.
            and tensors.is_eager(x)
        ):
            key = 0 if seed is None else seed
            try:
                code = _core.quantize(out._stored, x, None, key, stream, offset)
            except (BufferError, ValueError):  # What follows will manage, or say why not.
                pass
            else:
                out._dtype, out._device = DTYPES[code], "cpu"
                return out
        if (plain := tensors.describe_plain(x)) is None:
            return _quantize_any_tensor(x, scheme, seed, stream, offset, out)
        values, device, (shape, code) = x, "cpu", plain
    else:
        values, code = as_array_input(x, "x")
        shape = values.shape
    dtype = DTYPES[code]
    if out is None:
        out = Quantized._allocate(scheme, shape, dtype, "native")
    else:
        _check_reusable(out, scheme, shape)
    if seed is None:
        draw = _fresh_seed if device is None else _lazy.tensors.draw_seed
        seed = draw() if scheme._stochastic else 0
    packed = out._packed()
    _core.quantize(packed, values, code, seed, stream, offset)
    out._keep(packed, dtype, device)
    return out


def _quantize_any_tensor(
    x: Tensor, scheme: Scheme, seed: Any, stream: Any, offset: Any, out: Quantized | None
) -> Quantized:
    cuda, tensors = _lazy.cuda, _lazy.tensors
    tensors.check_floats(x, "x")
    x = tensors._resolved(x, "x")
    shape, dtype, device = tuple(x.shape), float_dtype(x.dtype), x.device
    if out is not None:
        _check_reusable(out, scheme, shape)
    if seed is None:
        seed = cuda.draw_seed(x) if scheme._stochastic else 0
    if cuda.takes(x) and (out is None or out.layout != "gguf"):
        out = Quantized._allocate(scheme, shape, dtype, "native", device) if out is None else out
        packed = out._stored
        if not cuda.reaches(packed, device):
            packed = Quantized._allocate(scheme, shape, dtype, out.layout, device)._stored
        cuda.quantize(packed, x, seed, stream, offset)
    else:
        out = Quantized._allocate(scheme, shape, dtype, "native") if out is None else out
        packed = out._packed()
        _core.quantize(packed, tensors.to_host(x), None, seed, stream, offset)
    out._keep(packed, dtype, str(device))
    return out


def _check_reusable(out: object, scheme: Scheme, shape: tuple[int, ...]) -> None:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    if out._scheme is not scheme and out._scheme != scheme:
        raise ValueError(f"out has scheme {out.scheme}, but must have {scheme}")
    if out._shape != shape:
        raise ValueError(f"out has shape {out.shape}, but must have {shape}")
    for buffer in () if out._on_gpu else out._parts.values():
        if not buffer.flags.writeable:
            raise ValueError("out is read-only, but must be writable: pass copy.deepcopy(out)")

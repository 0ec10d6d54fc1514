"""`roundel.matmul` for tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel import _core
from roundel._arrays import as_floats, in_native_order
from roundel._bridge.tensors import check_floats, check_output, is_eager, readable, torch_dtype
from roundel._operands import FUNCTIONS, RESULT_CODES, result_dtype, result_shape
from roundel._quantized import Quantized
from roundel._scheme import Scheme, resolve
from roundel.torch._operators.packed import as_tensors, linear, linear_directly

_RESULTS = frozenset(map(torch_dtype, RESULT_CODES))


def matmul(
    x: Any,
    w: Quantized,
    activations: str | Scheme | None,
    bias: Any,
    dtype: Any,
    out: Any,
    function: str | None,
) -> Any:
    """`x` is a tensor, or a Quantized that was made from one. `out` is no Quantized."""
    plain = out is None and dtype is None and function is None and bias is None
    if plain and isinstance(x, Tensor) and w._device in (None, "cpu") and is_eager(x):
        scheme = None if activations is None else resolve(activations, None)
        if (result := linear_directly(x, w._packed(), None, scheme, x.dtype)) is not None:
            return result
    if isinstance(x, Tensor):
        check_floats(x, "x")
    if not isinstance(out, Tensor | None):
        raise TypeError(f"out must be a torch tensor or a Quantized, not {type(out).__name__}")
    chosen = x.dtype if out is None else out.dtype
    chosen = chosen if dtype is None else dtype
    if not (isinstance(chosen, torch.dtype) and chosen in _RESULTS):  # Dynamo cannot trace NumPy's.
        chosen = torch_dtype(result_dtype(chosen))
    if isinstance(bias, Tensor):
        check_floats(bias, "bias")
    elif bias is not None:
        bias = torch.from_numpy(in_native_order(as_floats(bias, "bias"))[0].astype(np.float32))
    shape = result_shape(x.shape, w.shape)
    tensors = [value for value in (x, bias) if isinstance(value, Tensor)]
    recorded = torch.is_grad_enabled() and any(value.requires_grad for value in tensors)
    if out is not None:
        _check_output(out, shape, chosen, recorded)

    watched = recorded or not all(is_eager(value) and not value.is_meta for value in tensors)
    if watched and isinstance(x, Tensor) and chosen.is_floating_point:
        result = _apply(function, linear(x, as_tensors(w), bias, activations, chosen))
    elif recorded and chosen.is_floating_point:
        sums = _directly(x, w, activations, bias, chosen, None)
        result = _apply(function, _add_bias_gradient(sums, bias))
    else:
        result = _directly(x, w, activations, bias, chosen, function)
    return result if out is None else out.copy_(result)


def _check_output(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, recorded: bool) -> None:
    if out.is_floating_point():
        check_output(out, shape, dtype)
        if recorded:
            raise ValueError(
                "x or bias requires a gradient, which out= cannot record: use torch.no_grad()"
            )
    elif out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but must be {dtype}")
    elif out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have {shape}")


def _directly(
    x: Any,
    w: Quantized,
    activations: str | Scheme | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    function: str | None,
) -> Tensor:
    packed = isinstance(x, Quantized)
    values = x._packed() if packed else readable(x, "x")
    addend = None if bias is None else readable(bias, "bias")
    handle = None if activations is None else resolve(activations, None)._handle
    out = torch.empty(result_shape(x.shape, w.shape), dtype=dtype, device="cpu")
    code = None if dtype.is_floating_point else RESULT_CODES[result_dtype(dtype)]
    inputs = w._packed(), values, None, handle, addend, None, FUNCTIONS.index(function)
    _core.matmul(*inputs, out, code)
    return out.to(x._device if packed else x.device)


def _apply(function: str | None, y: Tensor) -> Tensor:
    """With the library's bits: torch's own relu would keep a negative zero."""
    if function is None:
        return y
    y = torch.where(y <= 0, 0.0, y)
    return y if function == "relu" else torch.where(y >= 6, 6.0, y)


class _BiasGradient(torch.autograd.Function):
    """Marks a result as one that `bias` was added to."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, bias: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, gradients[0].sum_to_size(gradients[0].shape[-1])


_add_bias_gradient: Any = _BiasGradient.apply

"""A Quantized that is made from a tensor, gives tensors, or is stored on a GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel import _core
from roundel._arrays import DTYPES, Array, float_dtype
from roundel._bridge import cuda, private, tensors
from roundel._bridge.tensors import is_eager, may_fill
from roundel._quantized import Quantized, check_reusable
from roundel._scheme import Scheme
from roundel._storage import HOST_LAYOUTS, Packed, Shape, shapes_of_buffers


def quantize(
    x: Tensor, scheme: Scheme, seed: Any, stream: Any, offset: Any, out: Quantized | None
) -> Quantized:
    """`roundel.quantize` for a tensor."""
    if not is_eager(x):
        return _quantize_anywhere(x, scheme, seed, stream, offset, out)
    if (
        type(out) is Quantized
        and out._scheme is scheme
        and (seed is not None or not scheme._stochastic)  # A draw must follow the checks.
    ):
        code = _core.try_quantize(out._stored, x, 0 if seed is None else seed, stream, offset)
        if code is not None:
            out._dtype, out._device = DTYPES[code], "cpu"
            return out
    if (plain := _core.describe_tensor(x)) is None:
        return _quantize_anywhere(x, scheme, seed, stream, offset, out)
    shape, dtype = plain[0], DTYPES[plain[1]]
    if out is None:
        out = Quantized._allocate(scheme, shape, dtype, "native")
    else:
        check_reusable(out, scheme, shape)
    if seed is None:
        seed = tensors.draw_seed() if scheme._stochastic else 0
    packed = out._packed()
    _core.quantize(packed, x, None, seed, stream, offset)
    out._keep(packed, dtype, "cpu")
    return out


def _quantize_anywhere(
    x: Tensor, scheme: Scheme, seed: Any, stream: Any, offset: Any, out: Quantized | None
) -> Quantized:
    tensors.check_floats(x, "x")
    x = tensors.resolved(x, "x")
    shape, dtype, device = tuple(x.shape), float_dtype(x.dtype), x.device
    if out is not None:
        check_reusable(out, scheme, shape)
    if seed is None:
        seed = cuda.draw_seed(x) if scheme._stochastic else 0
    if cuda.takes(x, scheme) and (out is None or out.layout not in HOST_LAYOUTS):
        out = _allocate_on_gpu(scheme, shape, dtype, "native", device) if out is None else out
        packed = out._stored
        if not cuda.reaches(packed, device):
            packed = _allocate_on_gpu(scheme, shape, dtype, out.layout, device)._stored
        cuda.quantize(packed, x, seed, stream, offset)
    else:
        out = Quantized._allocate(scheme, shape, dtype, "native") if out is None else out
        packed = out._packed()
        _core.quantize(packed, tensors.to_host(x), None, seed, stream, offset)
    out._keep(packed, dtype, str(device))
    return out


def _allocate_on_gpu(
    scheme: Scheme, shape: Shape, dtype: np.dtype[Any], layout: str, gpu: torch.device
) -> Quantized:
    with torch.inference_mode(False):  # Or a layer could not save them for its gradient.
        parts = {
            name: torch.empty(size, dtype=torch.uint8, device=gpu)
            for name, size in shapes_of_buffers(scheme, shape, layout).items()
        }
    return Quantized._new(scheme, shape, dtype, layout, parts, str(gpu))


def dequantize(quantized: Quantized, dtype: object, out: Tensor | None) -> Tensor:
    """`Quantized.dequantize`, where the result is a tensor."""
    packed = quantized._stored
    if (
        out is not None
        and dtype is None
        and may_fill(out)
        and _core.try_dequantize(packed, out) is not None
    ):
        private.increment_version((out,))
        return out
    chosen = tensors.torch_dtype(quantized._dtype if dtype is None else float_dtype(dtype))
    if out is not None:
        tensors.check_output(out, packed.shape, None if dtype is None else chosen)
        chosen = out.dtype
    if quantized._on_gpu:
        return cuda.decode(packed, chosen, quantized._device, out)
    if out is None:
        out = tensors.dequantize(packed, chosen)
        return out if quantized._device in (None, "cpu") else out.to(quantized._device)
    tensors.dequantize_into(packed, out)
    return out


def to_gpu(packed: Packed[Array], device: str) -> Packed[Tensor] | None:
    """A copy on `device`; None unless that is a GPU whose kernels can read it."""
    readable = packed.layout not in HOST_LAYOUTS and cuda.computes(packed.scheme)
    if not readable or not cuda.serves(torch.device(device)):
        return None
    with torch.inference_mode(False):
        return packed.map(lambda buffer: tensors.from_array(buffer, device))


def host_copy(buffer: Tensor) -> Array:
    return buffer.to("cpu", copy=True).numpy()


def alias(buffer: Tensor) -> Tensor:
    return buffer.detach()


def copy_buffers(source: Packed[Any], target: Packed[Any]) -> None:
    """Each holds arrays or tensors."""
    for name, buffer in target.parts().items():
        pair = buffer, getattr(source, name)
        into, values = (x if isinstance(x, Tensor) else torch.from_numpy(x) for x in pair)
        into.copy_(values)

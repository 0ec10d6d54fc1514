"""Torch's CUDA tensors, handed to the kernels on their own device and torch's current stream.

The extension sees only addresses, so each tensor is checked here. Torch's allocator reuses memory
in the order of the stream, so a temporary may be dropped as soon as its work is queued.
"""

import functools
import math
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from roundel import _core
from roundel._arrays import DTYPE_CODES
from roundel._bridge import private, tensors
from roundel._scheme import Scheme
from roundel._storage import HOST_LAYOUTS, Packed, outer_levels

# A number, or an integer tensor of one value, which on the same device is not waited for.
Seed: TypeAlias = Any

DTYPES = {
    tensors.torch_dtype(dtype): code for dtype, code in DTYPE_CODES.items() if dtype.itemsize < 8
}

_IS_NVIDIAS = torch.version.cuda is not None  # A ROCm build calls its devices "cuda" too.


def is_gpu(device: torch.device) -> bool:
    """Whether `device` is an NVIDIA GPU. Dynamo can trace this."""
    return _IS_NVIDIAS and device.type == "cuda"


@functools.cache
def _has_kernels(index: int) -> bool:
    return index < _core.cuda_device_count() and _core.cuda_prepare(index)


def serves(device: torch.device) -> bool:
    """Whether the kernels run on `device`, which is that of some tensor."""
    return is_gpu(device) and _has_kernels(device.index or 0)


def takes(x: Tensor, scheme: Scheme | None = None) -> bool:
    """Whether the kernels can read a real tensor, once it is dense, and round it to `scheme`."""
    return (
        serves(x.device)
        and x.dtype in DTYPES
        and x.layout == torch.strided
        and not x.is_nested
        and (scheme is None or computes(scheme))
    )


@functools.lru_cache(maxsize=1024)
def computes(scheme: Scheme) -> bool:
    """Whether the kernels have the formulas of `scheme`. They lack the K-quants' outer levels."""
    levels = outer_levels(scheme)
    return "outer_offsets" not in levels and all(x.scale != "signed_max" for x in levels.values())


def reaches(packed: Packed[Any], device: torch.device) -> bool:
    """Whether the kernels can read and write `packed` on `device`."""
    return (
        serves(device)
        and packed.layout not in HOST_LAYOUTS
        and computes(packed.scheme)
        and all(
            isinstance(part, Tensor) and part.device == device for part in packed.parts().values()
        )
    )


def draw_seed(x: Tensor) -> Seed:
    """A seed for rounding `x`. A GPU draws its own, so that a replayed graph draws another."""
    if is_gpu(device := x.device):
        return torch.randint(tensors.SEED_LIMIT, (), dtype=torch.int64, device=device)
    return tensors.draw_seed()


def address(tensor: Tensor) -> int:
    """Where a contiguous tensor starts."""
    if not tensor.is_contiguous():
        raise BufferError("this tensor is not contiguous")
    return tensors.with_memory(tensor).data_ptr()


def dense(x: Tensor) -> Tensor:
    """The values of `x` in row-major memory, which is its own if that will do."""
    x = x.detach()
    return (
        x.clone() if private.is_zero_tensor(x) else tensors.with_memory(x).resolve_neg()
    ).contiguous()


def new_call(
    device: torch.device, size: int, seed: Tensor | None = None
) -> tuple["_core._CudaCall", Tensor | None]:
    """An rdl_cuda_call with `size` bytes of workspace, and the tensor to hold until it is made."""
    index = device.index or 0
    workspace = torch.empty(size, dtype=torch.uint8, device=device) if size else None
    start = 0 if workspace is None else workspace.data_ptr()
    stream = torch.cuda.current_stream(index).cuda_stream
    return (index, stream, start, size, 0 if seed is None else address(seed)), workspace


def _split_seed(seed: Seed, device: torch.device) -> tuple[Any, Tensor | None]:
    """The seed as a number or, with a number that is not read, as an int64 on the device."""
    if not isinstance(seed, Tensor):
        return seed, None
    tensors.check_seed(seed)
    return (0, seed.long()) if seed.device == device else (int(seed.item()) % 2**64, None)


def _described(x: Tensor) -> "_core._CudaTensor":
    return address(x), DTYPES[x.dtype], tuple(x.shape)


def _stored(packed: Packed[Tensor]) -> Packed[tuple[int, int]]:
    return packed.map(lambda part: (address(part), part.nbytes))


def _target(out: Tensor) -> Tensor:
    """Where a kernel writes what is meant for `out`."""
    if tensors.with_memory(out).is_contiguous() and not out.is_neg():
        return out
    return torch.empty(out.shape, dtype=out.dtype, device=out.device)


def round_into(
    x: Tensor,
    out: Tensor,
    scheme: Scheme,
    seed: Seed,
    stream: Any,
    offset: Any,
    clipped: Tensor | None = None,
) -> Tensor:
    """Fill `out`, which is like `x` but for its strides, and a contiguous clip mask."""
    x, target = dense(x), _target(out)
    number, held = _split_seed(seed, x.device)
    size = _core.cuda_workspace_size(scheme._handle, tuple(x.shape))
    call, _workspace = new_call(x.device, size, held)
    mask = 0 if clipped is None else address(clipped)
    operands = _described(x), _described(target)
    _core.cuda_round(call, scheme._handle, *operands, number, stream, offset, mask)
    if target is not out:
        out.detach().copy_(target)
    return out


def quantize(
    packed: Packed[Any],
    x: Tensor,
    seed: Seed = 0,
    stream: Any = 0,
    offset: Any = 0,
    *,
    is_finite: bool = False,
) -> None:
    """Fill `packed`. If the scheme could refuse a value, this waits unless `x` `is_finite`."""
    x, scheme, refused = dense(x), packed.scheme, None
    if _core.can_refuse(scheme._handle):
        if not is_finite and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"quantizing to {scheme} waits for the GPU, to refuse a NaN or an infinity that it "
                "cannot store, so it cannot be captured in a CUDA graph: use roundel.round"
            )
        refused = torch.empty((), dtype=torch.int64, device=x.device)
    number, held = _split_seed(seed, x.device)
    call, _workspace = new_call(
        x.device, _core.cuda_workspace_size(packed.scheme._handle, packed.shape), held
    )
    report = 0 if refused is None else address(refused)
    _core.cuda_quantize(call, _stored(packed), _described(x), number, stream, offset, report)
    if refused is not None and not is_finite and (position := int(refused)) >= 0:
        index = [int(step) for step in np.unravel_index(position, x.shape)]
        kind = "NaN" if math.isnan(x.view(-1)[position].item()) else "infinite"
        raise ValueError(f"the value at index {index} is {kind}, which {scheme} cannot store")


def dequantize_into(packed: Packed[Any], out: Tensor) -> Tensor:
    """Fill `out`, which has the shape of `packed` and is on its device."""
    target = _target(out)
    call, _workspace = new_call(
        out.device, _core.cuda_workspace_size(packed.scheme._handle, packed.shape)
    )
    _core.cuda_dequantize(call, _stored(packed), _described(target))
    if target is not out:
        out.detach().copy_(target)
    return out


def dequantize(packed: Packed[Any], dtype: torch.dtype) -> Tensor:
    """The values, in a new tensor on the device of `packed`."""
    return dequantize_into(
        packed, torch.empty(packed.shape, dtype=dtype, device=packed.codes.device)
    )


def decode(
    packed: Packed[Any], dtype: torch.dtype, device: Any, out: Tensor | None = None
) -> Tensor:
    """The values on `device`, or in a checked `out`: by the kernels, or else through the host."""
    codes = packed.codes
    if isinstance(codes, Tensor) and dtype in DTYPES and reaches(packed, codes.device):
        tensors.refuse_tracing("the result" if out is None else "out")
        if out is None:
            return dequantize(packed, dtype)
        if out.device != codes.device or not tensors.has_values(out):
            return out.copy_(dequantize(packed, dtype))
        torch.autograd.graph.increment_version(dequantize_into(packed, out))
        return out
    host = packed.map(lambda part: tensors.to_host(part) if isinstance(part, Tensor) else part)
    if out is None:
        return tensors.dequantize(host, dtype).to(device)
    tensors.dequantize_into(host, out)
    return out

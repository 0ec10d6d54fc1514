"""Torch tensors on the way in and out. Only code that has met a tensor imports this."""

import os
import threading
import warnings
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from roundel import _core
from roundel._arrays import DTYPE_CODES, FLOAT_NAMES, Array

_FLOAT_DTYPES = frozenset(getattr(torch, dtype.name) for dtype in DTYPE_CODES)
_BITS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}

SEED_LIMIT = 2**62


def attach(exchange_table: object) -> bool:
    """Show the extension where torch is, and say whether it will run on torch's threads."""
    library = os.fsencode(torch._C.__file__)
    to_dlpack = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]
    queries = Tensor.is_neg, Tensor.storage_offset
    return _core.attach_torch(Tensor, queries, to_dlpack, exchange_table, library)


attach(getattr(Tensor, "__dlpack_c_exchange_api__", None))

_per_thread = threading.local()
_warned_devices: set[str] = set()


def draw_seed() -> int:
    """A seed from torch's CPU generator: what `torch.randint(SEED_LIMIT, ())` gives, but sooner."""
    try:
        scratch: Tensor = _per_thread.scratch
    except AttributeError:
        with torch.inference_mode(False):
            scratch = _per_thread.scratch = torch.empty((), dtype=torch.int64, device="cpu")
    return scratch.random_().item() % SEED_LIMIT  # type: ignore[return-value]


def check_seed(seed: Tensor) -> None:
    if seed.numel() != 1 or seed.is_floating_point() or seed.dtype == torch.bool:
        raise TypeError(f"seed must be an integer, not {seed.dtype} of shape {tuple(seed.shape)}")


def _check_strided(tensor: Tensor, name: str) -> None:
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor, but must be a plain one: unbind() it")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}, but must be dense: call to_dense()")


def refuse_symbolic_trace() -> NoReturn:
    raise TypeError("torch.fx.symbolic_trace cannot record a rounding: use torch.export")


def refuse_script() -> NoReturn:
    """Serves as a module's `__prepare_scriptable__`, which is what torch.jit.script calls first."""
    raise TypeError(
        "torch.jit.script cannot compile a rounding: use torch.export or torch.jit.trace"
    )


def check_floats(tensor: object, name: str) -> None:
    """Refuse all but a strided tensor of a supported dtype."""
    if not isinstance(tensor, Tensor):
        if isinstance(tensor, torch.fx.Proxy):
            refuse_symbolic_trace()
        raise TypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    # Dynamo forbids asking for a gradient's layout. The operator checks it while being traced.
    if not torch.compiler.is_dynamo_compiling():
        _check_strided(tensor, name)
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {FLOAT_NAMES}")


def check_output(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> None:
    """Check that `out` may take a result of this shape and dtype (None for any)."""
    check_floats(out, "out")
    if dtype is not None and out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but must be {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have {tuple(shape)}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, which out= cannot record: use torch.no_grad()")
    if not torch.compiler.is_compiling() and is_frozen(out):
        raise ValueError("out is an inference tensor, and can be written only in inference mode")


def is_frozen(tensor: Tensor) -> bool:
    """Whether torch forbids writing to `tensor` here."""
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def to_host(tensor: Tensor) -> Tensor:
    """`tensor` in the host's memory, with a warning the first time a device needs the copy."""
    if tensor.is_cpu:
        return tensor
    if (kind := tensor.device.type) not in _warned_devices:
        _warned_devices.add(kind)
        message = (
            f"Roundel has no backend for {kind} that serves this call: "
            "its tensors are copied to the host and back"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return tensor.cpu()


def _has_values(tensor: Tensor) -> bool:
    """Whether the tensor's own storage holds what it stands for."""
    dispatches = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not (tensor.is_meta or dispatches) and torch._C._has_storage(tensor)


def _refuse_tracing(name: str) -> None:
    """A tracer would not see the extension at work, and would record a constant or garbage."""
    proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if proxies is not None or torch._C._is_tracing():
        raise TypeError(f"{name} is being traced, but only roundel.round can be part of a graph")


def _resolved(tensor: Tensor, name: str) -> Tensor:
    _check_strided(tensor, name)
    _refuse_tracing(name)
    if not _has_values(tensor):
        raise TypeError(f"{name} is a meta, fake, batched or wrapper tensor, and holds no values")
    tensor = tensor.detach()
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_conj().resolve_neg()


def readable(tensor: Tensor, name: str) -> Tensor:
    """A float tensor as the extension reads it, with no copy of an ordinary one on the CPU."""
    check_floats(tensor, name)
    return to_host(_resolved(tensor, name))


def dequantize(packed: "_core._Packed", dtype: torch.dtype) -> Tensor:
    """The values of a packed tensor, in a new tensor on the host."""
    _refuse_tracing("the result")
    out = torch.empty(packed[2], dtype=dtype, device="cpu")
    _core.advise_huge_pages(out)
    _core.dequantize(packed, out, None)
    return out


def dequantize_into(packed: "_core._Packed", out: Tensor) -> None:
    """Fill a checked `out`, as an in-place operation of torch's would."""
    _refuse_tracing("out")
    if out.is_cpu and _has_values(out) and not out.is_neg():
        _core.dequantize(packed, out, None)
        torch.autograd.graph.increment_version(out)
    else:
        out.copy_(dequantize(packed, out.dtype))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Torch's dtype of the same name."""
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The dtype of the same name in NumPy or ml_dtypes."""
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"NumPy has no dtype like {dtype}") from None


def to_array(tensor: Tensor, name: str) -> Array:
    """The values as an array, which shares the memory of an ordinary tensor on the CPU."""
    dtype = numpy_dtype(tensor.dtype)
    # Torch gives NumPy no bfloat16 or float8, but it does give their bits.
    bits = _resolved(tensor, name).cpu().view(getattr(torch, _BITS[dtype.itemsize]))
    return bits.numpy().view(dtype)


def from_array(array: Array, device: str) -> Tensor:
    """The values as a tensor, which on the CPU shares the memory of a writable array."""
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)

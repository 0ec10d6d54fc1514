"""Torch tensors on the way in and out. Only code that has met a tensor imports this."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from roundel import _core
from roundel._arrays import DTYPE_CODES, FLOAT_NAMES, Array
from roundel._bridge import private
from roundel._storage import Packed

_TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    dtype: getattr(torch, dtype.name) for dtype in DTYPE_CODES
}
_FLOAT_DTYPES = frozenset(_TORCH_DTYPES.values())
_HOST = torch.device("cpu")
_BITS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}

SEED_LIMIT = 2**62
PLAIN_TYPES = Tensor, Parameter


class Decodable(Tensor):
    """A tensor with no floats of its own, whose `dequantize` gives them."""


class TransparentMode(torch.overrides.TorchFunctionMode):
    """A function mode that has no need to see the extension at work."""


def attach(exchange_table: object) -> bool:
    """Show the extension where torch is, and say whether it will run on torch's threads."""
    library = os.fsencode(private.extension.__file__)
    to_dlpack = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]
    # It takes half the time of empty_like, but would drop the names that old tensors may have.
    quick = private.has("empty_strided_cpu") and not hasattr(Tensor, "has_names")
    functions = (
        Tensor.is_neg,
        Tensor.storage_offset,
        torch.empty_like,
        Tensor.new_empty,
        private.empty_strided_cpu if quick else None,
        (torch.float32, torch.float64, torch.float16, torch.bfloat16),
    )
    with torch.inference_mode(False):  # It makes the tensor into which `try_draw` draws.
        return _core.attach_torch(Tensor, functions, to_dlpack, exchange_table, library)


attach(private.exchange_table())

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


# Taken out of `private` at their first use, since each look-up there costs as much as its answer.
_watchers: tuple[Callable[[], int], ...] = ()


def _find_watchers() -> tuple[Callable[[], int], ...]:
    global _watchers
    _watchers = (
        private.dispatch_mode_count,
        private.functorch_is_active,
        private.is_tracing,
        private.forward_ad_level,
    )
    return _watchers


def is_eager(x: object) -> bool:
    """Whether nothing but ordinary autograd needs to see an operation on `x`."""
    if is_dynamo_compiling() or not (type(x) is Tensor or type(x) is Parameter):
        return False
    dispatch_modes, functorch, tracing, forward_ad_level = _watchers or _find_watchers()
    return (
        (not has_torch_function_unary(x) or _modes_are_transparent())
        and not (dispatch_modes() or functorch() or tracing())
        and forward_ad_level() < 0
    )


def _modes_are_transparent() -> bool:
    """Whether the only function modes are ours and the one behind torch.set_default_device."""
    modes = private.function_modes()
    return all(isinstance(mode, (private.DeviceContext, TransparentMode)) for mode in modes)


def may_fill(out: Any) -> bool:
    """Whether `out` is an eager tensor that torch would let an operation write to."""
    return (
        is_eager(out)
        and not (out.requires_grad and is_grad_enabled())
        and (not out.is_inference() or torch.is_inference_mode_enabled())
    )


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
    raise TypeError("torch.jit.script cannot compile a rounding: use torch.export")


def is_float_dtype(dtype: torch.dtype) -> bool:
    """Whether the library reads and writes it."""
    return dtype in _FLOAT_DTYPES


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


def with_memory(tensor: Tensor) -> Tensor:
    """Refuse a tensor whose storage is gone. Torch's own copies would use its null address."""
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise BufferError("this tensor has no memory: its storage was freed or never made")
    return tensor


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


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor's own storage holds what it stands for."""
    dispatches = private.dispatch_keys(tensor).has(private.PYTHON_KEY)
    return not (tensor.is_meta or dispatches) and private.has_storage(tensor)


def refuse_tracing(name: str) -> None:
    """A tracer would not see the extension at work, and would record a constant or garbage."""
    proxies = private.dispatch_mode(private.PROXY_MODE)
    if proxies is not None or private.is_tracing():
        raise TypeError(f"{name} is being traced, but only roundel.round can be part of a graph")


def resolved(tensor: Tensor, name: str) -> Tensor:
    _check_strided(tensor, name)
    refuse_tracing(name)
    if isinstance(tensor, Decodable):
        tensor = tensor.dequantize()
    if not has_values(tensor):
        raise TypeError(f"{name} is a meta, fake, batched or wrapper tensor, and holds no values")
    tensor = tensor.detach()
    return tensor.clone() if private.is_zero_tensor(tensor) else tensor.resolve_conj().resolve_neg()


def readable(tensor: Tensor, name: str) -> Tensor:
    """A float tensor as the extension reads it, with no copy of an ordinary one on the CPU."""
    check_floats(tensor, name)
    return to_host(resolved(tensor, name))


def dequantize(packed: Packed[Any], dtype: torch.dtype) -> Tensor:
    """The values of a packed tensor, in a new tensor on the host."""
    refuse_tracing("the result")
    out = torch.empty(size=packed.shape, dtype=dtype, device=_HOST)
    _core.dequantize(packed, out, None, True)
    return out


def dequantize_into(packed: Packed[Any], out: Tensor) -> None:
    """Fill a checked `out`, as an in-place operation of torch's would."""
    refuse_tracing("out")
    if out.is_cpu and has_values(out) and not out.is_neg():
        _core.dequantize(packed, out, None)
        private.increment_version((out,))
    else:
        out.copy_(dequantize(packed, out.dtype))


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Torch's dtype of the same name."""
    result: torch.dtype = _TORCH_DTYPES.get(dtype) or getattr(torch, dtype.name)
    return result


def dtype_name(dtype: torch.dtype) -> str:
    """Its name in NumPy or ml_dtypes, if they have it."""
    return str(dtype).removeprefix("torch.")


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The dtype of the same name in NumPy or ml_dtypes."""
    try:
        return np.dtype(dtype_name(dtype))
    except TypeError:
        raise TypeError(f"NumPy has no dtype like {dtype}") from None


def to_array(tensor: Tensor, name: str) -> Array:
    """The values as an array, which shares the memory of an ordinary tensor on the CPU."""
    dtype = numpy_dtype(tensor.dtype)
    # Torch gives NumPy no bfloat16 or float8, but it does give their bits.
    bits = resolved(tensor, name).cpu().view(getattr(torch, _BITS[dtype.itemsize]))
    return bits.numpy().view(dtype)


def to_float32(tensor: Tensor, name: str) -> Array:
    """A float tensor's values as a dense float32 array."""
    return readable(tensor, name).float().contiguous().numpy()


def from_array(array: Array, device: str) -> Tensor:
    """The values as a tensor, which on the CPU shares the memory of a writable array."""
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)

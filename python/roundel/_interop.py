"""All that the NumPy core knows of tensors: how to tell one, and what to ask a layer above it.

The top-level package says which library's tensors are meant, and which module is their `Adapter`.
That module is imported when `adapter` is first used, and so only once a tensor has been met.
"""

from __future__ import annotations

import importlib
import itertools
import sys
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor as Tensor
    from torch import dtype as DType

    __all__ = ["DType", "Tensor"]


class Adapter(Protocol):
    """The types of the core are left as Any, since this module lies below them."""

    # The public calls, with their arguments in order.
    def round(
        self,
        x: Tensor,
        scheme: Any,
        rounding: Any,
        seed: Any,
        stream: Any,
        offset: Any,
        out: Any,
        /,
    ) -> Tensor: ...
    def quantize(
        self, x: Tensor, scheme: Any, seed: Any, stream: Any, offset: Any, out: Any, /
    ) -> Any: ...
    def dequantize(self, quantized: Any, dtype: Any, out: Any, /) -> Tensor: ...
    def matmul(
        self, x: Any, w: Any, activations: Any, bias: Any, dtype: Any, out: Any, function: Any, /
    ) -> Tensor: ...

    def draw_seed(self) -> int:
        """A seed from the library's generator on the host."""

    def readable(self, tensor: Tensor, name: str, /) -> Tensor:
        """A float tensor as the extension reads it. `name` is for messages."""

    def to_array(self, tensor: Tensor, name: str, /) -> NDArray[Any]:
        """The values as an array, with no copy where none is needed."""

    def to_float32(self, tensor: Tensor, name: str, /) -> NDArray[Any]:
        """A float tensor's values as a dense float32 array."""

    def from_array(self, array: NDArray[Any], device: str, /) -> Tensor:
        """The values as a tensor, with no copy where none is needed."""

    def dtype_name(self, dtype: DType, /) -> str:
        """What NumPy would call it."""

    def tensor_dtype(self, dtype: np.dtype[Any], /) -> DType:
        """The library's dtype of the same name."""

    def to_gpu(self, packed: Any, device: str, /) -> Any:
        """A copy of a Packed on `device`; None unless that is a GPU whose kernels can read it."""

    def host_copy(self, buffer: Tensor, /) -> NDArray[Any]:
        """A copy of a buffer that is on a GPU."""

    def alias(self, buffer: Tensor, /) -> Tensor:
        """Another tensor over the same memory."""

    def copy_buffers(self, source: Any, target: Any, /) -> None:
        """From one Packed to another, each on the host or on a GPU."""


adapter: Adapter
# For an isinstance in a small call, which `is_tensor` would slow. It is () until there are tensors.
tensor_type: type[Tensor]
_library = _adapter_module = ""


def register(library: str, adapter_module: str) -> None:
    """Tensors are instances of `library.Tensor`, and their dtypes of `library.dtype`."""
    global _library, _adapter_module
    _library, _adapter_module = library, adapter_module


def library_is_loaded() -> bool:
    """Until someone has imported it, there are no tensors."""
    return sys.modules.get(_library) is not None


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, getattr(sys.modules.get(_library), "Tensor", ()))


def is_tensor_dtype(value: object) -> TypeGuard[DType]:
    return isinstance(value, getattr(sys.modules.get(_library), "dtype", ()))


def load_adapter() -> Any:
    # Python locks a module before its packages, while a package that imports its modules does the
    # reverse. Outermost first, this cannot deadlock with another thread's import of the package.
    for name in itertools.accumulate(_adapter_module.split("."), "{}.{}".format):
        module = importlib.import_module(name)
    globals().update(adapter=module, tensor_type=sys.modules[_library].Tensor)
    # Python is quicker with every attribute of a module that has no __getattr__.
    globals().pop("__getattr__", None)
    return module


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Compilers run this and do not trace it, so a first use may be inside one."""
        if name == "tensor_type":
            return getattr(sys.modules.get(_library), "Tensor", ())
        if name != "adapter":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return load_adapter()

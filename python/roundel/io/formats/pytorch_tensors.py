"""What the records of a PyTorch checkpoint say about a tensor, and the array that it stands for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel.io.formats import container
from roundel.io.formats.pickles import Persistent, Record

MAX_REPEATED_BYTES = 2**26

_REBUILD = ("torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.tensor._rebuild_")
_WRAPPING = ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
_PLAIN_TYPES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_STORAGES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
    **{"Untyped": "uint8", "QUInt8": "uint8", "QInt8": "int8", "QInt32": "int32"},
}


@dataclass(frozen=True)
class Storage:
    """Bytes that lie apart from the pickle, under a key."""

    key: str
    dtype: np.dtype[Any]
    nbytes: int

    @classmethod
    def of(cls, reference: object) -> "Storage":
        """Check a persistent reference."""
        match reference:
            case Persistent(
                arguments=[("storage", type() as kind, str(key), _, int(count), *rest)]
            ):
                name = getattr(kind, "kind", "").rpartition(".")[2].removesuffix("Storage")
                if name in _STORAGES and count >= 0 and not any(rest):
                    dtype = container.DTYPES.get(_STORAGES[name]) or np.dtype(_STORAGES[name])
                    return cls(key, dtype, count * dtype.itemsize)
        raise ValueError("damaged: it has no storage of a known kind")


@dataclass(frozen=True)
class View:
    """A tensor, as a part of a storage. `start` and `strides` count values."""

    storage: Storage
    dtype: np.dtype[Any]
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: dict[Any, Any]

    @property
    def span(self) -> int:
        """The number of values from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    def array(self, read: Callable[[int, tuple[int, ...]], NDArray[Any]]) -> NDArray[Any]:
        """`read` gives the values of a shape that begin at a byte of the storage."""
        if not self.span:
            return np.empty(self.shape, self.dtype)
        width = self.dtype.itemsize
        steps = [n * width * (size > 1) for size, n in zip(self.shape, self.strides, strict=True)]
        dense = [
            width * math.prod(self.shape[at + 1 :]) * (n > 1) for at, n in enumerate(self.shape)
        ]
        array = read(self.start * width, self.shape if steps == dense else (self.span,))
        if steps != dense:
            array = np.ndarray(self.shape, self.dtype, array.view(np.uint8).data, 0, steps).copy()
        if self.flags.get("conj"):
            np.conjugate(array, out=array)
        if self.flags.get("neg"):
            np.negative(array, out=array)
        return array


def is_tensor(value: object) -> bool:
    """Whether torch would have made a tensor of it."""
    return isinstance(value, Record) and value.kind.startswith(_REBUILD)


def describe(tensor: Record) -> View:
    """Refuse a tensor that is not plain, or that its storage cannot hold."""
    maker, arguments = tensor.kind.partition("._rebuild_")[2], tensor.arguments
    for _ in range(3):
        match arguments:
            case (Record() as inner, *_) if maker in _WRAPPING:
                maker, arguments = inner.kind.partition("._rebuild_")[2], inner.arguments
            case (type() as call, type() as kind, tuple(inner), _) if maker.startswith("from_type"):
                if getattr(kind, "kind", "") in _PLAIN_TYPES:
                    maker, arguments = getattr(call, "kind", "").partition("._rebuild_")[2], inner
    if maker == "meta_tensor_no_storage":
        raise ValueError("it was saved from the meta device, with no values")
    if maker not in ("tensor", "tensor_v2", "tensor_v3"):
        raise ValueError(
            "it is sparse, nested, quantized or of a subclass, but must be a plain tensor"
        )
    match arguments:
        case (reference, int(start), tuple(shape), tuple(strides), *rest) if len(shape) == len(
            strides
        ) and all(type(n) is int and 0 <= n < 2**63 for n in (start, *shape, *strides)):
            storage = Storage.of(reference)
        case _:
            raise ValueError("damaged: it has no valid shape and strides")
    name = storage.dtype.name
    if maker == "tensor_v3":
        name = getattr(rest[2] if len(rest) > 2 else None, "kind", "").removeprefix("torch.")
    if name not in container.DTYPES:
        raise ValueError(f"it has dtype {name:.60}, which safetensors lacks")
    flags = rest[-1] if len(rest) > 2 and isinstance(rest[-1], dict) else {}
    view = View(storage, container.DTYPES[name], start, shape, strides, flags)
    _check(view)
    return view


def _check(view: View) -> None:
    container.check_shape(view.shape, view.dtype)
    stored, width = view.storage.nbytes, view.dtype.itemsize
    if view.span and (view.start + view.span) * width > stored:
        raise ValueError(f"damaged: it runs past the {stored:,} bytes of its storage")
    if any(view.flags.values()) and view.dtype == np.bool_:
        raise ValueError("damaged: a bool has no sign")
    if math.prod(view.shape) * width > max(stored, MAX_REPEATED_BYTES):
        raise ValueError(
            f"it repeats {stored:,} bytes to fill shape {list(view.shape)}; such a view may take "
            f"at most {MAX_REPEATED_BYTES:,} bytes"
        )

"""A model as a list of tensors that are described at once and read on demand.

Every reader produces these records and every writer consumes them, so a conversion is a change
of entries, and holds one tensor at a time.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from roundel._arrays import as_array
from roundel._fold import Fold
from roundel._interop import is_tensor
from roundel._quantized import Quantized, buffer_shapes
from roundel._scheme import Scheme
from roundel._storage import PREPARED
from roundel._text import naming as naming

Tensor: TypeAlias = Quantized | NDArray[Any]

# The dtypes that can be quantized, and so those that a quantized tensor can have come from.
FLOAT_DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


@dataclass(frozen=True)
class Encoding:
    """A stored form that is no scheme, such as GGUF's IQ2_XS. `read` gives its bytes."""

    name: str
    nbytes: int
    read: Callable[[], NDArray[np.uint8]]


@dataclass(frozen=True)
class Entry:
    """One tensor. `read` gives a `Quantized` if there is a `scheme`, and else an array."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Any]
    scheme: Scheme | None = None
    layout: str = "native"
    fold: Fold | None = None  # How this matrix gives the model's tensor, if it is not that itself.
    encoding: Encoding | None = None  # What the array is decoded from.

    @classmethod
    def holding(cls, name: str, tensor: object) -> Self:
        """Describe a tensor that is already in memory."""
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        if isinstance(tensor, Quantized):
            dtype = tensor._dtype
            if tensor.layout == PREPARED:
                native = functools.partial(tensor.to_layout, "native")
                return cls(name, tensor.shape, dtype, native, tensor.scheme)
            return cls(name, tensor.shape, dtype, lambda: tensor, tensor.scheme, tensor.layout)
        if is_tensor(tensor):
            tensor = as_array(tensor, f"tensor {name!r}")
        if not isinstance(tensor, np.ndarray | np.generic) or np.ma.isMaskedArray(tensor):
            kind = type(tensor).__name__
            raise TypeError(f"tensor {name!r} must be an array, tensor or Quantized, not a {kind}")
        array = np.asarray(tensor)
        return cls(name, array.shape, native_order(array.dtype), lambda: array)

    @property
    def model_shape(self) -> tuple[int, ...]:
        """The shape of the tensor in the model."""
        return self.shape if self.fold is None else self.fold.shape

    def decoded(self, dtype: np.dtype[Any] | None = None) -> "Entry":
        """A quantized tensor as the floats that the model would hold; any other as it is."""
        if not self.quantized:
            return self
        chosen = self.dtype if dtype is None else dtype

        def read() -> Any:
            stored = self.read()
            values = stored.astype(chosen) if self.scheme is None else stored.dequantize(chosen)
            return values if self.fold is None else self.fold.to_weight(values)

        return Entry(self.name, self.model_shape, chosen, read)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def buffer_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of a quantized tensor's byte buffers. An array has none."""
        return {} if self.scheme is None else buffer_shapes(self.scheme, self.shape, self.layout)

    @property
    def nbytes(self) -> int:
        """The bytes that the tensor takes when stored."""
        if self.encoding is not None:
            return self.encoding.nbytes
        if self.scheme is None:
            return self.size * self.dtype.itemsize
        return sum(map(math.prod, self.buffer_shapes.values()))

    @property
    def quantized(self) -> bool:
        """Whether it is stored under a scheme or another encoding."""
        return self.scheme is not None or self.encoding is not None

    @property
    def quantizable(self) -> bool:
        """Whether this is an array of floats of 16 bits or more."""
        return not self.quantized and self.dtype.name in FLOAT_DTYPES


@dataclass(frozen=True)
class Shard:
    """The tensors and the user's metadata of one file."""

    file_name: str
    entries: Sequence[Entry]
    metadata: Mapping[str, str] = field(default_factory=dict)
    left_out: Sequence[str] = ()  # What else the file holds that may be weights.
    other_parts: Sequence[Path] = ()  # The files that were read with it, as one.


@dataclass(frozen=True)
class Index:
    """What a shard index holds besides the map from tensors to files."""

    file_name: str
    metadata: Mapping[str, Any]


@dataclass(frozen=True)
class Model:
    """The tensors found at `path`, a file or a directory."""

    path: Path
    shards: Sequence[Shard]
    index: Index | None = None
    config: Mapping[str, Any] | None = None  # What config.json must hold, if not what it does.
    activations: Mapping[str, Scheme] = field(default_factory=dict)  # Of inputs, by layer.
    files: Sequence[Path] = ()  # Those that the tensors were read from.
    on_hub: Sequence[str] = ()  # The names of all files, if only some were downloaded.
    # If `path` is a file that stands for a directory: what makes each file but the config.
    companions: Mapping[str, Callable[[], bytes]] | None = None

    @property
    def is_directory(self) -> bool:
        """Whether it has a directory's files beside its weights."""
        return self.companions is not None or self.path.is_dir()

    @property
    def entries(self) -> list[Entry]:
        """The tensors of all shards."""
        return [entry for shard in self.shards for entry in shard.entries]


def are_equal(one: Entry, other: Entry) -> bool:
    """Whether two tensors hold the same values in the same form. It may read both."""
    if one.read is other.read:
        return True
    if (one.scheme, one.shape, one.dtype) != (other.scheme, other.shape, other.dtype):
        return False
    return bool(np.all(one.read() == other.read()))


def total_bytes(entries: Iterable[Entry]) -> int:
    """Return the bytes that `entries` take when stored."""
    return sum(entry.nbytes for entry in entries)


def total_values(entries: Iterable[Entry]) -> int:
    """Return the number of values that `entries` stand for."""
    return sum(entry.size for entry in entries)


def native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `dtype` in the byte order of this machine."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")

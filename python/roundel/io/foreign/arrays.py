"""The arrays of a foreign checkpoint, from which a reader takes the parts of each weight."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from roundel._arrays import Array
from roundel._scheme import Scheme
from roundel.io.entries import FLOAT_DTYPES, Entry, Model, Shard, Tensor, naming

Settings: TypeAlias = Mapping[str, Any]  # A quantization_config.

SCALE_DTYPES = ("float32", "bfloat16", "float16")
POWER_DTYPES = ("uint8", "float8_e8m0fnu")  # Both hold the bytes of e8m0.


class Arrays:
    """The entries of all shards, since the parts of one weight may lie in several."""

    def __init__(self, model: Model, config: Mapping[str, Any]) -> None:
        self._path, self._shards = model.path, model.shards
        self._entries = {entry.name: entry for entry in model.entries}
        self._files = {e.name: shard.file_name for shard in model.shards for e in shard.entries}
        self.config = config
        self.claimed: list[Entry] = []
        self.activations: dict[str, Scheme] = {}  # The schemes of inputs, by layer.
        # That of the floats that the weights stand for, where the configuration gives one.
        self.dtype = _stated_dtype(config) or _stated_dtype(config.get("text_config"))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def layers_with(self, suffix: str) -> list[str]:
        """List the layers that have an array of this name."""
        return self.stems_with(f".{suffix}")

    def stems_with(self, ending: str) -> list[str]:
        """List what comes before `ending` in each name that has it."""
        return [name.removesuffix(ending) for name in self._entries if name.endswith(ending)]

    def unclaimed(self) -> list[Entry]:
        """List the plain arrays that are left."""
        return [entry for entry in self._entries.values() if not entry.quantized]

    def take(
        self, name: str, dtypes: Collection[str] = (), shape: tuple[int, ...] | None = None
    ) -> Entry:
        """Remove an array, which must have one of `dtypes` and `shape`."""
        entry = self._entries.pop(name, None)
        if entry is None or entry.quantized:
            raise ValueError(f"the checkpoint lacks the array {name!r}")
        if dtypes and entry.dtype.name not in dtypes:
            raise ValueError(f"{name!r} is {entry.dtype}, but must be {' or '.join(dtypes)}")
        if shape is not None:
            check_shape(entry, shape)
        return entry

    def discard(self, name: str) -> None:
        """Remove an array that says nothing, if it is there."""
        self._entries.pop(name, None)

    def put(self, entry: Entry, beside: Entry) -> None:
        """Add a quantized weight to the shard that held `beside`."""
        if entry.name in self._entries:
            raise ValueError(f"{entry.name!r} is both plain and quantized")
        read = _named(f"{self._path}: tensor {entry.name!r}", entry.read)
        self._entries[entry.name] = replace(entry, read=read)
        self._files[entry.name] = self._files[beside.name]
        self.claimed.append(entry)

    def shards(self) -> list[Shard]:
        """Return the shards with what is now in them."""
        entries: dict[str, list[Entry]] = {shard.file_name: [] for shard in self._shards}
        for name in sorted(self._entries):
            entries[self._files[name]].append(self._entries[name])
        return [replace(shard, entries=entries[shard.file_name]) for shard in self._shards]


def check_shape(entry: Entry, shape: tuple[int, ...]) -> None:
    """Check the shape of an array, but for axes of one, on which writers differ."""
    if _squeezed(entry.shape) != _squeezed(shape):
        found = list(entry.shape)
        raise ValueError(f"{entry.name!r} has shape {found}, but must have {list(shape)}")


def matrix_shape(shape: object, name: str) -> tuple[int, int]:
    """Check a shape that a checkpoint gives for a weight."""
    match shape:
        case [int(rows), int(columns)] if min(rows, columns) > 0 and rows * columns < 2**62:
            return rows, columns
    raise ValueError(f"{name!r} gives the shape {shape!r:.60}, but only matrices are read")


def as_bytes(array: Array) -> Array:
    """View a dense array as flat bytes."""
    return array.reshape(-1).view(np.uint8)


def _stated_dtype(config: object) -> np.dtype[Any] | None:
    if not isinstance(config, Mapping):
        return None
    return FLOAT_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _named(subject: str, read: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def read_named() -> Tensor:
        with naming(subject):
            return read()

    return read_named

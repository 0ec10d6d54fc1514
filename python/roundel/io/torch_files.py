"""PyTorch's checkpoints, read with weights_only=True, which builds tensors and runs no code."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from roundel._arrays import as_array
from roundel.io import container, json_files
from roundel.io.entries import Entry, Shard, naming

if TYPE_CHECKING:
    from torch import Tensor

MAX_PICKLE_BYTES = 100_000_000
MAX_REPEATED_BYTES = 2**26

_OLDEST_TORCH = "2.10"  # Before it, a crafted file could get past weights_only.
_WRAPPERS = ("state_dict", "model_state_dict", "model")
_MOST_MAPPED_BYTES = 2**26
_ZIP = b"PK"


def is_checkpoint(archive: zipfile.ZipFile) -> bool:
    """Whether torch wrote an archive."""
    return any(name.endswith("/data.pkl") for name in archive.namelist())


def read(path: Path) -> Shard:
    """Describe the tensors of a checkpoint, in order of name."""
    # transformers looks for this metadata in the safetensors file that the shard may become.
    return Shard(path.name, _Checkpoint(path).describe(), {"format": "pt"})


class _Checkpoint:
    """Holds a file's tensors only while they are being read, so that memory stays bounded."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._identity = container.identify(file)
            is_archive = file.read(len(_ZIP)) == _ZIP
        self._sizes = _record_sizes(path) if is_archive else None
        self._tensors: dict[str, Tensor] = {}
        self._allowance = 0

    def describe(self) -> list[Entry]:
        entries = []
        for name, tensor in sorted(self._load().items()):
            with naming(f"tensor {name!r}"):
                dtype = _check(tensor, self._sizes)
            entries.append(Entry(name, tuple(tensor.shape), dtype, partial(self._read, name)))
        return entries

    def _read(self, name: str) -> NDArray[Any]:
        with naming(self._path):
            with self._path.open("rb") as file:
                if container.identify(file) != self._identity:
                    raise ValueError("changed while it was being read")
            if not (tensors := self._tensors):
                tensors = self._tensors = self._load()
                whole = sum(tensor.nbytes for tensor in tensors.values())
                self._allowance = whole if self._sizes is None else min(whole, _MOST_MAPPED_BYTES)
        array = np.array(as_array(tensors[name].detach(), name), order="C")
        self._allowance -= array.nbytes
        if self._allowance <= 0:  # The pages of a mapping stay resident until it is closed.
            self._tensors = {}
        return array

    def _load(self) -> dict[str, "Tensor"]:
        content = _unpack(self._path, mapped=self._sizes is not None)
        if isinstance(content, Mapping):
            inner = (content.get(key) for key in _WRAPPERS)
            content = next((each for each in inner if isinstance(each, Mapping)), content)
        tensors: dict[str, Tensor] = {}
        for keys, tensor in _walk(content, (), set()):
            name = ".".join(keys) if keys else self._path.stem
            if name in tensors:
                raise ValueError(f"holds two tensors named {name!r}")
            tensors[name] = tensor
        if not tensors:
            raise ValueError("holds no tensor")
        return tensors


def _record_sizes(path: Path) -> set[int] | None:
    """The sizes of an archive's members, or None if they are compressed and cannot be mapped."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise ValueError(f"truncated or damaged ({error})") from error
    for member in members:
        if member.filename.endswith(".pkl") and member.file_size > MAX_PICKLE_BYTES:
            raise ValueError(f"its list of tensors may take at most {MAX_PICKLE_BYTES:,} bytes")
        container.check_inflation(member, path)
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        return None
    return {member.file_size for member in members}


def _unpack(path: Path, *, mapped: bool) -> object:
    try:
        import torch
    except ImportError as error:
        raise ValueError("a PyTorch checkpoint needs torch: pip install torch") from error
    if torch.__version__ < _OLDEST_TORCH:
        raise ValueError(f"reading a checkpoint safely needs torch {_OLDEST_TORCH} or later")
    try:
        with warnings.catch_warnings(action="ignore"):  # About pickle protocols and old classes.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # An unpickler raises whatever the damage leads it to.
        if isinstance(error, OSError) and error.filename is not None:
            raise
        raise ValueError(_explain(str(error) or type(error).__name__)) from error


def _explain(message: str) -> str:
    """torch's own words advise turning the protection off."""
    advice = "which Roundel never loads; save the state_dict alone"
    if found := re.search(r"GLOBAL (\S+)", message):
        return f"holds a pickled {found[1]:.100}, {advice}"
    if "TorchScript" in message:
        return f"holds a TorchScript program, {advice}"
    if "not in the zipfile format" in message:
        return (
            "is damaged, or is a bare pickle as torch wrote before 1.6, which this torch cannot "
            "read safely and Roundel never loads otherwise; convert it under torch 2.13"
        )
    reason = message.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    if reason.startswith("Unsupported operand"):
        return f"is damaged, or is a pickle that torch.save's defaults do not give, {advice}"
    if "weights_only" in reason:
        return "truncated, damaged, or not a checkpoint of tensors"
    return f"truncated, damaged, or not a checkpoint of tensors ({reason:.200})"


def _walk(
    value: object, keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], "Tensor"]]:
    from torch import Tensor

    if isinstance(value, Tensor):
        yield keys, value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        if len(keys) >= json_files.MAX_DEPTH:
            raise ValueError(f"a checkpoint may nest at most {json_files.MAX_DEPTH} levels deep")
        seen.add(id(value))  # A pickle's containers may hold each other.
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(item, (*keys, str(key)), seen)


def _check(tensor: "Tensor", sizes: set[int] | None) -> np.dtype[Any]:
    """Return the dtype of a tensor that can be read."""
    import torch

    if tensor.is_meta:
        raise ValueError("it was saved from the meta device, with no values")
    dense = tensor.layout == torch.strided and not tensor.is_nested
    if not dense or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise ValueError("it is sparse, nested or of a subclass, but must be a plain tensor")
    dtype = container.DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"it has dtype {tensor.dtype}, which safetensors lacks")
    container.check_shape(tuple(tensor.shape), dtype)
    stored = tensor.untyped_storage().nbytes()
    # torch maps as many bytes as the pickle asks for, even if they run into the next member.
    if sizes is not None and stored not in sizes:
        raise ValueError(f"damaged: no member of the archive has its {stored:,} bytes")
    if tensor.numel() * dtype.itemsize > max(stored, MAX_REPEATED_BYTES):
        raise ValueError(
            f"it repeats {stored:,} bytes to fill shape {list(tensor.shape)}; such a view may "
            f"take at most {MAX_REPEATED_BYTES:,} bytes"
        )
    return dtype

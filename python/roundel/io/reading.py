"""Opening a local file or directory of any supported kind as a `Model`."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from roundel.io import directory
from roundel.io.entries import Model, Shard, naming
from roundel.io.foreign import readers
from roundel.io.formats import container, gguf, native, npy, pytorch
from roundel.io.placeholders import first_bytes

_INT8_MODEL = b"\x89RDLI8\r\n"
_ZIP = b"PK\x03\x04"
NPY = b"\x93NUMPY"


def open_path(path: Path) -> Model:
    """Read and check the headers of a model, and none of its data."""
    if path.is_dir():
        model = _open_directory(path)
        return readers.decode(replace(model, files=[path / s.file_name for s in model.shards]))
    (shard,) = open_files([path])
    return Model(path, [shard], files=[path, *shard.other_parts])


def open_files(paths: Sequence[Path]) -> list[Shard]:
    """Describe the tensors of the files of one model."""
    return _gather(paths[0].parent, [_open_file(path) for path in paths])


def _gather(folder: Path, shards: Sequence[Shard]) -> list[Shard]:
    owners: dict[str, str] = {}
    for shard in shards:
        for entry in shard.entries:
            if entry.name in owners:
                raise ValueError(
                    f"{folder}: tensor {entry.name!r} is in both {owners[entry.name]} and "
                    f"{shard.file_name}"
                )
            owners[entry.name] = shard.file_name
    # Other formats have metadata and an order of their own.
    return native.gather(folder, shards) if any(map(native.describes, shards)) else list(shards)


def is_int8_model(path: Path) -> bool:
    """Whether `path` is a file that begins as a saved int8 graph does."""
    with naming(path):
        return path.is_file() and first_bytes(path).startswith(_INT8_MODEL)


def _open_file(path: Path) -> Shard:
    with naming(path):
        return _choose_reader(first_bytes(path), path.suffix.lower())(path)


def _choose_reader(start: bytes, suffix: str) -> Callable[[Path], Shard]:
    if start.startswith(_INT8_MODEL):
        raise ValueError("is an int8 model, which is for 'roundel run' and Int8Model.load")
    if start.startswith(gguf.MAGIC):
        return gguf.read
    if start.startswith(NPY):
        return npy.read_npy
    if suffix in directory.PICKLE_SUFFIXES and start[8:9] != b"{":
        return pytorch.read
    if start.startswith(_ZIP) or suffix == ".npz":
        return npy.read_npz
    return npy.read_npy if suffix == ".npy" else container.read


def _open_directory(path: Path) -> Model:
    names = directory.list_files(path)
    with naming(path):
        index_name = directory.find_index(names)
        weights = [] if index_name else directory.find_weights(names)
    if index_name is None:
        return Model(path, open_files([path / name for name in weights]))

    index, weight_map = directory.read_index(path / index_name)
    weights = sorted(set(weight_map.values()))
    for name in weights:
        if not os.path.lexists(path / name):
            cause = f"{os.strerror(errno.ENOENT)}, though {index_name} lists it"
            raise FileNotFoundError(errno.ENOENT, cause, str(path / name))
    shards = [_open_file(path / name) for name in weights]
    with naming(path / index_name):
        _check_index(weight_map, shards)
    return Model(path, _gather(path, shards), index)


def _check_index(weight_map: Mapping[str, str], shards: Sequence[Shard]) -> None:
    stored = {shard.file_name: {entry.name for entry in shard.entries} for shard in shards}
    for tensor, name in weight_map.items():
        if tensor not in stored[name]:
            raise ValueError(f"lists tensor {tensor!r} in {name}, which lacks it")

"""Writing a `Model` as one safetensors or GGUF file, or as a model directory."""

import io
import json
import shutil
from pathlib import Path
from typing import BinaryIO

from roundel.io import atomic, directory, gguf_files, native
from roundel.io.entries import Index, Model, total_bytes

_OTHER_FORMATS = (".npy", ".npz", ".onnx", *directory.PICKLE_SUFFIXES)


def names_file(path: Path) -> bool:
    """Whether an output path asks for a single file, whatever the model came from."""
    return path.suffix.lower() in (directory.WEIGHTS_SUFFIX, gguf_files.SUFFIX, *_OTHER_FORMATS)


def write_model(model: Model, path: Path, *, replace: bool) -> None:
    """Write a directory if the model came from one and `path` allows, and else one file."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"{path}: the output is safetensors, so its name cannot end {path.suffix}")
    if path.exists() and any(map(path.samefile, _sources(model))):
        raise ValueError(f"{path} is the input; choose another output")
    if gguf_files.is_named(path):
        with atomic.new_file(path, replace=replace) as file:
            gguf_files.write(file, model)
    elif model.path.is_dir() and not names_file(path):
        _write_directory(model, path, replace)
    else:
        with atomic.new_file(path, replace=replace) as file:
            native.write(file, model.entries, _merged_metadata(model))


def _sources(model: Model) -> list[Path]:
    shards = model.shards if model.path.is_dir() else []
    return [model.path, *(model.path / shard.file_name for shard in shards)]


def _merged_metadata(model: Model) -> dict[str, str]:
    merged: dict[str, str] = {}
    for shard in model.shards:
        for key, value in shard.metadata.items():
            if merged.setdefault(key, value) != value:
                raise ValueError(
                    f"the shards disagree on metadata {key!r}, so one file cannot keep it; "
                    "write a directory"
                )
    return merged


def _write_directory(model: Model, path: Path, replace: bool) -> None:
    native.slots(model.entries)  # Names must not clash between shards either.
    companions = directory.find_companions(directory.list_files(model.path))

    def is_superseded(name: str) -> bool:
        weights = name.endswith((directory.WEIGHTS_SUFFIX, directory.INDEX_SUFFIX))
        return name in companions or (weights and "/" not in name)

    with atomic.new_directory(path, replace=replace, is_superseded=is_superseded) as staged:
        for name in companions:
            (staged / name).parent.mkdir(exist_ok=True)
            with _open_companion(model, name) as source, atomic.durable_file(staged / name) as to:
                shutil.copyfileobj(source, to)
        for shard in model.shards:
            with atomic.durable_file(staged / shard.file_name) as file:
                native.write(file, shard.entries, shard.metadata)
        if model.index is not None:
            with atomic.durable_file(staged / model.index.file_name) as file:
                file.write(_encode_index(model, model.index))


def _open_companion(model: Model, name: str) -> BinaryIO:
    if name == directory.CONFIG and model.config is not None:
        return io.BytesIO((json.dumps(model.config, indent=2) + "\n").encode())
    return (model.path / name).open("rb")


def _encode_index(model: Model, index: Index) -> bytes:
    total_size = total_bytes(model.entries)
    content = {
        "metadata": {**index.metadata, "total_size": total_size},
        "weight_map": {
            name: shard.file_name for shard in model.shards for name in native.slots(shard.entries)
        },
    }
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()

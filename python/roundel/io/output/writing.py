"""Writing a `Model` as one safetensors or GGUF file, or as a model directory."""

import hashlib
import io
import json
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from roundel import _core
from roundel.io import companions, directory
from roundel.io.entries import Index, Model, Shard, total_bytes
from roundel.io.formats import gguf, native
from roundel.io.output import atomic, replacing, resuming
from roundel.io.output.ranks import RankLostError, Ranks

_OTHER_FORMATS = (".npy", ".npz", ".onnx", *directory.PICKLE_SUFFIXES)
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def names_file(path: Path) -> bool:
    """Whether an output path asks for a single file, whatever the model came from."""
    return path.suffix.lower() in (directory.WEIGHTS_SUFFIX, gguf.SUFFIX, *_OTHER_FORMATS)


@dataclass(frozen=True)
class Output:
    """Where a model goes. `recipe` is plain data: all but the source that decides the bytes."""

    path: Path
    replace: bool
    recipe: object


def write_model(model: Model, output: Output, ranks: Ranks, skip: Callable[[Shard], None]) -> int:
    """Write a directory if the model came from one and the path allows, and else one file.

    The ranks share out the shards, and `skip` hears of each that is not this one's to make.
    Returns the number that an earlier run had finished.
    """
    path, folder = output.path, resuming.folder_of(output.path)
    as_directory = _is_directory(model, path)
    stamps = _stamps(model)
    # Machines may see one file with different numbers and times, so the leader's view counts.
    origins = ranks.meet(resuming.digest([_core.version(), output.recipe, stamps]))
    files = [resuming.path_of(folder, origins[0], shard.file_name) for shard in model.shards]
    samples = [_sample(source) for source in _sources(model)] if ranks.size > 1 else []
    job = resuming.digest([_core.version(), output.recipe, path.name, samples])
    if len(set(ranks.meet(job))) > 1:
        _refuse(ranks, "every rank must have the same version of Roundel, options, model and OUT")

    # Merging parts into one file takes twice the disk space, so one rank alone writes it directly.
    shared = len(files) > 1 and not gguf.is_named(path)
    by_parts = as_directory or (shared and (ranks.size > 1 or folder.exists()))
    resumed = 0
    with ExitStack() as stack:
        if ranks.leads:
            check(model, output)
            if by_parts or folder.exists():
                stack.enter_context(resuming.claiming(path, files))
        if by_parts:
            with atomic.blaming(path):
                resumed = _write_parts(model.shards, files, ranks, skip)
        if ranks.leads and as_directory:
            _write_directory(model, output, files)
        elif ranks.leads:
            _write_file(_from_parts(model, files) if by_parts else model, output)
    # No rank may report success before the output exists. After that, the leader can lose one.
    with suppress(*[RankLostError] * ranks.leads):
        ranks.meet()
    return resumed


def _refuse(ranks: Ranks, reason: str) -> None:
    with ranks.leader_first():
        raise ValueError(reason)


def _is_directory(model: Model, path: Path) -> bool:
    return model.is_directory and not names_file(path)


def size_of(model: Model, path: Path) -> int:
    """The bytes of all that `write_model` would write in safetensors. Reads no tensor."""
    if not _is_directory(model, path):
        return native.size_of(model.entries, _merged_metadata(model))
    total = sum(native.size_of(shard.entries, shard.metadata) for shard in model.shards)
    for name in _companions(model):
        with _open_companion(model, name) as file:
            total += file.seek(0, io.SEEK_END)
    return total + (0 if model.index is None else len(_encode_index(model, model.index)))


def check(model: Model, output: Output) -> None:
    """Refuse an output that may not be written."""
    path, as_directory = output.path, _is_directory(model, output.path)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"{path}: the output is safetensors, so its name cannot end {path.suffix}")
    if as_directory:
        names = [_saved_name(shard) for shard in model.shards]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"{model.path}: two shards would both be saved as {twice[0]}")
        if len(names) > 1 and directory.USUAL_WEIGHTS in names:
            raise ValueError(
                f"{model.path}: a shard would be saved as {directory.USUAL_WEIGHTS}, and so hide "
                "the other shards; rename it, and change its name in the index"
            )
        _check_directory(model, output)
    else:
        inputs = [model.path, *_sources(model)]
        replacing.check_file(path, replacing.is_weights, force=output.replace, inputs=inputs)
    if not gguf.is_named(path):
        native.slots(model.entries)  # Names must not clash between shards either.
        if not as_directory:
            _merged_metadata(model)


def _write_parts(
    shards: Sequence[Shard], files: Sequence[Path], ranks: Ranks, skip: Callable[[Shard], None]
) -> int:
    ranks.meet()
    missing = [at for at, file in enumerate(files) if not resuming.is_finished(file)]
    if len(set(ranks.meet(resuming.digest([files[0].parent.is_dir(), missing])))) > 1:
        _refuse(ranks, "OUT must be one place, on a file system that every rank shares")
    mine = [missing[at] for at in ranks.share([total_bytes(shards[at].entries) for at in missing])]
    for at in set(range(len(shards))) - set(mine):
        skip(shards[at])
    for at in mine:
        try:
            with atomic.new_file(files[at], replace=True) as file:
                native.write(file, shards[at].entries, shards[at].metadata, by_command=True)
        except OSError as error:
            if ranks.leads or files[at].parent.is_dir():
                raise
            raise RankLostError from error  # The leader has given up, and tidied.
    ranks.meet()
    return len(shards) - len(missing)


def _from_parts(model: Model, files: Sequence[Path]) -> Model:
    shards = [
        replace(shard, entries=native.read(file).entries)
        for shard, file in zip(model.shards, files, strict=True)
    ]
    return replace(model, shards=shards)


def _write_file(model: Model, output: Output) -> None:
    with atomic.new_file(output.path, replace=output.replace) as file:
        if gguf.is_named(output.path):
            gguf.write(file, model)
        else:
            native.write(file, model.entries, _merged_metadata(model), by_command=True)


def _sources(model: Model) -> list[Path]:
    """The files that the tensors, and how they are packed, are read from."""
    config = model.path / directory.CONFIG
    return [*model.files, *([config] if config.is_file() else [])]


def _stamps(model: Model) -> list[tuple[object, ...]]:
    """Each source's name, and all that a write to it changes.

    A copy can keep the time of modification, but nothing can set the time of change.
    """
    statuses = [(path.name, path.stat()) for path in _sources(model)]
    return [(name, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses]


def _sample(path: Path) -> tuple[str, int, str]:
    """What all copies of a file share. Two revisions of a model differ in nothing but bytes."""
    size, found = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for at in range(_SAMPLES):
            file.seek(max(size - _SAMPLE_BYTES, 0) * at // (_SAMPLES - 1))
            found.update(file.read(_SAMPLE_BYTES))
    return path.name, size, found.hexdigest()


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


def left_out(model: Model, path: Path) -> list[str]:
    """The names of all that the model's source has, and the output at `path` lacks."""
    names = [name for shard in model.shards for name in shard.left_out]
    if not gguf.is_named(path):
        names += gguf.arrays_of(model)
    return [*dict.fromkeys(names), *(_files_left_out(model, path) if model.path.is_dir() else ())]


def _files_left_out(model: Model, path: Path) -> list[str]:
    taken = {file.name for file in model.files} | {model.index.file_name if model.index else ""}
    if not names_file(path):
        taken.update(_companions(model))
    elif gguf.is_named(path):
        taken.update(filter(companions.is_in_gguf, _companions(model)))
    if path.parent.samefile(model.path):
        taken |= {path.name, f"{path.name}/"}
    names = set(model.on_hub or directory.list_files(model.path)) - taken
    return sorted(name for name in names if not name.startswith(".") and "/." not in name)


def _companions(model: Model) -> list[str]:
    if model.companions is not None:
        return [directory.CONFIG, *model.companions]
    return companions.find(directory.list_files(model.path), model.path.joinpath)


def _check_directory(model: Model, output: Output) -> None:
    copied = _companions(model)
    replacing.check_directory(
        output.path,
        force=output.replace,
        inputs=[model.path, *model.files, *map(model.path.joinpath, copied)],
        names=[*copied, *map(_saved_name, model.shards)],
    )


def _write_directory(model: Model, output: Output, files: Sequence[Path]) -> None:
    check = partial(_check_directory, model, output)
    with atomic.new_directory(output.path, check=check, within=files[0].parent) as staged:
        for name in _companions(model):
            (staged / name).parent.mkdir(exist_ok=True)
            with _open_companion(model, name) as source, atomic.durable_file(staged / name) as to:
                shutil.copyfileobj(source, to)
        if model.index is not None:
            with atomic.durable_file(staged / _saved_name(model.index)) as file:
                file.write(_encode_index(model, model.index))
        for shard, part in zip(model.shards, files, strict=True):
            resuming.publish(part, staged / _saved_name(shard))


def _saved_name(source: Shard | Index) -> str:
    """A PyTorch checkpoint's file becomes the safetensors file that transformers looks for."""
    if source.file_name == directory.TORCH_INDEX:
        return directory.USUAL_INDEX
    if not source.file_name.endswith(directory.PICKLE_SUFFIXES):
        return source.file_name
    stem = source.file_name.removeprefix("pytorch_").removesuffix(".bin")
    return stem + directory.WEIGHTS_SUFFIX


def _open_companion(model: Model, name: str) -> BinaryIO:
    if name == directory.CONFIG and model.config is not None:
        return io.BytesIO((json.dumps(model.config, indent=2) + "\n").encode())
    if model.companions is not None:
        return io.BytesIO(model.companions[name]())
    return (model.path / name).open("rb")


def _encode_index(model: Model, index: Index) -> bytes:
    total_size = total_bytes(model.entries)
    content = {
        "metadata": {**index.metadata, "total_size": total_size},
        "weight_map": {
            name: _saved_name(shard)
            for shard in model.shards
            for name in native.slots(shard.entries)
        },
    }
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()

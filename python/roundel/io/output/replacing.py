"""What a command may replace: under --force, an earlier output of its own, and never its input."""

import os
import struct
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from roundel.io import directory, reading
from roundel.io.formats import checksums, container, gguf, native, notes
from roundel.io.output import atomic
from roundel.io.output.atomic import OccupiedError
from roundel.io.placeholders import first_bytes

SIGNATURE = "Written by Roundel"  # Of a plot and of an .npz file.
# An .npy file has no room for a signature, so its header is padded to a length that NumPy's is not.
NPY_DATA_OFFSET = 832
NPY_START = reading.NPY + struct.pack("<BBH", 1, 0, NPY_DATA_OFFSET - 10) + b"{'descr': '<f4'"

_MOST_PLOT_BYTES = 2**24


Recognizer = Callable[[Path], bool]


@contextmanager
def new_file(
    path: Path, is_ours: Recognizer, *, force: bool, inputs: Iterable[Path] = ()
) -> Iterator[BinaryIO]:
    """Yield an empty file that becomes `path` if the block succeeds."""
    check_file(path, is_ours, force=force, inputs=inputs)
    with atomic.new_file(path, replace=force) as file:
        yield file


def check_file(path: Path, is_ours: Recognizer, *, force: bool, inputs: Iterable[Path]) -> None:
    """Refuse a `path` that `new_file` would. An input may be a model's directory."""
    inputs = list(inputs)
    _check_not_input([path], inputs)
    atomic.check_file(path, replace=True)
    if not path.exists():
        _check_hides_nothing(path, inputs)
    elif not _is_earlier_output(path, is_ours):
        raise OccupiedError(
            f"{path} is not known as an output of this command, so it is never replaced; choose "
            "another output, or delete it"
        )
    atomic.check_file(path, force)


def check_directory(
    path: Path, *, force: bool, inputs: Iterable[Path], names: Collection[str]
) -> None:
    """Refuse to put the files `names` in place of anything but one model that we wrote."""
    inputs, files = list(inputs), []
    _check_not_input([path], inputs)
    atomic.check_directory(path, replace=True)
    if path.exists():
        weights = set(_weights_in(path))
        is_ours = bool(weights) and all(
            name.endswith(directory.INDEX_SUFFIX) or _is_earlier_output(path / name, is_weights)
            for name in weights
        )
        # With no index, several files may be as many models.
        is_one = len(weights) == 1 or any(name.endswith(directory.INDEX_SUFFIX) for name in weights)
        replaced = {*names, *(weights if is_one else ())} if is_ours else set()
        for file in (each for each in path.rglob("*") if each.is_symlink() or not each.is_dir()):
            if (name := file.relative_to(path).as_posix()) not in replaced:
                raise OccupiedError(
                    f"{path} holds {name}, which would be lost; choose another directory"
                )
            atomic.check_unprotected(file)
            files.append(file)
    _check_not_input(files, inputs)
    atomic.check_directory(path, force)


def _check_not_input(paths: Iterable[Path], inputs: Iterable[Path]) -> None:
    def place(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    read = {place(source): source for source in inputs if source.exists()}
    for path in paths:
        if path.exists() and (source := read.get(place(path))):
            alias = "" if source == path else f" {source}"
            raise OccupiedError(f"{path} is the input{alias}; choose another output")


def _check_hides_nothing(path: Path, inputs: Iterable[Path]) -> None:
    """A directory is read by the names in it, so one more file can change the model."""
    folder = path.parent
    is_input = any(source.is_dir() and source.samefile(folder) for source in inputs)
    if not (is_input or path.name == directory.USUAL_WEIGHTS):
        return
    before = _weights_in(folder)
    is_model = is_input or any(name in directory.USUAL_FILES for name in before)
    if is_model and _weights_in(folder, path.name) != before:
        raise OccupiedError(
            f"{path} would hide or join the weights of the model in {folder.resolve()}; choose an "
            "output outside that directory"
        )


def _weights_in(folder: Path, *added: str) -> list[str]:
    """The index, if there is one, and the weight files. None if the folder is no model."""
    names = [*os.listdir(folder), *added]
    try:
        if index := directory.find_index(names):
            return [index, *sorted(set(directory.read_index(folder / index)[1].values()))]
        return directory.find_weights(names)
    except ValueError:
        return []


def _is_earlier_output(path: Path, is_ours: Recognizer) -> bool:
    try:
        return path.is_file() and (not path.stat().st_size or is_ours(path))  # mktemp's is empty.
    except (ValueError, zipfile.BadZipFile):
        return False


def is_weights(path: Path) -> bool:
    """Whether `quantize` or `dequantize` wrote a file."""
    if first_bytes(path).startswith(gguf.MAGIC):
        return gguf.is_by_command(path)
    metadata = container.read_header(path).metadata
    if checksums.KEY in metadata:
        return checksums.Checksums.of(metadata).by_command
    # Before there were checksums: packed tensors, and not from save_model.
    return native.TENSORS_KEY in metadata and notes.NOTES_KEY not in metadata


def is_plot(path: Path) -> bool:
    """Whether `compare` or `eval` drew a file."""
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(_MOST_PLOT_BYTES)


def is_results(path: Path) -> bool:
    """Whether `run` wrote a file."""
    if (start := first_bytes(path)).startswith(reading.NPY):
        return start.startswith(NPY_START)
    with zipfile.ZipFile(path) as archive:
        return archive.comment == SIGNATURE.encode()

"""Reading and writing tensors in files. docs/reference/files.md describes the stored form."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from roundel.io.entries import Entry, Tensor
from roundel.io.formats import native
from roundel.io.llama_cpp.imatrix import load_importance, save_importance
from roundel.io.output import atomic
from roundel.io.reading import open_path

if TYPE_CHECKING:
    from roundel import _interop

__all__ = ["load", "load_importance", "save", "save_importance"]


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, "Tensor | _interop.Tensor"],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write arrays and `Quantized` tensors to one safetensors file.

    Equal contents give equal bytes. The file is written under a temporary name and then renamed,
    so an older file at `path` stays whole unless the new one is complete.

    Args:
        path: The file to create or replace.
        tensors: NumPy arrays, torch tensors and `Quantized` tensors by name.
        metadata: Text to keep in the file's header. Keys that begin `roundel.` are reserved.

    Raises:
        TypeError: A name, tensor or metadata item is of the wrong type.
        ValueError: A name is taken or reserved, or safetensors cannot hold a dtype.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must map text to text, not be a {type(metadata).__name__}")
    entries = [Entry.holding(name, tensor) for name, tensor in tensors.items()]
    with atomic.new_file(Path(path), replace=True) as file:
        native.write(file, entries, metadata or {})


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Read every tensor of a safetensors, GGUF, PyTorch or NumPy file, or of a model directory.

    Tensors that were saved quantized come back as `Quantized`, and the rest as NumPy arrays that
    own their memory. No code in a file is run, and nothing is downloaded.

    Raises:
        OSError: The path cannot be read.
        ValueError: The file is damaged, inconsistent or of a newer format version.
    """
    return {entry.name: entry.read() for entry in open_path(Path(path)).entries}

"""The tensors that an ONNX model keeps in other files.

The onnx package refuses links, of which the hub's cache is made. So a location is judged by its
text alone, as a shard's is.
"""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx

from roundel.io.entries import naming
from roundel.io.placeholders import first_bytes


def load(model: onnx.ModelProto, folder: Path) -> None:
    """Move the data of every tensor into the model."""
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = _read({pair.key: pair.value for pair in tensor.external_data}, folder)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner)


def _read(place: dict[str, str], folder: Path) -> bytes:
    location = place.get("location", "")
    parts = PureWindowsPath(location)  # Which knows both kinds of slash.
    if parts.anchor or ".." in parts.parts or not parts.parts:
        raise ValueError(f"{location!r:.200} is not a file inside the model's directory")
    path = folder.joinpath(*parts.parts)
    with naming(location):
        try:
            first_bytes(path)
        except OSError as error:
            raise ValueError(error.strerror) from error
        size, start = path.stat().st_size, int(place.get("offset", 0))
        length = int(place.get("length", size - start))
        if min(start, length) < 0 or start + length > size:
            raise ValueError(f"truncated: it has no {length:,} bytes from {start:,} on")
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

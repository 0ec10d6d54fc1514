"""How Roundel keeps quantized tensors in a safetensors file: byte arrays plus a description."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from roundel._fold import Fold
from roundel._quantized import Quantized, buffer_shapes
from roundel._scheme import Scheme
from roundel._storage import check_stored_layout
from roundel.io.entries import FLOAT_DTYPES, Entry, Shard, naming
from roundel.io.formats import checksums, container
from roundel.io.formats.container import Slot

# Version 2 added folds, and parts in other shards. A file states the lowest version that holds it.
FORMAT_VERSION = 2

_RESERVED_PREFIX = "roundel."
_VERSION_KEY = "roundel.version"
TENSORS_KEY = "roundel.tensors"
_FIELD_TYPES = {"scheme": str, "shape": list, "dtype": str, "layout": str}
_FOLD_FIELDS = {"transposed", "model_shape", "summed"}
_BYTE = np.dtype(np.uint8)


def slots(entries: Iterable[Entry]) -> dict[str, Slot]:
    """Return the arrays that store `entries`, by name. Raise ValueError if two names clash."""
    entries = list(entries)
    names = {entry.name for entry in entries}
    result = {}
    for entry in entries:
        if entry.scheme is None:
            result[entry.name] = Slot(entry.dtype, entry.shape)
        for buffer, shape in entry.buffer_shapes.items():
            name = part_name(entry.name, buffer)
            if name in names:
                raise ValueError(
                    f"tensor {name!r} has the name that quantized {entry.name!r} needs for its "
                    f"{buffer}"
                )
            result[name] = Slot(_BYTE, shape)
    return result


def write(
    file: BinaryIO,
    entries: Sequence[Entry],
    metadata: Mapping[str, str],
    *,
    by_command: bool = False,
) -> None:
    """Read `entries` one at a time into an empty file."""
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must map text to text, not {key!r} to {value!r}")
        # Metadata that is passed on from another file has that file's checksums, which give way.
        if key.startswith(_RESERVED_PREFIX) and key != checksums.KEY:
            raise ValueError(f"metadata key {key!r} begins {_RESERVED_PREFIX!r}, which is reserved")
    described = {**metadata, **describe(entries)}
    writer = container.Writer(file, slots(entries), described, by_command=by_command)
    for entry in entries:
        _put(writer, entry)
    writer.finish()


def size_of(entries: Sequence[Entry], metadata: Mapping[str, str]) -> int:
    """The bytes that the `roundel` command would write."""
    described = {**metadata, **describe(entries)}
    writer = container.Writer(io.BytesIO(), slots(entries), described, by_command=True)
    return writer.size


def part_name(name: str, buffer: str) -> str:
    """The name of the array that holds one buffer of a quantized tensor."""
    return f"{name}.{buffer}"


def describe(entries: Iterable[Entry], *, scattered: bool = False) -> dict[str, str]:
    """The metadata of `entries`. If `scattered`, it is for every shard, wherever the parts lie."""
    described = {
        entry.name: {
            "scheme": entry.scheme.expansion,
            "shape": entry.shape,
            "dtype": entry.dtype.name,
            "layout": entry.layout,
            **_fold_fields(entry.fold),
        }
        for entry in entries
        if entry.scheme is not None
    }
    if not described:
        return {}
    is_newer = scattered or any("summed" in fields for fields in described.values())
    text = json.dumps(described, sort_keys=True, separators=(",", ":"))
    return {_VERSION_KEY: str(FORMAT_VERSION if is_newer else 1), TENSORS_KEY: text}


def _fold_fields(fold: Fold | None) -> dict[str, object]:
    if fold is None:
        return {}
    if len(fold.shape) == 2:
        return {"transposed": True}
    return {"model_shape": fold.shape, "summed": fold.summed}


def _put(writer: container.Writer, entry: Entry) -> None:
    tensor = entry.read()
    if entry.scheme is None:
        writer.put(entry.name, tensor)
    else:
        for buffer, array in tensor._buffers.items():
            writer.put(part_name(entry.name, buffer), array)


def read(path: Path) -> Shard:
    """Describe the tensors of any safetensors file, and check all of Roundel's metadata in it."""
    return gather(path.parent, [container.read(path)])[0]


def describes(shard: Shard) -> bool:
    """Whether a file has metadata of Roundel's."""
    return any(key.startswith(_RESERVED_PREFIX) for key in shard.metadata)


def gather(folder: Path, shards: Sequence[Shard]) -> list[Shard]:
    """Make one entry of the arrays of each quantized tensor, in the shard that has its codes."""
    arrays = {entry.name: entry for shard in shards for entry in shard.entries}
    packed: dict[str, Entry] = {}
    # save_pretrained gives every shard the same text, which is read once.
    stating = {tuple(map(s.metadata.get, (_VERSION_KEY, TENSORS_KEY))): s for s in shards}
    for shard in stating.values():
        with naming(folder / shard.file_name):
            for name, fields in _descriptions(shard.metadata).items():
                with naming(f"inconsistent metadata for tensor {name!r}"):
                    _check_fields(fields)
                    entry = _claim(name, Scheme(fields["scheme"]), fields, arrays)
                packed[part_name(name, "codes")] = entry
    for entry in packed.values():
        if entry.name in arrays:
            where = folder if len(shards) > 1 else folder / shards[0].file_name
            raise ValueError(
                f"{where}: inconsistent metadata: {entry.name!r} is both plain and quantized"
            )
    kept = arrays | packed

    def gathered(shard: Shard) -> Shard:
        entries = [kept[entry.name] for entry in shard.entries if entry.name in kept]
        metadata = {k: v for k, v in shard.metadata.items() if not k.startswith(_RESERVED_PREFIX)}
        return replace(shard, entries=sorted(entries, key=lambda e: e.name), metadata=metadata)

    return [gathered(shard) for shard in shards]


def _descriptions(metadata: Mapping[str, str]) -> dict[str, Any]:
    if _VERSION_KEY not in metadata and TENSORS_KEY not in metadata:
        return {}
    version = metadata.get(_VERSION_KEY, "")
    if not (version.isdecimal() and len(version) < 10 and int(version) > 0):
        raise ValueError(f"inconsistent metadata: {_VERSION_KEY} is {version!r}, not a version")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"format version {version} is newer than version {FORMAT_VERSION}, the last that this "
            "Roundel reads; upgrade Roundel"
        )
    try:
        described = json.loads(metadata.get(TENSORS_KEY, ""))
    except (ValueError, RecursionError):
        described = None
    if not isinstance(described, dict):
        raise ValueError(f"inconsistent metadata: {TENSORS_KEY} must be a JSON object")
    return described


def _check_fields(fields: Any) -> None:
    if not isinstance(fields, dict) or fields.keys() - _FOLD_FIELDS != _FIELD_TYPES.keys():
        raise ValueError(f"its description must have the fields {', '.join(_FIELD_TYPES)}")
    for key, kind in _FIELD_TYPES.items():
        if not isinstance(fields[key], kind):
            raise ValueError(f"{key} must be a {kind.__name__}, not {fields[key]!r}")
    if not all(type(size) is int and 0 <= size < 2**63 for size in fields["shape"]):
        raise ValueError(f"shape {fields['shape']} must hold integers from 0 to 2^63 - 1")
    if fields["dtype"] not in FLOAT_DTYPES:
        raise ValueError(f"dtype {fields['dtype']!r} must be one of {', '.join(FLOAT_DTYPES)}")


def _read_fold(fields: Mapping[str, Any], shape: tuple[int, ...]) -> Fold | None:
    if not fields.keys() & _FOLD_FIELDS:
        return None
    if "transposed" in fields:
        if fields["transposed"] is not True or len(shape) != 2:
            raise ValueError("transposed must be true, and is only for a matrix")
        return Fold.transposing(shape)
    sizes, summed = fields.get("model_shape"), fields.get("summed")
    if (
        isinstance(sizes, list)
        and isinstance(summed, list)
        and 2 < len(sizes) <= container.MAX_RANK
        and all(type(number) is int and number >= 0 for number in sizes + summed)
        and summed == sorted(set(summed) & set(range(len(sizes))))
        and (fold := Fold(tuple(sizes), tuple(summed))).matrix == shape
    ):
        return fold
    raise ValueError(
        f"model_shape {sizes!r:.60} and summed {summed!r:.60} must fold into {list(shape)}"
    )


def _claim(name: str, scheme: Scheme, fields: Mapping[str, Any], arrays: dict[str, Entry]) -> Entry:
    """Take the parts of a quantized tensor out of `arrays`, and make one entry of them."""
    shape, dtype, layout = tuple(fields["shape"]), FLOAT_DTYPES[fields["dtype"]], fields["layout"]
    container.check_shape(shape, dtype)
    check_stored_layout(layout)
    parts = {}
    for buffer, expected in buffer_shapes(scheme, shape, layout).items():
        part = arrays.pop(part_name(name, buffer), None)
        if part is None:
            raise ValueError(f"the file lacks {part_name(name, buffer)!r}")
        if (part.dtype, part.shape) != (_BYTE, expected):
            raise ValueError(
                f"{part.name!r} is {part.dtype} {list(part.shape)}, but shape {list(shape)} under "
                f"{scheme} needs uint8 {list(expected)}"
            )
        parts[buffer] = part
    assemble = partial(Quantized._from_buffers, scheme, shape, dtype, layout)

    def read_parts() -> Quantized:
        return assemble({buffer: part.read() for buffer, part in parts.items()})

    return Entry(name, shape, dtype, read_parts, scheme, layout, _read_fold(fields, shape))

"""GGUF files. The gguf package decodes the types that have no scheme.

Its writer encodes each value anew and needs a path of its own, so a new file is written here: the
bytes of the metadata, then the tensors one by one.
"""

import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundel._quantized import Quantized, buffer_shapes
from roundel._scheme import Scheme
from roundel.io.entries import FLOAT_DTYPES, Encoding, Entry, Model, Shard, naming
from roundel.io.formats import checksums, container, extents
from roundel.io.formats.checksums import Checksums
from roundel.io.formats.gguf_types import PLAIN_TYPES, block_types, type_of
from roundel.io.placeholders import first_bytes

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_ARRAY_TEXT = "[array of "
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)
# Parts of the names of matrices that llama.cpp needs in float: it uses them outside matmuls, or
# to route between experts.
_FLOAT_ONLY = (
    *("_norm.", "ffn_gate_inp", "position_embd", "pos_embd", "token_types", "rel_pos"),
    *("attn_rel_b", "conv", "patch_embd", "altup", "laurel", "per_layer_model_proj"),
    *("time_mix_first", "time_mix_lerp", "time_mix_decay"),
    *(f"time_mix_{letter}{digit}" for letter in "wvag" for digit in "012"),
)


@dataclass(frozen=True)
class _Stored:
    """Where a tensor's bytes are, and the name of their ggml type."""

    extent: extents.Extent
    kind: str
    size: int

    def read(self) -> NDArray[np.uint8]:
        return self.extent.read((self.size,), np.dtype(np.uint8))


@dataclass(frozen=True, kw_only=True)
class File(Shard):
    """A GGUF file's tensors, with the metadata that a rewritten file copies from it."""

    pairs: Mapping[str, bytes]
    alignment: int
    sums: Checksums

    def values(self, prefix: str) -> dict[str, Any]:
        """The metadata whose keys begin with `prefix`, by the rest of each key."""
        from roundel.io.formats.gguf_values import decode

        pairs = ((key, pair) for key, pair in self.pairs.items() if key.startswith(prefix))
        return {key.removeprefix(prefix): decode(pair) for key, pair in pairs}


def require_package() -> None:
    """Name what is missing, before an import would fail."""
    if find_spec("gguf") is None:
        raise ValueError("GGUF files need the gguf package: pip install 'roundel[gguf]'")


def is_named(path: Path) -> bool:
    """Whether an output path asks for a GGUF file."""
    return path.suffix.lower() == SUFFIX


def is_by_command(path: Path) -> bool:
    """Whether the `roundel` command wrote a file."""
    file = _read_part(path)
    return file.sums.by_command and _SPLIT_KEYS[1] not in file.metadata


def read(path: Path) -> Shard:
    """Describe the tensors of a GGUF file, and its metadata as text. A part stands for them all."""
    given = _read_part(path)
    if (count := _count_parts(given)) < 2:
        return _unsplit(given)  # A merged file keeps the keys.
    if not (named := _PART.fullmatch(path.name)):
        raise ValueError(
            f"is one of {count:,} parts, which must lie side by side as NAME-00001-of-"
            f"{count:05}.gguf and so on"
        )
    paths: list[Path] = []
    parts: list[File] = []
    for at in range(count):
        paths.append(path.with_name(f"{named[1]}-{at + 1:05}-of-{count:05}{named[2]}"))
        with naming(paths[-1].name):
            first_bytes(paths[-1])
            parts.append(part := _read_part(paths[-1], parts[0].sums if parts else None))
            expected = str(at), str(count), given.metadata.get(_SPLIT_KEYS[2])
            if tuple(map(part.metadata.get, _SPLIT_KEYS)) != expected:
                raise ValueError(f"is not part {at + 1} of the same model")
    entries = [entry for part in parts for entry in part.entries]
    distinct, stated = len({entry.name for entry in entries}), expected[2]
    if distinct != len(entries) or stated not in (None, str(distinct)):
        raise ValueError(f"its parts hold {distinct:,} different tensors, but must hold {stated}")
    others = [each for each in paths if each != path]
    return replace(_unsplit(parts[0]), entries=entries, other_parts=others)


def _unsplit(file: File) -> File:
    return replace(
        file,
        metadata={key: text for key, text in file.metadata.items() if key not in _SPLIT_KEYS},
        pairs={key: data for key, data in file.pairs.items() if key not in _SPLIT_KEYS},
    )


def _count_parts(file: File) -> int:
    text = file.metadata.get(_SPLIT_KEYS[1], "1")
    if not (text.isdecimal() and len(text) <= 5):
        raise ValueError(f"damaged: {_SPLIT_KEYS[1]} is {text!r:.30}, not a number of files")
    return int(text)


def _read_part(path: Path, sums: Checksums | None = None) -> File:
    """Only the first part of a split file has the metadata, and so the `sums`."""
    require_package()
    from roundel.io.formats import gguf_header

    with path.open("rb") as file:
        identity, header = extents.identify(file), gguf_header.read(file)
    pairs = {key: field.stored for key, field in header.fields.items()}
    metadata = {
        key: f"{_ARRAY_TEXT}{field.length:,}]" if field.value is None else str(field.value)
        for key, field in header.fields.items()
    }
    # llama.cpp's tools copy all metadata. Those that make new values then add keys of their own.
    last = next((key for key in reversed(metadata) if key not in _SPLIT_KEYS), None)
    sums = sums or Checksums.of(metadata if last == checksums.KEY else {})
    metadata.pop(checksums.KEY, None)
    pairs.pop(checksums.KEY, None)
    entries = []
    for name, info in header.tensors.items():
        extent = extents.Extent(path, identity, name, info.offset, sums.crc32.get(name))
        with naming(f"tensor {name!r}"):
            entry = _describe(name, info.shape, _Stored(extent, info.kind, info.nbytes))
            container.check_shape(info.shape, entry.dtype)
        entries.append(entry)
    return File(path.name, entries, metadata, pairs=pairs, alignment=header.alignment, sums=sums)


def _describe(name: str, shape: tuple[int, ...], place: _Stored) -> Entry:
    if place.kind in PLAIN_TYPES:
        dtype = container.DTYPES[PLAIN_TYPES[place.kind].form]
        return Entry(name, shape, dtype, lambda: place.read().view(dtype).reshape(shape))
    dtype = FLOAT_DTYPES["float32"]
    if place.kind not in block_types():
        encoding = Encoding(place.kind, place.size, place.read)
        return Entry(name, shape, dtype, partial(_decode, name, shape, place), encoding=encoding)
    scheme = Scheme(block_types()[place.kind].form)

    def read_blocks() -> Quantized:
        codes = place.read().reshape(buffer_shapes(scheme, shape, "gguf")["codes"])
        return Quantized._from_buffers(scheme, shape, dtype, "gguf", {"codes": codes})

    return Entry(name, shape, dtype, read_blocks, scheme, "gguf")


def _decode(name: str, shape: tuple[int, ...], place: _Stored) -> NDArray[Any]:
    import gguf

    if not place.size:
        return np.empty(shape, np.float32)
    try:
        with np.errstate(all="ignore"):  # A scale may be any bits.
            values = gguf.dequantize(place.read(), gguf.GGMLQuantizationType[place.kind])
        return values.reshape(shape)
    except NotImplementedError as error:
        raise ValueError(
            f"{place.extent.path}: tensor {name!r} has type {place.kind}, which the gguf package "
            "cannot decode"
        ) from error


def packable(entry: Entry) -> bool:
    """Whether llama.cpp takes a tensor of this name and rank in other types than its own."""
    return (
        sum(size > 1 for size in entry.shape) >= 2
        and entry.name.endswith("weight")
        and not any(part in entry.name for part in _FLOAT_ONLY)
    )


def is_file(model: Model) -> bool:
    """Whether a model is as it lies in a GGUF file, or is ready to be written to one."""
    return len(model.shards) == 1 and isinstance(model.shards[0], File)


def source_of(model: Model) -> File:
    """The file whose metadata a GGUF output takes."""
    if len(model.shards) != 1 or not isinstance(shard := model.shards[0], File):
        raise ValueError(
            f"{model.path} is not a GGUF file, so it lacks the metadata for a GGUF output; "
            "roundel convert and roundel quantize make one from a model's directory"
        )
    return shard


def new_file(entries: Sequence[Entry], values: Mapping[str, Any]) -> File:
    """With metadata in the types that `gguf_values.encode` takes."""
    require_package()
    import gguf

    from roundel.io.formats import gguf_values

    pairs = {key: gguf_values.encode(key, value) for key, value in values.items()}
    alignment = gguf.GGUF_DEFAULT_ALIGNMENT
    return File(f"model{SUFFIX}", entries, pairs=pairs, alignment=alignment, sums=Checksums())


def size_of(model: Model) -> int:
    """The bytes that `write` will write. No tensor is read."""
    source = source_of(model)
    entries = list(map(as_stored, source.entries))
    sizes = [
        sum(map(len, _header(source, entries, _blank(entries, True)))),
        *(entry.nbytes for entry in entries),
    ]
    return sum(size + -size % source.alignment for size in sizes)


def write(file: BinaryIO, model: Model, *, by_command: bool = True) -> None:
    """Write a model whose one shard is a `File`, with that file's metadata."""
    source = source_of(model)
    entries = list(map(as_stored, source.entries))
    sums = _blank(entries, by_command)

    def put(data: NDArray[np.uint8]) -> int:
        found = extents.write(file, data)
        file.write(bytes(-data.size % source.alignment))
        return found

    def put_header() -> None:
        file.seek(0)
        put(np.frombuffer(b"".join(_header(source, entries, sums)), np.uint8))

    put_header()
    for entry in entries:
        data = _bytes_of(entry) if entry.encoding is None else entry.encoding.read()
        if data.size != entry.nbytes:
            raise ValueError(
                f"tensor {entry.name!r} has {data.size:,} bytes, but must have {entry.nbytes:,}"
            )
        sums.crc32[entry.name] = put(data)
    put_header()


def _blank(entries: Sequence[Entry], by_command: bool) -> Checksums:
    return Checksums({entry.name: 0 for entry in entries}, by_command)


def _header(source: File, entries: Sequence[Entry], sums: Checksums) -> list[bytes]:
    import gguf

    from roundel.io.formats.gguf_values import encode, string

    kinds = [_kind_of(entry) for entry in entries]
    added = {**_describing(entries, kinds), checksums.KEY: sums.as_text()}
    pairs = {**source.pairs, **{key: encode(key, value) for key, value in added.items()}}
    parts = [MAGIC + struct.pack("<IQQ", gguf.GGUF_VERSION, len(entries), len(pairs))]
    parts += pairs.values()
    offset = 0
    for entry, kind in zip(entries, kinds, strict=True):
        rank, code = len(entry.shape), gguf.GGMLQuantizationType[kind]
        record = struct.pack(f"<I{rank}QIQ", rank, *reversed(entry.shape), code, offset)
        parts.append(string(entry.name) + record)
        offset += entry.nbytes + -entry.nbytes % source.alignment
    return parts


def arrays_of(model: Model) -> list[str]:
    """The keys of the arrays in the metadata, such as the tokenizer's, which only GGUF holds."""
    texts = [shard.metadata for shard in model.shards if isinstance(shard, File)]
    return [key for each in texts for key, text in each.items() if text.startswith(_ARRAY_TEXT)]


def as_stored(entry: Entry) -> Entry:
    """With its blocks in GGUF's layout, or as an array if its scheme is a plain float."""
    if entry.scheme is None or entry.layout == "gguf":
        return entry
    if plain := PLAIN_TYPES.get(type_of(entry.scheme)):
        dtype = FLOAT_DTYPES[plain.form]
        return Entry(entry.name, entry.shape, dtype, lambda: _on_host(entry).dequantize(dtype))
    return replace(entry, layout="gguf", read=lambda: _on_host(entry).to_layout("gguf"))


def _on_host(entry: Entry) -> Quantized:
    """One that came from a tensor would give tensors."""
    packed = entry.read()
    form = packed.scheme, packed.shape, packed._dtype, packed.layout
    return Quantized._from_buffers(*form, packed._buffers)


def _kind_of(entry: Entry) -> str:
    if entry.scheme is not None:
        return type_of(entry.scheme)
    if entry.encoding is not None:
        return entry.encoding.name
    return next(kind for kind, row in PLAIN_TYPES.items() if row.form == entry.dtype.name)


def _bytes_of(entry: Entry) -> NDArray[np.uint8]:
    tensor = entry.read()
    array = tensor._buffers["codes"] if isinstance(tensor, Quantized) else tensor
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _describing(entries: Sequence[Entry], kinds: Sequence[str]) -> dict[str, int]:
    """The file's type is that of most of its matrices, counting blocks alone if there are any."""
    import gguf

    typed = [(kind, len(entry.shape) > 1) for entry, kind in zip(entries, kinds, strict=True)]
    blocks = [kind for kind, _ in typed if kind not in PLAIN_TYPES]
    counted = blocks or [kind for kind, is_matrix in typed if is_matrix] or kinds
    numbers = {"general.quantization_version": gguf.GGML_QUANT_VERSION} if blocks else {}
    file_types = {kind: row.file_type for kind, row in (PLAIN_TYPES | block_types()).items()}
    if file_type := file_types.get(max([*file_types, *counted], key=Counter(counted).__getitem__)):
        numbers["general.file_type"] = int(gguf.LlamaFileType[file_type])
    return numbers

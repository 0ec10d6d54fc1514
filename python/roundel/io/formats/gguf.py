"""GGUF files. The gguf package decodes the types that have no scheme.

Its writer encodes each value anew and needs a path of its own, so a new file is written here: the
bytes of the old metadata, then the tensors one by one.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundel._quantized import Quantized, buffer_shapes
from roundel._scheme import Scheme
from roundel._text import abridged
from roundel.io.entries import FLOAT_DTYPES, Encoding, Entry, Model, Shard, naming
from roundel.io.formats import checksums, container, extents
from roundel.io.formats.checksums import Checksums
from roundel.io.placeholders import first_bytes

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_ARRAY_TEXT = "[array of "
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)


class _Type(NamedTuple):
    """What a ggml type is read as, and the `general.file_type` of a file that is mostly of it."""

    form: str  # A scheme for a type with blocks, and else a dtype.
    file_type: str | None = None


@cache
def _block_types() -> dict[str, _Type]:
    """The presets that the library's table of block layouts names."""
    names = [name for name in Scheme.names() if Scheme(name)._fields.gguf_type == name]
    file_types = {"mxfp4": "MOSTLY_MXFP4_MOE"}
    return {
        name.upper(): _Type(name, file_types.get(name, f"MOSTLY_{name.upper()}")) for name in names
    }


# A type that is neither here nor a block type is decoded by the gguf package, and copied as it is.
_PLAIN_TYPES = {
    "F32": _Type("float32", "ALL_F32"),
    "F16": _Type("float16", "MOSTLY_F16"),
    "BF16": _Type("bfloat16", "MOSTLY_BF16"),
    "F64": _Type("float64"),
    **{f"I{bits}": _Type(f"int{bits}") for bits in (8, 16, 32, 64)},
}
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
class _File(Shard):
    """A GGUF file's tensors, with the metadata that a rewritten file copies from it."""

    pairs: Mapping[str, bytes]
    alignment: int
    sums: Checksums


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
    parts: list[_File] = []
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


def _unsplit(file: _File) -> _File:
    return replace(
        file,
        metadata={key: text for key, text in file.metadata.items() if key not in _SPLIT_KEYS},
        pairs={key: data for key, data in file.pairs.items() if key not in _SPLIT_KEYS},
    )


def _count_parts(file: _File) -> int:
    text = file.metadata.get(_SPLIT_KEYS[1], "1")
    if not (text.isdecimal() and len(text) <= 5):
        raise ValueError(f"damaged: {_SPLIT_KEYS[1]} is {text!r:.30}, not a number of files")
    return int(text)


def _read_part(path: Path, sums: Checksums | None = None) -> _File:
    """Only the first part of a split file has the metadata, and so the `sums`."""
    if find_spec("gguf") is None:
        raise ValueError("GGUF files need the gguf package: pip install 'roundel[gguf]'")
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
    return _File(path.name, entries, metadata, pairs=pairs, alignment=header.alignment, sums=sums)


def _describe(name: str, shape: tuple[int, ...], place: _Stored) -> Entry:
    if place.kind in _PLAIN_TYPES:
        dtype = container.DTYPES[_PLAIN_TYPES[place.kind].form]
        return Entry(name, shape, dtype, lambda: place.read().view(dtype).reshape(shape))
    dtype = FLOAT_DTYPES["float32"]
    if place.kind not in _block_types():
        encoding = Encoding(place.kind, place.size, place.read)
        return Entry(name, shape, dtype, partial(_decode, name, shape, place), encoding=encoding)
    scheme = Scheme(_block_types()[place.kind].form)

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


def _block_type(scheme: Scheme) -> str:
    """Name the ggml type whose blocks decode as those of `scheme` do."""
    if scheme._fields.gguf_type is None:
        *others, last = (row.form for row in _block_types().values())
        choices = f"{', '.join(others)} or {last}"
        raise ValueError(f"a GGUF file cannot hold {abridged(scheme)}; use {choices}")
    return scheme._fields.gguf_type.upper()


def _block_size(kind: str) -> int:
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]


def packable(model: Model, chosen: Sequence[Entry], scheme: Scheme) -> list[Entry]:
    """Those of `chosen` that llama.cpp takes in blocks."""
    source_of(model)
    block = _block_size(_block_type(scheme))
    result = [
        entry
        for entry in chosen
        if sum(size > 1 for size in entry.shape) >= 2
        and entry.shape[-1] % block == 0
        and entry.name.endswith("weight")
        and not any(part in entry.name for part in _FLOAT_ONLY)
    ]
    if not result:
        is_packed = any(entry.quantized for entry in model.entries)
        advice = "; it is quantized already, so run roundel dequantize first" if is_packed else ""
        raise ValueError(
            f"{model.path}: no chosen tensor is a float weight matrix that llama.cpp takes in "
            f"blocks, with rows of a multiple of {block} values{advice}"
        )
    return result


def source_of(model: Model) -> _File:
    """The file whose metadata a GGUF output takes."""
    if len(model.shards) != 1 or not isinstance(shard := model.shards[0], _File):
        raise ValueError(
            f"{model.path} is not a GGUF file, so it lacks the metadata for a GGUF output"
        )
    return shard


def write(file: BinaryIO, model: Model) -> None:
    """Write a model that was read from a GGUF file, with that file's metadata."""
    import gguf

    source = source_of(model)
    entries = source.entries
    kinds = [_type_of(entry) for entry in entries]
    pairs = {**source.pairs, **_describing_pairs(entries, kinds)}
    records = []
    offset = 0
    for entry, kind in zip(entries, kinds, strict=True):
        rank, code = len(entry.shape), gguf.GGMLQuantizationType[kind]
        record = struct.pack(f"<I{rank}QIQ", rank, *reversed(entry.shape), code, offset)
        records.append(_string(entry.name) + record)
        offset += entry.nbytes + -entry.nbytes % source.alignment

    sums = Checksums({entry.name: 0 for entry in entries}, by_command=True)

    def put(data: NDArray[np.uint8]) -> int:
        crc32 = extents.write(file, data)
        file.write(bytes(-data.size % source.alignment))
        return crc32

    def put_header() -> None:
        start = MAGIC + struct.pack("<IQQ", gguf.GGUF_VERSION, len(entries), len(pairs) + 1)
        text = struct.pack("<I", gguf.GGUFValueType.STRING) + _string(sums.as_text())
        header = [start, *pairs.values(), _string(checksums.KEY), text, *records]
        file.seek(0)
        put(np.frombuffer(b"".join(header), np.uint8))

    put_header()
    for entry in entries:
        data = _bytes_of(entry) if entry.encoding is None else entry.encoding.read()
        sums.crc32[entry.name] = put(data)
    put_header()


def arrays_of(model: Model) -> list[str]:
    """The keys of the arrays in the metadata, such as the tokenizer's, which only GGUF holds."""
    texts = [shard.metadata for shard in model.shards if isinstance(shard, _File)]
    return [key for each in texts for key, text in each.items() if text.startswith(_ARRAY_TEXT)]


def _type_of(entry: Entry) -> str:
    if entry.scheme is not None:
        return _block_type(entry.scheme)
    if entry.encoding is not None:
        return entry.encoding.name
    return next(kind for kind, row in _PLAIN_TYPES.items() if row.form == entry.dtype.name)


def _bytes_of(entry: Entry) -> NDArray[np.uint8]:
    tensor = entry.read()
    if isinstance(tensor, Quantized):
        tensor = (tensor if tensor.layout == "gguf" else tensor.to_layout("gguf")).data
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _describing_pairs(entries: Sequence[Entry], kinds: Sequence[str]) -> dict[str, bytes]:
    """The file's type is that of most of its tensors, counting blocks alone if there are any."""
    import gguf

    counted = [
        (entry, kind)
        for entry, kind in zip(entries, kinds, strict=True)
        if kind not in _PLAIN_TYPES
    ]
    numbers = {"general.quantization_version": gguf.GGML_QUANT_VERSION} if counted else {}
    file_types = {kind: row.file_type for kind, row in (_PLAIN_TYPES | _block_types()).items()}
    values = dict.fromkeys(file_types, 0)
    for entry, kind in counted or zip(entries, kinds, strict=True):
        values[kind] = values.get(kind, 0) + bool(entry.size)
    if file_type := file_types.get(max(values, key=values.__getitem__)):
        numbers["general.file_type"] = gguf.LlamaFileType[file_type]
    return {
        key: _string(key) + struct.pack("<II", gguf.GGUFValueType.UINT32, number)
        for key, number in numbers.items()
    }


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data

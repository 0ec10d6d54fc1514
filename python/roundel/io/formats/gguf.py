"""GGUF files. The gguf package parses the header and decodes the types that have no scheme.

Its writer encodes each value anew and needs a path of its own, so a new file is written here: the
bytes of the old metadata, then the tensors one by one.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundel._quantized import Quantized, buffer_shapes
from roundel._scheme import Scheme
from roundel._text import abridged
from roundel.io.entries import FLOAT_DTYPES, Encoding, Entry, Model, Shard, naming
from roundel.io.formats import checksums, container, extents
from roundel.io.formats.checksums import Checksums
from roundel.io.placeholders import first_bytes

if TYPE_CHECKING:
    import gguf

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_BLOCK = 32
_ARRAY_TEXT = "[array of "
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)
_SCHEMES = {"Q8_0": "q8_0", "Q4_0": "q4_0", "MXFP4": "mxfp4"}
_DTYPES: dict[str, np.dtype[Any]] = {
    "F64": FLOAT_DTYPES["float64"],
    "F32": FLOAT_DTYPES["float32"],
    "F16": FLOAT_DTYPES["float16"],
    "BF16": FLOAT_DTYPES["bfloat16"],
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}
_FILE_TYPES = {
    "F32": "ALL_F32",
    "F16": "MOSTLY_F16",
    "BF16": "MOSTLY_BF16",
    "Q8_0": "MOSTLY_Q8_0",
    "Q4_0": "MOSTLY_Q4_0",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}
# Parts of the names of matrices that llama.cpp adds, convolves or routes with, in float alone.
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
    """What a new file takes from this one."""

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
    with path.open("rb") as file:
        identity = extents.identify(file)
    reader = _parse(path)
    fields = list(reader.fields.values())[3:]  # The package lists the version and two counts first.
    pairs = {field.name: _bytes_of_pair(reader, field) for field in fields}
    metadata = {field.name: _as_text(field) for field in fields}
    # llama.cpp's tools copy all metadata. Those that make new values then add keys of their own.
    last = next((key for key in reversed(metadata) if key not in _SPLIT_KEYS), None)
    sums = sums or Checksums.of(metadata if last == checksums.KEY else {})
    metadata.pop(checksums.KEY, None)
    pairs.pop(checksums.KEY, None)
    entries = []
    for tensor in reader.tensors:
        kind = tensor.tensor_type.name
        crc32 = sums.crc32.get(tensor.name)
        extent = extents.Extent(path, identity, tensor.name, tensor.data_offset, crc32)
        place = _Stored(extent, kind, int(tensor.n_bytes))
        shape = tuple(reversed(tensor.shape.tolist()))
        with naming(f"tensor {tensor.name!r}"):
            entries.append(entry := _describe(tensor.name, shape, place))
            container.check_shape(shape, entry.dtype)
    alignment = int(reader.alignment)
    return _File(path.name, entries, metadata, pairs=pairs, alignment=alignment, sums=sums)


def _parse(path: Path) -> "gguf.GGUFReader":
    try:
        import gguf  # noqa: F401
    except ImportError as error:
        raise ValueError("GGUF files need the gguf package: pip install 'roundel[gguf]'") from error
    from roundel.io.formats import gguf_header

    try:
        with np.errstate(over="raise"):
            return gguf_header.Reader(path)
    except gguf_header.LimitError:
        raise
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"truncated, damaged or too new for the gguf package ({error})") from error


def _bytes_of_pair(reader: "gguf.GGUFReader", field: "gguf.ReaderField") -> bytes:
    end = field.offset + sum(part.nbytes for part in field.parts)
    return reader.data[field.offset : end].tobytes()


def _as_text(field: "gguf.ReaderField") -> str:
    kind = field.types[0].name
    if kind == "ARRAY":
        return f"{_ARRAY_TEXT}{int(field.parts[4][0]):,}]"
    value = field.parts[-1]
    return value.tobytes().decode(errors="replace") if kind == "STRING" else str(value[0])


def _describe(name: str, shape: tuple[int, ...], place: _Stored) -> Entry:
    if place.kind in _DTYPES:
        dtype = _DTYPES[place.kind]
        return Entry(name, shape, dtype, lambda: place.read().view(dtype).reshape(shape))
    dtype = FLOAT_DTYPES["float32"]
    if place.kind not in _SCHEMES:
        encoding = Encoding(place.kind, place.size, place.read)
        return Entry(name, shape, dtype, partial(_decode, name, shape, place), encoding=encoding)
    scheme = Scheme(_SCHEMES[place.kind])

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
    try:
        buffer_shapes(scheme, (_BLOCK,), "gguf")
    except ValueError as error:
        raise ValueError(
            f"a GGUF file cannot hold {abridged(scheme)}; use q8_0, q4_0 or mxfp4"
        ) from error
    return "MXFP4" if scheme.kind == "float" else f"Q{scheme.bits}_0"


def packable(model: Model, chosen: Sequence[Entry], scheme: Scheme) -> list[Entry]:
    """Those of `chosen` that llama.cpp takes in blocks."""
    source_of(model)
    _block_type(scheme)
    result = [
        entry
        for entry in chosen
        if sum(size > 1 for size in entry.shape) >= 2
        and entry.shape[-1] % _BLOCK == 0
        and entry.name.endswith("weight")
        and not any(part in entry.name for part in _FLOAT_ONLY)
    ]
    if not result:
        raise ValueError(
            f"{model.path}: no chosen tensor is a float weight matrix that llama.cpp takes in "
            f"blocks, with rows of a multiple of {_BLOCK} values"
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
    return next(kind for kind, dtype in _DTYPES.items() if dtype == entry.dtype)


def _bytes_of(entry: Entry) -> NDArray[np.uint8]:
    tensor = entry.read()
    if isinstance(tensor, Quantized):
        tensor = (tensor if tensor.layout == "gguf" else tensor.to_layout("gguf")).data
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _describing_pairs(entries: Sequence[Entry], kinds: Sequence[str]) -> dict[str, bytes]:
    """The file's type is that of most of its tensors, counting blocks alone if there are any."""
    import gguf

    counted = [
        (entry, kind) for entry, kind in zip(entries, kinds, strict=True) if kind not in _DTYPES
    ]
    numbers = {"general.quantization_version": gguf.GGML_QUANT_VERSION} if counted else {}
    values = dict.fromkeys(_FILE_TYPES, 0)
    for entry, kind in counted or zip(entries, kinds, strict=True):
        values[kind] = values.get(kind, 0) + bool(entry.size)
    if file_type := _FILE_TYPES.get(max(values, key=values.__getitem__)):
        numbers["general.file_type"] = gguf.LlamaFileType[file_type]
    return {
        key: _string(key) + struct.pack("<II", gguf.GGUFValueType.UINT32, number)
        for key, number in numbers.items()
    }


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data

"""GGUF files. The gguf package parses the header and decodes the types that have no scheme.

Its writer encodes each value anew and needs a path of its own, so a new file is written here: the
bytes of the old metadata, then the tensors one by one.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundel._quantized import Quantized, buffer_shapes
from roundel._scheme import Scheme
from roundel._text import abridged
from roundel.io import container
from roundel.io.entries import FLOAT_DTYPES, Encoding, Entry, Model, Shard, naming

if TYPE_CHECKING:
    import gguf

MAGIC = b"GGUF"
SUFFIX = ".gguf"

_BLOCK = 32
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

    path: Path
    identity: tuple[int, ...]
    kind: str
    offset: int
    size: int

    def read(self) -> NDArray[np.uint8]:
        slot = container.Slot(np.dtype(np.uint8), (self.size,))
        return container.read_array(self.path, self.identity, self.offset, slot)


@dataclass(frozen=True, kw_only=True)
class _File(Shard):
    """What a new file takes from this one."""

    pairs: Mapping[str, bytes]
    alignment: int


def is_named(path: Path) -> bool:
    """Whether an output path asks for a GGUF file."""
    return path.suffix.lower() == SUFFIX


def read(path: Path) -> Shard:
    """Describe the tensors of a GGUF file, and its metadata as text."""
    with path.open("rb") as file:
        identity = container.identify(file)
    reader = _parse(path)
    fields = list(reader.fields.values())[3:]  # The package lists the version and two counts first.
    pairs = {field.name: _bytes_of_pair(reader, field) for field in fields}
    entries = []
    for tensor in reader.tensors:
        kind = tensor.tensor_type.name
        place = _Stored(path, identity, kind, tensor.data_offset, int(tensor.n_bytes))
        shape = tuple(reversed(tensor.shape.tolist()))
        with naming(f"tensor {tensor.name!r}"):
            entries.append(entry := _describe(tensor.name, shape, place))
            container.check_shape(shape, entry.dtype)
    metadata = {field.name: _as_text(field) for field in fields}
    return _File(path.name, entries, metadata, pairs=pairs, alignment=int(reader.alignment))


def _parse(path: Path) -> "gguf.GGUFReader":
    try:
        import gguf  # noqa: F401
    except ImportError as error:
        raise ValueError("GGUF files need the gguf package: pip install 'roundel[gguf]'") from error
    from roundel.io import gguf_header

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
        return f"[array of {int(field.parts[4][0]):,}]"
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
            f"{place.path}: tensor {name!r} has type {place.kind}, which the gguf package cannot "
            "decode"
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
    _source(model)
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


def _source(model: Model) -> _File:
    if len(model.shards) != 1 or not isinstance(shard := model.shards[0], _File):
        raise ValueError(
            f"{model.path} is not a GGUF file, so it lacks the metadata for a GGUF output"
        )
    return shard


def write(file: BinaryIO, model: Model) -> None:
    """Write a model that was read from a GGUF file, with that file's metadata."""
    import gguf

    source = _source(model)
    entries = source.entries
    kinds = [_type_of(entry) for entry in entries]
    pairs = {**source.pairs, **_describing_pairs(entries, kinds)}
    header = [MAGIC, struct.pack("<IQQ", gguf.GGUF_VERSION, len(entries), len(pairs))]
    header += pairs.values()
    offset = 0
    for entry, kind in zip(entries, kinds, strict=True):
        rank, code = len(entry.shape), gguf.GGMLQuantizationType[kind]
        record = struct.pack(f"<I{rank}QIQ", rank, *reversed(entry.shape), code, offset)
        header.append(_string(entry.name) + record)
        offset += entry.nbytes + -entry.nbytes % source.alignment

    def put(data: NDArray[np.uint8]) -> None:
        file.write(data.data)
        file.write(bytes(-data.size % source.alignment))

    put(np.frombuffer(b"".join(header), np.uint8))
    for entry in entries:
        put(_bytes_of(entry) if entry.encoding is None else entry.encoding.read())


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

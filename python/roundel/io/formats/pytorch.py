"""PyTorch's checkpoints, read as data.

torch.load either runs what a file names, or refuses the whole file for a date or a Namespace that
lies beside the weights. It also holds or maps all tensors at once.
"""

import io
import math
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundel.io.entries import Entry, Shard, naming
from roundel.io.formats import container, extents, model_json, pickles
from roundel.io.formats.pickles import Persistent, Record
from roundel.io.formats.pytorch_tensors import Storage, View, describe, is_tensor

MAX_PICKLE_BYTES = 100_000_000

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_GENERATOR = "torch._C.Generator"  # Its state is a tensor, but no weight.
_ZIP = b"PK"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_COUNT_BYTES = 8
_ADVICE = "which Roundel never loads; save the state_dict alone"


def is_checkpoint(archive: zipfile.ZipFile) -> bool:
    """Whether torch wrote an archive."""
    return any(name.endswith("/data.pkl") for name in archive.namelist())


def read(path: Path) -> Shard:
    """Describe the tensors of a checkpoint, in order of name."""
    checkpoint = _Checkpoint(path)
    content, left_out = _choose(checkpoint.content)
    views: dict[str, View] = {}
    seen: set[int] = set()
    objects: list[str] = []
    for keys, record in _walk(content, (), set()):
        name = ".".join(keys) if keys else path.stem
        if not is_tensor(record):
            objects.append(record.kind)
            if record.kind != _GENERATOR and _holds_weights(record, seen):
                raise ValueError(f"holds a pickled {record.kind:.100}, {_ADVICE}")
            if record.kind.endswith(("multiarray._reconstruct", "numeric._frombuffer")):
                left_out.append(name)
        elif name in views:
            raise ValueError(f"holds two tensors named {name!r}")
        else:
            with naming(f"tensor {name!r}"):
                views[name] = describe(record)
                checkpoint.claim(views[name].storage)
    if not views:
        instead = f", but a pickled {objects[0]:.100}, which Roundel never loads" if objects else ""
        raise ValueError(f"holds no tensor{instead}")
    entries = [
        Entry(
            name, view.shape, view.dtype, partial(view.array, partial(checkpoint.read, name, view))
        )
        for name, view in sorted(views.items())
    ]
    # transformers looks for this metadata in the safetensors file that the shard may become.
    return Shard(path.name, entries, {"format": "pt"}, left_out)


def _choose(content: object) -> tuple[object, list[str]]:
    """The model's part of a training checkpoint, and the keys of the other parts with tensors."""
    parts = _items(content) or {}
    named = (key for key in _WRAPPERS if _items(parts.get(key)))
    # "model" may also be the key of a model's settings.
    wrapper = next((key for key in named if _holds_weights(parts[key], {id(content)})), None)
    if wrapper is None:
        return content, []
    seen = {id(content), id(parts)}
    others = [_text(k) for k, part in parts.items() if k != wrapper and _holds_weights(part, seen)]
    return parts[wrapper], others


def _items(value: object) -> Mapping[Any, Any] | None:
    """What a dictionary of any class holds, or a namespace."""
    match value:
        case dict():
            return value
        case Record(state=dict(state)) if value.kind in _NAMESPACES:
            return state
        case Record(items=items) if items:
            return items
        case Record(kind="collections.OrderedDict", arguments=[list(pairs)]):  # From Python 2.
            named = (pair for pair in pairs if isinstance(pair, list | tuple) and len(pair) == 2)
            return {_text(key): item for key, item in named}
    return None


def _text(key: object) -> str:
    if isinstance(key, tuple):  # Its own text could be of any length.
        return str(tuple(each for each in key if isinstance(each, str | int | float)))
    return str(key) if isinstance(key, str | int | float | bytes | Record | None) else "?"


def _holds_weights(value: object, seen: set[int]) -> bool:
    records = pickles.records_in(value, seen)
    return any(is_tensor(each) or each.kind.startswith("roundel.") for each in records)


def _walk(
    value: object, keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Record]]:
    """The tensors and other objects in nested dictionaries and lists."""
    if isinstance(value, Record) and (is_tensor(value) or not (value.elements or _items(value))):
        yield keys, value
    elif isinstance(value, Record | dict | list | tuple) and id(value) not in seen:
        if len(keys) >= model_json.MAX_DEPTH:
            raise ValueError(f"a checkpoint may nest at most {model_json.MAX_DEPTH} levels deep")
        seen.add(id(value))  # A pickle's containers may hold each other.
        listed = value.elements if isinstance(value, Record) else value
        for key, item in (_items(value) or dict(enumerate(listed))).items():
            yield from _walk(item, (*keys, _text(key)), seen)


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError) as error:
        raise ValueError(f"truncated or damaged ({error})") from error


class _Checkpoint:
    """A file's pickle, and the places of its storages."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sizes: dict[str, int] = {}
        self._offsets: dict[str, int] = {}
        self._unchecked: dict[str, int] = {}  # The CRCs of members that are stored as they are.
        self._deflated: dict[str, zipfile.ZipInfo] = {}
        self._inflated: dict[str, bytes] = {}  # Those that several tensors share.
        self._users: Counter[str] = Counter()
        self._is_big_endian = False
        with path.open("rb") as file, _unzipping():
            self._identity = extents.identify(file)
            self._end = self._identity[1]
            is_archive = file.read(len(_ZIP)) == _ZIP
            self.content = self._open_archive(file) if is_archive else self._open_old(file)

    def _open_archive(self, file: BinaryIO) -> object:
        # The entries share the open archive, which closes when the last of them is dropped.
        self._archive = zipfile.ZipFile(self._path)
        for member in self._archive.infolist():
            name = member.filename.partition("/")[2]
            if not name.startswith("data/") and member.file_size > MAX_PICKLE_BYTES:
                raise ValueError(f"its list of tensors may take at most {MAX_PICKLE_BYTES:,} bytes")
            container.check_inflation(member, self._path)
            if not 0 <= member.header_offset < self._end:
                raise ValueError(f"damaged: {member.filename!r} lies outside the file")
            self._sizes[name] = member.file_size
            if member.compress_type != zipfile.ZIP_STORED:
                self._deflated[name] = member
                continue
            # zipfile cannot seek in a member, and insists on a CRC that torch may leave out.
            file.seek(member.header_offset)
            magic, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            self._offsets[name] = file.tell() + sum(lengths)
            if magic != b"PK\x03\x04" or self._offsets[name] + member.file_size > self._end:
                raise ValueError(f"damaged: {member.filename!r} is not where the archive says")
            if member.CRC:
                self._unchecked[name] = member.CRC
        if "constants.pkl" in self._sizes:
            raise ValueError(f"holds a TorchScript program, {_ADVICE}")
        if "data.pkl" not in self._sizes:
            raise ValueError("is an archive, but not a checkpoint: it has no data.pkl")
        self._is_big_endian = "byteorder" in self._sizes and self._member("byteorder") == b"big"
        return pickles.load(io.BytesIO(self._member("data.pkl")))

    def _member(self, name: str) -> bytes:
        if name not in self._deflated:
            return self._stored(name, name, 0, (self._sizes[name],), np.dtype(np.uint8)).tobytes()
        if len(data := self._archive.read(self._deflated[name])) != self._sizes[name]:
            raise ValueError(f"damaged: {name!r} is shorter than the archive says")
        return data

    def _stored(
        self, name: str, tensor: str, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        """Values from byte `start` of a member. The first read checks the whole member's CRC."""
        offset, crc32 = self._offsets[name], self._unchecked.get(name)
        whole = extents.Extent(self._path, self._identity, tensor, offset, crc32, "save it again")
        if math.prod(shape) * dtype.itemsize == self._sizes[name]:
            return whole.read(shape, dtype)
        if name in self._unchecked:
            whole.check(self._sizes[name])
            self._unchecked.pop(name, None)
        return replace(whole, offset=offset + start, crc32=None).read(shape, dtype)

    def _open_old(self, file: BinaryIO) -> object:
        """Before 1.6: five pickles, the last of keys, and then each key's length and values."""
        file.seek(0)
        stream = io.BytesIO(file.read(min(MAX_PICKLE_BYTES, self._end)))
        if pickles.load(stream) != _OLD_MAGIC:
            raise ValueError(f"is a pickle that torch.save did not write, {_ADVICE}")
        _, _, content, keys = (pickles.load(stream) for _ in range(4))
        references = (each for each in pickles.records_in(content, set()) if _is_storage(each))
        sizes = {storage.key: storage.nbytes for storage in map(Storage.of, references)}
        at = stream.tell()
        for key in keys if isinstance(keys, list) else ():
            if not (isinstance(key, str) and key in sizes):
                raise ValueError("damaged: it lists a storage that no tensor has")
            at += _OLD_COUNT_BYTES
            self._offsets[f"data/{key}"], self._sizes[f"data/{key}"] = at, sizes[key]
            at += sizes[key]
        if at > self._end:
            raise ValueError(f"truncated: it has {self._end:,} of its {at:,} bytes")
        return content

    def claim(self, storage: Storage) -> None:
        """Check that the file has a storage that one more tensor needs."""
        if self._sizes.get(name := f"data/{storage.key}") != storage.nbytes:
            raise ValueError(f"damaged: the file lacks the {storage.nbytes:,} bytes of its storage")
        self._users[name] += 1

    def read(self, tensor: str, view: View, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        """The values of `shape` that begin at byte `start` of a tensor's storage."""
        if (name := f"data/{view.storage.key}") in self._deflated:
            with naming(self._path), _unzipping():
                data = self._inflated.get(name) or self._member(name)
            if self._users[name] > 1:
                self._inflated[name] = data
            array: NDArray[Any] = np.ndarray(shape, view.dtype, data, start).copy()
        else:
            array = self._stored(name, tensor, start, shape, view.dtype)
        return array.byteswap(inplace=True) if self._is_big_endian else array


def _is_storage(record: Record) -> bool:
    match record:
        case Persistent(arguments=[("storage", *_)]):
            return True
    return False

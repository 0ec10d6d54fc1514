"""NumPy's .npy and .npz files, read with NumPy's own parser and never unpickled."""

import errno
import io
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from roundel.io.entries import Entry, Shard, naming, native_order
from roundel.io.formats import container, pytorch

MAX_HEADER_BYTES = 10_000  # NumPy's own limit.

_PREFIX_BYTES = 12
# What zipfile and NumPy raise on damaged input, besides ValueError.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    OverflowError,
    OSError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
)


def read_npy(path: Path) -> Shard:
    """Describe the one array of an .npy file, under the file's name less its suffix."""
    with _reporting_damage():
        entry = _describe(path, path.stem, lambda: path.open("rb"), path.stat().st_size)
    return Shard(path.name, [entry])


def read_npz(path: Path) -> Shard:
    """Describe the arrays of an .npz file, compressed or not."""
    entries = []
    with _reporting_damage():
        # The entries share the open archive, which closes when the last of them is dropped.
        archive = zipfile.ZipFile(path)
        if pytorch.is_checkpoint(archive):
            archive.close()
            return pytorch.read(path)
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if member.is_dir():
                continue
            container.check_inflation(member, path)
            name = member.filename.removesuffix(".npy")
            opener = partial(archive.open, member)
            with naming(f"array {name!r}"):
                entries.append(_describe(path, name, opener, member.file_size))
    return Shard(path.name, entries)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # About headers that Python 2 wrote.
            yield
    except _DAMAGE as error:
        # A damaged archive can also cause a failed seek, or an OSError from a decompressor.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise ValueError(f"truncated or damaged ({error})") from error


def _describe(path: Path, name: str, opener: Callable[[], IO[bytes]], length: int) -> Entry:
    with opener() as file, naming("truncated, or not a NumPy array"):
        # NumPy would read a header of any length before it looks at that.
        start = io.BytesIO(file.read(_PREFIX_BYTES + MAX_HEADER_BYTES))
        first_version = npy.read_magic(start) == (1, 0)
    size = int.from_bytes(start.getvalue()[8 : 10 if first_version else 12], "little")
    if size > MAX_HEADER_BYTES:
        raise ValueError(f"its header takes {size:,} bytes, but the limit is {MAX_HEADER_BYTES:,}")
    with naming("truncated, or not a NumPy array"):
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        try:
            shape, _, dtype = read_header(start)
        except MemoryError:  # How Python's parser refuses deep nesting.
            raise ValueError("its header nests too deeply") from None
    available = length - start.tell()
    if dtype.subdtype is not None or not dtype.itemsize:
        raise ValueError(f"damaged: no array has its dtype, {dtype}")
    if dtype.hasobject:
        raise ValueError("holds pickled Python objects, which Roundel never loads")
    if dtype.kind == "V" and dtype.names is None:
        raise ValueError(
            f"holds raw {dtype.itemsize}-byte values: NumPy does not record a dtype such as "
            "bfloat16 or FP8 in its files, so use roundel.save"
        )
    entry = Entry(name, shape, native_order(dtype), partial(_array, path, opener))
    container.check_shape(shape, dtype)
    if entry.nbytes > available:
        raise ValueError(f"truncated: it has {available:,} of its {entry.nbytes:,} bytes of data")
    return entry


def _array(path: Path, opener: Callable[[], IO[bytes]]) -> NDArray[Any]:
    with naming(path), _reporting_damage(), opener() as file:
        # Given a real file, NumPy reads it in one call, which Ctrl-C cannot end.
        reader: Any = SimpleNamespace(read=file.read)
        array: NDArray[Any] = npy.read_array(reader, allow_pickle=False)
    if array.dtype.isnative:
        return array
    return array.byteswap(inplace=True).view(np.dtype(native_order(array.dtype)))

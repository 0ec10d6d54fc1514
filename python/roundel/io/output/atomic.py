"""Output that appears whole or not at all."""

import ctypes
import errno
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_DESCRIPTORS = Path("/proc/self/fd")

# Held while names appear or move, so that `abandon` finds each step done or not begun.
_renaming = threading.RLock()
_tidying: list[Callable[[], None]] = []


class OccupiedError(ValueError):
    """What is at the destination must not be replaced."""


def _forget_the_parent() -> None:
    global _renaming, _tidying
    _renaming, _tidying = threading.RLock(), []


os.register_at_fork(after_in_child=_forget_the_parent)


@contextmanager
def tidying(tidy: Callable[[], None]) -> Iterator[None]:
    """Call `tidy` when the block ends, or when the process abandons it."""
    pending = _tidying
    pending.append(tidy)
    try:
        yield
    finally:
        try:
            tidy()
        finally:
            pending.remove(tidy)


def abandon() -> None:
    """Tidy up after all threads, and publish nothing more: the process is about to end."""
    _renaming.acquire()
    for tidy in _tidying[::-1]:
        with suppress(OSError):
            tidy()


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """Create a file, and see its bytes onto the disk before a rename can publish it."""
    with _renaming:
        file = path.open("xb")
    with file:
        yield file
        _sync(file)


@contextmanager
def new_file(path: Path, *, replace: bool) -> Iterator[BinaryIO]:
    """Yield an empty file that becomes `path` if the block succeeds."""
    with new_files([path], replace=replace) as (file,):
        yield file


@contextmanager
def new_files(paths: Sequence[Path], *, replace: bool) -> Iterator[list[BinaryIO]]:
    """Yield an empty file for each of `paths`, in one directory. None appears until all can."""
    for path in paths:
        check_file(path, replace)
    with blaming(paths[0] if len(paths) == 1 else paths[0].parent), ExitStack() as stack:
        names = [stack.enter_context(_staging(path.parent)) for path in paths]
        files = [stack.enter_context(_create(name)) for name in names]
        for file, path in zip(files, paths, strict=True):
            _keep_permissions(path, file.fileno())
        yield files
        for file in files:
            _sync(file)
        with _renaming:
            for file, name, path in zip(files, names, paths, strict=True):
                check_file(path, replace)
                _name(file, name)
                file.close()
            for name, path in zip(names, paths, strict=True):
                name.replace(path)


@contextmanager
def new_directory(
    path: Path, *, check: Callable[[], None] | None = None, within: Path | None = None
) -> Iterator[Path]:
    """Yield an empty directory, beside `path` or `within` another, that becomes `path`.

    `check` refuses a directory there that must not be replaced. By default none may be.
    """
    check = check or partial(check_directory, path, replace=False)
    check()
    target = destination(path)
    with blaming(path), _staging(within or target.parent) as staged:
        with _renaming:
            staged.mkdir()
        _keep_permissions(target, staged)
        yield staged
        _sync_directory(staged)
        check()
        with _renaming:
            if not target.exists():
                staged.rename(target)
            elif not _exchange(staged, target):
                _swap(staged, target)


def destination(path: Path) -> Path:
    """Where output for `path` goes: a link to a directory is followed."""
    return path.resolve() if path.is_dir() else path


def check_file(path: Path, replace: bool) -> None:
    """Refuse a `path` that `new_file` would."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not path.is_file():
        raise OccupiedError(f"{path} is not a regular file, so it cannot be replaced")
    check_unprotected(path)
    if os.path.lexists(path) and not replace:
        raise _exists(path)
    _check_parent(path)


def check_directory(path: Path, replace: bool) -> None:
    """Refuse a `path` that no new directory can take the place of."""
    if not os.path.lexists(path):
        _check_parent(path)
        return
    if not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path))
    if Path.cwd().is_relative_to(path.resolve()):
        raise OccupiedError(f"{path} holds the working directory, so it cannot be replaced")
    if os.path.ismount(path.resolve()):
        raise OccupiedError(
            f"{path} is a mount point, so it cannot be replaced; name a folder in it"
        )
    check_unprotected(path)
    if not replace and any(path.iterdir()):
        raise _exists(path)


def check_unprotected(path: Path) -> None:
    """Refuse a write-protected path, which a rename would replace regardless."""
    # The system lets root write anything.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        cause = "is write-protected; choose another output, or make it writable"
        raise PermissionError(errno.EACCES, cause, str(path))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put `path` into an OSError that names no file, or only a temporary one."""
    try:
        yield
    except OSError as error:
        named = f"{error.filename} {error.filename2}"
        if error.errno and (error.filename is None or ".roundel-" in named):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def remove(path: Path) -> None:
    """Delete a file or a whole directory, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def _check_parent(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))


def _keep_permissions(old: Path, staged: Path | int) -> None:
    """Keep private output private. There may be no old one, and some file systems have no modes."""
    with suppress(OSError):
        os.chmod(staged, old.stat().st_mode & 0o777)


def _exists(path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))


def _temporary_name(directory: Path) -> Path:
    return directory / f".roundel-{secrets.token_hex(8)}.tmp"


@contextmanager
def _staging(directory: Path) -> Iterator[Path]:
    staged = _temporary_name(directory)
    with tidying(lambda: remove(staged)):
        yield staged


def _create(name: Path) -> BinaryIO:
    """Where the system allows it, the file has no name yet, so even a kill leaves nothing."""
    if (nameless := getattr(os, "O_TMPFILE", 0)) and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return open(os.open(name.parent, nameless | os.O_WRONLY, 0o666), "wb")
    with _renaming:
        return name.open("xb")


def _name(file: BinaryIO, name: Path) -> None:
    if isinstance(file.name, int):
        # Only when it is given a descriptor does Python ask the system to follow the link.
        os.link(_DESCRIPTORS / str(file.name), name, src_dir_fd=file.name)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # Not every file system can.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, if the system and the file system can."""
    library, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(library, "renameat2"):
        return not library.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    return False


def _swap(staged: Path, path: Path) -> None:
    # A rename cannot replace a directory that holds files, so the old one steps aside first.
    old = _temporary_name(path.parent)
    try:
        path.rename(old)
        staged.rename(path)
    finally:
        if not path.exists():
            old.rename(path)
        else:
            remove(old)

"""The finished files of an output that is not yet whole, kept beside it so that a run can resume.

A part is named by a digest of all that decides its bytes, so no run can take another's for its own,
and no loader can take the folder for a model.
"""

import errno
import fcntl
import hashlib
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from roundel.io.formats import container
from roundel.io.output import atomic

_SUFFIX = ".part"
_LOCK = "lock"


def digest(content: object) -> str:
    """A short name for plain data."""
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:32]


def folder_of(output: Path) -> Path:
    """Where the parts of `output` wait."""
    output = atomic.destination(output)
    return output.with_name(f".roundel-{digest(output.name)[:16]}.resume")


def path_of(folder: Path, origin: str, file_name: str) -> Path:
    """The part that becomes `file_name`, when `origin` stands for the source and the options."""
    return folder / (digest([origin, file_name]) + _SUFFIX)


def is_finished(part: Path) -> bool:
    """Whether a part is there, with the data that its header vouches for."""
    try:
        container.verify(part)
    except (ValueError, FileNotFoundError):
        return False
    return True


def publish(part: Path, path: Path) -> None:
    """Give a part its real name. Where there are links, it is still there for a resume."""
    try:
        os.link(part, path)
    except OSError:
        part.rename(path)


@contextmanager
def claiming(output: Path, wanted: Collection[Path]) -> Iterator[None]:
    """Hold the folder of `output`, with nothing in it but the `wanted` parts that it has.

    The parts are kept after a signal or a system error. Bad input removes them, since a second
    run would fail too.
    """
    folder = folder_of(output)

    def tidy() -> None:
        with suppress(OSError):
            if not any(folder.glob(f"*{_SUFFIX}")):
                atomic.remove(folder)

    with atomic.blaming(output):
        _make(folder)
        lock = (folder / _LOCK).open("ab")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems have no locks.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise ValueError(f"another process is writing {output}") from error
        with atomic.tidying(tidy):
            for path in set(folder.iterdir()) - {folder / _LOCK, *wanted}:
                atomic.remove(path)
            try:
                yield
            except (OSError, MemoryError, atomic.OccupiedError) as error:
                if any(part.exists() for part in wanted):
                    error.add_note(f"the same command resumes from the files in {folder}")
                raise
            except ValueError:
                atomic.remove(folder)
                raise
            lock.close()  # NFS cannot remove a folder that holds an open file.
            atomic.remove(folder)


def _make(folder: Path) -> None:
    try:
        folder.mkdir(stat.S_IRWXU)
    except FileExistsError:
        # Another user could predict the name, and plant parts that would end up in the output.
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise ValueError(f"{folder} is in the way, and is not a folder of yours") from None

"""What turns up in place of a file: an LFS pointer, a web page, a link to nothing."""

import errno
import os
import re
import stat
from pathlib import Path

LFS_POINTER = "version https://git-lfs"
LFS_CAUSE = "is a Git LFS pointer, not the file itself; run 'git lfs pull'"

_START_BYTES = 256
_CAUSES = {
    LFS_POINTER: LFS_CAUSE,
    # The length of a safetensors header may spell a tag, but not this much of one.
    r"\s*<(!doctype|html|\?xml)[^\0]{3}": ("is a web page, not the file itself; download it again"),
}


def first_bytes(path: Path) -> bytes:
    """Enough of a file to tell its kind. Refuses what cannot be a model's file of any kind."""
    if path.is_symlink() and not path.exists():
        cause = f"is a link to {os.readlink(path)}, which is missing"
        raise FileNotFoundError(errno.ENOENT, cause, str(path))
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe could wait for ever.
        raise ValueError("is not a regular file")
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if not start:
        raise ValueError("is empty")
    text = start.decode("utf-8-sig", "replace")
    for pattern, cause in _CAUSES.items():
        if re.match(pattern, text, re.IGNORECASE | re.ASCII):
            raise ValueError(cause)
    return start

"""How much memory a call takes. Needs Linux and glibc."""

import ctypes
import gc
import re
from pathlib import Path

from bench.model import Call

_PR_SET_THP_DISABLE = 41


def scratch_bytes(call: Call) -> int:
    """The heap that one more call touches, on any thread, from C or from Python.

    Free blocks first give their pages back. The warm heap keeps whatever is touched after that, so
    its growth is the call's peak. Stacks, and buffers that last from call to call, are not counted.
    """
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # Or one byte could count as a huge page.
    try:
        libc.malloc_trim(0)
        before = _resident_bytes()
        call()
        return max(0, _resident_bytes() - before)
    finally:
        libc.prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def peak_bytes(call: Call) -> tuple[int, int]:
    """The process's resident memory before one call, and at its highest during it."""
    ctypes.CDLL(None).malloc_trim(0)  # Or the call could hide in free blocks.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the highest so far.
    before = _field_bytes("status", "VmRSS")
    call()
    return before, _field_bytes("status", "VmHWM")


def resting_bytes() -> int:
    """The process's resident memory, with mapped files, and with whatever the allocator keeps."""
    gc.collect()
    return _field_bytes("status", "VmRSS")


def _resident_bytes() -> int:
    return _field_bytes("smaps_rollup", "Anonymous")


def _field_bytes(file: str, name: str) -> int:
    (kibibytes,) = re.findall(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())
    return 1024 * int(kibibytes)

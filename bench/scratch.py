"""How much memory a call takes for its temporaries. Needs Linux, glibc and the warm heap."""

import ctypes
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


def _resident_bytes() -> int:
    (kibibytes,) = re.findall(r"Anonymous: +(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return 1024 * int(kibibytes)

"""Memory in huge pages for prepared weights, most of which are each too small to get one.

Generation reads every weight for each token, and is about 5% faster with fewer page walks.
"""

import contextlib
import mmap
import os
import threading
import weakref

import numpy as np

from roundel._arrays import Array
from roundel._storage import new_buffer

_SLAB = 64 << 20
_SIZES = range(16 << 10, 4 << 20)  # NumPy asks for huge pages for larger arrays.


class _Slabs:
    """Buffers are cut from a mapping in turn, and each gives its pages back when it dies."""

    def __init__(self) -> None:
        self._start()
        os.register_at_fork(after_in_child=self._start)  # Another thread may have held the lock.

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._slab: mmap.mmap | None = None
        self._used = 0

    def take(self, size: int) -> Array:
        with self._lock:
            if self._slab is None or self._used + size > _SLAB:
                self._slab, self._used = mmap.mmap(-1, _SLAB, mmap.MAP_PRIVATE), 0
                with contextlib.suppress(OSError):  # The kernel has no huge pages.
                    self._slab.madvise(mmap.MADV_HUGEPAGE)
            slab, start = self._slab, self._used
            self._used += size + -size % mmap.PAGESIZE
        buffer = np.frombuffer(slab, np.uint8, size, start)
        weakref.finalize(buffer, slab.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return buffer


_slabs = _Slabs()


def new_bytes(size: int) -> Array:
    """Bytes that are still to be written."""
    is_worthwhile = size in _SIZES and hasattr(mmap, "MADV_HUGEPAGE")
    return _slabs.take(size) if is_worthwhile else new_buffer((size,))

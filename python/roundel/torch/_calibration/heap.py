"""Giving back the memory that glibc's allocator keeps.

Each layer frees many tensors of some megabytes and leaves a few small results among them, so the
holes seldom fit the next ones. Left alone, they would double the memory of a long calibration.
"""

import ctypes


def trim() -> None:
    """Other C libraries have no such call."""
    if (call := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        call(ctypes.c_size_t(0))

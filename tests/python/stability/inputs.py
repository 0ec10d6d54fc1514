"""Values made by integer arithmetic, which no library's generator can change."""

import math

import numpy as np

from oracle.precision import narrow


def values(shape, key, dtype=np.float32):
    """Both signs and many magnitudes, below 4. The integers are SplitMix64's."""
    z = (np.arange(1, math.prod(shape) + 1, dtype=np.uint64) + (key << 32)) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    z ^= z >> 31
    whole = (z >> 11).astype(np.int64) - 2**52
    exact = np.ldexp(whole.astype(np.float64), -50 - (z & 3).astype(np.int32))
    return narrow(exact, np.dtype(dtype)).reshape(shape)

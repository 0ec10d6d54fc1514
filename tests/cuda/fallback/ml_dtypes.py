"""Stands in for ml_dtypes on a GPU machine that lacks it and can install nothing.

Torch's tensors need only the names and sizes of these types, so here they are opaque bytes.
"""

import numpy as np


def _opaque(stem, size):
    """NumPy names such a dtype by its class and its bits."""
    return np.dtype((type(stem, (np.void,), {}), size))


bfloat16 = np.sctypeDict["bfloat16"] = _opaque("bfloat", 2)
float8_e4m3fn = _opaque("e4m3fn_", 1)
float8_e5m2 = _opaque("e5m2_", 1)
float8_e4m3fnuz = _opaque("e4m3fnuz_", 1)
float8_e5m2fnuz = _opaque("e5m2fnuz_", 1)
float8_e8m0fnu = _opaque("e8m0fnu_", 1)

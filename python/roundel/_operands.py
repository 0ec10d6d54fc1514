"""The shapes and dtypes of a matmul, for arrays and tensors alike."""

from typing import Any

import numpy as np

from roundel._arrays import DTYPE_CODES, FLOAT_NAMES, parse_dtype

# In the order of rdl_activation_function.
FUNCTIONS = (None, "relu", "relu6")
RESULT_CODES: dict[np.dtype[Any], int] = {
    **DTYPE_CODES,
    np.dtype(np.int32): 4,
    np.dtype(np.int64): 5,
}


def result_dtype(dtype: Any, name: str = "dtype") -> np.dtype[Any]:
    """The dtype that `dtype` names, if a matmul can give it."""
    if (result := parse_dtype(dtype)) is None or result not in RESULT_CODES:
        raise TypeError(f"{name} must be {FLOAT_NAMES}, or int32 or int64, not {dtype!r:.60}")
    return result


def result_shape(x: tuple[int, ...], w: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `x @ w.T` for operands of these shapes."""
    if len(w) != 2 or not x or x[-1] != w[1]:
        raise ValueError(
            f"x has shape {tuple(x)} and the weights {tuple(w)}; they must be [..., K] and [N, K]"
        )
    return (*x[:-1], w[0])

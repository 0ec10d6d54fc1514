"""Quantizing for the least error in a layer's outputs, as in docs/reference/calibration.md."""

from typing import Any, NamedTuple

import numpy as np

from roundel import _core
from roundel._arrays import DTYPE_CODES, Array, as_floats, float_dtype
from roundel._given_scales import delivered, under_scales
from roundel._interop import is_tensor
from roundel._quantized import Quantized, check_reusable
from roundel._scheme import Scheme

CALIBRATION_TOKENS = 16384
DAMPING = 0.01
LONGEST_FED_GROUP = 128  # RDL_LONGEST_FED_GROUP

_FLOAT32 = np.dtype(np.float32)


class Feedback(NamedTuple):
    """The fields of rdl_fit_options that a Hessian gives."""

    factor: Array
    order: Array


def fed_group(scheme: Scheme, width: int) -> int:
    """How many columns share a scale that is searched in its turn; 1 if none is."""
    group = scheme._fields.grouping
    length = width if group.kind == "row" else group.length
    within_rows = group.kind in ("row", "run") or (group.kind == "flat" and not width % length)
    return length if within_rows and 0 < length <= LONGEST_FED_GROUP else 1


def order_of(diagonal: Array, group: int) -> Array:
    """The columns that matter most are rounded first, while most others can make up for them."""
    groups = np.arange(len(diagonal)) // group
    return np.lexsort((diagonal, groups, np.bincount(groups, diagonal)[groups]))


def fit(
    x: Any,
    scheme: Scheme,
    weights: Array | Feedback | None = None,
    scales: object = None,
    out: Quantized | None = None,
) -> Quantized:
    """`weights` is an importance in float32, a Hessian's feedback, or None for equal columns."""
    array = as_floats(x, "x")
    shape, dtype = array.shape, float_dtype(array.dtype)
    if out is not None:
        check_reusable(out, scheme, shape)
    if scales is None:
        result = Quantized._allocate(scheme, shape, dtype, "native")
    else:
        result = under_scales(scales, scheme, shape)
    importance, factor, order = (
        (None, *weights) if isinstance(weights, Feedback) else (weights, None, None)
    )
    with np.errstate(over="ignore"):  # The library names a value that this makes infinite.
        values = array.astype(_FLOAT32, copy=False)
    code, keeps = DTYPE_CODES[_FLOAT32], scales is not None
    _core.fit(result._packed(), values, code, importance, factor, order, keeps)
    return delivered(result, dtype, str(x.device) if is_tensor(x) else None, out)


def read_weights(x: Any, scheme: Scheme, importance: object, hessian: object) -> Array | Feedback:
    """Check the arguments of `quantize`, of which one is not None."""
    if importance is not None and hessian is not None:
        raise TypeError("pass importance or hessian, not both: the Hessian's diagonal is the first")
    width = (tuple(np.shape(x)) or (1,))[-1]
    if importance is None:
        return _feedback(_checked(hessian, "hessian", (width, width)), fed_group(scheme, width))
    return _checked(importance, "importance", (width,)).astype(_FLOAT32)


def _checked(value: object, name: str, shape: tuple[int, ...]) -> Array:
    """In float64, and scaled to a largest magnitude of 1, which changes no minimum."""
    array = as_floats(value, name).astype(np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but the columns of x need {shape}")
    diagonal = array if array.ndim == 1 else array.diagonal()
    for wrong, rule in ((~np.isfinite(array), "finite"), (diagonal < 0, "at least 0")):
        if wrong.any():
            index = (np.argwhere(wrong)[0].tolist() * 2)[: array.ndim]
            raise ValueError(f"{name}{index} is {array[tuple(index)]}, but must be {rule}")
    if array.size and not diagonal.any():
        raise ValueError(f"{name} is 0 for every column, so any result would do")
    array /= diagonal.max(initial=0) or 1
    return array


def _feedback(hessian: Array, group: int) -> Feedback:
    order = order_of(hessian.diagonal(), group)
    damped = ((hessian + hessian.T) / 2)[np.ix_(order, order)]
    damped[np.diag_indices_from(damped)] += DAMPING * damped.trace() / max(len(damped), 1)
    try:
        factor = np.linalg.cholesky(damped, upper=True)
    except np.linalg.LinAlgError as error:
        raise ValueError(
            "hessian has a negative eigenvalue, but must have none: for a layer's inputs X, a row "
            "for each token, pass X.T @ X"
        ) from error
    return Feedback(np.ascontiguousarray(factor, _FLOAT32), order)

"""What counts as a float array, on the way in and on the way out."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from roundel import _interop
from roundel._interop import is_tensor, is_tensor_dtype

if TYPE_CHECKING:
    from roundel._interop import Tensor

Array: TypeAlias = NDArray[Any]

# The values of rdl_dtype. Only the machine's own byte order is listed.
DTYPE_CODES: dict[np.dtype[Any], int] = {
    np.dtype(np.float32): 0,
    np.dtype(np.float64): 1,
    np.dtype(np.float16): 2,
    np.dtype(ml_dtypes.bfloat16): 3,
}
DTYPES = tuple(DTYPE_CODES)

FLOAT_NAMES = "float32, float64, float16 or bfloat16"


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` in the machine's byte order."""
    return dtype if dtype.isnative else np.dtype(dtype.type)


def parse_dtype(dtype: Any) -> np.dtype[Any] | None:
    """The dtype that `dtype` names, in the machine's byte order; None if it names none."""
    if dtype is None:
        return None
    name = _interop.adapter.dtype_name(dtype) if is_tensor_dtype(dtype) else dtype
    try:
        return native(np.dtype(name))
    except (TypeError, ValueError, SyntaxError):  # NumPy evaluates parts of a dtype's text.
        return None


def float_dtype(dtype: Any) -> np.dtype[Any]:
    """The supported dtype that `dtype` names, in the machine's byte order."""
    if (result := parse_dtype(dtype)) is None or result not in DTYPE_CODES:
        raise TypeError(f"dtype must be {FLOAT_NAMES}, not {dtype!r:.60}")
    return result


def as_array(value: object, name: str) -> Array:
    """`value` as a plain array, unless that would drop something that it carries."""
    if type(value) is np.ndarray:
        return value
    # Until someone has imported numpy.ma, which is slow, it has no instances.
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be lost: pass {name}.filled()")
    if is_tensor(value):
        return _interop.adapter.to_array(value, name)
    return np.asarray(value)


def is_plain_python(value: object) -> bool:
    """Whether `value` has no dtype of its own, so that integers in it simply mean numbers."""
    return isinstance(value, int | list | tuple | range)


def as_floats(value: object, name: str) -> Array:
    """`value` as an array of a supported dtype in either byte order, with no copy of an array."""
    array = as_array(value, name)
    dtype = array.dtype
    if native(dtype) in DTYPE_CODES:
        return array
    # NumPy leaves an integer past 64 bits as an object.
    long_integers = dtype.kind == "O" and all(isinstance(item, int | float) for item in array.flat)
    if (dtype.kind in "iu" or long_integers) and is_plain_python(value):
        return array.astype(np.float64)
    if dtype.kind == "c":
        advice = f"pass {name}.real and {name}.imag separately"
    elif dtype.kind == "f" or long_integers or np.can_cast(dtype, np.float64):
        advice = f"convert it first, as with np.asarray({name}, np.float64)"
    else:
        advice = f"pass an array of numbers, not this {type(value).__name__}"
    raise TypeError(f"{name} has dtype {dtype}, but must be {FLOAT_NAMES}: {advice}")


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def in_native_order(array: Array) -> tuple[Array, int]:
    """A float array as the library reads it, and its dtype code. Copies only to swap bytes."""
    if not array.dtype.isnative:
        array = _bits(array).byteswap().view(native(array.dtype))
    return array, DTYPE_CODES[array.dtype]


def as_array_input(value: object, name: str) -> tuple[Array, int]:
    """An array of floats as the extension reads it, and its dtype code."""
    if type(value) is np.ndarray and (code := DTYPE_CODES.get(value.dtype)) is not None:
        return value, code
    return in_native_order(as_floats(value, name))


def as_input(value: object, name: str) -> "tuple[Array | Tensor, int | None]":
    """An array or a tensor as the extension reads it, and the dtype code to pass beside it."""
    if is_tensor(value):
        return _interop.adapter.readable(value, name), None
    return as_array_input(value, name)


def restore_byte_order(out: Array) -> None:
    """Finish an output that the library has filled in the machine's byte order."""
    if not out.dtype.isnative:
        _bits(out).byteswap(inplace=True)


def check_output(out: object, shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> int:
    """Check that `out` can take a result of this shape and dtype (None for any); give its code."""
    if type(out) is np.ndarray and out.shape == shape and out.flags.writeable:
        code = DTYPE_CODES.get(out.dtype)
        if code is not None and (dtype is None or dtype is DTYPES[code]):
            return code
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    actual = native(as_array(out, "out").dtype)
    if actual not in DTYPE_CODES or (dtype is not None and actual != dtype):
        expected = FLOAT_NAMES if dtype is None else dtype
        raise TypeError(f"out has dtype {out.dtype}, but must be {expected}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but must have {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only, but must be writable")
    return DTYPE_CODES[actual]

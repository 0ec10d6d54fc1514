"""Quantizing under scales that the caller has chosen."""

from typing import Any

import numpy as np

from roundel import _core
from roundel._arrays import as_input, float_dtype
from roundel._interop import is_tensor
from roundel._quantized import Quantized, check_reusable
from roundel._scheme import Scheme, resolve
from roundel._storage import Shape, shapes_of_buffers


def quantize_under(
    scales: object, x: object, scheme: Scheme, keys: tuple[Any, Any, Any], out: Quantized | None
) -> Quantized:
    """`quantize`, with `keys` as the seed, stream and offset."""
    values, code = as_input(x, "x")
    shape, dtype = tuple(values.shape), float_dtype(values.dtype)
    if out is not None:
        check_reusable(out, scheme, shape)
    result = under_scales(scales, scheme, shape)
    _core.quantize(result._packed(), values, code, *keys, True)
    return delivered(result, dtype, str(x.device) if is_tensor(x) else None, out)


def under_scales(scales: object, scheme: Scheme, shape: Shape) -> Quantized:
    """A new tensor on the host that has these scales, and whose codes are still to be written."""
    if scheme.scale_format is None:
        raise ValueError(f"{scheme} stores no scales, so scales must be None")
    return (_copy if isinstance(scales, Quantized) else _holding)(scales, scheme, shape)


def delivered(
    result: Quantized, dtype: np.dtype[Any], device: str | None, out: Quantized | None
) -> Quantized:
    """A result from the host, in `out` if there is one, as if it came from such a source."""
    if out is None:
        result._dtype = dtype
        return result._move(device)
    packed = out._packed()
    _core.convert_layout(result._packed(), packed)
    out._keep(packed, dtype, device)
    return out


def _copy(source: Any, scheme: Scheme, shape: Shape) -> Quantized:
    if source.scheme != scheme and resolve(source.scheme, "nearest") != resolve(scheme, "nearest"):
        raise ValueError(
            f"scales has scheme {source.scheme}, but must have {scheme}, with any rounding"
        )
    if source.shape != shape:
        parts = {name: getattr(source, name) for name in _parts(scheme, shape)}
        return _without_codes(scheme, shape, parts)
    buffers = {name: buffer.copy() for name, buffer in source._buffers.items()}
    return Quantized._new(scheme, shape, source._dtype, source.layout, buffers)


def _holding(scales: Any, scheme: Scheme, shape: Shape) -> Quantized:
    if others := sorted(_parts(scheme, shape) - {"scales"}):
        raise TypeError(
            f"{scheme} also stores {' and '.join(others)}, so scales must be a Quantized that has "
            "them all, from quantize or Quantized.from_parts"
        )
    return _without_codes(scheme, shape, {"scales": scales})


def _parts(scheme: Scheme, shape: Shape) -> set[str]:
    return shapes_of_buffers(scheme, shape, "native").keys() - {"codes"}


def _without_codes(scheme: Scheme, shape: Shape, parts: dict[str, Any]) -> Quantized:
    data = np.zeros(shapes_of_buffers(scheme, shape, "native")["codes"], np.uint8)
    return Quantized.from_parts(scheme, shape, data, **parts)

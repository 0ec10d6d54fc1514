"""The checkpoints of bitsandbytes' Linear4bit and Linear8bitLt layers, as transformers has them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from roundel._arrays import Array
from roundel._fold import Fold
from roundel._patterns import Names
from roundel._quantized import Quantized
from roundel._scheme import Grouping, Scheme, derive, with_defaults
from roundel._text import abridged
from roundel.io.entries import FLOAT_DTYPES, Entry, naming
from roundel.io.foreign import bitsandbytes_state as quant_state
from roundel.io.foreign import layers
from roundel.io.foreign.arrays import Arrays, as_bytes, matrix_shape
from roundel.io.foreign.schemes import has_plain_scales
from roundel.io.formats.container import Slot

NAME = "bitsandbytes"

_GROUPS = [Grouping("flat", 2**power) for power in range(5, 13)]
_STATE = f"weight.{quant_state.KEY}"
_INT8 = Scheme("int8:group=row")
_INT8_MAX = np.float32(127)  # A row's SCB is its largest magnitude, where ours is one step.
_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)


def complete(text: str, weights: Sequence[Entry]) -> Scheme:
    """Give int8 one scale a row, and refuse what these layers cannot decode."""
    scheme = Scheme(text)
    if (scheme.kind, scheme.bits) == ("int", 8):
        scheme = with_defaults(text, group="row")
        fits, rule = scheme.group == "row", "int8 with group=row"
    elif _quant_type(scheme):
        fits = scheme._fields.grouping in _GROUPS
        rule = f"4-bit codes in groups of {', '.join(map(str, _GROUPS))}"
    else:
        fits, rule = False, "nf4, bnb_fp4 and int8"
    if fits and (not has_plain_scales(scheme, ["fp32"]) or scheme._fields.has_zero_point):
        fits, rule = False, "computed fp32 scales and no zero points"
    if not fits:
        raise ValueError(f"the {NAME} layout cannot hold {abridged(scheme)}: it takes {rule}")
    return scheme


def misfit(shape: tuple[int, ...], scheme: Scheme) -> str | None:
    """These layers take a matrix of any shape."""
    return None


def slots(entry: Entry, scheme: Scheme) -> dict[str, Slot]:
    """Describe the arrays that store a weight."""
    if not (quant_type := _quant_type(scheme)):
        return {
            "weight": Slot(np.dtype(np.int8), entry.shape),
            "SCB": Slot(_FLOAT, entry.shape[:1]),
            "weight_format": Slot(_BYTE, ()),
        }
    return {
        "weight": Slot(_BYTE, (-(-entry.size // 2), 1)),
        "weight.absmax": Slot(_FLOAT, (-(-entry.size // _blocksize(scheme)),)),
        "weight.quant_map": Slot(_FLOAT, (16,)),
        _STATE + quant_type: Slot(_BYTE, _state(scheme, entry.shape, entry.dtype).shape),
    }


def encode(weight: Quantized) -> dict[str, Array]:
    """Give the arrays that `slots` describes."""
    scheme = weight.scheme
    if not (quant_type := _quant_type(scheme)):
        row_major = np.zeros((), _BYTE)
        return {"weight": weight.data, "SCB": weight.scales * _INT8_MAX, "weight_format": row_major}
    return {
        "weight": weight.to_layout(NAME).data,
        "weight.absmax": weight.scales,
        "weight.quant_map": np.asarray(scheme.table),
        _STATE + quant_type: _state(scheme, weight.shape, weight.dtype),
    }


def skipping(layer: str, packed: Names) -> tuple[str | None, str]:
    """transformers matches an item as an expression at a name's start, and as text at its end."""
    is_taken = packed.any_ends(layer) or packed.any_starts(f"{layer}.")
    return None if is_taken else layer, f"{re.escape(layer)}$"


def describe(weights: Sequence[Entry], scheme: Scheme, skipped: list[str]) -> dict[str, object]:
    """Give the fields of transformers' BitsAndBytesConfig."""
    quant_type = _quant_type(scheme)
    return {
        "quant_method": NAME,
        "load_in_4bit": bool(quant_type),
        "load_in_8bit": not quant_type,
        "bnb_4bit_quant_type": quant_type or "fp4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": _dtype_name(weights[0].dtype),
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_threshold": 6.0,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_skip_modules": skipped,
    }


def _quant_type(scheme: Scheme) -> str | None:
    for quant_type, element in quant_state.ELEMENTS.items():
        if np.array_equal(np.asarray(scheme.table), np.asarray(Scheme(element).table)):
            return quant_type
    return None


def _blocksize(scheme: Scheme) -> int:
    return scheme._fields.grouping.length


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "float32" if dtype == np.float64 else dtype.name  # The layers decode to no wider one.


def _state(scheme: Scheme, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    fields = {
        "quant_type": _quant_type(scheme),
        "blocksize": _blocksize(scheme),
        "dtype": _dtype_name(dtype),
        "shape": shape,
    }
    return np.frombuffer(quant_state.encode(fields), _BYTE)


def claim(arrays: Arrays, config: Mapping[str, Any]) -> None:
    """Turn the arrays of each quantized layer into one entry."""
    for quant_type in quant_state.ELEMENTS:
        for layer in arrays.layers_with(_STATE + quant_type):
            with naming(f"layer {layer!r}"):
                _claim_4bit(arrays, layer, quant_type, layers.is_conv1d(layer, config))
    for layer in arrays.layers_with("SCB"):
        with naming(f"layer {layer!r}"):
            _claim_8bit(arrays, layer, layers.is_conv1d(layer, config))


def _claim_8bit(arrays: Arrays, layer: str, transposed: bool) -> None:
    codes = arrays.take(f"{layer}.weight", ["int8"])
    shape, dtype = matrix_shape(codes.shape, codes.name), arrays.dtype or _FLOAT
    maxima = arrays.take(f"{layer}.SCB", FLOAT_DTYPES, shape[:1])
    if (name := f"{layer}.weight_format") in arrays and (
        order := arrays.take(name, ["uint8"], ()).read().item()
    ):
        raise ValueError(f"weight_format {order} is a GPU's tiling; only 0, row-major, is read")

    def read() -> Quantized:
        scales = maxima.read().astype(_FLOAT) / _INT8_MAX
        buffers = {"codes": codes.read().view(_BYTE), "scales": as_bytes(scales)}
        return Quantized._from_buffers(_INT8, shape, dtype, "native", buffers)

    fold = Fold.transposing(shape) if transposed else None
    arrays.put(Entry(codes.name, shape, dtype, read, _INT8, fold=fold), codes)


def _claim_4bit(arrays: Arrays, layer: str, quant_type: str, transposed: bool) -> None:
    stored = arrays.take(f"{layer}.{_STATE}{quant_type}", ["uint8"])
    fields = quant_state.decode(stored.name, stored.nbytes, lambda: stored.read().tobytes())
    state = quant_state.read(fields)
    shape, dtype = matrix_shape(state.shape, stored.name), FLOAT_DTYPES[state.dtype]
    blocksize, count = state.blocksize, shape[0] * shape[1]
    scheme = derive(quant_state.ELEMENTS[quant_type], group=Grouping("flat", blocksize))
    codes = arrays.take(f"{layer}.weight")  # Any dtype may carry the bytes.
    if codes.nbytes != -(-count // 2):
        raise ValueError(f"{codes.nbytes:,} bytes cannot be the codes of shape {list(shape)}")
    arrays.discard(f"{codes.name}.quant_map")  # bitsandbytes too goes by the quant_type alone.
    absmax = _claim_absmax(arrays, codes.name, state.nested, -(-count // blocksize))

    def read() -> Quantized:
        buffers = {"codes": as_bytes(codes.read()), "scales": as_bytes(absmax())}
        return Quantized._from_buffers(scheme, shape, dtype, NAME, buffers)

    fold = Fold.transposing(shape) if transposed else None
    arrays.put(Entry(codes.name, shape, dtype, read, scheme, NAME, fold), codes)


def _claim_absmax(
    arrays: Arrays, weight: str, nested: quant_state.Nested | None, blocks: int
) -> Callable[[], Array]:
    if nested is None:
        absmax = arrays.take(f"{weight}.absmax", FLOAT_DTYPES, (blocks,))
        return lambda: absmax.read().astype(_FLOAT)
    blocksize, _, offset = nested
    if not math.isfinite(offset):
        raise ValueError(f"its nested_offset is {offset}, so every weight would be too")
    codes = arrays.take(f"{weight}.absmax", ["uint8"], (blocks,))
    outer = arrays.take(f"{weight}.nested_absmax", ["float32"], (-(-blocks // blocksize),))
    table = arrays.take(f"{weight}.nested_quant_map", ["float32"], (256,))

    def read() -> Array:
        entries = table.read().reshape(-1)
        scheme = derive("codebook", table=entries.tolist(), group=Grouping("flat", blocksize))
        # Roundel's scales multiply the table as it stands, just as these do.
        buffers = {"codes": as_bytes(codes.read()), "scales": as_bytes(outer.read())}
        inner = Quantized._from_buffers(scheme, (blocks,), _FLOAT, "native", buffers)
        absmax: Array = inner.dequantize() + np.float32(offset)
        return absmax

    return read

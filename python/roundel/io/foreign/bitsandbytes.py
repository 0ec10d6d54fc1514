"""The checkpoints of bitsandbytes' Linear4bit and Linear8bitLt layers, as transformers has them."""

import json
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
from roundel.io.foreign import layers
from roundel.io.foreign.arrays import Arrays, as_bytes, matrix_shape
from roundel.io.foreign.schemes import has_plain_scales
from roundel.io.formats.container import Slot

NAME = "bitsandbytes"

_ELEMENTS = {"nf4": "nf4", "fp4": "bnb_fp4"}  # By their quant_type.
_GROUPS = [Grouping("flat", 2**power) for power in range(5, 13)]
_STATE = "weight.quant_state.bitsandbytes__"
_INT8 = Scheme("int8:group=row")
_INT8_MAX = np.float32(127)  # A row's SCB is its largest magnitude, where ours is one step.
_MAX_STATE_BYTES = 4096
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
    if fits and (not has_plain_scales(scheme, ["fp32"]) or scheme.scale == "minmax"):
        fits, rule = False, "computed fp32 scales and no zero points"
    if not fits:
        raise ValueError(f"the {NAME} layout cannot hold {abridged(scheme)}: it takes {rule}")
    return scheme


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
    for quant_type, element in _ELEMENTS.items():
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
    return np.frombuffer(json.dumps(fields).encode(), _BYTE)


def claim(arrays: Arrays, config: Mapping[str, Any]) -> None:
    """Turn the arrays of each quantized layer into one entry."""
    for quant_type in _ELEMENTS:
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
    state = _read_state(stored)
    shape = matrix_shape(state.get("shape"), stored.name)
    dtype = FLOAT_DTYPES.get(str(state.get("dtype")))
    if dtype is None:
        raise ValueError(f"its dtype is {state.get('dtype')!r:.60}, not a float's")
    blocksize, count = _size(state, "blocksize"), shape[0] * shape[1]
    scheme = derive(_ELEMENTS[quant_type], group=Grouping("flat", blocksize))
    codes = arrays.take(f"{layer}.weight")  # Any dtype may carry the bytes.
    if codes.nbytes != -(-count // 2):
        raise ValueError(f"{codes.nbytes:,} bytes cannot be the codes of shape {list(shape)}")
    arrays.discard(f"{codes.name}.quant_map")  # bitsandbytes too goes by the quant_type alone.
    absmax = _claim_absmax(arrays, codes.name, state, -(-count // blocksize))

    def read() -> Quantized:
        buffers = {"codes": as_bytes(codes.read()), "scales": as_bytes(absmax())}
        return Quantized._from_buffers(scheme, shape, dtype, NAME, buffers)

    fold = Fold.transposing(shape) if transposed else None
    arrays.put(Entry(codes.name, shape, dtype, read, scheme, NAME, fold), codes)


def _claim_absmax(
    arrays: Arrays, weight: str, state: Mapping[str, Any], blocks: int
) -> Callable[[], Array]:
    if "nested_blocksize" not in state:
        absmax = arrays.take(f"{weight}.absmax", FLOAT_DTYPES, (blocks,))
        return lambda: absmax.read().astype(_FLOAT)
    blocksize, offset = _size(state, "nested_blocksize"), state.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) <= np.finfo(_FLOAT).max.item():
        raise ValueError(f"its nested_offset is {offset!r:.60}, not a float32 number")
    codes = arrays.take(f"{weight}.absmax", ["uint8"], (blocks,))
    outer = arrays.take(f"{weight}.nested_absmax", ["float32"], (-(-blocks // blocksize),))
    table = arrays.take(f"{weight}.nested_quant_map", ["float32"], (256,))

    def read() -> Array:
        entries = table.read().reshape(-1)
        scheme = derive("codebook", table=entries.tolist(), group=Grouping("flat", blocksize))
        # Roundel's scales multiply the table as it stands, just as these do.
        buffers = {"codes": as_bytes(codes.read()), "scales": as_bytes(outer.read())}
        nested = Quantized._from_buffers(scheme, (blocks,), _FLOAT, "native", buffers)
        absmax: Array = nested.dequantize() + np.float32(offset)
        return absmax

    return read


def _read_state(stored: Entry) -> dict[str, Any]:
    if stored.nbytes > _MAX_STATE_BYTES:
        raise ValueError(f"{stored.name!r} may take at most {_MAX_STATE_BYTES:,} bytes")
    text = stored.read().tobytes()
    try:
        state = json.loads(text)
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise ValueError(f"{stored.name!r} must hold a JSON object")
    return state


def _size(state: Mapping[str, Any], key: str) -> int:
    size = state.get(key)
    if type(size) is not int or not 0 < size < 2**31:
        raise ValueError(f"its {key} is {size!r:.60}, but must be 1 to 2^31 - 1")
    return size

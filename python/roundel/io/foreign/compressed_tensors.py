"""Writing the checkpoints of the compressed-tensors package, and the forms that they take."""

import re
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from roundel._arrays import Array
from roundel._patterns import Names
from roundel._quantized import Quantized
from roundel._scheme import Grouping, Scheme, derive, with_defaults
from roundel._text import abridged
from roundel.io.entries import FLOAT_DTYPES, Entry
from roundel.io.foreign.schemes import has_element, has_plain_scales, whole_numbers
from roundel.io.formats.container import Slot

NAME = "compressed-tensors"

INT, FLOAT, PACKED = "int-quantized", "float-quantized", "pack-quantized"
MXFP4, NVFP4, MXFP8 = "mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"

# Packed integers are stored plus 2^(bits - 1), which flips the top bit of two's complement.
SIGN_BITS = {4: np.uint8(0x88), 8: np.uint8(0x80)}

_USUAL_GROUPS = (128, 64, 32)
_SCALE_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_BYTE, _WORD, _FP8 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(ml_dtypes.float8_e4m3fn)


def needs_bfloat16(scheme: Scheme) -> bool:
    """Whether the package decodes such weights to bfloat16, whatever the model's dtype."""
    return _format(scheme) in (MXFP4, NVFP4, MXFP8)


def complete(text: str, weights: Sequence[Entry]) -> Scheme:
    """Give a bare element its usual groups and scales, and refuse what no format holds."""
    scheme = Scheme(text)
    if scheme.kind in ("int", "uint") or has_element(scheme, "e4m3"):
        group: int | str = "row"
        if scheme.bits == 4:
            fitting = (n for n in _USUAL_GROUPS if all(each.shape[1] % n == 0 for each in weights))
            group = next(fitting, _USUAL_GROUPS[-1])
        # Readers cast the scales to the model's dtype, so the codes had better be chosen for those.
        stored = Scheme(_scale_name(weights[0].dtype))
        scheme = with_defaults(text, group=group, scale_format=stored)
    _format(scheme)
    return scheme


def _scale_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.itemsize == 2 else "fp32"


def _format(scheme: Scheme) -> str:
    group, stored = scheme._fields.grouping, scheme.scale_format
    is_mx = group == Grouping("run", 32) and has_plain_scales(scheme, ["e8m0"])
    is_integer = scheme.kind in ("int", "uint") and scheme.bits in SIGN_BITS
    if has_element(scheme, "e2m1"):
        if is_mx:
            return MXFP4
        if group == Grouping("run", 16) and stored is not None and _is_nvfp4_scale(stored):
            return NVFP4
        rule = "e2m1 only with the groups and scales of mxfp4 or nvfp4"
    elif not is_integer and not has_element(scheme, "e4m3"):
        rule = "int8, int4, uint8, uint4, e4m3, mxfp8, mxfp4 and nvfp4"
    elif is_mx and not is_integer:
        return MXFP8
    elif not has_plain_scales(scheme, _SCALE_DTYPES):
        rule = f"computed scales in {', '.join(_SCALE_DTYPES)}"
    elif not is_integer:
        if group.kind in ("tensor", "row", "run", "tile"):
            return FLOAT
        rule = "e4m3 with group=tensor, row, N or RxC"
    elif scheme.kind == "uint" and not scheme._fields.has_zero_point:
        rule = "unsigned integers only with scale=minmax"
    elif scheme._fields.has_zero_point:
        if group.kind in ("row", "run"):
            return PACKED
        rule = "zero points with group=row or N"
    elif group.kind in ("tensor", "row", "run"):
        return INT if scheme.bits == 8 and group.kind != "run" else PACKED
    else:
        rule = "integers with group=tensor, row or N"
    raise ValueError(f"the {NAME} layout cannot hold {abridged(scheme)}: it takes {rule}")


def _is_nvfp4_scale(stored: Scheme) -> bool:
    has_one_outer_scale = stored.group == "tensor" and has_plain_scales(stored, ["fp32"])
    return has_element(stored, "e4m3") and has_one_outer_scale


def scale_shape(group: Grouping, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of `weight_scale`."""
    rows, columns = shape
    if group.kind in ("tensor", "row"):
        return (1,) if group.kind == "tensor" else (rows, 1)
    return -(-rows // (group.rows or 1)), -(-columns // group.length)


def words(count: int, bits: int) -> int:
    """Return the number of int32 that hold `count` packed codes."""
    return -(-count * bits // 32)


def misfit(shape: tuple[int, ...], scheme: Scheme) -> str | None:
    """The package has no short last group."""
    if (width := scheme._fields.grouping.length) and shape[1] % width:
        return f"rows of {shape[1]} values are not whole groups of {width}"
    return None


def slots(entry: Entry, scheme: Scheme) -> dict[str, Slot]:
    """Describe the arrays that store a weight."""
    form, group, (rows, columns) = _format(scheme), scheme._fields.grouping, entry.shape
    scales = scale_shape(group, entry.shape)
    result = {"weight_scale": Slot(_scale_dtype(scheme, form), scales)}
    if form in (INT, FLOAT, MXFP8):
        result["weight"] = Slot(np.dtype(np.int8) if form == INT else _FP8, entry.shape)
    elif form == PACKED:
        result["weight_packed"] = Slot(_WORD, (rows, words(columns, scheme.bits)))
        result["weight_shape"] = Slot(np.dtype(np.int64), (2,))
    else:
        result["weight_packed"] = Slot(_BYTE, (rows, columns // 2))
    if form == NVFP4:
        result["weight_global_scale"] = Slot(np.dtype(np.float32), (1,))
    if scheme._fields.has_zero_point:
        result["weight_zero_point"] = Slot(_WORD, (words(rows, scheme.bits), scales[1]))
    return result


def is_fp8(scheme: Scheme) -> bool:
    """Whether the codes are floats of 8 bits."""
    return _format(scheme) in (FLOAT, MXFP8)


def suits_experts(scheme: Scheme) -> bool:
    """transformers decodes experts itself, and overlooks zero points and global scales."""
    form = _format(scheme)
    if form == FLOAT:
        return scheme.group in ("tensor", "row")
    return form in (PACKED, MXFP4) and not scheme._fields.has_zero_point


def _scale_dtype(scheme: Scheme, form: str) -> np.dtype[Any]:
    for name, dtype in _SCALE_DTYPES.items():
        if has_plain_scales(scheme, [name]):
            return FLOAT_DTYPES[dtype]
    return _FP8 if form == NVFP4 else _BYTE


def encode(weight: Quantized) -> dict[str, Array]:
    """Give the bytes of the arrays that `slots` describes."""
    scheme, form = weight.scheme, _format(weight.scheme)
    result: dict[str, Array] = {"weight_scale": weight._buffers["scales"]}
    if form in (INT, FLOAT, MXFP8):
        result["weight"] = weight.data
    elif form == PACKED:
        result["weight_packed"] = _as_words(weight.data, scheme)
        result["weight_shape"] = np.array(weight.shape, np.int64)
    else:
        result["weight_packed"] = weight.data
    if form == NVFP4:
        result["weight_global_scale"] = reciprocal(weight.outer_scales)
    if scheme._fields.has_zero_point:
        # Zero points are packed down the columns.
        columns = weight.zero_points.reshape(weight.shape[0], -1).T
        element = whole_numbers(scheme.kind, scheme.bits)
        packed = Quantized.from_parts(element, columns.shape, codes=columns).data
        result["weight_zero_point"] = np.ascontiguousarray(_as_words(packed, scheme).T)
    return result


def reciprocal(scale: Array) -> Array:
    """Turn an outer scale, which multiplies, into a global one, which divides; or back."""
    # A tensor of zeros has the outer scale 0, and an infinite inverse would make NaN of it.
    limits = np.finfo(np.float32)
    held = np.clip(np.asarray(scale, np.float32).reshape(1), limits.tiny, 1 / limits.tiny)
    inverse: Array = np.float32(1) / held
    return inverse


def _as_words(packed: Array, scheme: Scheme) -> Array:
    if scheme.kind == "int":
        packed = packed ^ SIGN_BITS[scheme.bits]
    if padding := -packed.shape[1] % _WORD.itemsize:
        packed = np.pad(packed, ((0, 0), (0, padding)))
    return packed.view(_WORD)


def skipping(layer: str, packed: Names) -> tuple[str | None, str]:
    """An item is a whole name, or else an expression."""
    is_taken = layer in packed or packed.any_ends(f".{layer}")
    return None if is_taken else rf"re:(.*\.)?{re.escape(layer)}$", layer


def describe(weights: Sequence[Entry], scheme: Scheme, skipped: list[str]) -> dict[str, object]:
    """Give the fields of the package's QuantizationConfig. Mixed schemes have one format."""
    layers: dict[Scheme, list[str]] = {}
    for entry in weights:
        layers.setdefault(entry.scheme or scheme, []).append(entry.name.removesuffix(".weight"))
    groups = (
        _group(own, names if len(layers) > 1 else ["Linear"]) for own, names in layers.items()
    )
    return {
        "quant_method": NAME,
        "format": _format(scheme),
        "quantization_status": "compressed",
        "config_groups": {f"group_{at}": group for at, group in enumerate(groups)},
        "ignore": skipped,
    }


def inputs_of(scheme: Scheme) -> Scheme | None:
    """What the package rounds the inputs of such a weight to."""
    if scheme.scale_format is None or not has_plain_scales(scheme, _SCALE_DTYPES):
        return None
    if _format(scheme) not in (INT, FLOAT):
        return None
    element = "e4m3" if scheme.kind == "float" else "int8"
    return derive(element, group=scheme._fields.grouping.length or "row")


def mixable(scheme: Scheme) -> list[Scheme]:
    """The schemes that one model may have beside `scheme`, which is int4 in groups."""
    longest = scheme._fields.grouping.length
    fours = [derive(scheme, group=length) for length in _USUAL_GROUPS if length <= longest]
    return [*fours, derive("int8", group=longest, scale_format=scheme.scale_format)]


def _group(scheme: Scheme, targets: list[str]) -> dict[str, object]:
    form, group = _format(scheme), scheme._fields.grouping
    element: dict[str, object] = {
        "num_bits": scheme.bits,
        "type": "float" if scheme.kind == "float" else "int",
    }
    stored = {**element, "symmetric": not scheme._fields.has_zero_point, "dynamic": False}
    stored |= _strategy(group)
    if form == NVFP4:
        stored |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif form in (MXFP4, MXFP8):
        stored["scale_dtype"] = "torch.uint8"
    inputs = None
    if form in (INT, FLOAT):
        # Dynamic scales need no calibration. They span the same columns as the weights' do.
        width = group.length
        strategy = _strategy(Grouping("run", width)) if width else {"strategy": "token"}
        inputs = {**element, "symmetric": True, "dynamic": True, **strategy}
    return {"targets": targets, "weights": stored, "input_activations": inputs, "format": form}


def _strategy(group: Grouping) -> dict[str, object]:
    if group.kind == "run":
        return {"strategy": "group", "group_size": group.length}
    if group.kind == "tile":
        return {"strategy": "block", "block_structure": [group.rows, group.length]}
    return {"strategy": "channel" if group.kind == "row" else "tensor"}

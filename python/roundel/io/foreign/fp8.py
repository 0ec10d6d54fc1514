"""Reading FP8 checkpoints: a scale for each tile, as in DeepSeek-V3, or for a whole weight."""

import math

import numpy as np

from roundel._fold import Fold
from roundel._quantized import Quantized
from roundel._scheme import Grouping, Scheme, derive
from roundel.io.entries import FLOAT_DTYPES, Entry, naming
from roundel.io.foreign.arrays import (
    POWER_DTYPES,
    SCALE_DTYPES,
    Arrays,
    Settings,
    as_bytes,
    check_shape,
)

_Tile = tuple[int, int]

_ELEMENTS = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
# Writers differ in the name, but each of these multiplies the codes.
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
_INPUT_SCALES = ("activation_scale", "input_scale", "qscale_act")
_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "output_scale")
_FP4_TILE = (1, 32)


def claim(arrays: Arrays, settings: Settings) -> None:
    """Turn each FP8 weight and its scales into one entry."""
    _check_settings(arrays, settings)
    tile = _read_tile(settings)
    # DeepSeek-V4 keeps its experts in e2m1, two to an int8.
    has_fp4 = "fp4" in (settings.get("expert_dtype"), arrays.config.get("expert_dtype"))
    for codes in arrays.unclaimed():
        is_fp4 = has_fp4 and codes.dtype.name == "int8"
        if is_fp4 or codes.dtype.name in _ELEMENTS:
            with naming(f"fp8 weight {codes.name!r}"):
                _claim_weight(arrays, arrays.take(codes.name), _FP4_TILE if is_fp4 else tile)
                _claim_inputs(arrays, codes, settings.get("activation_scheme") == "static")


def _check_settings(arrays: Arrays, settings: Settings) -> None:
    # The arrays have the usual names and shapes, so only this key tells them apart.
    if "weight_scale_semantics" in settings:
        raise ValueError(
            "Roundel does not read GPTQModel's fp8 checkpoints (weight_scale_semantics), whose "
            "scales divide the codes"
        )
    for suffix in _CACHE_SCALES:
        if layers := arrays.layers_with(suffix):
            name = f"{layers[0]}.{suffix}"
            raise ValueError(
                f"Roundel does not read fp8 checkpoints with a quantized cache ({name!r})"
            )


def _read_tile(settings: Settings) -> _Tile | None:
    match settings.get("weight_block_size"):
        case None:
            return None
        case [int(height), int(width)] if 0 < min(height, width) <= max(height, width) < 2**31:
            return int(height), int(width)
        case other:
            raise ValueError(
                f"weight_block_size is {other!r:.60}, but must be two integers, 1 to 2^31 - 1"
            )


def _scale_names(weight: str, suffixes: tuple[str, ...]) -> list[str]:
    """A layer's scales are beside its `weight`, and those of a stack are named after it."""
    if weight.rpartition(".")[2] == "weight":
        return [weight.removesuffix("weight") + suffix for suffix in suffixes]
    return [f"{weight}_{suffix.removeprefix('weight_')}" for suffix in suffixes]


def _claim_weight(arrays: Arrays, codes: Entry, tile: _Tile | None) -> None:
    if len(codes.shape) not in (2, 3) or not codes.size:
        raise ValueError(
            f"it has shape {list(codes.shape)}, but must be a matrix or a stack of them"
        )
    names = _scale_names(codes.name, _WEIGHT_SCALES)
    name = next((name for name in names if name in arrays), names[0])
    scales = arrays.take(name, (*SCALE_DTYPES, *POWER_DTYPES))
    element = codes.dtype.name if codes.dtype.name in _ELEMENTS else "e2m1"
    experts, rows, row_bytes = (1, *codes.shape)[-3:]
    columns = 2 * row_bytes if element == "e2m1" else row_bytes
    shape = experts * rows, columns
    fold = Fold((experts, rows, columns), (2,)) if len(codes.shape) == 3 else None

    # Which row of the stored scales serves each row of the matrix's tiles.
    group, chosen = Grouping("tensor"), np.zeros(1, np.intp)
    if scales.size != 1:
        height, width = _find_tile(scales, (experts, rows, columns), tile)
        per_expert = -(-rows // height)
        check_shape(scales, (experts, per_expert, -(-columns // width)))
        # A tile must not reach into the next expert, so lower ones may have to share its scale.
        step = height if experts == 1 else math.gcd(height, rows)
        starts = np.arange(0, shape[0], step)
        chosen = starts // rows * per_expert + starts % rows // height
        if step > 1:
            group = Grouping("tile", width, step)
        else:
            group = Grouping("run", width) if tile else Grouping("row")

    is_power = scales.dtype.name in POWER_DTYPES
    rule, stored = ("pow2", "e8m0") if is_power else (None, scales.dtype.name)
    scheme = derive(element, group=group, scale=rule, scale_format=Scheme(stored))
    dtype = arrays.dtype or (FLOAT_DTYPES["bfloat16"] if is_power else scales.dtype)

    def read() -> Quantized:
        buffers = {
            "codes": codes.read().view(np.uint8).reshape(shape[0], row_bytes),
            "scales": as_bytes(scales.read().reshape(chosen[-1] + 1, -1)[chosen]),
        }
        return Quantized._from_buffers(scheme, shape, dtype, "native", buffers)

    arrays.put(Entry(codes.name, shape, dtype, read, scheme, fold=fold), codes)


def _find_tile(scales: Entry, stack: tuple[int, int, int], stated: _Tile | None) -> _Tile:
    experts, rows, columns = stack
    if stated is not None:
        return stated
    if scales.size == experts:
        return rows, columns
    # transformers joins each expert's gate and up projections, and each keeps its own scale.
    if scales.shape == (experts, 2, 1) and rows % 2 == 0:
        return rows // 2, columns
    if scales.name.endswith("weight_scale") and scales.shape == (rows, 1):
        return 1, columns
    raise ValueError(
        f"{scales.name!r} has shape {list(scales.shape)}, but must be a single scale unless the "
        "quantization_config has a weight_block_size"
    )


def _claim_inputs(arrays: Arrays, weight: Entry, is_static: bool) -> None:
    names = _scale_names(weight.name, _INPUT_SCALES)
    layer = weight.name.removesuffix(".weight")
    # A layer has one scheme for its inputs, so the experts of a stack keep theirs in floats.
    if is_static and len(weight.shape) == 2 and "emb" not in layer.rpartition(".")[2]:
        name = next((name for name in names if name in arrays), names[0])
        scale = float(arrays.take(name, SCALE_DTYPES, ()).read().item())
        if not 0 < scale < math.inf:
            raise ValueError(f"{name!r} is {scale}, but must be positive and finite")
        element = weight.dtype.name if weight.dtype.name in _ELEMENTS else "e4m3"
        arrays.activations[layer] = derive(element, scale=scale, overflow="saturate")
    for name in names:
        arrays.discard(name)

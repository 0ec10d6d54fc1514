"""Reading GPTQ checkpoints, as AutoGPTQ, GPTQModel and AutoRound write them."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from roundel._arrays import Array
from roundel.io.entries import Encoding, Entry, naming, total_bytes
from roundel.io.foreign import grouped_integers as integers
from roundel.io.foreign.arrays import Arrays, Settings, as_bytes, check_shape, matrix_shape
from roundel.io.foreign.grouped_integers import Geometry

_FORMS = ("gptq", "gptq_v2")
_WIDTHS = (2, 3, 4, 8)


def claim(arrays: Arrays, settings: Settings) -> None:
    """Turn the arrays of each quantized layer into one entry."""
    integers.check_form(settings, "gptq", _FORMS)
    for layer in arrays.layers_with("qweight"):
        with naming(f"gptq layer {layer!r}"):
            _claim_layer(arrays, layer, {**settings, **_overrides(layer, settings)})
    if layers := arrays.layers_with("scales"):
        raise ValueError(f"gptq layer {layers[0]!r} has scales, but no qweight")


def _overrides(layer: str, settings: Settings) -> Settings:
    """Give the layer's own settings: those of the first pattern in `dynamic` that it matches."""
    rules = settings.get("dynamic") or {}
    if not isinstance(rules, dict) or not all(isinstance(rule, dict) for rule in rules.values()):
        raise ValueError(f"dynamic must map patterns to JSON objects, but is {rules!r:.60}")
    for pattern, rule in rules.items():
        # "-:" marks layers that stay floats, so it says nothing about one that has codes.
        if not pattern.startswith("-:") and _matches(pattern.removeprefix("+:"), layer):
            return dict(rule)
    return {}


def _matches(pattern: str, layer: str) -> bool:
    try:
        return bool(re.match(pattern, layer))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.60} in dynamic is not a pattern ({error})") from error


def _claim_layer(arrays: Arrays, layer: str, settings: Settings) -> None:
    is_offset = integers.check_form(settings, "gptq", _FORMS) == "gptq"
    bits, group_size = integers.read_sizes(settings, _WIDTHS)
    codes = arrays.take(f"{layer}.qweight", ["int32"])
    words, outputs = matrix_shape(codes.shape, codes.name)
    index = None
    if f"{layer}.g_idx" in arrays or (settings.get("desc_act") and group_size != -1):
        index = arrays.take(f"{layer}.g_idx", ["int32", "int64"])
    geometry = Geometry(
        outputs, words * 32 // bits if index is None else index.size, bits, group_size
    )
    check_shape(codes, (geometry.words(geometry.inputs), outputs))
    scales, zeros = integers.take_scales(arrays, layer, geometry)

    def read_data() -> Array:
        return integers.row_bytes(codes.read().T, geometry.inputs, bits)

    def read_zero_points() -> Array:
        return _zero_points(zeros.read().reshape(geometry.groups, -1), geometry, is_offset)

    entry = integers.weight(arrays, layer, geometry, scales, read_data, read_zero_points)
    if index is not None and _is_reordered(index, geometry):
        parts = [codes, zeros, scales, index]
        encoding = Encoding(
            f"gptq{bits}_act_order",
            total_bytes(parts),
            lambda: np.concatenate([as_bytes(part.read()) for part in parts]),
        )
        read = _reordered(entry, geometry, index, read_data, scales, read_zero_points)
        entry = replace(entry, read=read, scheme=None, encoding=encoding)
    arrays.put(entry, codes)


def _zero_points(words: Array, geometry: Geometry, is_offset: bool) -> Array:
    bits, count = geometry.bits, geometry.outputs
    # The first format stores each less one. GPTQModel subtracts from a whole word at once where
    # no field crosses words, so a zero point of 0 borrows from its neighbour.
    if is_offset and bits != 3:
        words = words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1))
    points = integers.unpack(integers.row_bytes(words, count, bits), count, bits)
    return (points + 1) & 7 if is_offset and bits == 3 else points


def _is_reordered(index: Entry, geometry: Geometry) -> bool:
    """Whether the groups are other than runs of inputs, whatever `desc_act` says."""
    groups = index.read().reshape(-1)
    if (wrong := groups[(groups < 0) | (groups >= geometry.groups)]).size:
        raise ValueError(
            f"{index.name!r} holds {wrong[0]}, but the groups are 0 to {geometry.groups - 1}"
        )
    return not np.array_equal(groups, np.arange(geometry.inputs) // geometry.run)


def _reordered(
    weight: Entry,
    geometry: Geometry,
    index: Entry,
    read_data: Callable[[], Array],
    scales: Entry,
    read_zero_points: Callable[[], Array],
) -> Callable[[], Array]:
    """No scheme has groups of scattered inputs, so such a weight is given as floats."""

    def read() -> Array:
        groups = index.read().reshape(-1)
        factors = scales.read().reshape(geometry.groups, -1).T.astype(np.float32, order="C")
        values = integers.unpack(read_data(), geometry.inputs, geometry.bits).astype(np.float32)
        values -= read_zero_points().T.take(groups, axis=1)
        with np.errstate(all="ignore"):  # A scale may be any bits at all.
            values *= factors.take(groups, axis=1)
            return values.astype(weight.dtype, copy=False)

    return read

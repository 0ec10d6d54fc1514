"""Reading the checkpoints of the compressed-tensors package."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from roundel._arrays import Array
from roundel._quantized import Quantized
from roundel._scheme import Grouping, Scheme, derive
from roundel.io.entries import FLOAT_DTYPES, Entry, naming
from roundel.io.foreign import compressed_tensors as forms
from roundel.io.foreign import layers
from roundel.io.foreign.arrays import SCALE_DTYPES, Arrays, as_bytes, check_shape, matrix_shape
from roundel.io.foreign.schemes import whole_numbers

_Fields = Mapping[str, Any]

_FORMATS = (
    *(forms.INT, forms.FLOAT, forms.PACKED, forms.MXFP4, forms.NVFP4, forms.MXFP8),
    *("naive-quantized", "mixed-precision"),
)
_ELEMENTS = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "e4m3", ("float", 4): "e2m1"}
_FP8 = "float8_e4m3fn"


class _Arguments(NamedTuple):
    """The package's description of weights or activations, in Roundel's terms."""

    element: str
    group: Grouping
    symmetric: bool
    has_global_scale: bool

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("int")


def claim(arrays: Arrays, settings: _Fields) -> None:
    """Turn the arrays of each quantized layer into one entry, and note the inputs' schemes."""
    _check_settings(settings)
    groups = [
        _fields(group, f"config group {name!r}")
        for name, group in _fields(settings.get("config_groups"), "config_groups").items()
    ]
    for layer in arrays.layers_with("weight_scale"):
        with naming(f"layer {layer!r}"):
            group = _find_group(layer, groups)
            _check_format(group.get("format") or settings.get("format"))
            if group.get("output_activations"):
                raise _unread("quantized outputs (output_activations)")
            weights = _fields(group.get("weights"), "weights")
            reordered = weights.get("actorder") not in (None, False, "weight", "static")
            if reordered or f"{layer}.weight_g_idx" in arrays:
                raise _unread("activation ordering (actorder, weight_g_idx)")
            _claim_weight(arrays, layer, _arguments(weights))
            if inputs := group.get("input_activations"):
                fields = _fields(inputs, "the inputs")
                arrays.activations[layer] = _claim_inputs(arrays, layer, fields)
            # The package passes over these where the group does not call for them.
            arrays.discard(f"{layer}.input_scale")
            arrays.discard(f"{layer}.input_zero_point")


def _unread(what: str) -> ValueError:
    return ValueError(f"Roundel does not read {forms.NAME} checkpoints with {what}")


def _fields(value: object, name: str) -> _Fields:
    if not isinstance(value, dict):
        raise ValueError(f"{name} in config.json must be a JSON object, not {value!r:.60}")
    return value


def _check_settings(settings: _Fields) -> None:
    sparsity = _fields(settings.get("sparsity_config") or {}, "sparsity_config")
    if (form := sparsity.get("format", "dense")) != "dense":
        raise _unread(f"sparsity ({form!r:.60})")
    if settings.get("transform_config"):
        raise _unread("transforms (transform_config)")
    if settings.get("kv_cache_scheme"):
        raise _unread("a quantized cache (kv_cache_scheme)")


def _check_format(form: object) -> None:
    if form not in _FORMATS:
        raise _unread(f"the format {form!r:.60}")


def _find_group(layer: str, groups: list[_Fields]) -> _Fields:
    """A layer's own name wins over a pattern, and a pattern over its class."""
    targets: dict[str, _Fields] = {}
    for group in groups:
        if not isinstance(listed := group.get("targets"), list):
            raise ValueError(f"targets in config.json must be a list, not {listed!r:.60}")
        targets |= dict.fromkeys(map(str, listed), group)
    try:
        patterns = [t for t in sorted(targets) if t.startswith("re:") and re.match(t[3:], layer)]
    except re.error as error:
        raise ValueError(f"the target {error.pattern!r:.60} is not a pattern ({error})") from error
    classes = ["Embedding", "Linear"] if layers.is_embedding(layer) else ["Linear"]
    for target in (layer, *patterns, *classes):
        if target in targets:
            return targets[target]
    raise ValueError("it has scales, but no config group in config.json targets it")


def _arguments(fields: _Fields) -> _Arguments:
    kind, bits = str(fields.get("type", "int")).lower(), fields.get("num_bits", 8)
    element = _ELEMENTS.get((kind, bits)) if isinstance(bits, int) else None
    if element is None:
        raise _unread(f"{bits!r:.20}-bit {kind:.20} values")
    size, tile = fields.get("group_size"), fields.get("block_structure")
    strategy = fields.get("strategy") or (
        "channel" if size == -1 else "group" if size else "tensor"
    )
    match strategy, size, tile:
        case "tensor", _, _:
            group = Grouping("tensor")
        case "channel" | "token", _, _:
            group = Grouping("row")
        case "group" | "tensor_group", int(), _ if size > 0:
            group = Grouping("run", int(size))
        case "block", _, [int(height), int(width)] if min(height, width) > 0:
            group = Grouping("tile", int(width), int(height))
        case _:
            raise _unread(f"strategy {strategy!r:.30}, group_size {size!r:.20}, block {tile!r:.30}")
    result = _Arguments(
        element, group, bool(fields.get("symmetric", True)), strategy == "tensor_group"
    )
    if not (result.symmetric or result.is_integer):
        raise _unread("asymmetric floats")
    if result.has_global_scale and element != "e2m1":
        raise _unread(f"a global scale on {element}")
    return result


def _claim_weight(arrays: Arrays, layer: str, arguments: _Arguments) -> None:
    codes, shape, read_codes = _claim_codes(arrays, layer, arguments)
    shape_of_scales = forms.scale_shape(arguments.group, shape)
    dtypes = [_FP8] if arguments.has_global_scale else [*SCALE_DTYPES, "uint8"]
    scales = arrays.take(f"{layer}.weight_scale", dtypes, shape_of_scales)
    scheme = _weight_scheme(arguments, scales.dtype.name)
    dtype = arrays.dtype or FLOAT_DTYPES.get(scales.dtype.name, FLOAT_DTYPES["float32"])
    parts: dict[str, Callable[[], Array]] = {"codes": read_codes}
    parts["scales"] = lambda: as_bytes(scales.read())
    if arguments.has_global_scale:
        divisor = arrays.take(f"{layer}.weight_global_scale", ["float32"], ())
        parts["outer_scales"] = lambda: as_bytes(forms.reciprocal(divisor.read()))
    if arguments.symmetric:
        arrays.discard(f"{layer}.weight_zero_point")  # Early versions stored zeros.
    else:
        parts["zero_points"] = _claim_zero_points(arrays, layer, scheme, shape_of_scales)

    def read() -> Quantized:
        buffers = {name: part() for name, part in parts.items()}
        return Quantized._from_buffers(scheme, shape, dtype, "native", buffers)

    arrays.put(Entry(f"{layer}.weight", shape, dtype, read, scheme), codes)


def _weight_scheme(arguments: _Arguments, scale_dtype: str) -> Scheme:
    if arguments.has_global_scale:
        return derive("nvfp4", group=arguments.group)
    rule, stored = ("pow2", "e8m0") if scale_dtype == "uint8" else (None, scale_dtype)
    if not arguments.symmetric:
        if rule is not None:
            raise _unread("zero points under power-of-two scales")
        rule = "minmax"
    return derive(
        arguments.element,
        group=arguments.group,
        scale=rule,
        scale_format=Scheme(stored),
        # The package's symmetric integers use the most negative code too.
        symmetric=False if arguments.is_integer else None,
    )


def _claim_codes(
    arrays: Arrays, layer: str, arguments: _Arguments
) -> tuple[Entry, tuple[int, int], Callable[[], Array]]:
    element, packed = arguments.element, f"{layer}.weight_packed"
    if element == "e2m1":
        codes = arrays.take(packed, ["uint8"])
        rows, pairs = matrix_shape(codes.shape, packed)
        return codes, (rows, 2 * pairs), codes.read
    if packed not in arrays or element == "e4m3":
        codes = arrays.take(f"{layer}.weight", ["int8" if arguments.is_integer else _FP8])
        shape = matrix_shape(codes.shape, codes.name)
        return codes, shape, lambda: _pack(codes.read(), element)
    sizes = arrays.take(f"{layer}.weight_shape", ["int64", "int32"], (2,))
    shape, bits = matrix_shape(sizes.read().tolist(), sizes.name), Scheme(element).bits
    codes = arrays.take(packed, ["int32"], (shape[0], forms.words(shape[1], bits)))
    return codes, shape, lambda: _from_words(codes.read(), shape, bits)


def _pack(codes: Array, element: str) -> Array:
    """Give the native bytes of codes that take a byte each."""
    if element != "int4":
        return codes.view(np.uint8)
    data: Array = Quantized.from_parts("int4:scale=1", codes.shape, codes=codes).data
    return data


def _from_words(words: Array, shape: tuple[int, int], bits: int) -> Array:
    """Give the native bytes of integers that are packed along the rows of `words`."""
    rows, columns = shape
    used = words.reshape(rows, -1).view(np.uint8)[:, : -(-columns * bits // 8)]
    data: Array = np.bitwise_xor(used, forms.SIGN_BITS[bits], order="C")
    if columns * bits % 8:
        data[:, -1] &= 0x0F  # Padding is zero bits.
    return data


def _claim_zero_points(
    arrays: Arrays, layer: str, scheme: Scheme, shape: tuple[int, ...]
) -> Callable[[], Array]:
    stored = arrays.take(f"{layer}.weight_zero_point", ["int8", "int32"])
    rows, groups = (*shape, 1)[:2]
    is_packed, element = stored.dtype == np.int32, f"int{scheme.bits}"
    expected = (forms.words(rows, scheme.bits) if is_packed else rows, groups)
    check_shape(stored, expected)

    def read() -> Array:
        points = stored.read().reshape(expected)
        if is_packed:  # Down the columns.
            data = _from_words(np.ascontiguousarray(points.T), (groups, rows), scheme.bits)
            points = Quantized.from_parts(
                whole_numbers("int", scheme.bits), (groups, rows), data
            ).codes.T
        return _pack(points.reshape(-1), element)

    return read


def _claim_inputs(arrays: Arrays, layer: str, fields: _Fields) -> Scheme:
    arguments = _arguments(fields)
    element, group = arguments.element, arguments.group
    if arguments.has_global_scale:
        divisor = arrays.take(f"{layer}.input_global_scale", ["float32"], ()).read()
        outer = forms.reciprocal(divisor).item()
        return derive("nvfp4", group=group, scale_format=derive("e4m3", scale=outer))
    if fields.get("dynamic"):
        if element == "e2m1" or "uint8" in str(fields.get("scale_dtype")):
            return derive(element, group=group, scale="pow2_even", scale_format=Scheme("e8m0"))
        return derive(element, group=group, scale=None if arguments.symmetric else "minmax")
    if group.kind != "tensor":
        raise _unread("static input scales for less than a whole tensor")
    scale = float(arrays.take(f"{layer}.input_scale", FLOAT_DTYPES, ()).read().item())
    if arguments.symmetric:
        return derive(element, scale=scale)
    zero_point = arrays.take(f"{layer}.input_zero_point", ["int8", "int32"], ())
    return derive(element, scale=scale, zero_point=zero_point.read().item())

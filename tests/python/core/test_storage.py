"""Packed bytes: any of them decode as documented, and the GGUF layout."""

import math

import numpy as np
import pytest

import roundel
from oracle import samples
from oracle.bits import assert_same
from oracle.compare import check, check_parts
from oracle.elements import decode
from oracle.formats import NAMED, PRESETS, Integer, Recipe
from oracle.layout import gguf_blocks, group_numbers, unpack
from oracle.precision import DTYPES, largest, narrow, widen
from oracle.scales import combine
from oracle.schemes import Parts, quantize


def any_values(rng, element, shape):
    return decode(element, rng.integers(2**element.bits, size=math.prod(shape))).reshape(shape)


class AnyBytes:
    """Random buffers for a tensor, and the parts that they hold."""

    def __init__(self, rng, recipe, shape):
        self.rng, self.buffers = rng, {}
        self.parts = Parts(recipe, shape, self.fill("codes", recipe.element, shape).ravel())
        if recipe.computed:
            self.fill_scales(recipe, group_numbers(shape, recipe.group)[1])
        elif recipe.scale:
            self.parts.scales = np.array(recipe.scale, np.float32)
            self.parts.zero_points = np.array(recipe.zero_point) if recipe.zero_point else None

    def fill(self, name, element, shape):
        *rows, width = shape if shape and name == "codes" else (math.prod(shape),)
        size = (*rows, math.ceil(width * element.bits / 8))
        self.buffers[name] = self.rng.integers(256, size=size, dtype=np.uint8)
        codes = unpack(self.buffers[name], (*rows, width), element.bits)
        return decode(element, codes).reshape(shape)

    def fill_scales(self, recipe, shape):
        parts = self.parts
        parts.scales = self.fill_levels("scales", recipe.storage, shape)
        if recipe.scale == "minmax":
            parts.zero_points = self.fill("zero_points", recipe.element, shape).astype(np.int64)
        if recipe.scale == "range":
            parts.offsets = self.fill_levels("offsets", recipe.offset_storage, shape)

    def fill_levels(self, name, storage, shape):
        values = self.fill(name, storage.element, shape)
        if storage.computed:
            numbers, outer_shape = group_numbers(shape, storage.group)
            outer = self.fill(f"outer_{name}", storage.storage.element, outer_shape)
            values = combine(values, outer.ravel()[numbers].reshape(shape))
        elif storage.scale:
            values = combine(values, storage.scale)
        return narrow(widen(values), np.float32)


def check_any_bytes(rng, recipe, shape):
    stored = AnyBytes(rng, recipe, shape)
    parts, text = stored.parts, str(recipe)
    raw = roundel.Quantized._from_buffers(text, shape, np.float32, "native", stored.buffers)
    for dtype in DTYPES:
        label = f"{text} {list(shape)} as {dtype}"
        assert_same(raw.dequantize(dtype), parts.values(dtype), label, parts.elements)


@pytest.mark.parametrize("name", [name for name in NAMED if NAMED[name].element.bits <= 16])
def test_every_code_of_a_named_format(name):
    element = NAMED[name].element
    codes = np.arange(2**element.bits, dtype=np.uint8 if element.bits <= 8 else np.uint16)
    quantized = roundel.Quantized.from_parts(name, codes.shape, codes=codes, dtype=np.float32)
    for dtype in DTYPES:
        assert_same(quantized.dequantize(dtype), narrow(decode(element, codes), dtype), name, codes)


@pytest.mark.parametrize("name", PRESETS)
def test_any_bytes_under_a_preset(rng, name):
    check_any_bytes(rng, PRESETS[name], (40, 1031))


@pytest.mark.parametrize("batch", range(10))
def test_any_bytes_under_random_schemes(rng, batch):
    for _ in range(8):
        shape = samples.random_shape(rng)
        for recipe in (
            samples.random_unscaled(rng, samples.random_float(rng)),
            samples.random_unscaled(rng, samples.random_fixed(rng)),
            samples.random_fixed_scale(rng),
            samples.random_computed_scale(rng, shape, levels=1),
            samples.random_computed_scale(rng, shape, levels=2),
        ):
            check_any_bytes(rng, recipe, shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("text", ["int8:", "e4m3:", "float:exp=4,man=3,bias=121,"])
def test_infinite_scales_saturate(text, dtype):
    """quantize never stores one, but a file may."""
    buffers = {"codes": np.uint8([1, 0x81, 0]), "scales": np.float16([np.inf]).view(np.uint8)}
    text += "scale=absmax,scale_format=(fp16)"
    quantized = roundel.Quantized._from_buffers(text, (3,), dtype, "native", buffers)
    assert_same(quantized.dequantize(), narrow(np.array([1, -1, np.nan]) * largest(dtype), dtype))


def check_rebuilt(text, x):
    quantized = roundel.quantize(x, text, seed=0)
    parts = {
        name: getattr(quantized, name)
        for name in ("scales", "zero_points", "outer_scales", "offsets", "outer_offsets")
    }
    for payload in ({"data": quantized.data}, {"codes": quantized.codes}):
        rebuilt = roundel.Quantized.from_parts(text, x.shape, **payload, **parts, dtype=x.dtype)
        assert_same(rebuilt.data, quantized.data, text)
        assert_same(rebuilt.dequantize(), quantized.dequantize(), text)


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("batch", range(5))
def test_parts_of_any_result_rebuild_it(rng, levels, batch):
    for _ in range(30):
        shape = samples.random_shape(rng)
        recipe = samples.random_computed_scale(rng, shape, levels)
        x = samples.hostile(rng, shape, samples.pick(rng, *DTYPES), recipe.group, finite=True)
        check_rebuilt(str(recipe), x if recipe.element.signed else np.abs(x))


def test_parts_rebuild_a_result_whose_scale_was_held_at_the_largest_float32():
    check_rebuilt("int8:scale_format=(e8m0:scale=3)", np.array([1e300]))


@pytest.mark.parametrize("bits", range(1, 33))
def test_rows_of_every_width_are_padded_with_zeros(rng, bits):
    element = Integer(bits, fl=0)
    for width in (1, 2, 3, 7, 8, 9, 31, 33):
        check(Recipe(element), any_values(rng, element, (3, width)))


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 7, 9, 12, 17, 30])
def test_short_rows_are_packed_across_spans(rng, bits):
    recipe = Recipe(Integer(bits, fl=0))
    for width in (1, 9, 27, 1021):
        shape = (2200 // width + 2, width)
        check(recipe, any_values(rng, recipe.element, shape))
        check_any_bytes(rng, recipe, shape)


def test_bytes_worked_by_hand():
    nibbles = roundel.quantize(np.float32([[1, -1, 7], [-8, 2, 3]]), "int4:scale=1")
    assert nibbles.data.tobytes() == bytes([0xF1, 0x07, 0x28, 0x03])
    sixes = roundel.quantize(np.float32([1, -1, 0, 31]), "int6:scale=1")
    assert sixes.data.tobytes() == bytes([0b11_000001, 0b0000_1111, 0b011111_00])


@pytest.mark.parametrize(
    ("scheme", "nbytes"),
    [
        ("e2m1", 3 * 17),
        ("mxfp6", 3 * 25 + 6),
        ("q4_0", 3 * 17 + 6 * 2),
        ("uint3:group=row", 3 * 13 + 3 * 4 + 2),
        ("nvfp4", 3 * 17 + 9 + 4),
        ("int8:scale=0.5,zero_point=3", 3 * 33),
    ],
)
def test_storage_takes_only_its_bits(scheme, nbytes):
    assert roundel.quantize(np.ones((3, 33), np.float32), scheme).nbytes == nbytes


@pytest.mark.parametrize(
    "recipe",
    [PRESETS["q8_0"], PRESETS["q4_0"], PRESETS["q4_0"].but(rounding="nearest", scale="absmax")],
    ids=["q8_0", "q4_0", "another int4"],
)
@pytest.mark.parametrize("shape", [(32,), (3, 5, 96), (0, 32), (70, 2048)], ids=str)
def test_gguf_layout(rng, recipe, shape):
    x = samples.hostile(rng, shape, np.dtype(np.float32), "32")
    expected = quantize(recipe, x)
    blocks = roundel.quantize(x, str(recipe)).to_layout("gguf")
    wanted = gguf_blocks(expected.codes, expected.scales, recipe.element.bits)
    assert_same(blocks.data.ravel(), wanted)
    assert_same(blocks.codes, expected.codes)
    assert_same(blocks.scales, expected.scales)
    assert_same(blocks.dequantize(), expected.values(x.dtype))
    check_parts(blocks.to_layout("native"), expected, x, str(recipe))

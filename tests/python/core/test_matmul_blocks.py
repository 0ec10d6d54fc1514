"""Matmuls on GGUF's block types, other than q4_0, q8_0 and mxfp4."""

import copy
import pickle

import numpy as np
import pytest

import roundel
from oracle import packed_products as oracle
from oracle.bits import assert_same
from oracle.formats import PRESETS, Integer, Recipe
from oracle.precision import widen
from oracle.schemes import quantize

INT8 = Recipe(Integer(8, symmetric=True), scale="absmax", group="32")
UINT8 = Recipe(Integer(8, signed=False), scale="minmax", group="row")
LAYOUTS = "native", "gguf", "prepared"
each_type = pytest.mark.parametrize("name", oracle.GGUF_BLOCKS)


def sample(rng, *shape):
    return (rng.standard_normal(shape) * rng.uniform(0.1, 2, shape)).astype(np.float32)


@each_type
def test_every_layout_gives_the_bits_of_the_formula(rng, name):
    w = sample(rng, 37, 768)
    parts, packed = quantize(PRESETS[name], w), roundel.quantize(w, name)
    for recipe, rows, kind in [
        (INT8, 1, "block"),
        (INT8, 35, "block"),
        (INT8.but(group="row"), 2, "block"),
        (PRESETS["mxfp4"], 3, "block"),
        (UINT8, 1, "float"),
        (UINT8, 3, "float"),
    ]:
        x = sample(rng, rows, 768)
        assert oracle.kind_of(quantize(recipe, x), parts) == kind
        expected = oracle.sums(quantize(recipe, x), parts)
        for layout in LAYOUTS:
            y = roundel.matmul(x, packed.to_layout(layout), activations=str(recipe))
            assert_same(y, expected, f"{rows} rows of {recipe} in {layout}")


@each_type
@pytest.mark.parametrize("rows", [1, 2, 9])
def test_float_activations_stay_within_the_documented_bound(rng, name, rows):
    x, packed = sample(rng, rows, 1280), roundel.quantize(sample(rng, 70, 1280), name)
    values = widen(packed.dequantize())
    bound = (1280 + 4) * 2.0**-24 * (np.abs(widen(x)) @ np.abs(values).T)
    for layout in LAYOUTS:
        y = roundel.matmul(x, packed.to_layout(layout))
        assert (np.abs(y - widen(x) @ values.T) <= bound).all()


@each_type
@pytest.mark.parametrize("width", [512, 576])
def test_preparing_loses_nothing(rng, name, width):
    w = sample(rng, 21, width)
    packed = roundel.quantize(w, name)
    prepared = packed.to_layout("prepared")
    assert prepared.nbytes <= (1.04 if width == 512 else 1.1) * packed.nbytes * 32 / 21
    assert prepared.to_layout("native") == packed
    assert pickle.loads(pickle.dumps(prepared)) == prepared
    assert_same(prepared.dequantize(), packed.dequantize())
    rewritten = roundel.quantize(-w, name, out=copy.deepcopy(prepared))
    assert rewritten == roundel.quantize(-w, name).to_layout("prepared")


@pytest.mark.parametrize("name", ["q2_k", "q4_k", "q6_k", "iq4_xs"])
@pytest.mark.parametrize(("width", "kind"), [(288, "block"), (272, "float")])
def test_rows_that_are_not_whole_blocks(rng, name, width, kind):
    x, w = sample(rng, 2, width), sample(rng, 19, width)
    parts, packed = (quantize(INT8, x), quantize(PRESETS[name], w)), roundel.quantize(w, name)
    assert oracle.kind_of(*parts) == kind
    assert_same(roundel.matmul(x, packed, activations=str(INT8)), oracle.sums(*parts))
    if kind == "float":
        with pytest.raises(ValueError, match="multiple of 32"):
            packed.to_layout("prepared")

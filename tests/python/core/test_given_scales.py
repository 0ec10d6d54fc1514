"""`quantize(..., scales=)`: codes under scales that were chosen from other values."""

import numpy as np
import pytest
import torch

import roundel
from oracle import samples
from oracle.bits import assert_same
from oracle.compare import check_parts
from oracle.formats import PRESETS, Codebook, Recipe
from oracle.precision import DTYPES, narrow
from oracle.schemes import quantize, quantize_under


def check(rng, recipe, shape, dtype):
    first, second = (narrow(rng.standard_normal(shape) * size, dtype) for size in (1, 3))
    first.reshape(-1)[:64] = 0
    given = roundel.quantize(first, str(recipe), seed=0)
    ours = roundel.quantize(second, str(recipe), scales=given, seed=1)
    expected = quantize_under(quantize(recipe, first, seed=0), second, seed=1)
    check_parts(ours, expected, second, f"{recipe} on {dtype}{list(shape)}")
    assert given == roundel.quantize(first, str(recipe), seed=0)


@pytest.mark.parametrize("name", PRESETS)
def test_presets(rng, name):
    for dtype in DTYPES:
        check(rng, PRESETS[name], (7, 160), dtype)


@pytest.mark.parametrize("table", [(-3, -1, 0, 2), (-3, -1, 0.5, 2)])
@pytest.mark.parametrize("mode", ["nearest", "down"])
def test_codebooks_with_and_without_zero(rng, table, mode):
    recipe = Recipe(Codebook.of(table), mode, scale="absmax", group="32")
    for dtype in DTYPES:
        check(rng, recipe, (7, 160), dtype)


@pytest.mark.parametrize("levels", [1, 2])
def test_random_schemes(rng, levels):
    for _ in range(60):
        shape = samples.random_shape(rng)
        recipe = samples.random_computed_scale(rng, shape, levels).but(overflow="saturate")
        if recipe.element.signed or recipe.scale in ("minmax", "range"):  # Else negatives are NaN.
            check(rng, recipe, shape, samples.pick(rng, *DTYPES))


def test_an_array_of_scales_clips_what_it_does_not_reach():
    x = np.array([[1.0, -70.0, 300.0], [1.0, -70.0, 300.0]], np.float32)
    ours = roundel.quantize(x, "int8:group=row", scales=[0.5, 4.0])
    assert ours.codes.tolist() == [[2, -127, 127], [0, -18, 75]]
    assert ours.scales.tolist() == [0.5, 4.0]


def test_tensors_layouts_and_out(rng):
    x = rng.standard_normal((4, 64), np.float32)
    given = roundel.quantize(x, "q4_1")
    expected = roundel.quantize(2 * x, "q4_1", scales=given)
    tensor = roundel.quantize(torch.from_numpy(2 * x), "q4_1", scales=given.to_layout("gguf"))
    assert tensor.layout == "gguf"
    assert_same(tensor.dequantize().numpy(), expected.dequantize())
    assert roundel.quantize(2 * x, "q4_1", scales=given, out=given) is given
    assert given == expected


@pytest.mark.parametrize("scheme", ["q4_0", "q5_1", "nvfp4", "uint3:group=32"])
def test_a_column_takes_the_scales_of_its_group(rng, scheme):
    """As in GPTQ, which fixes a group's scales and then rounds one column at a time."""
    group = torch.from_numpy(rng.standard_normal((5, 16), np.float32))
    group[0] = 0
    given = roundel.quantize(group, scheme)
    whole = roundel.quantize(1.5 * group, scheme, scales=given)
    column = roundel.quantize(1.5 * group[:, 3:4], scheme, scales=given)
    assert_same(column.dequantize().numpy(), whole.dequantize()[:, 3:4].numpy())


@pytest.mark.parametrize("scheme", ["int8", "int8:rounding=stochastic,random_bits=8"])
def test_the_rounding_may_differ(scheme):
    given = roundel.quantize([127.0, 0.5], scheme, seed=0)
    ours = roundel.quantize([0.2, 0.5], "int8", rounding="up", scales=given)
    assert ours.codes.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("x", "scheme", "scales", "error", "message"),
    [
        ([1, 2], "e4m3", 1.0, ValueError, "stores no scales"),
        ([1, 2], "uint8", 1.0, TypeError, "also stores zero_points"),
        ([1, 2], "int8", [1.0, 2.0], ValueError, "scales has shape"),
        ([1, 2], "q8_0", [0.1], ValueError, "cannot store exactly"),
        ([1, np.nan], "e4m3:group=row", 1.0, ValueError, r"index \[1\] is NaN"),
        ([1, 2], "int4", roundel.quantize([1, 2], "int8"), ValueError, "has scheme int8"),
        ([1, 2], "q4_1", roundel.quantize([1] * 33, "q4_1"), ValueError, r"shape \(2,\)"),
    ],
)
def test_refusals_write_nothing(x, scheme, scales, error, message):
    out = roundel.quantize([3, 4], scheme)
    with pytest.raises(error, match=message):
        roundel.quantize(x, scheme, scales=scales, out=out)
    assert out == roundel.quantize([3, 4], scheme)

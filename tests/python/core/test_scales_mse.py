"""scale=mse: the bits of the oracle's search, and its promise."""

import numpy as np
import pytest

import roundel
from oracle import codebook_samples, samples
from oracle.codebooks import CODEBOOKS
from oracle.compare import check
from oracle.formats import NAMED, PRESETS, Integer, Recipe
from oracle.layout import group_numbers
from oracle.precision import DTYPES, narrow, widen
from support.sweeps import batches

INT4 = Recipe(Integer(4, symmetric=True), scale="mse")
COMMON = {
    "int4:scale=mse,group=32": INT4.but(group="32"),
    "e4m3:scale=mse,group=row": NAMED["e4m3"].but(scale="mse", group="row"),
    "nf4:scale=mse": CODEBOOKS["nf4"].but(scale="mse"),
    "mxfp4:scale=mse": PRESETS["mxfp4"].but(scale="mse"),
    "nvfp4:scale=mse": PRESETS["nvfp4"].but(scale="mse"),
    "q4_0:scale=mse,symmetric=false": PRESETS["q4_0"].but(scale="mse"),
}


def group_errors(x, scheme):
    numbers, _ = group_numbers(x.shape, roundel.Scheme(scheme).group)
    restored = roundel.quantize(x, scheme).dequantize()
    return np.bincount(numbers, (widen(x) - widen(restored)).ravel() ** 2)


@pytest.mark.parametrize("text", COMMON)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_common_schemes(rng, text, dtype):
    check(COMMON[text], narrow(rng.standard_normal((9, 250)), dtype), text)
    check(COMMON[text], samples.hostile(rng, (5, 70), dtype, COMMON[text].group), text)


@pytest.mark.parametrize("group", ["tensor", "row", "axis1", "axis-1", "7", "flat300", "2x100"])
def test_every_kind_of_group(rng, group):
    for shape in [(2, 5, 301), (1, 1, 1), (2, 0, 3)]:
        check(INT4.but(group=group), rng.standard_normal(shape, np.float32))


@batches(5, keep=2)
def test_random_schemes(rng, batch):
    shape = (3, 4, 21)
    for dtype in DTYPES:
        for recipe in (
            samples.random_computed_scale(rng, shape, levels=1),
            samples.random_computed_scale(rng, shape, levels=2),
            codebook_samples.random_scaled(rng, shape),
        ):
            if recipe.computed and recipe.rounding != "stochastic":
                check(recipe.but(scale="mse"), samples.hostile(rng, shape, dtype, recipe.group))


@pytest.mark.parametrize("text", [*COMMON, "int8:scale=mse,group=8x8", "int3:scale=mse"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_group_is_worse_than_under_absmax(rng, text, dtype):
    x = narrow(rng.standard_t(4, (64, 256)), dtype)
    searched, plain = group_errors(x, text), group_errors(x, text.replace("mse", "absmax"))
    assert (searched <= plain * (1 + 2**-40)).all()  # These sums run in another order.
    assert searched.sum() < plain.sum()


def test_activations_of_a_product(rng):
    x, scheme = rng.standard_normal((5, 64), np.float32), "int8:scale=mse,group=row"
    w = roundel.quantize(rng.standard_normal((7, 64), np.float32), scheme)
    expected = roundel.quantize(x, scheme).codes.astype(np.int32) @ w.codes.astype(np.int32).T
    assert np.array_equal(roundel.matmul(x, w, activations=scheme, dtype=np.int32), expected)


def test_stochastic_rounding_is_refused():
    with pytest.raises(ValueError, match=r"stochastic.* cannot be used with scale=mse"):
        roundel.round(np.ones(3), "int4:scale=mse", rounding="stochastic")

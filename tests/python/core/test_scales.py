"""Scaled schemes: every part of the result against the oracle."""

import itertools

import numpy as np
import pytest

import roundel
from oracle import samples
from oracle.compare import check
from oracle.formats import NAMED, POW2_RULES, PRESETS, Integer, Recipe
from oracle.precision import DTYPES, narrow
from support.sweeps import batches

INT8 = Integer(8, symmetric=True)
COMMON = PRESETS | {
    "int8": Recipe(INT8, scale="absmax"),
    "int8:group=row": Recipe(INT8, scale="absmax", group="row"),
    "int4:group=128": Recipe(Integer(4, symmetric=True), scale="absmax", group="128"),
    "int8:scale=minmax,group=axis-1": Recipe(Integer(8), scale="minmax", group="axis-1"),
    "uint4:group=flat64": Recipe(Integer(4, signed=False), scale="minmax", group="flat64"),
    "int8:scale=0.125": Recipe(Integer(8), scale=0.125),
    "e4m3:group=128x128": NAMED["e4m3"].but(scale="absmax", group="128x128"),
    "e5m2:scale=absmax": NAMED["e5m2"].but(scale="absmax", overflow="saturate"),
    "mxfp4:rounding=stochastic": PRESETS["mxfp4"].but(rounding="stochastic"),
}


def check_hostile(rng, recipe, shape, dtype, text=None):
    x = samples.hostile(rng, shape, dtype, recipe.group)
    check(recipe, x, text, **samples.random_stream(rng))


@pytest.fixture
def three_threads():
    before = roundel.get_num_threads()
    roundel.set_num_threads(3)
    yield
    roundel.set_num_threads(before)


@pytest.mark.parametrize("text", COMMON)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_common_schemes(rng, text, dtype):
    for shape in [(1, 1), (3, 33), (2, 3, 64), (7, 256), (5, 1100), (0, 32), (4, 0)]:
        check(COMMON[text], narrow(rng.standard_normal(shape), dtype), text)
        check_hostile(rng, COMMON[text], shape, dtype, text)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("text", COMMON)
def test_common_schemes_on_large_tensors(rng, text):
    check_hostile(rng, COMMON[text], (260, 1024), np.dtype(np.float32), text)


@batches(20, keep=4)
def test_random_fixed_scales(rng, batch):
    for _ in range(12):
        recipe = samples.random_fixed_scale(rng)
        for dtype in DTYPES:
            quotients = samples.edges(rng, recipe.element, np.float64, 16)
            with np.errstate(all="ignore"):
                x = samples.with_neighbours(quotients * recipe.scale, dtype)
            check(recipe, np.append(x, samples.specials(dtype)), **samples.random_stream(rng))


@batches(20, keep=4)
@pytest.mark.parametrize("levels", [1, 2])
def test_random_computed_scales(rng, levels, batch):
    for _ in range(20):
        shape = samples.random_shape(rng)
        recipe = samples.random_computed_scale(rng, shape, levels)
        for dtype in DTYPES:
            check_hostile(rng, recipe, shape, dtype)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    "shape",
    [(1023,), (2, 1025), (3, 4097), (140_001,), (2, 65_537), (45_001, 3), (5, 131, 211)],
    ids=str,
)
@pytest.mark.parametrize("levels", [1, 2])
def test_random_schemes_across_blocks_and_threads(rng, shape, levels):
    for dtype in DTYPES:
        check_hostile(rng, samples.random_computed_scale(rng, shape, levels), shape, dtype)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    "group", ["tensor", "row", "axis0", "axis1", "axis2", "7", "flat33", "flat70001", "50x100"]
)
def test_signed_max_takes_the_first_of_equal_magnitudes(rng, group):
    recipe = Recipe(Integer(3), scale="signed_max", group=group)
    for shape in [(2, 3, 41), (3, 70, 701)]:
        check(recipe, rng.integers(-50, 51, shape).astype(np.float32))


@pytest.mark.parametrize("rule", POW2_RULES)
def test_power_of_two_rules_at_their_thresholds(rule):
    elements = [NAMED[name].element for name in ("e2m1", "e2m3", "e4m3", "e5m2", "binary8p1")]
    for element in [*elements, INT8, Integer(2, symmetric=True), Integer(8, fl=6)]:
        exponents = np.array([-149, -140, -127, -126, -119, -1, 0, 9, 127])
        sizes = np.outer(2.0**exponents, 1 + np.arange(128) / 128).ravel()
        for storage in (None, NAMED["e8m0"]):
            recipe = Recipe(element, scale=rule, group="1", scale_format=storage)
            for dtype in (np.float32, np.float64):
                check(recipe, samples.with_neighbours(sizes, dtype))


@pytest.mark.parametrize("group", ["tensor", "row", "5", "flat5"])
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (2, 0, 3)], ids=str)
def test_empty_and_0_d_tensors(group, shape):
    for text in ("int8", "uint4:group=flat64", "nvfp4"):
        check(COMMON[text].but(group=group), np.full(shape, -2.7, np.float32))


@pytest.mark.parametrize(
    "group", ["tensor", "row", "1", "4", "flat4", "axis0", "axis1", "axis2", "1x1", "2x4", "9x1"]
)
def test_every_grouping_of_shapes_with_axes_of_length_one(rng, group):
    for shape in itertools.product((1, 6), (1, 5), (1, 3, 547)):
        for text in ("int8", "uint4:group=flat64", "q4_0", "nvfp4"):
            dtype = samples.pick(rng, *DTYPES)
            check_hostile(rng, COMMON[text].but(group=group), shape, dtype)

"""Codebooks: values, codes and bytes against the oracle, and the promises that need none."""

from fractions import Fraction

import numpy as np
import pytest

import roundel
from oracle import samples
from oracle.bits import assert_same
from oracle.codebook_samples import KINDS, edges, random_scaled, random_table, random_unscaled
from oracle.codebooks import CODEBOOK_MODES, CODEBOOKS
from oracle.compare import check
from oracle.formats import NAMED, Codebook, Integer, Recipe
from oracle.precision import BFLOAT16, DTYPES, narrow
from support.sweeps import batches

names = pytest.mark.parametrize("name", CODEBOOKS)
modes = pytest.mark.parametrize("mode", CODEBOOK_MODES)
kinds = pytest.mark.parametrize("kind", KINDS)


def check_hostile(rng, recipe, shape, dtype, text=None):
    x = samples.hostile(rng, shape, dtype, recipe.group)
    check(recipe, x, text, **samples.random_stream(rng))


@names
@modes
def test_every_threshold_and_entry_and_their_neighbours(rng, name, mode):
    recipe = CODEBOOKS[name].but(rounding=mode)
    for dtype in DTYPES:
        x = edges(rng, recipe.element, dtype)
        check(Recipe(recipe.element, mode), x, f"{name}:scale=none,rounding={mode}")
        # The largest magnitude in each row is 1, so that the quotients stay on the edges.
        with np.errstate(invalid="ignore"):
            rows = np.resize(x[np.abs(x) <= 1], (1 + x.size // 63, 64))
        rows = np.hstack([rows, np.ones((len(rows), 64), dtype)])
        check(recipe.but(group="row"), rows, f"{name}:group=row,rounding={mode}")


@names
def test_every_16_bit_input(name):
    for dtype in (np.float16, BFLOAT16):
        check(Recipe(CODEBOOKS[name].element), samples.every_16_bit(dtype), f"{name}:scale=none")


@names
@modes
def test_each_entry_and_zero_come_back_as_themselves(name, mode):
    table = roundel.Scheme(name).table
    assert 0 in table
    for scale in (1, 2.0**-90, 2.0**100):
        x = table * np.float32(scale)
        assert_same(roundel.round(x, name, rounding=mode), x)
    x = np.resize(np.float32([3.7, 0, -0.0]), 1000)
    assert_same(roundel.round(x, name, rounding=mode), np.abs(x))


@names
def test_no_entry_is_nearer_except_on_a_threshold(rng, name):
    """A threshold is a rounded midpoint, so it alone can lie on the wrong side of the true one."""
    element = CODEBOOKS[name].element
    x = edges(rng, element, np.float32)
    x = x[(np.abs(x) <= 1) & ~np.isin(x, np.float32(element.thresholds))]
    rounded = roundel.round(x, f"{name}:scale=none")
    values = element.values.tolist()
    for t, y in zip(map(Fraction, x.tolist()), rounded.tolist(), strict=True):
        at = values.index(y)
        others = values[max(at - 1, 0) : at + 2]
        assert abs(t - Fraction(y)) == min(abs(t - Fraction(other)) for other in others)


@kinds
def test_a_users_table(rng, kind):
    for _ in range(8):
        element = random_table(rng, kind)
        table, text = np.float32(element.table), str(Recipe(element))
        assert_same(roundel.Scheme(text).table, table, text)
        for mode in CODEBOOK_MODES:
            assert_same(roundel.round(table, text, rounding=mode), table, text)
        for dtype in DTYPES:
            for recipe in (Recipe(element), random_unscaled(rng, element)):
                check(recipe, edges(rng, element, dtype), **samples.random_stream(rng))


@pytest.mark.parametrize(
    ("mode", "x", "expected"),
    [
        ("nearest", [-9, -1.5, -0.5, 0.5, 2.5, 2.75, 9], [-2, -2, -1, 0, 1, 4, 4]),
        ("nearest_away", [-1.5, -0.5, 0.5, 2.5, 2.25], [-2, -1, 1, 4, 1]),
        ("up", [-9, -1.75, -0.25, 0.25, 1, 9], [-2, -1, 0, 1, 1, 4]),
        ("down", [-9, -1.25, -0.25, 3.75, 4, 9], [-2, -2, -1, 1, 4, 4]),
        ("toward_zero", [-np.inf, -1.75, -0.75, 3.75, np.inf], [-2, -1, 0, 1, 4]),
    ],
)
def test_modes_by_hand(mode, x, expected):
    rounded = roundel.round(np.float32(x), "codebook:table=(4,-1,0,1,-2)", rounding=mode)
    assert_same(rounded, np.float32(expected))


def test_equal_entries_are_told_apart_by_the_side_of_the_input():
    x = np.float32([0.9, 1, 1.1, -1e-9, -0.0, 0, 1e-9])
    assert roundel.quantize(x, "codebook:table=(1,0,1,2,-0,1)").codes.tolist() == [
        *(0, 0, 5),
        *(1, 1, 1, 4),
    ]


@pytest.mark.parametrize("t", [-0.9, -0.05, 0.02, 0.3, 0.99])
def test_stochastic_rounding_is_unbiased(t):
    x = np.full(100_000, t, np.float32)
    rounded = roundel.round(x, "nf4:scale=none", rounding="stochastic", seed=3)
    lo, hi = np.unique(rounded)
    assert lo < t < hi
    # One draw deviates by at most half the gap, so this is over six standard errors.
    assert abs(rounded.mean(dtype=np.float64) - t) < 0.01 * (hi - lo)


@names
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_named_schemes(rng, name, dtype):
    for shape in [(), (1,), (3, 33), (2, 3, 64), (5, 1100), (0, 32), (4, 0)]:
        check(CODEBOOKS[name], narrow(rng.standard_normal(shape), dtype), name)
        check_hostile(rng, CODEBOOKS[name], shape, dtype, name)


@names
def test_any_block_size_with_a_short_last_block(rng, name):
    for size in (1, 2, 3, 7, 31, 64, 100, 255, 256, 257, 2048, 4096, 5000):
        recipe = CODEBOOKS[name].but(group=f"flat{size}")
        x = rng.standard_normal(2 * size + samples.between(rng, 1, size), np.float32)
        check(recipe, x, f"{name}:group=flat{size}")


@names
@pytest.mark.parametrize("mode", ["nearest", "stochastic"])
def test_across_panels_and_threads(rng, name, mode):
    before = roundel.get_num_threads()
    roundel.set_num_threads(3)
    try:
        check_hostile(rng, CODEBOOKS[name].but(rounding=mode), (201, 1001), np.dtype(np.float32))
    finally:
        roundel.set_num_threads(before)


@names
@pytest.mark.parametrize("storage", ["udynamic8", "dynamic8"])
def test_nested_scales(rng, name, storage):
    recipe, text = (
        CODEBOOKS[name].but(scale_format=CODEBOOKS[storage]),
        f"{name}:scale_format=({storage})",
    )
    check(recipe, rng.standard_normal((70, 1001), np.float32), text)
    for dtype in DTYPES:
        check_hostile(rng, recipe, (9, 301), dtype, text)


def test_double_quantization_costs_an_eighth_of_a_bit(rng):
    x = rng.standard_normal((64, 512), np.float32)
    quantized = roundel.quantize(x, "nf4:scale_format=(udynamic8)")
    assert quantized.nbytes == x.size // 2 + x.size // 64 + 4 * x.size // (64 * 256)


@pytest.mark.parametrize("element", [Integer(4, symmetric=True), NAMED["e4m3"].element], ids=str)
def test_a_codebook_holds_the_scales_of_other_elements(rng, element):
    recipe = Recipe(element, scale="absmax", group="16", scale_format=CODEBOOKS["udynamic8"])
    for dtype in DTYPES:
        check_hostile(rng, recipe, (40, 150), dtype)


@batches(8, keep=2)
def test_random_scaled_schemes(rng, batch):
    for _ in range(15):
        shape = samples.random_shape(rng)
        recipe = random_scaled(rng, shape)
        for dtype in DTYPES:
            check_hostile(rng, recipe, shape, dtype)


@modes
def test_groups_of_zeros_and_of_nan_store_the_code_nearest_to_zero(mode):
    recipe = Recipe(Codebook.of([1, 0.25, -0.5]), mode, scale="absmax", group="row")
    x = np.float32([[0, -0.0], [1, np.nan], [np.inf, 1]])
    check(recipe, x)
    assert (roundel.quantize(x, str(recipe)).codes == 1).all()

"""Stochastic rounding: the very bits, through the oracle's Philox, and their frequencies."""

import itertools
import math

import numpy as np
import pytest

import roundel
from oracle import samples
from oracle.bits import assert_same
from oracle.compare import check
from oracle.formats import NAMED, PRESETS, Integer, Recipe
from oracle.philox import draw
from oracle.precision import DTYPES, narrow

WHOLE_NUMBERS = Recipe(Integer(16, fl=0), "stochastic")
OFFSETS = [0, 1, 15, 16, 63, 127, 129, 2**32 - 70, 2**34 - 70, 2**35 - 70, 2**63 - 3, 2**64 - 70]
DRAWS = 2**18


def assert_binomial(hits, probability):
    """Within five standard deviations, which a fair generator misses once in 1.7 million seeds."""
    deviation = math.sqrt(hits.size * probability * (1 - probability))
    assert abs(hits.sum() - hits.size * probability) <= 5 * deviation


def coin_flips(**stream):
    return roundel.round(np.full(DRAWS, 0.5, np.float32), str(WHOLE_NUMBERS), **stream) == 1


@pytest.mark.parametrize("bits", range(1, 33))
def test_each_random_bit_is_the_oracles(rng, bits):
    """Each value is placed where one more or one less in R would change its result."""
    text = str(WHOLE_NUMBERS.but(random_bits=bits))
    for offset in OFFSETS:
        stream = samples.random_stream(rng) | {"offset": offset}
        least_to_go_up = (2**bits - draw(300, bits, **stream)) / 2**bits
        assert_same(roundel.round(least_to_go_up, text, **stream), np.ones(300))
        assert_same(roundel.round(least_to_go_up - 2.0**-bits, text, **stream), np.zeros(300))


@pytest.mark.parametrize("bits", range(1, 33))
def test_the_dropped_fraction_rounds_to_even_before_it_is_compared(rng, bits):
    stream = samples.random_stream(rng)
    threshold = (2**bits - draw(3000, bits, **stream) - 0.5) / 2**bits
    for recipe in (WHOLE_NUMBERS, NAMED["e4m3"], NAMED["bf16"], NAMED["fp32"]):
        recipe = recipe.but(rounding="stochastic", random_bits=bits)
        element = recipe.element
        lo = samples.pick(rng, 0.0, element.least, 1.0) * rng.integers(2, size=threshold.size)
        x = lo + threshold * (samples.next_above(element, lo) - lo)
        for dtype in (np.float32, np.float64):
            for near in samples.with_neighbours(x, dtype).reshape(6, -1)[[0, 1, 2, 4]]:
                check(recipe, near, **stream)


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("bits", [16, 32])
def test_bits_follow_the_row_major_index_under_any_grouping(rng, offset, bits):
    for group in ("tensor", "row", "axis1", "32", "flat50", "2x24"):
        recipe = PRESETS["mxfp4"].but(rounding="stochastic", random_bits=bits, group=group)
        x = narrow(rng.standard_normal((67, 5, 3)), samples.pick(rng, *DTYPES)).T
        check(recipe, x, seed=2**64 - 1, stream=2**63 + 5, offset=offset)


@pytest.mark.parametrize("scheme", ["e4m3", "fixed:wl=8,fl=4", "mxfp4", "int4:group=row"])
def test_shards_draw_what_the_whole_draws(rng, scheme):
    x = rng.standard_normal((2000, 77), np.float32)
    options = {"rounding": "stochastic", "seed": 11, "stream": 3}
    shards = [
        roundel.round(x[start:stop], scheme, offset=77 * start, **options)
        for start, stop in itertools.pairwise([0, 1, 2, 19, 1003, 2000])
    ]
    assert_same(np.concatenate(shards), roundel.round(x, scheme, **options))


@pytest.mark.parametrize("fraction", [2.0**-10, 0.1, 0.25, 0.5, 0.9])
@pytest.mark.parametrize("bits", [1, 3, 16, 32])
@pytest.mark.parametrize(
    ("scheme", "lo", "hi"),
    [("e4m3:", 1, 1.125), ("e5m2:", 0, -(2.0**-16)), ("fixed:wl=8,fl=2,", -3, -3.25)],
)
def test_frequency_of_going_up(scheme, lo, hi, bits, fraction):
    x = np.full(DRAWS, lo + fraction * (hi - lo))
    y = roundel.round(x, f"{scheme}rounding=stochastic,random_bits={bits}", seed=bits)
    assert ((y == lo) | (y == hi)).all()
    assert_binomial(y == hi, round(fraction * 2**bits) / 2**bits)


@pytest.mark.parametrize("lag", [1, 16, 32, 64, 128, 1024, 65536])
def test_elements_are_uncorrelated(lag):
    flips = coin_flips(seed=1)
    assert_binomial(flips[lag:] == flips[:-lag], 0.5)


@pytest.mark.parametrize(
    "other", [{"seed": 2}, {"seed": 1 + 2**32}, {"stream": 1}, {"stream": 2**32}]
)
def test_seeds_and_streams_are_uncorrelated(other):
    assert_binomial(coin_flips(seed=1) == coin_flips(**{"seed": 1} | other), 0.5)

"""Unscaled formats: values, codes and bytes against the oracle."""

import numpy as np
import pytest

from oracle import samples
from oracle.compare import check
from oracle.formats import MODES, NAMED, Float, Integer, Recipe
from oracle.precision import BFLOAT16, DTYPES
from support.sweeps import batches, swept

named_formats = pytest.mark.parametrize("name", NAMED)
modes = pytest.mark.parametrize("mode", MODES)


def check_named(name, mode, x, rules=None):
    for rule in rules or NAMED[name].element.overflow_rules:
        recipe = NAMED[name].but(rounding=mode, overflow=rule)
        check(recipe, x, f"{name}:rounding={mode},overflow={rule}")


@named_formats
def test_defaults_of_a_name(rng, name):
    for dtype in DTYPES:
        check(NAMED[name], samples.edges(rng, NAMED[name].element, dtype, 256), name)


@named_formats
@pytest.mark.parametrize("mode", swept(MODES, keep=["nearest", "stochastic"]))
def test_every_16_bit_input(name, mode):
    for dtype in (np.float16, BFLOAT16):
        check_named(name, mode, samples.every_16_bit(dtype))


@pytest.mark.parametrize("name", [name for name in NAMED if name != "fp32"])
@modes
def test_every_tie_and_its_neighbours(name, mode):
    """fp32 has 2^31 ties, of which the next test takes a sample."""
    element = NAMED[name].element
    ties = samples.ties(element, samples.grid(element))
    # The rules differ only at the end of the range, which the next test covers under each.
    rules = [NAMED[name].overflow] if element.bits > 8 else None
    for dtype in (np.float32, np.float64):
        for piece in np.array_split(ties, 1 + ties.size // 4096):
            check_named(name, mode, samples.with_neighbours(piece, dtype), rules)


@named_formats
@modes
def test_grid_points_and_ends_of_the_range(rng, name, mode):
    for dtype in (np.float32, np.float64):
        check_named(name, mode, samples.edges(rng, NAMED[name].element, dtype, 256))


@pytest.mark.parametrize(
    "make", [samples.random_float, samples.random_fixed, samples.random_integer]
)
@batches(10, keep=2)
def test_random_formats(rng, make, batch):
    for _ in range(20):
        recipe = samples.random_unscaled(rng, make(rng))
        for dtype in DTYPES:
            x = samples.edges(rng, recipe.element, dtype, 32)
            check(recipe, x, **samples.random_stream(rng))


@modes
def test_unbounded_fixed_point(rng, mode):
    for fl in (-960, -127, -104, -3, 0, 4, 23, 126, 127, 149, 150, 960):
        element = Integer(samples.between(rng, 1, 32), fl=fl, clamp=False)
        for dtype in DTYPES:
            check(Recipe(element, mode), samples.edges(rng, element, dtype, 32))


@pytest.mark.parametrize("bits", range(1, 33))
def test_every_word_length_wraps_and_saturates(rng, bits):
    element = Integer(bits, fl=samples.between(rng, -2, bits))
    for rule in element.overflow_rules:
        for dtype in (np.float32, np.float64):
            recipe = Recipe(element, samples.pick(rng, *MODES), rule)
            check(recipe, samples.edges(rng, element, dtype, 32))


@pytest.mark.parametrize("bias", [*range(100, 131), 148, 149, 150, 151])
def test_formats_at_the_bottom_of_float32(rng, bias):
    for exp, man in [(1, 13), (5, 0), (6, 23), (7, 1), (8, 3)]:
        for kind, subnormals in [("none", True), ("none", False), ("fnu", True)]:
            element = Float(exp, man, bias, kind, subnormals)
            for mode in ("nearest", samples.pick(rng, *MODES)):
                check(Recipe(element, mode), samples.edges(rng, element, np.float32, 16))

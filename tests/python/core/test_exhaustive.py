"""All 2^32 float32 inputs, and for the named codebooks all of [-1, 1] in blocks.

Rounding is constant between one grid point or tie and the next. So the oracle is asked only about
the ends of each such run of bit patterns, and the library must give that answer all along it.
"""

import numpy as np
import pytest

import roundel
from oracle import samples
from oracle.bits import assert_same
from oracle.codebooks import CODEBOOKS
from oracle.formats import DETERMINISTIC_MODES, NAMED, Codebook, Integer, Recipe
from oracle.schemes import quantize

CHUNK = 2**18
ONE, INFINITY, SIGN = 0x3F800000, 0x7F800000, 0x80000000
RECIPES = {
    **{name: NAMED[name] for name in ("fp16", "bf16", "e5m2", "e4m3fnuz", "e3m2", "e2m1", "e8m0")},
    **{f"e4m3:rounding={mode}": NAMED["e4m3"].but(rounding=mode) for mode in DETERMINISTIC_MODES},
    "e4m3:overflow=nan": NAMED["e4m3"].but(overflow="nan"),
    "fixed:wl=8,fl=4": Recipe(Integer(8, fl=4)),
    "fixed:wl=16,fl=8,rounding=down": Recipe(Integer(16, fl=8), "down"),
    **{f"{name}:scale=none": Recipe(recipe.element) for name, recipe in CODEBOOKS.items()},
}


def turning_points(element):
    if isinstance(element, Codebook):
        return np.concatenate([[0], element.values, element.thresholds])
    points = samples.grid(element)
    return np.concatenate([points, samples.ties(element, points)])


class Runs:
    """The oracle's answers, by runs of bit patterns that share one."""

    def __init__(self, recipe):
        points = np.append(turning_points(recipe.element), np.inf)
        self.starts = np.unique(samples.with_neighbours(points, np.float32).view(np.uint32))
        self.ends = np.append(self.starts[1:], 2**32).astype(np.int64)
        first = quantize(recipe, self.starts.view(np.float32))
        last = quantize(recipe, (self.ends - 1).astype(np.uint32).view(np.float32))
        self.values, self.storable = first.values(np.float32), ~first.unstorable
        self.codes = first.codes.astype(np.int32)
        assert_same(last.values(np.float32), self.values, "the two ends of each run")
        assert_same(last.codes[self.storable], self.codes[self.storable], "the codes of each run")

    def between(self, start, stop):
        """Which runs meet the range, and for how many patterns."""
        first, last = np.searchsorted(self.ends, [start, stop - 1], side="right")
        which = slice(first, last + 1)
        lengths = np.minimum(self.ends[which], stop) - np.maximum(self.starts[which], start)
        return which, lengths


def check_chunks(text, starts):
    runs = Runs(RECIPES[text])
    ramp = np.arange(CHUNK, dtype=np.uint32)
    for start in starts:
        x = (ramp + np.uint32(start)).view(np.float32)
        which, lengths = runs.between(start, start + CHUNK)
        assert_same(roundel.round(x, text), np.repeat(runs.values[which], lengths), text, x)
        storable = runs.storable[which]
        if not storable.all():
            x, lengths = x[np.repeat(storable, lengths)], lengths * storable
        assert_same(roundel.quantize(x, text).codes, np.repeat(runs.codes[which], lengths), text, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("text", RECIPES)
def test_every_float32(text):
    check_chunks(text, range(0, 2**32, CHUNK))


@pytest.mark.parametrize("text", RECIPES)
def test_a_few_chunks_of_float32(text):
    check_chunks(text, [0, 0x3F880000, INFINITY - CHUNK, INFINITY, 0xC3E80000, 2**32 - CHUNK])


def check_blocks(name, start, stop):
    """Each block is led by a 1, so that its scale is 1 and its quotients are its values."""
    runs = Runs(Recipe(CODEBOOKS[name].element))
    size = int(CODEBOOKS[name].group.removeprefix("flat"))
    blocks = np.ones((CHUNK // size, size), np.float32)
    rest = blocks[:, 1:]
    ramp = np.arange(rest.size, dtype=np.uint32).reshape(rest.shape)
    for first in range(start, stop, rest.size):
        first = min(first, stop - rest.size)
        np.add(ramp, np.uint32(first), out=rest.view(np.uint32))
        which, lengths = runs.between(first, first + rest.size)
        expected = np.repeat(runs.codes[which].astype(np.uint8), lengths).reshape(rest.shape)
        assert_same(roundel.quantize(blocks, name).codes[:, 1:], expected, name, rest)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CODEBOOKS)
def test_every_float32_of_a_codebooks_range(name):
    for sign in (0, SIGN):
        check_blocks(name, sign, sign + ONE + 1)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_the_ends_and_the_middle_of_a_codebooks_range(name):
    for start in (0, ONE + 1 - CHUNK, SIGN, SIGN + ONE + 1 - CHUNK):
        check_blocks(name, start, start + CHUNK)

"""Seeded tables as users might write them, schemes around them, and inputs on their edges."""

import numpy as np

from . import samples
from .codebooks import CODEBOOK_MODES, CODEBOOKS
from .elements import quiet
from .formats import NAMED, POW2_RULES, Codebook, Recipe
from .precision import largest
from .samples import between, pick


def _adjacent(rng, count):
    start = np.float32(pick(rng, 1 - 2**-22, -1, rng.standard_normal())).view(np.int32)
    return (start + rng.integers(count + 1, size=count, dtype=np.int32)).view(np.float32)


def _subnormal(rng, count):
    return rng.integers(-count, count + 1, count) * 2.0 ** pick(rng, -149, -149, -130)


KINDS = {
    "normal": lambda rng, count: rng.standard_normal(count),
    "duplicates": lambda rng, count: rng.integers(-3, 4, count) / 4,
    "positive": lambda rng, count: rng.random(count),
    "negative": lambda rng, count: -rng.random(count),
    "adjacent": _adjacent,
    "subnormal": _subnormal,
    "huge": lambda rng, count: rng.uniform(-0.5, 0.5, count) * largest(np.float32),
    "largest": lambda rng, count: np.minimum(rng.uniform(0.5, 1.2, count), 1) * largest(np.float32),
    "any binade": lambda rng, count: rng.uniform(-1, 1, count) * 2 ** rng.uniform(-149, 126, count),
}


def random_table(rng, kind=None):
    """Unsorted entries of one kind, at times with a second kind among them."""
    while True:
        count = pick(rng, 1, 2, 16, 17, 256, between(rng, 3, 15), between(rng, 18, 255))
        entries = KINDS[kind or pick(rng, *KINDS)](rng, count)
        if rng.random() < 0.3:
            others = KINDS[pick(rng, "normal", "duplicates", "adjacent", "subnormal")](rng, count)
            entries = np.where(rng.random(count) < 0.5, entries, others)
        if np.any(entries):
            return Codebook.of(entries)


@quiet
def edges(rng, element, dtype):
    """Every entry and threshold with its neighbours, values between them, and any bits at all."""
    values = element.values
    inside = values[:-1] + rng.random((2, values.size - 1)) * np.diff(values)
    points = np.concatenate([values, element.thresholds, inside.ravel()])
    near = samples.with_neighbours(points, dtype)
    return np.concatenate([near, samples.specials(dtype), samples.any_bits(rng, 64, dtype)])


def random_unscaled(rng, element):
    bits = pick(rng, 16, between(rng, 1, 32))
    return Recipe(element, pick(rng, "nearest", *CODEBOOK_MODES), random_bits=bits)


def _scalable_table(rng):
    while True:
        element = pick(rng, pick(rng, *CODEBOOKS.values()).element, random_table(rng))
        if np.abs(element.values).max() >= 2.0**-126:
            return element


def _random_storage(rng):
    """A float, or a codebook on one level or two. Equal entries would leave a scale's code open."""
    own = Codebook.of(rng.permutation(np.unique(np.float32(rng.uniform(-1, 4, 30)))))
    table = pick(rng, own, *(recipe.element for recipe in CODEBOOKS.values()))
    storage = Recipe(table, pick(rng, "nearest", "nearest", "up", "down"))
    nested = storage.but(scale="absmax", group=pick(rng, "tensor", "flat256", "flat3"))
    return pick(rng, None, None, NAMED["fp16"], NAMED["e8m0"], storage, nested, nested)


def random_scaled(rng, shape):
    recipe = random_unscaled(rng, _scalable_table(rng))
    recipe = recipe.but(quotient=pick(rng, "divide", "reciprocal"))
    if rng.random() < 0.15:
        return recipe.but(scale=float(np.float32(2 ** rng.uniform(-8, 8))))
    storage = _random_storage(rng)
    signed = recipe.element.signed and (storage is None or storage.element.signed)
    power = pick(rng, *(rule for rule in POW2_RULES if rule != "pow2_even"))
    return recipe.but(
        scale=pick(rng, "absmax", "signed_max" if signed else "absmax", power),
        group=samples.random_group(rng, len(shape)),
        scale_format=storage,
        scale_min=pick(rng, 0.0, 0.0, 0.0, 2.0 ** between(rng, -100, 0)),
        scale_use=pick(rng, "stored", "stored", "exact"),
    )

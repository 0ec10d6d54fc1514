"""Every backend of this machine gives the same bits."""

import hashlib
import itertools

import numpy as np

import roundel
from oracle import codebook_samples, samples
from oracle.codebooks import CODEBOOK_MODES, CODEBOOKS
from oracle.formats import NAMED, PRESETS, Recipe
from oracle.precision import DTYPES
from support import children


def recipes(rng, shape):
    yield from NAMED.values()
    yield from PRESETS.values()
    for _ in range(25):
        yield samples.random_unscaled(rng, samples.random_float(rng))
        yield samples.random_unscaled(rng, samples.random_fixed(rng))
        yield samples.random_fixed_scale(rng)
        yield samples.random_computed_scale(rng, shape, levels=1)
        yield samples.random_computed_scale(rng, shape, levels=2)
    yield from CODEBOOKS.values()
    for group in ("tensor", "29", "axis-1"):
        yield PRESETS["nvfp4"].but(scale="mse", group=group)
    for _ in range(15):
        yield codebook_samples.random_scaled(rng, shape)


def cases(rng, shape):
    for recipe in recipes(rng, shape):
        for dtype in DTYPES:
            yield recipe, samples.hostile(rng, shape, dtype, recipe.group)
    tables = [recipe.element for recipe in CODEBOOKS.values()]
    tables += [codebook_samples.random_table(rng, kind) for kind in codebook_samples.KINDS]
    for table, mode in itertools.product(tables, CODEBOOK_MODES):
        for dtype in (np.float32, np.float64):
            x = codebook_samples.edges(rng, table, dtype)
            yield Recipe(table, mode), x[~np.isnan(x)]


def digests():
    for recipe, x in cases(np.random.default_rng(0), (9, 203)):
        text = str(recipe)
        digest = hashlib.sha256(roundel.round(x, text, seed=1, offset=5).tobytes())
        try:
            quantized = roundel.quantize(x, text, seed=2)
            digest.update(quantized.data.tobytes() + quantized.dequantize().tobytes())
        except ValueError as refusal:
            digest.update(str(refusal).encode())
        yield f"{text} {x.dtype} {digest.hexdigest()}"


def print_digests():
    print(*digests(), sep="\n")


def test_backends_agree():
    expected = list(digests())
    for backend in roundel.backends():
        printed = children.call(print_digests, after=children.NUMPY, ROUNDEL_BACKEND=backend).stdout
        assert printed.splitlines() == expected, backend

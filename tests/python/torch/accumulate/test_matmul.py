"""The values of rounded_matmul, bit for bit against the formula."""

import itertools

import numpy as np
import pytest
import torch

import roundel
from oracle import products, samples
from oracle.bits import assert_same
from oracle.elements import round_element
from oracle.formats import MODES, NAMED, Float, Integer, Recipe
from oracle.products import Accumulation
from roundel.torch import rounded_matmul
from support.sweeps import swept

FP16, BF16, FP32, E4M3, E5M2 = (NAMED[name] for name in ("fp16", "bf16", "fp32", "e4m3", "e5m2"))
E6M9 = Recipe(Float(6, 9, 31), overflow="inf")
ACCUMULATORS = {
    "e6m9": E6M9,
    "fp16": FP16,
    "bf16": BF16,
    "fp32": FP32,
    "e4m3": E4M3,
    "flushing": Recipe(Float(4, 6, 3, subnormals=False)),
    "fixed16": Recipe(Integer(16, fl=8)),
    "fixed32": Recipe(Integer(32, fl=20)),
    "wrapping": Recipe(Integer(8, fl=4), overflow="wrap"),
    "unbounded": Recipe(Integer(8, fl=10, clamp=False)),
}
OPERANDS = {"e4m3": E4M3, "e5m2": E5M2, "bf16": BF16, "fp32": FP32}


def operands(rng, rows, depth, columns, recipe, scale=1.0):
    for shape in ((rows, depth), (depth, columns)):
        values = round_element(recipe, scale * rng.standard_normal(shape).ravel())
        yield values.astype(np.float32).reshape(shape)


def check(a, b, accumulation, oracle=products.matmul):
    a, b, seed = np.asarray(a, np.float32), np.asarray(b, np.float32), 2**64 - 12345
    actual = rounded_matmul(torch.tensor(a), torch.tensor(b), seed=seed, **accumulation.arguments)
    label = f"{a.shape} by {b.shape} under {accumulation.arguments}"
    assert_same(actual.numpy(), oracle(a, b, accumulation, seed=seed), label)
    return actual.numpy()


@pytest.mark.parametrize("name", ACCUMULATORS)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_on_narrow_and_wide_operands(name, mode, rng):
    accumulator = ACCUMULATORS[name].but(rounding=mode)
    for recipe, chunk in itertools.product(OPERANDS.values(), (None, 7)):
        check(*operands(rng, 5, 23, 19, recipe), Accumulation(accumulator, chunk=chunk))
    small = operands(rng, 2, 5, 2, FP32)
    check(*small, Accumulation(accumulator, chunk=3), products.exact_matmul)


@pytest.mark.parametrize("mode", swept(MODES, keep=["nearest", "stochastic"]))
def test_products_and_totals_have_schemes_of_their_own(mode, rng):
    choices = [None, *(recipe.but(rounding=mode) for recipe in (E5M2, FP16, FP32))]
    for product, total, recipe in itertools.product(choices, choices, (E4M3, FP32)):
        check(*operands(rng, 3, 21, 17, recipe), Accumulation(E6M9, product, 4, total))
    everything = Accumulation(E6M9.but(rounding=mode), choices[1], 2, choices[1])
    check(*operands(rng, 2, 5, 17, FP32), everything, products.exact_matmul)


@pytest.mark.parametrize("depth", [1, 31, 33, 255, 256, 257, 511, 513])
def test_long_sums(depth, rng):
    random = FP16.but(rounding="stochastic")
    for recipe, accumulation in [
        (E5M2, Accumulation(E6M9, chunk=64)),
        (E4M3, Accumulation(FP16)),
        (E4M3, Accumulation(random, chunk=100)),
        (FP32, Accumulation(BF16, random.but(random_bits=21), 257, random.but(random_bits=3))),
    ]:
        check(*operands(rng, 3, depth, 18, recipe), accumulation)


@pytest.mark.parametrize("mode", ["nearest", "stochastic"])
def test_ragged_shapes_and_chunks(mode, rng):
    sizes = itertools.product((1, 2, 3, 7, 65, 131), (1, 9, 16, 33))
    for (rows, columns), chunk in zip(sizes, itertools.cycle((1, 2, 8, 9, 10, 2**62, None))):
        accumulation = Accumulation(E6M9.but(rounding=mode), chunk=chunk)
        check(*operands(rng, rows, 9, columns, E4M3), accumulation)


def test_made_up_schemes(rng):
    def made_up():
        element = samples.random_float(rng) if rng.random() < 0.7 else samples.random_fixed(rng)
        return samples.random_unscaled(rng, element)

    for _ in range(200):
        product, total = (made_up() if rng.random() < 0.4 else None for _ in range(2))
        accumulation = Accumulation(made_up(), product, int(rng.integers(1, 12)), total)
        element = accumulation.accumulator.element
        top = max(element.max, element.least)
        size = 2 ** np.clip(rng.uniform(np.log2(element.least), np.log2(top)) / 2, -70, 62)
        digits = Recipe(Float(8, int(rng.choice([0, 2, 3, 10, 23])), 127))
        check(*operands(rng, 3, 10, 17, digits, size), accumulation)


@pytest.mark.parametrize("rule", ["inf", "nan", "saturate", "saturate_finite"])
@pytest.mark.parametrize("mode", MODES)
def test_overflow_and_values_that_are_not_finite(rule, mode, rng):
    accumulator = FP16.but(rounding=mode, overflow=rule)
    for recipe, product, chunk in itertools.product((E5M2, FP32), (None, accumulator), (None, 5)):
        a, b = operands(rng, 7, 12, 19, recipe, scale=128)
        check(a, b, Accumulation(accumulator, product, chunk))
        a[0, 3], a[1, 0], a[2, 11], b[3, 2], b[6, 17] = np.inf, -np.nan, -np.inf, 0, -np.inf
        assert np.isnan(check(a, b, Accumulation(accumulator, product, chunk))[1]).all()


@pytest.mark.parametrize("mode", MODES)
def test_the_ends_of_the_range(mode, rng):
    few_digits = Recipe(Float(8, 2, 127))
    for recipe, (accumulator, scale) in itertools.product(
        (few_digits, FP32),
        [(FP16, 2.0**-11), (E6M9, 2.0**-18), (BF16, 2.0**-65), (FP32, 2.0**-70), (BF16, 2.0**63)],
    ):
        a, b = operands(rng, 3, 9, 17, recipe, scale)
        check(a, b, Accumulation(accumulator.but(rounding=mode), chunk=4))
        check(a * 2.0**-70, b / np.abs(b).max(), Accumulation(accumulator.but(rounding=mode)))


@pytest.mark.parametrize("name", ["e6m9", "fp16", "bf16", "fp32", "fixed32"])
@pytest.mark.parametrize("mode", MODES)
def test_a_sum_beside_a_tie_is_rounded_once(name, mode):
    accumulator = ACCUMULATORS[name].but(rounding=mode)
    element = accumulator.element
    half = 2.0 ** -((element.man if isinstance(element, Float) else element.fl) + 1)
    # (1 + e)(1 - e + e^2) = 1 + e^3 misses a tie by less than float32, or even float64, can see.
    for e in (0, 2.0**-4, 2.0**-7, 2.0**-11, -(2.0**-4), -(2.0**-7), -(2.0**-11)):
        b = [[1, 1 + 2 * half, -1, -1 - 2 * half], [half * (1 - e + e * e)] * 4]
        check([[1, 1 + e]], b, Accumulation(accumulator), products.exact_matmul)
    # Here the product is the tie, and the small partial sum decides it.
    for tiny in (2.0**-20, 2.0**-24, 2.0**-60):
        b = [[tiny, -tiny, 0], [1.5] * 3]
        a = [[1, 1 + 4 * half], [1, 1 + 2 * half], [1, 1 + 6 * half]]
        check(a, b, Accumulation(accumulator), products.exact_matmul)


def test_a_zero_is_positive():
    out = check([[-1.0, 2.0**-30]], [[0.0, 0.0], [-0.0, -1.0]], Accumulation(FP16))
    assert_same(out, np.zeros((1, 2), np.float32))


def test_a_long_sum_swamps_unless_it_is_chunked_or_stochastic(rng):
    a = roundel.round(torch.from_numpy(rng.uniform(0, 2, (4, 16384)).astype(np.float32)), "e5m2")
    b = torch.ones(16384, 16)

    def share_of_the_sum(accumulator, **options):
        return rounded_matmul(a, b, str(accumulator), **options) / (a @ b)

    assert share_of_the_sum(E6M9).max() < 0.15
    # 256 additions of chunks, each within 2^-10 of the sum, and of either sign.
    assert (share_of_the_sum(E6M9, chunk=64) - 1).abs().max() < 0.02
    # One sum has a deviation near 2%, so the mean of 64 has 0.3%.
    assert abs(share_of_the_sum(E6M9.but(rounding="stochastic"), seed=1).mean() - 1) < 0.015

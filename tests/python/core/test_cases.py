"""Small inputs that quantizers often get wrong, with answers worked out by hand."""

import numpy as np
import pytest

import roundel
from oracle.bits import assert_same
from oracle.precision import BFLOAT16

ROUNDED = {
    "ties go to the even code": ("fp16", [1 + 2**-11, 1 + 3 * 2**-11], [1, 1 + 2**-9]),
    "just under half the least subnormal": ("e4m3", [2**-10 * (1 - 2**-24)], [0]),
    "the widest format changes nothing": ("float:exp=8,man=23", [3], [3]),
    "e4m3 saturates": ("e4m3", [1000], [448]),
    "e4m3 overflows to NaN on request": ("e4m3:overflow=nan", [1000], [np.nan]),
    "without specials every code is a number": ("float:exp=4,man=3,specials=none", [1000], [480]),
    "the bias moves the range": ("float:exp=4,man=3,bias=11", [2**-13], [2**-13]),
    "symmetric drops the lowest code": ("fixed:wl=8,fl=7,symmetric=true", [-2], [-127 / 128]),
    "NaN stays NaN": ("e5m2", [np.nan], [np.nan]),
    "zeros need no scale": ("e4m3:group=tensor", [0, -0.0, 0], [0, -0.0, 0]),
    "a shared exponent near the top": ("bfp:wl=8", [2.0**126, 1], [2.0**126, 0]),
    "zero is not lost": ("dynamic8", [1, 0], [1, 0]),
    "zero is not lost without a sign": ("udynamic8", [1, 0], [1, 0]),
}
CODES = {
    "infinity takes the top code": ("uint8:scale=1,zero_point=133", np.float32([np.inf]), [255]),
    "the quotient is a true division": ("int8:scale=7", np.float32([45.5]), [6]),
    "the quotient is not a bfloat16": ("int8", np.array([11, -11], BFLOAT16), [127, -127]),
    "a subnormal scale is clamped": ("int8", np.float32([2**-142]), [127]),
    "non-negative data spans all of uint8": ("uint8", np.float32([0, 1.3, 6.5]), [0, 51, 255]),
}


@pytest.mark.parametrize(("scheme", "x", "expected"), ROUNDED.values(), ids=ROUNDED)
def test_values(scheme, x, expected):
    x, expected = np.float32(x), np.float32(expected)
    assert_same(roundel.round(x, scheme), expected)
    assert_same(roundel.quantize(x, scheme).dequantize(), expected)


@pytest.mark.parametrize(("scheme", "x", "expected"), CODES.values(), ids=CODES)
def test_codes(scheme, x, expected):
    assert roundel.quantize(x, scheme).codes.tolist() == expected


def test_float64_is_not_rounded_to_float32_first():
    assert roundel.round(np.array([1 + 2**-8 + 2**-40]), "bf16").tolist() == [1 + 2**-7]


def test_a_float_needs_an_exponent_bit():
    with pytest.raises(ValueError, match="exp"):
        roundel.round(np.float32([1]), "float:exp=0,man=3")


def test_stochastic_rounding_never_moves_a_representable_value():
    x = np.full(100_000, 20001, np.float32)
    assert_same(roundel.round(x, "fixed:wl=16,fl=0", rounding="stochastic", seed=1), x)


@pytest.mark.parametrize("scheme", ["mxfp4", "q8_0"])
def test_a_33rd_value_is_a_group_of_its_own(scheme):
    quantized = roundel.quantize(np.float32([1] * 32 + [1024]), scheme)
    assert quantized.scales.shape == (2,)
    assert quantized.scales[1] == 1024 * quantized.scales[0]


@pytest.mark.parametrize("scheme", ["int4:group=flat64", "nvfp4", "nf4"])
def test_a_vector_stays_a_vector(scheme):
    assert roundel.quantize(np.ones(64, np.float32), scheme).dequantize().shape == (64,)


def test_small_updates_survive_stochastic_rounding():
    weights = np.ones(10_000, np.float32)
    for step in range(100):
        weights = roundel.round(weights - 0.001, "bf16", rounding="stochastic", seed=0, stream=step)
    # A step adds noise of at most 2^-9 to a weight, so the mean's deviation is under 2e-4.
    assert abs(weights.mean() - 0.9) < 1e-3


def test_one_seed_gives_the_same_bits_twice(rng):
    x = rng.standard_normal(1000, np.float32)
    first, second = (roundel.round(x, "e5m2", rounding="stochastic", seed=7) for _ in range(2))
    assert_same(first, second)

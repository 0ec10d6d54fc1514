"""Symmetric absmax int8 with nearest rounding needs no clamp while its scale is a normal float32.

Division and rounding are monotonic, so only a group's largest magnitude `a` matters. While the
scale is normal, doubling `a` doubles it exactly and leaves the quotient alone. So one binade of `a`
stands for all; the two lowest and the highest are tried as well.
"""

import numpy as np
import pytest

import roundel
from oracle.bits import assert_same
from oracle.compare import check
from oracle.formats import NAMED, Integer, Recipe

LEAST_NORMAL = 2.0**-126
INT8 = Recipe(Integer(8, symmetric=True), scale="absmax", group="row")


def binade(exponent):
    """All 2^23 float32 numbers from 2^exponent up, in pieces."""
    for start in range(0, 2**23, 2**17):
        first = ((exponent + 127) << 23) + start
        yield np.arange(first, first + 2**17, dtype=np.uint32).view(np.float32)


def scale_of(a):
    return (a.astype(np.float64) / 127).astype(np.float32)


def rows_of(a, width):
    return a[:, None] * np.resize(np.float32([1, -1]), width)


@pytest.mark.parametrize("exponent", [-120, -119, 0, 127])
def test_the_quotient_rounds_to_127_for_every_significand(exponent):
    tried = 0
    for a in binade(exponent):
        scale = scale_of(a)
        a, scale = a[scale >= LEAST_NORMAL], scale[scale >= LEAST_NORMAL]
        assert (np.rint(a / scale) == 127).all()
        assert (np.rint(a * (1 / scale)) == 127).all()
        tried += a.size
    # Scales become normal at a = 127 * 2^-126, which is 63/64 of the way up the binade of 2^-120.
    assert tried == 2**23 if exponent > -120 else 2**17 <= tried <= 2**17 + 1


@pytest.mark.parametrize("exponent", [-120, 0])
def test_the_library_gives_127_for_every_significand(exponent):
    for a in binade(exponent):
        quantized = roundel.quantize(rows_of(a, 2), "int8:group=row")
        assert (quantized.codes == np.int8([127, -127])).all()
        assert_same(quantized.scales, scale_of(a))


@pytest.mark.parametrize("exponent", [-121, -120, -119, 0, 127])
def test_long_rows_equal_the_oracle_which_always_clamps(exponent):
    a = np.concatenate([piece[[0, 1, 54_321, -2, -1]] for piece in binade(exponent)])
    check(INT8, rows_of(a, 67))


def test_subnormal_scales_need_the_clamp():
    a = np.arange(1, 2**15, dtype=np.uint32).view(np.float32)
    scale = np.maximum(scale_of(a), np.float32(2.0**-149))
    a = a[np.rint(a / scale) > 127]
    assert np.float32(2.0**-142) in a
    assert (np.abs(roundel.quantize(rows_of(a, 67), "int8:group=row").codes) == 127).all()
    check(INT8, rows_of(a, 67))


def test_float64_past_the_largest_scale_needs_the_clamp():
    x = rows_of(np.array([2.0**135 * 1.1, 1e300]), 67)
    assert (np.abs(roundel.quantize(x, "int8:group=row").codes.astype(int)) == 127).all()
    check(INT8, x)


@pytest.mark.parametrize(
    "recipe",
    [
        INT8.but(rounding="up"),
        INT8.but(rounding="down"),
        INT8.but(rounding="odd"),
        INT8.but(rounding="stochastic", random_bits=32),
        INT8.but(scale="pow2"),
        INT8.but(scale_format=NAMED["e4m3"]),
    ],
    ids=["up", "down", "odd", "stochastic", "pow2", "e4m3 scales"],
)
def test_other_modes_and_scales_keep_the_clamp(recipe):
    a = np.linspace(1, 2, 2**16, dtype=np.float32)
    a = a[a / scale_of(a) > 127]
    assert a.size
    check(recipe, rows_of(a[:: 1 + a.size // 500], 1024))

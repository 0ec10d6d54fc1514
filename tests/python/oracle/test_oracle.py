"""The oracles against each other, against MPFR and gfloat, and against published answers."""

import math
from fractions import Fraction

import gfloat
import gfloat.formats
import gmpy2
import numpy as np
import pytest

from oracle import exact, samples
from oracle.bits import assert_same
from oracle.elements import can_hold, decode, encode, round_element
from oracle.formats import MODES, NAMED, Float, Integer, Recipe
from oracle.layout import group_numbers, pack, unpack
from oracle.philox import philox
from oracle.precision import BFLOAT16, multiply, narrow

GFLOAT_FORMATS = {
    "fp16": gfloat.formats.format_info_binary16,
    "bf16": gfloat.formats.format_info_bfloat16,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e4m3": gfloat.formats.format_info_ocp_e4m3,
    "e3m2": gfloat.formats.format_info_ocp_e3m2,
    "e2m3": gfloat.formats.format_info_ocp_e2m3,
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
} | {f"binary8p{p}": gfloat.formats.format_info_p3109(8, p) for p in range(1, 8)}
GFLOAT_MODES = {
    "nearest": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
    "stochastic": gfloat.RoundMode.Stochastic,
}
MPFR_MODES = {
    "nearest": gmpy2.RoundToNearest,
    "toward_zero": gmpy2.RoundToZero,
    "up": gmpy2.RoundUp,
    "down": gmpy2.RoundDown,
}


def assert_same_numbers(actual, expected, label, inputs=None):
    assert_same(narrow(actual, np.float64), narrow(np.array(expected), np.float64), label, inputs)


@pytest.mark.parametrize("mode", MODES)
def test_arrays_round_as_fractions_do(rng, mode):
    elements = [samples.random_float(rng) for _ in range(20)]
    elements += [samples.random_fixed(rng) for _ in range(8)]
    elements += [samples.random_integer(rng), Integer(8, fl=3, clamp=False)]
    for element in elements:
        recipe = samples.random_unscaled(rng, element).but(rounding=mode)
        x = rng.choice(samples.edges(rng, element, np.float64, 16), 40)
        x = np.concatenate([x, samples.specials(np.float64)])
        random = rng.integers(2**recipe.random_bits, size=x.size)
        pairs = zip(x.tolist(), random.tolist(), strict=True)
        expected = [exact.round_value(recipe, value, bits) for value, bits in pairs]
        assert_same_numbers(round_element(recipe, x, random=random), expected, str(recipe), x)


@pytest.mark.parametrize("mode", MPFR_MODES)
def test_rounding_equals_mpfr(rng, mode):
    for _ in range(25):
        element = Float(
            samples.between(rng, 2, 8), samples.between(rng, 1, 23), samples.between(rng, -512, 512)
        )
        context = gmpy2.context(
            precision=element.man + 1,
            emin=2 - element.bias - element.man,
            emax=2**element.exp - 1 - element.bias,
            subnormalize=True,
            round=MPFR_MODES[mode],
        )
        x = samples.edges(rng, element, np.float64, 32)
        one = gmpy2.mpfr(1)
        expected = [float(context.mul(gmpy2.mpfr(value), one)) for value in x.tolist()]
        recipe = Recipe(element, mode, "inf")
        assert_same_numbers(round_element(recipe, x), expected, str(recipe), x)


@pytest.mark.parametrize("name", GFLOAT_FORMATS)
def test_rounding_equals_gfloat(rng, name):
    element = NAMED[name].element
    # float32 input, since gfloat errs one float64 below a tie when ties go away from zero.
    x = samples.edges(rng, element, np.float32, 256)
    x = x[~np.isnan(x)].astype(np.float64)
    random = rng.integers(2**5, size=x.size)
    unsaturated = [rule for rule in ("inf", "nan") if rule in element.overflow_rules][:1]
    for mode, their_mode in GFLOAT_MODES.items():
        for rule in ["saturate", *unsaturated]:
            recipe = Recipe(element, mode, rule, random_bits=5)
            expected = gfloat.round_ndarray(
                GFLOAT_FORMATS[name], x, their_mode, rule == "saturate", random, 5
            )
            assert_same_numbers(round_element(recipe, x, random=random), expected, str(recipe), x)


@pytest.mark.parametrize("name", [*GFLOAT_FORMATS, "e8m0"])
def test_decoding_equals_gfloat(name):
    element = NAMED[name].element
    codes = np.arange(2**element.bits)
    info = GFLOAT_FORMATS.get(name, gfloat.formats.format_info_ocp_e8m0)
    assert_same_numbers(decode(element, codes), gfloat.decode_ndarray(info, codes), name, codes)


def test_codes_decode_to_what_was_encoded(rng):
    for _ in range(200):
        element = samples.pick(rng, samples.random_float, samples.random_fixed)(rng)
        x = samples.edges(rng, element, np.float64, 16)
        values = round_element(samples.random_unscaled(rng, element), x)
        values = values[can_hold(element, values)]
        assert_same_numbers(decode(element, encode(element, values)), values, str(element))


def test_products_round_once(rng):
    # In float64 these products land on a float32 tie, which the exact ones just miss.
    scales = rng.uniform(1, 2, 300).astype(np.float32)
    ties = (rng.integers(2**23, 2**24, 300) + 0.5) * 2.0 ** rng.integers(-160, 100, 300)
    values = ties / scales
    pairs = zip(values.tolist(), scales.tolist(), strict=True)
    expected = [exact.round_value(NAMED["fp32"], Fraction(a) * Fraction(b)) for a, b in pairs]
    assert_same(multiply(values, scales, np.float32), np.float32(expected))
    assert (np.float32(values * scales) != np.float32(expected)).any()


@pytest.mark.parametrize(("name", "dtype"), [("bf16", BFLOAT16), ("fp16", np.float16)])
def test_narrowing_rounds_once(rng, name, dtype):
    x = samples.edges(rng, NAMED[name].element, np.float64, 512)
    assert_same_numbers(narrow(x, dtype).astype(np.float64), round_element(NAMED[name], x), name, x)


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_published_answers(counter, key, answer):
    assert philox(counter, key) == answer


@pytest.mark.parametrize(
    ("group", "numbers", "shape"),
    [
        ("tensor", "000 000 000", ()),
        ("row", "000 111 222", (3,)),
        ("axis-1", "012 012 012", (3,)),
        ("2", "001 223 445", (3, 2)),
        ("flat4", "000 011 112", (3,)),
        ("2x2", "001 001 223", (2, 2)),
    ],
)
def test_groups_of_a_small_matrix(group, numbers, shape):
    found, found_shape = group_numbers((3, 3), group)
    assert ("".join(map(str, found)), found_shape) == (numbers.replace(" ", ""), shape)


@pytest.mark.parametrize("bits", [1, 3, 6, 8, 13, 24, 32])
def test_packing_equals_integer_arithmetic(rng, bits):
    codes = rng.integers(2**bits, size=(3, 5))
    rows = [sum(code << bits * i for i, code in enumerate(row)) for row in codes.tolist()]
    expected = b"".join(row.to_bytes(math.ceil(5 * bits / 8), "little") for row in rows)
    assert pack(codes, bits).tobytes() == expected
    assert_same(unpack(pack(codes, bits), codes.shape, bits), codes)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(0.0, -0.0), (np.nan, -np.nan), (np.float32(1), 1.0), ([1], [[1]]), (np.uint8(255), -1)],
)
def test_comparison_notices_small_differences(actual, expected):
    with pytest.raises(AssertionError):
        assert_same(actual, expected)

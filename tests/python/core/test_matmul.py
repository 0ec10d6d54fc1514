"""roundel.matmul on arrays. tests/c/matmul covers the backends and awkward sizes."""

import numpy as np
import pytest

import roundel
from oracle import packed_products as oracle
from oracle.bits import assert_same
from oracle.codebooks import CODEBOOKS
from oracle.formats import NAMED, PRESETS, Integer, Recipe
from oracle.precision import DTYPES, widen
from oracle.schemes import quantize

FLOAT32 = np.dtype(np.float32)
INT8 = Recipe(Integer(8, symmetric=True), scale="absmax", group="row")
UINT8 = Recipe(Integer(8, signed=False), scale="minmax", group="row")
RECIPES = {
    "int8": INT8,
    "int8 tensor": INT8.but(group="tensor"),
    "int8 blocks": INT8.but(group="64"),
    "int8 tiles": INT8.but(group="4x32"),
    "uint8": UINT8,
    "uint8 fixed": UINT8.but(scale=2.0**-5, zero_point=133),
    "uint4": Recipe(Integer(4, signed=False), scale="minmax", group="32"),
    "int3": Recipe(Integer(3, symmetric=True), scale="absmax", group="7"),
    "e4m3": NAMED["e4m3"].but(scale="absmax", group="row"),
    "bf16": NAMED["bf16"],
    "nf4": CODEBOOKS["nf4"],
} | {name: PRESETS[name] for name in ("q8_0", "q4_0", "mxfp4", "mxint8", "mxfp8", "nvfp4")}
PAIRS = [
    ("int8", "int8", "integer"),
    ("int8 tensor", "uint8", "integer"),
    ("uint8", "uint8", "integer"),
    ("uint8 fixed", "int8 tensor", "integer"),
    ("q8_0", "q4_0", "block"),
    ("int8", "q8_0", "block"),
    ("int8 blocks", "uint4", "block"),
    ("int8 blocks", "int8", "block"),
    ("mxint8", "int8 tiles", "block"),
    ("mxfp4", "mxfp4", "block"),
    ("uint8", "q4_0", "float"),
    ("nvfp4", "nvfp4", "float"),
    ("e4m3", "e4m3", "float"),
    ("int8", "nf4", "float"),
    ("int8", "int3", "float"),
]


def sample(rng, *shape):
    return (rng.standard_normal(shape) * rng.uniform(0.1, 2, shape)).astype(np.float32)


def with_codes(codes, scheme):
    return roundel.Quantized.from_parts(scheme, codes.shape, codes=codes)


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(("activations", "weights", "kind"), PAIRS)
def test_quantized_activations_give_the_bits_of_the_formula(rng, activations, weights, kind, rows):
    x, w = sample(rng, rows, 200), sample(rng, 23, 200)
    parts = quantize(RECIPES[activations], x), quantize(RECIPES[weights], w)
    assert oracle.kind_of(*parts) == kind
    expected = oracle.finish(oracle.sums(*parts), FLOAT32)
    packed, scheme = roundel.quantize(w, str(RECIPES[weights])), str(RECIPES[activations])
    assert_same(roundel.matmul(x, packed, activations=scheme), expected)
    assert_same(roundel.matmul(roundel.quantize(x, scheme), packed), expected)
    for dtype in (np.int32, np.int64) if kind == "integer" else ():
        exact = roundel.matmul(x, packed, activations=scheme, dtype=dtype)
        assert exact.dtype == dtype
        assert_same(exact, oracle.exact_sums(*parts))


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("name", RECIPES)
def test_float_activations_stay_within_the_documented_bound(rng, name, rows):
    x, w = sample(rng, rows, 192), sample(rng, 23, 192)
    values = widen(quantize(RECIPES[name], w).values(FLOAT32))
    y = roundel.matmul(x, roundel.quantize(w, str(RECIPES[name])))
    bound = (192 + 4) * 2.0**-24 * (np.abs(widen(x)) @ np.abs(values).T)
    assert y.dtype == FLOAT32
    assert (np.abs(y - widen(x) @ values.T) <= bound).all()


@pytest.mark.parametrize("function", [None, "relu", "relu6"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bias_function_and_dtype(rng, dtype, function):
    x, w, bias = sample(rng, 6, 64).astype(dtype), sample(rng, 9, 64), rng.standard_normal(9)
    total = oracle.sums(quantize(INT8, x), quantize(PRESETS["q4_0"], w))
    expected = oracle.finish(total, dtype, bias, function)
    packed = roundel.quantize(w, "q4_0")
    options = {"activations": str(INT8), "bias": bias, "function": function}
    assert_same(roundel.matmul(x, packed, **options), expected)
    assert_same(roundel.matmul(x[0], packed, **options), expected[0])
    strided = np.asfortranarray(x.reshape(2, 3, 64))
    out = np.empty((2, 3, 9), dtype)[::-1, :, ::-1]
    assert roundel.matmul(strided, packed, out=out, **options) is out
    assert_same(out.copy(), expected.reshape(2, 3, 9))
    wide = roundel.matmul(x, packed, dtype=np.float64, **options)
    assert_same(wide, oracle.finish(total, np.dtype(np.float64), bias, function))


@pytest.mark.parametrize("layout", ["gguf", "bitsandbytes"])
def test_layouts_change_no_bit(rng, layout):
    x, w = sample(rng, 3, 96), sample(rng, 50, 96)
    expected = oracle.sums(quantize(PRESETS["q8_0"], x), quantize(PRESETS["q4_0"], w))
    packed = roundel.quantize(w, "q4_0").to_layout(layout)
    assert_same(roundel.matmul(x, packed, activations="q8_0"), expected)


def test_a_quantized_output_is_stored_as_quantize_would(rng):
    x, w, recipe = sample(rng, 5, 40), sample(rng, 7, 40), RECIPES["uint8 fixed"]
    expected = quantize(recipe, oracle.sums(quantize(INT8, x), quantize(INT8, w)))
    out = roundel.quantize(np.zeros((5, 7), np.float32), str(recipe))
    packed = roundel.quantize(w, str(INT8))
    assert roundel.matmul(x, packed, activations=str(INT8), out=out) is out
    assert_same(out.codes, expected.codes)
    x[4, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        roundel.matmul(-x, packed, activations=str(INT8), out=out)
    assert_same(out.codes, expected.codes)


@pytest.mark.parametrize("rows", [2, 19])
@pytest.mark.parametrize("activations", [None, "int8:group=row"])
@pytest.mark.parametrize("weights", ["int8:group=row", "q4_0", "nf4", "mxfp8"])
def test_a_nan_spoils_only_its_own_row_and_column(rng, weights, activations, rows):
    x, w = sample(rng, rows, 64), sample(rng, 7, 64)
    x[1, 0] = w[3, 0] = np.nan
    y = roundel.matmul(x, roundel.quantize(w, weights), activations=activations, function="relu6")
    assert (np.isnan(y) == ((np.arange(rows) == 1)[:, None] | (np.arange(7) == 3))).all()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 0, 0)])
def test_empty_products(m, n, k):
    w, bias = roundel.quantize(np.ones((n, k), np.float32), "q4_0"), np.arange(n, dtype=np.float32)
    y = roundel.matmul(np.ones((m, k), np.float32), w, activations="q8_0", bias=bias)
    assert_same(y, np.tile(bias, (m, 1)))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("weight", "total"), [(127, 64770), (-128, -65280)])
def test_pairs_of_products_do_not_saturate(weight, total, rows):
    x = with_codes(np.full((rows, 2), 255, np.uint8), "uint8:scale=1")
    w = with_codes(np.full((1, 2), weight, np.int8), "int8:scale=1")
    assert roundel.matmul(x, w, dtype=np.int32).tolist() == [[total]] * rows


def test_a_sum_past_int32_is_widened_or_refused():
    x = with_codes(np.full((1, 133_145), 127, np.int8), "int8:scale=1")
    assert roundel.matmul(x, x, dtype=np.int64).item() == 2_147_495_705
    assert roundel.matmul(x, x, dtype=np.float32).item() == float(np.float32(2_147_495_705))
    with pytest.raises(ValueError, match="could overflow int32"):
        roundel.matmul(x, x, dtype=np.int32)


def test_a_bias_far_above_the_product_of_the_scales_survives():
    x = with_codes(np.zeros((1, 4), np.int8), "int8:scale=0.5")
    w = with_codes(np.ones((1, 4), np.int8), "int8:scale=2^-30")
    out = with_codes(np.zeros((1, 1), np.int8), "int8:scale=0.25")
    assert roundel.matmul(x, w, bias=np.float32([5])).item() == 5
    assert roundel.matmul(x, w, bias=np.float32([5]), out=out).codes.item() == 20


def test_a_relu_output_spans_all_of_uint8():
    w = with_codes(np.ones((1, 1), np.int8), "int8:scale=1")
    out = with_codes(np.ones((4, 1), np.uint8), f"uint8:scale={6 / 255}")
    roundel.matmul(np.float32([[-1], [2], [6], [9]]), w, function="relu6", out=out)
    assert out.codes.ravel().tolist() == [0, 85, 255, 255]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w": np.ones((3, 4), np.float32)}, TypeError, "must be a Quantized"),
        ({"x": np.ones((2, 5), np.float32)}, ValueError, r"\[\.\.\., K\]"),
        ({"x": np.float32(1)}, ValueError, r"\[\.\.\., K\]"),
        ({"bias": np.ones(4, np.float32)}, ValueError, "bias"),
        ({"function": "gelu"}, ValueError, "gelu"),
        ({"activations": "int8:rounding=stochastic"}, ValueError, "no seed"),
        ({"activations": "int8:group=axis5"}, ValueError, "axis"),
        ({"dtype": np.float16}, TypeError, "dtype"),
        ({"dtype": np.int32, "out": None}, ValueError, "integer sums"),
        ({"dtype": np.int8, "out": None}, TypeError, "int32 or int64"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(changes, error, message):
    out = np.full((2, 3), 7, np.float32)
    w = roundel.quantize(np.ones((3, 4), np.float32), "int8")
    with pytest.raises(error, match=message):
        roundel.matmul(**{"x": np.ones((2, 4), np.float32), "w": w, "out": out} | changes)
    assert (out == 7).all()

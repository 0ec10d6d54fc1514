"""What round and quantize accept and refuse, and that memory layout changes no result."""

import sys

import ml_dtypes
import numpy as np
import pytest

import roundel
from roundel._compare import compare

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
SCHEMES = [
    "e4m3",
    "e3m2:rounding=stochastic",
    "mxfp4",
    "nvfp4:rounding=stochastic",
    "int8",
    "int8:group=row",
    "uint3:group=axis1,rounding=stochastic",
    "int5:group=flat48",
    "e4m3:group=4x16",
]

both_calls = pytest.mark.parametrize("call", [roundel.round, roundel.quantize])


def sample(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def same(a, b):
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def stepped(x):
    view = np.zeros([2 * size for size in x.shape], x.dtype)[::2, 1::2, ::2]
    view[...] = x
    return view


def unaligned(x):
    return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


def swapped(x):
    return x.view(f"u{x.itemsize}").byteswap().view(x.dtype.newbyteorder())


# Each gives a writable array of the same values.
LAYOUTS = {
    "dense": np.copy,
    "fortran": np.asfortranarray,
    "permuted": lambda x: x.transpose(1, 0, 2).copy().transpose(1, 0, 2),
    "reversed": lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "stepped": stepped,
    "unaligned": unaligned,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_nothing(layout, dtype):
    x = sample((3, 10, 71), dtype)
    arrange = LAYOUTS[layout]
    for scheme in SCHEMES:
        expected = roundel.round(x, scheme, seed=7)
        packed = roundel.quantize(x, scheme, seed=7)
        assert not same(expected, x)
        assert same(roundel.round(arrange(x), scheme, seed=7), expected), scheme
        assert roundel.quantize(arrange(x), scheme, seed=7) == packed, scheme

        out = arrange(np.zeros_like(x))
        assert roundel.round(x, scheme, seed=7, out=out) is out
        assert same(out, expected), scheme

        out = arrange(np.zeros_like(x))
        assert packed.dequantize(out=out) is out
        assert same(out, expected), scheme

        in_place = arrange(x)
        assert roundel.round(in_place, scheme, seed=7, out=in_place) is in_place
        assert same(in_place, expected), scheme


@pytest.mark.parametrize("scheme", SCHEMES)
def test_broadcast_read_only_input(scheme):
    x = np.broadcast_to(sample((5, 1)), (3, 5, 40))
    assert same(roundel.round(x, scheme, seed=1), roundel.round(x.copy(), scheme, seed=1))
    assert roundel.quantize(x, scheme, seed=1) == roundel.quantize(x.copy(), scheme, seed=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_other_byte_order(dtype):
    x = sample((4, 33), dtype)
    expected = roundel.round(x, "mxfp6")
    packed = roundel.quantize(x, "mxfp6")
    assert same(roundel.round(swapped(x), "mxfp6"), swapped(expected))
    assert same(roundel.round(swapped(x), "mxfp6", out=np.empty_like(x)), expected)
    assert roundel.quantize(swapped(x), "mxfp6") == packed
    assert same(packed.dequantize(swapped(x).dtype), swapped(expected))
    assert same(packed.dequantize(out=swapped(x)), swapped(expected))
    in_place = swapped(x)
    roundel.round(in_place, "mxfp6", out=in_place)
    assert same(in_place, swapped(expected))


@pytest.mark.parametrize("shape", [(0, 0), (0, 40), (40, 0), (2, 0, 3)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_empty_arrays(scheme, shape):
    x = np.empty(shape, np.float16)
    assert same(roundel.round(x, scheme), x)
    assert same(roundel.quantize(x, scheme).dequantize(), x)


def test_the_highest_rank():
    x = sample((2, 3)).reshape((1,) * 62 + (2, 3))
    assert same(roundel.quantize(x, "mxfp4").dequantize(), roundel.round(x, "mxfp4"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_scalar_gives_a_scalar_and_a_0d_array_a_0d_array(dtype):
    scalar = roundel.round(dtype(0.3), "e4m3")
    assert (type(scalar), float(scalar)) == (dtype, 0.3125)
    array = roundel.round(np.array(0.3, dtype), "e4m3")
    assert type(array) is np.ndarray
    assert same(array, np.array(0.3125, dtype))
    assert same(roundel.quantize(dtype(0.3), "e4m3").dequantize(), array)


def test_python_numbers_are_read_as_float64():
    just_above_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert type(roundel.round(just_above_a_tie, "bf16")) is np.float64
    assert roundel.round(just_above_a_tie, "bf16") == 1.0078125
    assert roundel.round(1000, "e4m3") == roundel.round(10**30, "e4m3") == 448
    assert same(roundel.round([[17, 19]], "e4m3"), np.array([[16.0, 20.0]]))
    assert same(roundel.round((), "e4m3"), np.array([]))


def test_a_memory_map_as_input_and_output(tmp_path):
    x = sample(100)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    assert type(roundel.round(mapped, "e2m1")) is np.ndarray
    assert roundel.round(mapped, "e2m1", out=mapped) is mapped
    mapped.flush()
    assert same(np.load(tmp_path / "x.npy"), roundel.round(x, "e2m1"))


@both_calls
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.arange(3, dtype=np.int32), "dtype int32.*convert"),
        (np.int8(3), "dtype int8.*convert"),
        (np.array([True]), "dtype bool"),
        (np.zeros(3, ml_dtypes.float8_e4m3fn), "dtype float8_e4m3fn.*convert"),
        (np.zeros(3, np.complex64), r"x\.real"),
        (np.ma.masked_array([1.0, 2.0], [True, False]), r"mask.*filled\(\)"),
        ("1.5", "not this str"),
        (None, "not this NoneType"),
        ([1.0, None], "dtype object"),
    ],
)
def test_other_inputs_are_refused_with_advice(call, x, message):
    with pytest.raises(TypeError, match=message):
        call(x, "e4m3")


@both_calls
def test_a_quantized_is_not_an_input(call):
    with pytest.raises(TypeError, match=r"dequantize\(\)"):
        call(roundel.quantize([1.0], "e4m3"), "e4m3")


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros(7, np.float32), ValueError, r"shape \(7,\), but must have \(8,\)"),
        (np.zeros(8, np.float64), TypeError, "dtype float64, but must be float32"),
        (np.zeros(8, np.int32), TypeError, "dtype int32"),
        (np.frombuffer(bytes(32), np.float32), ValueError, "read-only"),
        (np.ma.zeros(8, np.float32), TypeError, "masked"),
        ([0.0] * 8, TypeError, "not list"),
    ],
)
def test_a_bad_out_is_refused_and_untouched(out, error, message):
    with pytest.raises(error, match=message):
        roundel.round(sample(8), "e4m3", out=out)
    with pytest.raises(error, match=message):
        roundel.quantize(sample(8), "e4m3").dequantize(np.float32, out)
    assert not np.any(out)


def test_a_partial_overlap_is_refused_and_untouched():
    x = sample(9)
    one_cell = np.lib.stride_tricks.as_strided(x, (8,), (0,))
    for source, out in [(x[1:], x[:-1]), (x, x[::-1]), (sample(8), one_cell)]:
        with pytest.raises(ValueError, match="overlap"):
            roundel.round(source, "e2m1", out=out)
    assert same(x, sample(9))


@pytest.mark.parametrize("scheme", ["e2m1:rounding=down", roundel.Scheme("e2m1:rounding=down")])
def test_the_rounding_argument_overrides_the_scheme(scheme):
    assert roundel.round(2.1, scheme, rounding="up") == 3
    assert roundel.round(2.1, scheme) == 2
    assert roundel.quantize(2.1, scheme, rounding="up").scheme == roundel.Scheme("e2m1:rounding=up")


@both_calls
def test_a_bad_rounding_is_refused(call):
    with pytest.raises(ValueError, match="sideways"):
        call(1.0, "e4m3", rounding="sideways")
    with pytest.raises(ValueError, match="rounding"):
        call(1.0, "e4m3", rounding="up,group=32")
    with pytest.raises(TypeError, match=r"rounding must be .* not 3"):
        call(1.0, "e4m3", rounding=3)


def draw(**options):
    return roundel.round(np.full(512, 1.25, np.float32), "e2m1", rounding="stochastic", **options)


@pytest.mark.parametrize("name", ["seed", "stream", "offset"])
def test_all_64_bits_of_each_key_count(name):
    keys = [0, 1, 2**32, 2**63, 2**64 - 1]
    draws = [draw(**{"seed": 0, name: key}).tobytes() for key in keys]
    assert len(set(draws)) == len(keys)
    assert draws == [draw(**{"seed": 0, name: np.uint64(key)}).tobytes() for key in keys]


def test_without_a_seed_each_call_draws_afresh():
    assert not same(draw(), draw())
    x = np.full(512, 1.25)
    scheme = "e2m1:rounding=stochastic"
    assert roundel.quantize(x, scheme) != roundel.quantize(x, scheme)


@both_calls
@pytest.mark.parametrize("name", ["seed", "stream", "offset"])
def test_a_bad_key_is_refused(call, name):
    for value in (-1, 2**64):
        with pytest.raises(ValueError, match=rf"{name} must be in 0\.\.{2**64 - 1}, not {value}"):
            call(sample(4), "e4m3", **{name: value})
    for value in (1.0, "1", True):
        with pytest.raises(TypeError, match=f"{name} must be an integer, not {value!r}"):
            call(sample(4), "e4m3", **{name: value})


def test_calls_keep_no_references_whether_they_succeed_or_fail():
    x, out, nan = sample(8), sample(8), np.full(8, np.nan)
    packed = roundel.quantize(x, "int8:scale=1")
    held = [x, out, nan, *packed._buffers.values()]
    before = list(map(sys.getrefcount, held))
    roundel.round(x, "e4m3", out=out)
    roundel.quantize(x, packed.scheme, out=packed).to_layout("native")
    packed.dequantize(out=out)
    compare(x, out)
    assert packed.codes.shape == x.shape
    with pytest.raises(ValueError, match="axis"):
        roundel.round(x, "int8:group=axis3", out=out)
    with pytest.raises(ValueError, match="NaN"):
        roundel.quantize(nan, packed.scheme, out=packed)
    assert list(map(sys.getrefcount, held)) == before


def test_compare_sums_the_finite_pairs_of_any_dtypes():
    reference = np.array([3, np.nan, -4, 1], ml_dtypes.bfloat16)
    other = swapped(np.array([3.5, 0, -2, np.inf]))
    assert compare(reference, other)._asdict() == {
        "signal": 25,
        "noise": 4.25,
        "max_error": 2,
        "not_finite": 2,
        "flushed": 0,
    }
    with pytest.raises(ValueError, match=r"shape|size"):
        compare(reference, other[:3])


def test_an_interleaved_output_is_refused_as_such():
    both = np.full(8, 0.3, np.float32)
    with pytest.raises(ValueError, match="interleaved"):
        roundel.round(both[::2], "e4m3", out=both[1::2])
    assert (both == np.float32(0.3)).all()


@both_calls
@pytest.mark.parametrize("rows", [0, 2])
def test_an_outer_grouping_that_does_not_fit_is_refused_even_when_empty(call, rows):
    with pytest.raises(ValueError, match="axis 2"):
        call(np.ones((rows, 8)), "int4:group=4,scale_format=(e4m3:group=axis2)")

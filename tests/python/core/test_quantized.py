"""Quantized: its attributes, its parts, reuse and pickling."""

import copy
import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest

import roundel
from roundel import Quantized
from roundel._quantized import buffer_shapes

SCHEMES = [
    "e4m3",
    "fp32",
    "e3m2",
    "fixed:wl=13,fl=9",
    "int8",
    "int20:group=row",
    "uint3:group=flat7",
    "int4:group=8,scale=minmax",
    "int8:scale=0.1",
    "uint8:scale=0.05,zero_point=133",
    "e2m1:group=8,scale_format=(e4m3:scale=0.01)",
    "int4:group=8,scale_format=(uint6:group=flat4)",
    "mxfp4",
    "nvfp4",
    "q4_0",
]


def sample(shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(1).standard_normal(shape), dtype)


def rebuild(q, *, unpacked=False):
    elements = {"codes": q.codes} if unpacked else {"data": q.data}
    return Quantized.from_parts(
        q.scheme,
        q.shape,
        **elements,
        scales=q.scales,
        zero_points=q.zero_points,
        outer_scales=q.outer_scales,
        dtype=q.dtype,
        layout=q.layout,
    )


def test_attributes_of_a_small_example():
    q = roundel.quantize(np.array([[7, -1, 2], [-14, 0, 4]], np.float16), "int4:group=row")
    assert (q.shape, q.dtype, q.layout, q.nbytes) == ((2, 3), np.float16, "native", 12)
    assert q.scheme == roundel.Scheme("int4:group=row")
    assert (q.data.dtype, q.data.tolist()) == (np.uint8, [[0xF7, 0x02], [0x09, 0x02]])
    assert (q.codes.dtype, q.codes.tolist()) == (np.int8, [[7, -1, 2], [-7, 0, 2]])
    assert (q.scales.dtype, q.scales.tolist()) == (np.float32, [1, 2])
    assert q.zero_points is None
    assert q.outer_scales is None
    assert repr(q) == (
        "Quantized(scheme='int4:group=row', shape=(2, 3), dtype=float16, layout='native', "
        "nbytes=12)"
    )


@pytest.mark.parametrize(
    ("scheme", "code_dtype", "row_bytes", "scales", "zero_points", "outer_scales"),
    [
        ("e3m2", np.uint8, 25, None, None, None),
        ("bf16", np.uint16, 66, None, None, None),
        ("fixed:wl=17,fl=9", np.int32, 71, None, None, None),
        ("int8", np.int8, 33, (), None, None),
        ("uint8:scale=1,zero_point=3", np.uint8, 33, (), (), None),
        ("uint4:group=axis0", np.uint8, 17, (5,), (5,), None),
        ("e4m3:group=2x32", np.uint8, 33, (3, 2), None, None),
        ("nvfp4", np.uint8, 17, (5, 3), None, ()),
    ],
)
def test_the_form_of_each_part(scheme, code_dtype, row_bytes, scales, zero_points, outer_scales):
    q = roundel.quantize(sample((5, 33)), scheme)
    assert (q.codes.shape, q.codes.dtype, q.data.shape) == ((5, 33), code_dtype, (5, row_bytes))
    shapes = [getattr(part, "shape", None) for part in (q.scales, q.zero_points, q.outer_scales)]
    assert shapes == [scales, zero_points, outer_scales]


def test_dequantize_into_each_dtype():
    q = roundel.quantize(sample(40, ml_dtypes.bfloat16), "mxfp4")
    values = q.dequantize()
    assert values.dtype == ml_dtypes.bfloat16
    for dtype in ("float16", "bfloat16", np.float32, float):
        for result in (q.dequantize(dtype), q.dequantize(out=np.empty(40, dtype))):
            assert result.dtype == dtype
            assert result.tolist() == values.tolist()
    for dtype in (np.int32, "e4m3", "f4,,", 3):
        with pytest.raises(TypeError, match="dtype must be float32"):
            q.dequantize(dtype)


@pytest.mark.parametrize("shape", [(), (1,), (3, 37), (2, 3, 64), (0, 5), (5, 0)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_parts_and_buffers_round_trip(scheme, shape):
    q = roundel.quantize(sample(shape, np.float16), scheme)
    assert rebuild(q) == q
    assert rebuild(q, unpacked=True) == q
    assert {name: array.shape for name, array in q._buffers.items()} == buffer_shapes(scheme, shape)
    assert Quantized._from_buffers(scheme, shape, "float16", "native", q._buffers) == q


@pytest.mark.parametrize("scheme", ["int8:group=32", "uint4:group=32", "mxfp8", "nvfp4", "q4_0"])
@pytest.mark.parametrize("value", [0, 1e-42, 3e38, np.nan, np.inf])
def test_parts_round_trip_with_extreme_groups(scheme, value):
    x = sample((2, 64))
    x[1, :32] = value
    for tensor in (x, np.full_like(x, value)):
        q = roundel.quantize(tensor, scheme)
        assert rebuild(q).dequantize().tobytes() == q.dequantize().tobytes()


def test_from_parts_takes_lists_and_flat_bytes():
    q = Quantized.from_parts(
        "uint4:group=row", (2, 2), codes=[[0, 15], [3, 4]], scales=[0.5, 2], zero_points=[1, 4]
    )
    assert q.dequantize().tolist() == [[-0.5, 7], [-2, 0]]
    assert Quantized.from_parts(q.scheme, [2, 2], b"\xf0\x43", [0.5, 2], [1, 4]) == q
    fixed = Quantized.from_parts("int8:scale=0.25", 2, codes=[-128, 1])
    assert fixed.dequantize().tolist() == [-32, 0.25]


def test_from_parts_copies():
    q = roundel.quantize(sample(32), "mxfp4")
    assert not np.shares_memory(rebuild(q).data, q.data)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codes": None}, TypeError, "exactly one of data"),
        ({"data": b"\0"}, TypeError, "exactly one of data"),
        ({"codes": None, "data": b"\0\0"}, ValueError, r"data has shape \(2,\)"),
        ({"codes": None, "data": [1, 2]}, TypeError, "uint8.*codes="),
        ({"codes": [1, 8]}, ValueError, "index"),
        ({"codes": [1, 257]}, ValueError, r"257 at index \(1,\)"),
        ({"codes": [1.0, 2.0]}, TypeError, "integers"),
        ({"codes": [1]}, ValueError, r"codes has shape \(1,\), but must have \(2,\)"),
        ({"scales": None}, ValueError, r"needs scales, of shape \(1,\)"),
        ({"scales": [0.1]}, ValueError, "scale"),
        ({"scales": [1e300]}, ValueError, "outside float32"),
        ({"scales": np.array([127], np.uint8)}, TypeError, "decoded"),
        ({"zero_points": [0]}, ValueError, "has no zero_points"),
        ({"scheme": "nvfp4", "codes": [1, 2]}, ValueError, "needs outer_scales"),
        ({"scheme": "int4:scale=2", "scales": 3.0}, ValueError, "scale"),
        ({"scheme": "fixed:wl=4,fl=0,clamp=false"}, ValueError, "clamp"),
        ({"shape": (-2,)}, ValueError, "shape .* not -2"),
        ({"shape": (2.0,)}, TypeError, "shape must be"),
        ({"shape": (1,) * 65}, ValueError, "at most 64 axes"),
        ({"shape": (2**40, 2**40)}, ValueError, r"2\^56"),
        ({"shape": (2**50,)}, ValueError, "codes has shape"),
        ({"dtype": "int8"}, TypeError, "not 'int8'"),
        ({"layout": "ggml"}, ValueError, "not 'ggml'"),
    ],
)
def test_bad_parts_are_refused(change, error, message):
    good = {"scheme": "q4_0", "shape": (2,), "codes": [1, -8], "scales": [0.5]}
    assert Quantized.from_parts(**good).dequantize().tolist() == [0.5, -4]
    with pytest.raises(error, match=message):
        Quantized.from_parts(**good | change)


@pytest.mark.parametrize("scheme", ["q8_0", "q4_0"])
def test_gguf_blocks_load_directly(scheme):
    x = sample((3, 64))
    blocks = gguf.quantize(x, gguf.GGMLQuantizationType[scheme.upper()])
    q = Quantized.from_parts(scheme, x.shape, blocks, layout="gguf")
    native = roundel.quantize(x, scheme)
    assert (q.layout, q.nbytes, list(q._buffers)) == ("gguf", blocks.size, ["codes"])
    assert q.to_layout("native") == native
    assert q == native.to_layout("gguf") == rebuild(q) == rebuild(q, unpacked=True)
    assert q == roundel.quantize(x, scheme, out=roundel.quantize(-x, scheme).to_layout("gguf"))
    with pytest.raises(ValueError, match="scales differ"):
        Quantized.from_parts(scheme, x.shape, blocks, q.scales * 2, layout="gguf")


@pytest.mark.parametrize(("scheme", "size"), [("mxfp8", 32), ("q8_0", 33)])
def test_what_gguf_cannot_hold_is_refused(scheme, size):
    with pytest.raises(ValueError, match=r"(?i)gguf"):
        roundel.quantize(sample(size), scheme).to_layout("gguf")


def test_from_buffers_validates_and_does_not_copy():
    q = roundel.quantize(sample((4, 32)), "mxfp4")

    def wrap(**change):
        return Quantized._from_buffers(q.scheme, q.shape, q.dtype, q.layout, q._buffers | change)

    assert np.shares_memory(wrap().data, q.data)
    with pytest.raises(ValueError, match="zero_points"):
        wrap(zero_points=q.data)
    with pytest.raises(ValueError, match=r"scales buffer has shape \(3,\)"):
        wrap(scales=np.zeros(3, np.uint8))
    with pytest.raises(ValueError, match="dense"):
        wrap(codes=np.asfortranarray(q.data))
    with pytest.raises(TypeError, match="uint8 array, not int8"):
        wrap(codes=q.data.view(np.int8))
    read_only = wrap(scales=np.frombuffer(bytes(4), np.uint8))
    with pytest.raises(ValueError, match="read-only"):
        roundel.quantize(sample((4, 32)), "mxfp4", out=read_only)
    assert roundel.quantize(sample((4, 32)), "mxfp4", out=copy.deepcopy(read_only)) == q


@pytest.mark.parametrize("scheme", SCHEMES)
def test_out_is_refilled_whatever_it_held(scheme):
    out = roundel.quantize(sample((3, 37)), scheme)
    data = out.data
    for buffer in out._buffers.values():
        buffer.fill(0xFF)
    x = 3 * sample((3, 37), np.float16)
    assert roundel.quantize(x, scheme, out=out) is out
    assert out == roundel.quantize(x, scheme)
    assert np.shares_memory(out.data, data)


def test_a_refused_call_leaves_out_as_it_was():
    out = roundel.quantize(sample(4), "e2m1")
    with pytest.raises(ValueError, match="out has scheme e2m1, but must have e2m3"):
        roundel.quantize(np.ones(4), "e2m3", out=out)
    with pytest.raises(ValueError, match=r"out has shape \(4,\)"):
        roundel.quantize(np.ones(5), "e2m1", out=out)
    with pytest.raises(ValueError, match="NaN"):
        roundel.quantize([6, 6, 6, np.nan], "e2m1", out=out)
    with pytest.raises(TypeError, match="out must be a Quantized"):
        roundel.quantize(np.ones(4), "e2m1", out=out.data)
    assert out == roundel.quantize(sample(4), "e2m1")


def test_equality_is_bitwise():
    q = roundel.quantize([0.0, np.nan], "e4m3")
    assert q == roundel.quantize([0.0, np.nan], "e4m3")
    assert q != roundel.quantize([-0.0, np.nan], "e4m3")
    assert q != roundel.quantize([0.0, np.nan], "e4m3", rounding="up")
    assert q != roundel.quantize(np.float32([0.0, np.nan]), "e4m3")
    assert q != "e4m3"
    assert roundel.quantize([1.0], "int8") != roundel.quantize([2.0], "int8")
    with pytest.raises(TypeError, match="unhashable"):
        hash(q)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickling(protocol):
    x = sample((2, 64), ml_dtypes.bfloat16)
    for q in (roundel.quantize(x, "nvfp4"), roundel.quantize(x, "q4_0").to_layout("gguf")):
        pickled = pickle.dumps(q, protocol)
        assert b"roundel._" not in pickled
        assert pickle.loads(pickled) == q


def test_a_pickle_from_a_later_version_is_refused():
    state = roundel.quantize([1.0], "int8").__getstate__() | {"version": 2}
    with pytest.raises(ValueError, match=r"version 2 .* upgrade"):
        Quantized.__new__(Quantized).__setstate__(state)


@pytest.mark.parametrize("change", [{"buffers": []}, {"device": 1.5}, {"device": "../x"}])
def test_a_damaged_pickle_is_refused(change):
    state = roundel.quantize([1.0], "int8").__getstate__() | change
    with pytest.raises(ValueError, match="damaged"):
        Quantized.__new__(Quantized).__setstate__(state)


def test_the_constructor_points_elsewhere():
    with pytest.raises(TypeError, match="from_parts"):
        Quantized("int8", (2,))

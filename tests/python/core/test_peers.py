"""Equality with other libraries, but for the differences in docs/migrating/compatibility.md."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats import constants, mx_tensor, nvfp4_tensor

import roundel
from oracle import samples
from oracle.bits import assert_same
from oracle.formats import NAMED
from oracle.precision import BFLOAT16, narrow, widen

ML_DTYPES_CASTS = {
    "float16": ("fp16", "inf"),
    "bfloat16": ("bf16", "inf"),
    "float8_e5m2": ("e5m2", "inf"),
    "float8_e4m3fn": ("e4m3", "nan"),
    "float8_e4m3fnuz": ("e4m3fnuz", "nan"),
    "float8_e5m2fnuz": ("e5m2fnuz", "nan"),
    "float8_e8m0fnu": ("e8m0", "nan"),
    "float8_e4m3": ("float8_e4m3", "inf"),
    "float8_e4m3b11fnuz": ("float8_e4m3b11fnuz", "nan"),
    "float8_e3m4": ("e3m4", "inf"),
    "float6_e3m2fn": ("e3m2", "saturate"),
    "float6_e2m3fn": ("e2m3", "saturate"),
    "float4_e2m1fn": ("e2m1", "saturate"),
}
TORCH_CASTS = {name: cast for name, cast in ML_DTYPES_CASTS.items() if hasattr(torch, name)}
# torch 2.10 overflows to NaN, as ml_dtypes does, and 2.13 saturates.
if not torch.tensor(1000.0).to(torch.float8_e4m3fn).isnan():
    TORCH_CASTS["float8_e4m3fn"] = ("e4m3", "saturate")
MX_ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6": constants.DTYPE_FP6_E3M2,
    "mxfp6_e2m3": constants.DTYPE_FP6_E2M3,
    "mxfp4": torch.float4_e2m1fn_x2,
}
MX_RULES = {"pow2": "FLOOR", "pow2_ceil": "CEIL", "pow2_even": "EVEN", "pow2_rceil": "RCEIL"}
# Every block layout of the library. ggml's MXFP4 has no -0 or NaN, so io/test_gguf.py compares it.
GGUF_TYPES = {
    name: gguf.GGMLQuantizationType[name.upper()]
    for name in roundel.Scheme.names()
    if roundel.Scheme(name)._fields.gguf_type == name != "mxfp4"
}
GGUF_ENCODES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")  # The package only decodes most types.
GGUF_SCALE_STARTS = {"q2_k": 80, "q3_k": 108, "q6_k": 208}  # Of the float16s in a block; else 0.
peer_dtypes = pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16], ids=str)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On a busy machine, torch's spinning workers make these small operations many times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def bytes_of(tensor):
    return tensor.view(torch.uint8).numpy()


def to_torch(x):
    return torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))


def check_cast(rng, spelling, name, rule, cast):
    """`cast` takes float32 values to the peer's type, as a NumPy array."""
    halves = [samples.every_16_bit(dtype).astype(np.float32) for dtype in (np.float16, BFLOAT16)]
    x = np.concatenate([*halves, samples.edges(rng, NAMED[name].element, np.float32, 2**15)])
    x = x[x >= 2.0**-126] if name == "e8m0" else x[~np.isnan(x)]
    theirs = cast(x)
    ours = roundel.quantize(x, f"{spelling}:overflow={rule}")
    assert_same(ours.dequantize(), narrow(widen(theirs), np.float32), spelling, x)
    numbers = ~np.isnan(widen(theirs))
    codes = theirs.view(f"u{theirs.itemsize}")
    assert_same(ours.codes[numbers], codes[numbers], spelling, x[numbers])


def weights(rng, dtype, run, exponents):
    """Runs of smooth values and runs full of ties, each with a magnitude of its own."""
    shape = (4096, run)
    x = np.where(
        rng.random((4096, 1)) < 0.5,
        rng.standard_normal(shape),
        rng.integers(-256, 257, shape) // rng.integers(1, 40, (4096, 1)) / 64,
    )
    return narrow(x * 2.0 ** rng.integers(*exponents, (4096, 1)), dtype).reshape(256, -1)


@pytest.mark.parametrize("spelling", ML_DTYPES_CASTS)
@np.errstate(all="ignore")
def test_ml_dtypes_casts(rng, spelling):
    dtype = getattr(ml_dtypes, spelling, np.float16)
    check_cast(rng, spelling, *ML_DTYPES_CASTS[spelling], lambda x: x.astype(dtype))


@pytest.mark.parametrize("spelling", TORCH_CASTS)
@np.errstate(all="ignore")
def test_torch_casts(rng, spelling):
    def cast(x):
        theirs = torch.from_numpy(x).to(getattr(torch, spelling))
        return bytes_of(theirs).view(getattr(ml_dtypes, spelling, np.float16))

    check_cast(rng, f"torch.{spelling}", *TORCH_CASTS[spelling], cast)


@pytest.mark.parametrize("preset", MX_ELEMENTS)
@pytest.mark.parametrize("rule", MX_RULES)
@peer_dtypes
def test_torchao_mx(rng, preset, rule, dtype):
    x = weights(rng, dtype, 32, (-100, 120))
    mode = mx_tensor.ScaleCalculationMode[MX_RULES[rule]]
    scales, data = mx_tensor.to_mx(to_torch(x), MX_ELEMENTS[preset], 32, mode)
    ours = roundel.quantize(x, f"{preset}:scale={rule}")
    assert_same(ours.scales, scales.to(torch.float32).numpy())
    # torchao packs 4-bit codes as Roundel does, and gives each 6-bit code a byte.
    assert_same((ours.data if preset == "mxfp4" else ours.codes).ravel(), bytes_of(data).ravel())


@peer_dtypes
@pytest.mark.parametrize("exponent", [-60, -9, 0, 3, 70])
def test_torchao_nvfp4(rng, dtype, exponent):
    x = weights(rng, dtype, 16, (exponent - 18, exponent))
    x[3, :16] = 0
    outer = nvfp4_tensor.per_tensor_amax_to_scale(to_torch(x).abs().max())
    scales, data = nvfp4_tensor.nvfp4_quantize(to_torch(x), 16, outer)
    ours = roundel.quantize(x, "nvfp4")
    assert_same(ours.outer_scales, outer.numpy())
    assert_same(ours.scales, (scales.to(torch.float32) * outer).numpy())
    assert_same(ours.data.ravel(), bytes_of(data).ravel())


@peer_dtypes
def test_torchao_nvfp4_without_a_tensor_scale(rng, dtype):
    x = weights(rng, dtype, 16, (-10, 14))
    scales, data = nvfp4_tensor.nvfp4_quantize(to_torch(x), 16)
    ours = roundel.quantize(x, "nvfp4:scale_format=(e4m3)")
    assert_same(ours.scales, scales.to(torch.float32).numpy())
    assert_same(ours.data.ravel(), bytes_of(data).ravel())


@pytest.mark.parametrize("preset", GGUF_ENCODES)
def test_gguf_reads_and_writes_the_same_blocks(rng, preset):
    x = weights(rng, np.dtype(np.float32), 32, (-3, 14))
    # Blocks of one sign, of zeros and of one value, where an offset differs most from a zero point.
    x[0], x[1], x[2], x[3] = np.abs(x[0]) + 1, -np.abs(x[1]) - 1, 0 if "_1" in preset else 1, 0.3
    theirs = gguf.quantize(x, GGUF_TYPES[preset])
    ours = roundel.quantize(x, preset).to_layout("gguf")
    assert_same(ours.data.ravel(), theirs.ravel())
    assert_same(roundel.round(x, preset), gguf.dequantize(theirs, GGUF_TYPES[preset]))


@pytest.mark.parametrize("preset", GGUF_TYPES)
@np.errstate(all="ignore")
def test_any_gguf_block_with_a_finite_scale_decodes_alike(rng, preset):
    length, size = gguf.GGML_QUANT_SIZES[GGUF_TYPES[preset]]
    scales = samples.every_16_bit(np.float16)
    scales = scales[np.isfinite(scales)][:: length // 32]  # With both zeros.
    blocks = rng.integers(256, size=(scales.size, size), dtype=np.uint8)
    start = GGUF_SCALE_STARTS.get(preset, 0)
    blocks[:, start : start + 2] = scales.copy().view(np.uint8).reshape(-1, 2)
    if roundel.Scheme(preset).offset_format:
        blocks[:, start + 2 : start + 4] = rng.permutation(scales).view(np.uint8).reshape(-1, 2)
    shape = scales.size // 2, 2 * length
    ours = roundel.Quantized.from_parts(preset, shape, blocks.ravel(), layout="gguf")
    theirs = gguf.dequantize(blocks, GGUF_TYPES[preset]).reshape(shape)
    assert_same(ours.dequantize(), theirs)
    assert_same(ours.to_layout("native").dequantize(), theirs)
    assert ours.to_layout("native").to_layout("gguf") == ours
    names = "codes", "scales", "offsets", "outer_scales", "outer_offsets"
    for layout in "native", "gguf":
        parts = {name: getattr(ours, name) for name in names}
        rebuilt = roundel.Quantized.from_parts(preset, shape, **parts, layout=layout)
        assert np.array_equal(rebuilt.dequantize(), theirs)  # Under a scale of 0, any code packs.


@pytest.mark.parametrize("preset", GGUF_TYPES)
def test_gguf_decodes_what_is_quantized_into_its_blocks(rng, preset):
    x = weights(rng, np.dtype(np.float32), 32, (-9, 2))
    native = roundel.quantize(x, preset)
    blocks = roundel.quantize(x, preset, out=roundel.quantize(-x, preset).to_layout("gguf"))
    assert blocks == native.to_layout("gguf")
    assert_same(gguf.dequantize(blocks.data, GGUF_TYPES[preset]), native.dequantize())
    kept = roundel.quantize(x / 2, preset, scales=blocks)
    assert kept == roundel.quantize(x / 2, preset, scales=native).to_layout("gguf")

"""Packing torch tensors, and getting tensors back."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import roundel
from support.tensors import FLOATS, NOISY, as_numpy, reference, same, sample, seeds_after

PARTS = ("data", "codes", "scales", "zero_points", "outer_scales")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scheme", ["e5m2", "fp16", "fp32", "uint4:group=8", "nvfp4", "int8"])
def test_every_part_is_the_tensor_of_the_arrays_part(dtype, scheme):
    x = sample(32, 3, dtype=dtype).t().requires_grad_()
    packed, expected = roundel.quantize(x, scheme), roundel.quantize(as_numpy(x), scheme)
    assert packed == expected
    assert (packed.dtype, type(packed.shape)) == (dtype, tuple)
    for name in PARTS:
        part, array = getattr(packed, name), getattr(expected, name)
        assert part is None if array is None else same(part, torch.from_numpy(array))
    assert same(packed.dequantize(), reference(x, scheme))

    parts = {name: getattr(packed, name) for name in ("data", "zero_points")}
    if packed.outer_scales is None:
        made = roundel.Quantized.from_parts(
            scheme, x.shape, **parts, scales=packed.scales, dtype=dtype
        )
        assert (made, made.dtype) == (packed, dtype)


def test_data_is_the_storage():
    packed = roundel.quantize(sample(8), "e4m3")
    packed.data.zero_()
    assert not packed.dequantize().any()


def test_the_seed_comes_from_torch():
    x = torch._neg_view(sample(64))
    (seed,) = seeds_after(1, 1)
    assert same(roundel.quantize(x, NOISY).dequantize(), reference(x, NOISY, seed=seed))


@pytest.mark.parametrize("convert", [torch.clone, as_numpy])
def test_a_torch_dtype_or_out_gives_a_tensor_from_either_source(convert):
    x = sample(4, 6)
    packed, expected = roundel.quantize(convert(x), "e4m3"), reference(x, "e4m3")
    assert same(packed.dequantize(torch.bfloat16), expected.bfloat16())
    for out in (torch.empty(6, 4).double().t(), torch._neg_view(torch.empty(4, 6))):
        assert packed.dequantize(out=out) is out
        assert same(out, expected.to(out.dtype))
        assert out._version > 0
    assert np.array_equal(packed.dequantize(out=np.empty((4, 6))), expected.numpy())
    with pytest.raises(TypeError, match="dtype must be float32"):
        packed.dequantize(torch.int8)
    with pytest.raises(
        TypeError, match=r"out has dtype torch\.float32, but must be torch\.float16"
    ):
        packed.dequantize(torch.half, torch.empty(4, 6))
    with pytest.raises(ValueError, match="out has shape"):
        packed.dequantize(out=torch.empty(6, 4))


def test_a_reused_quantized_follows_its_latest_source():
    packed = roundel.quantize(np.zeros(4), "int8")
    assert roundel.quantize(sample(4).half(), "int8", out=packed).dtype == torch.half
    assert roundel.quantize(np.zeros(4), "int8", out=packed).dtype == np.float64


def test_a_reused_quantized_gets_the_bits_of_a_new_one():
    x, scheme = sample(4, 32), "e2m1:rounding=stochastic"
    out = roundel.quantize(torch.zeros(4, 32), scheme)
    keys = {"seed": 1, "stream": 2, "offset": 3}
    assert roundel.quantize(x, scheme, out=out, **keys) is out
    assert out == roundel.quantize(as_numpy(x), scheme, **keys)
    torch.manual_seed(5)
    drawn = roundel.quantize(x, scheme)
    torch.manual_seed(5)
    assert roundel.quantize(x, scheme, out=out) == drawn


def test_a_reused_quantized_survives_a_refusal():
    out = roundel.quantize(sample(4), "e2m1")
    before = copy.deepcopy(out)
    for x, scheme, message in [
        (torch.ones(4).half(), "e2m3", "out has scheme e2m1, but must have e2m3"),
        (torch.ones(5).half(), "e2m1", r"out has shape \(4,\), but must have \(5,\)"),
        (torch.tensor([1, 1, torch.nan, 1]).half(), "e2m1", "is NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            roundel.quantize(x, scheme, out=out)
    with pytest.raises(TypeError, match="x is being traced"):
        make_fx(lambda x: roundel.quantize(x, "e2m1", out=out).dequantize())(torch.ones(4))
    out._parts["codes"].flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        roundel.quantize(torch.ones(4), "e2m1", out=out)
    assert out == before


def test_copies_still_give_tensors():
    packed = roundel.quantize(sample(2, 32, dtype=torch.bfloat16), "q8_0")
    pickled = [pickle.loads(pickle.dumps(packed, protocol)) for protocol in (2, 5)]
    for other in (*pickled, copy.deepcopy(packed), packed.to_layout("gguf")):
        assert same(other.dequantize(), packed.dequantize())


def test_save_takes_tensors(tmp_path):
    dtypes = [*FLOATS, torch.int64, torch.bool, torch.float8_e4m3fn]
    tensors = {str(dtype): sample(3, 2).t().to(dtype) for dtype in dtypes}
    tensors |= {"parameter": torch.nn.Parameter(sample(2)), "scalar": sample()}
    packed = roundel.quantize(sample(2, 32, dtype=torch.bfloat16), "mxfp4")
    roundel.save(tmp_path / "a.safetensors", tensors | {"packed": packed})
    loaded = roundel.load(tmp_path / "a.safetensors")
    assert loaded["packed"] == packed
    for name, tensor in tensors.items():
        array = loaded[name]
        assert (f"torch.{array.dtype}", array.shape) == (str(tensor.dtype), tensor.shape)
        assert array.astype(float).tolist() == tensor.double().tolist()
    with pytest.raises(TypeError, match="tensor 'w' is a meta"):
        roundel.save(tmp_path / "b.safetensors", {"w": torch.empty(2, device="meta")})
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]


def test_packing_is_refused_where_it_would_be_recorded_wrongly():
    def unpacked(x):
        return roundel.quantize(x, "e4m3").dequantize()

    with pytest.raises(TypeError, match="x is being traced"):
        make_fx(unpacked)(sample(4))
    with pytest.raises(TypeError, match="holds no values"):
        torch.vmap(unpacked)(sample(4, 2))
    packed = roundel.quantize(sample(4), "e4m3")
    with pytest.raises(TypeError, match="being traced"):
        make_fx(lambda x: x + packed.dequantize())(sample(4))

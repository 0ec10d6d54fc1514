"""`roundel.compat.xla` against PyTorch/XLA's formulas in float64."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load, save

from roundel.compat.xla import XlaQuantizedLinear, quantized_matmul, quantized_matmul_int8

K, N = 96, 7
DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def parts(block, symmetric, bound=128):
    shape, groups = ((N, K), (N,)) if block == -1 else ((K // block, block, N), (K // block, N))
    w = torch.randint(-bound, bound, shape, dtype=torch.int8)
    w.view(-1)[0] = -bound
    return w, torch.randn(groups) / 64, None if symmetric else torch.randn(groups)


def matrix(w, scale, zero_point):
    """The [N, K] weights, and a bound on the magnitudes of their two terms."""
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    terms = w.double() * scale.double().unsqueeze(1), zero_point.double().unsqueeze(1)
    both = terms[0] - terms[1], terms[0].abs() + terms[1].abs()
    return both if w.ndim == 2 else [part.reshape(K, N).t() for part in both]


def tokens(x):
    scale = (x.double().abs().amax(-1, keepdim=True) / 127).float()
    return (x.float() / scale).round().nan_to_num().double() * scale.double()


def assert_product(y, x, weights):
    """Within the bound on a float32 sum of K terms, with a few roundings more for the scales."""
    values, magnitudes = matrix(*weights)
    bound = (K + 8) * 2.0**-24 * (x.double().abs() @ magnitudes.t())
    assert y.shape == bound.shape
    assert ((y - x.double() @ values.t()).abs() <= bound).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("int4", [True, False])
@pytest.mark.parametrize("block", [-1, 1, 6, 32, K])
def test_float_activations(block, int4, symmetric):
    weights = parts(block, symmetric, 8 if int4 else 128)
    layer = XlaQuantizedLinear(K, N, symmetric, block, int4)
    layer.load_quantized_weight(*weights)
    for dtype, shape in zip(DTYPES * 2, [(K,), (1, K), (2, 9, K), (0, K)], strict=False):
        x = torch.randn(shape).to(dtype)
        y = quantized_matmul(x, *weights, block, int4)
        assert y.dtype == torch.float32
        assert_product(y, x, weights)
        assert torch.equal(layer(x), y)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_quantized_activations(dtype, symmetric):
    weights, x = parts(-1, symmetric), torch.randn(2, 5, K).to(dtype)
    x[0, 1] = 0
    assert_product(quantized_matmul(x, *weights, quantize_activation=True), tokens(x), weights)


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_row_maximum_changes_its_sign(dtype):
    maxima = torch.cat([1 + torch.arange(128) / 128, torch.tensor([11])]).to(dtype)
    x, eye = torch.stack([maxima, -maxima], 1), torch.eye(2, dtype=torch.int8)
    y = quantized_matmul(x, eye, torch.ones(2), quantize_activation=True)
    codes = y / (maxima.float() / 127).unsqueeze(1)
    assert codes.round().tolist() == [[127, -127]] * len(x)


@pytest.mark.parametrize(("count", "dtype"), [(8, torch.float16), (133145, torch.float32)])
def test_sums_do_not_overflow(count, dtype):
    x, w = torch.full((1, count), 127, dtype=dtype), torch.full((1, count), 127, dtype=torch.int8)
    y = quantized_matmul(x, w, torch.tensor([2.0**-8], dtype=dtype), quantize_activation=True)
    assert torch.equal(y, torch.tensor([[count * 127 * 127 / 256]], dtype=dtype))


def test_the_kernel_keeps_the_dtype_of_x():
    (w, scale, _), x = parts(-1, True), torch.randn(3, K).bfloat16()
    tiles = {"batch_block_size": 128, "out_block_size": 128, "in_block_size": 128}
    y = quantized_matmul_int8(x, w, scale, quantize_activation=True, **tiles)
    assert torch.equal(y, quantized_matmul(x, w, scale, quantize_activation=True).bfloat16())


@pytest.mark.parametrize(("block", "quantize"), [(-1, False), (-1, True), (32, False)])
def test_the_layer_copies_saves_compiles_and_passes_gradients(block, quantize):
    weights, x = parts(block, False), torch.randn(3, K, requires_grad=True)
    layer, fresh = (XlaQuantizedLinear(K, N, False, block, False, quantize) for _ in range(2))
    layer.load_quantized_weight(*weights)
    assert block != -1 or layer.weight is weights[0]
    saved = load(save(layer.state_dict()))
    for name, part in zip(["weight", "weight_scaler", "zero_point"], weights, strict=True):
        assert torch.equal(saved[name], part)
    fresh.load_state_dict(saved)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for other in fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled:
        assert torch.equal(other(x), layer(x))
    layer(x).sum().backward()
    # Float32 sums of N terms of about 1.
    assert (x.grad - matrix(*weights)[0].sum(0)).abs().max() < 1e-5


def test_refusals():
    (w, scale, zero_point), x = parts(-1, False), torch.randn(2, K)
    layer = XlaQuantizedLinear(K, N, is_symmetric=True)
    for message, call in {
        "torch.int8": lambda: quantized_matmul(x, w.int(), scale),
        r"must have \(7,\)": lambda: quantized_matmul(x, w, scale[1:]),
        "zero_point has shape": lambda: quantized_matmul(x, w, scale, zero_point[1:]),
        r"\[K/32, 32, N\]": lambda: quantized_matmul(x, w, scale, block_size=32),
        "95": lambda: quantized_matmul(x[:, 1:], w, scale),
        "allows -8..7": lambda: quantized_matmul(x, w, scale, int4_weight=True),
        "detach": lambda: quantized_matmul(x, w, scale.clone().requires_grad_()),
        "zero_point must be None here": lambda: quantized_matmul_int8(x, w, scale, zero_point),
        "is_symmetric": lambda: layer.load_quantized_weight(w, scale, zero_point),
        r"must have \(7, 96\)": lambda: layer.load_quantized_weight(w[:, 1:], scale),
        "must divide": lambda: XlaQuantizedLinear(K, N, block_size=5),
        "must be positive": lambda: XlaQuantizedLinear(K, N, block_size=0),
        "needs -1": lambda: XlaQuantizedLinear(K, N, block_size=32, quantize_activation=True),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not layer.weight.any()


def test_a_zero_point_must_be_a_tensor():
    with pytest.raises(TypeError, match="zero_point must be a torch tensor, not float"):
        quantized_matmul(torch.ones(4), torch.ones(2, 4, dtype=torch.int8), torch.ones(2), 1.0)

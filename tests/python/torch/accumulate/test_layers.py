"""RoundedLinear and RoundedConv2d, against the documented sums and against the layers of torch."""

import numpy as np
import pytest
import torch
from torch import nn

from oracle.bits import assert_same
from oracle.convolution import Convolution
from oracle.formats import NAMED
from oracle.products import Accumulation, column_sums, matmul
from roundel._bridge.tensors import draw_seed
from roundel.torch import RoundedConv2d, RoundedLinear, lower
from roundel.torch._accumulate import convolution as _matmul_conv

RANDOM = NAMED["bf16"].but(rounding="stochastic")
ACCUMULATIONS = {
    "nearest": Accumulation(NAMED["bf16"], chunk=5),
    "stochastic": Accumulation(RANDOM, NAMED["e4m3"], 4, NAMED["fp16"].but(rounding="stochastic")),
}
accumulations = pytest.mark.parametrize("sums", ACCUMULATIONS.values(), ids=ACCUMULATIONS)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def step(layer, x):
    """The seed that the layer draws, then its output, an error and the gradients, as arrays."""
    with torch.random.fork_rng():
        seed = draw_seed()
    out = layer(x.requires_grad_())
    error = torch.randn(out.shape)
    gradients = torch.autograd.grad(out, [x, *layer.parameters()], error)
    return seed, *(tensor.detach().numpy() for tensor in (out, error, *gradients))


def arrays(*tensors):
    return (tensor.detach().numpy() for tensor in tensors)


@accumulations
def test_linear_equals_the_oracle(sums):
    layer, x = RoundedLinear(11, 19, **sums.arguments), torch.randn(2, 7, 11)
    seed, out, error, of_x, of_weight, of_bias = step(layer, x)
    x, weight, bias = arrays(x.flatten(0, 1), layer.weight, layer.bias)
    error = error.reshape(14, 19)
    assert_same(out, (matmul(x, weight.T, sums, seed=seed) + bias).reshape(2, 7, 19))
    assert_same(of_x, matmul(error, weight, sums, seed=seed, stream=4).reshape(2, 7, 11))
    assert_same(of_weight, matmul(x.T, error, sums, seed=seed, stream=5).T)
    assert_same(of_bias, column_sums(error, sums, seed=seed, stream=1))


@accumulations
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "padding", "dilation", "groups"),
    [
        ((4, 2, 5, 4), 3, (3, 3), (1, 1), (1, 1), (1, 1), 1),
        ((3, 4, 8, 7), 6, (3, 2), (2, 3), (0, 3), (2, 1), 2),
        ((1, 16, 3, 3), 1, (2, 2), (1, 2), (1, 0), (1, 2), 1),
        ((2, 3, 4, 5), 3, (1, 2), (3, 1), (2, 0), (1, 3), 3),
    ],
)
def test_convolution_equals_the_oracle(
    sums, shape, outputs, kernel, stride, padding, dilation, groups, monkeypatch
):
    geometry = (stride, padding, dilation)
    layer = RoundedConv2d(shape[1], outputs, kernel, *geometry, groups, **sums.arguments)
    x = torch.randn(shape)
    with torch.random.fork_rng():
        seed, *whole = step(layer, x)
    out, error, of_x, of_weight, of_bias = whole
    pixels, weight, bias = arrays(x, layer.weight, layer.bias)
    expected = Convolution(pixels, weight, error, *geometry, sums, seed)
    assert_same(out, expected.output() + bias[:, None, None])
    assert_same(of_x, expected.input_gradient())
    assert_same(of_weight, expected.weight_gradient())
    errors = error.transpose(0, 2, 3, 1).reshape(-1, outputs)
    assert_same(of_bias, column_sums(errors, sums, seed=seed, stream=1))

    monkeypatch.setattr(_matmul_conv, "SLAB_VALUES", 1)
    layer, x = (item.to(memory_format=torch.channels_last) for item in (layer, x.detach()))
    for actual, wanted in zip(step(layer, x)[1:], whole, strict=True):
        assert_same(actual, wanted, "channels-last, in the smallest slabs")


@accumulations
@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_the_gradients_of_copied_pixels_get_a_rounded_sum(sums, mode, numpy_mode):
    layer = RoundedConv2d(1, 2, 2, padding=2, padding_mode=mode, bias=False, **sums.arguments)
    x = torch.randn(2, 1, 3, 4)
    seed, out, error, of_x, _ = step(layer, x)
    x, weight = arrays(x, layer.weight)
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)], numpy_mode)
    expected = Convolution(padded, weight, error, (1, 1), (0, 0), (1, 1), sums, seed)
    assert_same(out, expected.output())

    gradient, unchunked = (
        expected.input_gradient(),
        Accumulation(sums.accumulator, total=sums.total),
    )
    for axis in (3, 2):
        size = x.shape[axis]
        terms = np.zeros((5, *gradient.shape[:axis], size, *gradient.shape[axis + 1 :]))
        sources = np.pad(np.arange(size), 2, numpy_mode)
        for place, term in enumerate([0, 1, *[2] * size, 3, 4]):
            np.moveaxis(terms[term], axis, 0)[sources[place]] = gradient.take(place, axis)
        gradient = column_sums(terms.reshape(5, -1), unchunked, seed=seed, stream=axis)
        gradient = gradient.reshape(terms.shape[1:])
    assert_same(of_x, gradient)


def assert_equals_torch(plain, rounded, x):
    """On small integers no sum rounds, so every order gives the same. Two derivatives deep."""
    with torch.no_grad():
        for tensor in (x, *plain.parameters()):
            tensor.copy_(torch.randint(-2, 3, tensor.shape))
    rounded.load_state_dict(plain.state_dict())
    error, results = torch.randint(-2, 3, plain(x).shape).float().requires_grad_(), []
    for layer in (rounded, plain):
        leaves = [x.requires_grad_(), *layer.parameters()]
        out = layer(x)
        first = torch.autograd.grad(out, leaves, error, create_graph=True)
        signs = [gradient.detach().sign() for gradient in first]
        second = torch.autograd.grad(first, [*leaves[:2], error], signs, materialize_grads=True)
        results.append([out, *first, *second])
    for actual, expected in zip(*results, strict=True):
        assert torch.equal(actual, expected), rounded


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")  # torch's own layer.
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_convolution_has_the_geometry_of_torch(mode, rng):
    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    for _ in range(25):
        groups, inputs, outputs = rng.integers(1, 4, 3).tolist()
        padding = [pair(0, 4), pair(0, 1), "same", "valid"][rng.integers(4)]
        stride = 1 if padding == "same" else pair(1, 3)
        arguments = (groups * inputs, groups * outputs, pair(1, 4), stride, padding, pair(1, 2))
        arguments += (groups, rng.random() < 0.5, mode)
        x = torch.empty(*[2] * rng.integers(2), groups * inputs, *pair(7, 9))
        assert_equals_torch(nn.Conv2d(*arguments), RoundedConv2d(*arguments, accumulator="fp32"), x)


def test_a_convolution_that_meets_only_padding():
    arguments = (1, 1, 1, 4, 2)
    rounded = RoundedConv2d(*arguments, accumulator="fp32")
    assert_equals_torch(nn.Conv2d(*arguments), rounded, torch.empty(1, 1, 1, 1))


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (0, 4)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_takes_the_shapes_of_torch(shape, bias):
    rounded = RoundedLinear(4, 5, bias, accumulator="fp32")
    assert_equals_torch(nn.Linear(4, 5, bias), rounded, torch.empty(shape))


def test_an_empty_batch_has_zero_gradients():
    layer = RoundedConv2d(2, 3, 3, accumulator="fp16")
    out = layer(torch.ones(0, 2, 5, 5, requires_grad=True))
    assert out.shape == (0, 3, 3, 3)
    out.sum().backward()
    assert not layer.weight.grad.any()
    assert not layer.bias.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("for_input", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("for_weight", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_the_layout_of_torch(dtype, for_input, for_weight):
    x = torch.randn(2, 3, 5, 5, dtype=dtype).to(memory_format=for_input)
    plain = nn.Conv2d(3, 4, 3, dtype=dtype).to(memory_format=for_weight)
    rounded = RoundedConv2d(3, 4, 3, dtype=dtype, accumulator="fp16").to(memory_format=for_weight)
    assert rounded(x).stride() == plain(x).stride()


@pytest.mark.parametrize("arguments", [(RoundedLinear, 4, 4), (RoundedConv2d, 4, 4, 3)])
def test_a_narrow_layer_rounds_once_after_its_bias(arguments):
    kind, *sizes = arguments
    layer = kind(*sizes, accumulator="fp32", dtype=torch.bfloat16)
    x = torch.randn(8, 4, 4, 4, dtype=torch.bfloat16)
    out = layer(x)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, layer.float()(x.float()).bfloat16())


def test_lower_rounds_the_operands():
    layer, x = RoundedLinear(40, 3, bias=False, accumulator="bf16"), torch.randn(5, 40)
    operands = (tensor.to(torch.float8_e5m2).float() for tensor in (x, layer.weight.T))
    expected = matmul(*arrays(*operands), Accumulation(NAMED["bf16"]))
    model = lower(nn.Sequential(layer), types=nn.Linear, weights="e5m2", inputs="e5m2")
    assert_same(model(x).detach().numpy(), expected)


def test_repr_names_the_sums():
    linear = RoundedLinear(2, 3, accumulator="half", chunk=64)
    assert repr(linear).endswith("bias=True, accumulator='fp16', chunk=64)")
    convolution = RoundedConv2d(2, 3, 1, accumulator="fp16", product="e4m3", total="fp32")
    assert repr(convolution).endswith("accumulator='fp16', product='e4m3', total='fp32')")


def test_bad_layers_and_inputs():
    with pytest.raises(ValueError, match=r"accumulator is mxfp4.*unscaled"):
        RoundedLinear(2, 3, accumulator="mxfp4")
    with pytest.raises(ValueError, match=r"chunk .* -1"):
        RoundedConv2d(2, 3, 1, accumulator="fp16", chunk=-1)
    for bad in ({"stride": 0}, {"dilation": (1, 0)}, {"padding": -1}):
        with pytest.raises(ValueError, match="must be positive"):
            RoundedConv2d(2, 3, 1, accumulator="fp16", **bad)
    linear = RoundedLinear(2, 3, accumulator="fp16")
    convolution = RoundedConv2d(2, 3, 3, accumulator="fp16")
    for layer, shape, message in [
        (linear, (4, 3), r"\(4, 3\), but must end in 2 features"),
        (linear, (), "must end in 2 features"),
        (convolution, (1, 3, 5, 5), r"\(1, 3, 5, 5\), but must be \(\[batch,\] 2,"),
        (convolution, (5, 5), r"\(5, 5\)"),
        (convolution, (2, 2, 5), r"2 x 5 .* 3 x 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(torch.ones(shape))
    with pytest.raises(TypeError, match=r"weight has dtype torch\.float64"):
        linear.double()(torch.ones(2))


def test_a_transformer_layer_still_calls_the_layer_in_inference():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    layer.linear1, x = RoundedLinear(8, 16, accumulator="e2m1"), torch.randn(2, 3, 8)
    expected = layer(x)
    with torch.no_grad():
        # Fused attention sums in another order. Unrounded sums would be off by about 0.1.
        torch.testing.assert_close(layer.eval()(x), expected)

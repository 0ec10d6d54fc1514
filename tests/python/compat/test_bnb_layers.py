"""The quantized layers and products of `roundel.compat.bitsandbytes` against the real package."""

import copy
import inspect
import operator
import pickle

import pytest
import torch

from roundel.compat import bitsandbytes as bnb
from support.bitsandbytes_original import assert_same, original, pure_backend

K, N = 128, 24
F, REAL = bnb.functional, original.functional
LAYERS = {
    "nf4": ("LinearNF4", {"compress_statistics": False}),
    "nested": ("LinearNF4", {}),
    "fp4": ("LinearFP4", {"quant_storage": torch.bfloat16}),
    "int8": ("Linear8bitLt", {"has_fp16_weights": False}),
    "outliers": ("Linear8bitLt", {"has_fp16_weights": False, "threshold": 6.0}),
}


@pytest.fixture(autouse=True, scope="module")
def _pure():
    with pure_backend():
        yield


def build(package, kind, seed=0, size=(K, N)):
    torch.manual_seed(seed)
    name, options = LAYERS[kind]
    layer = getattr(package.nn, name)(*size, **options)
    layer.support_avx512bf16_for_cpu = False  # There the original would compute in bfloat16.
    return layer


def inputs(*shape):
    """With outliers, and exact in float16, to which the original casts."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    x.view(-1)[3], x.view(-1)[-2] = 6, -20
    return x.half().float()


def assert_near(ours, theirs):
    """Float32 sums in another order, and the original's 1/127^2, which is 1.8e-5 too large."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours - theirs).abs().max() <= 3e-5 * theirs.abs().max()


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize(
    "name", ["matmul", "matmul_4bit", "MatmulLtState", *(f"nn.{name}" for name in bnb.nn.__all__)]
)
def test_signatures(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(get(package)).parameters.values()]
        for get in [operator.attrgetter(name)]
        for package in (bnb, original)
    )
    assert ours == theirs


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(K, N), (40, 6)])
def test_results_and_gradients(kind, training, size):
    ours, theirs = (build(p, kind, 0, size).to("cpu").train(training) for p in (bnb, original))
    for shape in (1,), (2, 5):
        results = []
        for layer in ours, theirs:
            x = inputs(*shape, size[0]).requires_grad_()
            y = layer(x)
            results.append([y, *torch.autograd.grad(y.square().sum(), [x, layer.bias])])
        for pair in zip(*results, strict=True):
            assert_near(pair[0], pair[1].sum_to_size(pair[0].shape))
        with torch.no_grad():
            assert_same(ours(x), results[0][0])
    assert ours(torch.ones(0, size[0])).shape == (0, size[1])
    assert ours(torch.ones(size[0]).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", LAYERS)
def test_state_dicts_pass_both_ways(kind):
    ours, theirs = (build(package, kind).to("cpu").eval() for package in (bnb, original))
    saved, real, x = ours.state_dict(), theirs.state_dict(), inputs(3, K)
    assert list(saved) == list(real)
    # The nested offset is a mean, whose last bit depends on the order of the original's sum.
    for key in ["weight", "bias"] if "weight.nested_absmax" in saved else saved:
        assert bits(saved[key]) == bits(real[key])

    with torch.device("meta"):
        empty = build(bnb, kind)
    for layer in build(bnb, kind, 1), build(bnb, kind, 1).to("cpu"), empty:
        layer.load_state_dict(real, assign=layer is empty)
        assert_near(layer.eval()(x), theirs(x))
        assert list(map(bits, layer.state_dict().values())) == list(map(bits, real.values()))

    other = build(original, kind, 1).to("cpu").eval()
    if "SCB" in saved:
        other.load_state_dict(saved)
    else:
        other.bias.data, codes = saved.pop("bias"), saved.pop("weight")
        other.weight = original.nn.Params4bit.from_prequantized(codes, saved, device="cpu")
    assert_near(ours(x), other(x))


@pytest.mark.parametrize("kind", ["nested", "outliers"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(kind):
    layer, x = build(bnb, kind).to("cpu"), inputs(2, K)
    y, good = layer(x), build(bnb, kind, 1).to("cpu").state_dict()
    statistic = "SCB" if "SCB" in good else "weight.absmax"
    for bad in (
        build(bnb, kind, 1, (N, K)).to("cpu").state_dict(),
        build(bnb, kind, 1).state_dict(),
        {key: value for key, value in good.items() if key != statistic},
        {**good, "weight": good["weight"][1:]},
        {**good, statistic: good[statistic][1:]},
    ):
        with pytest.raises(RuntimeError, match="weight: "):
            layer.load_state_dict(bad)
        assert_same(layer(x), y)


@pytest.mark.parametrize("kind", LAYERS)
def test_copies_and_casts(kind):
    layer, x = build(bnb, kind).cpu().eval(), inputs(2, K)
    layer.bias.data = layer.bias.data.half().float()
    y = layer(x)
    assert len(pickle.dumps(layer)) < len(pickle.dumps(layer.state_dict())) + 2000
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert type(other.weight) is type(layer.weight)
        assert getattr(other.weight, "module", other) is other
        assert_same(other.half().to("cpu", torch.float32)(x), y)
        other.weight.data.zero_()
        assert_same(layer(x), y)


@pytest.mark.parametrize("kind", ["nested", "int8"])
def test_compiles(kind):
    layer, x = build(bnb, kind).to("cpu").eval(), inputs(2, K)
    with torch.compiler.set_stance("default"):
        assert_same(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


def test_float_weights_train():
    layer, x = bnb.nn.Linear8bitLt(K, N).to("cpu"), inputs(2, 3, K)
    before = layer(x)
    before.sum().backward()
    assert_near(layer.weight.grad, x.sum((0, 1)).expand(N, K))
    layer.weight.data.neg_()
    assert_near(layer(x) - layer.bias, layer.bias - before)
    layer.weight.data.zero_()
    assert_same(layer.eval()(x), layer.bias.expand(2, 3, N))


def test_rows_of_zeros_and_nan_stay_apart():
    layer, x = build(bnb, "outliers").to("cpu").eval(), inputs(4, K)
    expected = layer(x)
    x[1], x[2, 0] = 0, torch.nan
    y = layer(x.requires_grad_())
    assert_same(y[::3], expected[::3])
    assert_same(y[1], layer.bias)
    assert y[2].isnan().all()
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert_near(gradient[1], gradient[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_int8_codes(dtype, threshold):
    x = inputs(300, K).to(dtype)
    x[1:200, 5], x[1:200, 6] = (x[1:200].abs().amax(1) / divisor for divisor in (2, -2))  # Ties.
    ours, theirs = F.int8_vectorwise_quant(x, threshold), REAL.int8_vectorwise_quant(x, threshold)
    assert [part is None or bits(part) for part in ours] == [p is None or bits(p) for p in theirs]
    by_row, by_column, _, absmax, _ = F.int8_double_quant(x, threshold=threshold)
    kept = x.masked_fill(x.abs() >= threshold, 0) if threshold else x
    real = REAL.int8_vectorwise_quant(kept.t())
    for pair in (by_row, theirs[0]), (by_column.t(), real[0]), (absmax, real[1]):
        assert_same(*pair)
    assert_near(F.int8_vectorwise_dequant(*ours[:2]), REAL.int8_vectorwise_dequant(*ours[:2]))


def test_int8_products():
    torch.manual_seed(0)
    a, b = (torch.randint(-128, -100, (rows, 4099), dtype=torch.int8) for rows in (3, 5))
    out = torch.empty(3, 5, dtype=torch.int32)
    assert F.int8_linear_matmul(a, b, out) is out
    assert_same(out, (a.long() @ b.long().t()).int())
    rows, columns, bias = torch.rand(3), torch.rand(5), torch.rand(5)
    exact = out.double() * rows.unsqueeze(1) * columns / 127**2 + bias
    assert_same(F.int8_mm_dequant(out, rows, columns, bias=bias), exact.half())


@pytest.mark.parametrize("nested", [True, False])
def test_four_bit_products(nested):
    codes, state = REAL.quantize_nf4(inputs(N, K), blocksize=32, compress_statistics=nested)
    matrix, x = REAL.dequantize_4bit(codes, state), inputs(1, K)
    state, out = F.QuantState.from_dict(state.as_dict(), "cpu"), torch.empty(1, N)
    assert F.gemv_4bit(x, codes.t(), out, state=state) is out
    assert_near(out, x @ matrix.t())
    assert_same(bnb.matmul_4bit(x, codes.t(), state), out)
    assert_near(bnb.matmul_4bit(out, codes, state, bias=x[0]), out @ matrix + x)


def test_refusals():
    codes, state = F.quantize_nf4(inputs(N, K))
    ones = torch.ones(N, K, dtype=torch.int8)
    for message, call in {
        "not quantized yet": lambda: build(bnb, "nf4")(inputs(1, K)),
        "quant_type": lambda: bnb.nn.Linear4bit(K, N, quant_type="int4"),
        "threshold": lambda: bnb.nn.Linear8bitLt(K, N, threshold=-1),
        "needs the state": lambda: F.gemv_4bit(inputs(1, K), codes),
        "127": lambda: bnb.matmul_4bit(inputs(1, K - 1), codes, state),
        "1535": lambda: bnb.matmul_4bit(inputs(1, K), codes[1:], state),
        "out is": lambda: bnb.matmul_4bit(inputs(1, K), codes, state, torch.ones(N)),
        "CB and SCB": lambda: bnb.matmul(inputs(1, K), ones),
        "must have 24": lambda: F.int8_vectorwise_dequant(ones, torch.ones(K)),
        "int8 matrix": lambda: F.int8_linear_matmul(ones, ones.float()),
    }.items():
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()

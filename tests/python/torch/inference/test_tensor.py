"""QuantizedTensor, against the plain tensor of its values."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import roundel
from roundel.torch import QuantizedTensor, dequantize_model, quantize_model
from support.tensors import same, sample

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
ROWS = torch.tensor([[3, 0], [-1, 3]])


def whole(*shape, seed=0):
    """Small integers, whose sums are exact in any order."""
    return sample(*shape, seed=seed).round().clamp(-7, 7)


def exact(*shape):
    """Each row reaches 7, so int4's scales are 1."""
    values = whole(*shape, seed=1)
    values[..., 0] = 7
    return values + 0  # An integer has no -0.


class Experts(nn.Module):
    def __init__(self, values, transposed=False):
        super().__init__()
        self.is_transposed = transposed
        self.stack = nn.Parameter(values.mT.contiguous() if transposed else values)


def packed(values, scheme="int4:group=row", activations=None):
    layer = nn.Linear(*values.shape[::-1], bias=False)
    layer.weight = nn.Parameter(values.clone())
    return quantize_model(layer, scheme, activations).weight


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(QuantizedTensor, "_floats", None)


def test_it_looks_like_the_float_parameter():
    weight = packed(sample(10, 64).bfloat16(), "nf4")
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((10, 64), torch.bfloat16, False)
    assert isinstance(weight, nn.Parameter)
    assert weight.nbytes == 10 * (32 + 4)
    assert same(weight.dequantize(), roundel.round(sample(10, 64).bfloat16(), "nf4"))
    assert "scheme='nf4', shape=(10, 64)" in repr(weight)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 1,
        lambda w: w.T.contiguous(),
        lambda w: w[3],
        lambda w: w[2:7, 5:9] * 1,
        lambda w: w[ROWS],
        lambda w: w[:, ROWS],
        lambda w: w[w > 0],
        lambda w: w[:0] * 1,
        lambda w: w.view(5, 2, 8, 8).permute(3, 0, 2, 1).reshape(-1),
        lambda w: w.expand(2, 10, 64).sum(0),
        lambda w: w.diagonal().clone(),
        lambda w: torch.cat(w.chunk(2, 1)),
        lambda w: torch.stack(w.unbind()),
        lambda w: torch.einsum("nk,mk->nm", w, w),
        lambda w: w.view(torch.int32),
        lambda w: w.to(torch.int8),
        lambda w: w.double().abs(),
        lambda w: torch.zeros_like(w),
        lambda w: torch.ones(10, 64).copy_(w),
        lambda w: torch.ones(10, 64).add_(w),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.numpy().copy()),
        lambda w: torch.tensor(w[1, 2].item()),
        lambda w: roundel.round(w, "e2m1"),
        lambda w: roundel.quantize(w, "nf4").dequantize(),
    ],
)
def test_any_read_gives_the_values(read, mode):
    values = exact(10, 64)
    weight = packed(values)
    with mode():
        found, expected = read(weight), read(values)
        assert found.dtype == expected.dtype
        assert torch.equal(found, expected)


PRODUCTS = [
    lambda x, w: functional.linear(x, w, whole(10)),
    lambda x, w: functional.linear(x.transpose(0, 1), w),
    lambda x, w: functional.linear(x[0, 0], w),
    lambda x, w: functional.linear(x, w[2:6]),
    lambda x, w: x @ w.T,
    lambda x, w: (w @ x[0].T).T,
    lambda x, w: (w @ x.mT).mT,
    lambda x, w: x[..., :10] @ w,
    lambda x, w: torch.addmm(whole(3, 10), x[0], w.t(), beta=2, alpha=3),
    lambda x, w: torch.bmm(x, w.view(2, 5, 64).mT),
    lambda x, w: functional.embedding(ROWS.abs(), w) * x[0, 0],
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_matmuls_read_the_bytes_and_pass_gradients(product, mode, no_decoding):
    values, x = exact(10, 64), whole(2, 3, 64).requires_grad_()
    weight = packed(values)
    with mode():
        found, expected = product(x, weight), product(x, values)
        assert torch.equal(found, expected)
        if mode is torch.enable_grad:
            assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))


def test_a_matmul_by_anyone_quantizes_its_input():
    weight, x = packed(sample(10, 64), "q4_0", "int8:group=32"), sample(3, 64, seed=1)
    assert same(x @ weight.T, roundel.matmul(x, weight.quantized, activations="int8:group=32"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch._grouped_mm(x, w, torch.tensor([2, 2, 5, 6], dtype=torch.int32)),
        lambda x, w: torch.bmm(x[:, None], w[torch.tensor([3, 0, 0, 1, 3, 2])]),
        lambda x, w: x @ w[torch.tensor(2)],
        lambda x, w: torch.bmm(x[:4, None], w),
    ],
)
def test_experts_stay_packed(product, transposed, no_decoding):
    values, x = exact(4, 16, 32), whole(6, 32).requires_grad_()
    stack = quantize_model(Experts(values.clone(), transposed), "int4:group=row").stack
    found, expected = product(x, stack if transposed else stack.mT), product(x, values.mT)
    assert torch.equal(found, expected)
    upstream = whole(*found.shape, seed=3)
    assert torch.equal(*(torch.autograd.grad(y, x, upstream)[0] for y in (found, expected)))


@pytest.mark.parametrize("activations", [None, "int8:group=32"])
def test_more_experts_are_busy_than_one_grouped_matmul_takes(activations, no_decoding):
    counts = torch.tensor([1, 0, 3, 1, 2, 0, 0, 14, 1, 1, 2] * 2 + [1, 0])  # 17 are not 0.
    values, x = sample(len(counts), 16, 64), sample(int(counts.sum()), 64, seed=1)
    stack = quantize_model(Experts(values.clone()), "q4_0", activations).stack
    found = torch._grouped_mm(x, stack.mT, counts.cumsum(0, dtype=torch.int32))
    for weight, rows, own in zip(
        values, *(t.split(counts.tolist()) for t in (x, found)), strict=True
    ):
        alone = roundel.quantize(weight, "q4_0")
        assert same(own, roundel.matmul(rows, alone, activations=activations))


@pytest.mark.parametrize(
    "scheme",
    [
        *("nvfp4", "uint4:group=8", "int8:group=tensor", "int8:group=axis1", "e4m3:group=2x8"),
        *("e4m3:group=4x8", "nf4", "nf4:group=flat48", "nf4:scale_format=(udynamic8)", "int3"),
    ],
)
@pytest.mark.parametrize("rows", [3, 6])
def test_each_expert_gets_its_own_rows_under_any_grouping(scheme, rows):
    stack = quantize_model(Experts(sample(4, rows, 24)), scheme).stack
    values, identity = stack.quantized.dequantize().view(4, rows, 24), torch.eye(24)
    order = torch.tensor([2, 0, 3])
    assert torch.equal(stack[order], values[order])
    for expert in range(4):
        assert torch.equal(functional.linear(identity, stack[expert]).T, values[expert])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(-2),
        lambda w: w.data.copy_(sample(10, 64, seed=5)),
        lambda w: setattr(w, "data", sample(10, 64, seed=5)),
        lambda w: w.data[3].zero_(),
        lambda w: w.__setitem__(slice(2, 4), 1.5),
        lambda w: w.T.view(8, 8, 10)[1].add_(20),
        lambda w: torch.add(sample(10, 64, seed=5), 1, out=w),
        lambda w: torch._foreach_mul_([w], 4.0),
    ],
)
def test_a_write_requantizes(write, mode):
    weight = packed(sample(10, 64), "q8_0")
    values = weight.dequantize()
    with mode():
        write(weight), write(values)
    assert weight.quantized == roundel.quantize(values, "q8_0")


@pytest.mark.parametrize("scheme", ["nf4", "q4_0", "q8_0", "int8:scale=mse,group=32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_change_is_kept_and_can_be_taken_back(scheme, dtype):
    weight = packed(sample(256, 256).to(dtype), scheme)
    first, before = copy.deepcopy(weight.quantized), weight.dequantize().double()
    change = (sample(256, 2, seed=1) @ sample(2, 256, seed=2) / 200).to(dtype)
    for _ in range(3):
        weight.data += change
        kept = ((weight.dequantize() - before) * change).sum() / change.double().square().sum()
        # Stochastic rounding is right on average, over 65,536 values here; bfloat16 loses a little.
        assert kept == pytest.approx(1, abs=0.1)
        assert weight.scheme.bits == 8
        weight.data -= change
        assert weight.quantized == first


@pytest.mark.parametrize("ratio", [1, 10])
def test_taking_back_one_change_of_two_keeps_the_other(ratio):
    weight = packed(sample(256, 256), "nf4")
    before = weight.dequantize()
    one, other = (sample(256, 256, seed=seed) / 200 for seed in (1, 2))
    weight.add_(other).add_(ratio * one).sub_(ratio * one)
    kept = ((weight - before) * other).sum() / other.square().sum()
    assert kept == pytest.approx(1, abs=0.05)  # As above.


def test_a_write_that_cannot_be_stored_changes_nothing():
    weight = packed(sample(10, 64), "nf4")
    before = weight.dequantize()
    with pytest.raises(ValueError, match="63 of its finite values into NaN"):
        weight[0, 0] = torch.inf
    with pytest.raises(TypeError, match="cannot reshape a quantized weight in place"):
        weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    assert same(weight.dequantize(), before)


def through_a_file(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w)), through_a_file, torch.clone],
)
def test_a_copy_is_packed_and_apart(duplicate):
    weight = quantize_model(Experts(sample(4, 6, 32), True), "mxfp4", "int8:group=32").stack
    before, other = weight.dequantize(), duplicate(weight)
    assert (other.quantized, other.activations) == (weight.quantized, weight.activations)
    assert same(other.dequantize(), before)
    other.zero_()
    assert same(weight.dequantize(), before)


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRU, lambda *sizes: nn.Conv1d(*sizes, 1)])
def test_casting_and_unfreezing_while_a_graph_holds_the_weights(kind):
    model, x = quantize_model(kind(32, 32), "q8_0"), sample(32, 32).requires_grad_()
    held = model(x)[0]
    assert model.to("cpu").double()(x.double())[0].dtype == torch.float64
    assert any(isinstance(parameter, QuantizedTensor) for parameter in model.parameters())
    model.float().requires_grad_(True)(x)[0].sum().backward()
    assert all(type(p) is nn.Parameter and p.grad is not None for p in model.parameters())
    torch.testing.assert_close(model(x)[0], held)  # The sums run in another order.


def test_a_state_may_hold_floats_where_other_defaults_left_them():
    floats = nn.Conv1d(32, 4, 1)
    model = quantize_model(nn.Conv1d(32, 4, 1), "nf4")
    model.load_state_dict(floats.state_dict())
    assert same(model.weight.detach(), floats.weight.detach())


def test_moves_and_casts_keep_the_bytes():
    model = quantize_model(Experts(sample(4, 6, 32)), "nf4")
    codes = model.stack.quantized.codes
    assert model.half().stack.dtype == torch.float16
    assert torch.equal(model.stack.quantized.codes, codes)
    state = copy.deepcopy(model.state_dict())
    assert model.to("meta").stack.is_meta
    model.to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(model.stack.quantized.codes, codes)


def test_a_state_dict_is_plain_tensors_for_any_module():
    def build(seed):
        torch.manual_seed(seed)
        layers = nn.MultiheadAttention(32, 2), nn.Conv1d(8, 4, 4), Experts(torch.randn(2, 4, 32))
        return quantize_model(nn.ModuleList(layers), "uint4")

    model, other = build(0), build(1)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert sum(isinstance(p, QuantizedTensor) for p in other.parameters()) == 4
    assert all(map(torch.equal, model.parameters(), other.parameters()))


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_safetensors_refuses_the_tensor_itself():
    with pytest.raises(RuntimeError):
        safetensors.torch.save({"weight": packed(sample(10, 64))})


@pytest.mark.parametrize("way", ["method", "attribute"])
def test_a_parameter_that_is_to_be_trained_becomes_floats(way):
    layer = quantize_model(nn.Linear(64, 10), "nf4")
    weight, values = layer.weight, layer.weight.dequantize()
    weight.requires_grad_() if way == "method" else setattr(weight, "requires_grad", True)
    assert layer.weight is weight
    assert type(weight) is nn.Parameter
    assert same(weight.detach(), values)
    layer(torch.ones(64)).sum().backward()
    assert torch.equal(weight.grad, torch.ones(10, 64))
    nn.Linear(64, 10).load_state_dict(layer.state_dict())
    layer.load_state_dict(layer.state_dict())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_parents_reads_compile(backend):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.experts = nn.Linear(32, 16, bias=False), Experts(exact(2, 16, 32))
            self.layer.weight.data = exact(16, 32)

        def forward(self, x):
            stack = self.experts.stack
            return self.layer(x) + x @ stack[1].T + self.layer.weight[: len(x), :16]

    torch.compiler.reset()
    plain = Parent()
    model = quantize_model(Parent(), "int4:group=row")
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows in (3, 5):
        x = whole(rows, 32).requires_grad_()
        found, expected = compiled(x), plain(x)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))
    for each in (model, plain):
        each.layer.weight.data.mul_(2)
    assert torch.equal(compiled(x), plain(x))
    model.to("cpu", torch.float64)


# As an error, torch's warning about a missing cache key would turn its cache off.
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::UserWarning:torch")
def test_the_compilers_cache_tells_a_square_weight_from_its_transpose():
    layer, values, x = nn.Linear(32, 32), exact(32, 32), whole(3, 32)
    layer.weight.data = values.clone()
    weight = quantize_model(layer, "int4:group=row").weight.detach()
    for ours, plain in ((weight, values), (weight.T, values.T)):
        torch.compiler.reset()  # As in a new process, which has only the cache on disk.
        assert torch.equal(torch.compile(lambda x, w: x @ w, fullgraph=True)(x, ours), x @ plain)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_dequantize_model_leaves_no_trace():
    def build():
        torch.manual_seed(0)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1)
        model = nn.Sequential(nn.Embedding(10, 32), encoder, nn.Linear(32, 10), nn.GRU(10, 32))
        model[2].weight = model[0].weight
        return model.eval()

    model, tokens = quantize_model(build(), "q8_0"), torch.tensor([[1, 5, 2]])
    before = model(tokens)[0]
    assert dequantize_model(model) is model
    assert b"roundel" not in pickle.dumps(model)
    assert model[2].weight is model[0].weight
    assert model[1].use_nested_tensor
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model(tokens)[0], before)  # The sums run in another order.

"""rounded_matmul and the layers over it as parts of torch: arguments, gradients and tracing."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundel
from oracle.bits import assert_same
from oracle.formats import NAMED
from oracle.products import Accumulation, matmul
from roundel.torch import RoundedConv2d, RoundedLinear, rounded_matmul
from support.torch_features import needs_torchscript

RANDOM = NAMED["bf16"].but(rounding="stochastic")
SUMS = Accumulation(RANDOM, NAMED["fp16"], 3, NAMED["e4m3"].but(rounding="stochastic"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same_tensor(actual, expected):
    assert actual.dtype == expected.dtype
    assert_same(actual.detach().float().numpy(), expected.detach().float().numpy())


def expect(a, b, stream=0):
    a, b = a.detach().float().numpy(), b.detach().float().numpy()
    return torch.from_numpy(matmul(a, b, SUMS, seed=7, stream=stream))


def multiply(a, b):
    return rounded_matmul(a, b, seed=7, **SUMS.arguments)


def test_gradients_and_their_gradients_are_rounded_products():
    a, b, error = (torch.randn(shape, requires_grad=True) for shape in [(5, 7), (7, 18), (5, 18)])
    of_a, of_b = torch.autograd.grad(multiply(a, b), (a, b), error, create_graph=True)
    assert_same_tensor(of_a, expect(error, b.T, 4))
    assert_same_tensor(of_b, expect(a.T, error, 5))
    second = torch.randn(5, 7)
    again_of_error, again_of_b = torch.autograd.grad(of_a, (error, b), second)
    assert_same_tensor(again_of_error, expect(second, b, 12))
    assert_same_tensor(again_of_b, expect(error.T, second, 13).T)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (torch.float16, torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.bfloat16, torch.float16, torch.float32),
    ],
)
def test_narrow_dtypes_are_widened_and_the_result_rounded_back(first, second, result):
    a = torch.randn(3, 7, dtype=first, requires_grad=True)
    b = torch.randn(7, 5, dtype=second, requires_grad=True)
    out, error = rounded_matmul(a, b, "fp32"), torch.randn(3, 5, dtype=result)
    assert_same_tensor(out, rounded_matmul(a.float(), b.float(), "fp32").to(result))
    out.backward(error)
    assert_same_tensor(a.grad, rounded_matmul(error.float(), b.T.float(), "fp32").to(first))
    assert_same_tensor(b.grad, rounded_matmul(a.T.float(), error.float(), "fp32").to(second))


def test_leading_axes_are_rows_and_strides_do_not_matter():
    a, b = torch.randn(7, 3, 4).permute(2, 1, 0)[::2], torch.randn(5, 14).T[::2]
    assert_same_tensor(multiply(a, b), expect(a.reshape(6, 7), b).view(2, 3, 5))
    assert_same_tensor(multiply(a[0, 0], b), expect(a[0, :1], b)[0])
    repeated = torch.randn(1, 1).expand(7, 5)
    assert_same_tensor(multiply(a[0], repeated), expect(a[0], repeated))
    negated = torch.randn(7, 5, dtype=torch.complex64).conj().imag
    assert_same_tensor(multiply(a[0], negated), expect(a[0], negated.resolve_neg()))


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 3), (2, 3, 0), (2, 0, 4, 3), (0, 0, 0)])
def test_empty_sizes(shape):
    a, b = torch.ones(shape[:-1], requires_grad=True), torch.ones(shape[-2:], requires_grad=True)
    out = multiply(a, b)
    assert_same_tensor(out, a @ b)
    out.sum().backward()
    assert_same_tensor(a.grad, torch.zeros_like(a))
    assert_same_tensor(b.grad, torch.zeros_like(b))


def test_a_seed_comes_from_torch_only_when_one_is_needed():
    a, b = torch.randn(8, 20), torch.randn(20, 8)
    state = torch.get_rng_state()
    rounded_matmul(a, b, roundel.Scheme("bf16"))
    multiply(a, b)
    assert torch.equal(torch.get_rng_state(), state)
    for role in ("accumulator", "product", "total"):
        arguments = {"accumulator": "fp32", role: str(RANDOM)}
        torch.set_rng_state(state)
        first, second = rounded_matmul(a, b, **arguments), rounded_matmul(a, b, **arguments)
        assert not torch.equal(first, second)
        torch.set_rng_state(state)
        assert_same_tensor(rounded_matmul(a, b, **arguments), first)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"a": torch.ones(2, 3, dtype=torch.float64)}, TypeError, "a has dtype torch.float64"),
        ({"b": torch.ones(3, 2, dtype=torch.int32)}, TypeError, "b has dtype torch.int32"),
        ({"b": np.ones((3, 2), np.float32)}, TypeError, "b must be a torch tensor, not ndarray"),
        ({"a": torch.ones(2, 3).to_sparse()}, TypeError, "a .*dense"),
        ({"b": torch.ones(3, 2, device="meta")}, ValueError, "cpu and .* meta"),
        ({"a": torch.ones(())}, ValueError, r"a has shape \(\)"),
        ({"b": torch.ones(3)}, ValueError, r"b has shape \(3,\)"),
        ({"b": torch.ones(4, 2)}, ValueError, r"\(2, 3\) and b has shape \(4, 2\)"),
        ({"accumulator": None}, TypeError, "None"),
        ({"accumulator": "int8"}, ValueError, "accumulator is int8.*unscaled"),
        ({"product": "mxfp8"}, ValueError, "product is mxfp8.*unscaled"),
        ({"total": "fp61"}, ValueError, "fp61"),
        ({"chunk": 0}, ValueError, "chunk .* 0"),
        ({"chunk": 2**63}, ValueError, "chunk"),
        ({"chunk": 2.0}, TypeError, "chunk .* 2.0"),
        ({"chunk": True}, TypeError, "chunk .* True"),
        ({"seed": -1}, ValueError, "seed .* -1"),
    ],
)
def test_bad_arguments(change, kind, message):
    good = {"a": torch.ones(2, 3), "b": torch.ones(3, 2), "accumulator": "fp16"}
    with pytest.raises(kind, match=message):
        rounded_matmul(**good | change)


class Network(nn.Module):
    def __init__(self, accumulator):
        super().__init__()
        self.accumulator = accumulator
        sums = {"accumulator": accumulator, "chunk": 4}
        self.convolution = RoundedConv2d(2, 4, 3, 2, 1, groups=2, padding_mode="reflect", **sums)
        self.linear = RoundedLinear(3, 5, **sums)
        self.matrix = nn.Parameter(torch.randn(5, 2))

    def forward(self, x):
        hidden = self.linear(self.convolution(x).relu())
        return rounded_matmul(hidden, self.matrix, self.accumulator, product="fp16")


def assert_same_step(run, parameters, network, x):
    """`run` has the output and the gradients of `network`, from the same seed."""
    results = []
    for call, leaves in ((run, parameters), (network, network.parameters())):
        torch.manual_seed(1)
        out = call(x)
        results.append([out, *torch.autograd.grad(out, [x, *leaves], out.detach())])
    for actual, expected in zip(*results, strict=True):
        assert_same_tensor(actual, expected)


def images(batch=2):
    return torch.randn(batch, 2, 5, 6, requires_grad=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_bits(reentrant):
    network, x, gradients = Network(str(RANDOM)), images(), []
    for run in (network, lambda x: checkpoint(network, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        network.zero_grad()
        run(x).sum().backward()
        gradients.append([parameter.grad for parameter in network.parameters()])
    for actual, expected in zip(*gradients, strict=True):
        assert_same_tensor(actual, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic):
    torch.compiler.reset()
    network = Network(roundel.Scheme(str(RANDOM)) if dynamic else str(RANDOM))
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for batch in (3, 7) if dynamic else (3,):
        assert_same_step(compiled, network.parameters(), network, images(batch))


def test_export_keeps_the_rounded_gradients_and_a_free_batch_size():
    network = Network(str(RANDOM))
    program = torch.export.export(network, (images(),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    exported = program.module()
    parameters = [exported.get_parameter(name) for name, _ in network.named_parameters()]
    assert_same_step(exported, parameters, network, images(5))


def test_copies_and_autocast_change_nothing():
    network = Network(roundel.Scheme(str(RANDOM)))
    for other in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert_same_step(other, other.parameters(), network, images())
    assert_same_step(torch.autocast("cpu")(network), network.parameters(), network, images())


@pytest.mark.parametrize("seed", [None, torch.tensor(5)])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Within opcheck.
def test_opcheck(seed):
    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    sums = ("bf16" if seed is None else str(RANDOM), "fp16", 2, None, seed, 0)
    geometry = ([2, 1], [1, 2], [1, 1], [1, 0], 1, 0)
    for operator, arguments in [
        (torch.ops.roundel.rounded_matmul, (leaf(3, 5), leaf(5, 4))),
        (torch.ops.roundel.fan_out, (leaf(3, 2), torch.empty(4, 0))),
        (
            torch.ops.roundel.rounded_convolution,
            (leaf(2, 3, 2, 5, 4), leaf(2, 3, 2, 3, 2), *geometry),
        ),
    ]:
        torch.library.opcheck(operator.default, (*arguments, *sums))


@pytest.mark.parametrize("kind", [RoundedLinear, RoundedConv2d])
def test_a_gradient_that_nothing_needs_is_not_computed(kind, monkeypatch):
    calls, product = [], roundel._core.rounded_matmul
    monkeypatch.setattr(roundel._core, "rounded_matmul", lambda *a: calls.append(product(*a)))
    layer = kind(3, 3, *[1] * (kind is RoundedConv2d), accumulator="fp16")
    leaves = [torch.ones(3, 3, 3), layer.weight, layer.bias]
    for wanted in leaves:
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        out = layer(leaves[0])
        calls.clear()
        out.sum().backward()
        assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # vmap's loop over the samples.
def test_per_sample_gradients():
    a, b = torch.randn(3, 4, 7), torch.randn(7, 5)
    gradient = torch.func.grad(lambda b, a: multiply(a, b).sum())
    expected = torch.stack([expect(sample.T, torch.ones(4, 5), 5) for sample in a])
    assert_same_tensor(torch.func.vmap(gradient, (None, 0))(b, a), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")  # Within torch's jvp.
def test_a_tangent_is_refused_and_not_dropped():
    a = torch.ones(2, 2)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(multiply, (a, a), (a, a))


def test_shapes_on_the_meta_device():
    assert Network("fp16").to("meta")(images().to("meta")).shape == (2, 4, 3, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@needs_torchscript
def test_jit_trace():
    network = Network(str(RANDOM))
    traced = torch.jit.trace(network, images(), check_trace=False)
    for x in (images(), images(5), torch.randn(1, 2, 8, 5, requires_grad=True)):
        assert_same_step(traced, traced.parameters(), network, x)

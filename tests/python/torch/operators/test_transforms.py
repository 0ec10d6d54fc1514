"""The operators under torch's transforms, compilers and tracers."""

import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import roundel
from roundel.torch import Quantizer
from support.children import NUMPY, run
from support.tensors import NOISY, reference, same, sample, seeds_after, value_and_gradient
from support.torch_features import needs_torchscript

# Torch warns of its own uses of TorchScript, and of what Dynamo does to inspect its inputs.
pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.:DeprecationWarning",
    "ignore:`torch.jit.:FutureWarning",
    "ignore:.*should not be instantiated:DeprecationWarning",
    "ignore:The .grad attribute of a Tensor that is not a leaf",
)

X, UPSTREAM = sample(4, 32), sample(4, 32, seed=1)
CLIPPED = X.abs() >= 7
SCHEME = roundel.Scheme("int4:group=row")


class Model(torch.nn.Module):
    """Has two equal stochastic calls, which a compiler must not merge."""

    def __init__(self, hooks=()):
        super().__init__()
        self.quantizer = Quantizer(NOISY, NOISY, zero_clipped_gradient=True, backward_hooks=hooks)
        self.errors = Quantizer(backward="e5m2")

    def forward(self, x):
        noise = roundel.round(x, NOISY) - roundel.round(x, NOISY)
        keyed = roundel.round(x, SCHEME, rounding="stochastic", seed=2**64 - 1, stream=2**63)
        return self.errors(self.quantizer(x).mul_(2)) + noise + keyed


def outcome(function, x=X, seed=0):
    """The value, the gradient, and what the generator gives next."""
    torch.manual_seed(seed)
    return *value_and_gradient(function, x, UPSTREAM[: len(x)]), torch.rand(1)


def assert_behaves_as(function, eager, x=X):
    for seed in (0, 1):
        assert all(map(same, outcome(function, x, seed), outcome(eager, x, seed)))


def exported(module, inputs):
    return torch.export.export(module, inputs).module()


def traced(module, inputs):
    return torch.jit.trace(module, inputs)


both_captures = pytest.mark.parametrize(
    "capture", [pytest.param(traced, marks=needs_torchscript), exported]
)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("round", ("mxfp4",)),
        ("round", (NOISY, torch.tensor(-3), 5, 7)),
        ("quantizer", (NOISY, NOISY, torch.tensor(3), True)),
        ("quantizer", (None, "e4m3", None, False)),
    ],
)
def test_opcheck(name, arguments):
    x = sample(6, 4).t().requires_grad_()
    results = torch.library.opcheck(getattr(torch.ops.roundel, name).default, (x, *arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_a_stochastic_operator_needs_an_integer_seed():
    with pytest.raises(ValueError, match="needs a seed"):
        torch.ops.roundel.round(X, NOISY)
    with pytest.raises(TypeError, match="seed must be an integer"):
        torch.ops.roundel.round(X, NOISY, torch.tensor(0.5))


def test_a_dispatch_mode_sees_the_operators_and_changes_nothing():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            seen.append(str(operation))
            return operation(*arguments, **(keywords or {}))

    with Recorder():
        recorded = outcome(Model())
    assert all(map(same, recorded, outcome(Model())))
    assert (seen.count("roundel.round.default"), seen.count("roundel.quantizer.default")) == (5, 2)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_make_fx(options):
    assert_behaves_as(make_fx(Model(), **options)(torch.zeros_like(X)), Model())


def test_compile_gives_the_eager_bits_at_any_size():
    model = Model([lambda g: roundel.round(g * 3, "e4m3")])
    function = compiled(model, dynamic=True)
    assert_behaves_as(function, model)
    assert_behaves_as(function, model, X[:3])
    assert not same(function(X), function(X))


def test_compile_follows_a_change_of_scheme_or_seed():
    function = compiled(lambda x, scheme, seed: roundel.round(x, scheme, seed=seed))
    cases = [(NOISY, 1), (NOISY, 2), (NOISY, 2**62 + 1), (NOISY, torch.tensor(5)), ("e4m3", None)]
    for scheme, seed in [*cases, (SCHEME, None), (roundel.Scheme("e5m2"), None)]:
        assert same(function(X, scheme, seed), reference(X, scheme, seed=seed))
    quantizer = Quantizer("e4m3")
    function = compiled(quantizer)
    function(X)
    quantizer.forward_scheme = "e2m1"
    assert same(function(X), reference(X, "e2m1"))


def test_compiled_autograd_follows_an_eager_forward_pass():
    torch.manual_seed(0)
    x = X.clone().requires_grad_()
    y = Model()(x)
    with torch._dynamo.compiled_autograd._enable(compiled):
        y.backward(UPSTREAM)
    assert same(x.grad, outcome(Model())[1])


def test_compile_with_out():
    x = X.clone()
    compiled(lambda x: roundel.round(x, "e2m1", out=x))(x)
    assert same(x, reference(X, "e2m1"))


def test_the_first_call_of_a_process_may_be_compiled():
    script = """
        import torch
        torch._dynamo.config.error_on_recompile = True
        rounded = torch.compile(lambda x: roundel.round(x, "e5m2"), fullgraph=True, backend="eager")
        print(*(rounded(torch.tensor(value)).item() for value in (3.1, 5.1)))
    """
    assert run(script, after=NUMPY) == "3.0 5.0"


def test_an_observed_quantizer_leaves_the_compiled_graph():
    model, seen = Model(), []
    model.quantizer._observers = {"forward": lambda x, *_: seen.append(x)}
    assert all(map(same, outcome(compiled(model, fullgraph=False)), outcome(Model())))
    assert len(seen) == 1


def test_inductor_draws_fresh_bits_for_each_call_and_repeats_them_from_a_seed():
    def twice(x):
        return roundel.round(x.t(), NOISY), roundel.round(x.t(), NOISY)

    function = compiled(twice, backend="inductor", options={"compile_threads": 1})
    torch.manual_seed(0)
    draws = [*function(X), *function(X)]
    assert len({tuple(draw.flatten().tolist()) for draw in draws}) == 4
    torch.manual_seed(0)
    assert all(map(same, function(X), draws))
    low, high = (reference(X.t(), "e2m1", rounding=mode) for mode in ("down", "up"))
    assert all(((draw == low) | (draw == high)).all() for draw in draws)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_gradient_through_a_file(strict):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (torch.zeros_like(X),), strict=strict), file)
    file.seek(0)
    assert_behaves_as(torch.export.load(file).module(), Model())


@both_captures
def test_capturing_refuses_to_drop_hooks(capture):
    quantizer = Quantizer("e2m1", backward_hooks=[torch.neg])
    with pytest.raises(RuntimeError, match="backward hooks"):
        capture(quantizer, (X,))
    with torch.no_grad():
        captured = capture(quantizer, (torch.zeros_like(X),))
    assert same(captured(X), reference(X, "e2m1"))


@needs_torchscript
def test_jit_trace_through_a_file():
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Model(), torch.zeros_like(X), check_trace=False), file)
    file.seek(0)
    assert_behaves_as(torch.jit.load(file), Model())


@both_captures
def test_a_captured_quantizer_rounds_new_input(capture):
    captured = capture(Quantizer("e5m2"), (torch.zeros(1),))
    assert captured(torch.tensor([3.1])).item() == 3.0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_bits(reentrant):
    model = Model()

    def block(x):
        return model(x).square()

    assert_behaves_as(lambda x: checkpoint(block, x, use_reentrant=reentrant), block)


def test_checkpointing_inside_compile():
    quantizer = Quantizer(NOISY, NOISY)

    def block(x):
        return quantizer(x).square()

    assert_behaves_as(compiled(lambda x: checkpoint(block, x, use_reentrant=False)), block)


def test_autocast_leaves_the_dtype_to_the_input():
    quantizer, weight = Quantizer("e4m3", "e5m2"), sample(32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert same(quantizer(X), reference(X, "e4m3"))
        assert same(torch.ops.roundel.round(X, "e4m3"), reference(X, "e4m3"))
        product = X @ weight
        y, gradient = value_and_gradient(lambda x: quantizer(x @ weight), X, UPSTREAM.bfloat16())
    assert same(y, reference(product, "e4m3"))
    assert same(gradient, (reference(UPSTREAM.bfloat16(), "e5m2") @ weight.bfloat16().t()).float())


@pytest.mark.parametrize("scheme", ["e2m1", "int4", "int4:group=axis0", "int8:group=flat5"])
def test_vmap_keeps_groups_within_a_sample(scheme):
    x, upstream = sample(3, 4, 6), sample(4, 3, 6, seed=1)
    expected = torch.stack([reference(one, scheme) for one in x.unbind(1)])
    assert same(torch.vmap(lambda one: roundel.round(one, scheme), 1)(x), expected)
    quantizer = Quantizer(scheme, scheme, backward_hooks=[torch.neg])
    y, gradient = value_and_gradient(torch.vmap(quantizer, 1), x, upstream)
    assert same(y, expected)
    assert same(gradient, torch.stack([reference(-one, scheme) for one in upstream], 1))
    assert torch.vmap(Quantizer(scheme))(x[:0]).shape == (0, 4, 6)


@pytest.mark.parametrize("function", [Quantizer(NOISY), lambda x: roundel.round(x, NOISY)])
def test_vmaps_randomness_modes(function):
    x = X[0].expand(3, -1)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(function)(x)
    seeds = seeds_after(0, 3)
    expected = torch.stack([reference(X[0], NOISY, seed=seed) for seed in seeds])
    assert same(torch.vmap(function, randomness="different")(x), expected)
    torch.manual_seed(0)
    assert same(torch.vmap(lambda _: function(X[0]), randomness="different")(x), expected)
    torch.manual_seed(0)
    assert same(torch.vmap(function, randomness="same")(x), expected[0].expand(3, -1))


def test_per_sample_gradients():
    quantizer = Quantizer("e2m1", "int4", zero_clipped_gradient=True, backward_hooks=[torch.neg])
    gradient = torch.func.grad(lambda x, upstream: (quantizer(x) * upstream).sum())
    expected = reference(-UPSTREAM, "int4:group=row").masked_fill(CLIPPED, 0)
    assert same(torch.vmap(gradient)(X, UPSTREAM), expected)


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("function", [Quantizer("e2m1"), lambda x: roundel.round(x, "e2m1")])
def test_second_derivatives_in_every_mode(outer, inner, function):
    hessian = outer(inner(lambda x: (function(x) ** 3).sum()))(X[0])
    assert torch.equal(hessian, torch.diag(6 * reference(X[0], "e2m1")))


def test_a_tangent_passes_unrounded_unless_clipped():
    quantizer = Quantizer("e2m1", "e2m1", zero_clipped_gradient=True, backward_hooks=[torch.neg])
    with forward_ad.dual_level():
        x = forward_ad.make_dual(X.clone(), UPSTREAM.clone())
        assert same(forward_ad.unpack_dual(roundel.round(x, "e2m1").mul_(2)).tangent, 2 * UPSTREAM)
        y, tangent = forward_ad.unpack_dual(quantizer(x))
    assert same(y, reference(X, "e2m1"))
    assert same(tangent, UPSTREAM.masked_fill(CLIPPED, 0))

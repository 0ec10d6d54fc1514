"""`lower` and `restore`, against models written out by hand with torch's own float8 casts."""

import copy
import functools
import inspect
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import roundel
from roundel.torch import Quantizer, RoundedConv2d, RoundedLinear, lower, quantize_model, restore
from support.torch_features import needs_torchscript

STOCHASTIC = "e5m2:rounding=stochastic"
EVERYTHING = dict.fromkeys(("weights", "inputs", "outputs", "errors"), "e5m2")


def cast(x):
    return x.detach().to(torch.float8_e5m2).to(x.dtype)


def with_cast_weights(model):
    twin = copy.deepcopy(model)
    for name, parameter in twin.named_parameters():
        if "bias" not in name and "norm" not in name:
            parameter.data = cast(parameter)
    return twin


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(inplace=True), nn.Linear(5, 4))


def lowered_names(model):
    return [name for name, module in model.named_modules() if "e5m2" in module.extra_repr()]


def run(model, x, parameters=None):
    """The output and every gradient, from one seed."""
    torch.manual_seed(1)
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *(parameters or model.parameters())])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(8, 6, requires_grad=True)


@pytest.mark.parametrize("outputs", ["e5m2", Quantizer("e5m2")])
def test_each_role_rounds_what_it_names(x, outputs):
    layer = lower(nn.Linear(6, 4), **EVERYTHING | {"outputs": outputs})
    error = torch.randn(8, 4)
    y = layer(x)
    y.backward(error)
    assert_same(y, cast(functional.linear(cast(x), cast(layer.weight), layer.bias)))
    assert_same(x.grad, cast(error) @ cast(layer.weight))
    assert_same(layer.weight.grad, cast(error).T @ cast(x))


def test_a_quantizer_is_copied_and_keeps_its_backward_side(x):
    template = Quantizer(None, "e5m2")
    model = lower(mlp(), weights=template)
    model(x).sum().backward()
    assert_same(model[0].weight.grad, cast(model[0].weight.grad))
    placed = [q for layer in model[::2] for _, q in layer.forward.quantizers()]
    assert len({template, *placed}) == 3


class Subclass(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({}, ["a.0", "a.2", "b"]),
        ({"types": nn.ReLU}, ["a.1"]),
        ({"types": [Subclass, nn.ReLU]}, ["a.1", "b"]),
        ({"names": "a.*"}, ["a.0", "a.1", "a.2"]),
        ({"names": ["a", "b"]}, ["a", "b"]),
        ({"names": "again"}, ["b"]),
        ({"names": "a*", "types": nn.Linear}, ["a.0", "a.2", "b"]),
    ],
)
def test_selection(choice, expected):
    shared = Subclass(4, 4)
    model = nn.ModuleDict({"a": mlp(), "b": shared, "again": shared})
    assert lowered_names(lower(model, outputs="e5m2", **choice)) == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"names": ["0", "fc*"]}, ValueError, "'fc\\*' matches none"),
        ({"names": []}, ValueError, "names is empty"),
        ({"names": 0}, TypeError, "not 0"),
        ({"types": nn.Conv2d}, ValueError, "no module of type Conv2d"),
        ({"types": "linear"}, TypeError, "not 'linear'"),
        ({"types": nn.ReLU, "weights": "e5m2"}, ValueError, "none of the chosen"),
        ({"names": "", "weights": "e5m2"}, ValueError, "no weights of its own"),
        ({"inputs": "e9m9"}, ValueError, "e9m9"),
        ({"outputs": None}, ValueError, "nothing to round"),
        ({"outputs": Quantizer(None, "e4m3"), "errors": "e5m2"}, ValueError, "given twice"),
    ],
)
def test_a_refusal_changes_nothing(arguments, error, message):
    model = mlp()
    before = pickle.dumps(model)
    with pytest.raises(error, match=message):
        lower(model, **{"outputs": "e5m2"} | arguments)
    assert pickle.dumps(model) == before


def test_a_replaced_forward_is_refused():
    model = mlp()
    model[2].forward = model[2].forward
    with pytest.raises(ValueError, match="forward of '2' has been replaced"):
        lower(model, weights="e5m2")


def test_keys_parameters_and_ties_are_kept():
    model = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 7, bias=False))
    weight = model[1].weight = model[0].weight
    twin, keys, tokens = with_cast_weights(model), list(model.state_dict()), torch.arange(7)
    lower(model, names=["0", "1"], weights="e5m2")
    for each in (model, twin):
        each(tokens).square().sum().backward()
    assert list(model.state_dict()) == keys
    assert model[0].weight is model[1].weight is weight
    assert_same(weight.grad, twin[0].weight.grad)


class Structured(nn.Module):
    def forward(self, pair, mask, *, extra, count, padding_mask):
        return {"a": (pair[0], [pair[1]]), "extra": extra, "rest": (count, mask, padding_mask)}


@pytest.mark.parametrize("role", ["inputs", "outputs"])
def test_keywords_structures_and_other_values(x, role):
    model = lower(Structured(), names="", **{role: "e5m2"})
    integers, mask = torch.tensor([1001]), torch.tensor([0.3])
    result = model((x, integers), mask, extra=x * 2, count=3, padding_mask=mask)
    kept = mask if role == "inputs" else cast(mask)
    assert_same(result, {"a": (cast(x), [integers]), "extra": cast(x * 2), "rest": (3, kept, kept)})
    assert list(inspect.signature(model.forward).parameters)[:2] == ["pair", "mask"]


def test_an_output_that_cannot_be_opened_is_refused():
    with pytest.raises(TypeError, match="returned a slice"):
        lower(nn.Identity(), names="", outputs="e5m2")(slice(torch.ones(1)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("padded", [True, False])
def test_a_transformer_is_rounded_where_torch_would_fuse_it(training, padded):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).train(training)
    twin, x = with_cast_weights(model).train(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3]) if padded else None
    lower(model, weights="e5m2")
    with torch.no_grad():
        # Fused attention sums in another order. An unrounded weight would be off by about 1e-2.
        torch.testing.assert_close(
            model(x, src_key_padding_mask=padding), twin(x, src_key_padding_mask=padding)
        )
    assert restore(model).use_nested_tensor


def test_attention_is_chosen_whole_and_keeps_its_mask():
    attention = nn.MultiheadAttention(8, 2)
    with pytest.raises(ValueError, match="'out_proj' is never called"):
        lower(attention, types=nn.Linear, weights="e5m2")
    with pytest.raises(ValueError, match="never called"):
        lower(attention.out_proj, weights="e5m2")
    twin, x = with_cast_weights(attention), torch.randn(3, 2, 8)
    mask, rounded = nn.Transformer.generate_square_subsequent_mask(3) + torch.rand(3, 3), cast(x)
    lower(attention, weights="e5m2", inputs="e5m2")
    assert_same(
        attention(x, x, x, None, True, mask), twin(rounded, rounded, rounded, attn_mask=mask)
    )


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="this torch has none")
def test_a_fused_loss_is_chosen_whole(x):
    loss, labels = nn.LinearCrossEntropyLoss(6, 8), torch.arange(8)
    with pytest.raises(ValueError, match="'linear' is never called"):
        lower(loss, weights="e5m2")
    expected = with_cast_weights(loss)(x, labels)
    assert_same(lower(loss, names="", weights="e5m2")(x, labels), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell])
def test_recurrent_layers(kind, x):
    model = kind(6, 3)
    twin, before = with_cast_weights(model), model(x)
    lower(model, weights="e5m2")
    for _ in range(2):
        assert_same(model(x), twin(x))
    for each in (model, twin):
        each(x)[0].sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert_same(restore(model)(x), before)


def test_a_packed_sequence():
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 6), torch.randn(2, 6)])
    model = nn.GRU(6, 3)
    expected = cast(model(packed._replace(data=cast(packed.data)))[0].data)
    assert_same(lower(model, inputs="e5m2", outputs="e5m2")(packed)[0].data, expected)


@pytest.mark.parametrize(
    "derive", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.3)]
)
def test_a_computed_weight_is_rounded_as_it_is_used(derive, x):
    layer = lower(derive(nn.Linear(6, 4)), weights="e5m2")
    assert_same(layer(x), functional.linear(x, cast(layer.weight), layer.bias))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernels = nn.ParameterList([torch.randn(6, 4)])
        self.calls = 0

    def forward(self, x, meanwhile=lambda: None):
        meanwhile()
        self.calls += 1
        return x @ self.kernels[0]


def test_a_module_of_the_users_own_keeps_what_it_sets(x):
    model = lower(Counting(), types=Counting, weights="e5m2")
    assert_same(model(x), x @ cast(model.kernels[0]))
    assert model.calls == 1


def test_an_interrupt_or_another_thread_finds_the_module_whole(x):
    model = lower(Counting(), types=Counting, weights="e5m2")
    parameter, seen = model.kernels[0], []

    def meanwhile():
        thread = threading.Thread(target=lambda: seen.extend([model.kernels[0], model(x)]))
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model(x, meanwhile)
    assert seen[0] is model.kernels[0] is parameter
    assert_same(seen[1], x @ cast(parameter))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent(duplicate, x):
    model = lower(mlp(), **EVERYTHING)
    expected, twin = run(model, x), duplicate(model)
    for parameter in restore(model).parameters():
        parameter.data.zero_()
    assert_same(run(twin, x), expected)
    assert lowered_names(restore(twin)) == []


def test_a_data_parallel_replica_uses_its_own_weights(x):
    layer = lower(nn.Linear(6, 4, bias=False), weights="e5m2")
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.randn(4, 6), None
    assert_same(replica(x), functional.linear(x, cast(replica.weight)))
    assert_same(layer(x), functional.linear(x, cast(layer.weight)))


def test_lowering_again_replaces_only_the_roles_given(x):
    model = mlp()
    once = lower(copy.deepcopy(model), **EVERYTHING)
    lower(model, weights="int2", inputs="e5m2", outputs="e5m2")
    lower(model, weights="e5m2", errors="e5m2")
    assert_same(run(model, x), run(once, x))


def test_restore_leaves_no_trace(x):
    model = mlp()
    before = pickle.dumps(model)
    lower(lower(model, **EVERYTHING), names="*", outputs="e4m3")(x)
    assert pickle.dumps(restore(model)) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_bits(x, reentrant):
    model = lower(mlp(), **dict.fromkeys(EVERYTHING, STOCHASTIC))
    expected = run(model, x)
    torch.manual_seed(1)
    y = checkpoint(model, x, use_reentrant=reentrant)
    y.square().sum().backward()
    assert_same((y, x.grad, *(p.grad for p in model.parameters())), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("wrap", ["nothing", "root", "checkpoint"])
def test_compile(x, wrap):
    torch.compiler.reset()
    model = lower(nn.Linear(6, 4) if wrap == "root" else mlp(), **EVERYTHING)
    call = (lambda x: checkpoint(model, x, use_reentrant=False)) if wrap == "checkpoint" else model
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_same(run(compiled, x, list(model.parameters())), run(model, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build", [mlp, lambda: nn.Linear(6, 4)])
def test_export(x, build, strict):
    model = lower(build(), **EVERYTHING)
    exported = torch.export.export(model, (torch.zeros(8, 6),), strict=strict)
    assert list(exported.state_dict) == list(model.state_dict())
    assert_same(run(exported.module(), x), run(model, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")
@needs_torchscript
def test_trace(x):
    model = lower(mlp(), **EVERYTHING)
    assert_same(torch.jit.trace(model, torch.zeros(8, 6))(x), model(x))


def test_functional_call_rounds_the_weights_that_it_is_given(x):
    layer, weight = lower(nn.Linear(6, 4, bias=False), weights="e5m2"), torch.randn(4, 6)
    result = torch.func.functional_call(layer, {"weight": weight}, x)
    assert_same(result, functional.linear(x, cast(weight)))


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 4))

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("role", EVERYTHING)
def test_a_symbolic_trace_keeps_the_rounding_or_is_refused(x, role):
    own = lower(Product(), names="", **{role: "e5m2"})
    for model in (own, nn.Sequential(own)):
        with pytest.raises(TypeError, match="symbolic_trace cannot record"):
            torch.fx.symbolic_trace(model)
    assert_same(make_fx(lambda x: repr(own) and own(x))(x)(x).detach(), own(x).detach())
    leaves = lower(mlp(), **{role: "e5m2"})
    assert_same(run(torch.fx.symbolic_trace(leaves), x), run(leaves, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: lower(mlp(), weights="e5m2"),
        lambda: nn.Sequential(Quantizer("e5m2")),
        lambda: RoundedLinear(1, 1, accumulator="fp16"),
        lambda: RoundedConv2d(1, 1, 1, accumulator="fp16"),
    ],
)
@needs_torchscript
def test_scripting_is_refused_by_name(build):
    with pytest.raises(TypeError, match="script cannot compile a rounding"):
        torch.jit.script(build())


class Bypassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x):
        x = self.called(x.to(self.called.weight.dtype)) + self.called.bias
        return functional.linear(x, self.read.weight.tril())


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.filterwarnings("ignore:While compiling, we found")  # A mode that is entered and left.
@pytest.mark.parametrize("way", ["eager", "checkpoint", "compile", "both", "export", "strict"])
def test_a_weight_is_rounded_where_a_parent_reads_it(x, way):
    torch.compiler.reset()
    model = nn.Sequential(Bypassing())
    twin, call = with_cast_weights(model), lower(model, weights="e5m2")
    if way in ("checkpoint", "both"):
        call = functools.partial(checkpoint, model, use_reentrant=False)
    if way in ("compile", "both"):
        call = torch.compile(lambda x, f=call: f(x), fullgraph=True, backend="aot_eager")
    if way in ("export", "strict"):
        call = model = torch.export.export(model, (x.detach(),), strict=way == "strict").module()
    used = [[p for n, p in m.named_parameters() if n != "0.read.bias"] for m in (model, twin)]
    assert_same(run(call, x, used[0]), run(twin, x, used[1]))


def test_reads_are_rounded_only_while_a_forward_runs(x):
    model = Bypassing()
    before, weight = pickle.dumps(model), model.read.weight.detach().clone()
    lower(model, weights="e5m2")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(x.T)
    assert_same(model.read.weight * 1, weight)
    assert pickle.dumps(restore(model)) == before


def test_a_parent_can_still_clamp_a_lowered_weight(x):
    class Clamping(Bypassing):
        def forward(self, x):
            with torch.no_grad():
                self.read.weight.clamp_(-0.1, 0.1)
                self.read.weight[0].zero_()
            self.called.weight.data.clamp_(-0.3, 0.2)
            self.called.weight.detach().clamp_(-0.2, 0.3)
            return super().forward(x)

    model = Clamping()
    expected = model.read.weight.clamp(-0.1, 0.1), model.called.weight.clamp(-0.2, 0.2)
    expected[0].detach()[0] = 0
    lower(model, weights="e5m2")(x)
    assert_same((model.read.weight, model.called.weight), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda w: w.data, lambda w: w.detach()[1:], lambda w: w.T[:6].T])
def test_a_read_through_a_view_is_rounded(x, view, mode):
    class Viewing(Bypassing):
        def forward(self, x):
            return functional.linear(x, view(self.read.weight))

    twin = with_cast_weights(model := Viewing())
    with mode():
        assert_same(lower(model, weights="e5m2")(x), twin(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_read_that_would_be_recomputed_unrounded_is_refused(x, reentrant):
    class Recomputing(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Bypassing()

        def forward(self, x, function):
            return checkpoint(function, x, use_reentrant=reentrant)

    twin = with_cast_weights(model := Recomputing())
    lower(model, weights="e5m2")
    with pytest.raises(RuntimeError, match="inside a checkpointed function"):
        model(x, lambda x: x @ model.inner.read.weight.T)
    for each in (model, twin):
        each(x, each.inner).square().sum().backward()
    assert_same(model.inner.called.weight.grad, twin.inner.called.weight.grad)


@pytest.mark.parametrize(
    ("layer", "matrix"),
    [
        (lambda: nn.Conv2d(16, 4, 2), lambda w: w.flatten(1)),
        (lambda: nn.ConvTranspose2d(32, 8, 2), lambda w: w.flatten(1).T),
    ],
)
def test_groups_run_along_the_axes_that_a_convolution_sums(layer, matrix):
    layer = layer()
    twin, image = copy.deepcopy(layer), torch.randn(1, layer.in_channels, 3, 3)
    matrix(twin.weight.data).copy_(roundel.round(matrix(layer.weight.data), "mxfp4"))
    assert_same(lower(layer, weights="mxfp4")(image), twin(image))
    assert_same(quantize_model(layer, "mxfp4")(image), twin(image))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compile_as_an_older_torch_needs(x, monkeypatch):
    monkeypatch.setattr("roundel.torch._simulate.forward._DYNAMO_NEEDS_NAMES", True)
    torch.compiler.reset()
    attention = lower(nn.MultiheadAttention(6, 2), weights="e5m2")
    compiled = torch.compile(attention, fullgraph=True, backend="eager")
    assert_same(compiled(x, x, x), attention(x, x, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo looks at it after a graph break.
def test_a_compiled_module_of_the_users_own_keeps_what_it_sets(x):
    torch.compiler.reset()
    model = lower(Counting(), types=Counting, weights="e5m2")
    assert_same(torch.compile(model, backend="eager")(x), x @ cast(model.kernels[0]))
    assert model.calls == 1

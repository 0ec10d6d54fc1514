"""Packed layers and their operators. Other tests hold the product itself against the oracle."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import roundel
from roundel.torch import QuantizedEmbedding, QuantizedLinear, quantize_model
from roundel.torch._operators import packed
from support.tensors import FLOATS, as_numpy, same, sample, value_and_gradient

TOKENS = torch.tensor([[3, 0, 9], [9, 1, 2]])


def whole(*shape, seed=0):
    """Small integers, whose sums are exact in any order and dtype that these tests use."""
    return sample(*shape, seed=seed).round().clamp(-7, 7)


def exact_layer(activations=None):
    """A layer, and the float one that it equals."""
    plain = nn.Linear(64, 10)
    plain.load_state_dict({"weight": whole(10, 64, seed=1), "bias": whole(10, seed=2)})
    weight = roundel.quantize(plain.weight, "int4:scale=1")
    return QuantizedLinear(weight, plain.bias.detach().clone(), activations), plain


def tied(scheme="nf4", activations=None, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(10, 64), nn.Linear(64, 64), nn.Linear(64, 10))
    model[2].weight = model[0].weight
    return quantize_model(model, scheme, activations)


def is_tied(model):
    return model[0].weight is model[2].weight


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activations", [None, "int8:group=32"])
@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("nf4", "bitsandbytes"), ("q4_0", "gguf"), ("uint8:group=row", "native"), ("nvfp4", "native")],
)
def test_every_path_gives_the_bits_of_the_array_product(scheme, layout, activations, dtype):
    weight = roundel.quantize(sample(10, 64), scheme).to_layout(layout)
    x, bias = sample(2, 3, 64, dtype=dtype, seed=1), sample(10, seed=2)
    expected = roundel.matmul(as_numpy(x), weight, activations=activations, bias=bias.numpy())
    layer = QuantizedLinear(weight, bias, activations)
    assert layer.quantized == weight
    assert as_numpy(layer(x)).tobytes() == expected.tobytes()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert as_numpy(layer(x)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 3, 64)])
@pytest.mark.parametrize("activations", [None, "int8:group=row"])
def test_gradients_are_those_of_the_float_layer(shape, activations, monkeypatch):
    monkeypatch.setattr(packed, "_SLICE_VALUES", 3 * 64)
    layer, plain = exact_layer(activations)
    x, upstream = whole(*shape), whole(*shape[:-1], 10, seed=3)
    actual, expected = (value_and_gradient(each, x, upstream)[1] for each in (layer, plain))
    assert torch.equal(actual, expected)
    assert torch.equal(layer.bias.grad, plain.bias.grad)


def test_the_backward_pass_decodes_a_slice_at_a_time(monkeypatch):
    sizes, decode = [], roundel._core.dequantize_rows
    monkeypatch.setattr(packed, "_SLICE_VALUES", 4 * 64)
    monkeypatch.setattr(
        roundel._core,
        "dequantize_rows",
        lambda *given: (sizes.append(len(given[2])), decode(*given)),
    )
    value_and_gradient(exact_layer()[0], whole(64), whole(10))
    assert sizes == [4, 4, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")  # Within torch's jvp.
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda layer: torch.func.hessian(lambda x: layer(x).square().sum()),
    ],
)
def test_transforms(transform):
    layer, plain = exact_layer()
    assert torch.equal(transform(layer)(whole(2, 64)), transform(plain)(whole(2, 64)))


def test_vmap_quantizes_each_sample_by_itself():
    layer, x = exact_layer("int8")[0], sample(3, 64)
    assert same(torch.func.vmap(layer)(x), torch.stack([layer(row) for row in x]))


@pytest.mark.parametrize("recorded", [False, True])
def test_autocast_chooses_the_dtype(recorded):
    layer, plain = exact_layer()
    x = whole(3, 64).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(recorded):
        y, expected = layer(x), plain(x)
    assert same(y, expected)
    if recorded:
        y.sum().backward()
        assert torch.equal(x.grad[0], plain.weight.sum(0))


def test_compile_and_export():
    model = tied(activations="int8:group=row")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    gradients = [
        torch.autograd.grad(each(TOKENS).square().sum(), model[1].bias)[0]
        for each in (compiled, model)
    ]
    assert same(*gradients)
    program = torch.export.export(model, (TOKENS,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    assert same(program.module()(TOKENS.repeat(1, 2)), model(TOKENS.repeat(1, 2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The older exporter is the quick one.
def test_onnx_export_is_refused():
    with pytest.raises(ValueError, match="cannot export quantized_linear to ONNX"):
        torch.onnx.export(exact_layer()[0], (whole(2, 64),), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("indices", [TOKENS, TOKENS.T.int(), TOKENS[0, 0], TOKENS[:0]])
def test_an_embedding_gives_the_dequantized_rows(indices):
    weight = roundel.quantize(sample(10, 40), "nf4")
    layer = QuantizedEmbedding(weight, dtype=torch.float16)
    assert same(layer(indices), weight.dequantize(torch.float16)[indices])


@pytest.mark.parametrize("cast", [nn.Module.half, lambda model: model.type(torch.float16)])
def test_a_cast_changes_the_results_dtype_and_no_packed_byte(cast):
    model = tied()
    before = copy.deepcopy(model[2].quantized)
    assert cast(model)(TOKENS).dtype == model[1].bias.dtype == torch.float16
    assert is_tied(model)
    assert model.float()[2].quantized == before


def test_a_layer_holds_the_packed_bytes_once():
    weight = roundel.quantize(sample(10, 64), "nf4")
    layer = QuantizedLinear(weight)
    assert sum(tensor.nbytes for tensor in layer.parameters()) == weight.nbytes
    assert layer.quantized.data.data_ptr() == weight.data.data_ptr()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_tied_and_apart(clone):
    model = tied(activations="int8")
    other = clone(model)
    assert is_tied(other)
    assert other[0].weight.data_ptr() != model[0].weight.data_ptr()
    assert same(other(TOKENS), model(TOKENS))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_state_dict(device):
    model, file = tied(), io.BytesIO()
    torch.save(model.state_dict(), file)
    with torch.device(device):
        other = tied(seed=1)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=device == "meta")
    assert other[0].weight.data_ptr() == other[2].weight.data_ptr()
    assert same(other(TOKENS), model(TOKENS))


def test_a_state_that_means_something_else_is_refused_before_it_is_copied():
    model, own = tied(), tied(seed=1).state_dict()
    before = model(TOKENS)
    newer = bytes(own["1._extra_state"].tolist()).replace(b'"version": 1', b'"version": 2')
    for state, message in [
        (tied("int4:group=64", seed=1)[1].state_dict(), "the state has scheme 'int4"),
        (tied("nf4", "int8", seed=1)[1].state_dict(), "the state has activations 'int8"),
        (nn.Linear(64, 64).state_dict(), "not a quantized layer's"),
        ({"weight": own["1.weight"], "_extra_state": torch.tensor(list(newer))}, "version 2"),
        ({key: own[f"1.{key}"] for key in ("weight", "_extra_state")}, "needs .*scales"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model[1].load_state_dict(state, strict=False)
    assert same(model(TOKENS), before)


@pytest.mark.parametrize("recorded", [False, True])
def test_bad_input(recorded):
    model = tied()
    with torch.set_grad_enabled(recorded):
        for x in (sample(3, 63), sample()):
            with pytest.raises(ValueError, match=r"must be \[\.\.\., K\]"):
                model[1](x)
        with pytest.raises(TypeError, match=r"x has dtype torch\.int64"):
            model[1](torch.ones(64, dtype=torch.int64))
        for index in (-1, 10):
            with pytest.raises(IndexError, match=f"index {index} must be in 0..9"):
                model[0](torch.tensor([index]))
        with pytest.raises(TypeError, match=r"indices has dtype torch\.float32"):
            model[0](sample(2))
        assert model.to("meta")(TOKENS.to("meta")).shape == (2, 3, 10)
        with pytest.raises(ValueError, match="on the meta device"):
            model[1](sample(64))


def test_bad_arguments():
    weight = roundel.quantize(np.ones((4, 32), np.float32), "int8")
    with pytest.raises(TypeError, match="weight must be a Quantized"):
        QuantizedLinear(sample(4, 32))
    with pytest.raises(ValueError, match="must be a matrix"):
        QuantizedEmbedding(roundel.quantize(sample(4), "int8"))
    with pytest.raises(ValueError, match=r"bias has shape \(5,\)"):
        QuantizedLinear(weight, sample(5))
    with pytest.raises(ValueError, match="stochastically"):
        QuantizedLinear(weight, None, "int8:rounding=stochastic")


@pytest.mark.parametrize("function", [None, "relu", "relu6"])
@pytest.mark.parametrize("quantized_x", [False, True])
def test_matmul_passes_gradients(function, quantized_x):
    layer, plain = exact_layer()
    x = (whole(5, 64) / 16).requires_grad_()
    given = roundel.quantize(x, "int8:scale=0.0625") if quantized_x else x
    y = roundel.matmul(given, layer.quantized, bias=plain.bias, function=function)
    expected = getattr(nn.functional, function)(plain(x)) if function else plain(x)
    assert same(y, expected)
    leaves = [plain.bias] if quantized_x else [plain.bias, x]
    gradients = (torch.autograd.grad(each.sum(), leaves) for each in (y, expected))
    assert all(map(torch.equal, *gradients))


def test_matmul_compiles():
    weight, x = roundel.quantize(sample(10, 64), "q4_0"), sample(3, 64)

    def product(x):
        return roundel.matmul(x, weight, activations="int8:group=32", function="relu")

    torch.compiler.reset()
    assert same(torch.compile(product, fullgraph=True, backend="eager")(x), product(x))


def test_vmap_takes_an_empty_batch_of_quantized_activations():
    layer, _ = exact_layer("int8:group=tensor")
    assert torch.func.vmap(layer)(torch.empty(0, 3, 64)).shape == (0, 3, 10)


@pytest.mark.parametrize(("x_shape", "w_shape"), [((2, 32), ()), ((), (2, 4, 32)), ((), (32,))])
def test_matmul_names_weights_that_are_not_a_matrix(x_shape, w_shape):
    with pytest.raises(ValueError, match=r"they must be \[\.\.\., K\] and \[N, K\]"):
        roundel.matmul(torch.ones(x_shape), roundel.quantize(torch.ones(w_shape), "int8"))

"""A model's weights are prepared for the matmul kernel, and nothing shows it but the speed."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import roundel
from oracle.bits import assert_same
from roundel.torch import QuantizedLinear, load_model, quantize_model, save_model
from roundel.torch._inference import preparing
from support.torch_features import needs_torchscript

ACTIVATIONS = "int8:group=32"
X = torch.linspace(-1, 2, 3 * 64).view(3, 64)


def floats(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 40), nn.ReLU())


def packed(seed=0, scheme="q4_0", activations=ACTIVATIONS):
    model = floats(seed)
    quantize_model(model, {"*": scheme}, activations)
    return model


def stored(seed=0):
    return roundel.quantize(floats(seed)[0].weight.detach(), "q4_0")


def expected(seed=0):
    bias = floats(seed)[0].bias.detach()
    return roundel.matmul(X, stored(seed), activations=ACTIVATIONS, bias=bias, function="relu")


def is_prepared(model):
    return model[0].weight._storage.held.layout == "prepared"


@pytest.mark.parametrize(
    ("scheme", "activations", "prepared"),
    [
        ("q4_0", ACTIVATIONS, True),
        ("uint4:group=32", ACTIVATIONS, True),
        ("int8:group=row", "int8:group=row", True),
        ("q4_0", None, False),
        ("q4_k", None, True),
        ("q5_1", ACTIVATIONS, True),
        ("nf4", ACTIVATIONS, True),
        ("dynamic8:group=32", ACTIVATIONS, False),
        ("int8:group=row", "uint8:group=row", True),
    ],
)
def test_only_what_gains_is_prepared(scheme, activations, prepared):
    assert is_prepared(packed(0, scheme, activations)) == prepared


@pytest.mark.parametrize("scheme", ["q4_k", "q5_0"])
def test_blocks_that_are_prepared_for_floats_train_and_save(scheme, tmp_path):
    model, x = packed(0, scheme, None), X.clone().requires_grad_()
    weight = roundel.quantize(floats()[0].weight.detach(), scheme)
    y = checkpoint(model, x, use_reentrant=False)
    y.sum().backward()
    assert is_prepared(model)
    assert torch.allclose(x.grad, (y > 0).float() @ weight.dequantize(), atol=1e-5)  # Any order.
    save_model(model, tmp_path / "model.safetensors")
    other = floats(1)
    load_model(tmp_path / "model.safetensors", other)
    assert torch.equal(other(X), y)


@torch.no_grad()
def test_a_state_dict_has_the_stored_bytes_and_shares_them_while_it_lives():
    model = packed()
    assert torch.equal(model(X), expected())
    state = model.state_dict()
    assert_same(state["0.weight"].view(torch.uint8).view(40, -1).numpy(), stored().data.numpy())
    model(X)
    for key, value in packed(1).state_dict().items():
        state[key].copy_(value)  # As torch.distributed.checkpoint loads.
    assert torch.equal(model(X), expected(1))
    del state
    assert torch.equal(model(X), expected(1))
    assert is_prepared(model)


@torch.no_grad()
def test_a_write_through_the_layers_matrix_reaches_it():
    model = packed()
    matrix = model[0].quantized
    assert matrix == stored()
    model(X)
    roundel.quantize(floats(1)[0].weight, "q4_0", out=matrix)
    model[0].bias.copy_(floats(1)[0].bias)
    assert torch.equal(model(X), expected(1))


def reloaded(model, tmp_path):
    save_model(model, tmp_path / "model.safetensors")
    assert roundel.load(tmp_path / "model.safetensors")["0.weight"].layout == "native"
    other = floats(1)
    load_model(tmp_path / "model.safetensors", other)
    return other


def restated(model, _):
    other = packed(1)
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize(
    "again",
    [
        reloaded,
        restated,
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: model.double().float(),
    ],
)
@torch.no_grad()
def test_a_copy_is_prepared_too(tmp_path, again):
    other = again(packed(), tmp_path)
    assert torch.equal(other(X), expected())
    assert is_prepared(other)


@torch.no_grad()
def test_changing_the_activations_changes_the_layout():
    model = packed()
    model[0].activations = None
    assert not is_prepared(model)
    model[0].activations = ACTIVATIONS
    assert torch.equal(model(X), expected())
    assert is_prepared(model)


@torch.no_grad()
def test_rows_that_share_a_panel_keep_their_bits():
    weight = packed()[0].weight
    bias = torch.linspace(0, 1, 40)
    whole = nn.functional.linear(X, weight, bias)
    parts = slice(16, 32), slice(3, 18), slice(20, 23), slice(30, 39)

    def multiply():
        return [nn.functional.linear(X, weight[rows], bias[rows]) for rows in parts]

    for found in multiply(), torch.compile(multiply, backend="aot_eager", fullgraph=True)():
        assert torch.equal(torch.cat(found, 1), torch.cat([whole[:, rows] for rows in parts], 1))


@pytest.mark.parametrize("height", [16, 20])
@torch.no_grad()
def test_picked_experts_quantize_their_inputs(height):
    experts = type("Experts", (nn.Module,), {})()
    experts.stack = nn.Parameter(torch.linspace(-1, 1, 4 * height * 64).sin().view(4, height, 64))
    rows = roundel.quantize(experts.stack.flatten(0, 1), "q4_0")
    stack = quantize_model(experts, {"stack": "q4_0"}, ACTIVATIONS).stack
    assert (stack._storage.held.layout == "prepared") == (height == 16)
    order = torch.tensor([3, 0, 1])
    whole = roundel.matmul(X, rows, activations=ACTIVATIONS).view(3, 4, height)
    assert torch.equal(torch.bmm(X[:, None], stack[order].mT)[:, 0], whole[range(3), order])


@pytest.mark.parametrize("lent_first", [False, True])
def test_checkpointing_survives_a_change_of_layout_between_its_passes(lent_first):
    model, x = packed(), X.clone().requires_grad_()
    wanted = torch.autograd.grad(model(x).square().sum(), x)[0]
    held = [model.state_dict()] if lent_first else []
    loss = checkpoint(model, x, use_reentrant=False).square().sum()
    held[:] = [] if lent_first else [model.state_dict()]
    assert torch.equal(torch.autograd.grad(loss, x)[0], wanted)


@torch.no_grad()
def test_a_load_is_not_undone_by_a_thread_that_is_preparing(monkeypatch):
    model, state = packed(1), packed().state_dict()
    model.state_dict()
    loader, convert = (
        threading.Thread(target=model.load_state_dict, args=[state]),
        preparing.convert,
    )

    def slowly(*arguments):
        monkeypatch.undo()
        loader.start()
        loader.join(0.3)  # Enough for it to finish, if nothing made it wait.
        return convert(*arguments)

    monkeypatch.setattr(preparing, "convert", slowly)
    model(X)
    loader.join()
    assert torch.equal(model(X), expected())


@torch.no_grad()
def test_assigned_weights_are_prepared_and_keep_their_identity():
    model = packed(1)
    model.load_state_dict(packed().state_dict(), assign=True)
    pointer = model[0].weight.data_ptr()
    assert torch.equal(model(X), expected())
    assert is_prepared(model)
    assert model[0].weight.data_ptr() == pointer


def test_a_fake_mode_leaves_the_weights_real():
    model = packed()
    with FakeTensorMode() as mode:
        mode.from_tensor(model[0].weight)
    assert torch.equal(model(X), expected())


def test_a_prepared_matrix_is_not_exported():
    matrix = stored().to_layout("prepared")

    class Matmul(nn.Module):
        def forward(self, x):
            return roundel.matmul(x, matrix, activations=ACTIVATIONS)

    with pytest.raises(ValueError, match="never stored"):
        torch.export.export(Matmul(), (X,))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Linear(64, 40), X),
        (nn.Embedding(40, 64), torch.tensor([1])),
        (nn.Conv1d(64, 40, 1), X[..., None]),
    ],
)
def test_jit_trace_is_refused_since_saving_it_would_crash(layer, x):
    model = quantize_model(nn.Sequential(layer), {"0": "q8_0"})
    with pytest.raises(TypeError, match=r"use torch\.export"):
        torch.jit.trace(model, x)


def test_gradients_and_compiling():
    model, plain = packed(), QuantizedLinear(stored(), floats()[0].bias, ACTIVATIONS)
    x = X.clone().requires_grad_()
    ours, theirs = (
        torch.autograd.grad(layer(x).square().sum(), x)[0] for layer in (model[0], plain)
    )
    assert torch.equal(ours, theirs)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(X), expected())
    assert is_prepared(model)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # torch's own, from run_decompositions.
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # From torch 2.10's load.
@pytest.mark.parametrize("compiled", ["never", "before", "after"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_no_prepared_bytes(compiled, strict):
    model = packed()
    torch.compiler.reset()
    if compiled == "before":
        torch.compile(model, backend="aot_eager", fullgraph=True)(X)
    program = torch.export.export(model, (X,), strict=strict)
    if compiled == "after":
        torch.compile(model, backend="aot_eager", fullgraph=True)(X)
    program = program.run_decompositions()
    assert "prepared" not in str(program.graph)
    torch.export.save(program, file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(X), expected())


def test_a_prepared_matrix_is_saved_as_native(tmp_path):
    matrix = roundel.quantize(np.linspace(-1, 1, 17 * 64, dtype=np.float32).reshape(17, 64), "q4_0")
    prepared = matrix.to_layout("prepared")
    roundel.save(tmp_path / "w.safetensors", {"w": prepared})
    assert roundel.load(tmp_path / "w.safetensors")["w"] == matrix
    assert matrix.data.tobytes() in pickle.dumps(prepared)
    assert pickle.loads(pickle.dumps(prepared)) == prepared
    with pytest.raises(ValueError, match="whole groups"):
        roundel.quantize(np.ones((2, 48), np.float32), "q4_0").to_layout("prepared")

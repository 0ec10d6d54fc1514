"""The optimizers and embeddings of `roundel.compat.bitsandbytes` against the real package."""

import copy
import inspect
import io

import pytest
import torch

from roundel.compat import bitsandbytes as bnb
from support.bitsandbytes_original import assert_same, original, pure_backend
from support.children import TORCH, python

WRAPPED = "__bnb_optimizer_quant_state__"
FAMILIES = {
    "Adam": {},
    "AdamW": {},
    "AdEMAMix": {"t_alpha": 3, "t_beta3": 4},
    "LAMB": {"max_unorm": 0.3},
    "SGD": {"momentum": 0.9},
    "LARS": {"momentum": 0.9},
    "Lion": {},
    "RMSprop": {},
    "Adagrad": {},
}


@pytest.fixture(autouse=True, scope="module")
def _pure():
    with pure_backend():
        yield


def noise(seed, shape=(17, 259)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make(package, family, bits, **more):
    weight = torch.nn.Parameter(noise(0))
    options = {"lr": 0.01, "weight_decay": 0.1, **FAMILIES[family], **more}
    if bits == 8 and family in ("LAMB", "LARS"):
        options["max_unorm"] = 0.0  # The original ignores it there.
    return weight, getattr(package.optim, family)([weight], optim_bits=bits, **options)


def run(weight, optimizer, seeds):
    for seed in seeds:
        weight.grad = noise(seed, weight.shape).to(weight.dtype)
        optimizer.step()


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_close(ours, theirs):
    # The two order their float32 operations differently: a few ulps of values near 1.
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def test_every_class_has_the_original_arguments():
    names = {name for name, value in vars(original.optim).items() if inspect.isclass(value)}
    assert names - set(bnb.optim.__all__) == {"PytorchLARS"}
    classes = [(getattr(bnb.optim, n), getattr(original.optim, n)) for n in bnb.optim.__all__]
    classes += [(getattr(bnb.nn, n), getattr(original.nn, n)) for n in bnb.nn.__all__]
    for pair in classes:
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(c).parameters.values()] for c in pair
        )
        paged = pair[1].__name__.startswith("Paged")
        assert ours == theirs or (paged and ours == [*theirs, ("is_paged", False)]), pair


@pytest.mark.parametrize("family", FAMILIES)
def test_names_fix_the_width(family):
    for suffix, dtype in ("", torch.float32), ("8bit", torch.uint8), ("32bit", torch.float32):
        large, small = (torch.nn.Parameter(torch.ones(size)) for size in (4096, 4095))
        optimizer = getattr(bnb.optim, family + suffix)([large, small], 0.1, **FAMILIES[family])
        (large.sum() + small.sum()).backward()
        optimizer.step()
        assert optimizer.state[large]["state1"].dtype == dtype
        assert optimizer.state[small]["state1"].dtype == torch.float32


@pytest.mark.parametrize("family", FAMILIES)
def test_32_bit_rules(family):
    pairs = make(bnb, family, 32), make(original, family, 32)
    for pair in pairs:
        run(*pair, range(1, 7))
    assert_close(pairs[0][0], pairs[1][0])
    assert pairs[0][1].state_dict()["param_groups"] == pairs[1][1].state_dict()["param_groups"]


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoints_both_ways(family, bits):
    for writer, reader in (bnb, original), (original, bnb):
        first, second = make(writer, family, bits), make(reader, family, bits, lr=0.5)
        run(*first, [1, 2])
        second[0].data.copy_(first[0])
        second[1].load_state_dict(through_a_file(first[1]))
        run(*first, [3])
        run(*second, [3])
        assert_close(first[0], second[0])
        one, other = (pair[1].state_dict()["state"][0] for pair in (first, second))
        assert one["step"] == other["step"] == 3
        assert one[WRAPPED].keys() == other[WRAPPED].keys()
        for key in one[WRAPPED].keys() - {"unorm_vec"}:
            a, b = one[WRAPPED][key], other[WRAPPED][key]
            if a.dtype == torch.uint8:
                # Those few ulps now and then cross a threshold.
                assert (a.int() - b.int()).abs().max() <= 1
                assert (a != b).sum() <= 4
            else:
                assert_close(a, b)


def test_a_resumed_or_copied_run_has_the_same_bits():
    weight = torch.nn.Parameter(noise(0).bfloat16())
    optimizer = bnb.optim.AdEMAMix8bit([weight], lr=0.1)
    run(weight, optimizer, [1, 2])
    copied, resumed = copy.deepcopy((weight, optimizer)), copy.deepcopy(weight)
    loader = bnb.optim.AdEMAMix8bit([resumed])
    loader.load_state_dict(optimizer.state_dict())
    for pair in (weight, optimizer), copied, (resumed, loader):
        run(*pair, [3, 4])
    assert_same(copied[0], weight)
    assert_same(resumed, weight)


def test_16_bit_weights_resume_with_the_rounding_that_they_had():
    def resumed(saved):
        weight = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
        optimizer = bnb.optim.Adam8bit([weight], lr=1e-4)
        if saved:
            optimizer.load_state_dict(saved)
        run(weight, optimizer, [1])
        return bool((weight != 1).any()), through_a_file(optimizer)

    moved, saved = resumed(None)
    assert moved
    assert resumed(saved)[0]
    del saved["param_groups"][0]["weight_rounding"]  # As bitsandbytes and earlier releases save it.
    moved, saved = resumed(saved)
    assert not moved
    assert not resumed(saved)[0]
    del saved["param_groups"][0]["weight_rounding"]
    assert not resumed(saved | {"state": {}})[0]  # Saved before its first step.


def test_a_weight_without_gradient_stays():
    weight = torch.nn.Parameter(torch.ones(4096))
    optimizer = bnb.optim.Adam8bit([weight])
    weight.grad = torch.ones(4096)
    weight.grad[5] = 0
    for _ in range(100):
        optimizer.step()
    assert weight[5] == 1
    assert weight[4] < 0.91


@pytest.mark.parametrize(
    ("family", "options", "peer"),
    [
        ("SGD", {"nesterov": True}, lambda w: torch.optim.SGD(w, 0.01, 0.9, 0, 0.1, True)),
        ("SGD", {"dampening": 0.5}, lambda w: torch.optim.SGD(w, 0.01, 0.9, 0.5, 0.1)),
        (
            "LAMB",
            {"adam_w_mode": False, "max_unorm": 0},
            lambda w: torch.optim.Adam(w, 0.01, weight_decay=0.1),
        ),
    ],
)
def test_options_that_the_original_ignores(family, options, peer):
    ours, weight = make(bnb, family, 32, **options), torch.nn.Parameter(noise(0))
    run(*ours, [1, 2, 3])
    run(weight, peer([weight]), [1, 2, 3])
    assert_close(ours[0], weight)


def test_8_bit_state_obeys_max_unorm():
    wide, weight = make(original, "LARS", 32), torch.nn.Parameter(noise(0))
    run(*wide, [1])
    run(weight, bnb.optim.LARS8bit([weight], 0.01, 0.9, weight_decay=0.1), [1])
    assert_close(weight, wide[0])


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("Adam", "amsgrad", True),
        ("Adam32bit", "optim_bits", 8),
        ("Adam", "optim_bits", 4),
        ("Adam", "betas", (0.9, 1.0)),
        ("Lion", "lr", -1),
        ("LAMB8bit", "bias_correction", False),
        ("RMSprop", "momentum", 0.9),
        ("RMSprop", "centered", True),
        ("Adagrad8bit", "lr_decay", 0.1),
        ("SGD8bit", "momentum", 0),
    ],
)
def test_refused_by_name(name, option, value):
    with pytest.raises((ValueError, NotImplementedError), match=option):
        getattr(bnb.optim, name)([torch.nn.Parameter(torch.ones(1))], **{"lr": 1, option: value})


def test_a_refusal_changes_nothing():
    weight, optimizer = make(bnb, "Adam", 8)
    run(weight, optimizer, [1])
    before, saved = weight.clone(), through_a_file(optimizer)
    saved["param_groups"][0]["lr"] = 7
    saved["state"][0][WRAPPED]["absmax2"] = torch.ones(3)
    with pytest.raises(ValueError, match="absmax2 of the state of parameter 0"):
        optimizer.load_state_dict(saved)
    wide = torch.nn.Parameter(torch.ones(3).double())
    with pytest.raises(NotImplementedError, match="momentum"):
        optimizer.add_param_group({"params": [wide], "momentum": 0.5})
    optimizer.add_param_group({"params": [wide]})
    wide.grad = torch.ones(3).double()
    with pytest.raises(TypeError, match="float64"):
        optimizer.step()
    assert_same(weight, before)
    assert (optimizer.state[weight]["step"], optimizer.param_groups[0]["lr"]) == (1, 0.01)


def test_overrides_reach_their_parameters_alone():
    manager = bnb.optim.GlobalOptimManager.get_instance()
    embedding = copy.deepcopy(bnb.nn.StableEmbedding(64, 64))
    plain, still, other = (torch.nn.Parameter(noise(0)) for _ in range(3))
    manager.register_parameters([plain, still])
    manager.override_config(still, key_value_dict={"lr": 0.0, "optim_bits": 32})
    for weights, dtypes in [
        ([embedding.weight, plain, still], [torch.float32, torch.uint8, torch.float32]),
        ([other], [torch.uint8]),
    ]:
        optimizer = bnb.optim.Adam8bit(weights)
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()
        assert [optimizer.state[weight]["state1"].dtype for weight in weights] == dtypes
    assert_same(still, noise(0))
    assert not torch.equal(plain, still)
    with pytest.raises(ValueError, match="percentile_clipping"):
        manager.override_config(plain, "percentile_clipping", 5)


@pytest.mark.parametrize("name", ["Embedding", "StableEmbedding"])
def test_embeddings(name):
    layers = []
    for package in bnb, original:
        torch.manual_seed(0)
        layers.append(getattr(package.nn, name)(10, 8, padding_idx=2))
    assert list(layers[0].state_dict()) == list(layers[1].state_dict())
    assert_same(layers[0](torch.arange(10)), layers[1](torch.arange(10)))


def test_a_stable_embedding_normalizes_in_float32():
    layer = bnb.nn.StableEmbedding(10, 8, dtype=torch.bfloat16)
    expected = torch.nn.functional.layer_norm(layer.weight.float(), [8]).bfloat16()
    assert_same(layer(torch.arange(10)), expected)


TRAIN = """
import importlib.metadata, roundel.compat, torch
roundel.compat.install()

def version(name, version=importlib.metadata.version):  # As if the original were not installed.
    if name == "bitsandbytes":
        raise importlib.metadata.PackageNotFoundError(name)
    return version(name)

importlib.metadata.version = version
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

def train(resume):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2))
    arguments = TrainingArguments(
        "out", optim="adamw_bnb_8bit", max_steps=4, save_steps=2, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train(resume)
    return model.transformer, trainer.optimizer.optimizer

(model, optimizer), (resumed, _) = train(None), train("out/checkpoint-2")
assert type(optimizer).__module__.startswith("roundel.")
assert optimizer.state[model.h[0].mlp.c_fc.weight]["state1"].dtype == torch.uint8
assert optimizer.state[model.wte.weight]["state1"].dtype == torch.float32
assert all(map(torch.equal, model.parameters(), resumed.parameters()))
"""


def test_the_trainer_of_transformers(tmp_path):
    python("-c", TRAIN, after=TORCH, cwd=tmp_path)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_steps_twice_on_one_state():
    ours, theirs = (torch.nn.Parameter(noise(0)) for _ in range(2))
    twice, once = bnb.optim.Adam8bit([ours, ours]), bnb.optim.Adam8bit([theirs])
    for seed in 1, 2:
        ours.grad = theirs.grad = noise(seed)
        for optimizer in twice, once, once:
            optimizer.step()
    assert twice.state[ours]["step"] == 4
    assert torch.equal(ours, theirs)


def test_a_compiled_step_runs_outside_the_graph():
    (ours, compiled), (theirs, plain) = (make(bnb, "Adam", 8) for _ in range(2))
    ours.grad = theirs.grad = noise(1)
    graphs = []
    torch.compile(compiled.step, backend=lambda graph, _: graphs.append(graph) or graph)()
    plain.step()
    assert not graphs
    assert torch.equal(ours, theirs)

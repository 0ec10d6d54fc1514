"""The defaults of the plan, and that quantize_model, lower and the command all follow it."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import roundel
from roundel.cli import main
from roundel.torch import lower, plan_model, quantize_model
from support.architectures import ARCHITECTURES


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chosen(plan):
    """By the layer's own name, or the parameter's."""
    return {
        name.removesuffix(".weight").rpartition(".")[2]: choice.scheme and str(choice.scheme)
        for name, choice in plan.items()
    }


def stored(path):
    return {n: str(t.scheme) for n, t in roundel.load(path).items() if hasattr(t, "scheme")}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mixtral", {"embed_tokens": "q8_0", "lm_head": "q8_0", "q_proj": "nf4", "gate": None}),
        ("mixtral", {"gate_up_proj": "nf4", "down_proj": "nf4", "norm": None}),
        ("gpt2", {"wte": "int16:group=row", "wpe": None, "c_attn": "nf4"}),
        ("t5", {"shared": "q8_0", "q": "nf4", "wo": None, "relative_attention_bias": None}),
        ("vit", {"classifier": None, "projection": "q8_0", "cls_token": None}),
        ("mamba", {"conv1d": None, "A_log": None, "in_proj": "nf4"}),
    ],
)
def test_defaults_under_four_bits(name, expected):
    found = chosen(plan_model(ARCHITECTURES[name].build(), "nf4"))
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("weights", "layer", "scheme"),
    [
        ({"lm_head": "nf4"}, "lm_head", "nf4"),
        ({"*embed*": "nf4"}, "embed_tokens", "nf4"),
        ({"*.gate": "nf4"}, "gate", "nf4"),
        ({"*.weight": "nf4"}, "lm_head", "q8_0"),
        ({"model.*": "nf4"}, "embed_tokens", "q8_0"),
        ({"*.mlp.*": "nf4"}, "gate", None),
        ({"*mlp*": "nf4"}, "gate", None),
        ({"*.experts": "nf4"}, "down_proj", "nf4"),
        ("e4m3", "lm_head", "e4m3"),
        ("int4", "q_proj", "int4:group=32,scale_format=(fp16)"),
        ("uint4:scale_format=(bf16)", "q_proj", "uint4:group=32,scale_format=(bf16)"),
        ("int8", "q_proj", "int8:group=row"),
        ("int8:group=tensor", "q_proj", "int8"),
    ],
    ids=str,
)
def test_only_a_layers_own_name_overrides_a_default(weights, layer, scheme):
    assert chosen(plan_model(ARCHITECTURES["mixtral"].build(), weights))[layer] == scheme


@pytest.mark.parametrize(
    ("name", "weight", "summed"),
    [
        ("gpt2", "c_fc.weight", (0,)),
        ("mixtral", "down_proj", (2,)),
        ("gpt_oss", "down_proj", (1,)),
        ("vit", "projection.weight", (1, 2, 3)),
    ],
)
def test_groups_run_along_the_sum(name, weight, summed):
    plan = plan_model(ARCHITECTURES[name].build(), "nf4")
    assert {c.member.fold.summed for n, c in plan.items() if n.endswith(weight)} == {summed}


def test_the_plan_is_what_happens_and_can_be_printed():
    model = ARCHITECTURES["mixtral"].build()
    plan = plan_model(copy.deepcopy(model).to("meta"), "nf4", skip="*.o_proj")
    size = lambda: sum(parameter.nbytes for parameter in model.parameters())  # noqa: E731
    assert plan.bytes_before == size()
    quantize_model(model, "nf4", skip="*.o_proj")
    assert plan.bytes_after == size()
    for name, parameter in model.named_parameters():
        assert getattr(parameter, "scheme", None) == plan[name].scheme
    lines = {line.split()[0]: " ".join(line.split()[2:]) for line in str(plan).splitlines()}
    assert lines["model.layers.0.mlp.gate.weight"].endswith("router")
    assert lines["model.layers.0.self_attn.o_proj.weight"].endswith("matches '*.o_proj'")
    assert lines["lm_head.weight"].startswith("q8_0 axis 1")


def test_the_gate_of_a_gated_mlp_is_no_router():
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"gate": nn.Linear(32, 64)})})
    assert chosen(plan_model(model, "nf4"))["gate"] == "nf4"


def test_no_tensor_grows():
    model = nn.Sequential(nn.Linear(1, 64), nn.Linear(64, 64)).half()
    plan = plan_model(model, "int8")
    assert (plan["0.weight"].scheme, plan["0.weight"].reason) == (None, "larger in int8:group=row")
    assert plan["1.weight"].scheme is not None


@pytest.mark.parametrize(
    ("scheme", "factor", "message"),
    [
        ("e2m1", 0.02, "turn 4,096 of its 4,096 values into zeros"),
        ("q8_0", 1e-12, "into zeros"),
        ("e5m2", 1e9, "finite values into NaN or infinity"),
    ],
)
def test_a_scheme_that_would_ruin_a_weight_is_refused(scheme, factor, message, rng, capsys):
    layer = nn.Linear(64, 64)
    layer.weight.data = torch.from_numpy(rng.standard_normal((64, 64), np.float32) * factor)
    with pytest.raises(ValueError, match=message):
        quantize_model(layer, scheme)
    roundel.save("in.safetensors", {"fc.weight": layer.weight})
    assert main(["quantize", "in.safetensors", "-s", scheme, "-o", "out.safetensors"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out.safetensors").exists()


def test_a_weight_of_zeros_is_no_fault():
    layer = nn.Linear(64, 4)
    layer.weight.data.zero_()
    assert not quantize_model(layer, "nf4").weight.any()


def test_what_lower_rounded_by_name_is_packed_so():
    model = ARCHITECTURES["llama"].build()
    lower(lower(model, weights="nf4"), names="lm_head", weights="nf4")
    simulated = ARCHITECTURES["llama"].run(model)
    assert str(quantize_model(model, "nf4").lm_head.scheme) == "nf4"
    assert not [module for module in model.modules() if "forward" in vars(module)]
    # The same weights, summed in another order.
    torch.testing.assert_close(ARCHITECTURES["llama"].run(model), simulated, rtol=1e-4, atol=1e-4)


def test_without_a_config_only_known_weights_are_taken(run, rng):
    def matrix(*shape):
        return rng.standard_normal(shape or (32, 64), np.float32)

    names = "fc.weight", "tok_embeddings.weight", "lm_head.weight", "mlp.gate.weight", "pos_embed"
    tensors = {name: matrix() for name in (*names, "attn.lora_A.weight", "layer_norm.weight")}
    tensors |= {"attn.mask": np.triu(np.full((16, 16), -np.inf, np.float32), 1)}
    tensors |= {"pixel_mean": matrix(1, 3, 1, 1), "conv.weight": matrix(16, 64, 1, 1)}
    roundel.save("in.safetensors", tensors)
    said = run("quantize in.safetensors -s mxfp4 -o out.safetensors")
    assert stored("out.safetensors") == {
        "conv.weight": "mxfp4",
        "fc.weight": "mxfp4",
        "lm_head.weight": "q8_0",
        "tok_embeddings.weight": "q8_0",
    }
    assert "3 tensors" in next(line for line in said.splitlines() if "not known to be" in line)
    assert "router (mlp.gate.weight)" in said
    assert said.splitlines()[-1] == "Wrote out.safetensors: 39.8 kB of tensors, from 62.5 kB."
    run("dequantize out.safetensors -o back.safetensors")
    back = roundel.load("back.safetensors")
    kernel = roundel.round(tensors["conv.weight"][..., 0, 0], "mxfp4")[..., None, None]
    assert np.array_equal(back["conv.weight"], kernel)
    assert np.array_equal(back["attn.mask"], tensors["attn.mask"])


def test_a_mask_that_is_asked_for_is_refused(capsys):
    roundel.save("in.safetensors", {"mask": np.triu(np.full((4, 32), -np.inf, np.float32), 1)})
    assert main(["quantize", "in.safetensors", "-s", "q8_0", "-o", "out.safetensors"]) == 1
    assert "10 of its finite values into NaN" in capsys.readouterr().err


def test_the_command_prints_the_plan_and_takes_either_name(run, capsys):
    ARCHITECTURES["vit"].build().save_pretrained("float")
    capsys.readouterr()
    for pattern in ("*query*", "*.q_proj"):
        printed = run(f"quantize float -s nf4 --exclude '{pattern}' --plan")
        rows = [line for line in printed.splitlines() if "query.weight" in line]
        assert rows
        assert all(row.endswith(f"matches {pattern!r}") for row in rows)
    assert [path.name for path in Path().iterdir()] == ["float"]


def test_a_model_that_brings_its_own_code_is_planned_by_names(run, capsys):
    ARCHITECTURES["llama"].build().save_pretrained("float")
    config = json.loads(Path("float/config.json").read_text())
    Path("float/config.json").write_text(json.dumps(config | {"model_type": "theirs"}))
    capsys.readouterr()
    assert "told by their names, since transformers has no" in run("quantize float -s nf4 -o out")
    assert set(stored("out").values()) == {"nf4", "q8_0"}


def test_a_config_that_does_not_fit_is_named(capsys):
    ARCHITECTURES["llama"].build().save_pretrained("float")
    config = transformers.AutoConfig.from_pretrained("float")
    config.intermediate_size += 32
    config.save_pretrained("float")
    assert main(["quantize", "float", "-s", "nf4", "-o", "out"]) == 1
    assert "but the model of its config.json needs" in capsys.readouterr().err


@pytest.mark.parametrize(("norm", "scheme"), [(nn.BatchNorm2d, "q8_0"), (nn.InstanceNorm2d, "nf4")])
def test_stored_statistics_keep_convolutions_at_eight_bits(norm, scheme):
    model = nn.Sequential(nn.Conv2d(32, 32, 2), norm(32))
    assert plan_model(model, "nf4")["0.weight"].scheme == roundel.Scheme(scheme)
    torch.save(model.state_dict(), "model.pt")
    assert main(["quantize", "model.pt", "-s", "nf4", "-o", "out.safetensors"]) == 0
    assert roundel.load("out.safetensors")["0.weight"].scheme == roundel.Scheme(scheme)

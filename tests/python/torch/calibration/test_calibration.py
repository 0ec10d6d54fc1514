"""`quantize_model(calibration=)`, judged by the error of whole models on inputs it did not see."""

import copy

import pytest
import torch
import transformers
from torch import nn

import roundel
from roundel.torch import QuantizedTensor, quantize_model
from roundel.torch._calibration import rows, text
from roundel.torch._calibration.moments import Inputs
from support import gguf_models

pytestmark = pytest.mark.usefixtures("one_seeded_thread")


def correlated(count, width=64):
    mixing = torch.randn(6, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 6) @ mixing + 0.1 * torch.randn(count, width)


def network():
    return nn.Sequential(nn.Linear(64, 160), nn.ReLU(), nn.Linear(160, 64), nn.Linear(64, 32))


@torch.no_grad()
def gain(model, scheme, calibration, call):
    """The squared error with calibration, over that without."""
    plain, calibrated = (
        quantize_model(copy.deepcopy(model), scheme, calibration=each)
        for each in (None, calibration)
    )
    errors = [(call(each) - call(model)).square().sum() for each in (calibrated, plain)]
    return float(errors[0] / errors[1])


@pytest.mark.parametrize("scheme", ["q4_0", "nf4", "int3:group=row", "nvfp4", "int8"])
def test_it_lowers_the_error_on_other_inputs(scheme):
    batches = [(correlated(count), torch.zeros(count)) for count in (1000, 2500, 7)]
    unseen = correlated(256)
    assert gain(network(), scheme, iter(batches), lambda m: m(unseen)) < 0.4


def test_a_later_layer_makes_up_for_an_earlier_one():
    model, unseen = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), correlated(256)
    data = correlated(8192)
    coarse = {"0": "int2:group=row"}
    alone, followed = (
        quantize_model(copy.deepcopy(model), schemes, calibration=data)
        for schemes in (coarse, coarse | {"1": "int7:group=row"})
    )
    errors = [(each(unseen) - model(unseen)).square().sum() for each in (followed, alone)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(8, 5, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), bias=False),
        nn.Conv2d(8, 5, 3, padding="same", padding_mode="reflect", bias=False),
        nn.Conv1d(8, 5, 4, stride=3, padding=2, padding_mode="circular", bias=False),
    ],
)
def test_a_convolution_s_rows_are_its_patches(layer):
    layer.weight.data = torch.randint(-4, 5, layer.weight.shape).float()  # So sums are exact.
    x = torch.randint(-4, 5, (2, 8, 9, 7)[: layer.weight.ndim]).float()
    found = rows.of_layer(layer, x, None, 1) @ layer.weight.flatten(1).T
    assert torch.equal(found, layer(x).movedim(1, -1).reshape(-1, 5))


def test_the_sums_are_those_of_the_inputs_with_loud_tokens_turned_down():
    x, z = correlated(2100, 600), torch.randn(2100, 9)
    x[5] *= 1000
    inputs = Inputs(x.split(700))
    norms = x.norm(dim=1, keepdim=True)
    weights = 1 / norms.clamp(min=norms.median())
    pairs = (inputs.hessian(), x), (inputs.times(z.split(700), 9), z)
    for found, left in pairs:
        wanted = (left * weights).T @ (x * weights)
        assert (found - wanted).norm() < 0.03 * wanted.norm()  # The operands are int8.


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return torch.cat([self.layer(x), self.layer(x.flip(1))])


class Inferring(nn.Sequential):
    @torch.inference_mode()
    def forward(self, x):
        return super().forward(x)


def test_a_layer_that_runs_twice_is_fitted_to_both_inputs():
    unseen = correlated(256)
    assert gain(Twice(), "q4_0", correlated(2048), lambda m: m(unseen)[256:]) < 0.4


def test_float64_inference_mode_and_weight_norm():
    data, unseen = correlated(2048), correlated(256)
    assert gain(network().double(), "q4_0", data.double(), lambda m: m(unseen.double())) < 0.4
    assert gain(Inferring(*network()), "q4_0", data.split(512), lambda m: m(unseen)) < 0.4
    assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()
    with pytest.warns(FutureWarning, match="weight_norm"):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(64, 64)), nn.Linear(64, 64))
    assert isinstance(quantize_model(model, "q4_0", calibration=data)[1].weight, QuantizedTensor)


def language_model(kind, **settings):
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, bos_token_id=1, eos_token_id=2, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.get_input_embeddings().weight.data = correlated(128) / 8
    return model


_GATED = {"intermediate_size": 96, "num_key_value_heads": 1}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, **_GATED}


@pytest.mark.parametrize(
    ("kind", "settings", "dtype"),
    [
        ("llama", _GATED | {"tie_word_embeddings": True}, torch.float32),
        ("llama", _GATED, torch.bfloat16),
        ("gpt2", {}, torch.float32),
        ("mixtral", _EXPERTS, torch.float32),
        ("gpt_oss", _EXPERTS | {"head_dim": 32}, torch.float32),
    ],
)
def test_language_models(kind, settings, dtype):
    model, ids = language_model(kind, **settings).to(dtype), torch.randint(128, (34, 32))
    batches = [{"input_ids": each, "labels": each} for each in ids[2:].split(16)]
    assert gain(model, "int3", batches, lambda m: m(ids[:2]).logits.float()) < 0.6


def test_padding_does_not_count():
    model, ids = language_model("llama", **_GATED), torch.randint(128, (8, 32))
    mask = (torch.arange(32) < torch.arange(24, 32)[:, None]).long()
    results = [
        quantize_model(
            copy.deepcopy(model),
            "q4_0",
            calibration={"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask},
        )
        for pad in (0, 77)
    ]
    as_pair = quantize_model(copy.deepcopy(model), "q4_0", calibration=[(ids, mask)])
    as_lists = {"input_ids": ids.tolist(), "attention_mask": mask.tolist()}
    results += as_pair, quantize_model(copy.deepcopy(model), "q4_0", calibration=as_lists)
    assert all(torch.equal(each(ids).logits, results[0](ids).logits) for each in results[1:])


def test_an_encoder_decoder_gets_its_labels():
    sizes = {"vocab_size": 128, "d_model": 64, "d_ff": 64, "d_kv": 32, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    model, ids = (
        transformers.T5ForConditionalGeneration(config).eval(),
        torch.randint(128, (16, 32)),
    )
    batch = {"input_ids": ids, "labels": ids[:, :20].contiguous()}
    assert gain(model, "int3", batch, lambda m: m(**batch).logits) < 1


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_model_writes_its_own_text_from_a_seed(tmp_path, monkeypatch, has_tokenizer):
    monkeypatch.setattr(text, "CALIBRATION_TOKENS", 256)
    model = gguf_models.save(tmp_path, "smollm", max_position_embeddings=32)
    model.name_or_path = str(tmp_path) if has_tokenizer else ""
    codes = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        packed = quantize_model(copy.deepcopy(model), "q4_0", calibration=True)
        codes.append(packed.model.layers[1].mlp.down_proj.weight.quantized)
    assert codes[0] == codes[1] != codes[2]
    assert packed.config.use_cache
    packed.save_pretrained(tmp_path / "packed")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    assert loaded.model.layers[1].mlp.down_proj.weight.quantized == codes[2]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle, self.dead = (nn.Linear(64, 32) for _ in range(3))
        self.cell = nn.GRUCell(32, 32)

    def forward(self, x):
        return self.cell(self.used(x.relu_()) + self.dead(0 * x))


def test_what_falls_back_is_named():
    with pytest.warns(UserWarning, match="only a search") as caught:
        model = quantize_model(Branches(), "q4_0", calibration=[correlated(9)])
    assert sorted(str(each.message).partition("scales (")[2] for each in caught) == [
        "inputs that cannot be watched): cell.weight_ih, cell.weight_hh",
        "never called): idle.weight",
        "no tokens): dead.weight",
        "too few tokens): used.weight",
    ]
    assert all(isinstance(p, QuantizedTensor) for p in model.parameters() if p.ndim == 2)


def test_an_expert_that_saw_no_token_is_named():
    model = language_model("gpt_oss", head_dim=32, **_EXPERTS)
    model.model.layers[0].mlp.router.bias.data[3] = -1e4
    experts = model.model.layers[0].mlp.experts
    unseen = experts.down_proj[3].T.detach().clone()
    with pytest.warns(UserWarning, match=r"no tokens\): .*0.mlp.experts.gate_up_proj\[3\]"):
        quantize_model(model, "q4_0", calibration=torch.randint(128, (32, 32)))
    wanted = roundel.quantize(unseen, "q4_0", importance=torch.ones(96)).dequantize()
    assert torch.equal(experts.down_proj[3].T.dequantize(), wanted)


def test_a_singular_hessian_falls_back(monkeypatch):
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda x: (x, 1))
    with pytest.warns(
        UserWarning, match="3 weights got only a search for scales .a singular Hessian"
    ):
        quantize_model(network(), "q4_0", calibration=correlated(256))


@pytest.mark.parametrize(
    ("scheme", "calibration", "message"),
    [
        ("q4_0", [], "calibration is empty"),
        ("q4_0", "some text", "must be batches"),
        ("q4_0", ["some text"], "must be a tensor, a tuple"),
        ("q4_0", True, "give Sequential batches"),
        ("q4_0", torch.full((70, 64), torch.nan), "layer '0': its inputs are not finite"),
        ("int4:rounding=up", torch.ones(70, 64), "does not round to nearest"),
        ("q4_0", [torch.ones(70, 64), torch.ones(70, 5)], "64"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(scheme, calibration, message):
    model = network().train()
    before = list(model.parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        quantize_model(model, scheme, calibration=calibration)
    assert all(a is b and a.requires_grad for a, b in zip(before, model.parameters(), strict=True))
    assert model.training
    assert not any(layer._forward_pre_hooks for layer in model)

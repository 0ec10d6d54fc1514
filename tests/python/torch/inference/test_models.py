"""quantize_model, save_model and load_model."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import roundel
from roundel.cli import main
from roundel.compat import bitsandbytes as bnb
from roundel.torch import QuantizedTensor, load_model, quantize_model, save_model
from support.tensors import same, sample

TOKENS = torch.tensor([[3, 0, 9, 4], [9, 1, 2, 7]])
COMMON = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 1}
POSITIONS = {"gpt2": {"wpe"}, "llama": set(), "t5": {"relative_attention_bias", "wo"}}


def language_model(kind):
    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, n_positions=8, **COMMON)
        return transformers.GPT2LMHeadModel(config).eval()
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, **COMMON)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, tie_word_embeddings=True, **sizes, **COMMON
    )
    return transformers.LlamaForCausalLM(config).eval()


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **extra).logits


def assert_close(actual, expected):
    """Equal weights summed in another order: a few float32 roundings through one block."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def schemes(model):
    return {
        name: str(each.scheme) for name, each in model.named_modules() if hasattr(each, "scheme")
    }


def float_matrices(model):
    floats = ((n, p) for n, p in model.named_parameters() if not isinstance(p, QuantizedTensor))
    return {name.split(".")[-2] for name, parameter in floats if parameter.ndim > 1}


def with_dequantized_weights(plain, packed):
    for name, weight in packed.named_parameters():
        if isinstance(weight, QuantizedTensor):
            values = weight.quantized.dequantize()
            is_conv1d = type(plain.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            plain.get_parameter(name).data = values.T if is_conv1d else values
    return plain


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 32)
        self.body = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
        self.head = nn.Linear(32, 10)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(32), persistent=False)

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens) + self.offset))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_model_computes_with_its_rounded_weights_and_stays_tied(kind):
    model = language_model(kind)
    plain = copy.deepcopy(model)
    assert quantize_model(model, "int4:group=row") is model
    assert float_matrices(model) == POSITIONS[kind]
    model.tie_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_close(logits(model), logits(with_dequantized_weights(plain, model)))


def test_the_first_pattern_to_match_any_tied_name_wins():
    rules = {"body.0": None, "head": "q8_0", "*": "nf4"}
    assert schemes(quantize_model(Small(), rules)) == {
        "embed": "q8_0",
        "body.2": "nf4",
        "head": "q8_0",
    }
    assert list(schemes(quantize_model(Small(), "nf4", skip="head"))) == ["body.0", "body.2"]
    assert list(schemes(quantize_model(Small(), {"*.2": "nf4"}))) == ["body.2"]


@pytest.mark.parametrize("weights", ["int8:group=row", {"lm_head": "int8:group=row"}], ids=str)
def test_packed_embeddings_are_floats_once_resized(weights):
    model = quantize_model(language_model("llama"), weights)
    before = logits(model)
    model.resize_token_embeddings(before.shape[-1] + 8, mean_resizing=False)
    assert type(model.lm_head.weight) is nn.Parameter
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert logits(model).shape[-1] == before.shape[-1] + 8
    assert_close(logits(model)[..., :-8], before)


def test_float_embeddings_of_a_packed_model_can_be_resized():
    model = quantize_model(language_model("llama"), "int8:group=row", skip=["lm_head", "*embed*"])
    tokens = logits(model).shape[-1] + 8
    model.resize_token_embeddings(tokens, mean_resizing=False)
    assert logits(model).shape[-1] == tokens


def test_a_lone_layer_keeps_its_hooks_and_its_bias():
    layer, calls = nn.Linear(32, 4), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    bias = layer.bias
    quantize_model(layer, "q8_0")(sample(32))
    assert (schemes(layer), calls) == ({"": "q8_0"}, [1])
    assert layer.bias is bias


@pytest.mark.parametrize(
    ("arguments", "skip", "error", "message"),
    [
        (({"body": "nf4"},), (), ValueError, r"try '\*body\*'"),
        (("nf4",), ["tail"], ValueError, "'tail' matches no layer"),
        (("nf4",), "*", ValueError, "leave no layer"),
        (({1: "nf4"},), (), TypeError, "pattern must be a str"),
        ((None,), (), TypeError, "weights must be a scheme"),
        (("nf4", "int8:rounding=stochastic"), (), ValueError, "stochastically"),
        (("int8:scale=0.1",), (), ValueError, "layer 'body.2'"),
    ],
)
def test_a_refusal_changes_nothing(arguments, skip, error, message):
    model = Small()
    model.body[2].weight.data[0, 0] = torch.nan
    with pytest.raises(error, match=message):
        quantize_model(model, *arguments, skip=skip)
    assert not schemes(model)


def test_a_weight_is_packed_whoever_reads_it():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * x @ self.weight.T

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.cast, self.lent = (nn.Linear(32, 32) for _ in range(3))
            self.subclass, self.normed = Doubled(32, 32), nn.Embedding(4, 32, max_norm=1)
            self.borrowed = self.lent.weight

        def forward(self, x):
            x = self.subclass(x.to(self.cast.weight.dtype)) + self.read.weight[0]
            return x @ self.borrowed.tril()

    plain, x = Reader(), sample(3, 32)
    model = quantize_model(copy.deepcopy(plain), "nf4")
    assert float_matrices(model) == {"normed"}
    assert model.borrowed is model.lent.weight
    for name in ("read", "lent", "subclass"):
        weight = plain.get_submodule(name).weight
        weight.data = roundel.round(weight.data, "nf4")
    assert_close(model(x), plain(x))
    with pytest.raises(ValueError, match=r"'normed\.weight' is rewritten or owned by its layer"):
        quantize_model(Reader(), {"normed": "nf4"})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_leaves_its_fused_path():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    plain = nn.TransformerEncoder(layer, 1).eval()
    model = quantize_model(copy.deepcopy(plain), "q8_0")
    assert list(schemes(model)) == ["layers.0.linear1", "layers.0.linear2"]
    x, padding = sample(2, 3, 32), torch.tensor([[False] * 3, [False, False, True]])
    with_dequantized_weights(plain, model)
    with torch.no_grad():
        assert_close(*(each(x, src_key_padding_mask=padding)[~padding] for each in (model, plain)))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_saved_model_is_built_again_with_the_same_bits(kind, tmp_path, monkeypatch):
    model = quantize_model(language_model(kind), "int4:group=row", "int8:group=row").bfloat16()
    save_model(model, tmp_path / "model")
    initialised, fill = [], torch.Tensor.normal_
    monkeypatch.setattr(roundel.Quantized, "dequantize", None)
    monkeypatch.setattr(
        torch.Tensor, "normal_", lambda x, *a, **k: (initialised.append(x), fill(x, *a, **k))[1]
    )
    loaded = load_model(tmp_path / "model")
    assert all(tensor.is_meta for tensor in initialised)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert same(logits(loaded), logits(model))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_output_of_the_quantize_command_loads_and_saves_again(kind, tmp_path):
    plain = language_model(kind)
    plain.save_pretrained(tmp_path / "float")
    assert not main(["quantize", str(tmp_path / "float"), "-s", "q4_0", "-o", str(tmp_path / "q")])
    model = load_model(tmp_path / "q")
    assert float_matrices(model) == POSITIONS[kind]
    assert same(logits(model), logits(quantize_model(plain, "q4_0")))
    save_model(model, tmp_path / "q")
    assert same(logits(load_model(tmp_path / "q")), logits(model))


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
@pytest.mark.parametrize("target", ["cpu", "meta", "packed"])
def test_a_module_of_ones_own_is_filled(name, target, tmp_path):
    model = quantize_model(Small(), {"body.0": None, "*": "nf4"}, "int8")
    save_model(model, tmp_path / name)
    with torch.device("meta" if target == "meta" else "cpu"):
        other = quantize_model(Small(), "q8_0", skip="body.0") if target == "packed" else Small()
    assert load_model(tmp_path / name, other) is other
    assert other.head.weight is other.embed.weight
    assert same(other(TOKENS), model(TOKENS))


def test_weights_that_differ_in_the_file_are_untied(tmp_path):
    model = Small()
    model.head.weight = nn.Parameter(sample(10, 32))
    save_model(quantize_model(model, "nf4"), tmp_path)
    assert same(load_model(tmp_path, Small())(TOKENS), model(TOKENS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.body.append(nn.Linear(32, 32)), "no tensor 'body.3.weight'"),
        (lambda model: model.body.pop(2), "no place for its tensor 'body.2.bias'"),
        (lambda model: model.body.__setitem__(2, nn.Linear(64, 32)), r"needs \(32, 64\)"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(change, message, tmp_path):
    save_model(quantize_model(Small(), "nf4"), tmp_path)
    model = Small()
    change(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, model)
    assert not schemes(model)
    assert all(map(same, model.state_dict().values(), before.values()))


def test_refusals_of_files(tmp_path):
    path = tmp_path / "model.safetensors"
    for notes, message in [(json.dumps({"version": 2}), "version 2"), ("[1]", "damaged")]:
        safetensors.torch.save_file({"x": sample(1)}, path, {"roundel_model": notes})
        with pytest.raises(ValueError, match=message):
            load_model(path, Small())
    (tmp_path / "notes.txt").write_text("kept")
    save_model(Small(), tmp_path)
    with pytest.raises(ValueError, match=r"no config\.json"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match="meta device"):
        save_model(Small().to("meta"), tmp_path / "other")
    with pytest.raises(ValueError, match=r"cannot end \.pt"):
        save_model(Small(), tmp_path / "model.pt")
    assert sorted(each.name for each in tmp_path.iterdir()) == [path.name, "notes.txt"]


def test_dequantizing_a_saved_model_gives_one_that_transformers_loads(tmp_path):
    model = quantize_model(language_model("gpt2"), "q8_0")
    save_model(model, tmp_path / "q")
    assert not main(["dequantize", str(tmp_path / "q"), "-o", str(tmp_path / "float")])
    plain = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "float")
    assert_close(logits(plain), logits(model))


def test_dequantizing_forgets_the_activations_and_keeps_the_ties(tmp_path):
    first, floats, second = (str(tmp_path / f"{name}.safetensors") for name in "abc")
    save_model(quantize_model(Small(), "q8_0", "int8:group=32"), first)
    assert main(["dequantize", first, "-o", floats]) == 0
    assert main(["quantize", floats, "-s", "nf4", "-o", second]) == 0
    untied = Small()
    untied.head = nn.Linear(32, 10)
    model = load_model(second, untied)
    assert model.head.activations is None
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize("kind", ["Linear4bit", "Linear8bitLt"])
def test_a_layer_whose_scales_would_be_lost_is_not_saved(tmp_path, kind):
    options = {"has_fp16_weights": False} if kind == "Linear8bitLt" else {}
    model = nn.Sequential(getattr(bnb.nn, kind)(64, 8, **options).to("cpu"))
    with pytest.raises(ValueError, match="module '0' has extra state"):
        save_model(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_skip_must_hold_patterns():
    with pytest.raises(TypeError, match="skip must be a pattern or a list of them, not None"):
        quantize_model(Small(), "nf4", skip=None)

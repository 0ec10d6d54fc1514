"""from_pretrained, save_pretrained and device_map."""

import copy
import gc
import json
import pickle
import weakref
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import roundel
from roundel.cli import main
from roundel.torch import QuantizedTensor, dequantize_model, load_model, quantize_model, save_model
from roundel.torch._inference import placing
from roundel.transformers import RoundelConfig, _model_patches
from support.architectures import ARCHITECTURES
from support.children import TORCH, python
from support.sweeps import swept
from support.tensors import same

TOKENS = torch.tensor([[3, 5, 9, 4], [9, 11, 6, 7]])
Causal = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, **settings)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def unfused_logits(model):
    """With gradients every layer runs transformers' own code, as an offloaded one always does."""
    return model(TOKENS).logits.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_a_round_trip_keeps_every_bit(name, dtype):
    ARCHITECTURES[name].build().save_pretrained("float")
    asked = RoundelConfig({"*.0.*": "q8_0", "*": "q4_0"}, "int8:group=32")
    model = Causal.from_pretrained("float", quantization_config=asked, dtype=dtype)
    floats = Causal.from_pretrained("float", dtype=dtype)
    assert same(logits(model), logits(quantize_model(floats, asked.weights, asked.activations)))
    for path in ("first", "first", "second"):
        model.save_pretrained(path)
        model = Causal.from_pretrained(path)
        assert same(logits(model), logits(floats))
        assert model.config.quantization_config == asked
    first, second = (
        safetensors.torch.load_file(f"{p}/model.safetensors") for p in ("first", "second")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_each_weight_is_packed_before_the_next_is_read(monkeypatch):
    llama().save_pretrained("float")
    models, floats_held, pack = [], [], placing.pack
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "post_init", lambda m: (models.append(m), post_init(m))
    )

    def counting(*arguments):
        held = (p for p in models[0].parameters() if type(p) is nn.Parameter and not p.is_meta)
        floats_held.append(sum(p.ndim > 1 for p in held))
        return pack(*arguments)

    post_init = transformers.PreTrainedModel.post_init
    monkeypatch.setattr(placing, "pack", counting)
    Causal.from_pretrained("float", quantization_config=RoundelConfig("nf4"))
    assert floats_held == [0] * 16


def test_without_roundel_our_directories_raise():
    llama().save_pretrained("float")
    assert main(["quantize", "float", "-s", "nf4", "-o", "command"]) == 0
    (model := quantize_model(llama(), "nf4")).save_pretrained("pretrained")
    model.model.save_pretrained("part")
    save_model(model, "saved")
    script = """if True:
        import sys, transformers
        for path in sys.argv[1:]:
            try:
                transformers.AutoModel.from_pretrained(path, ignore_mismatched_sizes=True)
            except ValueError as error:
                print(error)
    """
    said = python("-c", script, "command", "pretrained", "part", "saved", after=TORCH).stdout
    assert said.count("import roundel.transformers") == 4


PLACES = {"model.norm": "cpu", "model.rotary_emb": "cpu", "model.layers.1": "cpu"}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("embedding", "head"), [("cpu", "cpu"), ("disk", "disk"), ("cpu", "disk")])
@pytest.mark.parametrize("source", ["float", "packed"])
def test_offloading_to_the_disk(source, embedding, head, tied):
    llama(tie_word_embeddings=tied).save_pretrained("float")
    asked = {"quantization_config": RoundelConfig("nf4", "int8:group=32")}
    (whole := Causal.from_pretrained("float", **asked)).save_pretrained("packed")
    places = PLACES | {"model.embed_tokens": embedding, "model.layers.0": "disk", "lm_head": head}
    options = asked if source == "float" else {}
    model = Causal.from_pretrained(source, device_map=places, offload_folder="off", **options)
    for _ in range(2):
        assert same(unfused_logits(model), unfused_logits(whole))
        assert model.model.layers[0].mlp.up_proj.weight.is_meta
    model.save_pretrained("again")
    assert same(logits(Causal.from_pretrained("again")), logits(whole))
    with pytest.raises(ValueError, match="device_map has offloaded"):
        dequantize_model(model)


def test_an_automatic_device_map_counts_packed_bytes():
    (floats := ARCHITECTURES["mixtral"].build()).save_pretrained("float")
    size = floats.get_memory_footprint()
    whole = quantize_model(floats, "nf4")
    assert whole.get_memory_footprint() < size / 4
    for room, places in (size // 2, {"cpu"}), (size // 20, {"disk"}):
        options = {"device_map": "auto", "max_memory": {"cpu": room}, "offload_folder": "off"}
        model = Causal.from_pretrained("float", quantization_config=RoundelConfig("nf4"), **options)
        assert set(getattr(model, "hf_device_map", {"": "cpu"}).values()) >= places
        assert any(p.is_meta for p in model.parameters()) == ("disk" in places)
        assert same(logits(model), logits(whole))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload"])
def test_accelerate_offloads_a_quantized_model(name, way):
    model = quantize_model(ARCHITECTURES[name].build(), "nf4")
    expected = unfused_logits(model)
    folder = ["off"] if way == "disk_offload" else []
    getattr(accelerate, way)(model, *folder, execution_device="cpu")
    assert all(parameter.is_meta for parameter in model.parameters())
    assert same(logits(model), expected)


def test_an_offloaded_float_model_is_refused_with_the_way_out():
    model = accelerate.cpu_offload(llama(), execution_device="cpu")
    with pytest.raises(ValueError, match=r"offloaded .*RoundelConfig"):
        quantize_model(model, "nf4")


def test_another_head_goes_on_a_saved_model():
    (model := quantize_model(llama(pad_token_id=0), "nf4")).save_pretrained("packed")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained("packed")
    assert type(classifier.score.weight) is nn.Parameter
    for base in classifier.model, transformers.AutoModel.from_pretrained("packed"):
        assert same(base(TOKENS)[0], model.model(TOKENS)[0])


def test_modules_that_are_kept_in_float32_stay_so():
    ARCHITECTURES["t5"].build().save_pretrained("float")
    kind = transformers.AutoModelForSeq2SeqLM
    model = kind.from_pretrained("float", quantization_config=RoundelConfig("nf4"), dtype="float16")
    model.save_pretrained("packed")
    for each in model, kind.from_pretrained("packed"), load_model("packed"):
        block = each.encoder.block[0].layer[1].DenseReluDense
        assert (type(block.wo.weight), block.wo.weight.dtype) == (nn.Parameter, torch.float32)
        assert each.shared.weight.dtype == torch.float16


def test_floats_are_loaded_as_floats_whatever_config_they_came_with():
    (model := quantize_model(llama(), "nf4")).save_pretrained("packed")
    others = {"fresh": transformers.LlamaForCausalLM(model.config).eval(), "unfrozen": model}
    model.requires_grad_(True).model.layers[0].mlp.up_proj.weight.data += 1e-3
    for path, other in others.items():
        other.save_pretrained(path)
        loaded = Causal.from_pretrained(path)
        assert all(map(torch.equal, loaded.parameters(), other.parameters()))
        assert not hasattr(loaded.config, "quantization_config")


def test_a_model_is_freed_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        model = weakref.ref(quantize_model(ARCHITECTURES["mixtral"].build(), "nf4"))
        assert model() is None
    finally:
        gc.enable()


def test_a_changed_pretrained_model_is_refused(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", lambda self, path: None)
    with pytest.raises(ImportError, match=r"has changed PreTrainedModel\.save_pretrained"):
        _model_patches.install()


def test_a_quantized_model_is_still_a_model():
    floats = llama()
    model = quantize_model(transformers.LlamaForCausalLM(floats.config).eval(), "nf4")
    assert not hasattr(floats.config, "quantization_config")
    assert model.is_quantized
    assert type(model) is transformers.LlamaForCausalLM
    assert model.num_parameters() == floats.num_parameters()
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert same(logits(other), logits(model))
        assert other.half().dtype == torch.float16 != model.dtype
    before = logits(model)
    model.dequantize().save_pretrained("float")
    assert "roundel" not in Path("float/config.json").read_text()
    # The same weights, summed in another order.
    torch.testing.assert_close(logits(Causal.from_pretrained("float")), before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("name", swept(["llama", "gpt2"], keep=["gpt2"]))
def test_it_compiles_whole_and_saves_from_inside_the_wrapper(name):
    torch.compiler.reset()
    model = quantize_model(ARCHITECTURES[name].build(), "q4_0", "int8:group=32")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert same(logits(compiled), logits(model))
    save_model(compiled, "saved")
    assert same(logits(load_model("saved")), logits(model))


@pytest.mark.parametrize("way", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_no_way_of_running_experts_decodes_them(name, way, monkeypatch):
    model = quantize_model(ARCHITECTURES[name].build(), "mxfp4")
    model.set_experts_implementation(way)
    expected = logits(dequantize_model(copy.deepcopy(model)))
    monkeypatch.setattr(QuantizedTensor, "_floats", None)
    # The same weights, summed in another order.
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # Each has its own operator.
@pytest.mark.parametrize("activations", [None, "int8:group=32"])
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")  # To a cache in transformers.
@torch.no_grad()
def test_compiled_experts_stay_packed(dtype, activations, monkeypatch):
    model = quantize_model(ARCHITECTURES["mixtral"].build().to(dtype), "q4_0", activations)
    model.set_experts_implementation("grouped_mm")
    experts = model.model.layers[0].mlp.experts
    x = torch.linspace(-1, 1, 3 * experts.hidden_dim, dtype=dtype).view(3, -1)
    inputs = x, torch.tensor([[0, 1], [1, 0], [1, 0]]), torch.full((3, 2), 0.5, dtype=dtype)
    expected = experts(*inputs)
    monkeypatch.setattr(QuantizedTensor, "_floats", None)
    assert same(torch.compile(experts, backend="aot_eager", fullgraph=True)(*inputs), expected)


def test_experts_that_were_packed_one_by_one_are_joined_packed(capsys):
    floats = ARCHITECTURES["mixtral"].build()
    floats.save_pretrained("float")
    config = Path("float/config.json").read_text()
    Path("float/config.json").write_text(json.dumps(json.loads(config) | {"architectures": None}))
    assert main(["quantize", "float", "-s", "q8_0", "-o", "packed"]) == 0
    with pytest.raises(ValueError, match=r"read the model with roundel\.torch\.load_model"):
        Causal.from_pretrained("packed")
    Path("packed/config.json").write_text(config)
    model = load_model("packed")
    assert isinstance(model.model.layers[0].mlp.experts.gate_up_proj, QuantizedTensor)
    assert same(logits(model), logits(quantize_model(floats, "q8_0")))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrappers_prefix_is_dropped(prefix):
    weight = roundel.quantize(torch.ones(8, 32), "q8_0")
    roundel.save("q.safetensors", {f"{prefix}weight": weight})
    assert load_model("q.safetensors", nn.Linear(32, 8, bias=False)).quantized == weight


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("nf5",), ValueError, "nf5"),
        ((None,), TypeError, "weights must be a scheme"),
        (("nf4", "int9x"), ValueError, "int9x"),
        (("nf4", None, ["tail"]), ValueError, "'tail' matches no layer"),
        (("nf4", "int8:rounding=stochastic"), ValueError, "stochastically"),
        (("e2m1",), ValueError, "into zeros"),
    ],
)
def test_bad_settings(arguments, error, message):
    llama().save_pretrained("float")
    with pytest.raises(error, match=message):
        Causal.from_pretrained("float", quantization_config=RoundelConfig(*arguments))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_weight_of_another_size_is_reported_or_made_anew(is_packed):
    asked = (
        {} if is_packed else {"quantization_config": {"quant_method": "roundel", "weights": "nf4"}}
    )
    (quantize_model(llama(), "nf4") if is_packed else llama()).save_pretrained("saved")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        Causal.from_pretrained("saved", vocab_size=104, **asked)
    model = Causal.from_pretrained("saved", vocab_size=104, ignore_mismatched_sizes=True, **asked)
    assert type(model.lm_head.weight) is nn.Parameter
    assert model.model.layers[0].mlp.up_proj.scheme == roundel.Scheme("nf4")
    assert logits(model).isfinite().sum() == TOKENS.numel() * 104


def test_a_speech_checkpoint_may_lack_what_only_masks_frames():
    model = ARCHITECTURES["wav2vec2"].build()
    state = {k: v for k, v in model.state_dict().items() if "masked_spec_embed" not in k}
    assert len(state) < len(model.state_dict())
    model.save_pretrained("float", state_dict=state)
    assert main(["quantize", "float", "-s", "q8_0", "-o", "packed"]) == 0
    run = ARCHITECTURES["wav2vec2"].run
    assert same(run(load_model("packed")), run(quantize_model(model, "q8_0")))


def test_a_quantized_directory_is_dequantized_before_another_scheme(capsys):
    quantize_model(llama(), "q8_0").save_pretrained("packed")
    assert main(["quantize", "packed", "-s", "nf4", "-o", "again"]) == 1
    assert "run roundel dequantize" in capsys.readouterr().err
    assert main(["dequantize", "packed", "--dtype", "bfloat16", "-o", "floats"]) == 0
    assert Causal.from_pretrained("floats").dtype == torch.bfloat16
    assert main(["quantize", "floats", "-s", "nf4", "-o", "again"]) == 0


@pytest.mark.parametrize(
    ("name", "weights", "asked", "expected"),
    [
        ("llama", "q4_0", None, "int8:group=32"),
        ("llama", "mxfp4", None, "int8:group=32"),
        ("llama", "q4_0", False, None),
        ("llama", "q4_0", "int8:group=row", "int8:group=row"),
        ("llama", "q8_0", None, None),
        ("llama", "nf4", None, None),
        ("llama", "q5_1", None, None),
        ("llama", {"*.down_proj": "q8_0", "*": "q4_0"}, None, None),
        ("gpt2", "q4_0", None, None),
    ],
)
def test_activations_are_int8_by_default_only_where_that_costs_little(
    name, weights, asked, expected
):
    ARCHITECTURES[name].build().save_pretrained("float")
    settings = RoundelConfig(weights, asked)
    model = Causal.from_pretrained("float", quantization_config=settings)
    assert settings == RoundelConfig(weights, asked)
    assert (model.config.quantization_config.activations or None) == expected
    wanted = logits(quantize_model(Causal.from_pretrained("float"), weights, expected))
    model.save_pretrained("packed")
    assert same(logits(model), wanted)
    assert same(logits(Causal.from_pretrained("packed")), wanted)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_the_command_records_activations_for_both_loaders(name):
    ARCHITECTURES[name].build().save_pretrained("float")
    command = ["quantize", "float", "-s", "q4_0", "--activations", "int8:group=32", "-o"]
    assert main([*command, "packed"]) == 0
    wanted = logits(quantize_model(Causal.from_pretrained("float"), "q4_0", "int8:group=32"))
    assert same(logits(Causal.from_pretrained("packed")), wanted)
    assert same(logits(load_model("packed")), wanted)
    assert main([*command, "other", "--layout", "compressed-tensors"]) == 2

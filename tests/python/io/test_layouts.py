"""Checkpoints in the bitsandbytes and compressed-tensors layouts, against their real readers."""

import copy
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from bitsandbytes import functional
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import roundel
import roundel.torch
from roundel.cli import main
from roundel.io.reading import open_path

TOKENS = torch.arange(24).reshape(2, 12) * 7 % 96
LAYER = "model.layers.0.mlp.down_proj"
SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
Causal = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore")  # The readers', about their own casts.


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def llama(dtype=torch.float32, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes | settings, num_attention_heads=2, initializer_range=0.1, attention_bias=True
    )
    model = transformers.LlamaForCausalLM(config).to(dtype).eval()
    model.get_submodule(LAYER).weight.data[3] = 0
    return model


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=96, n_positions=16, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def run(line):
    assert main(shlex.split(line)) == 0


def refusal(line, capsys):
    before = sorted(Path().iterdir())
    capsys.readouterr()
    assert main(shlex.split(line)) == 1
    assert sorted(Path().iterdir()) == before
    return capsys.readouterr().err


def opened(path, kind=Causal, **options):
    model, report = kind.from_pretrained(path, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def restored(path):
    run(f"dequantize {path} -o restored")
    assert "quantization_config" not in json.loads(Path("restored/config.json").read_text())
    return opened("restored")


def rounded(model, scheme):
    """The model with the weights of its body rounded in place, with no file in between."""
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = roundel.quantize(layer.weight.data, scheme).dequantize()
        elif isinstance(layer, transformers.Conv1D):
            weight = roundel.quantize(layer.weight.data.T, scheme).dequantize()
            layer.weight.data = weight.T.contiguous()
    return model


def rounded_as_fused(model, scheme):
    """Likewise, with the layers that servers join quantized as one matrix."""
    result, block = rounded(model, scheme), "model.layers.0"
    for names in [f"self_attn.{x}_proj" for x in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]:
        joined = torch.cat([model.get_submodule(f"{block}.{name}").weight.data for name in names])
        parts = roundel.quantize(joined, scheme).dequantize().chunk(len(names))
        for name, part in zip(names, parts, strict=True):
            result.get_submodule(f"{block}.{name}").weight.data = part
    return result


def assert_same_weights(found, expected, rtol=0.0):
    found = found.state_dict()
    for name, tensor in expected.state_dict().items():
        torch.testing.assert_close(found[name].to(tensor.dtype), tensor, rtol=rtol, atol=0)


def edit_settings(path, change):
    config = json.loads(Path(path, "config.json").read_text())
    change(config["quantization_config"])
    Path(path, "config.json").write_text(json.dumps(config))


# Sums run in another order, and in bfloat16 on processors that have it. LLM.int8 also rounds its
# inputs to 8 bits. Quantizing the weights to 4 bits moves these logits by more than 0.1.
BNB_DISTANCE = 0.03
ORDER_OF_SUMS = 1e-5


@pytest.mark.parametrize("build", [llama, gpt2])
@pytest.mark.parametrize(
    ("text", "scheme"),
    [("nf4", "nf4"), ("bnb_fp4:group=flat32",) * 2, ("int8", "int8:group=row")],
)
def test_transformers_loads_our_bitsandbytes(build, text, scheme):
    model = build()
    model.save_pretrained("float", max_shard_size="100KB")
    Path("float/tokenizer.json").write_text("{}")
    run(f"quantize float -s {text} --layout bitsandbytes -o ours")
    expected = rounded(model, scheme)
    assert distance(logits(opened("ours")), logits(expected)) < BNB_DISTANCE
    assert_same_weights(restored("ours"), expected)
    assert distance(logits(roundel.torch.load_model("ours")), logits(expected)) < ORDER_OF_SUMS
    assert Path("ours/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("build", [llama, gpt2])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "float32"},
        {"load_in_8bit": True},
    ],
)
def test_we_read_their_bitsandbytes(build, settings):
    build().save_pretrained("float")
    theirs = opened("float", quantization_config=transformers.BitsAndBytesConfig(**settings))
    theirs.save_pretrained("theirs", max_shard_size="8KB")  # A weight's parts lie in several.
    ours = restored("theirs")
    assert distance(logits(ours), logits(opened("theirs"))) < BNB_DISTANCE

    weights = {k: v for k, v in roundel.load("theirs").items() if isinstance(v, roundel.Quantized)}
    assert len(weights) == (7 if build is llama else 4)
    for name, weight in weights.items():
        stored = theirs.get_parameter(name)
        if "load_in_8bit" in settings:
            expected = functional.int8_vectorwise_dequant(stored.data, stored.SCB)
        else:
            expected = functional.dequantize_4bit(stored.data, stored.quant_state)
        # For int8 they multiply by 1/127 last, and we divide the scale first.
        rtol = 3e-7 if "load_in_8bit" in settings else 0
        np.testing.assert_allclose(weight.dequantize(), expected.numpy(), rtol=rtol)


# The package decodes 4-bit floats in bfloat16, and rounds nvfp4's scales to it on the way.
def tolerance(name):
    return 2**-7 if "nvfp4" in name.lower() else 0.0


@pytest.mark.parametrize(
    ("text", "scheme", "dtype", "inputs"),
    [
        ("int8", "int8:group=row", torch.float32, "int8:group=row"),
        ("int8", "int8:group=row,scale_format=(bf16)", torch.bfloat16, "int8:group=row"),
        ("int8:group=tensor", "int8", torch.float32, "int8:group=row"),
        ("e4m3", "e4m3:group=row", torch.float32, "e4m3:group=row"),
        ("e4m3:group=32x32", "e4m3:group=32x32", torch.float32, "e4m3:group=32"),
        ("int4", "int4:group=64", torch.float32, None),
        ("int4:scale=minmax", "int4:group=64,scale=minmax", torch.float32, None),
        ("uint4:group=32", "uint4:group=32", torch.float32, None),
        ("uint8", "uint8:group=row", torch.float32, None),
        ("q8_0", "q8_0", torch.float32, None),
        ("mxfp8", "mxfp8", torch.bfloat16, None),
        ("mxfp4", "mxfp4", torch.bfloat16, None),
        ("nvfp4", "nvfp4", torch.bfloat16, None),
    ],
)
def test_transformers_loads_our_compressed_tensors(text, scheme, dtype, inputs):
    model = llama(dtype, tie_word_embeddings=text.startswith("int"))
    model.save_pretrained("float", max_shard_size="100KB")
    run(f"quantize float -s {text} --layout compressed-tensors -o ours")
    expected = (rounded_as_fused if text == "nvfp4" else rounded)(model, scheme)
    theirs = opened("ours")
    # Inputs are rounded to 8 bits, or sums to bfloat16; otherwise only the order of sums differs.
    limit = 0.1 if inputs else 0.02 if dtype == torch.bfloat16 else ORDER_OF_SUMS
    assert distance(logits(theirs), logits(expected)) < limit
    assert distance(logits(roundel.torch.load_model("ours")), logits(theirs)) < limit
    assert_same_weights(theirs, expected, tolerance(text))  # It unpacks them at its first call.
    assert_same_weights(restored("ours"), expected, tolerance(text))
    assert open_path(Path("ours")).activations.get(LAYER) == (inputs and roundel.Scheme(inputs))


def calibrate(layer):
    """Give a layer the scales that the package's own formulas make of its extremes."""
    weight, arguments = layer.weight.data, layer.quantization_scheme.weights
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    tiles = weight.reshape(rows, weight.shape[0] // rows, columns, -1)
    low, high, outer = tiles.amin((1, 3)), tiles.amax((1, 3)), None
    if hasattr(layer, "weight_global_scale"):
        outer = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scale, zero_point = calculate_qparams(low, high, arguments, outer)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    layer.weight_zero_point.data = zero_point.reshape(layer.weight_scale.shape)
    for name, value in ("input_scale", 0.0625), ("input_global_scale", 128):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(value)


def compress(model, groups, path):
    config = ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    ct.apply_quantization_config(model, config, show_progress=False)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path, max_shard_size="16KB")
    compressor.update_config(path)


@pytest.mark.parametrize(
    ("groups", "inputs"),
    [
        ({"W8A8": ["Linear"]}, "int8:group=row"),
        ({"W8A16": ["Linear"]}, None),
        ({"W4A16": ["Linear"]}, None),
        ({"W4A16_ASYM": ["Linear"]}, None),
        ({"FP8": ["Linear"]}, "e4m3:scale=0.0625"),
        ({"FP8_BLOCK": ["Linear"]}, "e4m3:group=128"),
        ({"MXFP4": ["Linear"]}, "mxfp4:scale=pow2_even"),
        ({"NVFP4": ["Linear"]}, "nvfp4:scale_format=(e4m3:scale=2^-7)"),
        ({"W4A16": ["Linear"], "FP8_DYNAMIC": ["re:.*down_proj$"]}, "e4m3:group=row"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_we_read_their_compressed_tensors(groups, inputs):
    compress(llama(torch.bfloat16, hidden_size=128, intermediate_size=256), groups, "theirs")
    theirs = opened("theirs")
    # Both round inputs, from sums in bfloat16 that differ, so some land on the next code.
    limit = 0.25 if "FP4" in str(groups) else 0.1 if inputs else 0.02
    assert distance(logits(roundel.torch.load_model("theirs")), logits(theirs)) < limit
    assert_same_weights(theirs, restored("theirs"), tolerance(str(groups)))
    model = open_path(Path("theirs"))
    assert sum(entry.scheme is not None for entry in model.entries) == 7
    assert model.activations.get(LAYER) == (inputs and roundel.Scheme(inputs))


def test_a_square_conv1d_is_loaded_the_right_way_round():
    gpt2().save_pretrained("float")
    run("quantize float -s nf4 --layout bitsandbytes --include '*attn.c_proj.weight' -o ours")
    found = logits(roundel.torch.load_model("ours"))
    assert distance(found, logits(restored("ours"))) < ORDER_OF_SUMS


def mixtral():
    config = transformers.MixtralConfig(**SMALL, intermediate_size=64, num_key_value_heads=2)
    return transformers.MixtralForCausalLM(config)


def t5():
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=1, num_heads=1)
    return transformers.T5EncoderModel(config)


@pytest.mark.parametrize(
    ("build", "arguments", "count"),
    [
        (mixtral, "nf4 --layout bitsandbytes", 4),
        (mixtral, "int4 --layout compressed-tensors", 4 + 3 * 8),
        (mixtral, "int8:group=32 --layout compressed-tensors", 4 + 3 * 8),
        (t5, "nf4 --layout bitsandbytes", 5),
        (llama, "mxfp4 --layout compressed-tensors", 7),  # From float32.
    ],
)
@torch.no_grad()
def test_models_that_the_readers_treat_specially(build, arguments, count):
    torch.manual_seed(0)
    model = build()
    model.save_pretrained("float")
    run(f"quantize float -o ours -s {arguments}")
    run("dequantize ours -o restored")
    assert sum(entry.scheme is not None for entry in open_path(Path("ours")).entries) == count
    found, expected = (opened(path, type(model))(TOKENS)[0] for path in ("ours", "restored"))
    assert distance(found, expected) < BNB_DISTANCE


def test_rows_and_zero_points_that_do_not_fill_their_words():
    model = llama(hidden_size=12, intermediate_size=21)
    model.save_pretrained("float")
    run("quantize float -s int4:group=row,scale=minmax --layout compressed-tensors -o ours")
    expected, theirs = rounded(model, "int4:group=row,scale=minmax"), opened("ours")
    logits(theirs)
    assert_same_weights(theirs, expected)
    assert_same_weights(restored("ours"), expected)


@pytest.mark.parametrize("layout", ["bitsandbytes", "compressed-tensors"])
def test_excluded_layers_and_tied_heads_stay_floats(layout):
    config = transformers.BertConfig(**SMALL, intermediate_size=64)
    transformers.BertForMaskedLM(config).save_pretrained("float")
    run(f"quantize float -s int8 --layout {layout} --exclude '*.key.*' -o ours")
    model = opened("ours", transformers.AutoModelForMaskedLM)
    packed = [name for name, value in model.named_parameters() if value.dtype == torch.int8]
    kinds = sorted(name.split(".")[-2] for name in packed)
    assert kinds == ["dense"] * 4 + ["query", "value"]  # The last dense leads to the head.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-s int4 --layout bitsandbytes", "cannot hold int4: it takes nf4, bnb_fp4 and int8"),
        ("-s q8_0 --layout bitsandbytes", "cannot hold q8_0: it takes int8 with group=row"),
        ("-s nf4:group=row --layout bitsandbytes", "groups of flat32"),
        ("-s 'nf4:scale_format=(udynamic8)' --layout bitsandbytes", "fp32 scales"),
        ("-s int8:scale=minmax --layout bitsandbytes", "no zero points"),
        ("-s nf4 --layout compressed-tensors", "cannot hold nf4"),
        ("-s e5m2 --layout compressed-tensors", "cannot hold e5m2"),
        ("-s mxfp4:group=16 --layout compressed-tensors", "scales of mxfp4 or nvfp4"),
        ("-s int8:scale=0.5 --layout compressed-tensors", "computed scales"),
        ("-s int8:group=flat64 --layout compressed-tensors", "group=tensor, row or N"),
        ("-s int4:group=128 --layout compressed-tensors", "not whole groups of 128"),
        ("-s e4m3:group=64x128 --layout compressed-tensors", "not whole groups of 128"),
        ("-s nf4 --layout bitsandbytes --include '*embed*'", "weights of linear layers"),
        ("-s nf4 --layout bitsandbytes -o one.safetensors", "is a directory"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(arguments, message, capsys):
    llama().save_pretrained("float")
    assert message in refusal(f"quantize float -o ours {arguments}", capsys)


def test_sources_that_a_layout_cannot_take_are_refused(capsys):
    gpt2().save_pretrained("float")
    line = "quantize {} -s int8 --layout {} -o out"
    assert "Conv1D" in refusal(line.format("float", "compressed-tensors"), capsys)
    assert "config.json" in refusal(line.format("float/model.safetensors", "bitsandbytes"), capsys)
    Path("float/config.json").write_text('{"model_type": "mine", "architectures": ["Mine"]}')
    message = refusal(line.format("float", "bitsandbytes"), capsys)
    assert "no model_type 'mine'; leave out --layout" in message
    mixtral().save_pretrained("mixture")
    line = "quantize mixture -s nvfp4 --layout compressed-tensors -o out"
    assert "cannot load an expert from nvfp4" in refusal(line, capsys)
    line = "quantize mixture -s int4 --layout compressed-tensors --exclude '*.0.w1.*' -o out"
    assert "it works without --include and --exclude" in refusal(line, capsys)


@pytest.mark.parametrize("build", [llama, mixtral])
@pytest.mark.parametrize("first", ["nf4 --layout bitsandbytes", "nf4"])
def test_a_quantized_checkpoint_is_quantized_anew(build, first):
    build().save_pretrained("float")
    run(f"quantize float -s {first} -o first")
    run("quantize first -s q8_0 --layout compressed-tensors -o second")
    expected = logits(rounded(restored("first"), "q8_0"))
    # The experts, which `rounded` passes over, have gone through 8 bits more.
    limit = ORDER_OF_SUMS if build is llama else 0.01
    assert distance(logits(opened("second")), expected) < limit


def test_the_plan_says_why_each_weight_stays(capsys):
    llama(intermediate_size=48).save_pretrained("float")
    run("quantize float -s int4 --layout compressed-tensors --exclude '*o_proj' --plan")
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert rows["lm_head.weight"].endswith("head")
    assert rows["model.embed_tokens.weight"].endswith("embedding")
    assert rows[f"{LAYER}.weight"].endswith("rows of 48 values are not whole groups of 32")
    assert rows["model.layers.0.self_attn.o_proj.weight"].endswith("matches '*o_proj'")


@pytest.mark.parametrize(
    "arguments", ["nf4 --layout bitsandbytes", "q8_0 --layout compressed-tensors"]
)
def test_another_class_of_the_model_skips_the_same_layers(arguments):
    llama(tie_word_embeddings=True).save_pretrained("float")
    run(f"quantize float -s {arguments} --exclude '*o_proj' -o ours")
    expected = restored("ours").model(TOKENS)[0].detach()
    assert distance(opened("ours", transformers.AutoModel)(TOKENS)[0], expected) < BNB_DISTANCE


def test_experts_may_stay_floats_beside_fp8():
    mixtral().save_pretrained("float")
    run("quantize float -s e4m3 --layout compressed-tensors --exclude '*experts*' -o ours")
    theirs = opened("ours")
    logits(theirs)
    assert_same_weights(theirs, restored("ours"))


@pytest.mark.parametrize(
    ("level", "change", "message"),
    [
        ("top", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        ("top", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("top", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("top", {"config_groups": []}, "must be a JSON object"),
        ("group", {"format": "marlin-24"}, "the format 'marlin-24'"),
        ("group", {"targets": ["re:("]}, "is not a pattern"),
        ("group", {"targets": ["Conv2d"]}, "no config group"),
        ("group", {"output_activations": {"num_bits": 8}}, "quantized outputs"),
        ("weights", {"actorder": "group"}, "activation ordering"),
        ("weights", {"num_bits": 3}, "3-bit int"),
        ("weights", {"group_size": 32}, "weight_scale' has shape"),
        ("weights", {"symmetric": False}, "lacks the array"),
    ],
)
def test_what_we_do_not_read_is_refused(level, change, message, capsys):
    llama().save_pretrained("float")
    run("quantize float -s int4 --layout compressed-tensors -o ours")

    def apply(top):
        group = top["config_groups"]["group_0"]
        {"top": top, "group": group, "weights": group["weights"]}[level].update(change)

    edit_settings("ours", apply)
    assert message in refusal("dequantize ours -o restored", capsys)


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("weight", torch.zeros(3, dtype=torch.uint8), "3 bytes cannot be the codes"),
        ("weight.absmax", torch.zeros(3), "has shape"),
        ("weight.quant_state.bitsandbytes__nf4", torch.ones(3, dtype=torch.uint8), "JSON object"),
    ],
)
def test_damaged_bitsandbytes_layers_are_named(suffix, tensor, message):
    llama().save_pretrained("float")
    run("quantize float -s nf4 --layout bitsandbytes -o ours")
    tensors = safetensors.torch.load(Path("ours/model.safetensors").read_bytes())
    safetensors.torch.save_file(tensors | {f"{LAYER}.{suffix}": tensor}, "ours/model.safetensors")
    with pytest.raises(ValueError, match=f"{LAYER}.*{message}"):
        roundel.load("ours")
